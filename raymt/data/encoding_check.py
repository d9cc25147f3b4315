"""Refuse a UTF-8 file for which a legacy encoding was named, which would garble its text."""

import codecs
from collections.abc import Iterator
from itertools import islice

from raymt.data.source import Source
from raymt.errors import RaymtError

_SAMPLE_SIZE = 10_000  # non-ASCII lines
_MAX_LINE_BYTES = 1 << 16
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))
_MIN_UTF8_SHARE = 0.1  # a short line in a legacy encoding can be valid UTF-8 by chance


def reject_utf8(source: Source, encoding: str) -> None:
    """Raise an error if `encoding` is not a UTF, and the file's non-ASCII lines are often UTF-8."""
    try:
        if codecs.lookup(encoding).name.startswith("utf"):
            return
    except (LookupError, ValueError):
        return  # the decoder reports an unknown encoding
    if next(source.blocks(), b"").startswith(codecs.BOM_UTF8):
        return  # a byte-order mark overrides `encoding`
    line_count, utf8_numbers, other_number = 0, [], None
    for number, line in islice(_read_non_ascii_lines(source), _SAMPLE_SIZE):
        line_count += 1
        if line.decode(errors="ignore").encode() != line:
            other_number = other_number or number
        elif _is_mojibake(line):
            utf8_numbers.append(number)
    if not utf8_numbers or len(utf8_numbers) < _MIN_UTF8_SHARE * line_count:
        return
    if other_number is None:
        raise RaymtError(
            f"{source} is UTF-8, so reading it as {encoding} would garble its text. Remove the "
            "corpus's `encoding` (or --encoding), or correct the encoding that the file declares."
        )
    raise RaymtError(
        f"{source} mixes encodings: line {utf8_numbers[0]} is UTF-8, and line {other_number} is "
        f"not. Reading it as {encoding} would garble its text. Convert all lines to UTF-8."
    )


def _is_mojibake(line: bytes) -> bool:
    """Return whether a line is implausible as legacy text. `Spaß…` is plausible, and `TÃ¼r` not."""
    from ftfy.badness import is_bad

    return is_bad(line.decode("sloppy-windows-1252"))  # a codec that ftfy registers


def _read_non_ascii_lines(source: Source) -> Iterator[tuple[int, bytes]]:
    """Yield each line with a non-ASCII byte, and its number. A very long line is truncated."""
    number, remainder = 1, b""
    for block in source.blocks():
        *lines, remainder = (remainder + block).split(b"\n")
        if len(remainder) > _MAX_LINE_BYTES:  # keep its end, from the start of a character
            remainder = remainder[-_MAX_LINE_BYTES:].lstrip(_CONTINUATION_BYTES)
        yield from (item for item in enumerate(lines, number) if not item[1].isascii())
        number += len(lines)
    if not remainder.isascii():
        yield number, remainder
