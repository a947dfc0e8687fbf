"""uvicorn's HTTP/1.1 protocol, with the limits and the care for clients that kvindex promises."""

import asyncio
import logging
from collections import deque
from functools import lru_cache
from typing import Any

import httptools
from uvicorn._types import ASGI3Application
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle
from uvicorn.server import ServerState

from kvindex.app.api.replies import Failure, Reply

MAX_HEAD_BYTES = 65_536
"""The most that a URL and its headers may take, and also a run of chunk extensions or trailers."""
KEEP_ALIVE_SECONDS = 120
"""Longer than clients keep idle connections (Go: 90 s), so that we never close one as a request is sent."""

_MALFORMED = Failure(400, "bad_request", "this is not an HTTP/1.1 request")
_LONG_HEAD = Failure(431, "too_large", f"the URL and headers take more than {MAX_HEAD_BYTES} bytes")
_SILENT = logging.Logger("silent", logging.CRITICAL + 1)
"""The logger of uvicorn's request cycle, which would quote an error's text, and so perhaps a prompt."""


class _PipelineFlow(FlowControl):
    """Flow control that reads no further while requests are queued, so that the queue stays bounded."""

    def __init__(self, transport: asyncio.Transport, pipeline: deque[Any]) -> None:
        super().__init__(transport)
        self._pipeline = pipeline

    def resume_reading(self) -> None:
        if not self._pipeline:
            super().resume_reading()


class DrainableState(ServerState):
    """What a server shares with its connections."""

    is_draining = False
    """Whether each reply is its connection's last."""


