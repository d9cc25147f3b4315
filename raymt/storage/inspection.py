"""Describe a stored model or the difference between two, for `raymt info` and `raymt diff`."""

import dataclasses
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from raymt.config.trees import plain
from raymt.data.vocabulary import Vocabulary
from raymt.files import file_hash
from raymt.languages import Direction
from raymt.model.backbones.base import SIDES
from raymt.model.parameters import size_of
from raymt.model.sharing import spans
from raymt.storage.export_folder import VOCABULARIES, WEIGHTS, StoredExport
from raymt.storage.model_folder import StoredModel, module_path, vocabulary_path

# These cannot change a translation, or do so only through which modules it uses.
_NOT_COMPARED = ("model.dropout", "model.preset", "model.groups")

# Each file's hash on disk, or None if it is missing, and that in the manifest.
_Hashes = dict[str, tuple[str | None, str]]


def describe_model(stored: StoredModel) -> dict[str, Any]:
    """Return a model's settings, directions, parameter counts and lineage, as plain values.

    Every file's hash is checked first, so a model that can be described is also complete.
    """
    manifest, architecture = stored.manifest, stored.architecture
    stored.verify()
    modules = {name: architecture.size(name) for name in manifest.modules}
    layers = sum(map(size_of, architecture.layer_layouts.values()))
    halves = (half for direction in stored.supervised for half in architecture.halves(direction))
    generators = {half.generator for half in halves if half.context}
    return {
        "id": manifest.id,
        "folder": str(stored.origin),
        "checkpoint": stored.snapshot.step if stored.snapshot else None,
        "export": None,
        "languages": list(manifest.languages),
        "model": plain(dataclasses.asdict(manifest.model)),
        "decode": dataclasses.asdict(manifest.decode),
        "parameters": sum(modules.values()),
        "layer_parameters": layers,  # of one encoder and one decoder, without embeddings
        "generator_parameters": sum(modules[name] for name in generators),
        "modules": modules,
        "vocabularies": {name: entry.size for name, entry in manifest.vocabularies.items()},
        "directions": _directions(stored),
        "domains": {name: _as_rows(own) for name, own in stored.domains.items()},
        "imported": manifest.origin and manifest.origin.credit,
        "lineage": [dataclasses.asdict(step) for step in manifest.lineage],
    }


def describe_export(export: StoredExport) -> dict[str, Any]:
    """Return the same fields for an export. What format 1 does not record is empty or 0."""
    modules = export.origin.get("modules", {})
    vocabularies = (Vocabulary.load(export.folder / name) for name in VOCABULARIES)
    return {
        "id": export.id,
        "folder": str(export.folder),
        "checkpoint": None,
        "export": {"int8": export.int8, "bytes": (export.folder / WEIGHTS).stat().st_size},
        "languages": list(export.languages),
        "model": export.origin.get("model", {}),
        "decode": dataclasses.asdict(export.decode),
        "parameters": sum(modules.values()),
        "layer_parameters": export.origin.get("layer_parameters", 0),
        "generator_parameters": 0,
        "modules": modules,
        "vocabularies": dict(zip(export.languages, map(len, vocabularies), strict=True)),
        "directions": _directions(export),
        "domains": {export.domain: _as_rows(export.directions)} if export.domain else {},
        "imported": export.origin.get("credit"),
        "lineage": export.origin.get("lineage", []),
    }


def _as_rows(directions: Iterable[Direction]) -> list[dict[str, str]]:
    return [{"source": source, "target": target} for source, target in directions]


def _directions(stored: StoredModel | StoredExport) -> list[dict[str, Any]]:
    return [
        {
            "source": direction[0],
            "target": direction[1],
            "kind": stored.kind(direction),
            "bridge": stored.bridge(direction),
            "via": None if stored.is_direct(direction) else stored.hub(direction),
        }
        for direction in stored.directions
    ]


