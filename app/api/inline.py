"""The inline lane, which answers a hot route in the call that read its request.

A task, a scope and FastAPI's routing cost four times as much as a score. This lane skips them, and calls
the function that the declared route calls. Anything unusual, and every refusal of access or size, is left
to the ordinary lane. The service would answer the same without this module, only more slowly.
"""

import asyncio
from collections.abc import Coroutine, Mapping
from typing import Any

from uvicorn.protocols.http.httptools_impl import RequestResponseCycle

from kvindex.app.api.access import Access
from kvindex.app.api.protocol import MAX_HEAD_BYTES, HttpProtocol
from kvindex.app.api.reading import BOM
from kvindex.app.api.route_group import Headers, HotRoute
from kvindex.app.monitoring.stages import Stages
from kvindex.errors import UnauthorizedError

_SMALL_PIECE_BYTES = 4096
_MAX_DIGITS = 18


class _Waiting(RequestResponseCycle):
    """Stands for a suspended answer wherever uvicorn looks at the cycle of a connection's last request."""

    message_event = asyncio.Event()
    response_started = response_complete = False

    def __init__(self, keep_alive: bool) -> None:
        self.keep_alive = keep_alive


class InlineProtocol(HttpProtocol):
    """A connection that answers plain requests for hot routes itself, and passes all others to uvicorn."""

    def __init__(self, routes: Mapping[bytes, HotRoute], access: Access, **options: Any) -> None:
        super().__init__(**options)
        self._routes = routes
        self._access = access
        self._route: HotRoute | None = None
        """The route of the request that is being read, if this lane has taken it."""
        self._request_headers: Headers = {}
        self._pieces: list[bytes] = []
        self._keep_alive = True
        self._waiting: _Waiting | None = None

    def on_message_begin(self) -> None:
        self.url = b""
        self.headers = []

    def on_headers_complete(self) -> None:
        route, headers, parser = self._routes.get(self.url), dict(self.headers), self.parser
        if route and parser.get_method() == b"POST" and self._may_take(route, headers):
            self._route, self._request_headers = route, headers
            self._keep_alive = parser.should_keep_alive() and parser.get_http_version() == "1.1"
            return
        url, listed = self.url, self.headers
        super().on_message_begin()
        self.url = url
        self.headers += listed
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        if self._route is None:
            return super().on_body(body)
        self._unparsed_bytes = 0
        pieces = self._pieces
        # An object for each of many small pieces would take many times their size.
        if pieces and len(pieces[-1]) < _SMALL_PIECE_BYTES:
            body = pieces.pop() + body
        return pieces.append(body)

    def on_message_complete(self) -> None:
        if (route := self._route) is None:
            return super().on_message_complete()
        work = self._answer(route, b"".join(self._pieces).removeprefix(BOM), self._request_headers)
        self._route, self._pieces, self._head_bytes, self._unparsed_bytes = None, [], 0, 0
        for _ in work.__await__():  # This runs it until it ends, or until it first suspends.
            return self._continue_in_task(work)
        return None

    def shutdown(self) -> None:
        if self._route:
            self._keep_alive = False
        else:
            super().shutdown()

    def _may_take(self, route: HotRoute, headers: Headers) -> bool:
        size = headers.get(b"content-length", b"")
        if (
            not 0 < len(size) <= _MAX_DIGITS
            or int(size) > route.max_body_bytes
            or self._head_bytes > MAX_HEAD_BYTES
            or b"expect" in headers
            or b"upgrade" in headers
            or self.flow.write_paused
            or (self.cycle and not self.cycle.response_complete)
        ):
            return False
        try:
            self._access.check("POST", route.path, headers)
        except UnauthorizedError:
            return False
        return True

    async def _answer(self, route: HotRoute, body: bytes, headers: Headers) -> None:
        stages = Stages()
        reply = await route.reply_to(body, headers, stages)
        waited = self._waiting
        keep_alive = waited.keep_alive if waited else self._keep_alive
        self._write(reply, keep_alive)
        route.metrics.count_request(route.path, reply.status, headers, stages)
        if not keep_alive:
            self.transport.close()
        if waited:
            waited.response_complete, self._waiting = True, None
            if self.pipeline:
                self.on_response_complete()

    def _continue_in_task(self, work: Coroutine[Any, Any, None]) -> None:
        """Hand a suspended answer to a task. Its cycle makes uvicorn queue the requests that follow."""
        self.cycle = self._last_whole = self._waiting = _Waiting(self._keep_alive)
        task = self.loop.create_task(work)
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)
