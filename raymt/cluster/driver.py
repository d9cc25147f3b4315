"""The driver: the course of a run, from its config to a scored model.

`train`, `add-language` and `finetune` all come here. `drive` checks and plans the run, and
`_carry_out` lists the stages that follow.
"""

import dataclasses
import logging
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

from raymt.buckets import transfers
from raymt.buckets.lease import Lease
from raymt.buckets.uris import is_uri
from raymt.cluster.checks.preflight import check_job_paths, check_memory, checked_cluster
from raymt.cluster.data_pool import prepare_on_ray
from raymt.cluster.launch import launch, scoring_runner, using_threads
from raymt.cluster.outline import write_outline
from raymt.cluster.precision import resolve_precision
from raymt.cluster.publish import publish
from raymt.cluster.stage import describe_stage
from raymt.config.sources import ConfigSource
from raymt.data.held_out import json_line
from raymt.environment import user_cache
from raymt.errors import RaymtError, masked
from raymt.evaluation.evaluator import Evaluator, Row
from raymt.evaluation.probing.encoders import language_distances
from raymt.files import write_bytes, write_json
from raymt.languages import Direction
from raymt.model.device import cores
from raymt.planning.lexicon_start import write_lexicon_starts
from raymt.planning.notes import dropped_notes, garbled_notes, notes_on
from raymt.planning.plan import EarlierModel
from raymt.planning.prepare import PreparedRun, choose_directions
from raymt.planning.resumption import Resumption
from raymt.planning.run_config import Action, RunConfig, read_run_config
from raymt.planning.warm_start import write_warm_starts
from raymt.storage.bucket_run import pull_model, push
from raymt.storage.events import Event, EventLog
from raymt.storage.history import read_history
from raymt.storage.model_card import write_card
from raymt.storage.model_folder import StoredModel
from raymt.storage.run_folder import RunFolder
from raymt.tracking.logged_model import log_model
from raymt.tracking.progress import showing_progress
from raymt.tracking.registry import fetch_base
from raymt.tracking.session import SQLITE, tracking, tracking_uri

log = logging.getLogger(__name__)


def drive(action: Action, source: ConfigSource, overrides: Sequence[str]) -> Path:
    """Start or resume the run that a config describes, and return its folder once it is done."""
    # Read the config, and refuse at once what is sure to fail.
    run = resolve_precision(read_run_config(action, source, overrides, fetch_base))
    config, resumption = run.config, Resumption(run)
    run.warn_of_unused_settings()
    check_job_paths(config)
    looks_finished = resumption.looks_finished()
    resumption.refuse_if_busy()
    if config.tracking.enabled:
        store = tracking_uri(config.tracking, run.folder)  # an error if MLflow cannot use it
        if is_uri(config.output) and store.startswith(SQLITE):
            log.info("MLflow's database is on this machine: %s", store.removeprefix(SQLITE))

    # Check the cluster, and then read the data and plan the run. The order is reversed for a run
    # that looks finished: if its data has not changed, it needs no cluster.
    prepared = prepare_on_ray(run) if looks_finished else None
    finished = prepared is not None and resumption.is_finished(prepared.fingerprints())
    with nullcontext() if finished else checked_cluster(config):
        prepared = prepared or prepare_on_ray(run)
        resumption = Resumption(prepared.run)  # whose defaults now fit the data
        check_memory(prepared.plan)

        # Lock the run folder, and do the work that is left while MLflow follows its events.
        with resumption.claimed(prepared.fingerprints()) as unfinished:
            with tracking(config.tracking, run.folder):
                if unfinished:
                    _carry_out(prepared, resumption.lease)
                    resumption.finish()
                else:
                    _bring_up_to_date(prepared)
                    log.info(
                        "This run has finished. To train on, raise train.steps (and "
                        "train.patience, if it stopped early). To start anew, change output."
                    )
            log_model(config.tracking, run.folder)
    return run.folder


