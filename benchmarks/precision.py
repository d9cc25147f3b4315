"""Training speed in fp32 and in bf16 on one CPU thread, in process CPU time.

Two workers take turns at the same steps of the four-language Multi30k config, one in each type.
"""

import dataclasses
import tempfile
import time
from pathlib import Path

import torch

from benchmarks import report
from benchmarks.presets import prepare_joint
from raymt.model.device import keep_freed_memory
from raymt.planning.plan import TrainPlan
from raymt.training.collectives import World
from raymt.training.step import Step
from raymt.training.worker import Worker


def create_worker(plan: TrainPlan, precision: str) -> Worker:
    settings = dataclasses.replace(plan.settings, precision=precision)
    return Worker(dataclasses.replace(plan, settings=settings), World(torch.device("cpu")))


def main() -> None:
    parser = report.parser(__doc__)
    parser.add_argument("overrides", nargs="*", help="of the config, such as model.preset=base")
    parser.add_argument("--steps", type=int, default=40, help="timed, after half as many more")
    options = parser.parse_args()
    torch.set_num_threads(1)
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as scratch:
        plan = prepare_joint(Path(scratch), options.overrides).plan
        workers = {precision: create_worker(plan, precision) for precision in ("fp32", "bf16")}
        seconds, tokens = dict.fromkeys(workers, 0.0), dict.fromkeys(workers, 0)
        for number in range(options.steps * 3 // 2):
            for precision, worker in workers.items():
                started = time.process_time()
                (step := Step(worker, number)).run()
                if number >= options.steps // 2:
                    seconds[precision] += time.process_time() - started
                    tokens[precision] += step.inputs.task_tokens.total()
    speeds = {precision: round(tokens[precision] / seconds[precision]) for precision in workers}
    report.publish("precision", {"tokens_per_second": speeds}, [], options.output)


if __name__ == "__main__":
    main()
