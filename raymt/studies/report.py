"""Turn a study's results into the headings, tables, pictures and paragraphs of its report."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from statistics import mean
from typing import Any

from raymt.evaluation.pictures import curves, heat_map
from raymt.evaluation.probing.accuracy import CLASSIFIERS, target_note
from raymt.evaluation.probing.sentence_map import map_figure
from raymt.evaluation.scores import RESAMPLES
from raymt.languages import all_directions, row_name
from raymt.studies.document import Block, Heading, Picture, Table
from raymt.tracking.progress import clock

Result = Mapping[str, Any]

_LEVEL = 0.05  # of significance
_MARKS = {"supervised": "", "zero-shot": "*", "pivot": "†"}
_CURVES = {
    "training_loss": "Training loss",
    "valid_loss": "Validation loss",
    "valid_bleu": "Validation BLEU (greedy)",
}


def report(results: Result) -> Iterator[Block]:
    """Yield the report's blocks in order. They come from the results alone."""
    if results["note"]:
        yield results["note"]
    for table in results["tables"]:
        yield from _scores(table)
    if results["tables"]:
        yield from legend(results["tables"])
    for probe in results["probes"]:
        yield from _probe(probe)
    for one in results["maps"]:
        yield Heading(one["title"])
        yield (
            "The HTML report shows a UMAP of each sentence's mean state in the last encoder layer. "
            "Faint lines join translations. Each panel is a map of its own, and long distances "
            "mean little."
        )
        yield Picture(map_figure(one["runs"]), one["title"])
    yield from _runs(results["runs"])
    yield from _examples(results["examples"])


def _scores(table: Result) -> Iterator[Block]:
    """Yield a table, and a heat map for each of its systems, all on one scale."""
    systems, rows = table["systems"], _directions(table)
    yield Heading(table["title"])
    yield bleu_table(table)
    every = [cell["bleu"] for row in rows for cell in row["scores"].values()]
    languages = list(dict.fromkeys(row[side] for row in rows for side in ("source", "target")))
    if 2 * len(rows) < len(all_directions(languages)):  # the maps would be mostly blank
        return
    for system in systems:
        own = {
            (r["source"], r["target"]): r["scores"][system] for r in rows if system in r["scores"]
        }
        if own:
            values = {direction: cell["bleu"] for direction, cell in own.items()}
            starred = [direction for direction, cell in own.items() if cell["kind"] != "supervised"]
            figure = heat_map(values, languages, system, starred=starred, top=max(every))
            yield Picture(figure, f"BLEU of {system} by direction")


def _directions(table: Result) -> list[Result]:
    return [row for group in table["groups"] for row in group["directions"]]


def _cells(table: Result) -> list[Result]:
    return [cell for row in _directions(table) for cell in row["scores"].values()]


def _has_spread(table: Result) -> bool:
    """Return whether any column of a table is a mean over several seeds."""
    return any(cell.get("bleu_std") is not None for cell in _cells(table))


def bleu_table(table: Result) -> Table:
    """Return a table's BLEU by direction, with each group's mean and its test against the first."""
    systems, lines = table["systems"], []
    has_spread = _has_spread(table)

    def add(label: str, scores: Result, show: Callable[[Result], str]) -> None:
        cells = [show(scores[system]) if system in scores else "" for system in systems]
        if any(cells):
            lines.append([label, *cells])

    for group in table["groups"]:
        members, means = group["directions"], group["mean"]
        for row in members:
            add(row_name(row), row["scores"], _bleu)
        if len(members) > 1:
            add(f"Mean, {group['kind']}", means, _bleu)
        add(f"Against {systems[0]}", means, partial(_difference, as_range=has_spread))
        add("Mean chrF" if len(members) > 1 else "chrF", means, partial(_score, metric="chrf"))
    if has_spread:
        means = {system: cell for g in table["groups"] for system, cell in g["mean"].items()}
        add("Seeds", means, lambda cell: str(len(cell.get("seeds", ())) or 1))
    return Table(["BLEU", *systems], lines)


def _score(cell: Result, metric: str) -> str:
    std = cell.get(f"{metric}_std")
    return f"{cell[metric]:.1f}" + ("" if std is None else f" ± {std:.1f}")


def _bleu(cell: Result) -> str:
    arrow = "" if cell.get("p", 1) >= _LEVEL else "↑ " if cell["difference"] > 0 else "↓ "
    return f"{arrow}{_MARKS[cell.get('kind', 'supervised')]}{_score(cell, 'bleu')}"


def _difference(cell: Result, as_range: bool) -> str:
    """Return a difference with its 95% interval, as a range if ± shows the seeds' spread."""
    if "p" not in cell:
        return ""
    difference, margin = cell["difference"], cell["margin"]
    if as_range:
        return f"{difference:+.1f} [{difference - margin:+.1f}, {difference + margin:+.1f}]"
    return f"{difference:+.1f} ± {margin:.1f}"


def legend(tables: Sequence[Result]) -> Iterator[str]:
    """Yield the paragraphs that explain the tables' marks, and sacreBLEU's signatures."""
    cells = [cell for table in tables for cell in _cells(table)]
    test = (
        f"↑ and ↓: differs from the table's first column with p < {_LEVEL}, by paired bootstrap "
        f"resampling ({RESAMPLES:,} samples, not corrected for the number of comparisons)."
    )
    marks = "*: zero-shot. †: in two passes, through a pivot."
    if any(map(_has_spread, tables)):
        yield (
            "A score with ± is the mean over the training seeds, with their sample standard "
            "deviation. That shows how much one run differs from the next, and is not a confidence "
            f"interval. Heat maps show the mean, and the examples show the first seed. {marks}"
        )
        yield (
            f"{test} The rows 'Against' give the difference and its 95% interval. The test and "
            "the interval take these trained models as given, and cover only the choice of test "
            "sentences. They do not cover the seed, so a marked difference that is small beside "
            "the standard deviations may not hold with other seeds."
        )
    else:
        yield (
            f"{test} ±: its 95% interval. Both cover the choice of test sentences, and not that of "
            f"the training seed. {marks}"
        )
    for metric, key in (("BLEU", "signature"), ("chrF", "chrf_signature")):
        yield f"{metric}: {' and '.join(dict.fromkeys(cell[key] for cell in cells))}"


