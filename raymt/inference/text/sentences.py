"""Split lines into sentences, which a model was trained on, and cut those that are too long."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Literal

from raymt.data.readers.language_codes import primary_code
from raymt.languages import script_of
from raymt.storage.model_folder import SourceLengths

Split = Literal["auto", "none"]

# sentencex never splits inside quotes or brackets, and a model would lose the second sentence
# there. So it sees spaces in their place. An apostrophe inside a word stays.
_ENCLOSING = re.compile(r"[\"“”„«»‹›()\[\]（）]|(?<!\w)['‘’‚]|['‘’‚](?!\w)")
_KHMER_OR_TIBETAN_END = re.compile(r"(?:[។៕།༎༏༐༑] *)+")  # which sentencex lacks
_KHMER_ETC = "។ល។"
# sentencex ignores case, so it takes these for Me. (Maine), Mich. (Michigan), No. and the like.
_ORDINARY_WORD = re.compile(
    r"(?<![\w.])(?:me|no|may|miss|art|fed|ill|fig|ok|mich|mag|vol|sec|con|para|nos|sobre|bien|entre"
    r"|contra|da|di|auto|mar|tras|mono|extra|co|tu|nám|kol|slov|viď|муж)(?=\. +[¿¡]?(\w))"
)
_ELLIPSIS = re.compile(r"…(?= +[¿¡]?(\w))")
_OPENING_NUMBER = re.compile(r"(?<=[^\W\d_]{5}\. )\d")  # before which German never splits
# Characters that sentencex gets at once, and more on each side. In text without spaces, its time
# grows with the square of the length.
_WINDOW, _MARGIN = 4000, 200
_OPENERS = re.compile(r"[“‘„«‹(\[（]*$")
_INITIAL = re.compile(r"(?:^|[ (])[^\W\d_]\.$")
_GERMAN_ORDINAL = re.compile(
    r"\b(?:d(?:e[mnrs]|ie|as)|[ai]m|zu[mr]|vom|beim|(?:[ms]?ein|ihr)(?:e[mnrs]?)?) \d{1,3}\.$",
    re.IGNORECASE,
)
_ADDRESS = re.compile(
    r"(?<!\S)[(<\"]?(?:(?:[a-z]+://|www\.)[!-~]+|(?a:[\w.+-]+@[\w-]+\.[\w.-]+))", re.IGNORECASE
)

# For cutting a sentence that is too long for the model:
_SHORTEST_LIMITS = {"auto": 32, "none": 300}  # pieces
_CLAUSE_ENDS = tuple(".!?,;:，、；：")
_INSIDE_A_CHARACTER = re.compile("<0x[89AB].>")


def split_sentences(line: str, language: str, split: Split = "auto") -> list[str]:
    """Return a cleaned line's sentences, each with its closing quotes. A blank line has none."""
    if split == "none" or not line:
        return [line] if line else []
    code, sentences, start = primary_code(language), [], 0
    for end in _candidate_ends(line, code):
        if _is_end(line, start, end, code):
            sentences.append(line[start:end].strip())
            start = end
    return [*sentences, line[start:].strip()]


def has_words(sentence: str) -> bool:
    """Return whether there is anything to translate, beside numbers, signs and addresses."""
    return any(map(str.isalpha, _ADDRESS.sub("", sentence)))


def space_in(language: str) -> str:
    """Return what stands between two sentences."""
    return "" if script_of(language) in ("chinese", "japanese") else " "


def regroup[T](items: Sequence[T], like: Sequence[Sequence[object]]) -> list[list[T]]:
    """Return the items in groups of the same sizes as those of `like`."""
    remaining = iter(items)
    return [list(islice(remaining, len(group))) for group in like]


def length_limit(lengths: SourceLengths, split: Split) -> int:
    """Return the most pieces that the model is given at once."""
    return max(lengths.longest, _SHORTEST_LIMITS[split])


def cut(ids: Sequence[int], pieces: Sequence[str], limit: int) -> list[tuple[int, ...]]:
    """Cut ids into parts of at most `limit`: at a clause's end, or a word's, if possible."""

    def fitness(place: int) -> tuple[bool, bool, bool, int]:
        before, after = pieces[ids[place - 1]], pieces[ids[place]]
        return (
            before.endswith(_CLAUSE_ENDS),
            after.startswith("\u2581"),
            not _INSIDE_A_CHARACTER.fullmatch(after),
            place,
        )

    parts = []
    start = 0
    while len(ids) - start > limit:
        stop = max(range(start + limit // 3, start + limit * 3 // 4), key=fitness)
        parts.append(tuple(ids[start:stop]))
        start = stop
    return [*parts, tuple(ids[start:])]


def _candidate_ends(line: str, code: str) -> Iterator[int]:
    """Yield the offsets at which a sentence may end, which `_is_end` then checks."""
    masked = _masked(line)
    starts = set(_sentence_starts(masked, code))
    starts.update(mark.end() for mark in _KHMER_OR_TIBETAN_END.finditer(masked))
    first = len(masked) - len(masked.lstrip())
    for start in sorted(starts):
        if first < start < len(masked):
            gap = start
            while masked[gap - 1] == " ":
                gap -= 1
            yield gap + _closing_length(line[gap:start][:20])


def _masked(line: str) -> str:
    """Return a line of the same length, without what would hide a sentence's end."""
    line = _ENCLOSING.sub(" ", line).replace(_KHMER_ETC, "ល" * len(_KHMER_ETC))
    line = _ORDINARY_WORD.sub(lambda m: "ŋ" * len(m[0]) if m[1].isupper() else m[0], line)
    line = _ELLIPSIS.sub(lambda m: "." if m[1].isupper() else m[0], line)
    return _OPENING_NUMBER.sub("Q", line)


def _sentence_starts(text: str, code: str) -> Iterator[int]:
    """Yield the offsets at which sentencex starts a sentence, a window of text at a time."""
    import sentencex  # late, since the engine runs without it

    for low in range(0, len(text), _WINDOW):
        done, stop = max(0, low - _MARGIN), low + _WINDOW + _MARGIN
        for sentence in filter(None, map(str.strip, sentencex.segment(code, text[done:stop]))):
            if (start := text.find(sentence, done, stop)) >= 0:
                done = start + len(sentence)
                if low <= start < low + _WINDOW:
                    yield start


def _closing_length(gap: str) -> int:
    """Return how many of the marks and spaces between two sentences belong to the first."""
    if " " not in gap:
        opening = _OPENERS.search(gap)
        return opening.start() if opening else len(gap)
    return (gap[:-2] if gap.endswith((" « ", " ‹ ")) else gap).rindex(" ")


def _is_end(line: str, start: int, end: int, code: str) -> bool:
    """Return whether a boundary that sentencex found really ends a sentence.

    A false one is costly, since a model translates any fragment as a whole sentence.
    """
    before, after = line[max(start, end - 20) : end], line[end : end + 20]
    word = after.split(maxsplit=1)[0]
    if before[-1] in ".?!" and after[0].isalnum() and after[0] < "\u2e80":
        return False  # ASP.NET
    if word[0] in ",;:" or (before[-1] in "」』" and word[0] in "とっ"):
        return False  # the sentence goes on after a quote
    if word[0].islower() and word.islower() and any(map(str.isupper, line[start : start + 4])):
        return False  # "Stop!" he said, or an abbreviation that the library lacks
    if code != "en" and _INITIAL.search(before) and before[-2].isupper():
        return False  # M. Dupont
    return not (code == "de" and _GERMAN_ORDINAL.search(before))
