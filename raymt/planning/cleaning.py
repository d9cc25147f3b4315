"""Apply `data.clean` to a run's corpora, and report what it drops. `data.cleaning` has the rules.

A line that overlaps a held-out set, or is in the wrong script or language, is blanked in its side.
So vocabularies and monolingual tasks do not see it either. The other rules judge sentence pairs,
which are then left out of the pairs' index.
"""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from raymt.config.schema import DataSettings
from raymt.data.cache import DataCache
from raymt.data.cleaning.language import judge_of
from raymt.data.cleaning.marks import count_lines
from raymt.data.cleaning.verdicts import Judged
from raymt.data.corpus import CorpusReader
from raymt.data.held_out import keys_of
from raymt.data.readers.aligned import check_aligned
from raymt.data.readers.language_codes import primary_code
from raymt.data.sides import Sides
from raymt.errors import RaymtError, masked
from raymt.languages import Direction
from raymt.messages import tally

_SUSPICIOUS = 0.5  # the share of a corpus above which its script or language gets a warning
_MISLABELLED = (
    "Check that the sides are not swapped or mislabelled, name an unusual script as in ru-Latn, or "
    "list only the other rules."
)


class Cleaning:
    """The verdicts on a run's corpora. Lines are judged at once, and pairs when first asked for.

    Attributes:
        sides: The corpora, with their dropped lines blanked.
    """

    def __init__(
        self,
        data: DataSettings,
        cache: DataCache,
        corpora: Sequence[Sides],
        scored: Sequence[CorpusReader],
    ) -> None:
        """Judge the lines of `corpora`, which are those of data.train and then data.mono.

        `scored` are those of data.valid and data.test.
        """
        self._cache, self._corpora, self._rules = cache, corpora, data.cleaning_rules
        self._parallel = len(data.train)
        checks = "script" in self._rules, "language" in self._rules
        codes = dict.fromkeys(code for sides in corpora for code in sides.files)
        self._judges = {code: judge_of(code, *checks) for code in codes}
        # With a `reading` of its own, a reader leaves its warnings for when it is read as a set.
        rows = (row for reader in scored for row in reader.rows(reader.reading()))
        held_out = keys_of(rows) if "overlap" in self._rules else {}
        self._lines = [
            {
                code: cache.line_verdicts(
                    cache.marks((sides, code), self._judges[code]), held_out.get(code, frozenset())
                )
                for code in sides.files
            }
            for sides in corpora
        ]
        self.sides = list(map(_without_dropped, corpora, self._lines))
        for code in codes:
            _check_some_are_left(code, [lines[code] for lines in self._lines if code in lines])
        self._pairs: dict[Direction, dict[int, Path]] = {}  # by sorted languages, then by corpus

    def verdicts(self, number: int, direction: Direction) -> Path:
        """Return the file of the verdicts on a direction's pairs in the corpus with this number."""
        pair = min(direction), max(direction)
        if pair not in self._pairs:
            self._pairs[pair] = self._judge_pairs(pair)
        return self._pairs[pair][number]

    def report(self) -> list[dict[str, Any]]:
        """Return counts and samples for each corpus's pairs so far, and for monolingual text."""
        judged: list[tuple[int, Sequence[str], Path]] = [
            (number, pair, file)
            for pair, files in self._pairs.items()
            for number, file in files.items()
        ]
        for number in range(self._parallel, len(self._corpora)):
            judged += [(number, [code], one.verdicts) for code, one in self._lines[number].items()]
        return [
            {
                "path": masked(self._corpora[number].corpus.path),
                "languages": list(languages),
                **self._cache.summary(self._corpora[number], languages, file),
            }
            for number, languages, file in sorted(judged, key=lambda item: item[0])
        ]

    def warnings(self) -> list[str]:
        """Name the languages that a rule cannot judge, and the corpora that seem mislabelled."""
        unknown = {
            "script": [code for code, judge in self._judges.items() if not judge.scripts],
            "language": [code for code, judge in self._judges.items() if not judge.labels],
        }
        found = [
            f"The rule {rule} of data.clean does not know {', '.join(codes)}, so it drops none of "
            "that text."
            for rule, codes in unknown.items()
            if codes and rule in self._rules
        ]
        for entry in self.report():
            wrong = {rule: n for rule, n in entry["dropped"].items() if rule in unknown}
            if sum(wrong.values()) > _SUSPICIOUS * entry["rows"]:
                found.append(
                    f"data.clean drops most of {entry['path']} in {'-'.join(entry['languages'])} "
                    f"({tally(wrong)}). {_MISLABELLED}"
                )
        return found

    def _judge_pairs(self, pair: Direction) -> dict[int, Path]:
        """Judge a language pair in all the corpora that have it at once, since they may overlap."""
        corpora = {
            number: (lines[pair[0]], lines[pair[1]])
            for number, lines in enumerate(self._lines[: self._parallel])
            if lines.keys() >= set(pair)
        }
        for number in corpora:
            sides, lines = self._corpora[number], self._lines[number]
            check_aligned({sides.name(code): count_lines(lines[code].marks) for code in pair})
        # Between variants of one language, such as pt-BR and pt-PT, a copy is often right.
        are_variants = primary_code(pair[0]) == primary_code(pair[1])
        rules = [rule for rule in self._rules if rule != "copies" or not are_variants]
        files = self._cache.pair_verdicts(list(corpora.values()), rules)
        return dict(zip(corpora, files, strict=True))


def _without_dropped(sides: Sides, lines: dict[str, Judged]) -> Sides:
    """Return the sides with their dropped lines blanked. One with none keeps its cache entries."""
    files = {code: side.verdicts for code, side in lines.items() if side.dropped}
    return dataclasses.replace(sides, verdicts=files)


def _check_some_are_left(language: str, sides: Sequence[Judged]) -> None:
    """Refuse a language that had text, and has none left to build a vocabulary from."""
    dropped = sum((Counter(side.dropped) for side in sides), Counter[str]())
    if dropped and not any(side.kept for side in sides):
        raise RaymtError(
            f"data.clean drops every line in {language} ({tally(dropped)}). {_MISLABELLED}"
        )
