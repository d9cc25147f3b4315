"""`raymt.diff`: compare two stored models."""

from raymt.api.opening import open_model
from raymt.api.results import Diff
from raymt.storage.inspection import diff_models
from raymt.storage.model_folder import ModelPath


def diff(old: ModelPath, new: ModelPath) -> Diff:
    """Compare two models' files and settings, without translating anything.

    Args:
        old: A run, a model folder, a checkpoint or a `models:/` address.
        new: The model that is to replace it.

    Returns:
        What differs. `affected` is empty exactly when `new` serves every direction of `old`
        unchanged.
    """
    return Diff.from_dict(diff_models(open_model(old), open_model(new)))