def _carry_out(prepared: PreparedRun, lease: Lease | None) -> None:
    """Train, publish the model, score it and write its card. The last event has the outcome."""
    events = EventLog(prepared.run.folder)
    try:
        _announce(prepared, events)
        _write_inputs(prepared)
        push(lease)
        step = _train(prepared, events, lease)
        pull_model(lease)
        model = publish(prepared)
        push(lease)
        with _using_the_workers_cores(prepared.run):
            _score(prepared, model, events, step)
        _write_card(prepared, model)
        distances = language_distances(model)
        events.write("finished", step=step, model=model.manifest.id, language_distances=distances)
    except Exception as error:
        with suppress(OSError):  # a full disk may be the cause
            events.write("failed", message=masked(str(error)))
        raise


def _bring_up_to_date(prepared: PreparedRun) -> None:
    """Give a finished run the outline and the model card that format 1 lacks."""
    paths = RunFolder(prepared.run.folder)
    if not paths.outline.exists():
        write_outline(prepared)
    if not read_history(paths.model):
        _write_card(prepared, StoredModel(paths.model))


def _write_card(prepared: PreparedRun, model: StoredModel) -> None:
    earlier = read_history(base.folder) if (base := prepared.run.base) else []
    write_card(model, [*earlier, describe_stage(prepared, model)])


def _announce(prepared: PreparedRun, events: EventLog) -> None:
    """Log the notes on the run, and write the `configured` event.

    MLflow gets its parameters from this event, so values from the environment are left unresolved.
    """
    run = prepared.run
    notes = dropped_notes(prepared) + notes_on(prepared)
    for note in notes:
        log.info("%s", note)
    for note in garbled_notes(run):
        log.warning("%s", note)
    valid = [
        {
            "source": valid_set.direction[0],
            "target": valid_set.direction[1],
            "kind": "supervised" if valid_set.decides else "zero-shot",
        }
        for valid_set in prepared.plan.valid
    ]
    events.write(
        "configured",
        action=run.action,
        base=run.base.manifest.id if run.base else None,
        languages=run.languages,
        bridge=prepared.curriculum.bridge,
        settings=run.shown_settings,
        valid=valid,
        notes=list(map(masked, notes)),
        cleaning=prepared.corpora.cleaning_report(),
    )


def _write_inputs(prepared: PreparedRun) -> None:
    """Put the vocabularies, outline, held-out text and any warm starts in the run folder."""
    run, corpora = prepared.run, prepared.corpora
    corpora.keep_vocabularies()
    write_outline(prepared)
    for name, rows in corpora.held_out.items():
        write_bytes(RunFolder(run.folder).held_out(name), "".join(map(json_line, rows)).encode())
    overlap_path = RunFolder(run.folder).base_overlap
    if prepared.base_overlap:
        write_json(overlap_path, {c: sorted(keys) for c, keys in prepared.base_overlap.items()})
    else:
        overlap_path.unlink(missing_ok=True)
    if run.base:
        write_warm_starts(prepared.warm_starts, run, corpora, run.base)


def _train(prepared: PreparedRun, events: EventLog, lease: Lease | None) -> int:
    """Run the workers, and return the last step. Raise KeyboardInterrupt if they were stopped."""
    run, offset = prepared.run, events.size()
    plan = dataclasses.replace(prepared.plan, earlier=_earlier_model(prepared, events), lease=lease)
    if lease and plan.cluster.offload == "disk" and not plan.cluster.scratch:
        scratch = str(user_cache() / "raymt" / "scratch")
        log.info("Offloaded modules go to %s on each node, as cluster.scratch is unset.", scratch)
        plan = dataclasses.replace(plan, cluster=dataclasses.replace(plan.cluster, scratch=scratch))
    starts = {}
    if plan.settings.lexicon_start and not RunFolder(run.folder).saved_steps():
        with using_threads(1):  # so that they round alike on any machine's cores
            starts = write_lexicon_starts(prepared)
    plan = dataclasses.replace(plan, stored={**plan.stored, **starts})
    transfers.side_by_side(transfers.send, plan.stored.values())
    with showing_progress(run.folder):
        launch(plan, run.config)
    transfers.remove_folder(RunFolder(run.folder).warm_starts, guard=plan.check_lease)
    for file in starts.values():  # a checkpoint has taken their place
        file.unlink()
    new_events, _ = events.read(offset)
    ending = [event for event in new_events if event["event"] in ("stopped", "chosen")][-1]
    if ending["event"] == "stopped":
        step = ending["step"]
        log.info("Saved and stopped at step %d. Repeat the command to resume.", step)
        log.info("To end the run here and keep a model, add train.steps=%d to it.", step)
        raise KeyboardInterrupt
    return int(ending["step"])


