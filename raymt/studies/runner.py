"""Run a study: check it, train its unfinished runs, score them, and write the report."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from raymt.cluster.checks.preflight import is_local
from raymt.config.load_study import load_study
from raymt.config.sources import ConfigSource
from raymt.config.study_schema import Study, StudyRun
from raymt.config.trees import map_leaves, overlay, plain
from raymt.environment import outside_a_job_copy
from raymt.errors import RaymtError, masked
from raymt.files import absolute, write_bytes, write_json
from raymt.model.device import cores
from raymt.planning.resumption import Resumption
from raymt.studies import encoders
from raymt.studies.budget import fitted, keep_budget
from raymt.studies.checks import check_study, check_unchanged, warn_of_mixed_recipes
from raymt.studies.comparison import Comparison
from raymt.studies.document import as_html, as_markdown
from raymt.studies.finished import FinishedRun
from raymt.studies.processes import Processes, supervised
from raymt.studies.report import report
from raymt.tracking.logged_model import log_model
from raymt.tracking.parent_run import parent_run
from raymt.tracking.session import tracking

log = logging.getLogger(__name__)

Results = dict[str, Any]


def run_study(config: ConfigSource, overrides: Sequence[str]) -> Results:
    """Train the runs that a study still lacks, and write its report."""
    study = load_study(config, overrides)
    check_study(study)
    folders = {name: study.output / name for name in study.runs}
    paths = {kind: study.output / f"{study.name}.{kind}" for kind in ("html", "md", "json")}
    if not isinstance(config, Mapping) and absolute(config).resolve() == paths["json"].resolve():
        raise RaymtError(f"The results would replace {config}. Set `output` to another folder.")
    key_file = study.output / f".{study.name}.key"
    shown_title = masked(str(study.from_environment.get("report.title", study.title)))
    with (
        TemporaryDirectory() as scratch,  # which must last until the parent run has its files
        parent_run(study.tracking, key_file, shown_title, folders) as outcome,
    ):
        finish_runs(study)
        runs = {name: FinishedRun(path) for name, path in folders.items()}
        warn_of_mixed_recipes(study, {name: run.config for name, run in runs.items()})
        results = _results(study, runs)
        _write_report(results, paths)
        attached = paths
        if study.tracking.enabled and (shown := _unresolved(study, results, shown_title)):
            attached = {kind: Path(scratch, path.name) for kind, path in paths.items()}
            _write_report(shown, attached)
        outcome.files += attached.values()
    return results | {"report": str(paths["html"]), "markdown": str(paths["md"])}


def _results(study: Study, runs: dict[str, FinishedRun]) -> Results:
    settings = study.report
    tables = [Comparison(table, study, runs) for table in settings.tables]
    return {
        "title": study.title,
        "note": settings.note,
        "runs": [
            run.summary() | _variation(study.runs[name]) | {"curves": run.curves()}
            for name, run in runs.items()
        ],
        "tables": [table.result() for table in tables],
        "examples": tables[0].examples(settings.examples) if tables else [],
        "probes": [encoders.probes(probe, runs) for probe in settings.probes],
        "maps": [encoders.maps(one, runs) for one in settings.maps],
    }


def _variation(run: StudyRun) -> Results:
    """Return the JSON fields that only a run with a sweep or with seeds has."""
    if run.seed is None and not run.sweep:
        return {}
    return {"system": run.system, "seed": run.seed, "sweep": run.sweep}


def _write_report(results: Results, paths: Mapping[str, Path]) -> None:
    blocks = list(report(results))
    write_bytes(paths["html"], as_html(results["title"], blocks).encode())
    write_bytes(paths["md"], as_markdown(results["title"], blocks).encode())
    write_json(paths["json"], results)


def _unresolved(study: Study, results: Results, title: str) -> Results | None:
    """Return the results for MLflow, with `${oc.env:NAME}` for what came from the environment.

    Return None if they have nothing from it. The values are masked before the report is written,
    since HTML, Markdown and JSON each escape them in their own way.
    """
    shown: Results = map_leaves(results, lambda _, x: masked(x) if isinstance(x, str) else x)
    written = study.from_environment  # which also has the values that are too short to mask
    shown |= {"title": title, "note": written.get("report.note", shown["note"])}
    for kind in ("tables", "probes", "maps"):
        for part, own in zip(shown[kind], written.get(f"report.{kind}", ()), strict=False):
            if isinstance(own, dict):
                part["title"] = own.get("title", part["title"])
    if "output" in written:
        for run in shown["runs"]:
            run["folder"] = f"{written['output']}/{run['name']}"
    return None if shown == plain(results) else shown


def finish_runs(study: Study) -> None:
    """Train the unfinished runs, `parallel` at a time and each after its base.

    A failed run stops only those that build on it. All failures are raised together at the end.
    """
    waiting = list(study.runs)
    done: set[str | None] = {None}  # None is the `after` of a run that waits for no other
    failures: dict[str, str] = {}
    study.output.mkdir(parents=True, exist_ok=True)
    with outside_a_job_copy(study.output), supervised() as processes:
        while True:
            ready = [name for name in waiting if study.runs[name].after in done]
            if ready and len(processes.active) < study.parallel:
                waiting.remove(name := ready[0])
                try:
                    if not _start(study, name, processes):
                        done.add(name)
                    continue
                except RaymtError as error:
                    problem: str | None = str(error)
            elif processes.active:
                name, problem = processes.wait()
            else:
                break
            if problem is None:
                done.add(name)
            else:
                failures[name] = problem
                log.info("[%s] Did not finish: %s", name, problem)
    if failures:
        lines = [f"The run {name} did not finish: {why}" for name, why in failures.items()]
        lines += [f"So {', '.join(waiting)} could not start."] if waiting else []
        raise RaymtError("\n".join([*lines, "Fix that, and repeat the command to go on."]))


def _start(study: Study, name: str, processes: Processes) -> bool:
    """Start a run's process and return True, or return False if the run is already finished."""
    tree, prepared = fitted(study.runs[name])
    run_config, folder = prepared.run, Resumption(prepared.run)
    check_unchanged(run_config)
    keep_budget(study.runs[name], run_config)
    if folder.is_finished(prepared.fingerprints()):
        # This refuses changed data or a changed base, and fills in what MLflow lacks.
        with folder.claimed(prepared.fingerprints()):
            with tracking(run_config.config.tracking, folder.path):
                log.info("[%s] Finished earlier", name)
            log_model(run_config.config.tracking, folder.path)
        return False
    cluster = run_config.config.cluster
    if is_local(cluster):
        threads = cluster.threads or max(1, cores() // (study.parallel * cluster.workers))
        tree = overlay(tree, {"cluster": {"threads": threads}})
        if processes.active and (len(processes.active) + 1) * cluster.workers * threads > cores():
            log.warning(
                "[%s] The runs' workers outnumber this machine's %d cores, so training and above "
                "all scoring will be slow. Lower `parallel`, cluster.workers or cluster.threads.",
                *(name, cores()),
            )
    log.info("[%s] %s, %s steps", name, run_config.action, f"{run_config.config.train.steps:,}")
    processes.start(name, run_config.action, tree)
    return True
