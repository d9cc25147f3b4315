"""Read a run's config, and join it with those of its base model and of the run it resumes."""

import dataclasses
import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from raymt.buckets.uris import is_uri, mirror
from raymt.config.convert import convert
from raymt.config.load import build_config, from_environment, read_tree
from raymt.config.schema import FIXED_BY_A_BASE, Config, Corpus
from raymt.config.sources import ConfigSource
from raymt.config.trees import Tree, flatten, map_leaves, overlay, to_tree, unflatten
from raymt.config.unused import unused_settings
from raymt.data import versions
from raymt.data.corpus import CorpusReader
from raymt.data.pair_paths import with_pairs_expanded
from raymt.data.readers.language_codes import resolve_language
from raymt.errors import RaymtError, masked
from raymt.languages import check_codes, require_known
from raymt.model.architectures import Architecture
from raymt.planning.base_model import FetchBase, open_base
from raymt.planning.groups import with_base_groups, with_groups
from raymt.planning.schedule import may_pivot, pivot_start, rewarm_for
from raymt.storage.bucket_run import refresh
from raymt.storage.model_folder import StoredModel
from raymt.storage.run_folder import (
    Rewarm,
    RunFolder,
    RunRecord,
    is_checkpoint,
    is_run,
    read_run,
)

log = logging.getLogger(__name__)

Action = Literal["train", "add-language", "finetune"]

_FINETUNE_RATE = 0.2  # fine-tuning's default learning rate, as a share of the preset's


@dataclass(frozen=True)
class RunConfig:
    """What one `train`, `add-language` or `finetune` command is asked to do."""

    action: Action
    config: Config
    base: StoredModel | None = None
    data_version: int = versions.NEWEST  # of the rules for reading data
    rewarm: Rewarm | None = None  # the second warm-up of a run that was made longer
    lengthened_at: int | None = None  # the saved step, if this command raises train.steps
    planned_steps: int | None = None  # the length that its phases are for, if not train.steps
    ended_from: int | None = None  # the length that it trained under, if it is ended at a save
    inherits_precision: bool = False  # whether `auto` took the stored run's train.precision
    base_is_copy: bool = False  # whether `base` lies in the data cache, and not at config.base
    # The settings that came from the environment, unresolved and by dotted key.
    from_environment: Tree = dataclasses.field(default_factory=dict)
    given: frozenset[str] = frozenset()  # the dotted keys that the user set
    # The defaults that were fitted to the data, by dotted key. It is empty until that is done.
    scaled: Tree = dataclasses.field(default_factory=dict)

    @property
    def folder(self) -> Path:
        return mirror(self.config.output)

    @property
    def languages(self) -> tuple[str, ...]:
        """Return the resulting model's languages: the base's, and then the new ones."""
        old = self.base.manifest.languages if self.base else ()
        return tuple(dict.fromkeys([*old, *self.config.languages]))

    @property
    def shown_settings(self) -> Tree:
        """Return every setting by its dotted key, for logs and MLflow.

        What came from the environment stays unresolved, since it may be a secret.
        """
        settings = flatten(to_tree(self.config))
        for key, text in self.from_environment.items():  # a key may stand for a whole section
            settings |= {k: text for k in settings if k == key or k.startswith(f"{key}.")}
        # An included file's paths, for one, can hold such a value without naming its variable.
        shown: Tree = map_leaves(settings, lambda _, x: masked(x) if isinstance(x, str) else x)
        return shown

    def reader(self, corpus: Corpus, role: str) -> CorpusReader:
        """Open a corpus of data.train, data.mono, data.valid or data.test, as `role` says."""
        languages = self.languages if role in ("valid", "test") else self.config.languages
        least = 1 if role == "mono" else 2
        return CorpusReader(corpus, languages, self.config.data.root, least, self.data_version)

    def warn_of_unused_settings(self) -> None:
        """Warn of each setting that differs from its default, but has no effect in this run."""
        config, model = self.config, self.config.model
        kept = {
            key: getattr(model, key) for key in ("architecture", "backbone", "preset", "recipe")
        }
        bare = {
            "languages": config.languages,
            "output": config.output,
            "data": {"train": ["unused"]},
            "model": kept,
        }
        usual = build_config(bare, _defaults_from(self.base) if self.base else None)
        for code in sorted(model.group_of.keys() - {*self.languages}):
            log.warning("model.groups has '%s', which is not among the languages.", code[:60])
        new = self.base is None or not set(config.languages) <= self.base.manifest.lengths.keys()
        for warning in unused_settings(config, usual, builds_vocabularies=new):
            log.warning("%s", warning)


