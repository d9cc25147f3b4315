"""Prepare a run: from its config to its data, its tasks and its training plan.

All of this happens before a worker starts, so that mistakes show before Ray does.
"""

from dataclasses import dataclass
from functools import cache

from raymt.config.schema import DecodeSettings
from raymt.data import versions
from raymt.data.held_out import HeldOut, SentenceKeys, merge_keys, read_keys, spread
from raymt.data.shards import Pool
from raymt.errors import RaymtError
from raymt.files import value_hash
from raymt.languages import Direction, all_directions
from raymt.model.architectures import Architecture
from raymt.planning.corpora import Corpora
from raymt.planning.coverage import cover_evenly
from raymt.planning.curriculum import Curriculum
from raymt.planning.plan import ModuleNeeds, TrainPlan, ValidSet, tasks_of
from raymt.planning.run_config import RunConfig
from raymt.planning.tasks import Phase
from raymt.planning.trainable import Trainable
from raymt.planning.warm_start import WarmStart, choose_warm_starts
from raymt.storage.model_folder import module_path
from raymt.storage.run_folder import RunFolder


@dataclass(frozen=True)
class PreparedRun:
    """A run's plan, which the workers get, with what only the driver needs beside it."""

    run: RunConfig
    corpora: Corpora
    curriculum: Curriculum
    plan: TrainPlan
    warm_starts: list[WarmStart]
    valid: HeldOut
    test: HeldOut  # without the pairs that the base was trained on
    base_overlap: SentenceKeys  # the sentences of data.test that the base was trained on
    excluded_test_count: int  # the rows of data.test that `test` lacks

    @property
    def affected(self) -> list[Direction]:
        """Return the base model's directions that use a module which this run changes."""
        base = self.run.base
        if base is None:
            return []
        changes = cache(lambda leg: self.plan.architecture.modules(leg) & self.plan.trainable)
        return [d for d in base.directions if any(map(changes, base.legs(d)))]

    @property
    def model_decode(self) -> DecodeSettings:
        """Return the decoding settings to store in the model, which apply to all its directions.

        They remain the base's unless this run changes every direction of the base.
        """
        base, config = self.run.base, self.run.config
        if base is None or base.decode == config.decode:
            return config.decode
        changes_all = not config.train.domain and len(self.affected) == len(base.directions)
        return config.decode if changes_all else base.decode

    def fingerprints(self) -> dict[str, str]:
        """Return hashes of the run's inputs, which show whether it may be resumed.

        They hash content and not paths, so that data and runs can be moved. A cache entry's name is
        already a hash of its content. The pivot phase's corpora follow from the parallel data, and
        are left out so that a longer run can move that phase.
        """
        cache_entries = {
            key: [pairs.source.name, pairs.target.name, pairs.index.name]
            for key, pairs in self.plan.corpora.items()
            if self.run.data_version == versions.FIRST or not key.startswith("pivot:")
        }

        def shares(phase: Phase) -> list[list[float]]:
            return [[round(share, 6) for _, share in task.corpora] for task in phase.tasks]

        phases = self.plan.phases
        later = next((phase for phase in phases if phase.name == "back-translation"), None)
        return {
            "training_data": value_hash(cache_entries, shares(phases[0])),
            **({"monolingual_data": value_hash(shares(later))} if later else {}),
            "validation_data": value_hash([valid.pairs for valid in self.plan.valid]),
            "test_data": value_hash(self.test.rows),
            "base_model": self.run.base.manifest.id if self.run.base else "",
        }


