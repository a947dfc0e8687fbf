"""The inline lane, which answers a hot route in the call that read its request.

A task, a scope and FastAPI's routing cost four times as much as a score. This lane skips them, and calls
the function that the declared route calls. Anything unusual, and every refusal of access or size, is left
to the ordinary lane. The service would answer the same without this module, only more slowly.
"""

import asyncio
import re
from collections.abc import Mapping
from io import BytesIO
from typing import Any, NamedTuple

from uvicorn.protocols.http.httptools_impl import RequestResponseCycle

from kvindex.app.api.access import Access
from kvindex.app.api.protocol import MAX_HEAD_BYTES, HttpProtocol
from kvindex.app.api.reading import BOM
from kvindex.app.api.replies import Reply
from kvindex.app.api.route_group import Headers, HotRoute
from kvindex.errors import OverloadedError, UnauthorizedError
from kvindex.indexer import core

_MAX_DIGITS = 18
_LENGTH = b"\r\ncontent-length: "
_PLAIN_NAME = re.compile(rb"[\w-]{1,64}")
_FRAMING = b"expect", b"upgrade", b"transfer-encoding"


class _Waiting(RequestResponseCycle):
    """Stands for a suspended answer wherever uvicorn looks at the cycle of a connection's last request."""

    message_event = asyncio.Event()
    response_started = response_complete = False

    def __init__(self, keep_alive: bool) -> None:
        self.keep_alive = keep_alive


class _KnownHead(NamedTuple):
    """A head that has been parsed and admitted, as the bytes before and after the part that varies.

    That is the digits of a POST's Content-Length, or the last part of a DELETE's path.
    """

    before: bytes
    after: bytes
    route: HotRoute
    headers: Headers


