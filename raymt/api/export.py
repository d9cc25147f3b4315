"""`raymt.export`: write one direction of a model for CTranslate2."""

from pathlib import Path

from raymt.api.opening import open_model
from raymt.inference.export import export_direction
from raymt.inference.language_resolution import resolve_model_language
from raymt.storage.model_folder import ModelPath


def export(
    model: ModelPath,
    source: str,
    target: str,
    output: ModelPath,
    *,
    int8: bool = False,
    domain: str | None = None,
) -> Path:
    """Write one direction as a folder that `ctranslate2.Translator` and `raymt.Translator` load.

    Args:
        model: A run, a model folder, a checkpoint or a `models:/` address. Its backbone must be
            a Transformer.
        source: The language to translate from.
        target: The language to translate into.
        output: A new or empty folder.
        int8: Whether to store the weights in 8 bits.
        domain: A domain whose adapters go into the export, and are then always used.

    Returns:
        The export's folder.
    """
    stored = open_model(model).in_domain(domain)
    source, target = (
        resolve_model_language(c, stored.manifest.languages) for c in (source, target)
    )
    return export_direction(stored, source, target, output, int8)
