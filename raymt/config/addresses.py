"""Parse the `models:/` addresses of MLflow's registry, which may stand for a model's path."""

import os
import re
from dataclasses import dataclass

from raymt.errors import RaymtError

_SCHEME = "models:/"
_ADDRESS = re.compile(r"([^/:]+)@([\w-]+)|([^/:]+)/([0-9]{1,9}|latest)|(m-[0-9a-f]+)")
_REGISTRATION = re.compile(r"(\w[\w.-]{0,249})(?:@([\w-]{1,200}))?")
_RESERVED_ALIAS = re.compile(r"latest|v\d+", re.IGNORECASE)


@dataclass(frozen=True)
class Address:
    """A registered model's name with a version or an alias, or else a logged model's id."""

    name: str
    version: str | None = None
    alias: str | None = None

    def __str__(self) -> str:
        choice = f"@{self.alias}" if self.alias else f"/{self.version}" if self.version else ""
        return f"{_SCHEME}{self.name}{choice}"


def is_address(model: object) -> bool:
    return isinstance(model, str | os.PathLike) and os.fspath(model).startswith(_SCHEME)


def parse_address(model: str | os.PathLike[str]) -> Address:
    """Read `models:/name@alias`, `models:/name/3`, `models:/name/latest` or `models:/m-...`."""
    found = _ADDRESS.fullmatch(os.fspath(model).removeprefix(_SCHEME).strip("/"))
    if not found:
        raise RaymtError(
            f"'{os.fspath(model)}' names no version of a model. Write models:/NAME@ALIAS, "
            "models:/NAME/3 or models:/NAME/latest."
        )
    aliased, alias, numbered, version, logged = found.groups()
    if version == "latest":
        return Address(numbered, alias=version)
    return Address(aliased or numbered or logged, version and str(int(version)), alias)


def parse_registration(setting: str) -> Address:
    """Read tracking.register, which is `name` or `name@alias`."""
    found = _REGISTRATION.fullmatch(setting.removeprefix(_SCHEME))
    if not found or _RESERVED_ALIAS.fullmatch(found[2] or ""):
        raise RaymtError(
            f"tracking.register cannot be '{setting}'. Write NAME or NAME@ALIAS in letters, "
            "digits, - and _. MLflow keeps aliases such as latest and v2 for itself."
        )
    return Address(found[1], alias=found[2])
