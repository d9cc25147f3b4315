"""Turn a config file or mapping, and `key=value` overrides, into checked settings.

The steps are: merge the included files, apply the overrides, resolve `${...}`, add the preset's
defaults, and convert each value to its setting's type.
"""

import dataclasses
import typing
from collections.abc import Sequence
from pathlib import Path

from raymt.config.convert import build, convert
from raymt.config.presets import CHOOSING_KEYS, PRESET_KEYS, SCALED_KEYS, preset_defaults
from raymt.config.schema import Config, ModelSettings, TrainSettings
from raymt.config.sources import (
    ConfigFile,
    ConfigSource,
    anchor,
    anchored_copy,
    apply_override,
    may_set_root,
    read_config_file,
    sets_root,
)
from raymt.config.trees import (
    MISSING,
    Place,
    Tree,
    flatten,
    leaves,
    map_leaves,
    overlay,
    section,
    unflatten,
    withhold_settings,
)
from raymt.errors import RaymtError, without_secrets

# A tree that has this key is already resolved, as the runs of a study are. The key's value gives
# the settings that came from the environment, in their unresolved form.
RESOLVED = "_resolved"

_MAX_WARMUP_SHARE = 0.2
_UNKNOWN = "???"  # OmegaConf's mark for a missing value


def read_tree(source: ConfigSource, overrides: Sequence[str] = ()) -> Tree:
    """Return the user's own settings, merged and resolved, with absolute paths and no defaults."""
    overrides = [overrides] if isinstance(overrides, str) else overrides
    files = read_config_file(source).layers
    for key in ("runs", "sweep", "seeds"):
        if any(key in file.tree for file in files):
            raise RaymtError(
                f"This config has `{key}`, so it is a study. Give it to `raymt study`."
            )
    if RESOLVED in files[-1].tree and not overrides:
        tree = files[-1].tree
    else:
        tree = resolved(_merged(files, overrides))
    withhold_settings(tree, from_environment(tree))
    return tree


def _merged(files: Sequence[ConfigFile], overrides: Sequence[str]) -> Tree:
    """Merge the files and then the overrides, with each one's paths made absolute."""

    def merge(trees: Sequence[Tree], rooted: bool) -> Tree:
        merged: Tree = {}
        for file, tree in zip(files, trees, strict=True):
            merged = overlay(merged, anchored_copy(tree, file.folder, not rooted))
        for override in overrides:
            apply_override(merged, override)
        anchor(merged, Path.cwd(), with_corpora=True)
        return merged

    trees = [file.tree for file in files]
    rooted = sets_root(trees, overrides)
    merged = merge(trees, rooted)
    if rooted and root_is_emptied(merged, overrides):
        return merge(list(map(without_root, trees)), False)
    return merged


def root_is_emptied(merged: Tree, overrides: Sequence[str]) -> bool:
    """Return whether a later file or the environment has emptied a data.root that a file gave.

    Each corpus then lies beside its file.
    """
    if any(map(may_set_root, overrides)):
        return False
    return not section(resolved(merged, only=[("data", "root")]), "data").get("root")


def without_root(tree: Tree) -> Tree:
    return overlay(tree, {"data": {"root": None}}) if section(tree, "data") else tree


def resolved(tree: Tree, only: Sequence[Place] = ((),)) -> Tree:
    """Resolve the `${...}` of a merged tree, or only those in some places, and mark it RESOLVED."""
    for place, value in leaves(tree):
        if value is MISSING and any(place[: len(start)] == start for start in only):
            key = ".".join(map(str, place))
            raise RaymtError(f"The setting '{key}' is missing: it is still ???. Give it a value.")
    if not any("${" in str(value) for _, value in leaves(tree)):
        return tree
    from raymt.config.interpolation import interpolate  # so that other configs need no OmegaConf

    choices = [("base",), *(("model", name) for name in CHOOSING_KEYS)]
    chosen, shown = interpolate(tree, _referable_defaults({}), choices)
    _withhold_environment(chosen, shown)  # the preset's errors quote these values
    real, shown = interpolate(tree, _referable_defaults(chosen), only)
    return real | {RESOLVED: _withhold_environment(real, shown)}


def _withhold_environment(real: Tree, shown: Tree) -> Tree:
    """Keep the settings that differ from `shown` out of messages, and return their shown form."""
    values = flatten(real)
    withheld = {key: text for key, text in flatten(shown).items() if text != values.get(key)}
    safe: Tree = map_leaves(withheld, lambda _, x: without_secrets(x) if isinstance(x, str) else x)
    withhold_settings(real, safe)
    return safe


def from_environment(tree: Tree) -> Tree:
    """Return the settings that came from the environment, by dotted key and unresolved."""
    return section(tree, RESOLVED)


def _referable_defaults(tree: Tree) -> Tree:
    """Return what `${section.key}` gives for each setting that the config leaves out."""
    defaults = {
        f"{name}.{field.name}": field.default
        for name, kind in typing.get_type_hints(Config).items()
        if dataclasses.is_dataclass(kind)
        for field in dataclasses.fields(kind)
    } | flatten(_preset(section(tree, "model")))
    unknown = ["train.warmup", *["train.steps"] * ("tokens" in tree)]  # they follow from others
    if defaults["model.recipe"] == "fast":
        unknown += SCALED_KEYS
    if tree.get("base"):  # which decides the preset, and has not been opened yet
        unknown += [*PRESET_KEYS, "model.", "decode."]
    known = (str, int, float)
    return unflatten(
        {
            key: value
            if isinstance(value, known) and not key.startswith(tuple(unknown))
            else _UNKNOWN
            for key, value in defaults.items()
        }
    )


def build_config(tree: Tree, defaults: Tree | None = None) -> Config:
    """Check the user's settings. They win over `defaults`, and those over the preset."""
    tree = {key: value for key, value in tree.items() if value is not None and key != RESOLVED}
    given = overlay(defaults or {}, tree)
    if "data" not in tree:
        given.pop("data", None)
    config = build(Config, overlay(_preset(section(given, "model")), given))
    if "warmup" in section(tree, "train"):
        return config
    return dataclasses.replace(config, train=fit_warmup(config.train))


def _preset(model: Tree) -> Tree:
    hints = typing.get_type_hints(ModelSettings)
    chosen = {
        name: convert(hints[name], model[name], f"model.{name}")
        for name in CHOOSING_KEYS
        if name in model
    }
    return preset_defaults(chosen)


def fit_warmup(train: TrainSettings) -> TrainSettings:
    """Shorten a preset's warm-up so that it cannot take up most of a short run."""
    warmup = min(train.warmup, int(train.steps * _MAX_WARMUP_SHARE))
    return dataclasses.replace(train, warmup=warmup)
