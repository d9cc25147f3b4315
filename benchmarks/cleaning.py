"""What data.clean drops from Multi30k en-de with 30% of its pairs spoiled, and what that wins back.

Each rule gets an equal part of the spoiled pairs:

    overlap     the pair is replaced by one of the validation set
    copies      one side is replaced by the other
    script      one side is replaced by its French translation, spelled in Cyrillic or Greek
    language    one side is replaced by its French or Czech translation
    numbers     each side gets a different number, at a random place
    duplicates  the pair is replaced by one of 20 earlier pairs

No test sentence is put in, since it would raise the spoiled model's score. With --train, three
models are trained for the same steps: on the original corpus, the spoiled one, and that cleaned.
"""

import random
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

import raymt
from benchmarks import report
from raymt.config.schema import CLEANING_RULES
from raymt.planning.corpora import Corpora
from raymt.planning.run_config import read_run_config

CODES = ("en", "de")
LATIN = "abcdefghijklmnopqrstuvwxyz"
SCRIPTS = [
    str.maketrans(LATIN + LATIN.upper(), letters + letters.upper())
    for letters in ("абцдефгхийклмнопкрстувшжыз", "αβψδεφγηιξκλμνοπκρστθωωχυζ")
]
REPEATED = 20  # pairs that the duplicates repeat, as boilerplate does on the web

Row = dict[str, str]


def spoil(
    rows: list[Row], valid: list[Row], share: float, seed: int
) -> tuple[list[Row], list[str]]:
    """Return the rows with a share of them spoiled, and each row's rule, or `good`."""
    chooser, kinds, spoiled = random.Random(seed), ["good"] * len(rows), list(map(dict, rows))
    places = chooser.sample(range(REPEATED, len(rows)), round(share * len(rows)))
    for number, place in enumerate(places):
        kinds[place] = kind = CLEANING_RULES[number % len(CLEANING_RULES)]
        row, (side, other) = spoiled[place], chooser.sample(CODES, 2)
        if kind == "overlap":
            row |= chooser.choice(valid)
        elif kind == "copies":
            row[side] = row[other]
        elif kind == "script":
            row[side] = row["fr"].translate(chooser.choice(SCRIPTS))
        elif kind == "language":
            row[side] = row[chooser.choice(["fr", "cs"])]
        elif kind == "numbers":
            for code, value in zip(CODES, chooser.sample(range(1, 3000), 2), strict=True):
                words = row[code].split()
                words.insert(chooser.randrange(len(words)), str(value))
                row[code] = " ".join(words)
        else:
            row |= rows[chooser.randrange(REPEATED)]
    return spoiled, kinds


def write(rows: list[Row], stem: Path) -> str:
    for code in CODES:
        text = "".join(f"{row[code]}\n" for row in rows)
        stem.with_suffix(f".{code}").write_text(text, encoding="utf-8")
    return f"{stem}.{{lang}}"


def config(data: Path, folder: Path, name: str, train: str, clean: str) -> dict[str, Any]:
    sets = {"valid": "val", "test": "test_2016_flickr"}
    held_out = {role: [f"{data}/{stem}.{{lang}}.gz"] for role, stem in sets.items()}
    return {
        "languages": CODES,
        "output": str(folder / name),
        "data": {"train": [train], "clean": clean, **held_out},
        "tracking": {"enabled": False},
    }


def measure(tree: dict[str, Any], kinds: list[str]) -> dict[str, Any]:
    """Return the percentage of each kind of row that is dropped, by any rule and by its own."""
    cleaning = Corpora(read_run_config("train", tree, ())).cleaning
    codes = np.fromfile(cleaning.verdicts(0, CODES), np.uint8)
    rules, kind_of = np.array(["", *CLEANING_RULES])[codes], np.array(kinds)

    def percent(chosen: np.ndarray) -> float:
        return round(100 * float(chosen.mean()), 2)

    return {
        "spoiled_pairs": {rule: kinds.count(rule) for rule in CLEANING_RULES},
        "recall": {rule: percent(rules[kind_of == rule] != "") for rule in CLEANING_RULES},
        "recall_by_its_own_rule": {r: percent(rules[kind_of == r] == r) for r in CLEANING_RULES},
        "good_pairs": kinds.count("good"),
        "good_dropped": percent(rules[kind_of == "good"] != ""),
        "good_dropped_by_rule": dict(Counter(filter(None, rules[kind_of == "good"].tolist()))),
    }


def main() -> None:
    parser = report.parser(__doc__)
    parser.add_argument("--data", type=Path, default=Path("data/multi30k"))
    parser.add_argument("--share", type=float, default=0.3, help="of the pairs, to spoil")
    parser.add_argument("--seed", type=int, default=0, help="of the spoiling")
    parser.add_argument("--train", action="store_true", help="also train and score three models")
    parser.add_argument("--steps", type=int, default=600, help="of each model")
    parser.add_argument("overrides", nargs="*", help="for the models, as in train.seed=2")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    data = options.data.resolve()
    rows = list(raymt.read_corpus(data / "train.{lang}.gz", [*CODES, "fr", "cs"]))
    valid = list(raymt.read_corpus(data / "val.{lang}.gz", CODES))
    spoiled, kinds = spoil(rows, valid, options.share, options.seed)
    with tempfile.TemporaryDirectory(dir=options.output) as scratch:
        folder = Path(scratch).resolve()
        original, noisy = write(rows, folder / "original"), write(spoiled, folder / "noisy")
        trees = {
            "clean": config(data, folder, "clean", original, "none"),
            "spoiled": config(data, folder, "spoiled", noisy, "none"),
            "cleaned": config(data, folder, "cleaned", noisy, "all"),
        }
        result = measure(trees["cleaned"], kinds)
        panels = [
            report.Bars(
                "Spoiled pairs dropped, %", CLEANING_RULES, {"": [*result["recall"].values()]}
            )
        ]
        if options.train:
            settings = [f"train.steps={options.steps}", *options.overrides]
            result |= train(trees, settings)
            means = result["mean_bleu"]
            panels.append(report.Bars("Test BLEU", list(means), {"": list(means.values())}))
    report.publish("cleaning", result, panels, options.output)


def train(trees: dict[str, dict[str, Any]], settings: list[str]) -> dict[str, Any]:
    """Train each config. Return the test BLEU, and the percentage of its loss that is won back."""
    bleu = {}
    for name, tree in trees.items():
        scores = raymt.train(tree, settings).scores
        bleu[name] = {f"{row.source}-{row.target}": row.bleu for row in scores}
        report.say(str(bleu))
    means = {name: round(sum(row.values()) / len(row), 2) for name, row in bleu.items()}
    lost, won = (means[name] - means["spoiled"] for name in ("clean", "cleaned"))
    won_back = round(100 * won / lost) if lost > 0 else None
    return {"settings": settings, "bleu": bleu, "mean_bleu": means, "won_back": won_back}


if __name__ == "__main__":
    main()
