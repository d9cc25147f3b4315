"""Call an object store through fsspec, and retry while it is slow or failing."""

import logging
import math
import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

from raymt.errors import RaymtError, is_disk_full

log = logging.getLogger(__name__)


PATIENCE = "RAYMT_BUCKET_PATIENCE"  # the variable that gives the seconds of retrying
_PATIENCE = 300.0
_FIRST_PATIENCE = 10.0  # for a command's first call, whose failure is more likely a wrong setting
_LONGEST_PAUSE = 10.0

# The clients try each request a few times, so that one bad part does not undo a large transfer.
# gcsfs always makes six attempts.
_TRIES = 3
_OPTIONS: dict[str, dict[str, Any]] = {
    "s3": {"config_kwargs": {"read_timeout": 60, "retries": {"total_max_attempts": _TRIES}}},
    "gs": {},
}
_CREDENTIALS = {
    "s3": "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, AWS_PROFILE or the node's role",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS or the node's service account",
}
_EXPIRED_CODES = ("ExpiredToken", "InvalidToken", "TokenRefreshRequired")
# The classes of botocore's and google-auth's errors for credentials that are missing or expired.
_MISSING_CREDENTIAL_ERRORS = (
    *("NoCredentialsError", "PartialCredentialsError", "ProfileNotFound"),
    "DefaultCredentialsError",
)
_EXPIRED_CREDENTIAL_ERRORS = (
    *("SSOTokenLoadError", "TokenRetrievalError", "UnauthorizedSSOTokenError"),
    "ReauthFailError",
)
# S3's codes of status 403 whose cause is not the credentials.
_OTHER_REFUSAL_CODES = ("AccountProblem", "AllAccessDisabled", "InvalidObjectState", "NotSignedUp")
_GCS_FORBIDDEN = re.compile(r"\AForbidden: .*\n")  # gcsfs puts the store's reason on the next line

_answered: set[str] = set()  # the schemes whose store has answered this process


class StoreError(RaymtError):
    """An object store refused a request, or did not answer it in time."""


def call[T](uri: str, action: Callable[[Any, str], T], urgent: bool = False) -> T:
    """Return `action(file_system, path)` for a URI, and repeat it for a while if it fails.

    FileNotFoundError and FileExistsError are answers, and are raised at once. An `urgent` call is
    not repeated, and has its own connection pool, so that it does not queue behind transfers.
    """
    scheme, _, path = uri.partition("://")
    retry_seconds = 0 if urgent else patience_for(uri)
    failing_since, pause, told = math.inf, 0.25, False
    while True:
        try:
            system = _file_system(scheme, _settings(), os.getpid(), urgent)
            result = _call_once(action, system, path)
            _answered.add(scheme)
            return result
        except RaymtError:
            raise
        except Exception as error:
            if is_precondition_failure(error):
                _answered.add(scheme)
                raise FileExistsError(uri) from None
            if isinstance(error, FileNotFoundError) and not _is_lost_upload(error):
                _answered.add(scheme)
                raise
            if is_disk_full(error):
                raise
            cause = _summarise_error(error)
            if advice := _get_refusal_advice(error, scheme):
                raise StoreError(f"Access to {uri} is refused ({cause}). {advice}") from None
            failing_since = min(failing_since, time.monotonic())
            if (waited := time.monotonic() - failing_since) >= retry_seconds:
                raise StoreError(
                    f"The store of {uri} has failed for {waited:.0f} s ({cause}). Nothing that it "
                    "held is lost. Check the network and the endpoint, and repeat the "
                    f"command. To wait longer, set {PATIENCE} to a number of seconds."
                ) from None
            if waited > _LONGEST_PAUSE and not told:
                told = True
                log.warning("The store of %s is failing (%s). Trying again.", uri, cause)
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)


def is_precondition_failure(error: Exception) -> bool:
    """Return whether the store rejected a conditional request. s3fs knows only AWS's wording."""
    return isinstance(error, FileExistsError) or "PreconditionFailed" in str(error.__cause__)


