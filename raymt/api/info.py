"""`raymt.info`: describe a stored model."""

from raymt.api.opening import open_model_or_export
from raymt.api.results import ModelInfo
from raymt.storage.export_folder import StoredExport
from raymt.storage.inspection import describe_export, describe_model
from raymt.storage.model_folder import ModelPath


def info(model: ModelPath) -> ModelInfo:
    """Describe a model, after checking the hash of each of its files.

    Args:
        model: A run, a model folder, a checkpoint, an export or a `models:/` address.

    Returns:
        The model's settings, directions, parameter counts and lineage.
    """
    stored = open_model_or_export(model)
    if isinstance(stored, StoredExport):
        return ModelInfo.from_dict(describe_export(stored))
    return ModelInfo.from_dict(describe_model(stored))
