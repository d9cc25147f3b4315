"""Join models whose languages or adapters were added separately to one base."""

import dataclasses
from pathlib import Path
from typing import Any

from raymt.errors import RaymtError
from raymt.files import copy_file, new_folder
from raymt.languages import check_codes, direction_name
from raymt.model.adapters import tuned_directions
from raymt.model.sharing import joined
from raymt.storage.history import read_history
from raymt.storage.model_card import write_card
from raymt.storage.model_folder import Manifest, StoredModel, module_path, vocabulary_path


def merge_models(stored: list[StoredModel], folder: Path) -> Path:
    """Write a model folder with every module of the models, and return it."""
    _check_same_base(stored)
    manifests = [model.manifest for model in stored]
    modules = _union(stored, "modules")  # first, since its error says the most
    groups = joined(*(manifest.model.named_groups for manifest in manifests))
    origin = manifests[0].origin
    added = {code: own for m in manifests if m.origin for code, own in m.origin.added.items()}
    merged = dataclasses.replace(
        manifests[0],
        languages=tuple(dict.fromkeys(code for m in manifests for code in m.languages)),
        trained=tuple(dict.fromkeys(task for m in manifests for task in m.trained)),
        lineage=tuple(dict.fromkeys(step for m in manifests for step in m.lineage)),
        augmented=tuple(sorted({name for m in manifests for name in m.augmented})),
        model=dataclasses.replace(manifests[0].model, groups=groups),
        modules=modules,
        vocabularies=_union(stored, "vocabularies"),
        lengths=_union(stored, "lengths"),
        origin=origin and dataclasses.replace(origin, added=added),
        tuned=_union(stored, "tuned"),
        stale_adapters=tuple(sorted({name for m in manifests for name in m.stale_adapters})),
    )
    check_codes(merged.languages)
    _check_domains(stored, merged)
    with new_folder(folder, alone=True) as partial:
        for name, model in {n: m for m in stored for n in m.manifest.modules}.items():
            copy_file(model.module_file(name), module_path(partial, name))
        for name, model in {n: m for m in stored for n in m.manifest.vocabularies}.items():
            copy_file(model.vocabulary_file(name), vocabulary_path(partial, name))
        merged.with_ancestor("merge").write(partial)
        stages = {stage.model: stage for model in stored for stage in read_history(model.folder)}
        write_card(StoredModel(partial), list(stages.values()))
    return folder


def _check_same_base(models: list[StoredModel]) -> None:
    """Require that the models descend from one first model, and decode in the same way."""
    first, *others = models
    for other in others:
        if first.manifest.lineage[0] != other.manifest.lineage[0]:
            raise RaymtError(
                f"{first.origin} and {other.origin} come from different bases, so their modules "
                "share no representation. Add the languages to one base with `raymt add-language`."
            )
        if _imported_languages(first) != _imported_languages(other):
            raise RaymtError(
                f"{first.origin} and {other.origin} come from imports with different --languages. "
                "Add the languages to one import."
            )
        if first.manifest.decode != other.manifest.decode:
            raise RaymtError(
                f"{first.origin} and {other.origin} have different decoding settings, so a merge "
                "would change translations. Give both the same `decode` in manifest.json."
            )


def _check_domains(models: list[StoredModel], merged: Manifest) -> None:
    """Refuse to put a direction's adapters beneath a domain's that were trained without them."""
    for model in models:
        gained = tuned_directions(merged.tuned.keys() - model.manifest.tuned.keys()).get(None, [])
        for domain, directions in model.domains.items():
            if clash := [direction for direction in directions if direction in gained]:
                raise RaymtError(
                    f"The domain {domain} of {model.origin} was trained without another model's "
                    f"adapters for {direction_name(clash[0])}. Fine-tune that model for the domain."
                )


def _imported_languages(model: StoredModel) -> tuple[tuple[str, ...], ...]:
    return (origin.sources, origin.targets) if (origin := model.manifest.origin) else ()


def _union(models: list[StoredModel], field: str) -> dict[str, Any]:
    """Merge one dict field of the manifests. A name that several have must have one value."""
    merged: dict[str, Any] = {}
    origin: dict[str, StoredModel] = {}
    for model in models:
        for name, value in getattr(model.manifest, field).items():
            if merged.setdefault(name, value) != value:
                raise RaymtError(
                    f"{name} differs between {origin[name].origin} and {model.origin}: they have "
                    "different bases (one was fine-tuned), or both added that language, group or "
                    "adapter. Merge models that added different things to the same base."
                )
            origin.setdefault(name, model)
    return dict(sorted(merged.items()))
