"""`raymt.evaluate`: score a model's directions."""

from collections.abc import Iterable, Sequence

from raymt.api.opening import open_model_or_export
from raymt.api.results import Evaluation
from raymt.data.corpus import CorpusSource
from raymt.evaluation.report import DirectionChoice, evaluation_report
from raymt.inference.text.patterns import check_patterns
from raymt.inference.text.pipeline import Protect, TextOptions
from raymt.inference.text.sentences import Split
from raymt.messages import showing_messages
from raymt.storage.model_folder import ModelPath


def evaluate(
    model: ModelPath,
    data: CorpusSource | Sequence[CorpusSource] | None = None,
    *,
    via: str | None = None,
    directions: Iterable[DirectionChoice] | None = None,
    against: ModelPath | None = None,
    save: ModelPath | None = None,
    beam: int | None = None,
    length_penalty: float | None = None,
    no_repeat: int | None = None,
    split: Split = "auto",
    protect: Protect = "auto",
    glossary: CorpusSource | None = None,
    patterns: Sequence[str] = (),
    domain: str | None = None,
    perturb: bool = False,
    device: str = "auto",
    progress: bool = True,
) -> Evaluation:
    """Translate a test set, and score each direction with BLEU and chrF.

    Args:
        model: A run, a model folder, a checkpoint, an export or a `models:/` address.
        data: The test corpus, as a path or a mapping of a corpus's keys, or a list of corpora
            to score separately. By default it is the run's test data, or else its validation data.
        via: A pivot language. It adds a row for each direction that can pass through it.
        directions: Names such as "de-fr", patterns such as "*-en", (source, target) pairs, or
            rows of an earlier result. By default, all that both the model and the data have.
        against: A second model to score. Each difference is tested for significance.
        save: A folder for the translations, sources and references, as line-aligned files.
        beam: The beam size. This and the next two default to each model's own settings.
        length_penalty: A higher value favours longer outputs.
        no_repeat: No sequence of this many pieces may come twice in an output.
        split: "auto" splits each line into sentences, as translating does, and "none" does not.
        protect: "auto" keeps placeholders, tags, numbers and case, as translating does, and "none"
            does not.
        glossary: A table of terms with a column for each language, given as `data` is.
        patterns: Regular expressions for more text to keep.
        domain: A domain whose adapters to use. Only its directions are scored. `against` is
            scored without it, so the same model there shows what the domain gains. An export
            keeps the domain that it was made with.
        perturb: Whether to score copies of the test set in capitals, with typos and so on.
        device: "auto", "cpu", "cuda", or one GPU such as "cuda:1".
        progress: Whether to print progress to standard error. Warnings are always printed.

    Returns:
        The scores and fault rates of each direction, and the settings that were used.
    """
    with showing_messages(progress):
        report = evaluation_report(
            open_model_or_export(model).in_domain(domain),
            data,
            via=via,
            directions=directions,
            other=None if against is None else open_model_or_export(against),
            save=save,
            decode_changes={"beam": beam, "length_penalty": length_penalty, "no_repeat": no_repeat},
            options=TextOptions(split, protect, glossary, check_patterns(patterns)),
            perturb=perturb,
            device=device,
        )
    return Evaluation.from_dict(report)
