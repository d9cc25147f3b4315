"""The time of a whole `raymt train` with its text, cache and output in a bucket, and in a folder.

Each run starts with an empty cache and an empty mirror. The two kinds take turns, and must end on
the same weights. What the benchmark puts under `--bucket` is deleted afterwards.
"""

import os
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import fsspec

import raymt
from benchmarks import report
from raymt.environment import environment
from raymt.files import write_json


def timed_run(root: str, output: str, scratch: Path, steps: int, every: int) -> tuple[float, str]:
    """Train English and German in a new process, and return the seconds and the model's id."""
    config = {
        "languages": ["en", "de"],
        "output": output,
        "data": {"root": root, "train": ["train.{lang}.gz"]},
        "train": {"steps": steps, "checkpoint_every": every},
        "cluster": {"threads": 1},
        "tracking": {"enabled": False},
    }
    write_json(file := scratch / "config.yaml", config)
    with environment({"XDG_CACHE_HOME": os.fspath(scratch / "cache")}):
        started = time.perf_counter()
        subprocess.run([sys.executable, "-m", "raymt", "train", file], check=True, stdout=2)
        return time.perf_counter() - started, raymt.info(output).id


def main() -> None:
    parser = report.parser(__doc__)
    parser.add_argument("--bucket", required=True, help="such as s3://my-bucket")
    parser.add_argument("--data", type=Path, default=Path("data/multi30k"))
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--checkpoint-every", type=int, default=100)
    parser.add_argument("--turns", type=int, default=2)
    options = parser.parse_args()
    home = f"{options.bucket.rstrip('/')}/benchmark-{uuid.uuid4().hex[:8]}"
    store = fsspec.url_to_fs(home, use_listings_cache=False)[0]
    seconds: dict[str, list[float]] = {"folder": [], "bucket": []}
    models = set()
    try:
        for name in ("train.en.gz", "train.de.gz"):
            store.put_file(str(options.data / name), f"{home}/text/{name}")
        for turn in range(options.turns):
            for kind in seconds:
                with tempfile.TemporaryDirectory() as scratch:
                    places = f"{home}/text", f"{home}/{turn}/run"
                    if kind == "folder":
                        places = str(options.data.resolve()), f"{scratch}/run"
                    lengths = options.steps, options.checkpoint_every
                    taken, model = timed_run(*places, Path(scratch), *lengths)
                seconds[kind].append(taken)
                models.add(model)
    finally:
        store.rm(home, recursive=True)
    if len(models) > 1:
        sys.exit("The runs ended on different weights.")
    rows = {kind: report.spread(values) for kind, values in seconds.items()}
    result = {
        "seconds": rows,
        "ratio": round(rows["bucket"]["median"] / rows["folder"]["median"], 3),
    }
    report.publish("bucket", result, [report.spread_bars("Seconds", rows)], options.output)


if __name__ == "__main__":
    main()
