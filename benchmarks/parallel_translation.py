"""`raymt translate --workers`: one worker against two, and peak memory at ten times the data.

The lines are made by joining halves of two Multi30k captions, so few of them repeat. Each worker
has one thread. Times are those of the whole command, with Ray's start-up. Memory is the
proportional set size of the command and all that it starts, sampled every second, on Linux.
"""

import filecmp
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from benchmarks import report
from benchmarks.data_size import write_pairs


def megabytes(process: psutil.Process) -> float:
    with suppress(psutil.NoSuchProcess):
        return process.memory_full_info().pss / 1e6
    return 0.0


def measure(options: Any, source: Path, output: Path, workers: int) -> dict[str, float]:
    """Run the command, and return its seconds and its peak memory."""
    command = [sys.executable, "-m", "raymt", "translate", options.model, "--from=en", "--to=de"]
    command += ["-i", source, "-o", output, f"--workers={workers}", f"--device={options.device}"]
    started, own, whole = time.perf_counter(), 0.0, 0.0
    with subprocess.Popen(command, env=os.environ | {"OMP_NUM_THREADS": "1"}) as process:
        driver = psutil.Process(process.pid)
        while process.returncode is None:
            sizes = [megabytes(member) for member in (driver, *driver.children(recursive=True))]
            own, whole = max(own, sizes[0]), max(whole, sum(sizes))
            with suppress(subprocess.TimeoutExpired):
                process.wait(1)
    if process.returncode:
        sys.exit(process.returncode)
    seconds = round(time.perf_counter() - started, 1)
    return {"seconds": seconds, "peak_mb": round(whole), "driver_peak_mb": round(own)}


def main() -> None:
    parser = report.parser(__doc__)
    parser.add_argument("--model", type=Path, default=Path("runs/joint"))
    parser.add_argument("--lines", type=int, default=30_000)
    parser.add_argument("--workers", type=int, default=2, help="to compare with one")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--data", type=Path, default=Path("data/multi30k"))
    options = parser.parse_args()
    if options.workers < 2 or options.lines < 10:
        parser.error("give at least 2 workers and 10 lines")
    options.output.mkdir(parents=True, exist_ok=True)
    cases = [(options.lines, 1), (options.lines, options.workers)]
    cases.append((options.lines // 10, options.workers))
    runs = {}
    with tempfile.TemporaryDirectory(dir=options.output) as scratch:
        outputs = [Path(scratch, f"{number}.de") for number in range(len(cases))]
        for (lines, workers), output in zip(cases, outputs, strict=True):
            source = Path(write_pairs(options.data, Path(scratch), lines).format(lang="en"))
            name = f"{lines:,} lines, {workers} worker(s)"
            runs[name] = measure(options, source, output, workers)
            report.say(f"{name}: {runs[name]}")
        same = filecmp.cmp(*outputs[:2], shallow=False)
    alone, spread, tenth = runs.values()
    results = {
        "runs": runs,
        "same_text": same,
        "speed_up": round(alone["seconds"] / spread["seconds"], 2),
        "memory_at_ten_times": round(spread["peak_mb"] / tenth["peak_mb"], 2),
    }
    panels = [
        report.Bars(title, list(runs), {"": [row[key] for row in runs.values()]})
        for key, title in (("seconds", "Seconds"), ("peak_mb", "Peak MB of all processes"))
    ]
    report.publish("parallel-translation", results, panels, options.output)


if __name__ == "__main__":
    main()
