"""Merge a template into an existing catalogue, so that translating into it loses nothing."""

import re
from contextlib import suppress
from dataclasses import dataclass

from raymt.data.readers.gettext import Entry, po_entries
from raymt.errors import RaymtError

_OBSOLETE_PREFIX = re.compile(r"^[ \t]*#~(?:(\|)| ?)", re.MULTILINE)
_ENTRY_START = ("#", "msgctxt", "msgid")

_Key = tuple[str | None, str]  # msgctxt and msgid


@dataclass(frozen=True)
class _Block:
    """The text of one PO entry, with its comments and the blank lines after it."""

    text: str
    entry: Entry | None  # None for trailing comments, and for an obsolete entry that is invalid
    is_obsolete: bool

    @property
    def key(self) -> _Key | None:
        return (self.entry.context, self.entry.sources[0]) if self.entry else None


def merge_po(catalogue: str, catalogue_name: str, template: str, template_name: str) -> str:
    """Return `catalogue` with each entry of `template` that it lacks appended.

    An obsolete entry that the template has again is reactivated. An entry is replaced by the
    template's if only that has a translation, or if its msgid_plural differs. The replaced entry
    remains as a comment.
    """
    blocks = _parse_blocks(catalogue, catalogue_name)
    texts = [block.text for block in blocks]
    # An active entry takes precedence over an obsolete one with the same key.
    ordered = sorted(enumerate(blocks), key=lambda item: not item[1].is_obsolete)
    indices = {block.key: index for index, block in ordered}
    newline = "\r\n" if "\r\n" in catalogue else "\n"
    appended = []
    for block in _parse_blocks(template, template_name):
        if block.entry is None or block.is_obsolete:
            continue
        text = re.sub("\r\n?|\n", newline, block.text.strip() + "\n")
        if (index := indices.get(block.key)) is None:
            if not block.entry.is_header:
                appended.append(text)
            continue
        existing = blocks[index].entry
        assert existing is not None
        if blocks[index].is_obsolete:
            texts[index] = _reactivate(texts[index])
        adds_translation = any(block.entry.targets) and not any(existing.targets)
        if adds_translation or tuple(existing.sources) != tuple(block.entry.sources):
            texts[index] = re.sub(r"(?m)^(?=[^\r\n])", "# ", texts[index].strip())
            texts[index] += newline + text + newline
    merged = "".join(texts)
    return newline.join([merged.rstrip() + newline, *appended]) if appended else merged


def _parse_blocks(text: str, name: str) -> list[_Block]:
    """Split a PO file at the start of each entry. Invalid syntax raises an error."""
    text = text.lstrip("\ufeff")
    po_entries(re.split("\r\n?|\n", text), name)
    groups: list[list[str]] = [[]]
    has_msgstr = False
    for line in re.findall("[^\r\n]*(?:\r\n?|\n)|[^\r\n]+", text):
        content = _reactivate(line).lstrip()
        if has_msgstr and content.startswith(_ENTRY_START):
            groups.append([])
            has_msgstr = False
        has_msgstr |= content.startswith("msgstr")
        groups[-1].append(line)
    return [_parse_block("".join(lines), name) for lines in groups]


def _parse_block(text: str, name: str) -> _Block:
    for is_obsolete, content in ((False, text), (True, _reactivate(text))):
        with suppress(RaymtError):
            if entries := po_entries(re.split("\r\n?|\n", content), name):
                return _Block(text, entries[0], is_obsolete)
    return _Block(text, None, False)


def _reactivate(text: str) -> str:
    """Remove the `#~` that marks each line of an obsolete entry."""
    return _OBSOLETE_PREFIX.sub(lambda prefix: "#|" if prefix[1] else "", text)
