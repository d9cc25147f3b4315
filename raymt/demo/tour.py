"""`raymt demo`: train four languages, add a fifth, and show that the first four are unchanged."""

import logging
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

from raymt.api.diff import diff
from raymt.api.results import Diff, Run
from raymt.api.train import add_language, train
from raymt.demo.grammar import sentences
from raymt.demo.lexicon import LANGUAGES
from raymt.errors import RaymtError
from raymt.files import require_local, write_bytes
from raymt.inference.translator import Translator
from raymt.languages import Direction

log = logging.getLogger(__name__)

SPLITS = {"test": 100, "valid": 100, "train": 10_000}

_NOTICE = "SYNTHETIC.txt"  # it also marks a folder as the demo's own


class Example(NamedTuple):
    direction: Direction
    text: str  # a test sentence
    translation: str


class Chapter(NamedTuple):
    title: str
    run: Run
    examples: list[Example]


@dataclass(frozen=True)
class Tour:
    """What the demo has to show: a chapter for each of its two runs, and how they differ."""

    chapters: list[Chapter]
    difference: Diff


def run_demo(folder: Path) -> Tour:
    """Write the corpus and the configs into `folder`, and train both runs. A repeat resumes."""
    require_local(folder)
    corpus = folder / "corpus"
    if not (corpus / _NOTICE).exists() and folder.exists() and any(folder.iterdir()):
        raise RaymtError(f"{folder} holds other files. Give a new or empty folder with --output.")
    log.info("Writing a synthetic corpus and two configs into %s", folder)
    test = write_corpus(corpus)
    for name in ("config.yaml", "add-russian.yaml"):
        if not (folder / name).exists():
            write_bytes(folder / name, (files("raymt.demo") / name).read_bytes())

    log.info("\nraymt train %s", folder / "config.yaml")
    joint = train(folder / "config.yaml")
    log.info("\nraymt add-language %s", folder / "add-russian.yaml")
    russian = add_language(folder / "add-russian.yaml")
    chapters = [
        Chapter(
            "Four languages, trained together. These synthetic test sentences are unseen:",
            joint,
            _examples(joint, test[:3], [("en", "de"), ("de", "fr"), ("fr", "es")]),
        ),
        Chapter(
            "Russian, added through English alone. These pairs were never trained:",
            russian,
            _examples(russian, test[3:5], [("ru", "fr"), ("de", "ru")]),
        ),
    ]
    return Tour(chapters, diff(joint, russian))


def write_corpus(folder: Path) -> list[dict[str, str]]:
    """Write the splits, and return the test rows."""
    write_bytes(folder / _NOTICE, b"This text is synthetic: raymt's demo grammar generated it.\n")
    rows, start = sentences(sum(SPLITS.values()), seed=1), 0
    for split, count in SPLITS.items():
        for code in LANGUAGES:
            text = "".join(f"{row[code]}\n" for row in rows[start : start + count])
            if not (path := folder / f"{split}.{code}").exists():
                write_bytes(path, text.encode())
        start += count
    return rows[: SPLITS["test"]]


def _examples(run: Run, rows: list[dict[str, str]], directions: list[Direction]) -> list[Example]:
    translator = Translator(run)
    return [
        Example(direction, row[direction[0]], translator.translate(row[direction[0]], *direction))
        for row, direction in zip(rows, directions, strict=True)
    ]
