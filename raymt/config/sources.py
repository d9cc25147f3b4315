"""Read a config and the files that it includes, and apply `key=value` overrides.

A relative path means a place beside the file that it was written in, or in the working directory
if it was given on the command line. So paths are made absolute before anything is merged.
"""

import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from raymt.buckets.uris import checked_uri, is_uri
from raymt.config.addresses import is_address
from raymt.config.convert import convert
from raymt.config.schema import CORPUS_LISTS
from raymt.config.trees import (
    Deferred,
    Tree,
    map_leaves,
    overlay,
    plain,
    section,
    withhold_variables,
)
from raymt.errors import RaymtError
from raymt.files import absolute, require_local

# A file's path, or a mapping of the same shape, such as a dict or OmegaConf's DictConfig.
ConfigSource = str | os.PathLike[str] | Mapping[str, Any]

MAX_INCLUDED_FILES = 100

_ONE_INTERPOLATION = re.compile(r"\$\{[^{}]*(\{[^{}]*\}[^{}]*)*\}")
_OTHER_CORPUS = re.compile(r"\$\{data\.\w+(\.\d+|\[\d+\])\}")  # as in `valid: ["${data.test.0}"]`


@dataclass(frozen=True, eq=False)
class ConfigFile:
    """One file's own settings, as they were written."""

    tree: Tree
    folder: Path  # which its paths are relative to
    included: tuple["ConfigFile", ...]  # all that it includes, directly or not, in merging order

    @property
    def layers(self) -> tuple["ConfigFile", ...]:
        """The files to merge, in order. A later one's settings win."""
        return (*self.included, self)


def read_config_file(source: ConfigSource, seen: dict[str, Any] | None = None) -> ConfigFile:
    """Read a config with its includes. A file that is included twice counts the first time.

    `seen` has each included file by its path, and None for those that are still being read.
    """
    seen = {} if seen is None else seen
    tree, folder = read_source(source)
    if "${" in str(tree.get("include")):
        from raymt.config.interpolation import interpolate

        # By itself, since the other settings are not final until the files are merged.
        withhold_variables(tree["include"])
        tree |= interpolate({"include": tree["include"]}, {})[0]
    included: list[ConfigFile] = []
    for name in convert(tuple[str, ...], tree.pop("include", None), "include"):
        require_local(name)
        path = os.path.realpath(given := _absolute(name, folder))
        if path not in seen and len(seen) < MAX_INCLUDED_FILES:
            seen[path] = None
            seen[path] = read_config_file(given, seen)
        if seen.get(path) is None:
            raise RaymtError(
                f"{path} includes itself, or the config includes more than {MAX_INCLUDED_FILES} "
                "files. Take it out of `include`."
            )
        included += seen[path].layers
    return ConfigFile(tree, folder, tuple(dict.fromkeys(included)))


def read_source(source: ConfigSource) -> tuple[Tree, Path]:
    """Return the settings as they were written, and the folder that their paths are relative to.

    The imports are late, so that a plain mapping needs neither PyYAML nor OmegaConf.
    """
    if isinstance(source, Mapping):
        if "omegaconf" in sys.modules:
            source = _without_omegaconf(source)
        return plain(source), Path.cwd()
    from raymt.config.yaml_parser import read_yaml

    path = absolute(source)
    if not isinstance(tree := read_yaml(path), dict):
        raise RaymtError(
            f"{path} holds no settings. A config needs `languages`, `output` and `data.train`."
        )
    return tree, path.parent


def _without_omegaconf(value: Any) -> Any:
    from omegaconf import DictConfig, ListConfig

    from raymt.config.interpolation import from_omegaconf

    if isinstance(value, DictConfig | ListConfig):
        return from_omegaconf(value)
    if isinstance(value, Mapping):
        return {key: _without_omegaconf(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_without_omegaconf, value))
    return value


def anchored_copy(tree: Tree, folder: Path, with_corpora: bool) -> Tree:
    """Return a copy of a file's settings with absolute paths; see `anchor`."""
    copy: Tree = map_leaves(tree, lambda _, value: value)
    anchor(copy, folder, with_corpora)
    return copy