def _probe(probe: Result) -> Iterator[Block]:
    """Yield a probe's accuracy on natural language inference, and on retrieval."""
    runs = probe["runs"]
    yield Heading(probe["title"])
    if trained_on := next(iter(runs.values()))["trained_on"]:
        rows = {name: result["results"] for name, result in runs.items()}
        every = [row for own in rows.values() for row in own]
        yield (
            f"Inference accuracy in percent: the mean of {CLASSIFIERS} classifiers, trained on "
            f"{trained_on['pairs']:,} pairs in {trained_on['language']}, which differ by up to "
            f"{max(row['spread'] for row in every):.1f} points. With "
            f"{(pairs := min(row['pairs'] for row in every)):,} test pairs the 95% interval is "
            f"within ± {98 / pairs**0.5:.1f}. In brackets: an untrained encoder. Chance is the "
            "commonest label's share."
        )
        yield _by_layer(rows, "language", "Language")
        yield Picture(curves(_layer_curves(rows), "layer", "accuracy (%)"), "Accuracy by layer")
    rows = {name: result["retrieval"] for name, result in runs.items()}
    if any(rows.values()):
        yield (
            "Retrieval in percent: how often the nearest sentence in another language, by "
            "cosine, is the translation. The mean over the other languages; in brackets, an "
            "untrained encoder."
        )
        yield _by_layer(rows, "source", "From")
    for name, result in runs.items():
        if result["target"]:
            yield f"{name}: {target_note(result)}"


def _by_layer(runs: Mapping[str, Sequence[Result]], key: str, title: str) -> Table:
    """Return a probe's table, with a row for each language and run, and a column for each layer."""
    every = [row for rows in runs.values() for row in rows]
    layers = range(1, max(row["layer"] for row in every) + 1)
    lines = []
    for code in dict.fromkeys(row[key] for row in every):
        for name, rows in runs.items():
            if own := [row for row in rows if row[key] == code]:
                cells = [_accuracy([r for r in own if r["layer"] == layer]) for layer in layers]
                lines.append([code, name, *cells, f"{mean(row['chance'] for row in own):.1f}"])
    return Table([title, "Run", *(f"Layer {layer}" for layer in layers), "Chance"], lines, 2)


def _accuracy(rows: Sequence[Result]) -> str:
    if not rows:
        return ""
    trained, untrained = (mean(row[key] for row in rows) for key in ("accuracy", "untrained"))
    return f"{trained:.1f} ({untrained:.1f})"


def _layer_curves(runs: Mapping[str, Sequence[Result]]) -> dict[str, dict[str, list[Any]]]:
    panels: dict[str, dict[str, list[Any]]] = {name: {} for name in runs}
    for name, rows in runs.items():
        for row in rows:
            panels[name].setdefault(row["language"], []).append((row["layer"], row["accuracy"]))
    return panels


def _runs(runs: Sequence[Result]) -> Iterator[Block]:
    """Yield the table of the runs' sizes and costs, and their learning curves."""
    yield Heading("Runs")
    header = "Run,Model,Parameters,Trained,Target tokens,Steps,Time,Workers,Memory,Traffic"
    lines = [
        [
            run["name"],
            f"{run['architecture']} {run['backbone']}".removesuffix(" transformer")
            + ("" if run["action"] == "train" else f", {run['action']}"),
            *(f"{run[key]:,}" for key in ("parameters", "trained_parameters", "target_tokens")),
            f"{run['steps']:,}",
            clock(run["training_seconds"]),
            f"{run['workers']} {run['device']}",
            f"{run['peak_memory'] / 1e9:.2f} GB",
            f"{run['traffic'] / 1e6:.1f} MB",
            "" if run["valid_bleu"] is None else f"{run['valid_bleu']:.1f}",
        ]
        for run in runs
    ]
    yield Table([*header.split(","), "Validation BLEU"], lines, 2)
    yield (
        "Time is that of the steps and of generating synthetic data, without validation. Memory "
        "is the peak of the fullest worker: the whole process's on a CPU, and torch's on a GPU. "
        "Traffic is what all workers send in a step. "
        "Validation BLEU is greedy, at the last step. It and the losses are means over a run's "
        "own directions."
    )
    drawn: dict[str, Result] = {}  # one run for each system
    for run in runs:
        drawn.setdefault(run.get("system", run["name"]), run)
    if len(drawn) < len(runs):
        yield "The learning curves show one seed of each system. The JSON has those of every seed."
    panels = {
        title: {
            run["name"]: [(tokens / 1e6, value) for tokens, value in run["curves"][key]]
            for run in drawn.values()
        }
        for key, title in _CURVES.items()
    }
    yield Picture(curves(panels, "million target tokens"), "Learning curves")


def _examples(examples: Sequence[Result]) -> Iterator[Block]:
    if examples:
        yield Heading("Machine translations")
    for example in examples:
        sources = example["sources"]
        systems = list(dict.fromkeys(name for one in sources for name in one["translations"]))
        yield f"Reference ({example['target']}): {example['reference']}"
        rows = [
            [one["language"], one["text"], *(one["translations"].get(name, "") for name in systems)]
            for one in sources
        ]
        yield Table(["From", "Source", *systems], rows, 2 + len(systems))
