"""What all benchmarks share: their options, and publishing results as JSON, plots and in MLflow.

The plots need matplotlib, and tracking needs MLflow. Each is skipped if that is not installed.
"""

import argparse
import json
import os
import platform
import statistics
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from raymt.files import write_json
from raymt.model.device import cores

TRACKS = True  # whether results also go to MLflow, if it is installed


@dataclass(frozen=True)
class Bars:
    """One panel of a bar chart. Each series has a value for each label."""

    title: str
    labels: Sequence[str]
    series: Mapping[str, Sequence[float]]
    stacked: bool = False
    ranges: Mapping[str, Sequence[Sequence[float]]] = field(default_factory=dict)


def parser(description: str | None) -> argparse.ArgumentParser:
    """Return an argument parser that has the option `--output`."""
    formatter = argparse.RawDescriptionHelpFormatter
    common = argparse.ArgumentParser(description=description, formatter_class=formatter)
    common.add_argument(
        "--output", type=Path, default=Path("runs/benchmarks"), help="for the results"
    )
    return common


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def spread(values: Sequence[float]) -> dict[str, Any]:
    """Return the median and the range of repeated measurements."""
    return {
        "median": round(statistics.median(values), 1),
        "range": [round(min(values), 1), round(max(values), 1)],
    }


def spread_bars(title: str, rows: Mapping[str, Mapping[str, Any]]) -> Bars:
    """Return a panel of `spread` results, with the ranges as error bars."""
    medians, ranges = ([row[key] for row in rows.values()] for key in ("median", "range"))
    return Bars(title, list(rows), {"median": medians}, ranges={"median": ranges})


def hardware() -> dict[str, Any]:
    processor = platform.processor()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        processor = next(line for line in lines if "model name" in line).partition(":")[2].strip()
    usable = torch.cuda.device_count() if torch.cuda.is_available() else 0
    gpus = [torch.cuda.get_device_name(i) for i in range(usable)]
    return {"processor": processor, "cores": cores(), "gpus": gpus, "torch": str(torch.__version__)}


def table(rows: Iterable[Mapping[str, str]]) -> str:
    """Format rows that have the same keys as aligned text under a header."""
    rows = list(rows)
    lines = [list(rows[0]), *(list(row.values()) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.rjust, line, widths)) for line in lines)


def publish(
    name: str,
    result: Mapping[str, Any],
    panels: Sequence[Bars],
    folder: Path,
    figures: Mapping[str, Any] | None = None,
    text: str | None = None,
) -> None:
    """Store a result with its plots, and print it as `text` or else as JSON."""
    whole = {"hardware": hardware(), **result}
    files = [folder / f"{name}.json"]
    write_json(files[0], whole)
    print(text or json.dumps(whole, indent=1))
    if panels and find_spec("matplotlib"):
        files.append(folder / f"{name}.png")
        _plot(panels, files[1])
    for title, figure in (figures or {}).items():
        files.append(folder / f"{name}-{title}.png")
        figure.savefig(files[-1], dpi=110)
    if TRACKS and find_spec("mlflow"):
        _track(name, whole, files)


def _plot(panels: Sequence[Bars], path: Path) -> None:
    from matplotlib.figure import Figure

    rows = [3 + len(p.labels) * (1 if p.stacked else len(p.series)) for p in panels]
    figure = Figure((9, 0.26 * sum(rows) + 0.3), layout="constrained")
    grid = figure.subplots(len(panels), squeeze=False, height_ratios=rows)
    for axes, panel in zip(grid[:, 0], panels, strict=True):
        places, ends = torch.arange(len(panel.labels)), torch.zeros(len(panel.labels))
        height = 0.8 / (1 if panel.stacked else len(panel.series))
        for number, (name, values) in enumerate(panel.series.items()):
            at = places - 0.4 + height * (0.5 + (0 if panel.stacked else number))
            errors = None
            if name in panel.ranges:
                errors = (torch.tensor(panel.ranges[name]).T - torch.tensor(values)).abs()
            bars = axes.barh(at, values, height, ends, label=name, xerr=errors)
            if panel.stacked:
                ends = ends + torch.tensor(values)
            else:
                labels = [f"{v:,.{0 if v >= 100 or v % 1 == 0 else 1}f}" for v in values]
                axes.bar_label(bars, labels, padding=3)
        axes.set(yticks=places, yticklabels=panel.labels, title=panel.title, xmargin=0.12)
        axes.invert_yaxis()
        if len(panel.series) > 1:
            axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    figure.savefig(path, dpi=110)


def _track(name: str, result: Mapping[str, Any], files: Sequence[Path]) -> None:
    from raymt.tracking.session import MLFLOW_ENVIRONMENT

    os.environ.update(MLFLOW_ENVIRONMENT, MLFLOW_LOGGING_LEVEL="ERROR")
    from mlflow import MlflowClient
    from mlflow.entities import Metric

    folder, remote = files[0].parent.absolute(), os.environ.get("MLFLOW_TRACKING_URI")
    client = MlflowClient(remote or f"sqlite:///{folder / 'mlflow.db'}")
    found = client.get_experiment_by_name("raymt benchmarks")
    location = None if remote else (folder / "mlartifacts").as_uri()
    experiment = (
        found.experiment_id if found else client.create_experiment("raymt benchmarks", location)
    )
    run = client.create_run(experiment, run_name=name).info
    metrics = [Metric(key, value, run.start_time, 0) for key, value in _numbers(result, "")]
    client.log_batch(run.run_id, metrics=metrics)
    for file in files:
        client.log_artifact(run.run_id, str(file))
    client.set_terminated(run.run_id)


def _numbers(tree: Any, key: str) -> Iterator[tuple[str, float]]:
    """Yield every number in nested dicts, under its path as a valid MLflow metric name."""
    if isinstance(tree, Mapping):
        for name, value in tree.items():
            safe = "".join(c for c in str(name) if c.isalnum() or c in " _-")
            yield from _numbers(value, f"{key}/{safe}" if key else safe)
    elif isinstance(tree, int | float):
        yield key, float(tree)
