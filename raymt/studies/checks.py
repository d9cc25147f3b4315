"""Check a study before any training, so that a mistake in its last run shows at once."""

import copy
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from raymt.cluster.checks.preflight import check_job_paths
from raymt.config.load import build_config
from raymt.config.schema import Config
from raymt.config.study_schema import MapSettings, ProbeSettings, Study, StudyRun, column_parts
from raymt.data.corpus import CorpusReader, open_corpus
from raymt.data.held_out import HeldOut
from raymt.data.pair_paths import with_pairs_expanded
from raymt.errors import RaymtError
from raymt.evaluation.probing.probe import read_labelled
from raymt.evaluation.probing.sentence_map import require_umap
from raymt.languages import match_directions, require_known
from raymt.model.architectures import Architecture
from raymt.planning.resumption import Resumption
from raymt.planning.run_config import (
    RunConfig,
    languages_on_base,
    read_run_config,
    require_extensible,
)
from raymt.storage.run_folder import is_run
from raymt.studies.budget import fitted
from raymt.studies.comparison import chosen_directions, common_text
from raymt.tracking.registry import fetch_base
from raymt.tracking.session import tracking_uri

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Planned:
    """What is known about a run before it is trained."""

    config: Config
    model: Architecture
    text: HeldOut  # what it will be scored on; empty if that is not known yet


def check_study(study: Study) -> None:
    """Refuse a study if a run's settings or files, or a part of its report, cannot work."""
    varies = any(run.sweep or run.seed is not None for run in study.runs.values())
    if varies and is_run(study.output):  # an ordinary config, which has been trained before
        raise RaymtError(
            f"The output {study.output} is a run's folder, and a study keeps several runs in its "
            "output. Set `output` to another folder."
        )
    runs: dict[str, _Planned] = {}
    for name, run in study.runs.items():
        try:
            runs[name] = _on_base(run, runs[run.after]) if run.after else _on_its_own(run)
            if study.tracking.enabled:
                tracking_uri(study.tracking, study.output / name)
        except RaymtError as error:
            raise RaymtError(f"In the run {name}: {error}") from None
    _check_report(study, runs)


def _check_report(study: Study, runs: Mapping[str, _Planned]) -> None:
    report, languages = study.report, {name: run.model.languages for name, run in runs.items()}
    of_systems = {system: languages[names[0]] for system, names in study.systems.items()}
    scored: list[str] = []  # the runs that need test text of their own
    for table in report.tables:
        names = [name for column in table.runs for name in study.systems[column_parts(column)[0]]]
        scored += names
        for direction in chosen_directions(table, of_systems):
            texts = {name: runs[name].text for name in names if runs[name].text.covers(direction)}
            common_text(texts, direction)
    if report.maps:
        require_umap()
    for probe in report.probes:
        read_labelled(probe.train, probe.test, probe.language, languages[probe.runs[0]])
    parts: list[ProbeSettings | MapSettings] = [*report.probes, *report.maps]
    for part in parts:
        for name in part.runs:
            if part.target:
                require_known(part.target, languages[name])
            if part.data:
                open_corpus(vars(part.data), languages[name])
            elif not (isinstance(part, ProbeSettings) and part.train):
                scored.append(name)
    for name in scored:
        data = runs[name].config.data
        if not (data.test or data.valid or data.hold_out):
            raise RaymtError(f"The run {name} has no test data for the report. Give it data.test.")


def check_unchanged(run_config: RunConfig) -> None:
    """Refuse a run whose training settings have changed since it began, even its length.

    `raymt train` would train it further, but other runs and studies may build on its model.
    """
    for key, (old, new) in Resumption(run_config).check().items():
        if key.startswith("train.") and key != "train.checkpoint_every":
            raise RaymtError(
                f"{run_config.folder} was trained with {key} {old}, and the study now gives {new}. "
                "Restore the setting (or `tokens`), rename the run, or delete its folder."
            )


def _on_its_own(run: StudyRun) -> _Planned:
    """Check a run that waits for no other run, by preparing it in full."""
    check_job_paths(read_run_config(None, run.tree, (), fetch_base).config)
    prepared = fitted(run)[1]
    check_unchanged(prepared.run)
    text = prepared.test if prepared.test.rows else prepared.valid
    return _Planned(prepared.run.config, prepared.plan.architecture, text)


def _on_base(run: StudyRun, earlier: _Planned) -> _Planned:
    """Check a run whose base is another run of the study.

    Its data cannot be prepared before the base has its vocabularies, but it can be read.
    """
    base, model = earlier.config, earlier.model
    own = languages_on_base(run.tree, model.languages)
    languages = tuple(dict.fromkeys([*model.languages, *own]))
    if languages != model.languages:
        require_extensible(model)
    config = with_pairs_expanded(build_config(run.tree | {"languages": own}), languages)
    data = config.data
    for text in config.train.directions if config.train.directions != "all" else ():
        match_directions(text, own)
    readers = [CorpusReader(corpus, own, data.root) for corpus in data.train]
    readers += [CorpusReader(corpus, own, data.root, least=1) for corpus in data.mono]
    valid, test = (
        HeldOut.of(CorpusReader(corpus, languages, data.root) for corpus in corpora)
        for corpora in (data.valid, data.test)
    )
    common = {corpus.path for corpus in data.train} & {corpus.path for corpus in base.data.train}
    same_rows = (own, data.train, data.hold_out) == (
        base.languages,
        base.data.train,
        base.data.hold_out,
    )
    if data.hold_out and common and not same_rows:
        raise RaymtError(
            f"data.hold_out would take rows of {min(common)} that the base {run.after} was trained "
            "on. Give the study data.valid and data.test in its place."
        )
    if not is_run(Path(config.output)):
        _read_through(readers)
    scored = test if data.test or data.hold_out else valid
    extended = copy.copy(model)
    extended.languages = languages
    return _Planned(config, extended, scored)


def _read_through(readers: Sequence[CorpusReader]) -> None:
    """Read the corpora to find their errors. The run itself gives the warnings later."""
    for reader in readers:
        log.info("Checking %s", reader.corpus.path)
        for _ in reader.rows(reader.reading()):
            pass


def warn_of_mixed_recipes(study: Study, configs: Mapping[str, Config]) -> None:
    """Warn if like runs differ in a recipe that the study does not set.

    A run keeps the recipe that it began with, so that happens when the default changes meanwhile.
    """
    first: dict[tuple[str, str], str] = {}
    for name, config in configs.items():
        if config.base or "recipe" in study.runs[name].tree.get("model", {}):
            continue
        other = first.setdefault((config.model.backbone, config.model.preset), name)
        if (recipe := configs[other].model.recipe) != config.model.recipe:
            log.warning(
                "The run %s has the %s recipe and %s has %s, since they began under different "
                "releases. For a fair comparison, set model.recipe and train one of them anew.",
                *(other, recipe, name, config.model.recipe),
            )
            return
