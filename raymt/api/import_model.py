"""`raymt.import_model`: turn a public model into a raymt model."""

from collections.abc import Sequence
from pathlib import Path

from raymt.config.convert import convert
from raymt.files import free_folder
from raymt.importing.importer import import_source
from raymt.importing.source import Source
from raymt.messages import showing_messages
from raymt.storage.model_folder import ModelPath


def import_model(
    source: ModelPath, output: ModelPath, *, languages: Sequence[str] = (), progress: bool = True
) -> Path:
    """Import an M2M-100, NLLB, Marian or T5 model, with its tokeniser, tags and prompts.

    Args:
        source: A folder in Hugging Face's layout, or a name such as "google-t5/t5-small".
        output: A new or empty folder.
        languages: The languages to keep, as you want to spell them. By default, all of the model's.
        progress: Whether to print progress to standard error. Warnings are always printed.

    Returns:
        The model's folder.
    """
    with showing_messages(progress):
        folder = free_folder(output)
        import_source(Source(source), folder, convert(tuple[str, ...], languages, "languages"))
    return folder