class HttpProtocol(HttpToolsProtocol):
    """One connection. It differs from uvicorn's own in these ways:

    - A head past MAX_HEAD_BYTES is a 431, what is not HTTP is a 400, and both are JSON.
    - A connection is closed once nothing moves on it, even in the middle of a request.
    - An offer to upgrade is declined, and the request keeps its body. Java's client offers h2c unasked.
    - A client that has shut its own side, or has sent junk, still gets the replies that it is owed.
    - A client that is refused while it sends its body gets to read the refusal.
    - An HTTP/1.0 client gets neither chunks nor interim replies.
    """

    server_state: DrainableState

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = _PipelineFlow(transport, self.pipeline)
        self.logger = _SILENT
        self._idle_seconds = 0
        self._head_bytes = 0
        self._unparsed_bytes = 0
        """How much has come since the parser last gave a whole head or a piece of a body."""
        self._is_in_body = False
        self._is_ending = False
        self._last_whole: RequestResponseCycle | None = None
        """The last request that was read to its end."""
        self._last_started: RequestResponseCycle | None = None

    def connection_lost(self, exc: Exception | None) -> None:
        # uvicorn tells only the last request in the queue, and not the one that is being answered.
        if self._last_started:
            self._last_started.disconnected = True
            self._last_started.message_event.set()
        super().connection_lost(exc)

    def tick(self) -> None:
        """Count one more second, and close the connection if its client has kept it waiting for too long."""
        is_our_turn = self._owes_reply() and not self.flow.write_paused
        self._idle_seconds = 0 if is_our_turn else self._idle_seconds + 1
        if self._idle_seconds > KEEP_ALIVE_SECONDS:
            self.transport.abort()

    @property
    def is_in_use(self) -> bool:
        """Whether anything has moved on it in the last second or two."""
        return self._idle_seconds <= 1

    def data_received(self, data: bytes) -> None:
        self._idle_seconds = 0
        self._unparsed_bytes += len(data)
        while not self._is_ending:
            try:
                self.parser.feed_data(data)
            except httptools.HttpParserUpgrade as offer:
                data = self._without_upgrade() + data[offer.args[0] :]
            except httptools.HttpParserError:
                is_long = self._head_bytes > MAX_HEAD_BYTES and not self._is_in_body
                self._end(_LONG_HEAD if is_long else _MALFORMED)
            else:
                if self._unparsed_bytes > MAX_HEAD_BYTES:
                    self._end(_MALFORMED if self._is_in_body else _LONG_HEAD)
                return

    def eof_received(self) -> bool:  # type: ignore[override]
        return self._close_after_replies() and self.transport.can_write_eof()

    def resume_writing(self) -> None:
        self._idle_seconds = 0
        super().resume_writing()

    def on_url(self, url: bytes) -> None:
        self.url += url
        self._head_bytes = len(self.url)

    def on_header(self, name: bytes, value: bytes) -> None:
        self._head_bytes += len(name) + len(value) + 4
        self.headers.append((name.lower(), value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        codings = [value.lower() for name, value in self.headers if name == b"transfer-encoding"]
        is_tunnel = self.parser.get_method() == b"CONNECT"
        if self._head_bytes > MAX_HEAD_BYTES or codings not in ([], [b"chunked"]) or is_tunnel:
            raise httptools.HttpParserError
        if self.parser.should_upgrade():
            return
        expects = any(name == b"expect" for name, _ in self.headers)
        self.expect_100_continue = expects and self.parser.get_http_version() == "1.1"
        super().on_headers_complete()
        self._is_in_body, self._unparsed_bytes = True, 0
        self.headers = []  # Trailers come here, and must not pass for headers.

    def on_body(self, body: bytes) -> None:
        self._unparsed_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self._is_in_body:
            self._is_in_body, self._head_bytes, self._last_whole = False, 0, self.cycle
            super().on_message_complete()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._unset_keepalive_if_required()  # `tick` stands in for uvicorn's timer.

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: ASGI3Application) -> None:
        async def run(scope: Any, receive: Any, _: object) -> None:
            await app(scope, receive, _ReplySender(cycle, self.server_state).send)

        self._last_started = cycle
        super()._start_asgi_task(cycle, run)

    def _without_upgrade(self) -> bytes:
        """Return the last head without its offer, for a new parser. The old one has skipped the body."""
        start = b"%b %b HTTP/%b" % (
            self.parser.get_method(),
            self.url,
            self.parser.get_http_version().encode(),
        )
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)
        lines = [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        return b"\r\n".join([start, *lines, b"", b""])

    def _owes_reply(self) -> bool:
        return self._last_whole is not None and not self._last_whole.response_complete

    def _close_after_replies(self) -> bool:
        """Make the last whole request the connection's last. Returns whether its reply is still to come."""
        self._is_ending = True
        if self._last_whole:
            self._last_whole.keep_alive = False
        return self._owes_reply()

    def _end(self, failure: Failure) -> None:
        """Read no more. The client is told why, unless it is owed a reply or this request has had one."""
        if not self._close_after_replies():
            if not (self._is_in_body and self.cycle.response_started):
                self._write(failure.as_reply(), keep_alive=False)
            self.transport.close()

    def _write(self, reply: Reply, keep_alive: bool) -> None:
        """Write a whole reply at once."""
        if not self.transport.is_closing():
            head = _fixed_head(reply.status, reply.media_type, reply.headers, keep_alive)
            date, body = self.server_state.default_headers[0][1], reply.body
            self.transport.write(
                b"%bdate: %b\r\ncontent-length: %d\r\n\r\n%b" % (head, date, len(body), body)
            )


class _ReplySender:
    """Passes one reply on to uvicorn's cycle, and mends what that would get wrong."""

    def __init__(self, cycle: RequestResponseCycle, server: DrainableState) -> None:
        self._cycle = cycle
        self._server = server
        self._is_unframed = False
        self._may_get_body = True

    async def send(self, message: Any) -> None:
        cycle = self._cycle
        if message["type"] == "http.response.start":
            cycle.keep_alive &= not self._server.is_draining
            if cycle.waiting_for_100_continue and cycle.more_body:  # The body may never come.
                cycle.keep_alive = self._may_get_body = False
            if cycle.scope["http_version"] == "1.0" and b"content-length" not in dict(message["headers"]):
                cycle.chunked_encoding, self._is_unframed = False, True
        elif self._is_unframed:
            cycle.expected_content_length = len(message["body"])
        elif not message.get("more_body") and not cycle.keep_alive and cycle.more_body and self._may_get_body:
            # Closing with bytes unread would reset the connection, and lose the reply.
            await cycle.send(message | {"more_body": True})
            while (await cycle.receive()).get("more_body"):
                pass
            message = {"type": "http.response.body"}
        await cycle.send(message)


@lru_cache(64)
def _fixed_head(
    status: int, media_type: str | None, headers: tuple[tuple[str, str], ...], keep_alive: bool
) -> bytes:
    lines = (*headers, ("content-type", media_type), ("connection", None if keep_alive else "close"))
    return STATUS_LINE[status] + "".join(f"{name}: {value}\r\n" for name, value in lines if value).encode()
