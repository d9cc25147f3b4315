"""Training speed at each preset, on the four-language Multi30k config with the fast recipe.

The real training loop runs on one worker, first with CUDA graphs and then without. After a warm-up,
a window of steps is timed. A few more steps then run under torch's profiler, which gives the time
for which the GPU has a kernel or a copy running. `busy` is that time as a share of the window's,
for the same number of tokens. The presets start up side by side, and are timed one after another.
"""

import gc
import multiprocessing
import tempfile
import time
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from benchmarks import report
from raymt.files import write_json
from raymt.model.device import choose_device, keep_freed_memory
from raymt.planning.prepare import PreparedRun, prepare
from raymt.planning.run_config import read_run_config
from raymt.training.collectives import World
from raymt.training.timing import matrix_rate
from raymt.training.trainer import Trainer

CONFIG = Path(__file__).parents[1] / "configs/multi30k/joint.yaml"
PRESETS = ("tiny", "small", "base", "big")

_LONG_RUN = [f"train.{key}=100000" for key in ("steps", "checkpoint_every", "validate_every")]
_LISTED_KERNELS = 30
_WARM_UP_STEPS = 7  # at least; by then every direction has built its augmenter
_PROFILED_STEPS = 3  # one turn for each of the 12 directions


class _Finished(Exception):
    """Leaves the training loop before it saves anything."""


class _Totals(NamedTuple):
    seconds: float
    tokens: int
    operations: float
    steps: int