def prepare(run: RunConfig, pool: Pool | None = None) -> PreparedRun:
    """Turn a run's config into its training plan. This writes only to the data cache.

    Large texts are worked on in the `pool`, and without one in this process.
    """
    # The data, which some defaults follow from.
    corpora = Corpora(run, pool)
    run = corpora.run
    config, base = run.config, run.base
    valid, full_test = (_held_out(corpora, name) for name in ("valid", "test"))
    base_overlap = _find_base_overlap(corpora, full_test)
    test = full_test.exclude_pairs(base_overlap)
    if full_test.rows and not test.rows:
        raise RaymtError(
            "The base model was trained on every pair of data.test. Give another test set."
        )

    # The tasks.
    trainable = Trainable(run, corpora)
    curriculum = Curriculum(run, corpora, trainable)
    architecture, phases = corpora.architecture, curriculum.phases
    corpora.build_vocabularies(curriculum.languages)

    # The modules: which ones learn, which ones are loaded, and their first weights.
    used = {name for task in tasks_of(phases) for name in architecture.modules(task.direction)}
    learning = frozenset(filter(trainable.may_change, used))
    inherited = frozenset(base.manifest.modules if base else ())
    needs = ModuleNeeds(architecture, phases, learning, inherited, bool(config.train.alignment))
    starts = choose_warm_starts(run, corpora, trainable)
    starts_folder = RunFolder(run.folder).warm_starts
    stored = {start.module: module_path(starts_folder, start.module) for start in starts}
    if base:
        kept = (name for name in needs.modules if name in inherited and name not in stored)
        stored |= {name: base.module_file(name) for name in kept}

    # The plan.
    plan = TrainPlan(
        folder=run.folder,
        settings=config.train,
        architecture=architecture,
        vocabularies=corpora.vocabulary_files,
        phases=phases,
        corpora=curriculum.pairs,
        row_filter=corpora.row_filter,
        trainable=learning,
        stored=stored,
        inherited=inherited,
        augmented=frozenset(base.manifest.augmented if base else ()),
        valid=_valid_sets(run, curriculum, architecture, set(needs.modules), learning, valid),
        cluster=config.cluster,
        rewarm=run.rewarm,
    )
    _check_grown(plan, starts)
    excluded_count = len(full_test.rows) - len(test.rows)
    return PreparedRun(
        run, corpora, curriculum, plan, starts, valid, test, base_overlap, excluded_count
    )


def _find_base_overlap(corpora: Corpora, test: HeldOut) -> SentenceKeys:
    """Return the sentences of data.test that the base was trained on, including stored ones."""
    run, paths = corpora.run, RunFolder(corpora.run.folder)
    if not (run.base and run.config.data.test) or run.data_version < versions.STRICT:
        return {}
    stored = read_keys(paths.base_overlap) if paths.has_work() else {}
    return merge_keys([stored, corpora.base_data.find_keys(test.rows)])


def _check_grown(plan: TrainPlan, starts: list[WarmStart]) -> None:
    """Refuse a run that is too short to train a grown table, whose model would keep the old one."""
    grown = {start.module for start in starts if start.module == start.donor}
    if grown and (left := grown - plan.scheduled_modules):
        raise RaymtError(
            f"data.new_pieces adds rows to {min(left)}, but the run is too short to train that. "
            "Raise train.steps."
        )


def _held_out(corpora: Corpora, name: str) -> HeldOut:
    """Return the `valid` or `test` set: the rows that data.hold_out took, or its own corpora."""
    rows = corpora.held_out.get(name)
    return HeldOut(rows) if rows else HeldOut.of(corpora.readers(name))


def choose_directions(run: RunConfig, directions: list[Direction], most: int) -> list[Direction]:
    """Choose at most `most` of the directions, to validate or to score.

    A run that the first release began keeps that release's rule, so that it validates the same
    directions after it is resumed.
    """
    choose = spread if run.data_version == versions.FIRST else cover_evenly
    return choose(directions, max(0, most))


def _valid_sets(
    run: RunConfig,
    curriculum: Curriculum,
    architecture: Architecture,
    loaded: set[str],
    learning: frozenset[str],
    text: HeldOut,
) -> tuple[ValidSet, ...]:
    """Choose the validation directions, and their sentences.

    The supervised ones decide on early stopping and on the final model. Zero-shot ones are only
    reported, and only if the workers have their modules anyway.
    """
    settings, tasks = run.config.train, tasks_of(curriculum.phases)
    covered = list(filter(text.covers, curriculum.parts))
    supervised = choose_directions(run, covered, settings.valid_directions)
    if run.config.data.valid and not supervised:
        raise RaymtError(
            "data.valid has no sentence pair in any trained direction. Check its files, or "
            "remove it."
        )
    sources, targets = {task.source for task in tasks}, {task.target for task in tasks}

    def is_worth_watching(pair: Direction) -> bool:
        if pair in curriculum.supervised or pair[0] not in sources or pair[1] not in targets:
            return False
        if not architecture.has(pair):
            return False
        modules = architecture.modules(pair)
        return modules <= loaded and bool(modules & learning) and text.covers(pair)

    zero_shot = list(filter(is_worth_watching, all_directions(run.languages)))
    zero_shot = choose_directions(run, zero_shot, settings.valid_directions - len(supervised))
    return tuple(
        ValidSet(pair, spread(text.pairs(pair), settings.valid_lines), decides=pair in supervised)
        for pair in supervised + zero_shot
    )
