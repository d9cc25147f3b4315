"""Check and measure raymt on a GPU, with all results in one directory and a table at the end.

It needs neither Ray nor MLflow, and uses DeepSpeed, eole and matplotlib if they are installed. Each
stage is a process with a time limit, so a failure or a hang costs only that stage. `summary.json`
has every stage's outcome and figures, `table.md` the speeds, `log.txt` all that was printed, and
`events.jsonl` the training run's events.

`--rehearse` runs the same stages at toy sizes on a CPU. That checks these programs, not GPU code.
"""

import argparse
import dataclasses
import gzip
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import unittest
from collections.abc import Callable
from contextlib import closing, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from benchmarks import directions, eole_speed, memory, presets, report
from raymt.cluster.checks.device import check_device
from raymt.config.schema import ClusterSettings, ModelSettings, TrainSettings
from raymt.demo.grammar import sentences
from raymt.files import write_bytes, write_json
from raymt.model.device import choose_device
from raymt.planning.lexicon_start import write_lexicon_starts
from raymt.storage.events import EventLog
from raymt.training.collectives import World
from raymt.training.fast_path import TRACEBACKS
from raymt.training.trainer import Trainer

ROOT = Path(__file__).parents[1]

_MIN_BLEU = 35.5  # a CPU's runs score 36.1 to 36.3

# The settings that make a rehearsal quick.
_TOY_SIZES = [
    *("model.encoder_layers=1", "model.decoder_layers=1", "model.width=32", "model.heads=2"),
    *("model.feed_forward=64", "train.batch_tokens=100", "train.accumulate=1", "decode.beam=1"),
]
_TOY_TRAINING = ["train.steps=200", "train.learning_rate=0.01", "train.valid_lines=20"]


def _checks(options: Any) -> None:
    model = (
        ModelSettings()
        if options.rehearse
        else ModelSettings(width=512, heads=8, feed_forward=2048)
    )
    cluster = ClusterSettings(device=options.device, kernels="torch")
    checks = check_device(model, TrainSettings(), cluster)
    result = {"checks": list(map(dataclasses.asdict, checks))}
    report.publish("checks", result, [], options.output)
    sys.exit(not all(check.ok for check in checks))


def write_generated_corpus(directory: Path) -> Path:
    """Write the demo's generated sentences under Multi30k's file names, with Spanish for Czech."""
    rows = sentences(3040, seed=1)
    splits = {"val": rows[:20], "test_2016_flickr": rows[20:40], "train": rows[40:]}
    for split, part in splits.items():
        for name, code in {"en": "en", "de": "de", "fr": "fr", "cs": "es"}.items():
            text = "".join(f"{row[code]}\n" for row in part)
            write_bytes(directory / f"{split}.{name}.gz", gzip.compress(text.encode()))
    return directory


def _list_overrides(options: Any) -> list[str]:
    """Return the settings that point `presets.CONFIG` at the data, and shrink it to rehearse."""
    return [f"data.root={options.data}", *(_TOY_SIZES if options.rehearse else [])]


def _measure_presets(options: Any) -> None:
    arguments = ["--device", options.device, "--output", str(options.output)]
    arguments += ["--seconds", "0.1"] if options.rehearse else []
    presets.main([*_list_overrides(options), *arguments, "--presets", *options.presets])


def _measure_eole(options: Any) -> None:
    if not find_spec("eole"):
        report.say("Skipped: eole is not installed.")
        return
    arguments = ["--device", options.device, "--output", str(options.output)]
    arguments += ["--layers", "1", "--update-tokens", "300"] if options.rehearse else []
    eole_speed.main([*arguments, "--data", str(options.data), "--presets", *options.presets])


