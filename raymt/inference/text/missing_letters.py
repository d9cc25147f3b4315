"""Fill in the letters that an imported model writes as its unknown piece, as in `<unk>sterreich`.

A word of the source supplies the letter if it fits. Otherwise the model scores each possible
letter in a spelling that its vocabulary has: `österreich` for Österreich, and `coeur` for cœur.
"""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache

from raymt.data.vocabulary import Vocabulary

UNKNOWN = "\x1a"  # marks an unknown piece in a decoded output

_WORD_WITH_UNKNOWN = re.compile(rf"(?<![^\W\d_])[^\W\d_]*+(?:{UNKNOWN}++[^\W\d_]*+)++")
_MAX_WORDS = 8  # per output, which bounds the scoring
_LATIN_LETTERS = range(0xC0, 0x220)
_LIGATURES = {"œ": "oe", "Œ": "Oe"}


def decode_with_unknowns(vocabulary: Vocabulary, ids: Sequence[int]) -> str:
    unk_id = vocabulary.special_ids.unk_id
    pieces = (UNKNOWN if number == unk_id else vocabulary.pieces[number] for number in ids)
    return "".join(pieces).replace("\u2581", " ").strip(" ")


def fill_missing_letters(
    output: str, source: str, vocabulary: Vocabulary, score: Callable[[list[str]], list[float]]
) -> str:
    """Replace each `UNKNOWN` in a word of `output` by a letter, and delete any others.

    `score` returns the log-probability of each of several variants of `output`.
    """
    source_words = re.findall(r"[^\W\d_]+", source)
    for word in reversed(list(_WORD_WITH_UNKNOWN.finditer(output))[:_MAX_WORDS]):
        before, after = output[: word.start()], output[word.end() :]
        parts = re.split(f"{UNKNOWN}+", word[0])
        pattern = re.compile(r"[^\W\x00-\x7f]+".join(map(re.escape, parts)))
        if copied := next(filter(pattern.fullmatch, source_words), None):
            output = before + copied + after
        elif len(parts) == 2 and (any(parts) or not before):
            spellings = _list_spellings(vocabulary, is_initial=not parts[0])
            variants = (before + spelling.join(parts) + after for spelling in spellings.values())
            scores = score([variant.replace(UNKNOWN, "") for variant in variants])
            output = before + list(spellings)[scores.index(max(scores))].join(parts) + after
    return output.replace(UNKNOWN, "")


@lru_cache(16)
def _list_spellings(vocabulary: Vocabulary, is_initial: bool) -> dict[str, str]:
    """Return each candidate letter with the spelling in which it is scored.

    At the start of a word, those are the missing capitals of letters that the vocabulary has.
    Elsewhere the model cannot tell í from ï, so the candidates have no diacritics.
    """

    def is_known(letter: str) -> bool:
        return vocabulary.special_ids.unk_id not in vocabulary.encode([letter])[0]

    spellings = {letter: text for letter, text in _LIGATURES.items() if not is_known(letter)}
    if is_initial:
        capitals = (letter for letter in map(chr, _LATIN_LETTERS) if letter.isupper())
        spellings |= {c: c.lower() for c in capitals if not is_known(c) and is_known(c.lower())}
        return spellings or {"": ""}
    spellings.pop("Œ", None)
    return spellings | {letter: letter for letter in "aceinosuyz"}
