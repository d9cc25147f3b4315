"""Training speed beside eole, Sockeye and MAMMOTH, on Multi30k's en-de and one thread.

Each toolkit runs its own training command, and they take turns, so a change in the machine's
speed hits them alike. `tuned` means glibc's allocator keeps freed memory, as raymt has it do.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from benchmarks import environments, peers, rates, report
from raymt.data.batching import mean_batch
from raymt.data.vocabulary import Vocabulary
from raymt.planning.prepare import prepare
from raymt.planning.run_config import read_run_config

TUNING = {"MALLOC_MMAP_THRESHOLD_": str(1 << 30), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}
ONE_THREAD = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
UPDATES = {"tiny": (4, 4), "base": (2, 1)}  # to warm up, and in a turn


class System:
    """A toolkit's training process under stepper.py, which makes an update only when allowed."""

    def __init__(
        self, command: list[Any], arguments: list[str], folder: Path, settings: dict[str, str]
    ) -> None:
        ours, theirs = os.pipe()
        self._log, self._answers = folder / "log", os.fdopen(ours)
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [*command, str(theirs), *arguments],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                cwd=folder,
                env=os.environ | ONE_THREAD | settings,
                pass_fds=[theirs],
                start_new_session=True,
            )
        os.close(theirs)
        self.updates: list[dict[str, float]] = []

    def release(self, updates: int) -> None:
        """Allow this many more updates."""
        assert self._process.stdin
        with suppress(BrokenPipeError):  # `collect` reports it
            os.write(self._process.stdin.fileno(), b"\n" * updates)

    def collect(self, updates: int) -> list[dict[str, float]]:
        """Wait for this many updates, and return the seconds, tokens and memory of each."""
        lines = [self._answers.readline() for _ in range(updates)]
        if not all(lines):
            raise SystemExit(
                f"A toolkit stopped, perhaps for lack of memory:\n{self._log.read_text()[-3000:]}"
            )
        return list(map(json.loads, lines))

    def turn(self, updates: int) -> float:
        """Run this many updates, and return their target tokens a second."""
        self.release(updates)
        self.updates += (done := self.collect(updates))
        return sum(update["tokens"] for update in done) / sum(update["seconds"] for update in done)

    def close(self) -> None:
        os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


def raymt_settings(data: Path, folder: Path, preset: str, tokens: int) -> dict[str, Any]:
    train = {"steps": peers.STEPS, "batch_tokens": round(1.05 * tokens), "accumulate": 1}
    return {
        "languages": ["en", "de"],
        "output": str(folder / "run"),
        "data": {"train": [str(data / "train.{lang}.gz")], "cache": str(folder.parent / "cache")},
        "model": {"preset": preset, "recipe": "papers"},
        "train": train | {"directions": ["en-de"], "learning_rate": 5e-4, "precision": "fp32"},
        "cluster": {"threads": 1, "device": "cpu"},
        "tracking": {"enabled": False},
    }


def measure(options: Any, scratch: Path, stack: ExitStack) -> dict[str, Any]:
    """Start every toolkit, let them train in turns, and return their speed and memory."""
    data, preset = options.data.absolute(), options.preset
    settings = raymt_settings(data, scratch / "plan", preset, options.tokens)
    plan = prepare(read_run_config("train", settings, ())).plan
    model = plan.architecture.settings
    vocabularies = {code: Vocabulary.load(path) for code, path in plan.vocabularies.items()}
    systems, stepper = {}, Path(__file__).with_name("stepper.py")
    for name in ("raymt", *options.peers):
        python = sys.executable if name == "raymt" else environments.python_of(name, options.venvs)
        for label, tuning in ((f"{name} tuned", TUNING), (name, {})):
            if label != "raymt tuned" and options.only not in (
                None,
                "tuned" if tuning else "untuned",
            ):
                continue
            (folder := scratch / label).mkdir()
            if name == "raymt":
                own = raymt_settings(data, folder, preset, options.tokens)
                (folder / "config.yaml").write_text(json.dumps(own))
                arguments = ["train", "config.yaml"]
            else:
                peers.write_data(
                    folder, {c: data / f"train.{c}.gz" for c in vocabularies}, vocabularies
                )
                arguments = peers.ARGUMENTS[name](folder, model, options.tokens)
            # -P, or benchmarks/ would be on the toolkit's path.
            command, dropout = [python, "-P", stepper, name], {"DROPOUT": str(model.dropout)}
            systems[label] = System(command, arguments, folder, tuning | dropout)
            stack.callback(systems[label].close)
    warming, updates = UPDATES[preset]
    for system in systems.values():
        system.release(warming - 1)
    for system in systems.values():
        system.collect(warming)
    speeds: dict[str, list[float]] = {label: [] for label in systems}
    for turn in range(options.turns):
        for label, system in systems.items():
            speeds[label].append(system.turn(updates))
        report.say(f"Turn {turn + 1}: { ({label: round(s[-1]) for label, s in speeds.items()}) }")

    pairs = next(iter(plan.corpora.values()))
    source, target, _ = mean_batch(pairs, options.tokens, plan.settings.max_padding)
    work = rates.operations(plan.architecture, "de", source / target)
    rate = rates.cpu_matmul_rate()
    rows = {
        label: {
            **(speed := report.spread(speeds[label])),
            "share_of_product_rate": round(speed["median"] * work / rate, 2),
            "tokens_in_an_update": round(
                sum(u["tokens"] for u in system.updates) / len(system.updates)
            ),
            "peak_memory_mb": round(system.updates[-1]["memory"] / 1e6),
        }
        for label, system in systems.items()
    }
    ratios = {
        label: round(rows["raymt tuned"]["median"] / row["median"], 2)
        for label, row in rows.items()
    }
    return {"product_gflops": round(rate / 1e9, 1), "systems": rows, "raymt_against": ratios}


def main() -> None:
    parser = report.parser(__doc__)
    parser.add_argument("--preset", choices=list(UPDATES), default="tiny")
    parser.add_argument("--tokens", type=int, default=2000, help="real target tokens in an update")
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument(
        "--peers", nargs="*", choices=list(peers.ARGUMENTS), default=peers.ARGUMENTS
    )
    parser.add_argument(
        "--only", choices=["tuned", "untuned"], help="24 GB cannot hold all at `base`"
    )
    parser.add_argument("--data", type=Path, default=Path("data/multi30k"))
    parser.add_argument("--venvs", type=Path, default=Path("runs/peers"))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        result = measure(options, Path(scratch), stack)
    rows = result["systems"]
    memory = {"": [row["peak_memory_mb"] for row in rows.values()]}
    panels = [
        report.spread_bars(f"Target tokens a second, {options.preset} (median and range)", rows),
        report.Bars("Peak process memory, MB", list(rows), memory),
    ]
    name = "-".join(filter(None, ["throughput", options.preset, options.only]))
    report.publish(name, result, panels, options.output)


if __name__ == "__main__":
    main()
