"""How long `raymt data check` and `raymt plan` take on a corpus of many languages, in all pairs.

The corpus is generated and multi-way. The check starts from an empty cache, so its time includes
building the vocabularies. The plan then finds the data prepared. Both are whole commands.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import report, synthetic


def measure(command: str, folder: Path, languages: int) -> dict[str, float]:
    """Time a whole raymt command on the first `languages` languages of the corpus."""
    tree = {
        "languages": synthetic.codes(languages),
        "output": "run",
        "data": {"train": ["train.{lang}"], "vocab_size": 1000},
    }
    (config := folder / "config.yaml").write_text(json.dumps(tree))
    started = time.perf_counter()
    arguments = [sys.executable, "-m", "raymt", *command.split(), str(config)]
    printed = subprocess.run(arguments, stdout=subprocess.PIPE, check=True).stdout
    seconds = round(time.perf_counter() - started, 1)
    return {"languages": languages, "seconds": seconds, "lines_printed": printed.count(b"\n")}


def main() -> None:
    parser = report.parser(__doc__)
    parser.add_argument("--checked", type=int, default=128, help="languages")
    parser.add_argument("--planned", type=int, default=100, help="languages")
    parser.add_argument("--lines", type=int, default=2000)
    options = parser.parse_args()
    commands = {"data check": options.checked, "plan": options.planned}
    with tempfile.TemporaryDirectory() as scratch:
        codes = synthetic.codes(max(commands.values()))
        synthetic.write_corpus(Path(scratch, "train.{lang}"), codes, options.lines, 3000)
        result = {name: measure(name, Path(scratch), count) for name, count in commands.items()}
    panel = report.Bars("Seconds", list(result), {"": [row["seconds"] for row in result.values()]})
    report.publish("many-languages", result, [panel], options.output)


if __name__ == "__main__":
    main()