def _earlier_model(prepared: PreparedRun, events: EventLog) -> EarlierModel | None:
    """Return the model of a finished run that is being extended, which the new one has to beat.

    There is none if that model is damaged, lacks one of the trainable modules, or was made
    before the pivot phase that the run now reaches.
    """
    folder, last = RunFolder(prepared.run.folder).model, prepared.plan.schedule.phases[-1]
    if folder.exists() and (choice := _published_choice(events)):
        if last.name == "pivot" and choice["step"] <= last.start:
            return None
        with suppress(RaymtError, KeyError):
            model = StoredModel(folder)
            modules = {name: model.module_file(name) for name in sorted(prepared.plan.trainable)}
            # With no more training, the choice is made anew, as train.average may have changed.
            step = 0 if choice.get("earlier_model") else choice["step"] + 1
            return EarlierModel(modules, choice["steps"], step)
    return None


def _published_choice(events: EventLog) -> Event | None:
    """Return the `chosen` event of the run's last finish, or else the newest one."""
    newest = published = None
    for event in events.read()[0]:
        if event["event"] == "chosen":
            newest = event
        elif event["event"] == "finished":
            published = newest
    return published or newest


def _using_the_workers_cores(run: RunConfig) -> AbstractContextManager[None]:
    """Give this process the threads that all the workers had, as far as it has the cores."""
    cluster = run.config.cluster
    return using_threads(min(cores(), (cluster.threads or cores()) * cluster.workers))


def _score(prepared: PreparedRun, model: StoredModel, events: EventLog, step: int) -> None:
    """Score the directions that the run changed, on the test data or else the validation data."""
    run, config = prepared.run, prepared.run.config
    split, text = ("test", prepared.test) if prepared.test.rows else ("final_valid", prepared.valid)
    changed = [
        direction
        for direction in model.directions
        if model.modules_of(direction) & prepared.plan.trainable and text.covers(direction)
    ]
    chosen: set[Direction] = set()
    for kind in ("supervised", "zero-shot"):  # most of a large model's directions are zero-shot
        of_kind = [direction for direction in changed if model.kind(direction) == kind]
        chosen.update(choose_directions(run, of_kind, config.train.valid_directions - len(chosen)))
    directions = [direction for direction in changed if direction in chosen]
    if len(directions) < len(changed):
        log.info(
            "Scoring %d of %d directions; `raymt evaluate` scores all",
            len(directions),
            len(changed),
        )
    if not directions:
        return
    if model.domain:
        log.info("The model's scores are with --domain %s.", model.domain)
    device, before = config.cluster.scoring_device, []
    with scoring_runner(config.cluster) as runner:

        def score_test_sets(scored: StoredModel, selected: list[Direction]) -> list[Row]:
            return [
                row
                for name, test_set in text.get_test_sets().items()
                for row in Evaluator(
                    scored, test_set, config.decode, device, config.cache, runner, test_set=name
                ).rows(list(filter(test_set.covers, selected)))
            ]

        if run.action == "finetune" and run.base:
            affected = set(prepared.affected)
            served = [direction for direction in directions if direction in affected]
            log.info("Before fine-tuning:")
            domain = model.domain if model.domain in run.base.domains else None
            before = score_test_sets(run.base.in_domain(domain), served)
            log.info("After it:")
        rows = score_test_sets(model, directions)
    events.write(
        "evaluated", step=step, split=split, model=model.manifest.id, directions=rows, before=before
    )
