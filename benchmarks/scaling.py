"""Speed and traffic on several workers, beside data-parallel training of the same model.

On Multi30k's four languages, with all pairs and with English-centred data. Three systems take
turns in the same processes, on the same batches:

  independent    each worker trains a whole model alone, side by side: the most that could be had
  raymt          its own placement
  data-parallel  every worker holds every module, and the step's gradients are all-reduced

Data-parallel training uses the same engine and kernels, and all-reduces after the backward pass;
torch's DDP would overlap the two. Traffic is what the loopback interface carried, so nothing else
should be using it. The plan's prediction stands beside it.
"""

import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

from benchmarks import ranks, report
from raymt.data.batching import mean_batch
from raymt.model.device import cores
from raymt.planning.forecast import forecast
from raymt.planning.placement import Placement
from raymt.planning.plan import TrainPlan
from raymt.training.collectives import World
from raymt.training.step import Step
from raymt.training.worker import Worker

LANGUAGES = ["en", "de", "fr", "cs"]
DIRECTIONS = {
    "all pairs": "all",
    "English-centred": [name for code in LANGUAGES[1:] for name in (f"en-{code}", f"{code}-en")],
}


def _bytes_carried() -> int:
    """Return the bytes so far on gloo's interface.

    The loopback counts each byte both as sent and as received, so only one count is taken there.
    """
    counters = psutil.net_io_counters(pernic=True)[name := os.environ["GLOO_SOCKET_IFNAME"]]
    return int(counters.bytes_sent + (0 if name == "lo" else counters.bytes_recv))


def plan_of(data: Path, output: Path, preset: str, train: dict[str, Any]) -> TrainPlan:
    tree = {
        "languages": LANGUAGES,
        "output": str(output),
        "data": {"train": [str(data / "train.{lang}.gz")]},
        "model": {"preset": preset, "recipe": "papers"},
        "train": train | {"bridge": "none"},
    }
    return ranks.plan_of(tree)


def measure(world: World, plan: TrainPlan, turns: int, steps: int, timed: bool) -> dict[str, Any]:
    """Train the systems in turns, and return their traffic and, if `timed`, their speeds."""
    everywhere = Placement(world.size, dict.fromkeys(plan.modules, tuple(range(world.size))))
    builders = {
        "independent": lambda: Worker(plan, World(world.device)),
        "raymt": lambda: Worker(plan, world),
        "data-parallel": lambda: Worker(plan, world, everywhere),
    }
    # `independent` matters only for speed, and `data-parallel` only with several workers.
    names = list(builders)[0 if timed else 1 : None if world.size > 1 else 2]
    systems = {name: builders[name]() for name in names}
    speeds: dict[str, list[float]] = {name: [] for name in systems}
    sent = dict.fromkeys(systems, 0)
    for turn in range(-1 if timed else 0, turns):  # the first only warms up
        for name, worker in systems.items():
            before = _bytes_carried()
            world.barrier()
            started = time.perf_counter()
            results = [Step(worker, (turn + 1) * steps + step).run() for step in range(steps)]
            tokens = sum(count for one in results for _, _, count in one.losses)
            rates = world.gather(tokens / (time.perf_counter() - started))
            if turn >= 0:
                speeds[name].append(sum(rates) if name == "independent" else min(rates))
                sent[name] += _bytes_carried() - before
    megabytes = {name: round(total / turns / steps / 1e6, 2) for name, total in sent.items()}
    result: dict[str, Any] = {"mb_a_step": megabytes}
    if timed:
        result["speed"] = {name: report.spread(values) for name, values in speeds.items()}
        result["raymt_against"] = {
            name: round(
                statistics.median(a / b for a, b in zip(speeds["raymt"], values, strict=True)), 3
            )
            for name, values in speeds.items()
        }
    return result


def main() -> None:
    parser = report.parser(__doc__)
    parser.add_argument(
        "--workers",
        type=int,
        nargs="+",
        default=[1, 2, 4],
        help="more than the cores: traffic only",
    )
    parser.add_argument("--preset", default="tiny")
    parser.add_argument("--batch-tokens", type=int, default=1000)
    parser.add_argument("--accumulate", type=int, default=1)
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--steps", type=int, default=3, help="in a turn")
    parser.add_argument("--traffic-only", action="store_true")
    parser.add_argument("--data", type=Path, default=Path("data/multi30k"))
    options = parser.parse_args()
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        for label, directions in DIRECTIONS.items():
            train = {"batch_tokens": options.batch_tokens, "accumulate": options.accumulate}
            train["directions"] = directions
            plan = plan_of(options.data, Path(scratch, "run"), options.preset, train)
            sources = {
                k: mean_batch(p, options.batch_tokens, plan.settings.max_padding)[0]
                for k, p in plan.corpora.items()
            }
            for workers in options.workers:
                timed = workers <= cores() and not options.traffic_only
                turns = options.turns if timed else min(options.turns, 2)
                by_rank = ranks.on_ranks(workers, "cpu", measure, plan, turns, options.steps, timed)
                found = by_rank[0]
                cost = forecast(plan, workers, sources.__getitem__, 4, False, options.accumulate)
                found["predicted_mb_a_step"] = {
                    "raymt": round(cost.traffic / 1e6, 2),
                    "data-parallel": round(cost.data_parallel_traffic / 1e6, 2),
                }
                results[f"{label}, {workers}"] = found
                report.say(f"{label}, {workers}: {found}")
    report.publish(f"scaling-{options.preset}", results, _panels(results), options.output)


def _panels(results: dict[str, Any]) -> list[report.Bars]:
    speeds = {
        f"{label}: {name}": speed
        for label, row in results.items()
        for name, speed in row.get("speed", {}).items()
    }
    several = {
        label: row["mb_a_step"]
        for label, row in results.items()
        if "data-parallel" in row["mb_a_step"]
    }
    traffic = {name: [row[name] for row in several.values()] for name in ("raymt", "data-parallel")}
    panels = [
        report.spread_bars("Target tokens a second, by data and workers", speeds),
        report.Bars("MB sent in a step", list(several), traffic),
    ]
    return [panel for panel in panels if panel.labels]


if __name__ == "__main__":
    main()