def _train_joint(options: Any) -> None:
    """Do what `raymt train` does with `presets.CONFIG` on one worker, without Ray or MLflow."""
    from raymt.cluster.publish import publish
    from raymt.evaluation.evaluator import Evaluator, mean_bleu
    from raymt.evaluation.scores import bleu

    overrides = _list_overrides(options) + (_TOY_TRAINING if options.rehearse else [])
    prepared = presets.prepare_joint(options.scratch, overrides)
    stored = {**prepared.plan.stored, **write_lexicon_starts(prepared)}
    plan = dataclasses.replace(prepared.plan, stored=stored)
    trainer = Trainer(plan, World(choose_device(options.device)), bleu)
    with closing(trainer.worker):
        trainer.run()
    model = publish(prepared)
    rows = Evaluator(model, prepared.test, device=options.device).rows(model.directions)
    events = EventLog(plan.folder).read()[0]
    last = {event["event"]: event for event in events}
    result = {
        **{key: last["started"][key] for key in ("path", "cuda_graphs", "optimiser")},
        **{key: last["chosen"][key] for key in ("target_tokens", "training_seconds")},
        "warnings": [event["message"] for event in events if event["event"] == "warning"],
        "directions": last["measured"]["directions"],
        "test_bleu": mean_bleu(rows)["supervised"],
    }
    report.publish("training", result, [], options.output)
    if not options.rehearse and result["test_bleu"] < _MIN_BLEU:
        sys.exit(f"The mean BLEU is {result['test_bleu']}, and at least {_MIN_BLEU} was expected.")


def _memory(options: Any) -> None:
    overrides = [*_list_overrides(options), f"output={options.scratch / 'memory-run'}"]
    overrides += ["languages=[en, de]", "model.preset=base", "cluster.workers=1"]
    directions.run(presets.CONFIG, overrides, options.device, 5, options.output)


def _offloading(options: Any) -> None:
    sizes = "tiny --languages 3 --offload disk --batch-tokens 100"
    if not options.rehearse:
        sizes = "base --languages 4 --offload none host --batch-tokens 4000"
    common = ["--device", options.device, "--output", str(options.output)]
    memory.main([*common, "--architectures", "modular", "--preset", *sizes.split()])


def _test(options: Any, case: str) -> bool:
    """Run one class of tests from test_gpu.py, and return whether it passed."""
    os.environ["RAYMT_TEST_DEVICE"] = options.device
    sys.path[:0] = [str(ROOT / "tests" / name) for name in ("unit", "helpers")]
    tests = unittest.defaultTestLoader.loadTestsFromName(f"test_gpu.{case}")
    return unittest.TextTestRunner(verbosity=2).run(tests).wasSuccessful()


# The most useful come first. Each has its time limit in seconds.
STAGES: dict[str, tuple[Callable[[Any], None], int]] = {
    "checks": (_checks, 100),
    "presets": (_measure_presets, 420),
    "training": (_train_joint, 200),
    "eole": (_measure_eole, 360),
    "tests": (lambda options: sys.exit(not _test(options, "OnTheDevice")), 400),
    "groups": (lambda options: sys.exit(not _test(options, "InGroups")), 120),
    "deepspeed": (lambda options: sys.exit(not _test(options, "WithDeepSpeed")), 300),
    "memory": (_memory, 100),
    "offloading": (_offloading, 100),
}


def run_stage(command: list[Any], seconds: float, log: Path) -> str:
    """Run a command with its output added to the log, and say how it ended."""
    with log.open("a") as file:
        process = subprocess.Popen(
            command, cwd=ROOT, stdout=file, stderr=file, start_new_session=True
        )
    try:
        return f"failed with exit code {code}" if (code := process.wait(seconds)) else "ok"
    except subprocess.TimeoutExpired:
        return f"stopped after {seconds:.0f} s"
    finally:
        for entry in Path("/proc").glob("[0-9]*"):  # a check has a process group of its own
            with suppress(OSError):
                if os.getsid(int(entry.name)) == process.pid:
                    os.kill(int(entry.name), signal.SIGKILL)
        process.wait()


