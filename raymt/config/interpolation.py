"""Resolve `${train.seed}` and `${oc.env:NAME}` in a config, through OmegaConf.

The config is resolved a second time with the environment left out, which gives the form that goes
to logs and MLflow.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import InterpolationToMissingValueError, OmegaConfBaseException

from raymt.config.trees import (
    MISSING,
    Deferred,
    Place,
    Tree,
    leaves,
    map_leaves,
    overlay,
    plain,
    withhold_variables,
)
from raymt.errors import RaymtError

MAX_INTERPOLATIONS = 1000  # values in a config that have one
MAX_RESULT = 100_000  # characters that one value may expand to

# Stand-ins for a `$` that OmegaConf must not see: in plain text, and in an unresolved ${oc.env:X}.
_PLAIN, _WITHHELD = "\ue000", "\ue001"
_REFERENCE = re.compile(r"\$\{\s*(\.*)([\w.\[\]-]+)\s*\}")


def interpolate(tree: Tree, defaults: Tree, only: Sequence[Place] = ((),)) -> tuple[Tree, Tree]:
    """Return the tree with its interpolations resolved, and again with the environment's left in.

    A reference to a setting that the tree lacks gets its value from `defaults`. Values outside
    the places in `only` are left as they are.
    """
    written = {key: value for key, value in tree.items() if value is not None}
    values = _Values(overlay(defaults, written))

    def resolved(form: int, place: Place, value: Any) -> Any:
        wanted = any(place[: len(start)] == start for start in only)
        return values.resolve(place)[form] if wanted and _has_braces(value) else value

    return map_leaves(tree, partial(resolved, 0)), map_leaves(tree, partial(resolved, 1))


def escaped(tree: Tree) -> Tree:
    """Return resolved settings in a form that loads back unchanged, even if a path holds `${`."""

    def escape(_: Place, value: Any) -> Any:
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value

    result: Tree = map_leaves(tree, escape)
    return result


def from_omegaconf(config: DictConfig | ListConfig) -> Any:
    """Return a DictConfig's settings as plain values, with its interpolations still to resolve.

    If it is one section of a larger config, as under Hydra, the references that lead out of the
    section are resolved here. The others wait, so that they see raymt's overrides.
    """
    section: Place = ()
    root: Any = config
    while (parent := root._get_parent()) is not None:
        section, root = (root._key(), *section), parent
    tree, outer = (plain(OmegaConf.to_container(c, enum_to_str=True)) for c in (config, root))
    if section:  # a copy still knows its parent, which has the section as it was
        tree = map_leaves(tree, partial(_localised, _with(outer, section, tree), section), section)
    return _as_raymt_reads_it(tree, section[-1] if section else None)


def _localised(outer: Tree, section: Place, place: Place, text: Any) -> Any:
    """Return a section's value in a form that no longer needs the config around the section."""
    for start, span in reversed(list(_spans(text))) if _has_braces(text) else ():
        targets = _targets(span.replace("oc.select:", ""), place)
        value: Any = span.replace(f"${{{_name(section)}.", "${")
        if any(t[: len(section)] != section and _exists(t, outer) for t in targets):
            trees = interpolate(_with(outer, place, span), {}, only=[place])
            value, shown = (_node(tree, place) for tree in trees)
            with suppress(RaymtError):  # ${oc.env:X} is kept, if it gives the same by itself
                value = shown if interpolate({"x": shown}, {})[0]["x"] == value else value
            withhold_variables(shown)
        if span == text:
            return value
        text = f"{text[:start]}{value}{text[start + len(span) :]}"
    return text


def _with(tree: Any, place: Place, value: Any) -> Any:
    """Return a copy of a tree that has `value` at a place."""
    if not place:
        return value
    copy = tree.copy()
    copy[place[0]] = _with(copy[place[0]] if place[1:] else None, place[1:], value)
    return copy


def _as_raymt_reads_it(value: Any, key: Any = None) -> Any:
    """Undo OmegaConf's reading of the language `no` as False, and mark its `???` as MISSING."""
    if isinstance(value, dict):
        return {"no" if k is False else k: _as_raymt_reads_it(v, k) for k, v in value.items()}
    if isinstance(value, list):
        return [_as_raymt_reads_it(item, key) for item in value]
    if value is False and key == "languages":
        return "no"
    return MISSING if value == "???" else value


