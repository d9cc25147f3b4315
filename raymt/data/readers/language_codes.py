"""Match a file's own names for languages (EN, en-GB, eng, English) to the declared codes."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any

from raymt.data import versions

_FILLER = re.compile(
    r"[ -](?:sentence|text|segment|translation)s?$|^(?:sentence|text|source|target)[ -]"
)
_SUBTAG = re.compile(r"(?!id$)[a-z]{2}|[a-z]{4}|\d{3}")  # a region or a script; en_id is a number
_LONGEST = 60  # characters; a longer label is text, and names no language


def _plain(label: str) -> str:
    return label.strip().casefold().replace("_", "-")


@cache
def _aliases() -> dict[str, str]:
    """Return the shortest code for each three-letter code and English or native name, from CLDR."""
    from babel import Locale, localedata
    from babel.core import get_global

    names = {code: name for code, name in Locale("en").languages.items() if "_" not in code}
    found = {
        old: new for old, new in get_global("language_aliases").items() if "_" not in old + new
    }
    for code in "ar cs da de el es fi fr hu it ja ko nl pl pt ro ru sv tr uk zh".split():
        found[_plain(localedata.load(code)["languages"][code])] = code
    by_name = {_plain(name): code for code, name in names.items() if len(name) > 2}  # not Ga
    return {code: code for code in names} | found | by_name


@lru_cache(4096)
def _parts(label: str) -> tuple[str, ...]:
    """Split a label into the language's shortest code and any subtags, all in lower case."""
    plain = _FILLER.sub("", _plain(label))  # German sentence, text_de
    plain = re.sub(r"^term \[(.+)\]$", r"\1", plain)  # Term [de], as in Crowdin's glossaries
    if named := re.fullmatch(r"([^(]+)\((.+)\)", plain):  # English (en-US), English (UK)
        outer, inner = _parts(named[1]), _parts(named[2])
        if inner[0] == outer[0] or not is_language(named[1]):
            return inner
        return (*outer, "zz")  # some variant; ZZ is the code for an unknown region
    if plain in _aliases():
        return (_aliases()[plain],)
    first, *subtags = plain.split("-")
    return (_aliases().get(first, first), *subtags)


def primary_code(label: str) -> str:
    """Return the language's shortest code, with no script or region: `en` for eng_Latn."""
    return _parts(label[:_LONGEST])[0]


def usual_script(label: str) -> str | None:
    """Return the script that a code names or implies, such as Cyrl, if its language is known."""
    import langcodes

    if not is_language(label) or not langcodes.tag_is_valid(tag := "-".join(_parts(label))):
        return None
    language = langcodes.Language.get(tag)
    # The tables answer with English's script and region for a language that they lack.
    likely = language.maximize()
    unknown = not language.script and likely.territory == "US" and likely.language != "en"
    return None if unknown else likely.script


def resolve_language(code: str, known: Sequence[str]) -> str:
    """Return the known language that a user's code means, as `en` for en-US, or else the code."""
    if code in known or not isinstance(code, str):
        return code
    first, *subtags = _plain(code).split("-")
    kin = [own for own in known if primary_code(own) == primary_code(code)]
    if not kin and primary_code(code) in known:  # as tw, which is itself an alias
        return primary_code(code)
    if subtags and kin[1:]:  # among several of one language, the script or the very code decides
        if len(same := [own for own in kin if usual_script(own) == usual_script(code)]) == 1:
            return same[0]
        if first in kin and len(first) > 2:
            return first
    return max(match([code], known, {}), key=lambda found: len(_parts(found)), default=code)


def exact_spellings(labels: Iterable[str], languages: Sequence[str]) -> dict[str, str]:
    """Return the language of each label that is only another spelling of it, as DE or deu is.

    A label may add the language's usual script, as deu_Latn does. Unlike `match`, this accepts no
    regional variant, since in a name such as en-de-fr a region cannot be told from a language.
    """
    by_parts = {_parts(code): code for code in languages}
    found = {}
    for label in labels:
        parts = _parts(label[:_LONGEST])
        if parts in by_parts:
            found[label] = by_parts[parts]
        elif (code := by_parts.get(parts[:-1])) and parts[-1].title() == usual_script(code):
            found[label] = code
    return found


