"""Build the report of `raymt evaluate`: choose the directions, score them and save the texts."""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

from raymt.config.convert import decoding
from raymt.data.corpus import CorpusSource
from raymt.data.held_out import HeldOut, read_keys
from raymt.errors import RaymtError
from raymt.evaluation.evaluator import Evaluator, Row, Scorable, held_out_readers, mean_bleu
from raymt.evaluation.scores import compare
from raymt.files import absolute, write_bytes
from raymt.inference.language_resolution import resolve_model_language
from raymt.inference.text.pipeline import Pipeline, TextOptions
from raymt.languages import Direction, direction_name, match_directions, require_known
from raymt.storage.events import EventLog
from raymt.storage.model_folder import ModelPath, StoredModel
from raymt.storage.run_folder import RunFolder

log = logging.getLogger(__name__)

# A name or pattern, a (source, target) pair, or a row of results with those two keys.
DirectionChoice = str | Direction | Mapping[str, Any]


def evaluation_report(
    stored: Scorable,
    data: CorpusSource | Sequence[CorpusSource] | None,
    *,
    via: str | None,
    directions: Iterable[DirectionChoice] | None,
    other: Scorable | None,
    save: ModelPath | None,
    decode_changes: Mapping[str, Any],
    options: TextOptions,
    perturb: bool,
    device: str,
) -> dict[str, Any]:
    """Score a model, and return what `raymt evaluate --json` prints.

    `raymt.evaluate` explains the arguments, and calls `other` `against`. They are all checked
    before anything is translated.
    """
    if via is not None:
        via = resolve_model_language(via, stored.languages)
        require_known(via, stored.languages)
    decode = decoding(stored.decode, **decode_changes)
    if decode_changes.get("length_penalty") is not None and decode.beam == 1:
        log.warning("The length penalty has no effect, since a beam of 1 compares no outputs.")
    readers = held_out_readers(stored, data)
    text = HeldOut.of(readers)
    if not data and isinstance(stored, StoredModel) and stored.run:
        text = text.exclude_pairs(read_keys(RunFolder(stored.run).base_overlap))
    chosen = _choose_directions(stored, text, directions)
    if isinstance(stored, StoredModel) and stored.domain:
        chosen = _of_the_domain(stored, stored.domains[stored.domain], chosen, via)
    if other and not set(chosen) & set(other.directions):
        raise RaymtError(
            "The model to compare against has none of these directions. `raymt info` lists its own."
        )
    if options.glossary is not None:
        chosen = _with_terms(chosen, options)
    other_decode = decoding(other.decode, **decode_changes) if other else decode
    test_sets = text.get_test_sets()
    directories = {name: absolute(save) / (name or "") for name in test_sets if save is not None}
    for name, directory in directories.items():
        for direction in filter(test_sets[name].covers, chosen):
            _reject_stale_files(directory, direction, via, test_sets[name])
        directory.mkdir(parents=True, exist_ok=True)

    rows = []
    for name, test_set in test_sets.items():
        evaluation = Evaluator(stored, test_set, decode, device, options=options, test_set=name)
        baseline = other and Evaluator(other, test_set, other_decode, device, options=options)
        for row in evaluation.rows(list(filter(test_set.covers, chosen)), via):
            rows.append(row)
            direction = _direction_of(row)
            ours = evaluation.translations(direction, row["via"])
            if perturb:
                row["perturbed"] = evaluation.perturbed_scores(direction, row["via"])
            if directories:
                _save_texts(directories[name], row, ours, test_set)
            if other and baseline and direction in other.directions and row["kind"] != "pivot":
                theirs = baseline.translations(direction)
                references = test_set.references(direction)
                row["against"] = compare(ours, theirs, references, row["target"])
    if via and not any(row["kind"] == "pivot" for row in rows):
        log.warning("None of these directions can pivot through %s.", via)
    compared_with = other and {"model": other.id, "domain": other.domain, **vars(other_decode)}
    return {
        "model": stored.id,
        "data": [reader.corpus.path for reader in readers],
        **vars(decode),
        "split": options.split,
        "protect": options.protect,
        "domain": stored.domain,
        "against": compared_with,
        "directions": rows,
        "mean_bleu": mean_bleu(rows),
    }


def final_scores(run: Path) -> tuple[list[Row], list[Row]]:
    """Return the scores that a run recorded for its present model, and those of its base.

    Both are empty if the model was not scored. Scores from before the last `chosen` event belong
    to an earlier model of the same run.
    """
    for event in reversed(EventLog(run).read()[0]):
        if event["event"] == "evaluated":
            return event["directions"], event["before"]
        if event["event"] == "chosen":
            break
    return [], []


