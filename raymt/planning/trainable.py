"""Decide which directions a run trains, and which modules it may change."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from raymt.errors import RaymtError
from raymt.languages import Direction, chosen_directions, direction_name
from raymt.model.adapters import tuned_directions, tuned_module
from raymt.model.backbones.base import SIDES
from raymt.planning.corpora import Corpora
from raymt.planning.islands import connected
from raymt.planning.run_config import RunConfig


class Trainable:
    """What a run may train, given its action, train.directions and train.modules.

    `directions` are the ones that it trains on parallel data. Mistakes in those two settings are
    reported here.
    """

    def __init__(self, run: RunConfig, corpora: Corpora) -> None:
        self._run, self._architecture = run, corpora.architecture
        self._base_modules = run.base.manifest.modules if run.base else {}
        self._base_directions = set(run.base.directions) if run.base else set()
        self._patterns = run.config.train.modules
        self._check_patterns(self._base_modules, "of the base model")
        train, languages = run.config.train, run.config.languages
        self._adapters = {
            name
            for direction in tuned_directions(self._architecture.tuned).get(train.domain, ())
            if train.tunes_adapters
            for name in (tuned_module(side, direction, train.domain) for side in SIDES)
        }
        self.directions = chosen_directions(
            train.directions, languages, lambda pair: corpora.covers(pair) and self.trains(pair)
        )
        for direction in self.directions:
            self._check_direction(direction, corpora)
        if not self.directions:
            raise RaymtError(
                f"The data holds no direction for {run.action} to train. {self._advice}"
            )
        self._check_partners()
        used = {name for pair in self.directions for name in self._architecture.modules(pair)}
        self._check_patterns(used, "that the data's directions use")

    def may_change(self, module: str) -> bool:
        """Return whether a module is trainable, and not frozen.

        `train` and `add-language` change only new modules. `finetune` changes only those of the
        base model that match train.modules or, with train.adapter, only those adapters.
        """
        if self._run.config.train.tunes_adapters:
            return module in self._adapters
        if self._run.action != "finetune":
            return module not in self._base_modules
        patterns = self._patterns or ("*",)
        return module in self._base_modules and any(
            fnmatchcase(module, pattern) for pattern in patterns
        )

    def trains(self, direction: Direction) -> bool:
        """Return whether the run may train the direction, and would change a module by it."""
        if not self._architecture.has(direction):
            return False
        modules = self._architecture.modules(direction)
        if self._run.action == "add-language" and direction in self._base_directions:
            # A pairwise base may serve it through a pivot. New modules would change its output.
            return False
        needed = modules - self._adapters
        if self._run.action == "finetune" and not needed <= self._base_modules.keys():
            return False
        return any(map(self.may_change, modules))

    @property
    def _advice(self) -> str:
        if self._run.action == "finetune":
            return (
                "finetune needs a direction that the base has, and that uses one of train.modules. "
                "A domain's adapters are trained with train.adapter=NAME."
            )
        return (
            "add-language leaves the base's modules as they are, so it needs data with a new "
            "language, which must be listed in `languages`. Where it would have no new module, "
            "as for a second side in layers that are all shared, use `raymt finetune`."
        )

    def _check_direction(self, direction: Direction, corpora: Corpora) -> None:
        name = direction_name(direction)
        if direction[0] == direction[1]:
            raise RaymtError(
                f"The direction {name} has one language on both sides. To train that, set "
                "train.autoencode, and take the direction out of train.directions."
            )
        if not corpora.covers(direction):
            raise RaymtError(
                f"No corpus has both sides of {name}. Add one to data.train, or take the direction "
                "out of train.directions."
            )
        if not self._architecture.has(direction):
            raise RaymtError(
                f"The imported model cannot read {direction[0]} or cannot write {direction[1]}. "
                f"Take {name} out of train.directions."
            )
        halves = zip(direction, self._architecture.halves(direction), strict=True)
        if any(half.vocabulary != self._architecture.vocabulary(code) for code, half in halves):
            raise RaymtError(
                f"{name} cannot be trained, since this Marian model cuts {direction[0]} into other "
                "pieces as a source than as a target. Leave that direction out of train.directions."
            )
        if not self.trains(direction):
            raise RaymtError(f"{name} has nothing for {self._run.action} to train. {self._advice}")

    def _check_partners(self) -> None:
        """Require that the data connects each new language to a language of the base model.

        Otherwise nothing would teach it the representation that the base's modules use.
        """
        base = self._run.base
        if base is None:
            return
        for group in connected(self.directions):
            if (base.sources | base.targets).isdisjoint(group):
                raise RaymtError(
                    f"No data pairs {', '.join(group)} with a language of the base model. Add a "
                    f"corpus with one of: {', '.join(base.manifest.languages)}."
                )

    def _check_patterns(self, modules: Iterable[str], which: str) -> None:
        """Require each pattern in train.modules to match one of `modules`, described by `which`."""
        names = sorted(modules)
        for pattern in self._patterns:
            if not any(fnmatchcase(name, pattern) for name in names):
                raise RaymtError(
                    f"'{pattern}' in train.modules matches no module {which}. Give names or "
                    f"patterns such as */de from: {', '.join(names[:40])}."
                )
