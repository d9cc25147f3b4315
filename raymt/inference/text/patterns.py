"""Users' own regular expressions for text that a translation has to keep."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from math import prod
from typing import Any

import regex

from raymt.data.spans import Found, Span
from raymt.errors import RaymtError

MOST_PATTERNS = 100
LONGEST_PATTERN = 2000  # characters
MOST_REPEATS = 100_000  # the product of a pattern's least counts, which the compiler spells out
SECONDS = 1.0  # for one pattern on one line, and as much again for each million characters


def check_patterns(patterns: str | Iterable[str]) -> tuple[str, ...]:
    """Return the patterns as a tuple, after checking that each compiles. A string is one."""
    given = tuple(patterns) if isinstance(patterns, Iterable) else (patterns,)
    listed = (patterns,) if isinstance(patterns, str) else given
    if len(listed) > MOST_PATTERNS:
        raise RaymtError(f"There are over {MOST_PATTERNS} patterns. Join some of them with |.")
    for pattern in listed:
        if not isinstance(pattern, str):
            raise RaymtError(f"A pattern is a string, not {type(pattern).__name__}. Pass its text.")
        _compiled(pattern)
    return listed


def with_matches(found: list[Found], line: str, patterns: Sequence[str]) -> list[Found]:
    """Add the patterns' matches to a line's built-in spans. Those that overlap become one span.

    A tag of a pair always stays a span of its own, so that nesting can be kept.
    """
    if not patterns:
        return found
    paired = [item for item in found if item[2].pair >= 0]
    covered = bytearray(len(line))
    for pattern in patterns:
        try:
            for match in _compiled(pattern).finditer(line, timeout=SECONDS * (1 + len(line) / 1e6)):
                covered[match.start() : match.end()] = b"\1" * len(match[0])
        except TimeoutError:
            raise RaymtError(
                f"The pattern '{pattern[:60]}' took over {SECONDS:g} s on the line that starts "
                f"'{line[:40]}'. Simplify it: a repeat inside a repeat is the usual cause."
            ) from None
    kept = list(paired)
    for start, end, span in found:
        if span.pair >= 0:
            covered[start:end] = bytes(end - start)
        elif covered[start:end].count(0) == end - start:
            kept.append((start, end, span))
        else:
            covered[start:end] = b"\1" * (end - start)
    built_in = {(start, end): span for start, end, span in found}
    for run in re.finditer(b"\1+", covered):
        text = line[run.start() : run.end()]
        if text.strip():
            start = run.start() + len(text) - len(text.lstrip())
            place = start, start + len(text.strip())
            kept.append((*place, built_in.get(place, Span(text.strip(), "pattern"))))
    return sorted(kept)


@lru_cache(2 * MOST_PATTERNS)
def _compiled(pattern: str) -> Any:
    if len(pattern) > LONGEST_PATTERN:
        raise RaymtError(
            f"A pattern has over {LONGEST_PATTERN:,} characters. Split it, or list names in a "
            "glossary."
        )
    if _repeats(pattern) > MOST_REPEATS:
        raise RaymtError(
            f"The pattern '{pattern[:60]}' asks for over {MOST_REPEATS:,} repeats. Use + in place "
            "of the large counts."
        )
    try:
        return regex.compile(pattern)
    except (regex.error, RecursionError, OverflowError, ValueError) as error:
        raise RaymtError(
            f"The pattern '{pattern[:60]}' is not a regular expression: {error}. Put a backslash "
            "before any of ()[]{}*+?.^$| that stands for itself."
        ) from None


def _repeats(pattern: str) -> int:
    """Return a bound on how often a part of a pattern must repeat. Only groups' counts multiply."""
    counts = re.findall(r"(\)?)\s*\{\s*(\d+)", pattern)
    on_groups = prod(max(1, int(count)) for group, count in counts if group)
    return on_groups * max((int(count) for group, count in counts if not group), default=1)