class InlineProtocol(HttpProtocol):
    """A connection that answers plain requests for hot routes itself, and passes all others to uvicorn."""

    def __init__(self, routes: Mapping[bytes, HotRoute], access: Access, **options: Any) -> None:
        super().__init__(**options)
        self._routes = routes
        self._access = access
        self._route: HotRoute | None = None
        """The route of the request that is being read, if this lane has taken it."""
        self._request_headers: Headers = {}
        self._body: BytesIO | None = None
        """It grows in place and gives up its bytes without a copy, where joining pieces would double them."""
        self._is_refused = False
        """Whether that request has been refused, so that the rest of its body is thrown away."""
        self._keep_alive = True
        self._waiting: _Waiting | None = None
        self._fresh_data = b""
        """The bytes being parsed, if they start with the head that is being parsed."""
        self._known: _KnownHead | None = None
        self._num_unread = 0
        """The bytes that have yet to come of a body that follows that head."""
        self._known_deletion: _KnownHead | None = None

    def data_received(self, data: bytes) -> None:
        """Skip the parser for a request that has the head of an earlier one, but for one part.

        A scheduler's requests seldom differ in more. The parser's calls cost a tenth of a short score,
        and it would copy a long body once more.
        """
        if self._num_unread:
            return self._take_body(data, 0)
        if self._known and self._is_between_requests and self._is_free():
            before, after, route, headers = self._known
            start, size = core.match_head(data, before, after)
            if start and size <= route.max_body_bytes:
                if start + size == len(data):
                    self._idle_seconds = 0
                    return self._answer(route, data[start:], headers)
                if start + size > len(data):
                    self._route, self._request_headers, self._num_unread = route, headers, size
                    self._is_between_requests = False
                    return self._take_body(data, start)
        if self._known_deletion and self._is_between_requests and self._is_free():
            before, after, route, headers = self._known_deletion
            name = data[len(before) : -len(after)]
            if data.startswith(before) and data.endswith(after) and _PLAIN_NAME.fullmatch(name):
                self._idle_seconds = 0
                return self._answer(route, name, headers)
        self._fresh_data = data if self._is_between_requests else b""
        super().data_received(data)
        self._fresh_data = b""
        return self._find_room()

    def connection_lost(self, exc: Exception | None) -> None:
        self._body = None
        super().connection_lost(exc)

    def on_message_begin(self) -> None:
        """Begin a request without uvicorn's scope, which only the ordinary lane needs."""
        self.url, self.headers, self._is_between_requests = b"", [], False

    def on_headers_complete(self) -> None:
        headers, method = dict(self.headers), self.parser.get_method()
        data, self._fresh_data = self._fresh_data, b""
        name = self.url.rpartition(b"/")[2] if method == b"DELETE" else b""
        route = self._routes.get(self.url.removesuffix(name))
        if (
            route
            and route.method.encode() == method
            and self._is_free()
            and self._admits(route, headers, name)
        ):
            self._route, self._request_headers, self._body = route, headers, BytesIO(name) if name else None
            self._keep_alive = self.parser.should_keep_alive() and self.parser.get_http_version() == "1.1"
            if self._keep_alive and data.startswith(start := b"%b %b" % (method, self.url)):
                head = data[: data.find(b"\r\n\r\n") + 4]
                if name:
                    self._known_deletion = _KnownHead(start[: -len(name)], head[len(start) :], route, headers)
                elif (at := head.lower().find(line := _LENGTH + headers[b"content-length"] + b"\r\n")) > 0:
                    self._known = _KnownHead(
                        head[: at + len(_LENGTH)], head[at + len(line) - 2 :], route, headers
                    )
            return
        url, listed = self.url, self.headers
        super().on_message_begin()
        self.url = url
        self.headers += listed
        super().on_headers_complete()

    def on_body(self, body: bytes | memoryview) -> None:
        if self._route is None:
            return super().on_body(bytes(body))
        self._unparsed_bytes = 0
        if self._body:
            self._body.write(body)
        elif not self._is_refused:
            self._body = BytesIO(body)
            self._body.seek(len(body))
        return None

    def on_message_complete(self) -> None:
        if (route := self._route) is None:
            return super().on_message_complete()
        body, allotment = self._body.getvalue() if self._body else b"", self._arriving
        self._route, self._body, self._arriving, self._is_between_requests = None, None, None, True
        self._lag_seconds = self._head_bytes = self._unparsed_bytes = 0
        if allotment:
            allotment.release()
        if not self._is_refused:
            return self._answer(route, body, self._request_headers)
        self._is_refused = False
        return None if self._keep_alive else self.transport.close()

    def shutdown(self) -> None:
        if self._route:
            self._keep_alive = False
        else:
            super().shutdown()

    def _take_body(self, data: bytes, start: int) -> None:
        """Take a piece of the body that follows a known head, as the parser would."""
        piece = memoryview(data)[start : start + self._num_unread]
        self._num_unread -= len(piece)
        self._idle_seconds = 0
        self._bytes_since_tick += len(piece)
        if piece:
            self.on_body(piece)
        if self._num_unread:
            self._give_way(len(data))
            self._find_room()
        else:
            self.on_message_complete()
            if rest := data[start + len(piece) :]:
                self.data_received(rest)

    def _find_room(self) -> None:
        """Count the body so far. One that is whole in one read, and answered at once, needs no room."""
        if self._body:
            self._arriving = self._arriving or self._budget.admit(self._refuse_body)
            try:
                self._arriving.resize(self._body.tell())
            except OverloadedError as error:
                self._refuse_body(error)

    def _is_free(self) -> bool:
        """Whether a reply may be written now: none is owed before it, and the client is reading."""
        return not self.flow.write_paused and (self.cycle is None or self.cycle.response_complete)

    def _has_replied_early(self) -> bool:
        return self._is_refused or super()._has_replied_early()

    def _admits(self, route: HotRoute, headers: Headers, name: bytes) -> bool:
        try:
            self._access.check(route.method, route.path, headers)
        except UnauthorizedError:
            return False
        if self._head_bytes > MAX_HEAD_BYTES or any(header in headers for header in _FRAMING):
            return False
        size = headers.get(b"content-length", b"")
        if route.method == "DELETE":
            return size in (b"", b"0") and bool(_PLAIN_NAME.fullmatch(name))
        return 0 < len(size) <= _MAX_DIGITS and int(size) <= route.max_body_bytes

    def _answer(self, route: HotRoute, body: bytes, headers: Headers) -> None:
        """Run the answer until it ends. If it suspends, a task takes it over, and later requests queue."""
        work = route.serve(body.removeprefix(BOM), headers, self._send)
        for _ in work.__await__():
            allotment = self._budget.admit()
            try:
                allotment.resize(len(body) if route.method == "POST" else 0)
            except OverloadedError as error:
                work.close()
                self._send(_refusal(route, error, headers))
            else:
                self.cycle = self._last_whole = self._waiting = _Waiting(self._keep_alive)
                self._run(work, route.path, allotment)
            break

    def _refuse_body(self, error: OverloadedError) -> None:
        """Answer at once, but read on: closing early would reset the connection, and lose the reply."""
        assert self._route
        self._body, self._arriving, self._is_refused = None, None, True
        self._keep_alive &= not self.server_state.is_draining
        self._write(_refusal(self._route, error, self._request_headers), self._keep_alive)

    def _send(self, reply: Reply) -> None:
        waited = self._waiting
        keep_alive = (waited.keep_alive if waited else self._keep_alive) and not self.server_state.is_draining
        self._write(reply, keep_alive)
        if not keep_alive:
            self.transport.close()
        if waited:
            waited.response_complete, self._waiting = True, None
            if self.pipeline:
                self.on_response_complete()


def _refusal(route: HotRoute, error: OverloadedError, headers: Headers) -> Reply:
    reply = route.refuse(error)
    route.count_refusal(reply.status, headers)
    return reply
