"""Turn a study's runs, as they were written, into one whole config for each run folder."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from raymt.config.convert import convert
from raymt.config.load import RESOLVED, from_environment, resolved, root_is_emptied, without_root
from raymt.config.schema import FIXED_BY_A_BASE, TrainSettings
from raymt.config.sources import anchor, anchored_copy, apply_override, sets_root
from raymt.config.study_schema import StudyRun, require_run
from raymt.config.sweeps import (
    VARYING,
    Point,
    Variation,
    matching_point,
    overrides_for,
    require_few_runs,
)
from raymt.config.trees import Tree, flatten, overlay, section, unflatten
from raymt.errors import RaymtError

RUN_NAME = re.compile(r"(?!mlartifacts$)[A-Za-z0-9][\w-]{0,99}", re.ASCII)

Layer = tuple[Tree, Path]  # settings, and the folder that their paths are relative to


@dataclass
class WrittenRun:
    """An entry of `runs`, before its sweep and seeds are expanded."""

    name: str
    layers: list[Layer]  # the included files, the run's file, and last the run's own settings
    overrides: list[str] = field(default_factory=list)
    own_model: Tree = field(default_factory=dict)  # from overrides such as runs.NAME.model.width

    @cached_property
    def variation(self) -> Variation:
        variation = Variation()
        for tree, folder in self.layers:
            variation.update(tree, folder)
        for override in self.overrides:
            given: Tree = {}
            apply_override(given, override)
            variation.update(given, None)
        return variation

    @cached_property
    def points(self) -> list[Point]:
        return self.variation.points(self.name)

    def settings(self, point: Point) -> tuple[Tree, Any]:
        """Return a point's merged but unresolved settings, and its `base` as it was written."""
        swept = point.settings
        rooted = sets_root([*(tree for tree, _ in self.layers), unflatten(swept)], self.overrides)
        tree = merged(self.layers, rooted)
        if rooted and root_is_emptied(tree, [change for change, _ in self._changes(point)]):
            rooted = False
            tree = merged([(without_root(own), folder) for own, folder in self.layers], rooted)
        base = next((own["base"] for own, _ in reversed(self.layers) if "base" in own), None)
        for override, folder in self._changes(point):
            key = override.partition("=")[0]
            steps = section(tree, "train").get("steps")
            apply_override(tree, override)
            by_steps = key == "train.steps" or section(tree, "train").get("steps") != steps
            _keep_one_length(tree, key == "tokens" and bool(tree["tokens"]), by_steps)
            base = tree["base"] if key == "base" else base
            if folder:
                anchor(tree, folder, with_corpora=not rooted)
        anchor(tree, Path.cwd(), with_corpora=True)
        if "${" in str(base):  # it may turn out to be null, or a run's name
            base = resolved(tree | {"base": str(base)}, only=[("base",)])["base"]
        if base:  # which fixes the model, so the settings given for all runs are not meant for it
            free = {k: v for k, v in section(tree, "model").items() if k not in FIXED_BY_A_BASE}
            tree["model"] = section(self.layers[-1][0], "model") | free
        own_model = {k: v for k, v in flatten(self.own_model).items() if k not in swept}
        return overlay(tree, unflatten(own_model)), base

    def _changes(self, point: Point) -> list[tuple[str, Path | None]]:
        """Return the files' swept values, the overrides, and then the overrides' swept values."""
        swept = [
            (override, axis.folder)
            for axis, value in point.choices
            for override in overrides_for(axis, value)
        ]
        return [
            *(change for change in swept if change[1]),
            *((own, None) for own in self.overrides if first_key(own) not in VARYING),
            *(change for change in swept if not change[1]),
        ]


