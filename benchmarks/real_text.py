"""Measure the text pipeline on Multi30k: what it keeps, how well it places it, and what it costs.

    python -m benchmarks.real_text MODEL [MODEL ...] --data FOLDER

It prints a Markdown table with a column for each model and direction. `items.tsv` has model-written
English lines, each with its kind and what its translation has to keep.
"""

import argparse
import os
import re
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

import raymt
from raymt.evaluation.perturbations import perturbed
from raymt.evaluation.scores import bleu, uncased_bleu
from raymt.languages import Direction

ITEMS = Path(__file__).with_name("items.tsv")
WORD = re.compile(r"(?<![\w'’-])[^\W\d_]{4,}(?![\w'’-])")
LEAST_DICE = 0.05

Pairs = list[tuple[str, str]]
Translate = Callable[..., list[str]]
Figures = dict[str, str]


def read_pairs(folder: Path, name: str, direction: Direction) -> Pairs:
    rows = raymt.read_corpus(folder / f"{name}.{{lang}}.gz", direction)
    return [(row[direction[0]], row[direction[1]]) for row in rows]


def reference_terms(test: Pairs, train: Pairs) -> dict[str, str]:
    """Return words that the references always translate in one way, with that translation.

    Two words translate each other if each is the other's likeliest partner in their sentence pair,
    by the Dice coefficient on the training text.
    """
    sets = [({*WORD.findall(a.lower())}, {*WORD.findall(b)}) for a, b in test]
    partners: defaultdict[str, set[str]] = defaultdict(set)
    for sources, targets in sets:
        for word in sources:
            partners[word] |= targets
    counts: list[Counter] = [Counter(), Counter(), Counter()]
    for source, target in train:
        sources, targets = {*WORD.findall(source.lower())}, {*WORD.findall(target)}
        counts[0].update(sources)
        counts[1].update(targets)
        counts[2].update((a, b) for a in sources for b in partners[a] & targets)

    def dice(a: str, b: str) -> float:
        return 2 * counts[2][a, b] / (counts[0][a] + counts[1][b] + 1)

    found: defaultdict[str, set[str | None]] = defaultdict(set)
    for sources, targets in sets:
        for word in sources:
            best = max(sorted(targets), key=partial(dice, word), default="")
            is_mutual = all(dice(other, best) <= dice(word, best) for other in sources)
            found[word].add(best if is_mutual and dice(word, best) > LEAST_DICE else None)
    terms = {word: own.pop() for word, own in sorted(found.items()) if len(own) == 1}
    return {word: term for word, term in terms.items() if term and term != word}


def write_glossary(folder: Path, direction: Direction, terms: dict[str, str]) -> Path:
    path = folder / f"{len(list(folder.iterdir()))}.tsv"
    rows = [direction, *terms.items()]
    path.write_text("".join(f"{a}\t{b}\n" for a, b in rows), encoding="utf-8")
    return path


def items(translate: Translate, direction: Direction, folder: Path) -> Figures:
    """Count the lines of items.tsv that keep their items, with its products given as names."""
    rows = [line.split("\t") for line in ITEMS.read_text(encoding="utf-8").splitlines()]
    rows = [row for row in rows if row[0] != "control"]
    names = {wanted: wanted for kind, wanted, _ in rows if kind == "product"}

    def is_kept(kind: str, wanted: str, line: str, output: str) -> bool:
        if kind in ("caps", "title"):
            return output.isupper() if kind == "caps" else output.istitle()
        patterns = [own if kind == "price" else re.escape(own) for own in wanted.split("|")]
        return all(len(re.findall(p, output)) == len(re.findall(p, line)) for p in patterns)

    figures = {}
    for title, options in (
        ("Lines of items.tsv kept", {"glossary": write_glossary(folder, direction, names)}),
        ("… with `--protect none`", {"protect": "none"}),
    ):
        outputs = translate([line for _, _, line in rows], **options)
        kept = sum(is_kept(*row, output) for row, output in zip(rows, outputs, strict=True))
        figures[title] = f"{kept} of {len(rows)}"
    return figures


def clean_cost(
    translate: Translate, test: Pairs, target: str, turns: int
) -> tuple[Figures, list[str]]:
    """Compare BLEU and CPU time with and without protection. Also return the protected outputs."""
    sources, references = map(list, zip(*test, strict=True))
    seconds: defaultdict[str, list[float]] = defaultdict(list)
    outputs = {}
    translate(sources[:50])  # loads the modules
    for protect in ("none", "auto") * turns:
        started = time.process_time()
        outputs[protect] = translate(sources, protect=protect)
        seconds[protect].append(time.process_time() - started)
    speeds = {protect: len(sources) / min(own) for protect, own in seconds.items()}
    return {
        "BLEU on clean text": f"{bleu(outputs['auto'], references, target):.2f}",
        "… with `--protect none` ": f"{bleu(outputs['none'], references, target):.2f}",
        "Lines a CPU-second": f"{speeds['auto']:.0f}",
        "… with `--protect none`  ": f"{speeds['none']:.0f}",
    }, outputs["auto"]


