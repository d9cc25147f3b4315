"""The versions of the rules that turn corpora into a run's data.

A run's fingerprints cover the text that it read, so it keeps the version that it began with.
docs/reference/formats.md lists what differs.
"""

import codecs
import re

from raymt.data.encoding_check import reject_utf8
from raymt.data.source import Source

FIRST = 1  # the version that runs of format 1 use
LOCALISATION = 3  # the first to read PO, XLIFF and SRT files, and to keep TMX's placeholders
STRICT = 4  # the first to exclude test sentences from training, and to refuse ambiguous files
NEWEST = 4

_ONE_BYTE = re.compile("cp125|iso8859|mac-|koi8")


def encoding_used(source: Source, named: str, version: int) -> str:
    """Return the encoding to read a file in: the named one, except in runs of data version 1.

    Those read a file as UTF-8 if it was named as a one-byte encoding and began as valid UTF-8.
    From version `STRICT`, a UTF-8 file that is named as anything else is an error.
    """
    if version >= STRICT:
        reject_utf8(source, named)
    try:
        if version == FIRST and _ONE_BYTE.match(codecs.lookup(named).name):
            block = next((block for block in source.blocks() if not block.isascii()), b"")
            if not codecs.getincrementaldecoder("utf-8")().decode(block).isascii():
                return "utf-8"
    except (LookupError, ValueError):
        pass
    return named
