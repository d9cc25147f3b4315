"""The stand-ins that a model reads and writes in place of protected spans.

They are control characters. Cleaned text never has them, and every vocabulary can spell each as one
byte piece, so they need no new ids and are spelled alike in every language. An imported
vocabulary has no bytes, and gets a piece for each.

A stand-in is written straight after the word before it, and any space follows it. The words around
it are then cut into the same pieces as they would be without it.
"""

import re
from collections.abc import Iterable, Sequence

from raymt.data.spans import ALONE, OPEN
from raymt.data.vocabulary import Vocabulary

# With few stand-ins, each is trained often. A sentence with more spans uses them again in turn.
SINGLES = "\x04\x05\x06\x07"
OPENERS = "\x0e\x10\x12"
CLOSERS = "\x0f\x11\x13"
HINT = "\x14"  # in a source, it stands between a term and the translation that is wanted
WRITTEN = SINGLES + OPENERS + CLOSERS  # those that a translation may hold

STAND_IN = re.compile(f"([{WRITTEN}{HINT}])")
_SPACE_BEFORE = re.compile(f" ([{WRITTEN}{HINT}]+)")
_SPACE_AFTER_SINGLE = re.compile(f" (?=[{OPENERS}]*[{SINGLES}])")
_FIRST_WORD = re.compile(f"^[{OPENERS}]+")


def choose(tags: Iterable[tuple[str, int]], first: int = 0) -> list[str]:
    """Return a stand-in for each span, given its role and its pair's number.

    They are taken in turn, starting from the one numbered `first`.
    """
    chosen, singles = [], first
    pairs: dict[int, int] = {}
    for role, pair in tags:
        if role == ALONE:
            chosen.append(SINGLES[singles % len(SINGLES)])
            singles += 1
        else:
            number = pairs.setdefault(pair, first + len(pairs)) % len(OPENERS)
            chosen.append((OPENERS if role == OPEN else CLOSERS)[number])
    return chosen


def ids_of(vocabulary: Vocabulary, stand_ins: str) -> list[int]:
    return [vocabulary.control_id(character) for character in stand_ins]


def encode(vocabulary: Vocabulary, lines: Sequence[str]) -> list[list[int]]:
    """Return the piece ids of lines that may have stand-ins, with any spacing around those."""
    split = [STAND_IN.split(_respaced(line)) if STAND_IN.search(line) else [line] for line in lines]
    # SentencePiece starts each text with a space, so one that has none goes behind a stand-in.
    texts = [
        text if not place or text[:1] in ("", " ") else HINT + text
        for parts in split
        for place, text in enumerate(parts[::2])
    ]
    encoded = iter(vocabulary.encode(texts))
    result = []
    for parts in split:
        ids = next(encoded)
        for stand_in, text in zip(parts[1::2], parts[2::2], strict=True):
            after = next(encoded)
            if text[:1] not in ("", " "):
                after = after[after.index(vocabulary.control_id(HINT)) + 1 :]
            ids += [vocabulary.control_id(stand_in), *after]
        result.append(ids)
    return result


def _respaced(line: str) -> str:
    line = _SPACE_BEFORE.sub(r"\1 ", _SPACE_AFTER_SINGLE.sub("", line))
    return _FIRST_WORD.sub(r"\g<0> ", line)