def is_language(label: str) -> bool:
    """Return whether a label is a known language's code or name, with any region or script."""
    first, *subtags = _parts(label[:_LONGEST])
    return first in _aliases() and all(map(_SUBTAG.fullmatch, subtags))


def match(
    labels: Sequence[str],
    languages: Sequence[str],
    codes: Mapping[str, str],
    version: int = versions.NEWEST,
) -> dict[str, list[str]]:
    """Return, for each language that some label means, the labels that fit it best, in their order.

    The code itself fits better than another name for it, and that better than a regional variant.
    Last come rarer names and the codes of a macrolanguage's main member, such as nob for no. A
    language that has its own spelling in `codes` matches only that spelling.
    """
    spellings = {language: _plain(codes.get(language, language)) for language in languages}
    usable = [label for label in dict.fromkeys(labels) if 0 < len(label) <= _LONGEST]
    free = [label for label in usable if _plain(label) not in spellings.values()]
    found = {}
    for language, spelling in spellings.items():
        fitting = [label for label in usable if _plain(label) == spelling]
        if not fitting and language not in codes and free:
            own = _parts(language)
            others = {_parts(code) for code in languages} - {own}
            fitting = [label for label in free if _parts(label) == own] or [
                label for label in free if _parts(label) not in others and _narrows(label, own)
            ]
        if fitting:
            found[language] = fitting
    if version > versions.FIRST:
        taken = {label for fitting in found.values() for label in fitting}
        spare = [label for label in free if label not in taken]
        for language in languages if spare else ():
            if language in found or language in codes:
                continue
            if fitting := [label for label in spare if _is_akin(label, _parts(language))]:
                found[language] = fitting
                spare = [label for label in spare if label not in fitting]
    return {language: found[language] for language in languages if language in found}


def _narrows(label: str, own: tuple[str, ...]) -> bool:
    """Return whether a label is a regional or script variant of a language, as en-GB is of en."""
    first, *subtags = _parts(label)
    return first == own[0] and _has_subtags(subtags, own)


def _has_subtags(subtags: Sequence[str], own: tuple[str, ...]) -> bool:
    return set(own[1:]) <= set(subtags) and all(map(_SUBTAG.fullmatch, subtags))


def _is_akin(label: str, own: tuple[str, ...]) -> bool:
    """Return whether a label is a rarer name or code of a language, as Farsi and pes are of fa."""
    first, *subtags = _named(label) or _parts(label)
    return _has_subtags(subtags, own) and _same_language(first, own[0])


@lru_cache(4096)
def _named(label: str) -> tuple[str, ...] | None:
    """Look up a language's name, in any language, in CLDR and Wiktionary. Return its `_parts`."""
    from language_data.names import normalize_name

    name = normalize_name(_FILLER.sub("", _plain(label)))
    if len(name) < 4 or is_language(label):
        return None  # a code
    codes = next((names[name] for names in _name_tables() if name in names), None)
    return _parts(codes[0].decode()) if codes else None


@cache
def _name_tables() -> list[Any]:
    """Load language_data's tables of names.

    They are read directly, since the library's own search takes `English comment` for English.
    """
    from language_data.names import load_trie
    from language_data.util import data_filename

    return [load_trie(data_filename(f"trie/{to}/name_to_language.marisa")) for to in ("en", "und")]


@lru_cache(1 << 16)
def _same_language(first: str, second: str) -> bool:
    """Return whether two codes are the same language, or a macrolanguage and its main member."""
    import langcodes

    if first == second:
        return True
    if not all(re.fullmatch("[a-z]{2,3}", code) for code in (first, second)):
        return False
    one, other = (langcodes.standardize_tag(code, macro=True) for code in (first, second))
    return one == other or langcodes.tag_distance(one, other) <= 1