def format_summary(summary: dict[str, Any]) -> str:
    """Return the speeds and the training run's score as Markdown."""
    stages, hardware, parts = summary["stages"], summary["hardware"], []
    if speeds := stages.get("presets", {}).get("presets"):
        peers = {name: stages.get("eole", {}).get(name, {}).get("best") for name in speeds}
        eole = {name: best["tokens_per_second"] for name, best in peers.items() if best}
        device = next(iter(hardware["gpus"]), hardware["processor"])
        parts += [f"{device}, torch {hardware['torch']}:", presets.format_table(speeds, eole)]
    if "test_bleu" in (run := stages.get("training", {})):
        seconds, score = run["training_seconds"], run["test_bleu"]
        parts.append(f"`joint.yaml` trains for {seconds} s, to a mean test BLEU of {score:.1f}.")
    return "".join(f"{part}\n\n" for part in parts)


def run_stages(options: Any, scratch: str) -> bool:
    """Run each chosen stage in a process, collect the results, and return whether all passed."""
    log = options.output / "log.txt"
    summary: dict[str, Any] = {"hardware": report.hardware(), "stages": {}}
    log.write_text("")
    for name in options.stages:
        with log.open("a") as file:
            file.write(f"\n===== {name}\n")
        results, started = Path(scratch) / name, time.monotonic()
        command = [sys.executable, "-u", "-m", "benchmarks.gpu", "--stages", name]
        command += ["--scratch", scratch, "--output", results, *["--rehearse"] * options.rehearse]
        command += ["--data", options.data, "--presets", *options.presets]
        outcome = run_stage(command, STAGES[name][1], log)
        stage = {"outcome": outcome, "seconds": round(time.monotonic() - started, 1)}
        for path in sorted(results.rglob("*.json")):
            stage |= {k: v for k, v in json.loads(path.read_text()).items() if k != "hardware"}
        for path in results.glob("*.png"):
            (options.output / path.name).write_bytes(path.read_bytes())
        for path in Path(scratch).glob("run/events.jsonl"):  # even of a run that was stopped
            (options.output / path.name).write_bytes(path.read_bytes())
        summary["stages"][name] = stage
        write_json(options.output / "summary.json", summary)
        report.say(f"{name}: {outcome} ({stage['seconds']} s)")
    if table := format_summary(summary):
        write_bytes(options.output / "table.md", table.encode())
        print(table)
    report.say(f"The results are in {options.output}.")
    return all(stage["outcome"] == "ok" for stage in summary["stages"].values())


def main() -> None:
    parser = report.parser(__doc__)
    parser.set_defaults(output=Path("runs/gpu"))
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--stages", nargs="+", choices=list(STAGES), default=list(STAGES))
    parser.add_argument("--presets", nargs="+", choices=presets.PRESETS, default=presets.PRESETS)
    parser.add_argument(
        "--data",
        type=Path,
        help="Multi30k's directory; by default data/multi30k, or generated text to rehearse",
    )
    parser.add_argument("--scratch", type=Path, help=argparse.SUPPRESS)  # given to a stage
    options = parser.parse_args()
    options.device, options.output = (
        "cpu" if options.rehearse else "cuda",
        options.output.absolute(),
    )
    if options.scratch:
        os.environ[TRACEBACKS] = "1"
        report.TRACKS = False
        (name,) = options.stages
        STAGES[name][0](options)
        return
    if not options.rehearse and not torch.cuda.device_count():
        parser.error("torch sees no GPU here. --rehearse runs on a CPU.")
    if not options.data and not options.rehearse:
        options.data = ROOT / "data/multi30k"
    if options.data and not (options.data / "train.en.gz").is_file():
        parser.error(f"{options.data} has no train.en.gz. Run `raymt data download multi30k`.")
    options.output.mkdir(parents=True, exist_ok=True)
    # Not under /tmp, which may be memory.
    with tempfile.TemporaryDirectory(dir=options.output) as scratch:
        options.data = (options.data or write_generated_corpus(Path(scratch, "data"))).absolute()
        sys.exit(not run_stages(options, scratch))


if __name__ == "__main__":
    main()
