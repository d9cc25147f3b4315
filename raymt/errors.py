"""The exception that users see, and the helpers that word its messages and keep secrets out."""

import difflib
import errno
import os
import re
from collections.abc import Iterable
from pathlib import Path

from raymt.environment import user_cache

MEMORY_CURE = (
    "Lower cluster.pack_tokens, down to train.batch_tokens (the run can resume). Beyond that, "
    "lower train.batch_tokens and raise train.accumulate to match (in a new output), set "
    "cluster.offload, or spread the modules with more cluster.workers."
)

# The start of a path in a node's mirror of a bucket, which `raymt.buckets` describes.
MIRRORED = re.compile(r"/raymt-buckets/(s3|gs)/")

_SHORTEST_WITHHELD = 8  # a shorter value, such as 4 or en, would match all over a message
_withheld: dict[str, str] = {}  # values from the environment, and what stands for each
_short_value_patterns: dict[re.Pattern[str], str] = {}  # each matches a prefix, and then a value


class RaymtError(Exception):
    """A problem that the user can fix. The message names the cause and the cure."""

    def __init__(self, message: str = "") -> None:
        super().__init__(masked(without_secrets(message)))  # it may quote a setting


def without_secrets(text: str) -> str:
    """Drop the user, password and query from every URI in the text."""
    text = re.sub(r"://[^\s/]*(?::\S*)?@", "://", text)
    return re.sub(r"(?<!sqlite)(://[^\s?]*)\?\S*", r"\1", text)  # a path may hold a ?


def withhold(value: str, stand_in: str) -> None:
    """Have messages show `stand_in` in place of a value that a config took from the environment."""
    for form in (value, without_secrets(value), value.rstrip("/")):
        if len(form) >= _SHORTEST_WITHHELD:
            _withheld[form] = stand_in


def withhold_setting(key: str, setting: str, value: str, stand_in: str) -> None:
    """Redact a `value` that is too short for `withhold`, where a message shows the setting `key`.

    `setting` is the resolved text that contains `value`. The value is redacted where it is quoted,
    where a message gives it as the value of `key`, and in the path components of `setting`.
    """
    if not 0 < len(value) < _SHORTEST_WITHHELD or value not in setting:
        return
    literal = re.escape(value)
    key_prefix = rf"{re.escape(key)}\b[^\n]*?(?:, not| is) "
    patterns = {
        rf"('){literal}(?=')": stand_in,
        rf"({key_prefix}){literal}(?:\.0)?(?!\.?\w)": stand_in,
    }
    stem = value.strip("/.")
    is_path = "/" in setting or key.endswith(("path", "references"))
    components = (part.strip(".") for part in re.split(r"/|\{\w+\}", setting) if is_path)
    token = re.compile(rf"(?<![^\W_]){re.escape(stem)}(?![^\W_])")
    for component in filter(token.search, components) if stem else ():
        pattern = rf"(/|/[^\s/$]*\.){re.escape(component)}(?![\w-])"
        patterns[pattern] = token.sub(stand_in, component)
    for pattern, replacement in patterns.items():
        _short_value_patterns[re.compile(pattern)] = r"\g<1>" + replacement.replace("\\", r"\\")


def forget_withheld() -> None:
    """Forget every value given to `withhold`, when a public call ends."""
    _withheld.clear()
    _short_value_patterns.clear()


def masked(text: str) -> str:
    """Return a text with stand-ins for withheld values, and URIs for paths in a bucket's mirror."""
    if MIRRORED.search(text):
        cache = rf"{re.escape(str(user_cache()))}|/\S*?"  # this node's, or another's
        text = re.sub(rf"(?:{cache}){MIRRORED.pattern}", r"\1://", text)
    for value in sorted(_withheld, key=len, reverse=True):
        text = text.replace(value, _withheld[value])
    for pattern, replacement in _short_value_patterns.items():
        text = pattern.sub(replacement, text)
    return text


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def describe(error: OSError) -> str:
    """Return a message that gives an operating system error's cause and how to mend it."""
    if is_disk_full(error):
        return f"{full_disk(error)}. Free some space there, and repeat the command."
    where = f" ({os.fsdecode(error.filename)})" if error.filename else ""
    return f"{error.strerror or error}{where}. Check the path and its permissions."


def full_disk(error: OSError) -> str:
    """Say which disk is full: its mount point, and the path that could not be written."""
    state = "is full" if error.errno == errno.ENOSPC else "is full, up to your quota"
    name = os.fsdecode(error.filename) if isinstance(error.filename, str | os.PathLike) else ""
    if not os.path.isabs(name):
        return f"The disk {state}, so {name or 'a file'} cannot be written"
    path = Path(os.path.realpath(name))
    mount = next(folder for folder in (path, *path.parents) if os.path.ismount(folder))
    return f"The disk mounted at {mount} {state}, so {name} cannot be written"


def suggest(word: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the closest known word, or else lists them all."""
    choices = list(known)
    close = difflib.get_close_matches(word, choices, n=1)
    return f"Did you mean '{close[0]}'?" if close else f"Choose from: {', '.join(choices)}."
