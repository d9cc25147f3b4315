"""The memory and speed of each direction of a config. `benchmarks.memory CONFIG` runs it."""

import dataclasses
import time
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from benchmarks import ranks, report
from raymt.config.sources import ConfigSource
from raymt.languages import Direction, direction_name
from raymt.model.device import choose_device
from raymt.planning.plan import TrainPlan
from raymt.planning.prepare import prepare
from raymt.planning.run_config import read_run_config
from raymt.planning.tasks import Phase
from raymt.storage.model_folder import module_path
from raymt.storage.run_folder import RunFolder
from raymt.training.collectives import World
from raymt.training.metrics import module_memory
from raymt.training.step import Step
from raymt.training.worker import Worker


def measure(world: World, plan: TrainPlan, steps: int) -> dict[str, Any]:
    """Train a plan of one direction for a few steps, and return its memory by kind and speed."""
    on_gpu, before = world.device.type == "cuda", ranks.resident()
    worker = Worker(plan, world)
    if on_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()  # leave out the start-up check
    tokens, seconds, activations = 0, 0.0, {}
    for number in range(steps + 1):
        started = time.perf_counter()
        result = (step := Step(worker, number)).run()
        if on_gpu:
            torch.cuda.synchronize()
        if number:  # the first one warms up
            seconds += time.perf_counter() - started
            tokens += sum(count for _, _, count in result.losses)
        activations |= step.usage.activations
        del step  # and its gradients
    parts = module_memory(worker, plan.tasks[0].direction)
    parts |= {"activations": sum(activations.values())}
    peak = max(ranks.peak_memory(world.device, before), sum(parts.values()))
    parts |= {"other": peak - sum(parts.values()), "peak": peak}
    speed = tokens / seconds
    megabytes = {part: round(size / 1e6, 1) for part, size in parts.items()}
    return {"path": worker.packing.path.name, "mb": megabytes, "tokens_per_second": round(speed)}


def plans_by_direction(plan: TrainPlan, scratch: Path) -> dict[Direction, TrainPlan]:
    """Return a plan for each supervised direction, which trains only it and offloads nothing."""
    # A new language's first weights are written only when training starts, and any will do here.
    stored = {
        m: path
        for m, path in plan.stored.items()
        if path != module_path(RunFolder(plan.folder).warm_starts, m)
    }
    cluster = dataclasses.replace(plan.cluster, offload="none")
    common = {"folder": scratch, "stored": stored, "cluster": cluster, "valid": ()}
    return {
        task.direction: dataclasses.replace(plan, phases=(Phase("main", 0, (task,)),), **common)
        for task in plan.phases[0].tasks
        if task.kind == "supervised"
    }


def run(
    config: ConfigSource, overrides: Sequence[str], device: str | None, steps: int, output: Path
) -> None:
    """Measure each direction in a process of its own, and publish the table and heat maps."""
    run = read_run_config(None, config, overrides)
    device = choose_device(device or run.config.cluster.device).type
    prepared = prepare(run)
    languages = prepared.run.languages
    plans = plans_by_direction(prepared.plan, output)
    rows = {}
    for pair in sorted(plans, key=lambda pair: list(map(languages.index, pair))):
        report.say(f"Measuring {direction_name(pair)}")
        (rows[pair],) = ranks.on_ranks(1, device, measure, plans[pair], steps)
    named = {direction_name(pair): row for pair, row in rows.items()}
    table = report.table(
        {"direction": name}
        | {f"{part} MB": f"{size:,.1f}" for part, size in row["mb"].items()}
        | {"tokens/s": f"{row['tokens_per_second']:,}"}
        for name, row in named.items()
    )
    figures = {}
    if find_spec("matplotlib"):
        from raymt.evaluation.pictures import heat_map

        peaks = {pair: row["mb"]["peak"] for pair, row in rows.items()}
        speeds = {pair: row["tokens_per_second"] for pair, row in rows.items()}
        figures["peak"] = heat_map(peaks, languages, f"Peak MB on {device}", digits=0)
        figures["speed"] = heat_map(speeds, languages, "Target tokens a second", digits=0)
    result = {"device": device, "directions": named}
    report.publish("memory-directions", result, [], output, figures, table)