def read_run_config(
    action: Action | None,
    source: ConfigSource,
    overrides: Sequence[str],
    fetch: FetchBase | None = None,
) -> RunConfig:
    """Read and check a run's config, with its `key=value` overrides.

    With no `action`, as for `raymt plan`, it is inferred. A config with no base trains. One with a
    base fine-tunes if it has a setting for that or needs no new encoder or decoder, and otherwise
    adds a language. `fetch` downloads a base that is a `models:/` address.
    """
    tree = read_tree(source, overrides)
    stored = _begun_run(tree)
    kept = (
        unflatten({"model.recipe": stored.config.model.recipe, **stored.scaled}) if stored else {}
    )
    if tree.get("base") is None:
        if action not in (None, "train"):
            raise RaymtError(f"{action} needs a model to start from. Set `base` to its folder.")
        run = RunConfig("train", build_config(tree, kept))
    elif action == "train":
        raise RaymtError(
            "The config has a `base`, but `raymt train` starts from random weights. Use "
            "`raymt add-language` or `raymt finetune`, or remove `base`."
        )
    else:
        base = open_base(tree, stored, fetch)
        run = _on_base(action, tree | {"base": base.name}, base.model, kept)
        run = dataclasses.replace(run, base_is_copy=base.is_copy)
    config = with_pairs_expanded(run.config, run.languages)
    run = dataclasses.replace(
        run, config=config, from_environment=from_environment(tree), given=frozenset(flatten(tree))
    )
    _check_for_action(run)
    return _on_stored_run(run, stored) if stored else run


def _fine_tuning_settings(config: Config) -> list[str]:
    """Return the settings in the config that only `finetune` takes."""
    values = config.train.modules, config.train.tunes_adapters, config.data.new_pieces
    keys = "train.modules", "train.adapter", "data.new_pieces"
    return [key for key, value in zip(keys, values, strict=True) if value]


def _check_for_action(run: RunConfig) -> None:
    """Refuse settings that belong to another command, or that contradict each other."""
    config, given = run.config, _fine_tuning_settings(run.config)
    if given and run.action != "finetune":
        raise RaymtError(f"{given[0]} is for `raymt finetune`. Remove it here.")
    if config.train.init_from != "auto" and run.action != "add-language":
        raise RaymtError("train.init_from is for `raymt add-language`. Remove it here.")
    is_imported = config.model.architecture == "imported"
    if is_imported and not run.base:
        raise RaymtError(
            "model.architecture cannot be set to imported. Run `raymt import`, and name its result "
            "as `base`."
        )
    if config.train.adapter == "language" and not (is_imported and run.action == "add-language"):
        raise RaymtError(
            "train.adapter=language is for adding a language to an imported model. Remove it here; "
            "a modular model has model.adapter_width."
        )
    if is_imported and config.train.alignment:
        raise RaymtError("train.alignment cannot be used on an imported model. Remove it.")
    if config.train.tunes_adapters and given != ["train.adapter"]:
        other = next(key for key in given if key != "train.adapter")
        raise RaymtError(
            f"train.adapter leaves all of the base's modules as they are, and {other} would change "
            "some. Remove one of the two settings."
        )
    if config.train.adapter and config.model.backbone != "transformer":
        raise RaymtError("Only a Transformer can have adapters. Remove train.adapter.")
    if config.train.tunes_adapters and (
        config.train.autoencode or config.train.bridge in ("denoise", "pivot")
    ):
        raise RaymtError(
            "train.adapter trains only directions with parallel data. Remove train.autoencode and "
            "train.bridge."
        )
    codes = {code.lower(): code for code in run.languages}
    for name in config.model.named_groups:
        if codes.get(name.lower(), name) != name:
            raise RaymtError(f"The group {name} differs from a language only in case. Rename it.")
    for code in config.data.new_pieces:
        if code not in config.languages:
            raise RaymtError(f"data.new_pieces has '{code[:60]}'. Add it to `languages` too.")


def _begun_run(tree: Tree) -> RunRecord | None:
    """Return the record of the run in the output folder, if it has a checkpoint or a model.

    Its recipe and the defaults that were fitted to its data stay the defaults when it resumes.
    """
    if not isinstance(output := tree.get("output"), str):
        return None  # which is reported later, as a damaged record is
    refresh(folder := mirror(output))
    if is_run(folder) and RunFolder(folder).has_work():
        with suppress(RaymtError):
            return read_run(folder)
    return None


