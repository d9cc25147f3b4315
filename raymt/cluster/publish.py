"""Publish a run's model: a folder with all the modules and vocabularies that translating needs."""

import dataclasses
import logging
import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from raymt.buckets import transfers
from raymt.buckets.uris import name_of, uri_of
from raymt.errors import RaymtError
from raymt.files import copy_file, file_hash, files_in, new_folder, writing_to
from raymt.model.adapters import tuned_module
from raymt.model.backbones.base import SIDES
from raymt.model.sharing import among
from raymt.planning.prepare import PreparedRun
from raymt.storage.history import card_files
from raymt.storage.model_folder import (
    MANIFEST,
    Manifest,
    StoredModel,
    StoredVocabulary,
    Trained,
    module_path,
    read_manifest,
    vocabulary_path,
)
from raymt.storage.run_folder import RunFolder

log = logging.getLogger(__name__)


def publish(prepared: PreparedRun) -> StoredModel:
    """Complete the folder in which the workers left their modules, and make it the run's model.

    The result has the run's domain chosen, if it has one.
    """
    base, paths = prepared.run.base, RunFolder(prepared.run.folder)
    folder, trained = paths.next_model, trained_modules(prepared)
    _collect(folder)
    for name in prepared.plan.trainable - trained:
        module_path(folder, name).unlink()
    manifest = manifest_for(
        prepared, {name: file_hash(module_path(folder, name)) for name in trained}
    )
    if base:
        for name in base.manifest.modules.keys() - trained:
            copy_file(base.module_file(name), module_path(folder, name))
    for name in manifest.vocabularies:
        copy_file(prepared.corpora.vocabulary_files[name], vocabulary_path(folder, name))
    manifest.with_ancestor(prepared.run.action).write(folder)
    _replace_model(paths, manifest.id)
    return StoredModel(paths.model).in_domain(prepared.plan.settings.domain)


def _collect(folder: Path) -> None:
    """Move the workers' modules here, if they left them in a bucket."""
    if uri_of(folder):
        for stale in set(files_in(folder)) - transfers.listing(folder).keys():
            (folder / stale).unlink()
        transfers.fetch_folder(folder)
        transfers.remove_folder(folder)


def trained_modules(prepared: PreparedRun) -> frozenset[str]:
    """Return the trainable modules that some step uses. A very short run leaves some out."""
    return prepared.plan.trainable & prepared.plan.scheduled_modules


def manifest_for(prepared: PreparedRun, hashes: Mapping[str, str]) -> Manifest:
    """Return the manifest for trained modules with these hashes. Its lineage is the base's."""
    run, plan, corpora = prepared.run, prepared.plan, prepared.corpora
    config, old = run.config, run.base.manifest if run.base else None
    codes = sorted({code for task in plan.scheduled for code in task.direction})
    names = {*map(plan.architecture.vocabulary, codes), *(old.vocabularies if old else ())}
    vocabularies = {}
    for name in sorted(names):
        vocabulary = corpora.vocabulary(name)
        vocabularies[name] = StoredVocabulary(len(vocabulary), vocabulary.hash)

    # Old languages keep their lengths, because those decide where long lines are split.
    lengths = dict(old.lengths) if old else {}
    lengths |= {code: corpora.lengths(code) for code in codes if code not in lengths}
    trained = [Trained(task.source, task.target, task.kind) for task in plan.scheduled]
    if config.train.domain:  # which leaves the model as it was for anyone who does not choose it
        trained = []
    modules = dict(sorted({**(old.modules if old else {}), **hashes}.items()))
    groups = among(config.model.named_groups, run.languages)
    return Manifest(
        languages=run.languages,
        model=dataclasses.replace(old.model if old else config.model, groups=groups),
        decode=prepared.model_decode,
        trained=tuple(dict.fromkeys([*(old.trained if old else ()), *trained])),
        modules=modules,
        vocabularies=vocabularies,
        lengths=lengths,
        lineage=old.lineage if old else (),
        vocab_size=old.vocab_size if old else config.data.vocab_size,
        vocab_type=old.vocab_type if old else config.data.vocab_type,
        augmented=_augmented_modules(prepared),
        origin=corpora.origin,
        tuned={k: width for k, width in sorted(plan.architecture.tuned.items()) if k in modules},
        stale_adapters=_find_stale_adapters(prepared, set(hashes)),
    )


def _find_stale_adapters(prepared: PreparedRun, changed: set[str]) -> tuple[str, ...]:
    """Return the base's domain adapters that are stale after the `changed` modules are trained."""
    if not (base := prepared.run.base):
        return ()
    architecture = prepared.plan.architecture.with_tuned(prepared.plan.architecture.tuned, None)
    stale = {
        tuned_module(side, direction, domain)
        for domain, directions in base.domains.items()
        for direction in directions
        if not changed.isdisjoint(architecture.modules(direction))
        for side in SIDES
    }
    return tuple(sorted(stale.union(base.manifest.stale_adapters) - changed))


def _augmented_modules(prepared: PreparedRun) -> tuple[str, ...]:
    """Return the modules whose last training had augmentation, so that they know stand-ins."""
    plan = prepared.plan
    used = {task: plan.architecture.modules(task.direction) for task in plan.scheduled}
    changed = trained_modules(prepared)
    taught = set().union(*(modules for task, modules in used.items() if plan.augments(task)))
    return tuple(sorted((plan.augmented - changed) | taught))


def _archive_model(paths: RunFolder, new_id: str) -> None:
    """Copy the run's model to `previous_models`, unless it is damaged or has the id `new_id`."""
    try:
        model = StoredModel(paths.model)
        if model.id == new_id:
            return
        model.verify()
    except RaymtError:
        return
    directory = paths.previous_models / model.id
    with new_folder(directory) as temporary_directory:
        for file in (*model.manifest.files, *card_files(paths.model), Path(MANIFEST)):
            copy_file(paths.model / file, temporary_directory / file)
    transfers.send_folder(directory, MANIFEST)
    log.info("The previous model is kept in %s", name_of(directory))


def _replace_model(paths: RunFolder, new_id: str) -> None:
    """Move the new model into place, so that a kill at any moment leaves a whole one on disk."""
    folder, model, replaced = paths.next_model, paths.model, paths.replaced_model
    if replaced.exists() and not model.exists():  # after a kill between the two renames below
        replaced.rename(model)
    _archive_model(paths, new_id)
    _carry_over(model, folder)
    _remove(replaced)
    if model.exists():
        model.rename(replaced)
    folder.rename(model)
    _remove(replaced)


def _remove(folder: Path) -> None:
    """Delete a folder. If a user has made it a symbolic link, delete only the link."""
    if folder.is_symlink():
        folder.unlink()
    shutil.rmtree(folder, ignore_errors=True)


def _carry_over(old: Path, new: Path) -> None:
    """Copy the files that a user has put in the model's folder to the one that replaces it."""
    own = set(card_files(old))
    with suppress(RaymtError):
        own |= read_manifest(old).files.keys()
    for file in files_in(old):
        if file not in own and not (new / file).exists():
            with writing_to(old / file):
                (new / file).parent.mkdir(parents=True, exist_ok=True)
                if (old / file).is_file() or (old / file).is_symlink():
                    shutil.copy2(old / file, new / file, follow_symlinks=False)
                else:  # a pipe or a socket
                    os.link(old / file, new / file)
