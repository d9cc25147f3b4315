"""Score the systems of one table on the same test text, and test each against the first.

A system that was trained with several seeds gets the mean of their scores, and their spread.
"""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import mean, stdev
from typing import Any

import numpy as np

from raymt.config.study_schema import Study, TableSettings, column_parts
from raymt.data.held_out import HeldOut, spread
from raymt.errors import RaymtError
from raymt.evaluation.scores import Bootstrap, Samples, difference, score
from raymt.languages import (
    Direction,
    direction_name,
    match_directions,
    require_known,
)
from raymt.studies.finished import FinishedRun

log = logging.getLogger(__name__)

_METRICS = ("bleu", "chrf")

Cell = dict[str, Any]  # one system's scores in one direction, or their mean over directions


def chosen_directions(
    table: TableSettings, languages: Mapping[str, Sequence[str]]
) -> list[Direction]:
    """Return the directions that a table's patterns match.

    It needs only each system's languages, so that a table can be checked before any training.
    """
    codes: dict[str, None] = {}
    for name, via in map(column_parts, table.runs):
        codes |= dict.fromkeys(languages[name])
        if via:
            require_known(via, languages[name])
    try:
        chosen = [d for pattern in table.directions for d in match_directions(pattern, list(codes))]
    except RaymtError as error:
        raise RaymtError(f"In the table '{table.title}': {error}") from None
    return list(dict.fromkeys(chosen))


def common_text(texts: Mapping[str, HeldOut], direction: Direction) -> HeldOut | None:
    """Return the runs' test text for a direction, and refuse it if it differs between them."""
    first = next(iter(texts.values()), None)
    for name, text in texts.items():
        assert first
        same = text.pairs(direction) == first.pairs(direction)
        if not same or text.references(direction) != first.references(direction):
            raise RaymtError(
                f"{next(iter(texts))} and {name} have different test text for "
                f"{direction_name(direction)}, so their scores cannot be compared. Give them "
                "the same data.test, or put them in separate tables."
            )
    return first


@dataclass(frozen=True)
class _System:
    """One column of a table."""

    runs: Sequence[FinishedRun]  # one for each seed
    seeds: Sequence[int]  # empty if the study gives it no `seeds`
    via: str | None

    @property
    def run(self) -> FinishedRun:
        """The first seed's run, which gives the examples."""
        return self.runs[0]

    def serves(self, direction: Direction) -> bool:
        """Return whether the column has a score for a direction.

        A column that pivots has only the zero-shot directions, which it is there to compare.
        """
        for run in self.runs:
            if direction not in run.model.directions or not run.text.covers(direction):
                return False
        model = self.run.model
        legs = {(direction[0], self.via), (self.via, direction[1])}
        return not self.via or (direction not in model.supervised and legs <= {*model.directions})

    def kind(self, direction: Direction) -> str:
        """Return `supervised`, `zero-shot` or `pivot`."""
        model = self.run.model
        return "pivot" if model.legs(direction, self.via)[1:] else model.kind(direction)

    def translations(self, direction: Direction) -> list[list[str]]:
        """Return each seed's translations of the test text."""
        return [run.evaluation.translations(direction, self.via) for run in self.runs]

    def over_seeds(self, scores: Sequence[Cell]) -> Cell:
        """Return the mean of the seeds' scores, their sample standard deviation, and each one."""
        cell = dict(scores[0])
        if not self.seeds:
            return cell
        for metric in _METRICS:
            values = [own[metric] for own in scores]
            cell[metric] = round(mean(values), 2)
            cell[f"{metric}_std"] = round(stdev(values), 2) if len(values) > 1 else None
        cell["seeds"] = [
            {"seed": seed, "run": run.folder.name} | {metric: own[metric] for metric in _METRICS}
            for seed, run, own in zip(self.seeds, self.runs, scores, strict=True)
        ]
        return cell


