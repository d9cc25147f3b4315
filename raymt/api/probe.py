"""`raymt.probe`: measure how alike a model's encoders represent different languages."""

from raymt.api.opening import open_model
from raymt.api.results import Probe
from raymt.data.corpus import CorpusSource
from raymt.evaluation.probing.probe import (
    encoded_languages,
    parallel_text,
    probe_model,
    read_labelled,
    warn_of_unused_target,
)
from raymt.messages import showing_messages
from raymt.storage.model_folder import ModelPath


def probe(
    model: ModelPath,
    train: ModelPath | None = None,
    test: ModelPath | None = None,
    *,
    data: CorpusSource | None = None,
    language: str = "en",
    target: str | None = None,
    encoding: str = "utf-8",
    device: str = "auto",
    progress: bool = True,
) -> Probe:
    """Test each encoder layer on cross-lingual natural language inference and on retrieval.

    Args:
        model: A run, a model folder, a checkpoint or a `models:/` address.
        train: Inference data, such as MultiNLI, to train a classifier on. Without `train` and
            `test`, only retrieval is measured.
        test: Inference data in any of the model's languages, such as XNLI, to test it on.
        data: A parallel corpus for retrieval, as a path or a mapping of a corpus's keys. By
            default it is `test` if that is parallel, or else the run's test data.
        language: The language that the classifier is trained in.
        target: The target language, for a model whose encoders are told one.
        encoding: The text encoding of `train` and `test`. A corpus has a key for its own.
        device: "auto", "cpu", "cuda", or one GPU such as "cuda:1".
        progress: Whether to print progress to standard error. Warnings are always printed.

    Returns:
        The accuracy for each language and layer, beside that of chance and of an untrained encoder.
    """
    stored = open_model(model)
    with showing_messages(progress):
        warn_of_unused_target(stored, target)
        labelled = read_labelled(train, test, language, encoded_languages(stored), encoding)
        text = parallel_text(stored, labelled, data)
        return Probe.from_dict(probe_model(stored, labelled, text, target, device))
