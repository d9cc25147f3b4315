"""Training speed on each path and optimiser, beside a plain eager PyTorch model of the same size.

The default is `base` at 32k-token updates, in bf16 on a GPU. The corpus is generated. The share of
the device's matrix rate counts the linear layers' products on real tokens. raymt is compared with
the faster of the eager model's two runs: one with eight micro-batches, and one with a single one.
"""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks import ranks, rates, report, updates
from benchmarks.eager import EagerTrainer
from raymt.files import write_json
from raymt.model.forward import compute_dtype
from raymt.planning.plan import TrainPlan
from raymt.training.collectives import World
from raymt.training.step import Step
from raymt.training.timing import matrix_rate
from raymt.training.worker import Worker

# Each system's micro-batches in an update, and its cluster settings, or None for the eager model.
SYSTEMS: dict[str, tuple[int, dict[str, Any] | None]] = {
    "packed": (8, {}),
    "eager": (8, None),
    "eager-whole": (1, None),
    "plain": (8, {"pack_tokens": 0}),
    "packed-deepspeed": (8, {"kernels": "deepspeed"}),
}
_WARM_UP = 3  # steps
_SECONDS = 12.0  # after which a system stops, once two of its steps are timed


def _raymt(world: World, plan: TrainPlan) -> Callable[[int], int]:
    worker = Worker(plan, world)
    if worker.packing.warning:
        raise RuntimeError(worker.packing.warning)

    def step(number: int) -> int:
        result = Step(worker, number).run()
        if not result.updated:
            raise FloatingPointError(f"step {number} is not finite")
        return sum(count for _, _, count in result.losses)

    return step


def measure(world: World, plan: TrainPlan, eager: bool, steps: int) -> dict[str, Any]:
    device, architecture = world.device, plan.architecture
    dtype = compute_dtype(plan.settings.precision, device)
    rate = matrix_rate(device, dtype)
    step = EagerTrainer(plan, device, dtype).step if eager else _raymt(world, plan)
    speeds, deadline = [], time.monotonic() + _SECONDS
    for number in range(_WARM_UP + steps):
        started = time.perf_counter()
        tokens = step(number)
        if device.type == "cuda":
            torch.cuda.synchronize()
        speeds.append(tokens / (time.perf_counter() - started))
        if number > _WARM_UP and time.monotonic() > deadline:
            break
    speed = report.spread(speeds[_WARM_UP:])
    work = rates.operations(architecture, plan.tasks[0].target, 1.0)
    share = round(speed["median"] * work / rate, 3)
    return {**speed, "matrix_tflops": round(rate / 1e12, 3), "share_of_matrix_rate": share}


def main(arguments: list[str] | None = None) -> None:
    parser = report.parser(__doc__)
    updates.add_options(parser)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--systems", nargs="+", choices=list(SYSTEMS), default=list(SYSTEMS))
    parser.add_argument("--steps", type=int, default=15)
    options = parser.parse_args(arguments)
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU here. Give --device cpu, and a smaller --update-tokens.")
    timed, failed, label = {}, {}, f"kernels-{options.preset}"
    result: dict[str, Any] = {"systems": timed, "failed": failed}
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.systems:
            accumulate, cluster = SYSTEMS[name]
            model = {"preset": options.preset}
            plan = updates.one_direction(Path(scratch), model, options.update_tokens, accumulate)
            given = updates.with_cluster(plan, **cluster or {}), cluster is None, options.steps
            try:
                (timed[name],) = ranks.on_ranks(1, options.device, measure, *given)
            except Exception as error:  # such as a lack of memory; the others can still run
                failed[name] = f"{type(error).__name__}: {error}"
            report.say(f"{name}: {timed.get(name) or failed[name]}")
            write_json(options.output / f"{label}.json", result)  # in case the next one hangs
    eager = [row["median"] for name, row in timed.items() if name.startswith("eager")]
    if eager and "packed" in timed:
        result["packed_against_eager"] = round(timed["packed"]["median"] / max(eager), 2)
    title = f"Target tokens a second on {options.device}"
    panels = [report.spread_bars(title, timed)] if timed else []
    report.publish(label, result, panels, options.output)
    if failed:
        raise SystemExit(f"These could not run: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