def anchor(tree: Tree, folder: Path, with_corpora: bool) -> None:
    """Make a tree's paths absolute, in place.

    The corpora's paths stay as they are if the tree has a `data.root`, or without `with_corpora`,
    which says that another file or an override will give one.
    """

    def fix(settings: Tree, key: str) -> None:
        if key in settings:
            settings[key] = anchored(settings[key], folder)

    data, tracking = section(tree, "data"), section(tree, "tracking")
    fix(tree, "output")
    if "base" in tree:
        tree["base"] = _now_or_later(partial(_absolute_model, folder=folder), tree["base"])
    fix(section(tree, "cluster"), "scratch")
    fix(data, "root")
    fix(data, "cache")
    if "uri" in tracking:
        tracking["uri"] = _now_or_later(partial(_absolute_uri, folder=folder), tracking["uri"])
    for name in CORPUS_LISTS:
        beside_file = with_corpora and not data.get("root")
        if isinstance(data.get(name), str) and _ONE_INTERPOLATION.fullmatch(data[name]):
            if beside_file:  # it may give a path, a list of corpora or null
                fix(data, name)
            continue
        if data.get(name) is None:
            continue
        entries = data[name] if isinstance(data[name], list) else [data[name]]
        data[name] = [
            {"path": entry}
            if isinstance(entry, str) and not _OTHER_CORPUS.fullmatch(entry)
            else entry
            for entry in entries
        ]
        for entry in data[name]:
            if beside_file and isinstance(entry, dict):
                fix(entry, "path")
                if isinstance(references := entry.get("references"), str):
                    split = partial(_absolute_list, folder=folder)
                    entry["references"] = _now_or_later(split, references)
                fix(entry, "references")


def anchored(path: Any, folder: Path) -> Any:
    """Return a path, or a list of them, made absolute. The checks refuse anything else later."""
    if isinstance(path, list):
        return [anchored(item, folder) for item in path]
    return _now_or_later(partial(_absolute, folder=folder), path)


def _now_or_later(make_absolute: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, Deferred):
        return value
    if not (isinstance(value, str) and "${" in value):
        return make_absolute(value)
    deferred = Deferred(value)
    deferred.then = make_absolute
    return deferred


def _absolute(path: Any, folder: Path) -> Any:
    if isinstance(path, list):
        return [_absolute(item, folder) for item in path]
    if not isinstance(path, str) or not path.strip():
        return path
    if is_uri(path):
        return checked_uri(path)
    require_local(path)
    return os.path.abspath(folder / os.path.expanduser(path))


def _absolute_model(model: Any, folder: Path) -> Any:
    return model if is_address(model) else _absolute(model, folder)


def _absolute_list(paths: Any, folder: Path) -> Any:
    return _absolute(list(convert(tuple[str, ...], paths, "references")), folder)


def _absolute_uri(uri: Any, folder: Path) -> Any:
    if isinstance(uri, str) and uri.startswith("sqlite:///"):
        return f"sqlite:///{_absolute(uri.removeprefix('sqlite:///'), folder)}"
    return uri


def may_set_root(override: str) -> bool:
    return override.startswith(("data=", "data.root="))


def sets_root(trees: Sequence[Tree], overrides: Sequence[str]) -> bool:
    """Return whether any of the trees or overrides gives a `data.root`."""
    trial: Tree = {}
    for override in filter(may_set_root, overrides):
        apply_override(trial, override)
    return any(section(tree, "data").get("root") for tree in (*trees, trial))


def apply_override(tree: Tree, override: str) -> None:
    """Apply one `key=value`, in place. The key may index a list, as in data.train.0.weight."""
    from raymt.config.yaml_parser import parse_yaml

    key, equals, text = override.partition("=")
    if not equals or not key:
        raise RaymtError(
            f"'{override}' is not an override. Write key=value, as in train.steps=500."
        )
    structured = text.startswith(("[", '"', "'")) or re.match(r"\{\s*[\w-]+:", text)
    parsed = structured or text in ("", "null")
    value = parse_yaml(text, f"The override {key}") if parsed else text
    *parents, last = re.sub(r"\[(\d+)\]", r".\1", key).split(".")
    node: Any = tree
    for name in parents:
        index = _key_in(node, name, key)
        if isinstance(node, dict) and node.get(name) is None:
            node[name] = {}
        node = node[index]
    index = _key_in(node, last, key)
    if isinstance(value, dict) and isinstance(node, dict) and isinstance(node.get(last), dict):
        value = overlay(node[last], value)
    node[index] = value


def _key_in(node: Any, name: str, key: str) -> Any:
    if isinstance(node, dict):
        return name
    if isinstance(node, list) and name.isdecimal() and int(name) < len(node):
        return int(name)
    raise RaymtError(
        f"Cannot set {key}: the config has no place for '{name}' there. Check the key."
    )
