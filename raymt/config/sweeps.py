"""Read a study's `sweep` and `seeds`, and name the points of a sweep and their run folders.

A *point* is one combination of the swept values. It is one system in a report, and it is trained
once for each seed. A name depends only on the run, its swept values and its seed, so a study that
gains a value or a seed finds its finished runs again.
"""

import hashlib
import itertools
import json
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from raymt.config.convert import convert
from raymt.config.trees import Tree, flatten, map_leaves
from raymt.errors import RaymtError

VARYING = ("seeds", "sweep")
MAX_RUNS = 500  # in a study, counting each seed of each point

_LENGTHS = {"tokens", "train.steps"}  # two ways to give one setting
_MAX_VALUE, _MAX_NAME = 40, 150  # characters in a folder's name
_NUMBER = re.compile(r"[+-]?(\d[\d_]{0,20}(\.\d{0,20})?|\.\d{1,20})([eE][+-]?\d\d?)?", re.ASCII)


@dataclass(frozen=True)
class Axis:
    """One swept setting."""

    key: str
    values: tuple[Any, ...]
    folder: Path | None  # which its paths are relative to; None if it came from an override

    @property
    def settings(self) -> set[str]:
        """The dotted keys that it sets. There are several if its values are sections."""
        return {key for value in self.values for key in flatten({self.key: value})}


@dataclass(frozen=True)
class Point:
    """A run with one value for each swept setting. A run without a sweep is its own one point."""

    run: str
    choices: tuple[tuple[Axis, Any], ...]
    seeds: tuple[int, ...]

    @property
    def settings(self) -> Tree:
        """The swept values by dotted key, in one spelling, with any `${...}` unresolved."""
        return flatten({axis.key: _normalised(value) for axis, value in self.choices})

    @property
    def name(self) -> str:
        """Such as `modular.learning_rate-0.002`. A written name has no dot, so none can clash."""
        parts = [_label(key, value) for key, value in sorted(self.settings.items())]
        name = ".".join([self.run, *parts])
        return name if len(name) <= _MAX_NAME else f"{name[: _MAX_NAME - 9]}-{_digest(name)}"

    def name_with_seed(self, seed: int) -> str:
        return f"{self.name}.seed-{seed}"


@dataclass
class Variation:
    """The sweep and the seeds of one run, gathered from its files and overrides in order."""

    seeds: tuple[int, ...] = ()
    axes: dict[str, Axis] = field(default_factory=dict)

    def update(self, tree: Tree, folder: Path | None) -> None:
        """Take in a later file, run or override. A setting that it gives is no longer varied."""
        given = flatten({key: value for key, value in tree.items() if key not in VARYING})
        fixed = set(given) | (_LENGTHS if any(given.get(key) for key in _LENGTHS) else set())
        self.axes = {k: axis for k, axis in self.axes.items() if not _covers(fixed, axis.settings)}
        if "seeds" in tree or "train.seed" in fixed:
            self.seeds = _read_seeds(tree.get("seeds"))
        if "sweep" in tree:
            sweep = _read_sweep(tree["sweep"])
            self.axes = self.axes if sweep else {}
            for key, values in sweep.items():
                if values is None:
                    self.axes.pop(key, None)
                else:
                    self.axes[key] = Axis(key, _read_values(key, values), folder)

    def points(self, run: str) -> list[Point]:
        """Return the grid of the swept values, in which the last setting changes fastest."""
        axes = list(self.axes.values())
        require_few_runs(math.prod(len(axis.values) for axis in axes) * (len(self.seeds) or 1))
        self._check_overlaps()
        grid = itertools.product(*(axis.values for axis in axes))
        points = [Point(run, tuple(zip(axes, row, strict=True)), self.seeds) for row in grid]
        if twice := _repeated(point.name.lower() for point in points):
            raise RaymtError(f"The sweep gives the run {twice} twice. List each value once.")
        return points

    def _check_overlaps(self) -> None:
        for first, second in itertools.permutations(self.axes.values(), 2):
            if _covers(first.settings, second.settings) or {first.key, second.key} == _LENGTHS:
                raise RaymtError(
                    f"sweep.{first.key} and sweep.{second.key} change the same setting. Keep one."
                )
        if self.seeds and any("train.seed" in axis.settings for axis in self.axes.values()):
            raise RaymtError(
                "`seeds` and the sweep both set train.seed. Keep `seeds` for the mean of the "
                "seeds, or the sweep for a column for each."
            )


