"""The API's errors: `{"error": {"code", "message"}}`."""

import logging
import traceback

import msgspec

from kvindex.app.api.access import UnauthorizedError
from kvindex.errors import (
    BusyError,
    InvalidTextError,
    NoPodError,
    NoTokenizerError,
    NotReadyError,
    QueryError,
    StoreError,
    UnavailableError,
    UnknownPodError,
)

logger = logging.getLogger("kvindex")


class Problem(msgspec.Struct):
    code: str
    message: str


class ErrorReply(msgspec.Struct):
    error: Problem


class TooLargeError(Exception):
    """A request past one of the limits."""


class WrongRoleError(Exception):
    """A request for a replica of another role."""


class NotFoundError(Exception):
    """A request for something that is not there."""


KINDS: dict[type[Exception], tuple[int, str]] = {
    UnknownPodError: (400, "unknown_pod"),
    QueryError: (400, "bad_request"),
    InvalidTextError: (400, "bad_request"),
    UnauthorizedError: (401, "unauthorized"),
    NotFoundError: (404, "not_found"),
    NoTokenizerError: (404, "no_tokenizer"),
    WrongRoleError: (404, "wrong_role"),
    TooLargeError: (413, "too_large"),
    BusyError: (429, "queue_full"),
    UnavailableError: (503, "tokenizer_unavailable"),
    NoPodError: (503, "no_pod"),
    NotReadyError: (503, "not_ready"),
    StoreError: (503, "store_unavailable"),
}


def error_body(code: str, message: str) -> bytes:
    return msgspec.json.encode(ErrorReply(Problem(code, message.encode(errors="replace").decode())))


def reply_for(error: Exception) -> tuple[int, bytes]:
    for kind, (status, code) in KINDS.items():
        if isinstance(error, kind):
            return status, error_body(code, str(error))
    # Without the error's own text, which might quote the prompt.
    logger.error(
        "a request failed with %s\n%s",
        type(error).__name__,
        "".join(traceback.format_tb(error.__traceback__)),
    )
    return 500, error_body(
        "internal_error", f"kvindex failed with {type(error).__name__}; its log has the trace"
    )
