"""Choose a run's tasks, and arrange them in phases.

Every phase has a supervised task for each direction with parallel data. Beside those come copying
(train.autoencode) and a bridge between islands (train.bridge), which is denoising, a last phase on
data made through a pivot, or both. Back-translation starts a new phase each time that it renews its
data.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import get_args

from raymt.config.schema import Sharing
from raymt.data.pairs import Pairs
from raymt.errors import RaymtError
from raymt.languages import Direction, all_directions
from raymt.planning.corpora import Corpora, Part
from raymt.planning.islands import Link, find_islands
from raymt.planning.run_config import RunConfig
from raymt.planning.schedule import Schedule, may_pivot, pivot_start
from raymt.planning.tasks import REVERSED, Kind, Phase, Synthesis, Task, in_rounds, sampling_shares
from raymt.planning.trainable import Trainable
from raymt.storage.run_folder import synthetic_pairs

_MOST_PHASES = 100_000
_MOST_DIRECTIONS_TO_PIVOT = 250  # under `auto`, whose phase is too short to serve more

CorpusShares = tuple[tuple[str, float], ...]  # a task's corpora: (key, share) for each


class Curriculum:
    """A run's phases and their tasks, and the corpora that those read.

    Attributes:
        phases: The result, in order.
        pairs: The sentence pairs behind each corpus key that a task or a synthesis uses.
        parts: The parallel data of each direction that this run trains.
        supervised: Those directions, and the ones that the base model had parallel data for.
        islands: The islands that the parallel data and the base model's tasks leave.
        bridge: train.bridge, with `auto` resolved.
        unbridged: The zero-shot directions that cross islands even with the bridge.
    """

    def __init__(self, run: RunConfig, corpora: Corpora, trainable: Trainable) -> None:
        self._run, self._corpora, self._trainable = run, corpora, trainable
        train = run.config.train  # a run that is ended early keeps the phases of its whole length
        self._settings = dataclasses.replace(train, steps=run.planned_steps or train.steps)
        self.pairs: dict[str, Pairs] = {}

        # The supervised tasks. The shares of all other tasks are measured against theirs.
        self.parts = {direction: corpora.parallel(direction) for direction in trainable.directions}
        self._supervised_tasks = [
            self._task(direction, "supervised", parts) for direction, parts in self.parts.items()
        ]
        self._supervised_share = sum(task.share for task in self._supervised_tasks)
        self.supervised = {*self.parts, *(run.base.supervised if run.base else ())}

        # The zero-shot directions, and the islands that they would have to cross.
        base_tasks = run.base.manifest.trained if run.base else ()
        trained = [*self.parts, *((task.source, task.target) for task in base_tasks)]
        self._sources = {source for source, _ in trained}
        self._targets = {target for _, target in trained}
        self._trained_layers = {name for pair in trained for name in self._link(pair)}
        self._zero_shot = [
            pair
            for pair in all_directions(run.languages)
            if pair not in self.supervised and self._has_trained_halves(pair)
        ]
        zero_shot_links = {pair: self._link(pair) for pair in self._zero_shot}
        self.islands = find_islands(map(self._link, trained), zero_shot_links)

        # The bridge and the phases.
        self.bridge = self._choose_bridge()
        self.phases = self._with_synthesis_sizes(self._build_phases())
        trained += [task.direction for phase in self.phases for task in phase.tasks]
        self.unbridged = find_islands(map(self._link, trained), zero_shot_links).stranded

    @property
    def languages(self) -> list[str]:
        """Return the languages of every task, and of every translation into synthetic data."""
        directions = [task.direction for phase in self.phases for task in phase.tasks]
        directions += [one.direction for phase in self.phases for one in phase.syntheses]
        return sorted({code for direction in directions for code in direction})

    def _choose_bridge(self) -> str:
        """Resolve `auto`: a bridge, if the run can improve a direction that crosses islands."""
        if self._settings.bridge != "auto":
            return self._settings.bridge
        stranded = list(filter(self._trainable.trains, self.islands.stranded))
        if not (stranded and self._monolingual_tasks("denoise")):
            return "none"
        pivots = (
            self._run.config.model.recipe == "fast"
            and self._run.base is None  # whose other languages the workers would have to load
            and not self._settings.back_translate_every
            and may_pivot(self._settings)
            and len(self._zero_shot) <= _MOST_DIRECTIONS_TO_PIVOT
            and all(self._hub_data(*pair) for pair in stranded)
        )
        return "pivot" if pivots else "denoise"

    def _denoises(self) -> bool:
        """Return whether the bridge has denoising tasks.

        The pivot phase that `auto` chooses needs none after a lexicon start. It keeps them for
        monolingual text, which nothing else would read.
        """
        if (self._settings.bridge, self.bridge) == ("auto", "pivot"):
            has_text = any(map(self._corpora.has_unpaired, self._run.config.languages))
            return has_text or not self._settings.lexicon_start
        return self.bridge != "none"

    def _build_phases(self) -> list[Phase]:
        """Build the main phase, one for each round of back-translation, and the pivot phase."""
        copying: list[Task] = []
        denoising: list[Task] = []
        if self._settings.autoencode:
            copying = self._required_monolingual_tasks("copy", "train.autoencode")
        if self._denoises():
            denoising = self._required_monolingual_tasks("denoise", "train.bridge")
        end = self._pivot_start() if self.bridge == "pivot" else self._settings.steps

        phases = [Phase("main", 0, self._with_supervised([*copying, *denoising]))]
        for start in self._back_translation_starts(end):
            tasks, syntheses = self._back_translation_tasks(start)
            all_tasks = self._with_supervised([*copying, *denoising, *tasks])
            phases.append(Phase("back-translation", start, all_tasks, tuple(syntheses)))
        if self.bridge == "pivot":
            tasks, syntheses = self._pivot_tasks(end)
            all_tasks = self._with_supervised([*copying, *tasks])
            phases.append(Phase("pivot", end, all_tasks, tuple(syntheses)))
        return phases

    def _pivot_start(self) -> int:
        """Return the step at which the pivot phase starts."""
        if self._settings.steps < 2:
            raise RaymtError("train.bridge=pivot needs at least 2 steps. Raise train.steps.")
        return pivot_start(self._settings)

    def _back_translation_starts(self, end: int) -> Sequence[int]:
        """Return the steps before `end` at which the model back-translates anew."""
        every = self._settings.back_translate_every
        if not every:
            return ()
        if end // every > _MOST_PHASES:
            raise RaymtError(
                f"A run can back-translate at most {_MOST_PHASES:,} times. Raise "
                f"train.back_translate_every to {end // _MOST_PHASES + 1:,} or more."
            )
        if every >= end:
            limit = "the pivot phase starts" if self.bridge == "pivot" else "the run ends"
            raise RaymtError(
                f"train.back_translate_every is {every}, so back-translation never comes before "
                f"{limit} at step {end}. Lower it, or raise train.steps."
            )
        return range(every, end, every)

    def _monolingual_tasks(self, kind: Kind) -> list[Task]:
        """Return a `denoise` or `copy` task for each language that can have one.

        A language can if other directions train both of its halves. If it has monolingual text,
        it is enough that they train those halves' layers, as where the layers are shared. Each
        task gets the share of an average supervised direction, and a denoising task
        train.denoise_share of that.
        """
        share = self._supervised_share / len(self._supervised_tasks)
        share *= self._settings.denoise_share if kind == "denoise" else 1
        tasks = []
        for code in self._run.config.languages:
            pair = code, code
            can_be_joined = self._has_trained_halves(pair) or (
                self._corpora.has_unpaired(code) and self._has_trained_layers(pair)
            )
            if can_be_joined and self._trainable.trains(pair):
                parts = self._corpora.text(code)
                if parts:
                    tasks.append(self._task(pair, kind, parts, share))
        return tasks

    def _required_monolingual_tasks(self, kind: Kind, setting: str) -> list[Task]:
        """Return `_monolingual_tasks`, or raise an error that names `setting` if there are none."""
        if tasks := self._monolingual_tasks(kind):
            return tasks
        raise RaymtError(
            f"{setting} cannot be used here: it needs a language whose encoder and decoder are "
            "both trained and can be joined. A pairwise model has none, nor has an imported one "
            "that translates one way. Remove the setting, or train both directions of a pair."
        )

    def _back_translation_tasks(self, start: int) -> tuple[list[Task], list[Synthesis]]:
        """Return the back-translation tasks of the phase at `start`, and the data to make.

        For a-b, the model translates monolingual b text into a, and then trains on the results
        with the real b text as the target. The task gets as many batches as the real a-b pairs.
        """
        tasks: list[Task] = []
        syntheses: list[Synthesis] = []
        for supervised in self._supervised_tasks:
            source, target = supervised.direction
            parts = self._corpora.text(target, unpaired=True)
            if parts and (target, source) in self.supervised:
                text = self._task((target, target), "back-translation", parts, supervised.share)
                corpora = self._add_syntheses(start, syntheses, text, (target, source))
                tasks.append(Task(source, target, "back-translation", supervised.share, corpora))
        if not tasks:
            raise RaymtError(
                "train.back_translate_every needs unpaired text in a language that is trained in "
                "both directions. Add data.mono, or give a corpus a `fraction`."
            )
        return tasks, syntheses

    def _pivot_tasks(self, start: int) -> tuple[list[Task], list[Synthesis]]:
        """Return a task on synthetic data for each zero-shot direction, and the data to make.

        For de-fr with English as the hub, the model translates the English side of the en-fr
        data into German, so that the French target is real text. If only German has data with the
        hub, de-fr trains on the pairs for fr-de the other way round, with a synthetic target.
        """
        syntheses: list[Synthesis] = []
        synthetic: dict[Direction, CorpusShares] = {}

        def synthesise(source: str, target: str) -> CorpusShares:
            hub_data = self._hub_data(source, target)
            if hub_data is None:
                return ()
            return self._add_syntheses(start, syntheses, hub_data, (hub_data.source, source))

        wanted = [pair for pair in self._zero_shot if self._trainable.trains(pair)]
        for source, target in wanted:
            if corpora := synthesise(source, target):
                synthetic[source, target] = corpora
        for source, target in wanted:
            if (source, target) in synthetic:
                continue
            if opposite := synthetic.get((target, source)) or synthesise(target, source):
                synthetic[source, target] = tuple((key + REVERSED, n) for key, n in opposite)
                self.pairs |= {key + REVERSED: self.pairs[key].reverse() for key, _ in opposite}
        if not synthetic:
            raise RaymtError(
                "train.bridge is pivot, but no zero-shot direction has a pivot with data on both "
                "legs. Set train.bridge to auto."
            )
        # Together, these tasks get as many batches as the real pairs.
        share = self._supervised_share / len(synthetic)
        tasks = [Task(*pair, "pivot", share, corpora) for pair, corpora in synthetic.items()]
        return tasks, syntheses

    def _hub_data(self, source: str, target: str) -> Task | None:
        """Return the largest hub-target data whose hub the model can translate into `source`.

        The result only carries the corpora and their shares. It is never trained as a task.
        """
        by_hub = {}
        for hub in self._run.languages:
            has_data = (hub, target) in self.parts or (target, hub) in self.parts
            if has_data and (hub, source) in self.supervised:
                by_hub[hub] = self._corpora.parallel((hub, target))
        if not by_hub:
            return None
        hub = max(by_hub, key=lambda code: sum(part.size for part in by_hub[code]))
        return self._task((hub, target), "pivot", by_hub[hub])

    def _add_syntheses(
        self, start: int, syntheses: list[Synthesis], original: Task, direction: Direction
    ) -> CorpusShares:
        """Append a synthesis for each of `original`'s corpora, and return the corpora that result.

        The source sides are to be translated in `direction`, as the phase at `start` begins.
        `_with_synthesis_sizes` later says how much of them.
        """
        corpora = []
        for corpus, share in original.corpora:
            key = f"{corpus}:{direction[1]}:{start}"
            self.pairs[key] = synthetic_pairs(self._run.folder, start, len(syntheses))
            syntheses.append(Synthesis(key, corpus, direction, batches=0))
            corpora.append((key, share))
        return tuple(corpora)

    def _with_synthesis_sizes(self, phases: list[Phase]) -> tuple[Phase, ...]:
        """Set each synthesis to translate about as many batches as its phase will read."""
        schedule = Schedule(phases, self._settings)
        ends = [*(phase.start for phase in phases[1:]), self._settings.steps]
        sized = []
        for number, (phase, end) in enumerate(zip(phases, ends, strict=True)):
            read = schedule.batches_in(number, end - phase.start)
            syntheses = tuple(
                dataclasses.replace(one, batches=max(1, read[one.key], read[one.key + REVERSED]))
                for one in phase.syntheses
            )
            sized.append(dataclasses.replace(phase, syntheses=syntheses))
        return tuple(sized)

    def _task(
        self, direction: Direction, kind: Kind, parts: Sequence[Part], share: float | None = None
    ) -> Task:
        """Build a task, and enter its corpora in `pairs` under keys such as `supervised:en>de:0`.

        With no `share` given, it follows from the data's size by temperature sampling.
        """
        prefix = f"{kind}:{'>'.join(direction)}"
        by_key = {f"{prefix}:{i}": part for i, part in enumerate(parts) if part.size}
        self.pairs |= {key: part.pairs for key, part in by_key.items()}
        shares = sampling_shares(
            {key: part.size for key, part in by_key.items()},
            {key: part.weight for key, part in by_key.items()},
            self._run.config.data.temperature,
        )
        return Task(*direction, kind, share or sum(shares.values()), tuple(shares.items()))

    def _with_supervised(self, others: Iterable[Task]) -> tuple[Task, ...]:
        """Return all of a phase's tasks, the supervised ones and `others`, in round-robin order."""
        tasks = [*self._supervised_tasks, *others]
        used = {code for task in tasks for code in task.direction}
        codes = [code for code in self._run.languages if code in used]
        return tuple(in_rounds(tasks, codes))

    def _link(self, direction: Direction) -> Link:
        """Return the least shared layers of each half. They can keep a representation apart."""
        architecture = self._corpora.architecture

        def breadth(module: str) -> int:
            return get_args(Sharing).index(architecture.sharing(module))

        encoder, decoder = (
            min(half.layers, key=breadth) if half.layers[1:] else half.layers[0]
            for half in architecture.halves(direction)
        )
        return encoder, decoder

    def _has_trained_layers(self, direction: Direction) -> bool:
        return set(self._link(direction)) <= self._trained_layers

    def _has_trained_halves(self, direction: Direction) -> bool:
        """Return whether parallel data or the base model trains both halves of the direction."""
        source, target = direction
        has_languages = source in self._sources and target in self._targets
        has_languages = has_languages and self._corpora.architecture.has(direction)
        return has_languages and self._has_trained_layers(direction)