def require_few_runs(count: int) -> None:
    if count > MAX_RUNS:
        raise RaymtError(
            f"The study has more than {MAX_RUNS} runs, counting each seed of each point of a "
            "sweep. List fewer values or seeds, or split it into studies with the same `output`."
        )


def overrides_for(axis: Axis, value: Any) -> list[str]:
    """Return the `key=value` overrides that give a swept setting one of its values."""
    settings = flatten({axis.key: value}).items()
    return [f"{key}={json.dumps(own, ensure_ascii=False, default=str)}" for key, own in settings]


def matching_point(point: Point, bases: Sequence[Point]) -> Point:
    """Return the one point of a base's sweep that agrees with `point` on what both sweep."""
    own = point.settings
    matches = [b for b in bases if all(own.get(k, v) == v for k, v in b.settings.items())]
    if len(matches) != 1:
        problem = "several points of its sweep fit" if matches else "no point of its sweep fits"
        raise RaymtError(
            f"The run {point.name} builds on {bases[0].run}, and {problem}. Give both runs the "
            f"same sweep, or name one point, as in base: {(matches or bases)[0].name}"
        )
    return matches[0]


def _read_seeds(given: Any) -> tuple[int, ...]:
    seeds: tuple[int, ...] = convert(tuple[int, ...], _as_list(given), "seeds")
    if any(seed < 0 for seed in seeds) or len(set(seeds)) < len(seeds):
        raise RaymtError("seeds must be different whole numbers from 0 up, as in [1, 2, 3].")
    return seeds


def _read_sweep(given: Any) -> Tree:
    """Return a sweep's lists by dotted key, whether it was written nested or with dots."""
    if isinstance(given, str) and given.startswith("{"):  # an override with a dotted key inside
        from raymt.config.yaml_parser import parse_yaml

        given = parse_yaml(given, "The override sweep")
    if not isinstance(given, dict | None):
        raise RaymtError(
            "sweep must give a list of values for each setting, as in "
            "sweep: {train.learning_rate: [0.002, 0.004]}."
        )
    return {re.sub(r"\[(\d+)\]", r".\1", key): own for key, own in flatten(given or {}).items()}


def _read_values(key: str, given: Any) -> tuple[Any, ...]:
    if not re.fullmatch(r"[\w-]+(\.[\w-]+)*", key, re.ASCII):
        raise RaymtError(f"'{key}' in the sweep names no setting. Write it as train.learning_rate.")
    values = _as_list(given)
    if not values or (isinstance(given, str) and "${" in given):
        raise RaymtError(f"sweep.{key} must be a list of one or more values. Write them in [ ].")
    return tuple(values)


def _as_list(given: Any) -> list[Any]:
    """Return a list from a list, a range, one value, or the `1,2,3` of a command line."""
    if isinstance(given, str) and "${" not in given:
        given = [part.strip() for part in given.split(",")]
    if isinstance(given, str | dict) or not isinstance(given, Iterable):
        return [] if given is None else [given]
    items = list(itertools.islice(given, MAX_RUNS + 1))
    require_few_runs(len(items))
    return items


def _covers(keys: Iterable[str], others: Iterable[str]) -> bool:
    """Return whether one of the keys is among the others, or is a section or list above one."""
    return any(f"{other}.".startswith(f"{key}.") for key in keys for other in others)


def _repeated(names: Iterable[str]) -> str | None:
    ordered = sorted(names)
    return next((first for first, second in itertools.pairwise(ordered) if first == second), None)


def _normalised(value: Any) -> Any:
    """Return a value such that 2e-3 and 0.002, as text from YAML or as numbers, are all equal."""

    def scalar(_: object, leaf: Any) -> Any:
        text = str(leaf)
        if _NUMBER.fullmatch(text) and not re.search(r"_(?!\d)", text):
            return int(number) if (number := float(text)).is_integer() else number
        return None if leaf is None else {"true": True, "false": False}.get(text.lower(), text)

    return map_leaves(value, scalar)


def _label(key: str, value: Any) -> str:
    """Return a setting's part of a folder name. A value that had to be cut gets a hash."""
    short_key = re.sub(r"[^\w-]", "_", key.partition(".")[2] or key, flags=re.ASCII)
    items = value if isinstance(value, list) else [value]
    text = "_".join(item if isinstance(item, str) else json.dumps(item) for item in items)
    if len(text) > _MAX_VALUE or not re.fullmatch(r"[\w-]+(\.[\w-]+)*", text, re.ASCII):
        words = "-".join(re.findall(r"\w+", text, re.ASCII))
        text = f"{words[9 - _MAX_VALUE :]}-{_digest(text)}".lstrip("-")
    return f"{short_key}-{text}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]