class _TimedTrainer(Trainer):
    """The training loop, with a measurement that advances between its steps."""

    def __init__(self, prepared: PreparedRun, world: World) -> None:
        super().__init__(prepared.plan, world)
        self.operations, self.result = 0.0, {}

    def measure(self, seconds: float) -> dict[str, Any]:
        self._measurement = self._measure_steps(seconds)
        try:
            self.run()
        except _Finished:
            return self.result
        raise RuntimeError("The run ended before its measurement. Lower --seconds.")

    def _should_continue(self) -> bool:
        next(self._measurement)
        return super()._should_continue()

    def _finish_step(self, launched: Any) -> Any:
        self.operations += launched.step.usage.operations
        return super()._finish_step(launched)

    def _count_shapes(self) -> int:
        packing = self.worker.packing
        return packing.path.count_shapes() if packing.uses_graphs else 0

    def _read_totals(self) -> _Totals:
        self._finish_steps(wait=True)
        if self.world.device.type == "cuda":
            torch.cuda.synchronize()
        return _Totals(
            time.perf_counter(), self.state.target_tokens, self.operations, self.state.step
        )

    def _run_steps(self, count: int, seconds: float) -> Generator[None, None, _Totals]:
        """Let at least `count` steps and `seconds` pass, and return what they added up to."""
        start = self._read_totals()
        while (
            self.state.step - start.steps < count or time.perf_counter() - start.seconds < seconds
        ):
            yield
        return _Totals(*(b - a for a, b in zip(start, self._read_totals(), strict=True)))

    def _measure_steps(self, seconds: float) -> Generator[None, None, None]:
        on_gpu = self.world.device.type == "cuda"
        yield from self._run_steps(_WARM_UP_STEPS, 0)
        yield from self._run_steps(1, 2 * seconds)  # in which the common shapes are captured
        shape_count = self._count_shapes()
        timed = yield from self._run_steps(2, seconds)
        shapes = {"shapes": self._count_shapes(), "shapes_before_the_window": shape_count}
        with profile(
            activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]
        ) as trace:
            profiled = yield from self._run_steps(_PROFILED_STEPS, 0)
        kind = DeviceType.CUDA if on_gpu else DeviceType.CPU
        events = [event for event in trace.events() if event.device_type == kind]
        busy = _measure_union((e.time_range.start, e.time_range.end) for e in events) / 1e6
        micros, calls = Counter[str](), Counter(event.name[:100] for event in events)
        for event in events:
            micros[event.name[:100]] += event.time_range.elapsed_us()
        speed = timed.tokens / timed.seconds
        self.result = {
            **shapes,
            "tokens_per_second": round(speed),
            "tokens_per_step": round(timed.tokens / timed.steps),
            "ms_per_step": round(1000 * timed.seconds / timed.steps, 2),
            "busy": round(busy / profiled.tokens * speed, 3),
            "tflops": round(timed.operations / timed.seconds / 1e12, 3),
            "reserved_gb": round(torch.cuda.max_memory_reserved() / 1e9, 1) if on_gpu else 0.0,
            "kernels_per_step": len(events) // profiled.steps,
            "top_kernels": [
                [name, calls[name] // profiled.steps, round(total / 1000 / profiled.steps, 3)]
                for name, total in micros.most_common(_LISTED_KERNELS)
            ],
        }
        raise _Finished


def _measure_union(intervals: Iterable[tuple[float, float]]) -> float:
    """Return the length that at least one of the intervals covers."""
    total, covered = 0.0, float("-inf")
    for start, end in sorted(intervals):
        total += max(0.0, end - max(start, covered))
        covered = max(covered, end)
    return total


def prepare_joint(output: Path, overrides: Sequence[str]) -> PreparedRun:
    """Prepare `CONFIG` for one worker, with its run directory and data cache under `output`."""
    common = [f"output={output / 'run'}", "cluster.workers=1"]
    prepared = prepare(read_run_config("train", CONFIG, [*common, *overrides]))
    prepared.plan.folder.mkdir(parents=True, exist_ok=True)
    return prepared


def _measure_preset(
    parent: Connection, overrides: Sequence[str], device_name: str, seconds: float
) -> None:
    """Start up, wait for `parent` to give this process its turn, and send back the results."""
    torch.set_num_threads(1)
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as scratch:
        device = choose_device(device_name)
        trainer = _TimedTrainer(prepare_joint(Path(scratch), overrides), World(device))
        worker = trainer.worker
        result = {"optimiser": worker.optimiser.name}
        with closing(worker):
            worker.read_inputs(0)
            parent.send(None)
            parent.recv()
            result["matrix_tflops"] = round(matrix_rate(device, worker.dtype) / 1e12, 3)
            result["graphs"] = trainer.measure(seconds)
            # After a fallback, the figures would be those of another path.
            if problem := worker.packing.warning or worker.updater_warning:
                raise RuntimeError(problem)
            worker.disable_graphs("they are being compared with eager launches")
            gc.collect()
            if device.type == "cuda":
                torch.cuda.empty_cache()
                torch.cuda.reset_peak_memory_stats()
            result["eager"] = trainer.measure(seconds)
        parent.send(result)


def measure_presets(
    presets: Sequence[str], overrides: Sequence[str], device: str, seconds: float
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each preset with its result. One whose process fails has only the key `failed`."""
    context, children = multiprocessing.get_context("spawn"), {}
    for preset in presets:
        settings = [f"model.preset={preset}", "model.recipe=fast", *_LONG_RUN]
        parent_connection, child_connection = context.Pipe()
        arguments = child_connection, [*settings, *overrides], device, seconds
        children[preset] = (
            parent_connection,
            context.Process(target=_measure_preset, args=arguments),
        )
        children[preset][1].start()
        child_connection.close()
    for connection, _ in children.values():
        connection.poll(None)
    for preset, (connection, process) in children.items():
        try:
            connection.send(connection.recv())
            yield preset, connection.recv()
        except EOFError:
            yield preset, {"failed": True}
        process.join()


def format_table(results: dict[str, dict[str, Any]], eole: dict[str, float] | None = None) -> str:
    """Return the results as a Markdown table. `eole` has its best speed by preset."""
    header = "Preset, Tokens a step, Tokens a second, GPU busy, Share of matrix rate, Reserved GB"
    rows = [[*header.split(", "), "Without graphs", "GPU busy", *["eole", "Ratio"] * bool(eole)]]
    rows.append(["---"] * len(rows[0]))
    for preset, result in results.items():
        if "failed" in result:
            rows.append([f"`{preset}`", "Failed", *[""] * (len(rows[0]) - 2)])
            continue
        graphs, eager = result["graphs"], result["eager"]
        speed, share = graphs["tokens_per_second"], graphs["tflops"] / result["matrix_tflops"]
        row = [f"`{preset}`", f"{graphs['tokens_per_step']:,}", f"{speed:,}"]
        row += [f"{graphs['busy']:.0%}", f"{share:.0%}", f"{graphs['reserved_gb']}"]
        row += [f"{eager['tokens_per_second']:,}", f"{eager['busy']:.0%}"]
        if eole:
            peer = eole.get(preset)
            row += [f"{peer:,.0f}", f"{speed / peer:.1f}"] if peer else ["Failed", ""]
        rows.append(row)
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main(arguments: list[str] | None = None) -> None:
    parser = report.parser(__doc__)
    parser.add_argument("overrides", nargs="*", help="of the config, such as data.root=DIRECTORY")
    parser.add_argument("--presets", nargs="+", choices=PRESETS, default=PRESETS)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--seconds", type=float, default=2.5, help="of each timed window")
    options = parser.parse_args(arguments)
    results: dict[str, dict[str, Any]] = {}
    settings = options.presets, options.overrides, options.device, options.seconds
    for preset, result in measure_presets(*settings):
        results[preset] = result
        write_json(options.output / "presets.json", {"presets": results})  # in case the next hangs
    report.publish("presets", {"presets": results}, [], options.output, text=format_table(results))
    if failed := [preset for preset, result in results.items() if "failed" in result]:
        raise SystemExit(f"These presets could not run: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
