"""Time to a validation BLEU on Multi30k's en-de, beside eole, on one thread.

Both toolkits lower their learning rate towards the end of a run, so a run cannot be stopped half
way. Each is therefore trained afresh for a growing number of steps, until it reaches the BLEU. The
time is interpolated between the last two runs. It is the CPU time of the whole training command.
raymt's includes training its vocabularies. eole is handed raymt's pieces, and the tuned allocator.
"""

import json
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from omegaconf import OmegaConf

import raymt
from benchmarks import environments, peers, report
from benchmarks.throughput import ONE_THREAD, TUNING
from raymt.data.vocabulary import Vocabulary
from raymt.evaluation.scores import bleu
from raymt.planning.prepare import prepare
from raymt.planning.run_config import read_run_config

# Trains in a folder for some steps, and returns the CPU seconds and the validation translations.
Trainer = Callable[[Path, int], tuple[float, list[str]]]

GROWTH = 1.4  # of the steps, from one run to the next
MOST_RUNS = 8
# Laid over the settings of peers.py. They are the best of those tried on the validation set.
EOLE_BEST = (
    "training.optim=adamw",
    "training.adam_beta2=0.98",
    "training.weight_decay=0.05",
    "training.learning_rate=0.002",
    "training.batch_size=600",
    "training.decay_method=cosine",
    "training.max_grad_norm=1",
    "training.dropout=[0.0]",
    "model.embeddings.position_encoding_type=Rotary",
    "model.rope_config.rotary_theta=10000",  # eole fails on Rotary unless this section is given
)


def cpu_seconds(command: Sequence[Any], folder: Path) -> float:
    """Run a command on one thread, and return the CPU time that it and its children took."""
    before, environment = os.times(), os.environ | ONE_THREAD | TUNING
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"A toolkit failed:\n{done.stderr[-3000:]}")
    after = os.times()
    return sum(after[2:4]) - sum(before[2:4])


def raymt_settings(data: Path, folder: Path) -> dict[str, Any]:
    return {
        "languages": ["en", "de"],
        "output": str(folder / "run"),
        "data": {"train": [str(data / "train.{lang}.gz")], "cache": str(folder / "cache")},
        "train": {"directions": ["en-de"], "precision": "fp32"},
        "cluster": {"threads": 1, "device": "cpu"},
        "tracking": {"enabled": False},
    }


def train_raymt(
    options: Any, lines: list[str], folder: Path, steps: int
) -> tuple[float, list[str]]:
    (folder / "config.yaml").write_text(json.dumps(raymt_settings(options.data, folder)))
    train = [sys.executable, "-m", "raymt", "train", "config.yaml", f"train.steps={steps}"]
    seconds = cpu_seconds([*train, *options.raymt], folder)
    translator = raymt.Translator(folder / "run", device="cpu")
    return seconds, translator.translate(lines, "en", "de", beam=5, protect="none")


def train_eole(options: Any, lines: list[str], folder: Path, steps: int) -> tuple[float, list[str]]:
    plan = prepare(read_run_config("train", raymt_settings(options.data, folder), ())).plan
    vocabularies = {code: Vocabulary.load(path) for code, path in plan.vocabularies.items()}
    files = {code: options.data / f"train.{code}.gz" for code in vocabularies}
    peers.write_data(folder, files, vocabularies)
    peers.write_pieces(folder / "source", lines, vocabularies["en"])
    length = [f"training.train_steps={steps}", f"training.warmup_steps={steps // 7}"]
    changes = OmegaConf.from_dotlist([*EOLE_BEST, *length, *options.eole])
    settings = peers.eole_settings(plan.architecture.settings, 1000)
    OmegaConf.save(OmegaConf.merge(settings, changes), folder / "eole.yaml")

    python = environments.python_of("eole", options.venvs)
    seconds = cpu_seconds([python.with_name("eole"), "train", "--config", "eole.yaml"], folder)
    answer = subprocess.run(
        [python, "-P", Path(__file__).with_name("eole_translator.py")],
        input="64\n",
        cwd=folder,
        env=os.environ | ONE_THREAD,
        capture_output=True,
        text=True,
        check=True,
    )
    german = vocabularies["de"]
    ids = {piece: number for number, piece in enumerate(german.pieces)}
    outputs = json.loads(answer.stdout)[1]
    return seconds, [german.decode([ids[p] for p in line.split() if p in ids]) for line in outputs]


def time_to(
    goal: float, train: Trainer, steps: int, references: list[str], most_runs: int
) -> dict[str, Any]:
    """Train with more or fewer steps until two runs lie on each side of the goal."""
    runs: list[dict[str, float]] = []
    for _ in range(most_runs):
        with tempfile.TemporaryDirectory() as folder:
            seconds, outputs = train(Path(folder), steps)
        score = bleu(outputs, references, "de")
        runs.append({"steps": steps, "seconds": round(seconds, 1), "bleu": score})
        report.say(str(runs[-1]))
        if len({run["bleu"] >= goal for run in runs}) == 2:
            low, high = sorted(runs[-2:], key=lambda run: run["bleu"])
            share = (goal - low["bleu"]) / (high["bleu"] - low["bleu"])
            needed = low["seconds"] * math.pow(high["seconds"] / low["seconds"], share)
            return {"runs": runs, "seconds": round(needed, 1)}
        steps = round(steps * GROWTH if score < goal else steps / GROWTH)
    return {"runs": runs, "seconds": None}


def main() -> None:
    parser = report.parser(__doc__)
    parser.add_argument("--bleu", type=float, default=30)
    parser.add_argument("--only", choices=["raymt", "eole"])
    parser.add_argument("--steps", type=int, help="of the first run")
    parser.add_argument("--runs", type=int, default=MOST_RUNS, help="at most, for each toolkit")
    for name in ("raymt", "eole"):
        parser.add_argument(f"--{name}", nargs="*", default=[], metavar="KEY=VALUE")
    parser.add_argument("--data", type=Path, default=Path("data/multi30k"))
    parser.add_argument("--venvs", type=Path, default=Path("runs/peers"))
    options = parser.parse_args()
    options.data = options.data.absolute()
    torch.set_num_threads(1)
    rows = list(raymt.read_corpus(options.data / "val.{lang}.gz", ["en", "de"]))
    lines, references = ([row[code] for row in rows] for code in ("en", "de"))
    results = {
        name: time_to(
            options.bleu,
            partial(train, options, lines),
            options.steps or steps,
            references,
            options.runs,
        )
        for name, train, steps in (("raymt", train_raymt, 400), ("eole", train_eole, 2400))
        if options.only in (None, name)
    }
    times = {name: result["seconds"] for name, result in results.items() if result["seconds"]}
    title = f"CPU seconds to {options.bleu:g} validation BLEU"
    panels = [report.Bars(title, list(times), {"": list(times.values())})] if times else []
    report.publish("learning", results, panels, options.output)


if __name__ == "__main__":
    main()
