"""A request, its reply, and a route that is answered without FastAPI."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple, TypeAlias

import msgspec

from kvindex.app.api.errors import error_body, reply_for
from kvindex.app.monitoring.stages import Stages

JSON = b"application/json"
TEXT = b"text/plain; charset=utf-8"
PACKED = b"application/vnd.kvindex.packed"
BOM = b"\xef\xbb\xbf"

Headers: TypeAlias = tuple[tuple[bytes, bytes], ...]


class Request(msgspec.Struct, gc=False):
    body: bytes
    headers: dict[bytes, bytes] = {}
    """By lower-case name."""
    method: str = "POST"
    path: str = ""
    query_string: bytes = b""
    is_last: bool = False
    """The connection is closed after the reply."""
    is_old: bool = False
    """HTTP/1.0, which has neither chunks nor interim replies."""

    @property
    def content_type(self) -> bytes:
        return self.headers.get(b"content-type", b"")

    @property
    def is_packed(self) -> bool:
        return self.headers.get(b"content-type", b"").lower().startswith(PACKED)


class Reply(msgspec.Struct, frozen=True, gc=False):
    status: int
    body: bytes
    content_type: bytes = JSON
    headers: Headers = ()


class WrongMethodError(Exception):
    """A request with a method that its route does not take."""


def refuse_as_kvindex(error: Exception) -> Reply:
    if isinstance(error, WrongMethodError):
        return Reply(405, error_body("method_not_allowed", str(error)))
    return Reply(*reply_for(error))


class Route(NamedTuple):
    answer: Callable[[Request, Stages], bytes | Reply | Awaitable[bytes | Reply]]
    """Bare bytes are JSON with status 200."""
    refuse: Callable[[Exception], Reply] = refuse_as_kvindex
    methods: tuple[str, ...] = ("POST",)
    is_timed: bool = True
    """False for a route that is on no request's path, and would only blur the metrics and traces."""