def case(translate: Translate, test: Pairs, direction: Direction, ordinary: list[str]) -> Figures:
    sources, references = [source for source, _ in test], [[reference] for _, reference in test]
    outputs = {"Uncased BLEU, ordinary text": ordinary}
    for title, name in (("… capitals", "capitals"), ("… Title Case", "title")):
        outputs[title] = translate(perturbed(name, sources, references, direction)[0])
    return {t: f"{uncased_bleu(own, references, direction[1]):.2f}" for t, own in outputs.items()}


def glossary(
    translate: Translate,
    test: Pairs,
    direction: Direction,
    terms: dict[str, str],
    ordinary: list[str],
    folder: Path,
) -> Figures:
    """Give the references' own terms as a glossary. A term counts at the start of a word."""
    sources, references = map(list, zip(*test, strict=True))
    outputs = translate(sources, glossary=write_glossary(folder, direction, terms))

    def used(lines: list[str]) -> str:
        found = [
            bool(re.search(rf"\b{terms[word]}", line, re.IGNORECASE))
            for source, line in zip(sources, lines, strict=True)
            for word in WORD.findall(source.lower())
            if word in terms
        ]
        return f"{sum(found)} of {len(found)}"

    return {
        "Glossary terms used": used(outputs),
        "… without the glossary": used(ordinary),
        "BLEU with the glossary": f"{bleu(outputs, references, direction[1]):.2f}",
    }


def placement(
    translator: raymt.Translator, test: Pairs, direction: Direction, terms: dict[str, str]
) -> Figures:
    """Put tags around a word of each line, or a placeholder in its place, on both sides.

    Tags are judged only in outputs that have the reference's word, and must be around just that.
    """
    chosen = []
    for source, reference in test:
        if words := [word for word in WORD.findall(source) if word.lower() in terms]:
            chosen.append((source, reference, words[0], terms[words[0].lower()]))

    def changed(line: str, word: str, form: str) -> str:
        return re.sub(rf"\b{word}\b", form.format(word), line, count=1)

    before = translator.repaired_lines
    tagged, filled = (
        translator.translate([changed(s, word, form) for s, _, word, _ in chosen], *direction)
        for form in ("<b>{}</b>", "%s")
    )
    repaired = translator.repaired_lines - before
    judged = [
        f"<b>{term}</b>" in output
        for (*_, term), output in zip(chosen, tagged, strict=True)
        if term in re.findall(r"\w+", output)
    ]
    references = [changed(reference, term, "X") for _, reference, _, term in chosen]
    score = bleu([output.replace("%s", "X") for output in filled], references, direction[1])
    return {
        "Tags around the right word": f"{sum(judged)} of {len(judged)}",
        "BLEU with a placeholder for a word": f"{score:.2f}",
        "Those lines that needed repair": f"{repaired} of {2 * len(chosen)}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+", type=Path, help="runs, model folders or exports")
    data = Path(os.environ.get("RAYMT_DATA", "data"), "multi30k")
    parser.add_argument("--data", type=Path, default=data, help="the folder of Multi30k")
    parser.add_argument("--set", default="test_2016_flickr", help="the test set's name, or val")
    parser.add_argument("--directions", default="en-de", help="as in en-de,de-fr")
    parser.add_argument("--lines", type=int, help="use only the first so many lines")
    parser.add_argument("--turns", type=int, default=3, help="timings, of which the best counts")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    columns: dict[str, Figures] = {}
    for name in arguments.directions.split(","):
        source, target = direction = tuple(name.split("-"))
        test = read_pairs(arguments.data, arguments.set, direction)[: arguments.lines]
        terms = reference_terms(test, read_pairs(arguments.data, "train", direction))
        for model in arguments.models:
            translator = raymt.Translator(model, device="cpu")
            translate = partial(translator.translate, source=source, target=target)
            with tempfile.TemporaryDirectory() as folder:
                figures = items(translate, direction, Path(folder)) if source == "en" else {}
                cost, ordinary = clean_cost(translate, test, target, arguments.turns)
                figures |= cost | case(translate, test, direction, ordinary)
                figures |= glossary(translate, test, direction, terms, ordinary, Path(folder))
            columns[f"{model} {name}"] = figures | placement(translator, test, direction, terms)
    print("| Measure |", " | ".join(columns), "|")
    print("|---" * (1 + len(columns)) + "|")
    for title in max(columns.values(), key=len):
        print("|", title.strip(), "|", " | ".join(c.get(title, "") for c in columns.values()), "|")


if __name__ == "__main__":
    main()
