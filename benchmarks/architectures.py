"""Training speed of CPG beside the shared model, on Multi30k's four languages.

The models take turns, a few steps at a time, so a change in the machine's speed hits them alike.
"""

import time

from benchmarks import ranks, report
from raymt.planning.plan import TrainPlan
from raymt.planning.prepare import prepare
from raymt.planning.run_config import read_run_config
from raymt.training.collectives import World
from raymt.training.step import Step
from raymt.training.worker import Worker

STUDIES_SETTINGS = ("model.recipe=papers", "train.batch_tokens=500", "train.accumulate=2")
SYSTEMS = {
    "cpg": ["model.architecture=cpg"],
    "shared": ["model.architecture=shared"],
    "shared, a vocabulary for each language": [
        "model.architecture=shared",
        "model.joint_vocabulary=false",
    ],
}
TURNS, STEPS = 8, 3  # the first turn only warms up


def measure(world: World, plans: dict[str, TrainPlan]) -> dict[str, list[float]]:
    """Return each system's target tokens a second, in each timed turn."""
    systems = {name: Worker(plan, world) for name, plan in plans.items()}
    speeds: dict[str, list[float]] = {name: [] for name in systems}
    for turn in range(TURNS):
        for name, worker in systems.items():
            world.barrier()
            started = time.perf_counter()
            results = [Step(worker, turn * STEPS + step).run() for step in range(STEPS)]
            tokens = sum(count for result in results for _, _, count in result.losses)
            speeds[name] += [tokens / (time.perf_counter() - started)] if turn else []
    return speeds


def main() -> None:
    parser = report.parser(__doc__)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("overrides", nargs="*", help="of configs/multi30k/three.yaml")
    options = parser.parse_args()
    given = ["languages=en,de,fr,cs", *STUDIES_SETTINGS, *options.overrides]
    plans = {
        name: prepare(read_run_config("train", "configs/multi30k/three.yaml", [*given, *more])).plan
        for name, more in SYSTEMS.items()
    }
    speeds = ranks.on_ranks(options.workers, "cpu", measure, plans)[0]
    rows = {name: report.spread(values) for name, values in speeds.items()}
    ratios = {name: round(rows["cpg"]["median"] / row["median"], 3) for name, row in rows.items()}
    panel = report.spread_bars(f"Target tokens a second on {options.workers} worker(s)", rows)
    result = {"systems": rows, "cpg_against": ratios}
    report.publish(f"architectures-{options.workers}", result, [panel], options.output)


if __name__ == "__main__":
    main()
