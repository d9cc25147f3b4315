"""A model's `model_card.json`: the data, settings and scores of each run that led to it.

It holds what the model card shows, so that a later model can repeat what its base's card said.
"""

import dataclasses
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raymt.errors import RaymtError
from raymt.files import file_hash, value_hash
from raymt.languages import Direction
from raymt.records import DAMAGE, read_record, write_record
from raymt.storage.model_folder import FORMAT, StoredModel

HISTORY = "model_card.json"


@dataclass(frozen=True)
class Stage:
    """One run in a model's lineage. Values from the environment are left unresolved."""

    model: str  # the id of the model that it made
    raymt: str  # the version
    base_version: str | None  # its base's address, if that came from MLflow's registry
    steps: int
    chosen: list[int]  # the steps whose weights were averaged into the model
    target_tokens: int
    corpora: dict[str, list[str]]  # their names by role: train, mono, valid and test
    pairs: dict[str, int]  # the sentence pairs that were kept, by direction
    settings: dict[str, Any]  # by dotted key
    scored_on: str  # test or valid
    scores: list[dict[str, Any]]  # each has the `weights_hash` of its direction, as `weights`
    ended_from: int | None = None  # the steps that were planned, if it was ended early
    modules: Sequence[str] = ()  # those that it trained, if it had a base


def weights_hash(model: StoredModel, direction: Direction) -> str:
    """Return a hash of a direction's modules, which shows whether an earlier score still holds."""
    modules = sorted(model.modules_of(direction))
    return value_hash([model.manifest.modules[name] for name in modules])[:16]


def read_history(folder: Path) -> list[Stage]:
    """Return a model's stages, oldest first. There are none if the file is missing or damaged."""
    with suppress(RaymtError, *DAMAGE):
        return [Stage(**stage) for stage in read_record(folder / HISTORY, FORMAT)["stages"]]
    return []


def write_history(folder: Path, stages: Sequence[Stage], card: Path) -> None:
    """Store the stages, with the name and the hash of the card that was written from them."""
    written = {"name": card.name, "sha256": file_hash(card)}
    fields = {"stages": list(map(dataclasses.asdict, stages)), "card": written}
    write_record(folder / HISTORY, FORMAT, fields)


def card_files(folder: Path) -> list[Path]:
    """Return the names of a model's history and card. A card that was edited is the user's."""
    names = [Path(HISTORY)] if (folder / HISTORY).is_file() else []
    with suppress(RaymtError, *DAMAGE):
        card = read_record(folder / HISTORY, FORMAT)["card"]
        if file_hash(folder / (name := Path(card["name"]).name)) == card["sha256"]:
            names.append(Path(name))
    return names