def diff_models(before: StoredModel, after: StoredModel) -> dict[str, Any]:
    """Return the differences between two models, as `raymt diff --json` prints them.

    The files themselves are hashed, so a change shows even if the manifest does not record it.
    """
    modules = _compare(_module_hashes(before), _module_hashes(after), after.module_file)
    vocabularies = _compare(
        _vocabulary_hashes(before), _vocabulary_hashes(after), after.vocabulary_file
    )
    was, now = _settings(before), _settings(after)
    settings = {k: {"old": was[k], "new": now[k]} for k in was if k in now and was[k] != now[k]}
    served = set(after.directions)

    def reasons(direction: Direction, old: StoredModel, new: StoredModel) -> list[str]:
        """Return every change that could alter this direction's translations."""
        if direction not in served:
            return ["removed"]
        legs = old.legs(direction)
        halves = [half for leg in legs for half in old.architecture.halves(leg)]
        counterparts = [h for leg in new.legs(direction) for h in new.architecture.halves(leg)]
        lengths = {f"lengths.{source}" for source, _ in legs}
        found = ["served by other modules"] if halves != counterparts else []
        gained = new.modules_of(direction) - old.modules_of(direction)
        found += sorted(gained & new.manifest.tuned.keys())
        found += [name for half in halves for name in half.modules if name in modules["changed"]]
        found += [
            f"vocabulary {h.vocabulary}" for h in halves if h.vocabulary in vocabularies["changed"]
        ]
        # A language's sentence lengths matter only to the legs that read that language.
        found += [key for key in settings if key in lengths or not key.startswith("lengths.")]
        return list(dict.fromkeys(found))

    by_direction = {direction: reasons(direction, before, after) for direction in before.directions}
    for name, directions in before.domains.items():
        views = before.in_domain(name), after.in_domain(name if name in after.domains else None)
        for direction in by_direction:
            if set(before.legs(direction)).isdisjoint(directions):
                continue
            own = [r for r in reasons(direction, *views) if r not in by_direction[direction]]
            by_direction[direction] += [f"{reason} (in the domain {name})" for reason in own]
    old_directions = set(before.directions)
    affected = [
        {"source": source, "target": target, "reasons": found}
        for (source, target), found in by_direction.items()
        if found
    ]
    return {
        "modules": modules,
        "vocabularies": vocabularies,
        "settings": settings,
        "affected": affected,
        "unchanged": len(old_directions) - len(affected),
        "added": _as_rows(d for d in after.directions if d not in old_directions),
    }


def _compare(old: _Hashes, new: _Hashes, check: Callable[[str], Path]) -> dict[str, list[str]]:
    """Sort files by how they differ. `check` refuses a damaged one that is not among `changed`."""
    changed = [name for name in old if name in new and old[name] != new[name]]
    for name, (on_disk, listed) in new.items():
        if on_disk != listed and name not in changed:
            check(name)
    return {
        "changed": changed,
        "added": [name for name in new if name not in old],
        "removed": [name for name in old if name not in new],
    }


def _module_hashes(model: StoredModel) -> _Hashes:
    listed = model.manifest.modules.items()
    return {name: (_hash(module_path(model.folder, name)), sha) for name, sha in listed}


def _vocabulary_hashes(model: StoredModel) -> _Hashes:
    listed = model.manifest.vocabularies.items()
    return {name: (_hash(vocabulary_path(model.folder, name)), v.sha256) for name, v in listed}


def _hash(path: Path) -> str | None:
    return file_hash(path) if path.is_file() else None


def _settings(model: StoredModel) -> dict[str, Any]:
    """Return everything that affects a translation, besides weights and vocabularies."""
    manifest = model.manifest
    values = {f"model.{k}": v for k, v in dataclasses.asdict(manifest.model).items()}
    for side in SIDES:  # which can be written in several ways
        owners = [span.sharing for span in spans(manifest.model, side) for _ in span.layers]
        values[f"model.{side}_sharing"] = owners
    values |= {f"decode.{k}": v for k, v in dataclasses.asdict(manifest.decode).items()}
    values |= {f"lengths.{code}": [n.usual, n.longest] for code, n in manifest.lengths.items()}
    return {key: value for key, value in values.items() if key not in _NOT_COMPARED}