def _call_once[T](action: Callable[[Any, str], T], system: Any, path: str) -> T:
    """Call `action`. If a HEAD request fails with 400, raise the error of the equivalent GET.

    S3 answers an expired token with that status, and only a response with a body has the code.
    """
    try:
        return action(system, path)
    except OSError as error:
        if _get_s3_code(error) == "400":
            with suppress(FileNotFoundError):
                system.cat_file(path, start=0, end=1)
        raise


def _get_s3_code(error: Exception) -> str | None:
    """Return the code of the botocore error that s3fs translated into `error`, if any."""
    response = getattr(error.__cause__, "response", None)
    return response.get("Error", {}).get("Code") if isinstance(response, dict) else None


def _is_lost_upload(error: FileNotFoundError) -> bool:
    """Return whether a multipart upload's id is unknown, as after a lost reply to its last step."""
    return _get_s3_code(error) == "NoSuchUpload" or "upload_id=" in str(error)


def _summarise_error(error: Exception) -> str:
    """Return an error's first line without URL queries, since the rest can quote an access key."""
    message = _GCS_FORBIDDEN.sub("", str(error))
    return re.sub(r'\?[^\s"]+|\.?(\n.*)*\Z', "", message)[:200] or type(error).__name__


def _get_refusal_advice(error: Exception, scheme: str) -> str | None:
    """Return the remedy for an error that a retry cannot fix, or None if a retry may succeed."""
    code, class_name, message = _get_s3_code(error), type(error).__name__, str(error)
    is_gcs_forbidden = bool(_GCS_FORBIDDEN.match(message))
    reason = _GCS_FORBIDDEN.sub("", message).lower()
    if code == "RequestTimeTooSkewed" or "check your iat and exp" in reason:
        return "This machine's clock differs from the store's. Synchronise it, as with NTP."
    if (
        code in _EXPIRED_CODES
        or class_name in _EXPIRED_CREDENTIAL_ERRORS
        or (class_name == "RefreshError" and not getattr(error, "retryable", False))
        or "credentials are still expired" in reason
    ):
        return f"The credentials have expired or are invalid. Renew {_CREDENTIALS[scheme]}."
    if is_gcs_forbidden and re.search(r"rate.?limit", reason):
        return None
    if code in _OTHER_REFUSAL_CODES or (
        is_gcs_forbidden and not re.search("permission|does not have", reason)
    ):
        return "Resolve that in the settings of the bucket or its account."
    if (
        isinstance(error, PermissionError)
        or is_gcs_forbidden
        or class_name in _MISSING_CREDENTIAL_ERRORS
        or getattr(error, "code", None) == 401
    ):
        return (
            f"Give credentials that may list, read and write there, through {_CREDENTIALS[scheme]}."
        )
    return None


def expect_an_answer(uri: str) -> None:
    """Give the first call to this store the usual patience, since the driver has reached it."""
    _answered.add(uri.partition("://")[0])


def patience_for(uri: str) -> float:
    """Return the seconds for which this process would now retry a call to a URI's store."""
    if not (given := os.environ.get(PATIENCE)):
        return _PATIENCE if uri.partition("://")[0] in _answered else _FIRST_PATIENCE
    if not given.replace(".", "", 1).isdecimal():
        raise RaymtError(f"{PATIENCE} is '{given}'. Give a number of seconds, such as 600.")
    return float(given)


def _settings() -> int:
    """Return a hash of the variables that clients read, so that a change gives a new client."""
    names = ("AWS_", "GOOGLE_", "STORAGE_EMULATOR")
    return hash(tuple(item for item in sorted(os.environ.items()) if item[0].startswith(names)))


@cache
def _file_system(scheme: str, *_identity: int) -> Any:
    import fsspec

    try:  # others change the bucket, so no listing may be kept
        options = {"use_listings_cache": False, "skip_instance_cache": True, **_OPTIONS[scheme]}
        system = fsspec.filesystem(scheme, **options)
    except ImportError:
        raise RaymtError(
            f"{scheme}:// needs a package that is not installed. Run: pip install 'raymt[{scheme}]'"
        ) from None
    system.retries = _TRIES
    return system
