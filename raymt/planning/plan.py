"""The training plan: everything that a worker is told about a run. `prepare` builds it."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from raymt.buckets.lease import Lease
from raymt.config.schema import ClusterSettings, TrainSettings
from raymt.data.pairs import Pairs, RowFilter
from raymt.languages import Direction
from raymt.model.architectures import Architecture, Half
from raymt.model.parameters import size_of
from raymt.planning.placement import Need, Placement, place
from raymt.planning.schedule import Schedule
from raymt.planning.tasks import Phase, Task
from raymt.storage.run_folder import Rewarm


@dataclass(frozen=True)
class ValidSet:
    """The validation sentences of one direction, as (source, reference) pairs."""

    direction: Direction
    pairs: list[tuple[str, str]]
    decides: bool  # whether its loss counts in early stopping and in choosing the model


@dataclass(frozen=True)
class EarlierModel:
    """The model from a run's last finish, which competes with the new one if it trains on."""

    modules: Mapping[str, Path]
    steps: list[int]  # of the checkpoints that were averaged into it
    beaten_from: int  # the step from which a new model has to validate better to replace it


class ModuleNeeds:
    """Which modules each task of a run needs on its encoding worker and on its decoding one."""

    def __init__(
        self,
        architecture: Architecture,
        phases: Sequence[Phase],
        trainable: frozenset[str],
        inherited: frozenset[str],
        aligns: bool,
    ) -> None:
        """`inherited` are the base model's modules, and `aligns` whether train.alignment is on."""
        self._architecture, self._trainable, self._inherited = architecture, trainable, inherited
        self._shares, self._sharing = bool(architecture.settings.sharings), architecture.sharing
        tasks, self._aligns = tasks_of(phases), aligns
        self._encoders = {architecture.half("encoder", task.direction) for task in tasks}
        self.by_task = {task: self.of(task.direction, self.teacher(task)) for task in tasks}
        synthesised = {synthesis.direction for phase in phases for synthesis in phase.syntheses}
        # Making synthetic data may need modules that no task trains.
        self.all = [*self.by_task.values(), *map(self.of, sorted(synthesised))]
        # A module that is not listed here is never loaded.
        self.modules = sorted({module for need in self.all for side in need for module in side})

    def of(self, direction: Direction, teacher: Half | None = None) -> Need:
        """Return a direction's modules by side. A teacher runs on the decoder's worker."""
        encoder, decoder = self._architecture.halves(direction)
        decoding = decoder.modules + (teacher.modules if teacher else ())
        return self._own_first(encoder.modules), self._own_first(decoding)

    def _own_first(self, modules: tuple[str, ...]) -> tuple[str, ...]:
        """Put shared layers last, since a half is routed to the owners of its first module."""
        if not self._shares:
            return modules
        return tuple(sorted(modules, key=lambda name: self._sharing(name) != "language"))

    def teacher(self, task: Task) -> Half | None:
        """Return the target language's encoder, if the task has an alignment loss.

        That loss (train.alignment) draws the source's encoding towards this encoder's encoding of
        the target sentence.
        """
        if not self._aligns or task.source == task.target:
            return None
        teacher = self._architecture.half("encoder", (task.target, task.source))
        learner = self._architecture.half("encoder", task.direction)
        exists = teacher in self._encoders or self._inherited.issuperset(teacher.modules)
        return teacher if exists and not self._trainable.isdisjoint(learner.modules) else None


def tasks_of(phases: Sequence[Phase]) -> list[Task]:
    """Return the tasks of all phases, each once."""
    return list(dict.fromkeys(task for phase in phases for task in phase.tasks))


