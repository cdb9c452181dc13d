"""The one rule for a read or write that fails, whether of a disk, a bucket or the Hugging Face hub.

A transient error is retried for at most five minutes and is then a RunError, so that the command exits with 1 and the
cluster restarts it. A permanent one is an InputError, which exits with 2. Only an answer that a file is absent is
`Missing`: a request that failed never is.
"""

import enum
import errno
import logging
import os
import random
import re
import time
from collections.abc import Callable
from typing import TypeVar

from maxmoe.io import stopping
from maxmoe.io.errors import InputError, RunError, first_line

logger = logging.getLogger(__name__)

T = TypeVar("T")

PATIENCE_VARIABLE = "MAXMOE_RETRY_SECONDS"
# The libraries repeat a request for up to a minute themselves, so a last try that starts now ends within five.
LONGEST_PATIENCE_SECONDS = 240.0
# A job that is ending anyway still tries to save, but it does not wait for minutes at each further file.
_PATIENCE_WHILE_ENDING_SECONDS = 10.0
_FIRST_WAIT_SECONDS = 0.25
_LONGEST_WAIT_SECONDS = 20.0

_MISSING_ERRNOS = {errno.ENOENT, errno.ENOTDIR}
_PERMANENT_ERRNOS = {
    *(errno.EACCES, errno.EPERM, errno.EROFS, errno.EISDIR, errno.EEXIST),
    *(errno.ENAMETOOLONG, errno.ELOOP, errno.EINVAL, errno.EFBIG, errno.ENXIO, errno.ESPIPE),
}
# TensorStore and ArrayRecord report a fault as text that starts with one of Abseil's status codes.
_TRANSIENT_CODES = re.compile(
    r"(UNAVAILABLE|DEADLINE_EXCEEDED|RESOURCE_EXHAUSTED|ABORTED|CANCELLED|INTERNAL|UNKNOWN)\b"
)
_PERMANENT_CODES = re.compile(r"(PERMISSION_DENIED|UNAUTHENTICATED)\b")
_OS_ERROR_CODE = re.compile(r"os_error_code='(\d+)'")
# Cloud Storage answers an exhausted quota with 403, and a token that has just expired with 401.
_TRANSIENT_REFUSALS = re.compile(r"rate ?limit|quota|invalid credentials", re.IGNORECASE)
_NETWORK_LIBRARIES = re.compile(r"(aiohttp|gcsfs|google\.auth|grpc|httpcore2?|httpx2?|requests|urllib3)\b")


class Missing(InputError):
    """The error for a file that the disk or the server has reported absent."""


class Fault(enum.Enum):
    """The kind of a failed read or write."""

    PASSING = enum.auto()  # The error is transient, and worth a retry.
    LASTING = enum.auto()  # The error is permanent.
    MISSING = enum.auto()


_has_given_up = False


def reset() -> None:
    """Restores the full time for retries, for a new command in this process."""
    global _has_given_up
    _has_given_up = False


def attempt(what: str, action: Callable[[], T], advice: str = "") -> T:
    """Runs `action`, which must be safe to repeat. `what` completes "Cannot ...", as in "read gs://bucket/a.jsonl".

    `advice` is a sentence that is added where the user can mend the fault. An error that is not about reading or
    writing, such as a parser's, is raised as it is.
    """
    global _has_given_up
    start = time.monotonic()
    wait = _FIRST_WAIT_SECONDS
    while True:
        try:
            return action()
        except Exception as error:
            fault = classify(error)
            message = f"Cannot {what}: {describe(error)}."
            if fault is None:
                raise
            if fault is not Fault.PASSING:
                raise (Missing if fault is Fault.MISSING else InputError)(f"{message} {advice}".strip()) from None
        left = patience() - (time.monotonic() - start)
        if left <= 0:
            _has_given_up = True
            raise RunError(f"{message} This may pass, so run the same command again.")
        if wait == _FIRST_WAIT_SECONDS:
            logger.warning("%s Trying again for up to %.0f s.", message, left)
        # Hosts that failed together should not all come back together.
        _pause(min(wait * random.uniform(1, 1.5), left))
        wait = min(2 * wait, _LONGEST_WAIT_SECONDS)