class _Values:
    """Resolves one value at a time, after those that it refers to.

    Each result is written back. So a reference to a path gets the absolute path, and a config
    that would expand without bound is refused early.
    """

    def __init__(self, tree: Tree) -> None:
        self._waiting = {place: text for place, text in leaves(tree) if _has_braces(text)}
        self._done: dict[Place, tuple[Any, Any]] = {}
        if len(self._waiting) > MAX_INTERPOLATIONS:
            raise RaymtError(
                f"The config has more than {MAX_INTERPOLATIONS:,} values with `${{`. Write some "
                "of them out."
            )
        try:
            self._real = _create_config(tree)
            self._shown = _create_config(map_leaves(tree, _hide_variables))
        except OmegaConfBaseException as error:
            raise _refusal(str(error.full_key), error) from None

    def resolve(self, place: Place) -> tuple[Any, Any]:
        """Return a value, and its form for logs."""
        if place not in self._done:
            try:
                self._settle(place)
            except (OmegaConfBaseException, RecursionError) as error:
                raise _refusal(_name(place), error) from None
        return self._done[place]

    def _settle(self, place: Place) -> None:
        text = self._waiting.pop(place)
        for target in _targets(re.sub(r"oc\.select:([^,}]*),?", r"\1}", text), place):
            for other in list(self._waiting):
                if other in self._waiting and _overlap(other, target):
                    self._settle(other)
        value = _replaced(_at(self._real, place), _PLAIN, "$")
        if len(str(value)) > MAX_RESULT:
            raise RaymtError(
                f"{_name(place)} expands to over {MAX_RESULT:,} characters. Write its value out."
            )
        value = text.then(value) if isinstance(text, Deferred) else value
        try:
            shown = _at(self._shown, place)
        except OmegaConfBaseException:  # a resolver or a key needs the environment's real value
            shown = text.replace("$", _WITHHELD)
        hidden = _replaced(value, "$", _PLAIN)
        if not any(_WITHHELD in str(leaf) for _, leaf in leaves(shown)):
            shown = hidden
        for config, result in ((self._real, hidden), (self._shown, shown)):
            _node(config, place[:-1])[place[-1]] = result
        self._done[place] = value, _replaced(_replaced(shown, _WITHHELD, "$"), _PLAIN, "$")


def _create_config(tree: Tree) -> DictConfig:
    values = map_leaves(tree, lambda _, x: str(x) if isinstance(x, Deferred) else x)
    return DictConfig(values, flags={"allow_objects": True})


def _hide_variables(_: Place, value: Any) -> Any:
    """Return a value in which OmegaConf does not see the interpolations that use `oc.env`."""
    for _start, span in list(_spans(value)) if _has_braces(value) else ():
        if "oc.env" in span:
            value = value.replace(span, span.replace("$", _WITHHELD))
    return value


def _has_braces(value: Any) -> bool:
    return isinstance(value, str) and "${" in value


def _spans(text: str) -> Iterator[tuple[int, str]]:
    """Yield each outermost `${...}` of a text, with its position."""
    depth = start = 0
    for mark in re.finditer(r"\$?\{|\}", text):
        if depth or mark[0] == "${":
            start = start if depth else mark.start()
            depth += -1 if mark[0] == "}" else 1
            if not depth:
                yield start, text[start : mark.end()]


def _targets(text: str, place: Place) -> Iterator[Place]:
    """Yield the places that a value refers to. Leading dots count upwards from its own place."""
    for dots, key in _REFERENCE.findall(text):
        yield (*(place[: -len(dots)] if dots else ()), *re.findall(r"[\w-]+", key))


def _exists(target: Place, node: Any) -> bool:
    for name in map(str, target):
        if isinstance(node, list):
            node = {str(index): item for index, item in enumerate(node)}
        if not isinstance(node, dict) or name not in node:
            return _has_braces(node)  # which may resolve to a section
        node = node[name]
    return bool(target)


def _overlap(first: Place, second: Place) -> bool:
    return all(str(a) == str(b) for a, b in zip(first, second, strict=False))


def _node(container: Any, place: Place) -> Any:
    for name in place:
        container = container[name]
    return container


def _at(container: Any, place: Place) -> Any:
    value = _node(container, place)
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value


def _replaced(value: Any, old: str, new: str) -> Any:
    return map_leaves(value, lambda _, x: x.replace(old, new) if isinstance(x, str) else x)


def _name(place: Place) -> str:
    return ".".join(map(str, place))


def _refusal(key: str, error: Exception) -> RaymtError:
    cause = str(error).partition("\n")[0].rstrip(".")
    if unset := re.search(r"Environment variable '(.*)' not found", cause):
        return RaymtError(
            f"{key} needs the environment variable {unset[1]}, which is not set. Set it, or give "
            f"a default, as in ${{oc.env:{unset[1]},VALUE}}."
        )
    if unknown := re.search(r"Interpolation key '(.*)' not found", cause):
        return RaymtError(
            f"{key} refers to ${{{unknown[1]}}}, which is not a setting. Correct the key, write "
            "${oc.env:NAME} for an environment variable, or put a backslash before the $ to keep "
            "it as text."
        )
    if isinstance(error, InterpolationToMissingValueError):
        return RaymtError(
            f"{key} refers to a setting whose value is not known yet ({cause.rpartition(' ')[2]}). "
            "Give that setting in the config."
        )
    if isinstance(error, RecursionError) or re.search("Recursive|parent node", cause):
        return RaymtError(
            f"{key} refers to itself, or through too many other settings. Write a value out."
        )
    return RaymtError(
        f"Cannot resolve {key}: {cause}. Write an interpolation as in ${{train.seed}} or "
        "${oc.env:NAME}, or put a backslash before the $ to keep it as text."
    )
