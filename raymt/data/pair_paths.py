"""Expand a corpus with `{pair}` in its path into one corpus for each pair that has files.

This happens before anything is read, so the rest of raymt sees only ordinary bilingual corpora.
"""

import dataclasses
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import permutations
from typing import Any

from raymt.config.schema import CORPUS_LISTS, Config, Corpus
from raymt.data.readers.language_codes import exact_spellings, match
from raymt.data.readers.locating import full_path, matching_files, path_regex
from raymt.errors import RaymtError

_MOST_PARTS = 3  # of a language's code, as in zh-Hant-HK


@dataclasses.dataclass(frozen=True)
class _Pair:
    languages: tuple[str, str]  # the config's codes, in the order of the file's name
    present: set[str]  # those of the two that have a file


def expand_pairs(
    corpus: Corpus, languages: Sequence[str], root: str | None = None, mono: bool = False
) -> list[Corpus]:
    """Return a corpus for each pair of the languages that has files, sorted by the pair's name.

    A parallel corpus's own `languages` limit the pairs. Those of a `mono` corpus choose the sides
    to read. If no pair has files, the corpus is returned unchanged, and opening it raises
    `no_pair_found`, so that a command which never reads it still works.
    """
    if "{pair}" not in corpus.path:
        return [corpus]
    wanted = corpus.languages or languages
    pairs = _find_pairs(full_path(corpus.path, root), corpus, languages if mono else wanted)
    expanded = []
    for name, pair in pairs.items():
        # A parallel corpus asks for both sides, so that a missing file is an error.
        sides = [c for c in pair.languages if not mono or (c in wanted and c in pair.present)]
        if sides:
            expanded.append(_for_pair(corpus, name, sides))
    return expanded or [corpus]


def is_reversed_pair(first_path: str, second_path: str) -> bool:
    """Return whether two paths differ only in the order of a pair's name, as de-en and en-de."""
    return first_path != second_path and any(
        first_path.replace(f"{a}-{b}", f"{b}-{a}") == second_path
        for a, b in permutations(set(_possible_codes(first_path)), 2)
    )


def no_pair_found(pattern: str, languages: Sequence[str]) -> RaymtError:
    """Build the error for a path whose `{pair}` finds nothing. It shows a file of similar name."""
    similar = _candidates(pattern) or _candidates(pattern + ".*")
    example = f"One of the files there is {similar[0]}. " if similar else ""
    return RaymtError(
        f"Cannot find {pattern} for any pair of {', '.join(languages[:8])}"
        f"{' and more' if languages[8:] else ''}. {{pair}} stands for two codes with a hyphen "
        f"between them, in either order. {example}"
        "Check the path, the languages and data.root. If the files spell a language in their own "
        "way, give that spelling in the corpus's `codes` (or --codes)."
    )


def _for_pair(corpus: Corpus, name: str, languages: Sequence[str]) -> Corpus:
    """Return the corpus of one pair, without the settings that concern other languages."""

    def narrowed(setting: Any) -> Any:
        if not isinstance(setting, dict):
            return setting
        return {code: value for code, value in setting.items() if code in languages}

    return dataclasses.replace(
        corpus,
        path=corpus.path.replace("{pair}", name),
        references=tuple(path.replace("{pair}", name) for path in corpus.references),
        languages=tuple(languages),
        encoding=narrowed(corpus.encoding),
        columns=narrowed(corpus.columns),
        codes=narrowed(corpus.codes),
    )


def _find_pairs(pattern: str, corpus: Corpus, languages: Sequence[str]) -> dict[str, _Pair]:
    """Return the pairs that have files, by the text that stands for `{pair}` in their names.

    The folder is listed once, so 200 languages cost no more than two.
    """
    paths = _candidates(pattern)
    codes = {corpus.codes.get(code, code): code for code in languages}
    shape = _pair_regex(pattern, codes)
    if unmatched := [path for path in paths if not shape.fullmatch(path)]:
        labels = {label for path in unmatched for label in _possible_codes(path)}
        free = [code for code in languages if code not in corpus.codes]
        codes = exact_spellings(labels, free) | codes
        shape = _pair_regex(pattern, codes)
    pairs: dict[str, _Pair] = {}
    for found in filter(None, map(shape.fullmatch, paths)):
        two = codes[found["first"]], codes[found["second"]]
        present = set(two)
        if "{lang}" in pattern:
            # de.gz counts as de, so that a side with the wrong suffix is reported as missing. A
            # file such as train.de-en.ids is no side.
            label = found["lang"].partition(".")[0]
            present = set(match([label], two, corpus.codes))
        if present and two[0] != two[1]:
            pairs.setdefault(found["pair"], _Pair(two, set())).present.update(present)
    return dict(sorted(pairs.items()))


def _candidates(pattern: str) -> list[str]:
    """Return the paths that would match for some pair of languages."""
    wildcard = pattern.replace("{pair}", "*-*").replace("{lang}", "*")
    return [os.path.normpath(str(source)) for source in matching_files(wildcard, fetch=False)]


def _pair_regex(pattern: str, spellings: Mapping[str, str]) -> re.Pattern[str]:
    """Compile a path into a regular expression with the groups pair, first, second and lang."""
    code = "|".join(map(re.escape, sorted(spellings, key=len, reverse=True)))  # pt-BR before pt
    pair = f"(?P<first>{code})-(?P<second>{code})"
    return re.compile(path_regex(pattern, pair=pair, lang=r"[\w.-]+"))


def _possible_codes(path: str) -> Iterator[str]:
    """Yield each word of a path, and each short run of words that - or _ joins, as in pt_BR."""
    for name in re.findall(r"[\w-]*-[\w-]*", path):
        parts = re.split("([-_])", name)  # the words, with the separators between them
        for start in range(0, len(parts), 2):
            for count in range(1, _MOST_PARTS + 1):
                yield "".join(parts[start : start + 2 * count - 1])


def with_pairs_expanded(config: Config, scored_languages: Sequence[str]) -> Config:
    """Return a config in which each corpus with `{pair}` in its path is one corpus a pair.

    Validation and test corpora are looked for among `scored_languages`, which include a base's.
    """
    data = config.data
    expanded: dict[str, Any] = {}
    for name in CORPUS_LISTS:
        languages = scored_languages if name in ("valid", "test") else config.languages
        expanded[name] = tuple(
            one_pair
            for corpus in getattr(data, name)
            for one_pair in expand_pairs(corpus, languages, data.root, mono=name == "mono")
        )
    return dataclasses.replace(config, data=dataclasses.replace(data, **expanded))
