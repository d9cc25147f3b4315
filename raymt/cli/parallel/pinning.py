"""Pin the weights that a model's name stands for, since a run trains on and an alias may move."""

import dataclasses
import os
from contextlib import suppress
from dataclasses import dataclass

from raymt.api.opening import open_model_or_export
from raymt.api.translator import Translator
from raymt.config.addresses import is_address
from raymt.errors import RaymtError
from raymt.files import value_hash
from raymt.storage.export_folder import StoredExport
from raymt.storage.model_folder import StoredModel
from raymt.tracking.registry import versioned

_STORE_VARIABLES = ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI")


@dataclass(frozen=True)
class PinnedModel:
    """What a worker needs in order to open the very model that the driver opened."""

    name: str  # as the user gave it
    exact_name: str  # with the checkpoint of a run, or the version of an alias
    folder: str  # the driver's own files, which outlast a pruned checkpoint
    fingerprint: str
    directory: str  # the driver's working directory and MLflow store, which a name may depend on
    variables: dict[str, str]

    def open(self, device: str) -> Translator:
        """In a worker's process: open the model by the first of its names that still gives it."""
        with suppress(OSError):  # in a Ray job, each node has its own copy of the directory
            os.chdir(self.directory)
        os.environ.update(self.variables | dict(os.environ))
        problems = []
        for name in dict.fromkeys((self.name, self.exact_name, self.folder)):
            try:
                translator = Translator(name, device=device)
                if _fingerprint(open_model_or_export(name)) == self.fingerprint:
                    return translator
                problems.append("It has other weights or decoding settings than on the driver.")
            except RaymtError as error:
                problems.append(str(error))
        raise RaymtError(
            f"A worker cannot open {self.name}. {problems[0]} Every node needs the same model "
            "under that name, and it must not be replaced or pruned while the command runs."
        )


def pin(name: str) -> tuple[PinnedModel, StoredModel | StoredExport]:
    """Open a model and pin it. Its `folder` lasts for as long as the second result is kept."""
    exact_name = versioned(name) if is_address(name) else name
    stored = open_model_or_export(exact_name)
    if isinstance(stored, StoredModel) and stored.snapshot:
        checkpoint = stored.snapshot.checkpoint.relative_to(stored.snapshot.run)
        if os.path.basename(os.path.abspath(name)) != checkpoint.name:
            exact_name = f"{name}/{checkpoint.as_posix()}"
    variables = {key: os.environ[key] for key in _STORE_VARIABLES if key in os.environ}
    folder, fingerprint = str(stored.folder), _fingerprint(stored)
    return PinnedModel(name, exact_name, folder, fingerprint, os.getcwd(), variables), stored


def _fingerprint(stored: StoredModel | StoredExport) -> str:
    """Hash the weights, vocabularies and decoding settings. An export has its model's id."""
    kind = (stored.int8, stored.domain) if isinstance(stored, StoredExport) else "model"
    return value_hash(stored.id, kind, dataclasses.asdict(stored.decode))
