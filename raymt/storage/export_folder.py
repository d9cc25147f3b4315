"""An export's folder: its record `raymt.json`, and the one direction that it serves.

Nothing here needs CTranslate2. inference/export.py writes exports and translates with them.
"""

import dataclasses
from pathlib import Path
from typing import Any

from raymt.errors import RaymtError
from raymt.files import file_hash
from raymt.languages import Direction, direction_name
from raymt.model.parameters import size_of
from raymt.records import DAMAGE, read_record, write_record
from raymt.storage.model_folder import (
    EXPORT,
    SourceLengths,
    StoredModel,
    checked_file,
    stored_decode,
)

FORMAT = 2
VOCABULARIES = ("source.model", "target.model")
WEIGHTS = "model.bin"


def is_export(folder: Path) -> bool:
    return (folder / EXPORT).exists() or (folder / WEIGHTS).exists()


def write_export_record(folder: Path, model: StoredModel, direction: Direction, int8: bool) -> None:
    """Write raymt.json, with the direction, the decoding defaults and every file's hash."""
    manifest, architecture = model.manifest, model.architecture
    layers = {side: size_of(layout) for side, layout in architecture.layer_layouts.items()}
    modules: dict[str, int] = {}  # of a CPG model, the generated layers and not the generators
    for half in architecture.halves(direction):
        own = {name: architecture.size(name) for name in half.modules if name not in half.context}
        modules |= own | ({half.generator: layers[half.side]} if half.context else {})
    record = {
        "model": manifest.id,
        "source": direction[0],
        "target": direction[1],
        "lengths": dataclasses.asdict(manifest.lengths[direction[0]]),
        "decode": dataclasses.asdict(manifest.decode),
        "stand_ins": model.knows_stand_ins(direction),
        "prompts": [list(half.ids.prompt) for half in architecture.halves(direction)],
        "int8": int8,
        "origin": {
            "kind": model.kind(direction),
            "bridge": model.bridge(direction),
            "domain": model.domain,
            "credit": manifest.origin and manifest.origin.credit,
            "model": dataclasses.asdict(manifest.model),
            "modules": dict(sorted(modules.items())),
            "layer_parameters": sum(layers.values()),
            "lineage": list(map(dataclasses.asdict, manifest.lineage)),
        },
        "files": {path.name: file_hash(path) for path in sorted(folder.iterdir())},
    }
    write_record(folder / EXPORT, FORMAT, record)


class StoredExport:
    """An export on disk. Opening it checks the hash of every file.

    It answers the questions about directions that a `StoredModel` does, so either can be scored.
    `origin` describes the model that it came from, and is empty in format 1.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            record = read_record(folder / EXPORT, FORMAT)
            if any(Path(name).name != name for name in record["files"]):
                raise ValueError("a file has an unsafe name")
            self.id: str = record["model"]
            self.direction: Direction = record["source"], record["target"]
            self.lengths = SourceLengths(**record["lengths"])
            self.knows_stand_ins = bool(record.get("stand_ins"))
            source_prompt, target_prompt = record.get("prompts", ([], []))
            self.prompts: tuple[list[int], list[int]] = source_prompt, target_prompt
            self.decode = stored_decode(record, folder / EXPORT)
            self.int8: bool | None = record.get("int8")
            self.origin: dict[str, Any] = dict(record.get("origin", {}))
        except DAMAGE as error:
            raise RaymtError(
                f"{folder / EXPORT} is missing or damaged ({error!r}). Export the model again."
            ) from None
        for name, expected in record["files"].items():
            checked_file(folder / name, expected)
        self.languages: tuple[str, ...] = self.direction
        self.directions = [self.direction]
        self.domain: str | None = self.origin.get("domain")

    def legs(self, direction: Direction, via: str | None = None) -> list[Direction]:
        """Return the export's direction, or refuse any other."""
        if direction != self.direction or via not in (None, *direction):
            raise RaymtError(
                f"This export translates {direction_name(self.direction)} only, and directly. "
                "Export the other direction, or translate with the model itself."
            )
        return [direction]

    def in_domain(self, domain: str | None) -> "StoredExport":
        """Return the export, unless a domain is asked for that it was not exported with."""
        if domain not in (None, self.domain):
            raise RaymtError(
                f"This export was not made for the domain '{domain}'. Give that to `raymt export`."
            )
        return self

    def is_direct(self, direction: Direction) -> bool:
        return direction == self.direction

    def hub(self, direction: Direction) -> str | None:
        return None

    def kind(self, direction: Direction) -> str:
        """Return supervised or zero-shot, or unknown for an export of format 1."""
        return str(self.origin.get("kind", "unknown"))

    def bridge(self, direction: Direction) -> str | None:
        bridge: str | None = self.origin.get("bridge")
        return bridge
