"""The ways in which a request can fail, and how a failure is logged without users' text."""

import traceback

from raymt.errors import RaymtError, describe


class Refusal(Exception):
    """A request that gets an HTTP error, with a message for its client."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Abandoned(Exception):
    """Ends the thread of a request that nobody waits for any more."""


def busy() -> Refusal:
    return Refusal(429, "The server has as many requests as it can hold. Try again in a moment.")


def describe_failure(error: BaseException) -> str:
    """Return an unexpected error's type and traceback. Its message may quote a user's text."""
    if isinstance(error, OSError):
        return describe(error)
    if isinstance(error, RaymtError):  # a user's own mistakes are answered, and never come here
        return str(error)
    frames = "".join(traceback.format_tb(error.__traceback__)).rstrip()
    return f"{type(error).__name__}, whose message is left out, came from:\n{frames}"
