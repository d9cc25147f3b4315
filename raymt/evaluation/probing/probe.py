"""Run `raymt probe`: read its inference data and parallel text, and collect the accuracies."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from raymt.data.corpus import CorpusSource
from raymt.data.held_out import HeldOut
from raymt.data.readers.language_codes import resolve_language
from raymt.data.readers.nli import Example, read_nli
from raymt.errors import RaymtError
from raymt.evaluation.evaluator import held_out_readers
from raymt.evaluation.probing.accuracy import inference_accuracy, retrieval_accuracy
from raymt.evaluation.probing.encoders import Encoders
from raymt.storage.model_folder import ModelPath, StoredModel

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class InferenceData:
    """Natural language inference data: training examples, and test examples by language."""

    language: str  # of `train`
    train: list[Example]
    test: dict[str, list[Example]]


def warn_of_unused_target(model: StoredModel, target: str | None) -> None:
    """Warn if a target language was given for encoders that do not depend on one."""
    if target is not None and Encoders(model, (), target, "cpu").target is None:
        log.warning("The target has no effect, since this model's encoders do not depend on it.")


def encoded_languages(model: StoredModel) -> list[str]:
    """Return the languages that the model has a trained encoder for."""
    return [code for code in model.manifest.languages if code in model.sources]


def read_labelled(
    train: ModelPath | None,
    test: ModelPath | None,
    language: str,
    languages: Sequence[str],
    encoding: str = "utf-8",
) -> InferenceData | None:
    """Read and check the inference files, or return None if neither is given."""
    if train is None and test is None:
        return None
    if train is None or test is None:
        raise RaymtError("Give both --train and --test, or neither for retrieval alone.")
    language = resolve_language(language, languages)
    if language not in languages:
        raise RaymtError(
            f"The model has no encoder for '{language}'. Name the training file's --language, "
            f"from: {', '.join(languages)}."
        )
    found = read_nli(
        os.fspath(train).replace("{lang}", language), "train", language, languages, encoding
    )
    if not (learned := found.get(language)):
        raise RaymtError(
            f"{train} is in {', '.join(found)}, and the probe needs {language}. Give another "
            "file, or another --language."
        )
    if len({example.premise for example in learned}) < 2 or len({e.label for e in learned}) < 2:
        raise RaymtError(
            f"{train} has only one premise, or only one label. Give more to learn from."
        )
    tested = read_nli(os.fspath(test), "test", language, languages, encoding)
    log.info("The test pairs are in %s", ", ".join(tested))
    known = {example[:2] for example in learned}
    if seen := sum(example[:2] in known for example in tested.get(language, ())):
        log.warning(
            "%s of the %s test pairs in %s are training pairs too, which inflates its accuracy.",
            f"{seen:,}",
            f"{len(tested[language]):,}",
            language,
        )
    return InferenceData(language, learned, tested)


def parallel_text(
    model: StoredModel, labelled: InferenceData | None, data: CorpusSource | None
) -> HeldOut:
    """Return the text for retrieval: `data`, or else parallel test premises, or else the run's.

    If there is none, a probe that has inference data goes on without retrieval.
    """
    if not data and labelled and (rows := _parallel_premises(labelled.test)):
        return HeldOut(rows)
    try:
        return HeldOut.of(held_out_readers(model, data))
    except RaymtError as error:
        if data or not labelled:
            raise
        log.warning("Retrieval is left out. %s", error)
        return HeldOut(())


def _parallel_premises(test: Mapping[str, Sequence[Example]]) -> list[dict[str, list[str]]]:
    """Return the premises as parallel rows, if all languages have the same labels in one order."""
    if len(test) < 2 or len({tuple(e.label for e in own) for own in test.values()}) > 1:
        return []
    return [
        {code: [example.premise] for code, example in zip(test, row, strict=True)}
        for row in zip(*test.values(), strict=True)
    ]


def probe_model(
    model: StoredModel,
    labelled: InferenceData | None,
    text: HeldOut,
    target: str | None,
    device: str,
) -> dict[str, Any]:
    """Measure inference and retrieval, and return what `raymt probe --json` prints."""
    present = [code for code in encoded_languages(model) if text.lines(code)]
    probed = [labelled.language, *labelled.test] if labelled else present
    encoders = Encoders(model, list(dict.fromkeys(probed)), target, device)
    retrieval = retrieval_accuracy(encoders, text, present)
    if not retrieval and not labelled:
        raise RaymtError(
            "Retrieval needs two or more different sentences in two languages that the model can "
            "encode. Check --data."
        )
    results = (
        inference_accuracy(encoders, labelled.train, labelled.language, labelled.test)
        if labelled
        else []
    )
    return {
        "model": model.manifest.id,
        "target": encoders.target,
        "trained_on": labelled and {"language": labelled.language, "pairs": len(labelled.train)},
        "results": results,
        "retrieval": retrieval,
    }
