"""Tell whether a line is in the wrong script or the wrong language. In doubt, it is not."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import regex

from raymt.data import versions
from raymt.data.checks.text import language_identifier, script_class
from raymt.data.readers.language_codes import match, primary_code, usual_script
from raymt.data.spans import find_spans

# How far py3langid's best guess must lead the declared language, in log-odds over the square root
# of the line's bytes. It was chosen on Tatoeba and newstest2012.
_MARGIN = 3.0
_MIN_BYTES = 22  # of a line whose language is identified; shorter ones are often misidentified
_LONGEST = 500  # characters of a line that are looked at
# Languages that py3langid confuses even in long lines, so that each passes for the others.
_ALIKE = ("bs hr sr", "id ms", "da no nn", "zh wuu yue", "ar ary arz", "xh zu", "en pcm")
# The languages that are commonly written in more than one script, under each of those. CLDR's own
# list is not used, since it has romanisations, under which English would pass for Hindi or Chinese.
_SEVERAL_SCRIPTS = {
    "Latn": "az bs crh ff iu kaa kk kok ku shi sr tk ug uz zgh",
    "Cyrl": "az bs crh kaa kk mn sr tk ug uz",
    "Arab": "az kk ks ku pa sd ug uz",
    "Deva": "kok ks sat sd",
    "Beng": "mni",
    "Mtei": "mni",
    "Mong": "mn",
    "Adlm": "ff",
}

_LATIN = regex.compile(r"\p{Latn}+")
_LETTER = regex.compile(r"[\p{L}--\p{Zyyy}]", regex.V1)  # less those that scripts share


@dataclass(frozen=True)
class LineJudge:
    """The two rules that read a line's words, set up for one language by `judge_of`."""

    scripts: tuple[str, ...] = ()  # that the language may be in; none if that is not checked
    labels: tuple[str, ...] = ()  # py3langid's names that pass for it; none if that is not checked
    usual: str = "Latn"  # the script in which py3langid knows it
    others: tuple[str, ...] = ()  # its other scripts, whose lines py3langid is not asked about

    def fault(self, line: str, version: int = versions.NEWEST) -> str | None:
        """Return the rule that a line breaks, `script` or `language`, or None."""
        if not (self.scripts or self.labels):
            return None
        words = _without_spans(line[:_LONGEST])
        if self.scripts and _is_in_other_script(words, self.scripts):
            return "script"
        if version >= versions.STRICT and len(words.encode()) < _MIN_BYTES:
            return None
        return "language" if self.labels and self._is_in_other_language(words) else None

    def _is_in_other_language(self, words: str) -> bool:
        if not _LETTER.search(words):
            return False
        if self.others and _count(words, self.others) > _count(words, (self.usual,)):
            return False
        if self.usual != "Latn" and _letters((self.usual,)).search(words):
            words = _LATIN.sub("", words)  # names and brands
        identifier = language_identifier()
        if identifier.classify(words)[0] in self.labels:
            return False
        ranked = identifier.rank(words)
        own = next(score for label, score in ranked if label in self.labels)
        return bool(ranked[0][1] - own > _MARGIN * math.sqrt(len(words.encode())))


def judge_of(language: str, check_script: bool, check_language: bool) -> LineJudge:
    """Set up the rules that are asked for, as far as the language is known."""
    if not (check_script or check_language):
        return LineJudge()
    code, scripts = primary_code(language), _scripts_of(language)
    usual, labels = usual_script(code), list[str]()
    if check_language and usual and scripts and _is_alike(usual, scripts[0]):
        labels = match(language_identifier().labels, [code], {}).get(code, [])
        labels += [x for group in map(str.split, _ALIKE) if {*labels} & {*group} for x in group]
    return LineJudge(
        scripts if check_script else (),
        tuple(sorted(set(labels))),
        usual or "Latn",
        tuple(script for script in scripts if usual and not _is_alike(script, usual)),
    )


def _scripts_of(language: str) -> tuple[str, ...]:
    """Return the script that a code names, or else its usual one and any others in common use."""
    usual = usual_script(language)
    if not usual or not _is_in_unicode(usual):
        return ()
    if usual.lower() in regex.split("[-_]", language.lower())[1:]:
        return (usual,)
    code = primary_code(language)
    others = [script for script, codes in _SEVERAL_SCRIPTS.items() if code in codes.split()]
    return tuple(dict.fromkeys([usual, *others]))


def _is_in_other_script(words: str, scripts: tuple[str, ...]) -> bool:
    """Return whether a line has letters but none in these scripts, or more in other scripts.

    Latin letters do not count as more, since names and brands bring them into any text.
    """
    if words.isascii():
        return "Latn" not in scripts and bool(_LATIN.search(words))
    letters, own = len(_LETTER.findall(words)), _count(words, scripts)
    foreign = letters - _count(words, (*scripts, "Latn"))
    return foreign > own or (letters > 0 and not own)


def _without_spans(line: str) -> str:
    """Return a line without its placeholders, tags and addresses, which are in no language."""
    parts, done = [], 0
    for start, end, _ in find_spans(line):
        parts.append(line[done:start])
        done = end
    return " ".join([*parts, line[done:]])


def _count(words: str, scripts: tuple[str, ...]) -> int:
    return len(_letters(scripts).findall(words))


@cache
def _letters(scripts: tuple[str, ...]) -> Any:
    """Return a pattern for one letter of any of these scripts."""
    return regex.compile(rf"[\p{{L}}&&[{''.join(map(script_class, scripts))}]]", regex.V1)


def _is_alike(first: str, second: str) -> bool:
    """Return whether two scripts have the same letters, as Hans and Hant do."""
    return script_class(first) == script_class(second)


def _is_in_unicode(script: str) -> bool:
    try:
        _letters((script,))
    except regex.error:
        return False
    return True
