"""Settings as trees of plain values, which is how they are written, merged and stored."""

import dataclasses
import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from raymt.config.schema import Config
from raymt.errors import withhold, withhold_setting, without_secrets

Tree = dict[str, Any]
Place = tuple[Any, ...]  # the keys and list indexes that lead to a value

_VARIABLE = re.compile(r"oc\.env\s*:\W*(\w+)")

MISSING = ...  # stands for a DictConfig's `???`, a value that an override must give


class Deferred(str):
    """A path with `${...}` in it, which can be made absolute only once that is resolved."""

    then: Callable[[Any], Any]  # makes the resolved value absolute


def overlay(under: Tree, over: Tree) -> Tree:
    """Merge two trees. Sections are merged key by key; any other value of `over` replaces."""
    merged = dict(under)
    for key, value in over.items():
        both_sections = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = overlay(merged[key], value) if both_sections else value
    return merged


def section(tree: Any, name: str) -> Tree:
    """Return a section of an unchecked tree, or an empty one if it is missing or no section."""
    found = tree.get(name) if isinstance(tree, dict) else None
    return found if isinstance(found, dict) else {}


def flatten(tree: Tree, prefix: str = "") -> Tree:
    """Return the settings by their dotted keys, such as `train.steps`. Lists stay whole."""
    flat: Tree = {}
    for key, value in tree.items():
        nested = isinstance(value, dict)
        flat |= flatten(value, f"{prefix}{key}.") if nested else {f"{prefix}{key}": value}
    return flat


def unflatten(flat: Tree) -> Tree:
    """Return the tree that `flatten` was given."""
    tree: Tree = {}
    for key, value in flat.items():
        for name in reversed(key.split(".")):
            value = {name: value}
        tree = overlay(tree, value)
    return tree


def leaves(value: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    """Yield every value that is neither a section nor a list, with its place."""
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, (*place, key))
    else:
        yield place, value


def map_leaves(value: Any, change: Callable[[Place, Any], Any], place: Place = ()) -> Any:
    """Return a copy of a tree, with `change(place, leaf)` for each leaf. Tuples become lists."""
    if isinstance(value, Mapping):
        return {key: map_leaves(item, change, (*place, key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_leaves(item, change, (*place, i)) for i, item in enumerate(value)]
    return change(place, value)


def plain(value: Any) -> Any:
    """Return a copy made of dicts, lists and scalars, with paths as text."""
    return map_leaves(value, lambda _, x: os.fspath(x) if isinstance(x, os.PathLike) else x)


def withhold_variables(written: object) -> None:
    """Keep out of messages the value of each `${oc.env:NAME}` that a value or a tree mentions."""
    for name in _VARIABLE.findall(str(written)):
        withhold(os.environ.get(name, ""), f"${{oc.env:{name}}}")


def withhold_settings(tree: Tree, unresolved: Tree) -> None:
    """Keep the environment's values out of messages about the settings in `unresolved`.

    `tree` has the resolved settings, and `unresolved` the text of some, by dotted key.
    """
    withhold_variables(unresolved)
    settings = flatten(tree)
    for key, text in unresolved.items():
        for name in _VARIABLE.findall(str(text)):
            for path, setting in leaves(settings.get(key)):
                full_key = key + "".join(f"[{x}]" if isinstance(x, int) else f".{x}" for x in path)
                value, stand_in = os.environ.get(name, ""), f"${{oc.env:{name}}}"
                withhold_setting(full_key, str(setting), value, stand_in)


def to_tree(config: Config) -> Tree:
    """Return plain values that load back as the same settings, less any tracking password."""
    tree: Tree = plain(dataclasses.asdict(config))
    if config.tracking.uri:
        tree["tracking"]["uri"] = without_secrets(config.tracking.uri)
    return tree


def path_parts(path: str) -> list[str]:
    """Split a path at its slashes, except for those inside a `${...}`."""
    return re.split(r"/(?![^{]*\})", path)
