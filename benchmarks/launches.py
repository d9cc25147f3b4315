"""Count the GPU kernels in a step, and time the host's work for it. It needs no GPU.

The step is the real one, for four languages with the fast recipe, on a generated corpus. Triton
compiles the GPU's kernels for `--card`, and its launches go as far as the driver.

The count is taken at full size in bf16, on tensors that have shapes and no values. It has every
Triton launch, and every torch operation that is not a view or an allocation, whether a CUDA graph
holds it or not. cuBLAS may run some products as two kernels.

The time is the training thread's CPU time, with text from an input process and with replays that do
nothing. The packs have their real sizes and the model its real depth, but it is so narrow that
torch's operations on the CPU do next to no arithmetic. The driver's own time is not included.
"""

import statistics
import tempfile
import time
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import ranks, report, synthetic
from benchmarks.presets import PRESETS
from benchmarks.stand_in import CARDS, StandInDriver, StubPool, emulate_gpu
from raymt.config.trees import overlay
from raymt.model.device import keep_freed_memory
from raymt.training.collectives import World
from raymt.training.prefetch import Prefetcher
from raymt.training.step import Step
from raymt.training.worker import Worker

_NARROW = {
    "model": {"width": 4, "heads": 1, "feed_forward": 4},
    "data": {"vocab_size": 600},
    "train": {"precision": "fp32"},
}
_WARM_UP_STEPS = 10
_NO_KERNEL = ("empty", "new_empty", "_unsafe_view", "lift_fresh", "_record_function")


class Operations(TorchDispatchMode):
    """Counts the torch operations that would each launch a kernel or a copy."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def __torch_dispatch__(self, function: Any, _: Any, arguments: Any, options: Any = None) -> Any:
        name, options = function.overloadpacket.__name__, options or {}
        if not function.is_view and not name.startswith(_NO_KERNEL):
            self.counts[name] += 1
        if name == "_to_copy" and arguments[0].is_meta and str(options.get("device")) == "cpu":
            return torch.zeros(arguments[0].shape)  # the step's summary
        return function(*arguments, **options)


def count_kernels(worker: Worker, driver: StandInDriver) -> Counter[str]:
    """Count the second step's kernels by name. The first also creates the optimiser's state."""
    for number in range(2):
        driver.launched.clear()
        with Operations() as operations:
            Step(worker, number).run()
    return operations.counts + Counter({f"triton {k}": n for k, n in driver.launched.items()})


def time_host(worker: Worker, steps: int) -> dict[str, float]:
    """Return the median milliseconds for a step, for one of its packs and for one module."""
    update, updates, rows = worker.updater.update, [], []

    def time_update(grads: Any, *arguments: Any) -> None:
        started = time.thread_time()
        update(grads, *arguments)
        updates.append((time.thread_time() - started, len(grads)))

    with mock.patch.object(worker.updater, "update", time_update):
        for number in range(_WARM_UP_STEPS + steps):
            started = time.thread_time()
            (step := Step(worker, number)).run()
            total, (updating, modules) = time.thread_time() - started, updates.pop()
            rows.append((total, (total - updating) / len(step.packs), updating / modules))
    columns = zip(("step", "pack", "module"), *rows[_WARM_UP_STEPS:], strict=True)
    return {name: round(1000 * statistics.median(times), 2) for name, *times in columns}


def measure(options: Any, scratch: Path) -> dict[str, Any]:
    driver, codes = StandInDriver(options.card), synthetic.codes(4)
    tree = {
        "languages": codes,
        "output": str(scratch / "run"),
        "data": {"train": [synthetic.write_corpus(scratch / "train.{lang}", codes, 8000, 12_000)]},
        "model": {"preset": options.preset, "recipe": "fast"},
        "train": {"precision": "bf16"},
        "cluster": {"kernels": "torch", "pack_tokens": 1 << 16},
    }
    with emulate_gpu(None):
        full = Worker(ranks.plan_of(tree), World(torch.device("meta")))
    kernels = count_kernels(full, driver)
    narrow = overlay(overlay(tree, _NARROW), {"output": str(scratch / "narrow")})
    with emulate_gpu(StubPool):
        worker = Worker(ranks.plan_of(narrow), World(torch.device("cpu")))
    worker.prefetcher = Prefetcher(worker.reader, 1)
    with closing(worker):
        host_ms = time_host(worker, options.steps)
    return {
        "card": options.card,
        "host_ms": host_ms,
        "kernels": kernels.total(),
        "kernels_by_name": dict(kernels.most_common()),
    }


def main(arguments: list[str] | None = None) -> None:
    parser = report.parser(__doc__)
    parser.add_argument("--preset", choices=PRESETS, default="base")
    parser.add_argument("--card", choices=list(CARDS), default="H100")
    parser.add_argument("--steps", type=int, default=50, help="that are timed")
    options = parser.parse_args(arguments)
    torch.set_num_threads(1)
    keep_freed_memory()  # as a worker does
    with tempfile.TemporaryDirectory() as scratch:
        result = measure(options, Path(scratch))
    names = result["kernels_by_name"]
    panel = report.Bars("Kernels in a step", list(names), {"": list(names.values())})
    report.publish(f"launches-{options.preset}", result, [panel], options.output)


if __name__ == "__main__":
    main()