def _pause(seconds: float) -> None:
    """Sleeps, but ends early when a signal arrives, since the job may then have only seconds left to save in."""
    end = time.monotonic() + seconds
    was_asked_to_stop = stopping.is_requested()
    while time.monotonic() < end and stopping.is_requested() == was_asked_to_stop:
        time.sleep(min(seconds, 0.1))


def patience() -> float:
    """Returns the seconds for which a transient error is retried."""
    text = os.environ.get(PATIENCE_VARIABLE, "")
    if text and not re.fullmatch(r"\d+(\.\d*)?", text):
        raise InputError(f"{PATIENCE_VARIABLE}={text} must be a number of seconds.")
    seconds = min(float(text or LONGEST_PATIENCE_SECONDS), LONGEST_PATIENCE_SECONDS)
    is_ending = _has_given_up or stopping.is_requested()
    return min(seconds, _PATIENCE_WHILE_ENDING_SECONDS) if is_ending else seconds


def classify(error: BaseException) -> Fault | None:
    """Says what kind of fault an error is, or None if it is not a failed read or write at all."""
    if isinstance(error, InputError | RunError):
        return None
    kinds = {kind.__name__ for kind in type(error).__mro__}
    text = str(error)
    if "JaxRuntimeError" in kinds:  # XLA reports its own errors with the same codes as TensorStore.
        return None
    if kinds & {"RepositoryNotFoundError", "RevisionNotFoundError"}:  # These are 404s, but not about one file.
        return Fault.LASTING
    # Libraries wrap the request's own error, and the hub's client even wraps a 503 in a FileNotFoundError.
    if error.__cause__ is not None and (cause := classify(error.__cause__)):
        return cause
    if "OfflineModeIsEnabled" in kinds:  # Under HF_HUB_OFFLINE the cache is all there is, and no request was made.
        return Fault.MISSING
    if kinds & {"LocalEntryNotFoundError", "FileMetadataError"}:  # No answer came, or it came from some proxy.
        return Fault.PASSING
    if status := _http_status(error):
        return _classify_status(status, text)
    if number := _os_error_number(error):
        if number in _MISSING_ERRNOS:
            return Fault.MISSING
        return Fault.LASTING if number in _PERMANENT_ERRNOS else Fault.PASSING
    if isinstance(error, FileNotFoundError):  # This is gcsfs's 404.
        return Fault.MISSING
    if _PERMANENT_CODES.match(text):
        return _classify_status(403, text)
    is_from_network = any(_NETWORK_LIBRARIES.match(kind.__module__) for kind in type(error).__mro__)
    if _TRANSIENT_CODES.match(text) or is_from_network or isinstance(error, ConnectionError | TimeoutError):
        return Fault.PASSING
    return None


def _classify_status(status: int, text: str) -> Fault:
    if status == 404:
        return Fault.MISSING
    is_transient = status >= 500 or status in (408, 409, 410, 429) or _TRANSIENT_REFUSALS.search(text)
    return Fault.PASSING if is_transient else Fault.LASTING


def _http_status(error: BaseException) -> int | None:
    if isinstance(error, OSError | ValueError) and str(error).startswith(("Forbidden: ", "Bad Request: ")):
        return 403 if str(error).startswith("Forbidden") else 400  # gcsfs raises these two as plain errors.
    response = getattr(error, "response", None)
    candidates = (getattr(response, "status_code", None), getattr(error, "code", None), getattr(error, "status", None))
    return next((int(code) for code in candidates if isinstance(code, int) and 400 <= code < 600), None)


def _os_error_number(error: BaseException) -> int | None:
    if isinstance(error, OSError):
        # The numbers in an error of the network, such as an SSL or DNS code, are not those of errno.h.
        return error.errno if type(error).__module__ == "builtins" else None
    found = _OS_ERROR_CODE.search(str(error))
    return int(found[1]) if found else None


def describe(error: BaseException) -> str:
    """Returns the reason for a fault in one line, from the innermost error that is about reading or writing."""
    fault = classify(error)
    if fault and error.__cause__ is not None and classify(error.__cause__) is fault:
        return describe(error.__cause__)
    if number := _os_error_number(error):
        return os.strerror(number)
    if missing := re.match(r"(Repository|Revision)NotFoundError", type(error).__name__):
        return f"there is no such {missing[1].lower()}, or it is private"
    return "there is no such file" if type(error) is FileNotFoundError else first_line(error).rstrip(".")
