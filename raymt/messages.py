"""Show raymt's messages. They go through `logging`, and by default to standard error."""

import logging
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache

from raymt.errors import forget_withheld, masked

_TICK_SECONDS = 10.0


class _StandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        # Looked up each time, because a live progress bar swaps it to keep lines above itself.
        print(prefix + record.getMessage(), file=sys.stderr, flush=True)


@contextmanager
def showing_messages(progress: bool = True) -> Iterator[None]:
    """Show warnings, and progress if asked, for the length of a public call.

    A handler of the user's on the `raymt` logger takes the place of standard error. Either way,
    what the call's config took from the environment is left unresolved in the messages.
    """
    with _default_handler(progress), _masking():
        yield


@contextmanager
def _masking() -> Iterator[None]:
    """Keep values from the environment out of every message for the length of a block."""
    handlers = [h for h in logging.getLogger("raymt").handlers if _mask not in h.filters]
    for handler in handlers:
        handler.addFilter(_mask)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(_mask)
        if handlers:  # this is the outermost call
            forget_withheld()


def _mask(record: logging.LogRecord) -> bool:
    if (text := masked(message := record.getMessage())) != message:
        record.msg, record.args = text, ()
    return True


@contextmanager
def _default_handler(progress: bool) -> Iterator[None]:
    """Log to standard error for a block, unless the `raymt` logger already has a handler."""
    logger = logging.getLogger("raymt")
    if logger.handlers:
        yield
        return
    handler, level, propagate = _StandardError(), logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO if progress else logging.WARNING)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate


def with_progress[T](
    items: Iterable[T], message: str, size: Callable[[T], int] | None = None
) -> Iterator[T]:
    """Yield the items, and log progress every ten seconds.

    The `%s` in `message` becomes the number of items so far, or the sum of their `size`.
    """
    done, due = 0, time.monotonic() + _TICK_SECONDS
    for item in items:
        yield item
        done += size(item) if size else 1
        if time.monotonic() > due:
            logging.getLogger("raymt").info("%s", message.replace("%s", f"{done:,}", 1))
            due = time.monotonic() + _TICK_SECONDS


def listed(names: Iterable[str], most: int = 12) -> str:
    """Join names with commas, and only count those after the first `most`."""
    items = list(names)
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(items[:most]) + more


def tally(counts: Mapping[str, int]) -> str:
    """Format counts for a message, as in `2 blank, 1 too long`."""
    return ", ".join(f"{count:,} {what.replace('_', ' ')}" for what, count in counts.items())


@cache
def warn_once(message: str) -> None:
    """Log a warning only the first time that this process has it."""
    logging.getLogger(__name__).warning("%s", message)