@dataclass(frozen=True)
class TrainPlan:
    """What to train, on which data and from which weights. Every worker gets the same plan."""

    folder: Path  # the run folder
    settings: TrainSettings
    architecture: Architecture
    vocabularies: Mapping[str, Path]
    phases: tuple[Phase, ...]
    corpora: Mapping[str, Pairs]  # by the keys that the tasks use
    row_filter: RowFilter  # the length filter for synthetic pairs
    trainable: frozenset[str]
    stored: Mapping[str, Path]  # modules that start from a file and not from random weights
    inherited: frozenset[str] = frozenset()  # all of the base model's modules
    augmented: frozenset[str] = frozenset()  # those of them that were trained with train.augment
    valid: tuple[ValidSet, ...] = ()
    cluster: ClusterSettings = field(default_factory=ClusterSettings)
    rewarm: Rewarm | None = None  # the second warm-up of a run that was made longer
    earlier: EarlierModel | None = None  # the driver adds it, once it holds the folder's lock
    lease: Lease | None = None  # and this, if the folder is in a bucket

    @cached_property
    def schedule(self) -> Schedule:
        return Schedule(self.phases, self.settings)

    @cached_property
    def tasks(self) -> list[Task]:
        return tasks_of(self.phases)

    @cached_property
    def scheduled(self) -> list[Task]:
        """Return the tasks that get at least one batch. A very short run leaves some out."""
        batches = self.schedule.batches()
        tasks = (task for phase in self.schedule.phases for task in phase.tasks)
        with_batches = (task for task in tasks if any(batches[key] for key, _ in task.corpora))
        return list(dict.fromkeys(with_batches))

    @cached_property
    def scheduled_modules(self) -> set[str]:
        """Return the modules that some step uses."""
        return set().union(*(self.architecture.modules(task.direction) for task in self.scheduled))

    @cached_property
    def needs(self) -> ModuleNeeds:
        aligns = bool(self.settings.alignment)
        return ModuleNeeds(self.architecture, self.phases, self.trainable, self.inherited, aligns)

    @property
    def modules(self) -> list[str]:
        """Return the modules that the workers load, trainable or frozen."""
        return self.needs.modules

    @cached_property
    def sizes(self) -> dict[str, int]:
        """Return the number of parameters in each module."""
        return {module: self.architecture.size(module) for module in self.modules}

    def check_lease(self) -> None:
        """Raise an error if the run is in a bucket, and another writer has taken it over."""
        if self.lease:
            self.lease.check()

    def learns(self, half: Half) -> bool:
        """Return whether any of the half's modules is trainable."""
        return not self.trainable.isdisjoint(half.modules)

    def augments(self, task: Task) -> bool:
        """Return whether a task's batches are augmented.

        They are not if it has a frozen module that never learned stand-ins, and so cannot copy one.
        """
        if not self.settings.augment or task.kind == "denoise":
            return False
        modules = self.architecture.modules(task.direction)
        return all(name in self.trainable or name in self.augmented for name in modules)

    def modules_in(self, step: int) -> set[str]:
        """Return the modules that a step uses."""
        needs = (self.needs.by_task[task] for task in self.schedule.tasks_in(step))
        return {module for need in needs for side in need for module in side}

    def place(self, workers: int, nodes: Sequence[str] = ()) -> Placement:
        """Choose each module's workers. `nodes` says where each runs; by default, all on one."""
        need_of, accumulate = self.needs.by_task, self.settings.accumulate
        steps = [
            [need_of[task] for task in tasks for _ in range(accumulate)]
            for tasks in map(self.schedule.tasks_in, self.schedule.sample_steps())
        ]
        replicate = self.cluster.replicas == "auto"
        sharing = {module: self.architecture.sharing(module) for module in self.modules}
        return place(self.needs.all, steps, self.sizes, workers, replicate, nodes, sharing)


def generated_gradient_sizes(plan: TrainPlan, halves: Iterable[Half]) -> dict[str, int]:
    """Return the size of each CPG module's gradient, if replicas can sum a smaller one for it.

    In a CPG model, a generator makes the layers' weights from language embeddings. Replicas can sum
    the generator's gradient, or that of the layers which it generates. With few languages in a step
    the layers are smaller. Then every owner generates them all and back-propagates their summed
    gradient, which leaves nothing more to sum.

    In that case the result maps each generator to the size of the layers that it makes for
    `halves`, and each language embedding to 0. Otherwise, and for other architectures, it is empty.
    """
    architecture = plan.architecture
    sizes: Counter[str] = Counter()
    contexts: list[str] = []
    for half in dict.fromkeys(halves):
        if half.context:
            sizes[half.generator] += size_of(architecture.layer_layouts[half.side])
            contexts += half.context
    smaller = all(name in plan.trainable and n < plan.sizes[name] for name, n in sizes.items())
    return dict.fromkeys(contexts, 0) | sizes if smaller else {}
