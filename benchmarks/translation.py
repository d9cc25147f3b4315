"""Beam-5 translation of Multi30k's en-de test set on one thread: raymt, its exports, and eole.

All use the weights of one modular model, and take turns. Loading is not timed. eole has the tuned
allocator, and is given pieces and gives pieces; the others' times include SentencePiece.
"""

import json
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import raymt
from benchmarks import environments, report, transplant
from benchmarks.throughput import ONE_THREAD, TUNING
from raymt.evaluation.scores import bleu
from raymt.storage.model_folder import StoredModel

System = Callable[[], tuple[float, list[str]]]  # seconds, and the translations

EOLE_BATCHES = (64, 256)  # sentences


def ours(translator: raymt.Translator, lines: list[str]) -> tuple[float, list[str]]:
    started = time.perf_counter()
    outputs = translator.translate(lines, "en", "de", beam=5, protect="none")  # as eole has none
    return time.perf_counter() - started, outputs


def eole(
    process: "subprocess.Popen[str]", model: StoredModel, size: int
) -> tuple[float, list[str]]:
    """Have eole's process translate in batches of `size`, and return the seconds and the text."""
    assert process.stdout
    print(size, file=process.stdin, flush=True)
    seconds, outputs = json.loads(process.stdout.readline())
    vocabulary = model.vocabulary("de")
    ids = {piece: number for number, piece in enumerate(vocabulary.pieces)}
    return seconds, [vocabulary.decode([ids[piece] for piece in line.split()]) for line in outputs]


def agreement(first: list[str], second: list[str]) -> float:
    """Return the percentage of translations that are the same."""
    return round(100 * sum(a == b for a, b in zip(first, second, strict=True)) / len(first), 1)


def measure(options: Any, folder: Path) -> dict[str, Any]:
    model = StoredModel(options.model)
    rows = list(raymt.read_corpus(options.data / "test_2016_flickr.{lang}.gz", ["en", "de"]))
    lines, references = ([row[code] for row in rows] for code in ("en", "de"))
    paths = {"raymt": model.folder}
    for name, int8 in (("float export", False), ("int8 export", True)):
        paths[name] = raymt.export(model.folder, "en", "de", folder / name, int8=int8)
    translators = {name: raymt.Translator(path, device="cpu") for name, path in paths.items()}
    greedy = {name: own.translate(lines, "en", "de", beam=1) for name, own in translators.items()}
    systems: dict[str, System] = {
        name: partial(ours, own, lines) for name, own in translators.items()
    }

    python = environments.python_of("eole", options.venvs)
    transplant.write_eole_model(model, options.data, folder, python)
    english = model.vocabulary("en")
    pieces = (" ".join(english.pieces[i] for i in ids) for ids in english.encode(lines))
    (folder / "source").write_text("".join(f"{line} </s>\n" for line in pieces), encoding="utf-8")
    with subprocess.Popen(
        [python, "-P", Path(__file__).with_name("eole_translator.py")],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        cwd=folder,
        env=os.environ | ONE_THREAD | TUNING,
        text=True,
    ) as process:
        systems |= {f"eole, {n} sentences": partial(eole, process, model, n) for n in EOLE_BATCHES}
        turns = [{name: run() for name, run in systems.items()} for _ in range(options.turns)]
    return {
        name: {
            **report.spread([len(lines) / turn[name][0] for turn in turns]),
            "bleu": bleu(outputs, references, "de"),
            "same_as_raymt": agreement(outputs, turns[0]["raymt"][1]),
            "greedy_same_as_raymt": agreement(greedy[name], greedy["raymt"])
            if name in greedy
            else None,
        }
        for name, (_, outputs) in turns[0].items()
    }


def main() -> None:
    parser = report.parser(__doc__)
    parser.add_argument("--model", type=Path, default=Path("runs/joint-papers"))
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--data", type=Path, default=Path("data/multi30k"))
    parser.add_argument("--venvs", type=Path, default=Path("runs/peers"))
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        results = measure(options, Path(folder))
    panel = report.spread_bars("Sentences a second, beam 5 (median and range)", results)
    report.publish("translation", results, [panel], options.output)


if __name__ == "__main__":
    main()
