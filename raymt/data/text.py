"""Decode bytes into lines and clean them, in the same way for training, translating and scoring.

Any change to what these functions return needs a new data version; see versions.py.
"""

import codecs
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import cast

from raymt.data import versions
from raymt.data.source import Source
from raymt.errors import RaymtError

MAX_LINE = 10_000_000  # characters

_BREAKS = re.compile("[\x00-\x20\x7f-\x9f\u2028\u2029\u2581]+")  # U+2581 is SentencePiece's space
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF8, "utf-8"),
)
# Mongolian joins its suffixes with U+202F.
_ODD_SPACES = re.compile("[\xa0\u1680\u2000-\u200a\u205f\u3000]|\u202f(?![\u1820-\u18aa])")
# The soft hyphen, the zero-width space, direction marks and the word joiner.
_INVISIBLE = re.compile("[\xad\u061c\u200b\u200e\u200f\u202a-\u202e\u2060-\u2064\u2066-\u206f]")
# Latin, Greek, Cyrillic, Armenian and punctuation have no use for a joiner between them.
_JOINING = "[^\x00-\u058f\u1e00-\u206f]"
_IDLE_JOINERS = re.compile(f"(?<!{_JOINING})[\u200c\u200d]+(?!{_JOINING})")
_SHOWS_NOTHING = re.compile(
    "[ \u034f\u115f\u1160\u180b-\u180f\u200c\u200d\u2800\u3164\ufe00-\ufe0f\uffa0"
    "\U000e0000-\U000e01ef]*"
)
SURROGATE = re.compile("[\ud800-\udfff]")


def one_line(line: str) -> str:
    """Return the text in NFC, on one line, with single spaces and no byte-order marks."""
    if not line.isprintable() or "  " in line or "\u2581" in line:  # rare, and slow to mend
        line = _BREAKS.sub(" ", line.replace("\ufeff", ""))
    return unicodedata.normalize("NFC", line.strip())


def clean(line: str) -> str:
    """Return the text as a model reads it: on one line, with plain spaces and no invisible marks.

    The joiners that a script or an emoji needs are kept.
    """
    line = one_line(line)
    if not line.isprintable():
        line = _ODD_SPACES.sub(" ", _INVISIBLE.sub("", line))
        line = one_line(_IDLE_JOINERS.sub("", line))
    return "" if _SHOWS_NOTHING.fullmatch(line) else line


def cleaner(version: int) -> Callable[[str], str]:
    """Return the function that cleans a line under this data version."""
    return one_line if version == versions.FIRST else clean


def check_text(line: object) -> str:
    """Clean a line that a caller passed in, after checking that it is a decoded string."""
    if not isinstance(line, str):
        raise RaymtError(f"Expected a line of text, not {type(line).__name__}. Pass strings.")
    if SURROGATE.search(line):
        raise RaymtError("A line holds bytes that were never decoded. Read it in its own encoding.")
    return clean(line)


def read_lines(
    source: Source, encoding: str = "utf-8", version: int = versions.NEWEST
) -> Iterator[str]:
    """Yield the cleaned lines of a plain or compressed file, including blank ones."""
    encoding = versions.encoding_used(source, encoding, version)
    return map(cleaner(version), raw_lines(source, encoding))


def raw_lines(source: Source, encoding: str) -> Iterator[str]:
    """Yield a file's decoded lines without their \\n, and with no cleaning."""
    return chain.from_iterable(
        split_lines(decoded(source.blocks(), str(source), encoding), str(source))
    )


def split_lines(texts: Iterable[str], name: str) -> Iterator[list[str]]:
    """Regroup blocks of text into lists of whole lines. Only \\n ends a line."""
    pending = ""
    count = 0
    for text in texts:
        *lines, rest = text.split("\n")
        if lines:
            lines[0], pending = pending + lines[0], ""
        pending += rest
        if len(pending) > MAX_LINE or (lines and len(lines[0]) > MAX_LINE):
            raise RaymtError(
                f"{name}, line {count + 1} is over {MAX_LINE:,} characters. Put one sentence on "
                "each line, and end lines with \\n."
            )
        if lines:
            count += len(lines)
            yield lines
    if pending.lstrip("\ufeff"):
        # Only a file with no \n at all may end its lines with \r.
        yield [pending] if count else pending.removesuffix("\r").split("\r")


def decoded(blocks: Iterable[bytes], name: str, encoding: str) -> Iterator[str]:
    """Decode blocks of bytes into text. Invalid bytes raise an error that gives their line.

    `name` is how messages name the file. A byte-order mark, or evident UTF-16, overrides
    `encoding`.
    """
    blocks = iter(blocks)
    first = next(blocks, b"")
    if first[257:262] == b"ustar" and first[100:101] == b"0":
        raise RaymtError(f"{name} is a tar archive. Unpack it, and give the files inside.")
    try:
        "".encode(encoding)
    except (LookupError, ValueError):
        raise RaymtError(
            f"The encoding '{encoding}' of {name} is unknown. Use a name such as utf-8 or cp1252."
        ) from None
    encoding = _detect_encoding(first, encoding)
    decoder = codecs.getincrementaldecoder(encoding)()
    line = 1
    for block in chain([first], blocks, [None]):
        try:
            text = decoder.decode(block or b"", final=block is None)
        except UnicodeError as error:
            failure = cast(UnicodeDecodeError, error)
            before = getattr(failure, "object", b"")[: getattr(failure, "start", 0)]
            line += before.decode(encoding, "ignore").count("\n")
            raise RaymtError(
                f"{name}, line {line} is not valid {encoding}. Convert the file to UTF-8, or name "
                "its encoding: the corpus's `encoding` setting (as in `encoding: cp1252`, or "
                "`encoding: {de: cp1252}` for one language) in a config, or --encoding on the "
                "command line."
            ) from None
        line += text.count("\n")
        yield text


def _detect_encoding(head: bytes, declared: str) -> str:
    """Return the encoding that a file's first bytes show, or else the declared one.

    A byte-order mark always wins. UTF-16 without one is recognised by where its zero bytes lie.
    """
    for mark, encoding in _BYTE_ORDER_MARKS:
        if head.startswith(mark):
            return encoding
    if codecs.lookup(declared).name not in ("utf-8", "utf-16") or b"\0" not in head:
        return declared
    units = [head[i : i + 2] for i in range(0, len(head) - 1, 2)]
    for encoding, high in (("utf-16-le", 1), ("utf-16-be", 0)):
        high_bytes, low_bytes = head[high::2], head[1 - high :: 2]
        newlines, zeros = units.count("\n".encode(encoding)), high_bytes.count(0)
        if _is_utf8(head):
            # It is valid UTF-8 too, so only the pattern of an alphabet in UTF-16 counts: nearly
            # every high byte is a control code, and every \n byte is a whole UTF-16 newline.
            controls = sum(byte < 0x21 for byte in high_bytes)
            fits = (
                len(units) > 1
                and controls > 0.8 * len(units)
                and zeros > low_bytes.count(0)
                and newlines == low_bytes.count(b"\n")
                and b"\n" not in high_bytes
            )
        else:
            fits = zeros > 0.6 * len(units) or 2 * newlines > head.count(b"\n")
        if fits:
            return encoding
    return declared


def _is_utf8(head: bytes) -> bool:
    try:
        codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:
        return False
    return True
