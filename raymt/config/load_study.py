"""Load a study: read its file and those it includes, and send each override to its runs.

study_runs.py then builds each run's config, and sweeps.py expands `sweep` and `seeds`.
"""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from raymt.buckets.uris import is_uri
from raymt.config.convert import build, convert
from raymt.config.load import RESOLVED, from_environment, resolved
from raymt.config.schema import Config, TrackingSettings
from raymt.config.sources import (
    ConfigFile,
    ConfigSource,
    anchor,
    anchored,
    apply_override,
    read_config_file,
)
from raymt.config.study_runs import RUN_NAME, Layer, RunCollector, WrittenRun, first_key, merged
from raymt.config.study_schema import (
    ReportSettings,
    Study,
    TableSettings,
    column_parts,
    require_run,
)
from raymt.config.sweeps import VARYING
from raymt.config.trees import Tree, section
from raymt.errors import RaymtError, suggest

# The top-level keys: those with one value for all runs, those that an including file does not
# inherit, and those that each run may set for itself.
_WHOLE = ("output", "parallel", "tracking")
_OF_A_FILE = ("include", "runs", "report")
_SETTINGS = ("tokens", *(f.name for f in dataclasses.fields(Config) if f.name not in _WHOLE))
_OF_A_RUN = (*_SETTINGS, *VARYING)

_ONLY_RUN = "run"  # the run of a study that has a sweep or seeds, and no `runs`


def load_study(source: ConfigSource, overrides: Sequence[str] = ()) -> Study:
    """Return a study with a whole config for each run folder that it needs."""
    overrides = [overrides] if isinstance(overrides, str) else overrides
    file = read_config_file(source)
    written, own_runs = _written_runs(file), list(_given_runs(file))
    keys = {*(key for one in file.layers for key in one.tree), *map(first_key, overrides)}
    if not own_runs and keys & {*VARYING} and _ONLY_RUN not in written:
        _add_run(written, _ONLY_RUN, [*_common_layers(file), ({}, file.folder)])

    whole = _whole_study(file, overrides, written)
    if not whole.get("output"):
        raise RaymtError("The setting 'output' is missing. Add the folder for the study's runs.")
    if is_uri(whole["output"]):
        raise RaymtError(
            "A study's output cannot lie in a bucket, though its corpora can. Give a folder."
        )
    output = Path(convert(str, whole["output"], "output"))
    report = build(ReportSettings, whole["report"], "report")
    if not own_runs and not report.runs:
        if not keys & {*VARYING}:
            raise RaymtError(
                "A study needs `runs`, as in runs: {shared: {model: {architecture: shared}}}, or "
                "a `sweep` or `seeds`."
            )
        own_runs = [_ONLY_RUN]
    if not report.runs:
        report = dataclasses.replace(report, tables=(TableSettings(tuple(own_runs)),))

    shared = {key: whole.get(key) for key in _WHOLE}
    shared |= {RESOLVED: whole[RESOLVED]} if RESOLVED in whole else {}
    collector = RunCollector(written, output, shared)
    names = [*own_runs, *report.runs]
    _check_sweeps(file, written, names)
    systems = collector.collect(names)
    return Study(
        name="study" if isinstance(source, Mapping) else Path(source).stem,
        output=output,
        runs=collector.runs,
        systems=systems,
        parallel=convert(int, whole.get("parallel", 1), "parallel"),
        report=_with_points(report, collector, systems),
        tracking=build(TrackingSettings, whole.get("tracking"), "tracking"),
        from_environment=from_environment(whole),
    )


def _whole_study(
    file: ConfigFile, overrides: Sequence[str], runs: Mapping[str, WrittenRun]
) -> Tree:
    """Return the study's own resolved settings, and hand the other overrides to their runs."""
    whole = merged(_common_layers(file), rooted=True) | {"report": file.tree.get("report")}
    _anchor_report(whole["report"], file.folder)
    for override in overrides:
        key = first_key(override)
        if key == "runs" and override != key:
            name, _, own = override[len("runs.") :].partition(".")
            require_run(name, runs)
            _check_keys([first_key(own)], _OF_A_RUN, f"runs.{name}.")
            runs[name].overrides.append(own)
            if own.startswith("model"):
                apply_override(runs[name].own_model, own)
        elif key in _OF_A_RUN:
            for run in runs.values():
                run.overrides.append(override)
            if key not in VARYING:
                with suppress(RaymtError):  # for the study's own ${...}; it may suit only the runs
                    apply_override(whole, override)
        else:
            apply_override(whole, override)
            _check_keys([key], (*_WHOLE, *_OF_A_RUN, "report"), "")
    anchor(whole, Path.cwd(), with_corpora=False)
    _anchor_report(whole["report"], Path.cwd())
    return resolved(whole, only=[(key,) for key in (*_WHOLE, "report")])


