"""The table of document formats, and the steps that all of them share."""

import logging
import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from raymt.data.readers.gettext import declared_charset
from raymt.data.readers.xml import declared_encoding
from raymt.data.source import joined
from raymt.data.text import SURROGATE, decoded
from raymt.errors import RaymtError, suggest
from raymt.inference.documents import html, markdown, po, subtitles, xliff
from raymt.inference.documents.job import Edit, Job
from raymt.inference.lines import PROBLEM_DESCRIPTIONS

log = logging.getLogger(__name__)

MAX_DOCUMENT = 50_000_000  # bytes of a file, or characters of a string


@dataclass(frozen=True)
class _Format:
    edits: Callable[[str, Job], Iterable[Edit]]  # of a text whose lines end in \n
    suffixes: tuple[str, ...]
    # The encoding to read a file in, from its content and the one that the user named.
    encoding: Callable[[bytes, str], str] = lambda _content, named: named
    allows_mark: bool = True  # whether a byte-order mark may stay
    is_bilingual: bool = False  # whether the output keeps the source, and can be updated in place


FORMATS: dict[str, _Format] = {
    "html": _Format(html.edits, ("html", "htm", "xhtml"), html.encoding_of),
    "markdown": _Format(markdown.edits, ("md", "markdown")),
    "po": _Format(po.edits, ("po", "pot"), declared_charset, allows_mark=False, is_bilingual=True),
    "xliff": _Format(xliff.edits, ("xlf", "xliff"), declared_encoding, is_bilingual=True),
    "srt": _Format(subtitles.edits, ("srt",)),
}


def format_for(suffix: str) -> str | None:
    """Return the format that a file's suffix suggests, if there is one."""
    return next((name for name, kind in FORMATS.items() if suffix in kind.suffixes), None)


def decode_document(blocks: Iterable[bytes], name: str, format: str, encoding: str) -> str:
    """Return a file's text, in the encoding that it declares unless the user named one."""
    content = joined(blocks, name, MAX_DOCUMENT)
    return "".join(decoded([content], name, FORMATS[format].encoding(content, encoding)))


def translate_document(document: str, format: str, job: Job) -> str:
    """Return a document with its text translated. Any encoding that it declares becomes UTF-8."""
    if format not in FORMATS:
        raise RaymtError(f"Unknown document format '{format}'. {suggest(str(format), FORMATS)}")
    if not isinstance(document, str) or SURROGATE.search(document):
        raise RaymtError("Expected the text of a document. Read its file in its own encoding.")
    if len(document) > MAX_DOCUMENT:
        raise RaymtError(f"{job.name} has over {MAX_DOCUMENT:,} characters. Split it.")
    if "\0" in document:
        raise RaymtError(f"{job.name} is not a text file. Check the path, and its encoding.")
    kind, body = FORMATS[format], document.lstrip("\ufeff")
    mark = document[: len(document) - len(body)] if kind.allows_mark else ""
    text, job = re.sub("\r\n?", "\n", body), replace(job, problems={})
    edits = sorted(kind.edits(text, job), key=lambda edit: edit[:2])
    if job.problems:
        _report_problems(text, edits, job)
    return mark + _edited(body, edits)


def _report_problems(text: str, edits: Sequence[Edit], job: Job) -> None:
    """Log each passage that needs review, with its line and column in the output."""
    line_starts = [0, *(end.end() for end in re.finditer("\n", _edited(text, edits)))]
    shifts = list(accumulate((len(new) - (end - start) for start, end, new in edits), initial=0))
    for offset, problem in sorted(job.problems.items()):
        offset += shifts[bisect_right(edits, offset, key=lambda edit: edit.end)]
        line = bisect_right(line_starts, offset)
        column, description = offset - line_starts[line - 1] + 1, PROBLEM_DESCRIPTIONS[problem]
        log.warning("%s, output line %d, column %d: %s.", job.name, line, column, description)


def _edited(original: str, edits: Iterable[Edit]) -> str:
    """Apply sorted edits that were made to the text with \\n for every line end. Its ends stay."""
    doubles = [found.start() - n for n, found in enumerate(re.finditer("\r\n", original))]
    line_end = first[0] if (first := re.search("\r\n?|\n", original)) else "\n"
    parts, done = [], 0
    for start, end, text in edits:
        parts += [
            original[done : start + bisect_left(doubles, start)],
            text.replace("\n", line_end),
        ]
        done = end + bisect_left(doubles, end)
    return "".join([*parts, original[done:]])
