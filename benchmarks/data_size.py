"""Preparation time and resident memory for 2M and 20M pairs.

The pairs are made by joining halves of two Multi30k captions. For each size one process prepares
the data from nothing, and then reads 3,000 batches as a worker would.
"""

import random
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks import ranks, report
from raymt.api.read_corpus import read_corpus
from raymt.data.batching import BatchStream
from raymt.model.device import peak_resident
from raymt.training.collectives import World

CODES = ("en", "de")


def write_pairs(data: Path, folder: Path, count: int) -> str:
    """Write `count` line-aligned pairs, and return their path for data.train."""
    rows = [[row[c].split() for c in CODES] for row in read_corpus(data / "train.{lang}.gz", CODES)]
    for side, code in enumerate(CODES):
        starts = [" ".join(row[side][: len(row[side]) // 2]) for row in rows]
        ends = [" ".join(row[side][len(row[side]) // 2 :]) for row in rows]
        chooser = random.Random(0)
        with (folder / f"train.{code}").open("w", encoding="utf-8") as file:
            for done in range(0, count, 100_000):
                picked = (
                    chooser.choices(own, k=min(100_000, count - done)) for own in (starts, ends)
                )
                file.writelines(f"{start} {end}\n" for start, end in zip(*picked, strict=True))
    return str(folder / "train.{lang}")


def measure(_: World, tree: dict[str, Any]) -> dict[str, float]:
    """Prepare the data and read batches from it. Return the preparation time and peak memory."""
    started, used = time.perf_counter(), time.process_time()
    plan = ranks.plan_of(tree)
    result = {"seconds": time.perf_counter() - started, "cpu_seconds": time.process_time() - used}
    for pairs in plan.corpora.values():
        stream = BatchStream(pairs, 4000, seed=1)
        for number in range(3000 // len(plan.corpora)):
            stream.batch(number)
    result["peak_mb"] = peak_resident() / 1e6
    return {name: round(value) for name, value in result.items()}


def main() -> None:
    parser = report.parser(__doc__)
    parser.add_argument("--pairs", type=int, nargs="+", default=[2_000_000, 20_000_000])
    parser.add_argument("--data", type=Path, default=Path("data/multi30k"))
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    results = {}
    for count in options.pairs:
        with tempfile.TemporaryDirectory(dir=options.output) as scratch:
            path = write_pairs(options.data, Path(scratch), count)
            tree = {"languages": CODES, "output": f"{scratch}/run", "data": {"train": [path]}}
            (results[f"{count:,} pairs"],) = ranks.on_ranks(1, "cpu", measure, tree)
        report.say(str(results))
    panels = [
        report.Bars(title, list(results), {"": [row[key] for row in results.values()]})
        for key, title in (("seconds", "Seconds to prepare"), ("peak_mb", "Peak resident MB"))
    ]
    report.publish("data-size", results, panels, options.output)


if __name__ == "__main__":
    main()
