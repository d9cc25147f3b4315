"""Find signs that a sample of lines is garbled, preprocessed, or not in its declared language."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

from raymt.data.readers.language_codes import match, primary_code, usual_script
from raymt.languages import script_of

_FEWEST_LINES = 10  # with fewer lines, a share of them means nothing
_MOST_LINES = 1000
_SOME = 0.02  # of the lines
_MINORITY = 0.1
_GROUP = 5  # lines whose language is identified together
_GROUPS = 20

_EAST_ASIAN = "Chinese, Japanese or Korean"
_SCRIPTS = dict.fromkeys(("CJK", "HIRAGANA", "KATAKANA", "HANGUL", "IDEOGRAPHIC"), _EAST_ASIAN)
_UNICODE_SCRIPTS = {
    "Hans": ["Hani"],
    "Hant": ["Hani"],
    "Jpan": ["Hani", "Hira", "Kana"],
    "Kore": ["Hang", "Hani"],
}
_MARKS = (
    (
        re.compile(r"\w [.,]( |$)"),
        0.3,
        "is tokenised, with a space before full stops and commas",
        "Use the raw text, or run it through Moses's detokenizer.",
    ),
    (
        re.compile(r"&(apos|quot|amp|lt|gt|#\d+);| @-@ "),
        _SOME / 2,
        "has escapes such as &apos; or @-@, as Moses and HTML write them",
        "Use the raw text, or unescape it.",
    ),
    (
        re.compile(r"\S@@ "),
        _SOME,
        "is split into BPE pieces, marked with @@",
        "Remove each '@@ ', since raymt makes its own pieces.",
    ),
)


def text_problems(lines: Sequence[str], language: str) -> Iterator[str]:
    """Yield each problem as the rest of a sentence about the text, followed by its cure."""
    lines = lines[:_MOST_LINES]
    yield from garbled(lines)
    yield from tokenised(lines)
    if len(lines) >= _FEWEST_LINES:
        yield from list(_scripts(lines, language)) or _other_language(lines, language)


def garbled(lines: Sequence[str]) -> Iterator[str]:
    """Find text that was decoded in the wrong encoding, as TÃ¼r was."""
    import ftfy

    bad = [line for line in lines if not line.isascii() and ftfy.fix_encoding(line) != line]
    if bad:
        word = next((w for w in bad[0].split() if ftfy.fix_encoding(w) != w), bad[0])
        yield (
            f"is garbled in {len(bad):,} of {len(lines):,} sampled lines, as in '{word[:40]}' for "
            f"'{ftfy.fix_encoding(word)[:40]}'. Check the corpus's `encoding`, which can be given "
            "for each language. If the file itself is garbled, mend it with the ftfy command."
        )


def tokenised(lines: Sequence[str]) -> Iterator[str]:
    """Find the marks that other toolkits' preprocessing leaves."""
    for pattern, share, what, cure in _MARKS:
        found = list(filter(pattern.search, lines))
        if len(found) > share * len(lines):
            yield f"{what} ({len(found) / len(lines):.0%} of lines, as '{found[0][:60]}'). {cure}"


def _scripts(lines: Sequence[str], language: str) -> Iterator[str]:
    """Find text that is not in the language's usual script, or that mixes two scripts."""
    counts = Counter(filter(None, map(_script_of_line, lines)))
    if script_of(language) == "chinese" and counts[_EAST_ASIAN]:
        counts += Counter(filter(None, map(_chinese_variety, lines)))
        del counts[_EAST_ASIAN]
    (first, _), *others = counts.most_common() or [("", 0)]
    if first and (expected := usual_script(language)) and not _is_mostly_in(lines, expected):
        yield (
            f"is in {first} script, and {language} is usually in {expected}. Check that its "
            f"columns or files are not swapped, or name the script, as in {language}-Latn."
        )
    elif others and others[0][1] > _MINORITY * counts.total():
        second, count = others[0]
        yield (
            f"is in two scripts: {first}, and {second} in {count / counts.total():.0%} of lines. "
            "Convert it to one, or make two languages of it, as sr-Cyrl and sr-Latn are."
        )


def _is_mostly_in(lines: Sequence[str], script: str) -> bool:
    """Return whether enough of the lines use a script for it to be plausible.

    A line counts if it has any letter of the script. A minority of the lines is enough, since the
    rest may be in the language's other script.
    """
    import regex

    try:
        letter = regex.compile(f"[{script_class(script)}]")
    except regex.error:
        return True  # Unicode has no such script
    own = sum(bool(letter.search(line)) for line in lines)
    if script == "Latn":  # names and brands bring its letters into any text
        own = sum(_script_of_line(line) in ("Latin", None) for line in lines)
    return own > _MINORITY * len(lines)


def script_class(script: str) -> str:
    """Return what matches a script such as Cyrl or Jpan, inside a character class of `regex`."""
    return "".join(rf"\p{{{name}}}" for name in _UNICODE_SCRIPTS.get(script, [script]))


def _script_of_line(line: str) -> str | None:
    """Return the script of most of a line's letters.

    Latin letters count for less, since all languages borrow them.
    """
    if line.isascii():
        return "Latin" if any(map(str.isalpha, line)) else None
    counts = Counter(map(_script_of_letter, filter(str.isalpha, line[:100])))
    return max(counts, key=lambda s: counts[s] * (1 if s == "Latin" else 4), default=None)


@cache
def _script_of_letter(letter: str) -> str:
    name = re.split("[ -]", unicodedata.name(letter, "Other"))[0]
    return _SCRIPTS.get(name, name.title())


def _chinese_variety(line: str) -> str | None:
    """Return whether a line is simplified or traditional Chinese, or None if it could be both.

    GB2312 holds the one and Big5 the other, so the set that encodes more of the line decides.
    """
    simplified, traditional = (len(line.encode(name, "ignore")) for name in ("gb2312", "big5"))
    if simplified == traditional:
        return None
    return "simplified Chinese" if simplified > traditional else "traditional Chinese"


def _other_language(lines: Sequence[str], language: str) -> Iterator[str]:
    """Find text that py3langid identifies as another language.

    Close languages are easily confused, so the declared one must miss both of the two best guesses.
    """
    identifier = language_identifier()
    code = primary_code(language)
    if not (own := match(identifier.labels, [code], {}).get(code)):
        return
    starts = range(0, min(len(lines), _GROUP * _GROUPS), _GROUP)
    guesses = [identifier.rank(" ".join(lines[at : at + _GROUP])[:2000])[:2] for at in starts]
    others = Counter(best for (best, _), (second, _) in guesses if not {best, second} & set(own))
    for other, count in others.most_common(1):
        if count > 0.7 * len(guesses):
            yield (
                f"looks like '{other}' and not {language}. Check that its columns or files are "
                "not swapped or mislabelled."
            )


@cache
def language_identifier() -> Any:
    """Load py3langid's model, once."""
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE)