class RunCollector:
    """Collects the run folders that a study needs in `runs`, each one after its base."""

    def __init__(self, written: Mapping[str, WrittenRun], output: Path, whole: Tree) -> None:
        """`whole` has the resolved settings that all runs share, such as `tracking`."""
        self._written, self._output, self._whole = written, output, whole
        self.runs: dict[str, StudyRun] = {}

    def points(self, name: str) -> list[Point]:
        """Return all the points of a run, or the one point that has this name."""
        run = name.partition(".")[0]
        require_run(run if run in self._written else name, self._written)
        points = self._written[run].points
        if name == run:
            return points
        require_run(name, [point.name for point in points])
        return [point for point in points if point.name == name]

    def collect(self, names: Iterable[str]) -> dict[str, tuple[str, ...]]:
        """Add the named runs or points, and return each point's folders, one for each seed."""
        wanted: dict[str, Point] = {}
        count = 0
        for name in names:
            new = {point.name: point for point in self.points(name) if point.name not in wanted}
            wanted |= new
            count += sum(len(point.seeds) or 1 for point in new.values())
            require_few_runs(count)
        return {
            name: tuple(self._add(point, seed) for seed in point.seeds or [None])
            for name, point in wanted.items()
        }

    def _add(self, point: Point, seed: int | None, waiting: tuple[str, ...] = ()) -> str:
        """Add one seed of a point, after its base, and return the name of its folder."""
        tree, base = self._written[point.run].settings(point)
        tree |= {key: value for key, value in self._whole.items() if key != RESOLVED}
        name = point.name
        if seed is not None and seed != _seed_of(tree):  # the run's own seed keeps the plain name
            name = point.name_with_seed(seed)
            apply_override(tree, f"train.seed={seed}")
        if name in waiting:
            raise RaymtError(f"The runs {', '.join(waiting)} are each other's base. Change one.")
        if name not in self.runs:
            found = self._find_base(point, base, tree)
            if base:
                _check_swept_model(point, found[0] if found else None)
            after = self._add(*found, (*waiting, name)) if found else None
            if after:
                tree["base"] = str(self._output / after)
            tree, tokens = self._resolved(name, after, tree)
            self.runs[name] = StudyRun(tree, tokens, after, point.name, seed, point.settings)
            require_few_runs(len(self.runs))
        return name

    def _find_base(self, point: Point, base: Any, tree: Tree) -> tuple[Point, int | None] | None:
        """Return the point and the seed that a run builds on, or None if `base` names no run."""
        if not isinstance(base, str):
            return None
        run = base.partition(".")[0]
        candidates = self._written[run].points if run in self._written else []
        seeded = {p.name_with_seed(seed): (p, seed) for p in candidates for seed in p.seeds}
        if base in seeded:
            return seeded[base]
        named = [candidate for candidate in candidates if base in (run, candidate.name)]
        if not named:
            meant_as_name = RUN_NAME.fullmatch(base) or (candidates and not re.search("[/$]", base))
            if meant_as_name and not os.path.exists(tree["base"]):
                require_run(base, [*(p.name for p in candidates), *seeded] or self._written)
            return None
        chosen = matching_point(point, named) if base == run else named[0]
        if not chosen.seeds:
            return chosen, None
        if (seed := _seed_of(tree)) not in chosen.seeds:
            raise RaymtError(
                f"The run {point.name} has the seed {seed}, which its base {chosen.name} lacks. "
                "Give both runs the same `seeds`, or name one seed, as in base: "
                f"{chosen.name_with_seed(chosen.seeds[0])}"
            )
        return chosen, seed

    def _resolved(self, name: str, after: str | None, tree: Tree) -> tuple[Tree, int | None]:
        """Return a run's config as `raymt train` takes it, and its budget of tokens."""
        whole = self._whole
        tree = resolved(tree, only=[(key,) for key in tree if key not in whole])
        tokens = convert(int | None, tree.pop("tokens", None), "tokens")
        if tokens is not None and tokens < 1:
            raise RaymtError(f"tokens must be at least 1, not {tokens}.")
        del tree["parallel"]
        tree["output"] = str(self._output / name)
        withheld = from_environment(whole) | from_environment(tree)
        if "output" in withheld:
            if after:
                withheld["base"] = f"{withheld['output']}/{after}"
            withheld["output"] += f"/{name}"
        if RESOLVED in whole or RESOLVED in tree:
            tree[RESOLVED] = {k: v for k, v in withheld.items() if k.partition(".")[0] in tree}
        return tree, tokens


def first_key(override: str) -> str:
    """Return the top-level key of an override, such as `train` for train.steps=500."""
    return re.split(r"[.=\[]", override, maxsplit=1)[0]


def merged(layers: Sequence[Layer], rooted: bool) -> Tree:
    """Merge the layers in order, with absolute paths and without `sweep` and `seeds`.

    `rooted` says that there is a data.root, which the corpora's paths stay relative to.
    """
    result: Tree = {}
    for written, folder in layers:
        settings = {key: value for key, value in written.items() if key not in VARYING}
        tree = anchored_copy(settings, folder, with_corpora=not rooted)
        by_tokens, by_steps = bool(tree.get("tokens")), "steps" in section(tree, "train")
        if by_tokens and by_steps:
            raise RaymtError("tokens and train.steps both set the length of a run. Keep one.")
        result = overlay(result, tree)
        _keep_one_length(result, by_tokens, by_steps)
    return result


def _keep_one_length(tree: Tree, by_tokens: bool, by_steps: bool) -> None:
    """Of `tokens` and `train.steps`, keep only the one that was just given."""
    if by_tokens:
        section(tree, "train").pop("steps", None)
    if by_steps:
        tree.pop("tokens", None)


def _seed_of(tree: Tree) -> int:
    if "${" in str(section(tree, "train").get("seed")):
        tree = resolved(tree, only=[("train", "seed")])
    seed: int = convert(int, section(tree, "train").get("seed", TrainSettings.seed), "train.seed")
    return seed


def _check_swept_model(point: Point, base: Point | None) -> None:
    """Refuse to sweep what the base fixes, since all the points would then be the same model."""
    inherited = base.settings if base else {}
    for key, value in point.settings.items():
        group, _, setting = key.partition(".")
        fixed = group == "model" and setting in FIXED_BY_A_BASE
        if fixed and (key, value) not in inherited.items():
            raise RaymtError(
                f"The run {point.run} cannot sweep {key}, which comes from its base. Give the base "
                f"the same sweep, or give this run sweep: {{{key}: null}}."
            )
