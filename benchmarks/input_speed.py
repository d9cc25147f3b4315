"""How fast a GPU worker's input is prepared: read, augmented and packed. It needs no GPU.

The config is the four-language Multi30k one, with the fast recipe. With 0 processes the input is
read in this process, on one core. Otherwise it comes from that many input processes, and the time
includes receiving it.
"""

import tempfile
import time
from pathlib import Path

import torch

from benchmarks import report
from benchmarks.presets import PRESETS, prepare_joint
from raymt.model.device import keep_freed_memory
from raymt.training.inputs import InputReader, InputRequest
from raymt.training.prefetch import Prefetcher


def measure_speed(reader: InputReader | Prefetcher, accumulate: int, seconds: float) -> int:
    """Return the target tokens a second, after the steps that build each direction's augmenter."""
    step = 0
    for duration in (seconds / 2, seconds):
        first, tokens, started = step, 0, time.perf_counter()
        while step < first + 24 or time.perf_counter() < started + duration:
            tokens += reader.read_step(InputRequest(step, accumulate, True)).task_tokens.total()
            step += 1
    return round(tokens / (time.perf_counter() - started))


def main(arguments: list[str] | None = None) -> None:
    parser = report.parser(__doc__)
    parser.add_argument("overrides", nargs="*", help="of the config, such as data.root=DIRECTORY")
    parser.add_argument("--presets", nargs="+", choices=PRESETS, default=PRESETS[:3])
    parser.add_argument("--processes", nargs="+", type=int, default=[0, 2])
    parser.add_argument("--seconds", type=float, default=4.0)
    options = parser.parse_args(arguments)
    keep_freed_memory()  # as a worker and its input processes do
    speeds: dict[str, dict[str, int]] = {}
    for preset in options.presets:
        with tempfile.TemporaryDirectory() as scratch:
            settings = [f"model.preset={preset}", "model.recipe=fast", "train.steps=1000000"]
            plan = prepare_joint(Path(scratch), [*settings, *options.overrides]).plan
            reader = InputReader(plan, plan.place(1), 0, torch.device("cpu"))
            for count in options.processes:
                source = Prefetcher(reader, count) if count else reader
                speed = measure_speed(source, plan.settings.accumulate, options.seconds)
                speeds.setdefault(preset, {})[f"{count} processes"] = speed
    report.publish("input-speed", {"tokens_per_second": speeds}, [], options.output)


if __name__ == "__main__":
    main()