class Comparison:
    """The scores and example translations of one table."""

    def __init__(self, table: TableSettings, study: Study, runs: Mapping[str, FinishedRun]) -> None:
        self._table = table
        self._systems: dict[str, _System] = {}
        languages = {}
        for column in table.runs:
            system, via = column_parts(column)
            names = study.systems[system]
            seeds = [seed for name in names if (seed := study.runs[name].seed) is not None]
            self._systems[column] = _System([runs[name] for name in names], seeds, via)
            languages[system] = runs[names[0]].model.manifest.languages
        wanted = chosen_directions(table, languages)
        self._texts = {d: text for d in wanted if (text := self._common_text(d))}
        if not self._texts:
            raise RaymtError(
                f"No run of the table '{table.title}' has test data for any of its directions. "
                "Check data.test, and the table's `directions`."
            )

    def result(self) -> dict[str, Any]:
        """Return the table's scores, as they go into the study's JSON.

        Directions are grouped by which columns have them, and by whether any has them zero-shot,
        so that the means of a group are over the same directions. Supervised groups come first.
        """
        log.info("Scoring the table '%s'", self._table.title)
        bootstrap = Bootstrap(max(len(text.rows) for text in self._texts.values()))
        groups: dict[tuple[bool, tuple[str, ...]], list[Direction]] = {}
        for direction in self._texts:
            kinds = {column: s.kind(direction) for column, s in self._serving(direction).items()}
            zero_shot = any(kind != "supervised" for kind in kinds.values())
            groups.setdefault((zero_shot, tuple(kinds)), []).append(direction)
        return {
            "title": self._table.title,
            "systems": list(self._systems),
            "groups": [
                {"kind": "zero-shot" if zero_shot else "supervised"}
                | self._group(members, bootstrap)
                for (zero_shot, _), members in sorted(groups.items(), key=lambda item: item[0][0])
            ],
        }

    def _group(self, directions: Sequence[Direction], bootstrap: Bootstrap) -> dict[str, Any]:
        """Return a row for each direction, and the columns' means over the directions."""
        rows: list[dict[str, Any]] = []
        scores: dict[str, list[list[Cell]]] = {}  # by column, direction and seed
        samples: dict[str, list[Samples]] = {}  # by column and direction, averaged over the seeds
        for direction in directions:
            text, cells, (source, target) = self._texts[direction], {}, direction
            numbers, references = text.numbers(direction), text.references(direction)
            for column, system in self._serving(direction).items():
                outputs = system.translations(direction)
                by_seed = [score(lines, references, target) for lines in outputs]
                resampled = [
                    bootstrap.bleu(numbers, lines, references, target) for lines in outputs
                ]
                cells[column] = {"kind": system.kind(direction), **system.over_seeds(by_seed)}
                scores.setdefault(column, []).append(by_seed)
                samples.setdefault(column, []).append(np.mean(resampled, axis=0))
            cells = self._compared(cells, {column: own[-1] for column, own in samples.items()})
            rows.append(
                {"source": source, "target": target, "lines": len(numbers), "scores": cells}
            )
        means = {
            column: self._systems[column].over_seeds([*map(_mean, zip(*own, strict=True))])
            for column, own in scores.items()
        }
        mean_samples = {column: np.mean(own, axis=0) for column, own in samples.items()}
        return {"directions": rows, "mean": self._compared(means, mean_samples)}

    def examples(self, count: int) -> list[dict[str, Any]]:
        """Return translations from every source into the commonest target, of `count` sentences."""
        counts = Counter(target for _, target in self._texts)
        first = next(iter(self._systems.values())).run.model.manifest.languages[0]
        target = max(counts, key=lambda code: (counts[code], code == first))
        into = {d: text for d, text in self._texts.items() if d[1] == target}
        places: dict[str, dict[Direction, int]] = {}  # each reference's line, by direction
        for direction, text in into.items():
            for place, (_, reference) in enumerate(text.pairs(direction)):
                places.setdefault(reference, {}).setdefault(direction, place)
        return [
            {
                "target": target,
                "reference": reference,
                "sources": [
                    {
                        "language": d[0],
                        "text": into[d].pairs(d)[place][0],
                        "translations": {
                            column: system.run.evaluation.translations(d, system.via)[place]
                            for column, system in self._serving(d).items()
                        },
                    }
                    for d, place in places[reference].items()
                ],
            }
            for reference in spread(list(places), count)
        ]

    def _serving(self, direction: Direction) -> dict[str, _System]:
        return {c: system for c, system in self._systems.items() if system.serves(direction)}

    def _common_text(self, direction: Direction) -> HeldOut | None:
        runs = [run for system in self._serving(direction).values() for run in system.runs]
        return common_text({run.folder.name: run.text for run in runs}, direction)

    def _compared(
        self, cells: Mapping[str, Cell], samples: Mapping[str, Samples]
    ) -> dict[str, Cell]:
        """Add to each cell its difference from the first column, with an interval and a p-value."""
        first = self._table.runs[0]
        others = [column for column in cells if column != first and first in cells]
        return dict(cells) | {c: cells[c] | difference(samples[c], samples[first]) for c in others}


def _mean(directions: Sequence[Cell]) -> Cell:
    """Return one seed's mean scores over the directions."""
    return {metric: round(mean(cell[metric] for cell in directions), 2) for metric in _METRICS}
