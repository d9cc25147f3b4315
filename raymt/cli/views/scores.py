"""Print scores: those of a run, of `evaluate`, of `probe`, of a study and of the demo."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raymt.api.results import (
    Evaluation,
    InferenceAccuracy,
    Probe,
    RetrievalAccuracy,
    Run,
    Score,
    Study,
)
from raymt.buckets.uris import name_of
from raymt.cli.views.models import show_diff
from raymt.cli.views.table import kind_of, show_table
from raymt.languages import row_name

if TYPE_CHECKING:
    from raymt.demo.tour import Tour

_FAULT_TITLES = {
    "empty": "empty",
    "copy": "copy",
    "looping": "loop",
    "repeated": "same",
    "wrong_language": "wrong\nlang.",
}


def show_run(run: Run) -> None:
    if run.scores:
        _show_scores(run.scores, run.scores_before)
    print(f"The model is in {name_of(run.folder / 'model')}")


def show_evaluation(result: Evaluation) -> None:
    print(f"{', '.join(result.data)}, {_decoding(result)}")
    if result.split == "none":
        print("Lines were not split into sentences.")
    elif not any(row.split_lines for row in result.directions):
        print("No line had more than one sentence to split.")
    if result.protect == "none":
        print("Spans, numbers and case were not protected.")
    _show_scores(result.directions)
    _show_kept(result.directions)
    _show_perturbed(result.directions)
    compared = [row.against for row in result.directions if row.against]
    if result.against and compared:
        other = result.against
        domain = f" in the domain {other['domain']}" if other.get("domain") else ""
        print(f"The other model is {other['model']}{domain}, with {_decoding(other)}.")
        print(f"p is from paired bootstrap resampling: {compared[0].signature}")


def _show_kept(rows: Sequence[Score]) -> None:
    """Print the shares of spans, numbers and terms that were kept, if the text has any."""
    kinds = ("spans", "numbers", "terms")
    kinds_found = [kind for kind in kinds if any(row[f"{kind}_kept"] is not None for row in rows)]
    if kinds_found:
        print()
        show_table(
            {"direction": row_name(row), "kind": kind_of(row)}
            | {f"{kind}\nkept": _percent(row[f"{kind}_kept"]) for kind in kinds_found}
            | {"repaired\nlines": f"{row.repaired_lines:,}"}
            for row in rows
        )


def _show_perturbed(rows: Sequence[Score]) -> None:
    if any(row.perturbed for row in rows):
        print("\nUncased BLEU on perturbed copies of the test set")
        show_table(
            {"direction": row_name(row), "kind": kind_of(row)}
            | {name.replace("_", " "): f"{own['bleu']:.1f}" for name, own in row.perturbed.items()}
            | {"spans\nkept": _percent(row.perturbed["spans"]["spans_kept"])}
            for row in rows
            if row.perturbed
        )


def _percent(rate: float | None) -> str:
    return "" if rate is None else f"{rate:.1f}%"


def _decoding(settings: dict[str, Any]) -> str:
    """Describe the beam, and the other decoding settings if they are not the usual ones."""
    usual = {"beam": None, "length_penalty": 1, "no_repeat": 0}
    unusual = (key for key, value in usual.items() if settings[key] != value)
    return ", ".join(f"{key.replace('_', ' ')} {settings[key]:g}" for key in unusual)


def _show_scores(rows: Sequence[Score], before: Sequence[Score] = ()) -> None:
    from raymt.evaluation.evaluator import mean_bleu

    earlier = {row_name(row): row.bleu for row in before}
    show_table(_score_cells(row, earlier.get(row_name(row))) for row in rows)
    if split := sum(row.split_lines for row in rows):
        total = sum(row.lines for row in rows)
        print(f"{split:,} of the {total:,} lines were split into sentences, as translate does.")
    print("Mean BLEU: " + ", ".join(f"{mean:.1f} {kind}" for kind, mean in mean_bleu(rows).items()))
    for metric, key in (("BLEU", "signature"), ("chrF", "chrf_signature")):
        for signature in dict.fromkeys(row[key] for row in rows):
            targets = dict.fromkeys(row.target for row in rows if row[key] == signature)
            print(f"{metric} ({', '.join(targets)}): {signature}")


def _score_cells(row: Score, bleu_before: float | None) -> dict[str, str]:
    cells = {
        "direction": row_name(row),
        "kind": kind_of(row),
        "before": "" if bleu_before is None else f"{bleu_before:.1f}",
        "BLEU": f"{row.bleu:.1f}",
        "change": "" if bleu_before is None else f"{row.bleu - bleu_before:+.1f}",
        "pivot\nBLEU": "" if row.pivot_bleu is None else f"{row.pivot_bleu:.1f}",
        "chrF": f"{row.chrf:.1f}",
    }
    if other := row.against:
        cells |= {"other\nBLEU": f"{other.bleu:.1f}", "p\nBLEU": f"{other.bleu_p:.3f}"}
        cells |= {"other\nchrF": f"{other.chrf:.1f}", "p\nchrF": f"{other.chrf_p:.3f}"}
    return cells | {title: f"{row[key]:.1f}%" for key, title in _FAULT_TITLES.items() if key in row}


def show_probe(probe: Probe) -> None:
    from raymt.evaluation.probing.accuracy import target_note

    if trained_on := probe.trained_on:
        print(
            f"Inference (%), trained on {trained_on['pairs']:,} pairs in {trained_on['language']}"
        )
        _show_by_layer("language", [(row.language, row) for row in probe.results])
        print()
    if probe.retrieval:
        print("Retrieval of the translation (%)")
        _show_by_layer("direction", [(row_name(row), row) for row in probe.retrieval])
        print()
    print(f"In brackets: an untrained encoder. {target_note(probe)}".strip())


def _show_by_layer(
    title: str, rows: Sequence[tuple[str, InferenceAccuracy | RetrievalAccuracy]]
) -> None:
    """Print a table with a line for each name, and a column for each encoder layer."""
    lines: dict[str, dict[str, str]] = {}
    for name, row in rows:
        start = {title: name, "pairs": f"{row.pairs:,}", "chance": f"{row.chance:.1f}"}
        line = lines.setdefault(name, start)
        line[f"layer {row.layer}"] = f"{row.accuracy:.1f} ({row.untrained:.1f})"
    show_table(lines.values())


def show_study(study: Study) -> None:
    from raymt.studies.report import bleu_table, legend

    for result in study.tables:
        table = bleu_table(result)
        print(f"{result['title']}\n")
        titles = ["direction", *table.header[1:]]
        show_table(dict(zip(titles, row, strict=True)) for row in table.rows)
        print()
    if study.tables:
        print(*legend(study.tables), "", sep="\n")
    for probe in study.probes:
        for name, result in probe["runs"].items():
            print(f"{probe['title']}: {name}\n")
            show_probe(Probe.from_dict(result))
            print()
    print(f"The report is {study.report}, and its tables are in {study.markdown}")


def show_demo(tour: "Tour", output: Path) -> None:
    for title, run, examples in tour.chapters:
        print(f"\n{title}\n")
        for (source, target), text, translation in examples:
            print(f"  {source}  {text}\n  {target}  {translation}\n")
        _show_scores(run.scores)
    print()
    show_diff(tour.difference)
    folder = shlex.quote(str(output))
    print(
        "\nThe corpus is synthetic and easy, so these scores say nothing about real text. Next:\n"
        f"  echo 'Heute kauft meine Schwester das rote Auto.' | raymt translate {folder}/russian "
        "--from de --to ru\n"
        f"  raymt evaluate {folder}/russian --via en\n"
        f"  raymt ui {folder}\n"
        f"  raymt plan {folder}/config.yaml cluster.workers=4\n"
        f"To train on your own data, copy {folder}/config.yaml."
    )