def _on_stored_run(run: RunConfig, stored: RunRecord) -> RunConfig:
    """Carry over what must not change from the run in the output folder.

    That is its data version, the groups that `auto` gave it, its warm-up (unless the config gives
    one), its precision (if the config's is `auto`), its rewarm, and the length that its phases were
    planned for. If train.steps has grown, a new rewarm keeps the learning rate from jumping.
    """
    if run.config.model.groups == "auto":
        run = dataclasses.replace(
            run, config=with_groups(run.config, stored.config.model.named_groups)
        )
    old, new = stored.config.train, run.config.train
    if "train.warmup" not in run.given:
        new = dataclasses.replace(new, warmup=old.warmup)
    if inherits_precision := new.precision == "auto":
        new = dataclasses.replace(new, precision=old.precision)
    saved = max(RunFolder(run.folder).saved_steps(), default=0)
    planned = stored.planned_steps or old.steps
    # The pivot phase moves to a new end, unless the run is already past that start. A run that
    # asked for the phase, and is cut short, keeps it where it was.
    is_longer = new.steps > max(planned, old.steps)
    replans = (
        (is_longer or (new.steps != old.steps and new.bridge == "auto"))
        and not new.back_translate_every
        and may_pivot(dataclasses.replace(old, steps=planned))
        and may_pivot(new)
        and pivot_start(new) >= saved
    )
    # A run that was ended at its saved step never followed the decay of that shorter length.
    followed = dataclasses.replace(old, steps=stored.ended_from or old.steps)
    return dataclasses.replace(
        run,
        config=dataclasses.replace(run.config, train=new),
        data_version=stored.data_version,
        rewarm=rewarm_for(followed, new, saved, stored.rewarm),
        lengthened_at=saved if saved and new.steps > old.steps else None,
        planned_steps=None if replans or new.steps == planned else planned,
        ended_from=followed.steps if new.steps == saved < followed.steps else None,
        scaled=dict(stored.scaled),
        inherits_precision=inherits_precision,
    )


def languages_on_base(tree: Tree, old: Sequence[str]) -> tuple[str, ...]:
    """Return the `languages` of a config whose base model has the languages `old`.

    A config that names no partner among the base's languages gets them all.
    """
    codes = convert(tuple[str, ...], tree.get("languages"), "languages")
    has_partner = len(codes) > 1 and set(codes) & set(old)
    return tuple(codes if has_partner else dict.fromkeys([*old, *codes]))


def _defaults_from(base: StoredModel) -> Tree:
    """Return the base model's settings, which take the place of the usual defaults."""
    manifest = base.manifest
    return {
        "model": dataclasses.asdict(manifest.model),
        "decode": dataclasses.asdict(manifest.decode),
        "data": {"vocab_size": manifest.vocab_size, "vocab_type": manifest.vocab_type},
    }


def _on_base(action: Action | None, tree: Tree, base: StoredModel, kept: Tree) -> RunConfig:
    """Build the config of a run that starts from a base model, and infer a missing action.

    `kept` has the defaults of the run that is being resumed.
    """
    tree["languages"] = languages_on_base(tree, base.manifest.languages)
    defaults = overlay(_defaults_from(base), kept)
    config = build_config(tree, defaults)
    if action is None:
        # An imported model's languages cannot be given the half that they lack.
        origin = base.manifest.origin
        imported = (*origin.sources, *origin.targets) if origin else ()
        complete = set(config.languages) <= (base.sources & base.targets).union(imported)
        action = "finetune" if complete or _fine_tuning_settings(config) else "add-language"
    if action == "finetune" and not config.train.tunes_adapters:  # adapters take the full rate
        # A rate that the user gives is laid over this one.
        lower_rate = {"train": {"learning_rate": config.train.learning_rate * _FINETUNE_RATE}}
        config = build_config(tree, overlay(defaults, lower_rate))
    run = RunConfig(action, with_base_groups(config, base.manifest), base)
    check_codes(run.languages)
    for corpus in (*config.data.valid, *config.data.test):
        for code in corpus.named_languages:
            require_known(code, run.languages)
    _check_against_base(run, base)
    return run


def require_extensible(architecture: Architecture) -> None:
    """Raise an error unless a language can be added without changing the others."""
    if not architecture.extensible:
        raise RaymtError(
            "In this model every language uses the same encoder, decoder and tags, so a language "
            "cannot be added without changing all the others. It must be retrained: run `raymt "
            "train` with all the languages. A modular, pairwise or cpg model can be extended."
        )


def _check_against_base(run: RunConfig, base: StoredModel) -> None:
    """Refuse settings that contradict the base model, or an output that would overwrite it."""
    for name, value in dataclasses.asdict(run.config.model).items():
        if name in FIXED_BY_A_BASE and value != (fixed := getattr(base.manifest.model, name)):
            raise RaymtError(
                f"model.{name} is {value}, but the base model's is {fixed}. The model's settings "
                "come from the base: remove this one."
            )
    given = mirror(run.config.base or "")
    home = given.parent.parent if is_checkpoint(given) else base.run or base.folder
    if is_uri(run.config.base) and not is_checkpoint(given):
        home = given
    output, home = run.folder.resolve(), home.resolve()
    if output.is_relative_to(home) or home.is_relative_to(output):
        raise RaymtError(
            f"The output {output} overlaps the base {home}, which is never written to. Set "
            "`output` to a folder of its own."
        )
    if run.action == "add-language":
        require_extensible(base.architecture)
    new = [code for code in run.config.languages if code not in base.manifest.languages]
    if run.action == "finetune" and new:
        if (own := resolve_language(new[0], base.languages)) in base.languages:
            raise RaymtError(f"The base model has no '{new[0]}'. Write {own} in `languages`.")
        raise RaymtError(f"The base model has no '{new[0]}'. Add it with `raymt add-language`.")