def _written_runs(file: ConfigFile) -> dict[str, WrittenRun]:
    """Return every run of the file and of those it includes.

    An included run keeps its own file's settings. It does take the study's `seeds`, which only add
    folders beside the one that it has.
    """
    runs: dict[str, WrittenRun] = {}
    for place, one in enumerate(file.layers):
        _check_keys(one.tree, (*_WHOLE, *_OF_A_FILE, *_OF_A_RUN), "")
        later_seeds = [
            ({"seeds": later.tree["seeds"]}, later.folder)
            for later in file.layers[place + 1 :]
            if "seeds" in later.tree
        ]
        for name, settings in _given_runs(one).items():
            if not isinstance(settings, dict | None):
                raise RaymtError(f"runs.{name} must be a section of settings. Write {{}} for none.")
            _check_keys(settings or {}, _OF_A_RUN, f"runs.{name}.")
            _add_run(runs, name, [*_common_layers(one), *later_seeds, (settings or {}, one.folder)])
    return runs


def _given_runs(file: ConfigFile) -> dict[str, Any]:
    runs = file.tree.get("runs") or {}
    if not isinstance(runs, dict):
        raise RaymtError("runs must be a section that gives each run's settings under its name.")
    return {str(name): settings for name, settings in runs.items()}


def _common_layers(file: ConfigFile) -> list[Layer]:
    """Return the settings that all of a file's runs start from."""
    return [
        ({key: value for key, value in one.tree.items() if key not in _OF_A_FILE}, one.folder)
        for one in file.layers
    ]


def _add_run(runs: dict[str, WrittenRun], name: str, layers: list[Layer]) -> None:
    if not RUN_NAME.fullmatch(name):
        raise RaymtError(
            f"'{name}' cannot name a run's folder. Use up to 100 letters, digits, - and _."
        )
    if any(other.lower() == name.lower() for other in runs):
        raise RaymtError(f"Two runs are named '{name}'. Rename one, since each has a folder.")
    runs[name] = WrittenRun(name, layers)


def _check_keys(keys: Iterable[Any], known: Sequence[str], prefix: str) -> None:
    for key in keys:
        if key not in known:
            cure = (
                "Set it once, for the whole study." if key in _WHOLE else suggest(str(key), known)
            )
            raise RaymtError(f"Unknown setting '{prefix}{key}'. {cure}")


def _check_sweeps(file: ConfigFile, written: Mapping[str, WrittenRun], names: list[str]) -> None:
    """Refuse a sweep that reaches no run, or that varies something other than a run's settings."""
    wanted = [name.partition(".")[0] for name in names]
    if file.tree.get("sweep") and not _given_runs(file) and _ONLY_RUN not in wanted:
        raise RaymtError(
            "The sweep changes no run, since an included run keeps the settings of its own file. "
            "Add the runs to sweep under `runs`."
        )
    for run in written.values():
        _check_keys((first_key(key) for key in run.variation.axes), _SETTINGS, "sweep.")


def _with_points(
    report: ReportSettings, collector: RunCollector, systems: Mapping[str, Sequence[str]]
) -> ReportSettings:
    """Replace each swept run in a report by its points. Probes and maps take the first seed."""

    def columns(written: Sequence[str]) -> tuple[str, ...]:
        expanded = []
        for column in written:
            name = column_parts(column)[0]
            expanded += [column.replace(name, point.name, 1) for point in collector.points(name)]
        return tuple(dict.fromkeys(expanded))

    def folders(written: Sequence[str]) -> tuple[str, ...]:
        return tuple(systems[name][0] for name in columns(written))

    return dataclasses.replace(
        report,
        tables=tuple(dataclasses.replace(one, runs=columns(one.runs)) for one in report.tables),
        probes=tuple(dataclasses.replace(one, runs=folders(one.runs)) for one in report.probes),
        maps=tuple(dataclasses.replace(one, runs=folders(one.runs)) for one in report.maps),
    )


def _anchor_report(report: Any, folder: Path) -> None:
    """Make the paths of the probes and maps absolute, in place."""
    for name in ("probes", "maps") if isinstance(report, dict) else ():
        given = report.get(name)
        for part in given if isinstance(given, list) else [given]:
            corpus = section(part, "data")
            for holder, key in ((part, "train"), (part, "test"), (part, "data"), (corpus, "path")):
                if isinstance(holder, dict) and key in holder:
                    holder[key] = anchored(holder[key], folder)