def _direction_of(row: Mapping[str, Any]) -> Direction:
    return row["source"], row["target"]


def _choose_directions(
    model: Scorable, text: HeldOut, choices: Iterable[DirectionChoice] | None
) -> list[Direction]:
    """Return the chosen directions that both the model and the data have, each of them once."""
    possible, known = set(filter(text.covers, model.directions)), model.languages
    if not possible:
        raise RaymtError(
            "The data has no sentence pair in any of the model's directions. Check its files, and "
            "see `raymt info` for the directions."
        )
    if choices is None:
        choices = ["*"]
    elif isinstance(choices, str):
        choices = choices.split(",")
    chosen: list[Direction] = []
    for choice in choices:
        pair = _direction_of(choice) if isinstance(choice, Mapping) else choice
        pattern = pair.strip() if isinstance(pair, str) else ">".join(pair)
        mark = ">" if ">" in pattern else "-"
        if mark == ">" or pattern.count("-") == 1:
            pattern = mark.join(resolve_model_language(code, known) for code in pattern.split(mark))
        matches = match_directions(pattern, known)
        if not (found := [direction for direction in matches if direction in possible]):
            model.legs(matches[0])  # raises its own error, if it is the model that lacks it
            raise RaymtError(f"The data has no pair for {pattern}. Check its files.")
        chosen += found
    if not chosen:
        raise RaymtError("The list of directions is empty. Leave it out to score them all.")
    return list(dict.fromkeys(chosen))


def _of_the_domain(
    model: StoredModel, tuned: list[Direction], directions: list[Direction], via: str | None
) -> list[Direction]:
    """Return the directions that the model's domain changes. It is an error if there are none."""

    def legs(direction: Direction) -> list[Direction]:
        pivoting = [(direction[0], via), (via, direction[1])] if via else []
        return [*pivoting, *model.legs(direction)]

    if not (found := [d for d in directions if not set(legs(d)).isdisjoint(tuned)]):
        model.require_domain(model.legs(directions[0]))
    for direction in found:
        model.require_domain(legs(direction))
    return found


def _with_terms(directions: list[Direction], options: TextOptions) -> list[Direction]:
    """Return the directions that the glossary has. If it has none of them, that is an error."""
    errors = {}
    for direction in directions:
        try:
            Pipeline(options, direction)
        except RaymtError as error:
            errors[direction] = error
    if len(errors) == len(directions):
        raise errors[directions[0]]
    if errors:
        names = ", ".join(map(direction_name, errors))
        log.warning("The glossary has no terms for %s, which are not scored.", names)
    return [direction for direction in directions if direction not in errors]


def _reject_stale_files(
    directory: Path, direction: Direction, via: str | None, text: HeldOut
) -> None:
    """Raise an error if saving a direction would leave another test set's files beside its own."""
    prefix = direction_name(direction)
    source_path = directory / f"{prefix}.source"
    sources = "".join(f"{source}\n" for source, _ in text.pairs(direction)).encode()
    has_same_source = source_path.is_file() and source_path.read_bytes() == sources
    reference_count = max(map(len, text.references(direction)))
    for path in sorted(directory.glob(f"{prefix}.*")):
        kind = path.name.removeprefix(f"{prefix}.")
        reference = re.fullmatch(r"reference([0-9]+)", kind)
        pivot = re.fullmatch(r"via-(.+)\.translation", kind)
        if (reference and int(reference[1]) > reference_count) or (
            pivot and pivot[1] != via and not has_same_source
        ):
            raise RaymtError(
                f"{path} belongs to another test set, and would be taken for part of this one. "
                "Delete it, or give --save another folder."
            )


def _save_texts(folder: Path, row: Row, translations: Sequence[str], text: HeldOut) -> None:
    """Write a row's texts as line-aligned files, which COMET and sacreBLEU's command can read."""
    direction = _direction_of(row)
    own = f"via-{row['via']}.translation" if row["kind"] == "pivot" else "translation"
    files = {own: translations, "source": [source for source, _ in text.pairs(direction)]}
    for number, lines in enumerate(zip_longest(*text.references(direction), fillvalue=""), 1):
        files[f"reference{number if number > 1 else ''}"] = lines
    for name, content in files.items():
        path = folder / f"{direction_name(direction)}.{name}"
        write_bytes(path, "".join(f"{line}\n" for line in content).encode())
