"""Check language codes, parse and name translation directions, and tell a language's script."""

import re
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import permutations
from typing import Any

from raymt.errors import RaymtError

Direction = tuple[str, str]

_CODE = re.compile(r"[A-Za-z0-9]+(?:[-_][A-Za-z0-9]+)*")
_LONGEST_CODE = 40
# The spellings of the languages and scripts that `script_of` knows. Translating uses this table
# and must work without langcodes, which also lacks informal codes such as jp and zhs.
_SCRIPTS = {
    "chinese": "zh zho chi cmn yue wuu lzh nan hak gan chinese cn zhs zht hans hant hani",
    "japanese": "ja jp jpn japanese jpan",
    "korean": "ko kor korean hang kore",
    "unspaced": "th tha thai lo lao laoo km khm khmr my mya bur mymr bo bod tibt dz dzo",
}


def check_codes(codes: Sequence[str]) -> None:
    """Refuse codes that are not safe and distinct as file names on every file system."""
    seen: dict[str, str] = {}
    for code in codes:
        if len(code) > _LONGEST_CODE or not _CODE.fullmatch(code):
            raise RaymtError(
                f"'{code[:60]}' cannot be a language code. Use up to {_LONGEST_CODE} letters and "
                "digits, joined by - or _, as in de, pt-BR or zh_Hant."
            )
        if code.lower() in seen:
            raise RaymtError(
                f"The language '{code}' repeats '{seen[code.lower()]}'. Give each language once; "
                "codes must differ by more than case."
            )
        seen[code.lower()] = code


def require_known(code: str, known: Sequence[str]) -> None:
    if code not in known:
        raise RaymtError(f"Unknown language '{code}'. The languages are: {', '.join(known)}.")


def all_directions(languages: Sequence[str]) -> list[Direction]:
    return list(permutations(languages, 2))


def direction_name(direction: Direction) -> str:
    return "-".join(direction)


def row_name(row: Mapping[str, Any]) -> str:
    """Return the name of the direction of a row of results, such as de-en.

    The name of the row's test set follows, if it has one, as in de-en/news.
    """
    name = direction_name((row["source"], row["target"]))
    return f"{name}/{row['test_set']}" if row.get("test_set") else name


def parse_direction(text: str, known: Sequence[str]) -> Direction:
    """Read `de-en`, `pt-BR-en` or the always unambiguous `pt-BR>en`."""
    if ">" in text:
        source, _, target = (part.strip() for part in text.replace("->", ">").partition(">"))
        require_known(source, known)
        require_known(target, known)
        return source, target
    splits = [(text[:i], text[i + 1 :]) for i, mark in enumerate(text) if mark == "-"]
    found = [(source, target) for source, target in splits if source in known and target in known]
    if len(found) > 1:
        spellings = " or ".join(f"'{source}>{target}'" for source, target in found)
        raise RaymtError(f"The direction '{text}' is ambiguous. Write {spellings}.")
    if not found:
        raise RaymtError(
            f"'{text}' is not a direction between known languages. Write SOURCE-TARGET with two "
            f"of: {', '.join(known)}."
        )
    return found[0]


def match_directions(pattern: str, known: Sequence[str]) -> list[Direction]:
    """Return the directions that a name, or a pattern such as *-en, stands for."""
    if not is_pattern(pattern):
        return [parse_direction(pattern, known)]
    mark = ">" if ">" in pattern else "-"
    if found := [d for d in all_directions(known) if fnmatchcase(mark.join(d), pattern)]:
        return found
    raise RaymtError(
        f"'{pattern}' matches no direction. Write de-en, or a pattern such as *-en, with: "
        f"{', '.join(known)}."
    )


def chosen_directions(
    given: str | Sequence[str], known: Sequence[str], has_data: Callable[[Direction], bool]
) -> list[Direction]:
    """Return the directions of train.directions. `all` and patterns take only those with data."""
    found: list[Direction] = []
    for text in ["*"] if given == "all" else given:
        matches = match_directions(text, known)
        found += filter(has_data, matches) if is_pattern(text) else matches
    return list(dict.fromkeys(found))


def is_pattern(text: str) -> bool:
    return bool(set(text) & set("*?["))


def script_of(code: str) -> str | None:
    """Return `chinese`, `japanese`, `korean`, `unspaced` or None, for any spelling of a code.

    These scripts need their own tokeniser for BLEU, or no space between sentences.
    """
    first, *rest = re.split("[-_]", code.lower())
    if {"latn", "cyrl"} & set(rest):
        return None
    names = [first, *(part for part in rest if len(part) == 4)]  # a region is not a language
    for name in names:
        for script, spellings in _SCRIPTS.items():
            if name in spellings.split():
                return script
    return None
