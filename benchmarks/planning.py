"""How long `raymt plan` takes for 200 languages on 256 workers, and what it predicts.

The corpora are generated, with sizes that fall by Zipf's law. Every language is paired with
English, and the 20 largest also with each other. The model is `base`.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks import report, synthetic


def write_config(folder: Path, languages: int, workers: int) -> Path:
    """Generate the corpora, and return the path of a config that trains on them."""
    codes = synthetic.codes(languages)
    groups = [(["en", code], max(40, 4000 // rank)) for rank, code in enumerate(codes[1:], 1)]
    corpora = [
        {
            "path": synthetic.write_corpus(folder / f"{seed}.{{lang}}", group, lines, 200, seed),
            "languages": group,
        }
        for seed, (group, lines) in enumerate([*groups, (codes[1:21], 100)])
    ]
    tree = {
        "languages": codes,
        "output": "run",
        "data": {"train": corpora},
        "model": {"preset": "base"},
        "cluster": {"workers": workers, "device": "cuda"},
    }
    (folder / "config.yaml").write_text(json.dumps(tree))
    return folder / "config.yaml"


def main() -> None:
    parser = report.parser(__doc__)
    parser.add_argument("--languages", type=int, default=200)
    parser.add_argument("--workers", type=int, default=256)
    options = parser.parse_args()
    seconds = {}
    with tempfile.TemporaryDirectory() as folder:
        config = write_config(Path(folder), options.languages, options.workers)
        for name in ("first time", "with the data prepared"):
            started = time.perf_counter()
            command = [sys.executable, "-m", "raymt", "plan", str(config), "--json"]
            plan = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
            seconds[name] = round(time.perf_counter() - started, 1)
    fullest = max(sum(worker["memory"].values()) for worker in plan["workers"])
    predicted: dict[str, Any] = {
        "memory_gb": {"raymt": fullest / 1e9, "data-parallel": plan["data_parallel_memory"] / 1e9},
        "traffic_gb": {
            "raymt": plan["traffic"] / 1e9,
            "data-parallel": plan["data_parallel_traffic"] / 1e9,
        },
        "balance": {"raymt": plan["balance"], "data-parallel": plan["data_parallel_balance"]},
    }
    titles = ["Predicted GB on the fullest worker", "Predicted GB sent in a step"]
    panels = [
        report.Bars(title, list(values), {"": list(values.values())})
        for title, values in zip(titles, predicted.values(), strict=False)
    ]
    facts = {"tasks": len(plan["directions"]), "parameters": plan["parameters"]}
    result = {"seconds": seconds, **facts, "predicted": predicted}
    report.publish("planning", result, panels, options.output)


if __name__ == "__main__":
    main()
