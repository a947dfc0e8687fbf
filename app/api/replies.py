"""Replies, and the status and code that each kind of error gets."""

import logging
import traceback
from typing import NamedTuple

import msgspec
from fastapi import Response

from kvindex import errors

logger = logging.getLogger("kvindex")

JSON = "application/json"
TEXT = "text/plain; charset=utf-8"
ABANDONED = 499
"""The status under which a request is counted whose caller did not wait for the reply."""

_STATUS_AND_CODE: dict[type, tuple[int, str]] = {
    errors.QueryError: (400, "bad_request"),
    errors.InvalidTextError: (400, "bad_request"),
    errors.UnknownPodError: (400, "unknown_pod"),
    errors.UnauthorizedError: (401, "unauthorized"),
    errors.NotFoundError: (404, "not_found"),
    errors.NoTokenizerError: (404, "no_tokenizer"),
    errors.WrongRoleError: (404, "wrong_role"),
    errors.WrongMethodError: (405, "method_not_allowed"),
    errors.TooSlowError: (408, "too_slow"),
    errors.ConflictError: (409, "conflict"),
    errors.TooLargeError: (413, "too_large"),
    errors.BusyError: (429, "queue_full"),
    errors.UnsupportedError: (501, "unsupported"),
    errors.UnavailableError: (503, "tokenizer_unavailable"),
    errors.NoPodError: (503, "no_pod"),
    errors.NotReadyError: (503, "not_ready"),
    errors.OverloadedError: (503, "overloaded"),
    errors.StoreError: (503, "store_unavailable"),
}


class Reply(msgspec.Struct, frozen=True, gc=False):
    """A whole HTTP reply. It costs a small part of what a Starlette response does to make."""

    status: int
    body: bytes
    media_type: str | None = JSON
    headers: tuple[tuple[str, str], ...] = ()

    def as_response(self) -> Response:
        return Response(self.body, self.status, dict(self.headers), self.media_type)


class Problem(msgspec.Struct):
    """What went wrong, as a code and in a sentence."""

    code: str
    message: str


class ErrorReply(msgspec.Struct):
    """The body of an error on kvindex's own routes."""

    error: Problem


class Failure(NamedTuple):
    """An error as a caller may be told of it. Each API gives it a form of its own."""

    status: int
    code: str
    message: str

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        """Describe an error by its type. An unexpected one is logged, and is a 500."""
        for kind in type(error).__mro__:
            if kind in _STATUS_AND_CODE:
                return cls(*_STATUS_AND_CODE[kind], str(error).encode(errors="replace").decode())
        # The error's own text is left out, since it might quote the prompt.
        name, trace = type(error).__name__, "".join(traceback.format_tb(error.__traceback__))
        logger.error("a request failed with %s\n%s", name, trace)
        return cls(500, "internal_error", f"kvindex failed with {name}; its log has the trace")

    @property
    def headers(self) -> tuple[tuple[str, str], ...]:
        return (("retry-after", "1"),) if self.code == "overloaded" else ()

    def as_reply(self) -> Reply:
        body = msgspec.json.encode(ErrorReply(Problem(self.code, self.message)))
        return Reply(self.status, body, JSON, self.headers)


def refuse(error: Exception) -> Reply:
    """Answer an error in kvindex's own form."""
    return Failure.of(error).as_reply()


def json_response(value: object) -> Response:
    return Response(msgspec.json.encode(value), media_type=JSON)
