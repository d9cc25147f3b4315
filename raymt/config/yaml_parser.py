"""Parse a config's YAML, within limits of size and depth.

Every scalar stays text until its setting's type is known. PyYAML's and OmegaConf's own loaders
would read the language `no` as False.
"""

from pathlib import Path
from typing import Any

import yaml

from raymt.errors import RaymtError

MAX_BYTES = 4_000_000
MAX_DEPTH = 20
MAX_VALUES = 500_000

_NULLS = ("", "~", "null", "Null", "NULL")


def read_yaml(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise RaymtError(
            f"Cannot read the config {path}: {error.strerror}. Check the path."
        ) from None
    if len(content) > MAX_BYTES:
        raise RaymtError(f"{path} is over {MAX_BYTES:,} bytes. Check that it is the config file.")
    return parse_yaml(content, str(path))


def parse_yaml(text: str | bytes, where: str) -> Any:
    try:
        depth = 0
        for event in yaml.parse(text, yaml.BaseLoader):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise RaymtError(f"{where} nests more than {MAX_DEPTH} deep. Flatten it.")
        node = yaml.compose(text, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise RaymtError(
            f"{where}{line} is not valid YAML: {error.problem}. Put quotes around a path with "
            'braces, as in "train.{lang}", and indent with spaces.'
        ) from None
    except yaml.YAMLError:
        raise RaymtError(f"{where} is not readable text. Save it as UTF-8.") from None
    return None if node is None else _AliasExpander(where).value(node, 0)


class _AliasExpander:
    """Turns YAML nodes into values. It counts them, as a few aliases can stand for billions."""

    def __init__(self, where: str) -> None:
        self.where = where
        self.count = 0

    def value(self, node: yaml.Node, depth: int) -> Any:
        self.count += 1
        if depth > MAX_DEPTH or self.count > MAX_VALUES:
            raise RaymtError(f"The aliases in {self.where} expand too far. Write the values out.")
        if isinstance(node, yaml.ScalarNode):
            return None if not node.style and node.value in _NULLS else node.value
        if isinstance(node, yaml.SequenceNode):
            return [self.value(item, depth + 1) for item in node.value]
        return self.section(node, depth)

    def section(self, node: yaml.Node, depth: int) -> dict[str, Any]:
        inherited: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, item in node.value:
            place = f"{self.where}, line {key.start_mark.line + 1}"
            if not isinstance(key, yaml.ScalarNode):
                raise RaymtError(
                    f"{place}: a setting's name must be text. Quote values with braces."
                )
            if key.value in own:
                raise RaymtError(f"{place}: '{key.value}' is given twice. Keep one of them.")
            value = self.value(item, depth + 1)
            parents = value if isinstance(value, list) else [value]
            if key.value == "<<" and all(isinstance(parent, dict) for parent in parents):
                for parent in reversed(parents):  # the first one wins
                    inherited |= parent
            else:
                own[key.value] = value
        return inherited | own
