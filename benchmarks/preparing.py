"""Time and memory of `raymt data prepare` on one Ray worker, on two, and at a tenth of the data.

The pairs are made by joining halves of two Multi30k captions. Each case starts from an empty cache
in a new process, and its time includes starting Ray. A worker has one thread. The case without Ray
tokenises on all cores, as a small corpus does. Memory is the peak of the driver's resident set, and
of the proportional sets of the driver and all of Ray's processes together.
"""

import multiprocessing
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from benchmarks import report
from benchmarks.data_size import CODES, write_pairs
from raymt.api.prepare_data import prepare_data
from raymt.cluster.ray_startup import connected_ray
from raymt.files import read_json, value_hash
from raymt.model.device import peak_resident
from raymt.planning.prepare import prepare
from raymt.planning.run_config import read_run_config
from raymt.records import HASHES


def prepare_on(workers: int, tree: dict[str, Any], overrides: list[str]) -> dict[str, float]:
    """Prepare the data on this many workers, or for 0 without Ray."""
    started, used = time.perf_counter(), time.process_time()
    if workers:
        with connected_ray(None, cpus=workers):
            prepare_data(tree, overrides)
    else:
        prepare(read_run_config(None, tree, overrides))
    return {
        "seconds": round(time.perf_counter() - started, 1),
        "driver_cpu_seconds": round(time.process_time() - used, 1),
        "driver_mb": round(peak_resident() / 1e6),
    }


def descendants_memory() -> int:
    total = 0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


def measure(workers: int, path: str, folder: Path, overrides: list[str]) -> dict[str, Any]:
    """Run one case in a new process. Return its costs, and a hash of the cache that it made."""
    cache, peak = folder / "cache", 0
    data = {"train": [path], "cache": str(cache)}
    tree = {"languages": CODES, "output": str(folder / "run"), "data": data}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        call = pool.submit(prepare_on, workers, tree, overrides)
        while not wait([call], timeout=2).done:
            peak = max(peak, descendants_memory())
    hashes = {file.parent.name: read_json(file) for file in cache.rglob(HASHES)}
    shutil.rmtree(cache, ignore_errors=True)
    return call.result() | {"total_mb": round(peak / 1e6), "cache": value_hash(hashes)[:16]}


def main() -> None:
    parser = report.parser(__doc__)
    parser.add_argument("--pairs", type=int, default=20_000_000)
    parser.add_argument("--workers", type=int, default=2, help="to compare with one")
    parser.add_argument("--data", type=Path, default=Path("data/multi30k"))
    parser.add_argument("overrides", nargs="*", help="settings, as in data.clean=all")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    many, cases = options.workers, {}
    for count, pools in ((options.pairs // 10, [0, many]), (options.pairs, [1, many])):
        with tempfile.TemporaryDirectory(dir=options.output) as scratch:
            folder = Path(scratch).resolve()
            path = write_pairs(options.data, folder, count)
            for workers in pools:
                cases[count, workers] = measure(workers, path, folder, options.overrides)
                report.say(f"{count:,} pairs, {workers} worker(s): {cases[count, workers]}")
    alone, tenth, one, several = cases.values()
    rows = {
        f"{count:,} pairs, {f'{workers} worker(s)' if workers else 'no Ray'}": row
        for (count, workers), row in cases.items()
    }
    result = {
        "overrides": options.overrides,
        "cases": rows,
        "same_bytes": alone["cache"] == tenth["cache"] and one["cache"] == several["cache"],
        "speed_up": round(one["seconds"] / several["seconds"], 2),
        "memory_at_ten_times": {
            key: round(several[key] / max(1, tenth[key]), 2) for key in ("driver_mb", "total_mb")
        },
    }
    panels = [
        report.Bars(title, list(rows), {"": [row[key] for row in rows.values()]})
        for key, title in (("seconds", "Seconds to prepare"), ("total_mb", "Peak MB in all"))
    ]
    report.publish("preparing", result, panels, options.output)


if __name__ == "__main__":
    main()
