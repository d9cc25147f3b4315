"""`raymt.visualize`: draw a map of the encoders' sentence vectors."""

from pathlib import Path

from raymt.api.opening import open_model
from raymt.data.corpus import CorpusSource
from raymt.evaluation.probing.sentence_map import write_map
from raymt.messages import showing_messages
from raymt.storage.model_folder import ModelPath


def visualize(
    model: ModelPath,
    output: ModelPath,
    data: CorpusSource | None = None,
    *,
    sentences: int = 100,
    layer: int | None = None,
    target: str | None = None,
    device: str = "auto",
    progress: bool = True,
) -> Path:
    """Draw a UMAP of parallel sentences, coloured by language. It needs `raymt[visualize]`.

    Args:
        model: A run, a model folder, a checkpoint or a `models:/` address.
        output: A .png file for a picture, or an .html file for an interactive page.
        data: A parallel corpus, as a path or a mapping of a corpus's keys. By default it is the
            run's test data.
        sentences: How many rows of the corpus to show.
        layer: The encoder layer, counted from 1. By default it is the last.
        target: The target language, for a model whose encoders are told one.
        device: "auto", "cpu", "cuda", or one GPU such as "cuda:1".
        progress: Whether to print progress to standard error. Warnings are always printed.

    Returns:
        The file's path.
    """
    stored = open_model(model)
    with showing_messages(progress):
        return write_map(stored, output, data, sentences, layer, target, device)
