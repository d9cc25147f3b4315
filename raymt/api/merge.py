"""`raymt.merge`: combine models that added different languages or adapters to one base."""

import os
from collections.abc import Iterable
from pathlib import Path

from raymt.api.opening import open_model
from raymt.errors import RaymtError
from raymt.files import free_folder
from raymt.storage.merging import merge_models
from raymt.storage.model_folder import ModelPath


def merge(models: Iterable[ModelPath], output: ModelPath) -> Path:
    """Write a model that has every module of the given models. No weight changes.

    Args:
        models: Two or more models, named as for `info`, that come from the same base.
        output: A new or empty folder.

    Returns:
        The new model's folder.
    """
    paths = [models] if isinstance(models, str | os.PathLike) else list(models)
    if len(paths) < 2:
        raise RaymtError("merge needs two or more models. List them all.")
    return merge_models([open_model(path) for path in paths], free_folder(output))
