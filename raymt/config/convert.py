"""Turn a tree of plain values into the settings' dataclasses, by their type annotations.

YAML scalars arrive as text, so it is a setting's type that decides whether `no` is a language or
false. This is not left to pydantic or OmegaConf, because a stored model's settings are read here
too, and translating must not need either.
"""

import dataclasses
import math
import numbers
import os
import types
import typing
from collections.abc import Mapping
from typing import Any, Literal

from raymt.config.schema import Corpus, DecodeSettings
from raymt.errors import RaymtError, suggest

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_WANTED = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


def build[T](kind: type[T], tree: Any, key: str = "") -> T:
    """Build a dataclass from a section. `key` is the section's name, for messages."""
    if kind is Corpus and isinstance(tree, str | os.PathLike):
        tree = {"path": tree}
    if tree is None:
        tree = {}
    if not isinstance(tree, Mapping):
        raise RaymtError(f"{key} must be a section of `name: value` settings, not {_show(tree)}.")
    hints = typing.get_type_hints(kind)
    prefix = f"{key}." if key else ""
    for name in tree:
        if name not in hints:
            raise RaymtError(f"Unknown setting '{prefix}{name}'. {_hint(str(name), hints)}")
    for item in dataclasses.fields(kind):  # type: ignore[arg-type]
        required = item.default is item.default_factory is dataclasses.MISSING
        if required and tree.get(item.name) is None:
            missing = "data.train" if item.name == "data" else prefix + item.name
            raise RaymtError(f"The setting '{missing}' is missing. Add it to the config.")
    return kind(**{name: convert(hints[name], tree[name], prefix + name) for name in tree})


def decoding(defaults: DecodeSettings, **changes: Any) -> DecodeSettings:
    """Return a model's decoding settings, with the caller's changes that are not None."""
    given = {name: value for name, value in changes.items() if value is not None}
    return build(DecodeSettings, dataclasses.asdict(defaults) | given)


def convert(kind: Any, value: Any, key: str) -> Any:
    """Convert one value to the type `kind`, or raise an error that names the setting `key`."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        first, second = arguments
        if second is types.NoneType:
            return None if value is None else convert(first, value, key)
        if first is str:  # one text, or one for each language
            several = isinstance(value, Mapping) or (isinstance(value, str) and "=" in value)
            return convert(second if several else first, value, key)
        if value in (words := typing.get_args(first)):
            return value
        try:
            return convert(second, value, key)
        except RaymtError as error:
            either = f"{key} must be {' or '.join(words)}, or "
            raise RaymtError(str(error).replace(f"{key} must be ", either, 1)) from None
    if origin is Literal:
        if value not in arguments:
            raise RaymtError(f"{key} cannot be {_show(value)}. {suggest(str(value), arguments)}")
        return value
    if origin is tuple:
        items = _items(value, split=not dataclasses.is_dataclass(arguments[0]))
        return tuple(convert(arguments[0], item, f"{key}[{i}]") for i, item in enumerate(items))
    if origin is dict:
        pairs = _pairs(value, key, lists=typing.get_origin(arguments[1]) is tuple).items()
        return {convert(str, k, key): convert(arguments[1], v, f"{key}.{k}") for k, v in pairs}
    if dataclasses.is_dataclass(kind):
        return build(typing.cast(type, kind), value, key)
    try:
        return _scalar(kind, value)
    except (ValueError, KeyError, OverflowError):
        raise RaymtError(f"{key} must be {_WANTED[kind]}, not {_show(value)}.") from None


def _items(value: Any, split: bool) -> list[Any]:
    """Return a value as a list. A lone item is a list of one, and `en,de` a list of two."""
    if isinstance(value, list | tuple):
        return list(value)
    if split and isinstance(value, str):
        return [part.strip() for part in value.split(",")]
    return [] if value is None else [value]


def _pairs(value: Any, key: str, lists: bool) -> Mapping[Any, Any]:
    """Return a value as a mapping. Unless it holds `lists`, it may be written `en=1,de=3`."""
    if lists and not isinstance(value, Mapping | None):
        raise RaymtError(
            f"{key} must be named lists, not {_show(value)}. Write {{sorbian: [hsb, dsb]}} in a "
            f"config, or {key}.sorbian=hsb,dsb as an override."
        )
    if isinstance(value, str) and all("=" in part for part in value.split(",")):
        return {k.strip(): v.strip() for k, v in (part.split("=", 1) for part in value.split(","))}
    if not isinstance(value, Mapping | None):
        raise RaymtError(
            f"{key} must give a value for each language, as in {{en: a, de: b}} or en=a,de=b, not "
            f"{_show(value)}."
        )
    return value or {}


def _scalar(kind: type, value: Any) -> Any:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if not isinstance(value, str | numbers.Real):
        raise ValueError
    if kind is bool:
        return _BOOLEANS[str(value).lower()]
    if isinstance(value, bool):
        raise ValueError
    if kind is str:
        if not str(value).strip() or "\0" in str(value):
            raise ValueError
        return str(value)
    number = float(value)
    if not math.isfinite(number) or (kind is int and (number % 1 or abs(number) > 2**53)):
        raise ValueError
    return kind(number)


def _hint(name: str, hints: Mapping[str, Any]) -> str:
    """Suggest the setting that was meant: the same name in another section, or a near spelling."""
    for section, kind in hints.items():
        if dataclasses.is_dataclass(kind) and name in typing.get_type_hints(kind):
            return f"Did you mean '{section}.{name}'?"
    return suggest(name, hints)


def _show(value: Any) -> str:
    if isinstance(value, Mapping | list):
        return "a section" if isinstance(value, Mapping) else "a list"
    return "empty" if value in (None, "") else repr(value)[:80]
