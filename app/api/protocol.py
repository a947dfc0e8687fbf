"""uvicorn's HTTP/1.1 protocol, with the limits and the care for clients that kvindex promises."""

import asyncio
import logging
from collections import deque
from collections.abc import Container, Coroutine
from functools import lru_cache, partial
from typing import Any, cast

import httptools
from uvicorn._types import ASGI3Application
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle
from uvicorn.server import ServerState

from kvindex.app.api.replies import Failure, Reply
from kvindex.budget import Allotment, BodyBudget
from kvindex.errors import OverloadedError

MAX_HEAD_BYTES = 65_536
"""The most that a URL and its headers may take, and also a run of chunk extensions or trailers."""
KEEP_ALIVE_SECONDS = 120
"""Longer than clients keep idle connections (Go: 90 s), so that we never close one as a request is sent."""
MIN_BYTES_A_SECOND = 16_384
MAX_LAG_SECONDS = 30
"""How far a request may fall behind that pace while it arrives. Being ahead earns it nothing."""

_TOO_SLOW = Failure(
    408, "too_slow", f"the request fell {MAX_LAG_SECONDS} s behind {MIN_BYTES_A_SECOND} bytes a second"
)
_MALFORMED = Failure(400, "bad_request", "this is not an HTTP/1.1 request")
_LONG_HEAD = Failure(431, "too_large", f"the URL and headers take more than {MAX_HEAD_BYTES} bytes")
_SILENT = logging.Logger("silent", logging.CRITICAL + 1)
"""The logger of uvicorn's request cycle, which would quote an error's text, and so perhaps a prompt."""
_LONG_READ_BYTES = 131_072
"""After such a read, others have their turn. The loop would otherwise read 8 MB from each upload in a row."""
_REPLY_START = b"HTTP/1.1 "
_PROBE_PAUSES = (0.002, 0.02, 0.1, 0.4, 1.5, 4, 8, 16)
"""The seconds between the bytes of that start, when they are sent ahead."""


class _PipelineFlow(FlowControl):
    """Flow control that reads no further while requests are queued, so that the queue stays bounded."""

    def __init__(self, transport: asyncio.Transport, pipeline: deque[Any]) -> None:
        super().__init__(transport)
        self._pipeline = pipeline

    def resume_reading(self) -> None:
        if not self._pipeline:
            super().resume_reading()


class _ProbingTransport:
    """A transport that finds out whether a client that has shut its side is still there to read.

    A client that has gone sends the same FIN as one that waits. Only a write tells them apart: the first
    answers it with a reset, which fails the next. So the bytes with which every reply starts are sent ahead,
    one at a time, and left out of the reply. A client that waits reads just what it would have read.
    """

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._num_ahead: int | None = 0
        """None once the reply has begun."""
        self._probe()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        num_ahead, self._num_ahead = self._num_ahead, None
        self._transport.write(data[num_ahead:])

    def _probe(self) -> None:
        if (place := self._num_ahead) is not None and not self._transport.is_closing():
            self._num_ahead = place + 1
            self._transport.write(_REPLY_START[place : place + 1])
            if place < len(_PROBE_PAUSES):
                asyncio.get_running_loop().call_later(_PROBE_PAUSES[place], self._probe)


class _Body:
    """The body of a request in the ordinary lane, as the budget knows it."""

    def __init__(self, cycle: RequestResponseCycle, budget: BodyBudget) -> None:
        self._cycle = cycle
        self._max_bytes = budget.max_body_bytes
        self._refusal: str | None = None
        self.allotment = budget.admit(self._refuse)

    def count(self, num_bytes: int) -> None:
        """Take room for one more piece. What is past the limit on one body is for its route to refuse."""
        if self._refusal is None and not self._cycle.response_started:
            try:
                self.allotment.resize(min(self.allotment.num_bytes + num_bytes, self._max_bytes))
            except OverloadedError as error:
                self._refuse(error)

    async def receive(self) -> Any:
        message = await self._cycle.receive()
        if self._refusal and not self._cycle.response_started:
            raise OverloadedError(self._refusal)
        return message

    def _refuse(self, error: OverloadedError) -> None:
        self._refusal = str(error)
        self._cycle.message_event.set()


class DrainableState(ServerState):
    """What a server shares with its connections."""

    is_draining = False
    """Whether each reply is its connection's last."""


class HttpProtocol(HttpToolsProtocol):
    """One connection. It differs from uvicorn's own in these ways:

    - A head past MAX_HEAD_BYTES is a 431, what is not HTTP is a 400, and both are JSON.
    - A connection is closed once nothing moves on it, even in the middle of a request.
    - Bodies take their room from one budget, and a request that arrives too slowly is a 408.
    - The work on a question is dropped when its client has gone.
    - An offer to upgrade is declined, and the request keeps its body. Java's client offers h2c unasked.
    - A client that has shut its own side, or has sent junk, still gets the replies that it is owed.
    - A client that is refused while it sends its body gets to read the refusal.
    - An HTTP/1.0 client gets neither chunks nor interim replies.
    """

    server_state: DrainableState

    def __init__(self, budget: BodyBudget, droppable: Container[str], **options: Any) -> None:
        """`droppable` has the paths whose requests are of no use once nobody waits for the reply."""
        super().__init__(**options)
        self._budget = budget
        self._droppable = droppable
        self._arriving: Allotment | None = None
        """That of the body which is being read."""
        self._unstarted: dict[RequestResponseCycle, _Body] = {}
        self._last_body: _Body | None = None
        self._droppable_task: asyncio.Task[None] | None = None
        self._is_between_requests = True
        self._bytes_since_tick = 0
        self._lag_seconds = 0.0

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
        if self._droppable_task:
            self._droppable_task.cancel()
        for body in self._unstarted.values():
            body.allotment.release()
        self._unstarted.clear()
        if self._arriving:
            self._arriving.release()
        super().connection_lost(exc)

    def tick(self) -> None:
        """Count one more second, and close the connection if its client has kept it waiting for too long."""
        is_our_turn = self._owes_reply() and not self.flow.write_paused
        self._idle_seconds = 0 if is_our_turn else self._idle_seconds + 1
        if self._idle_seconds > KEEP_ALIVE_SECONDS:
            self.transport.abort()
        earned_seconds, self._bytes_since_tick = self._bytes_since_tick / MIN_BYTES_A_SECOND, 0
        if not (self._is_between_requests or self._is_ending or self._owes_reply() or self.flow.read_paused):
            self._lag_seconds = max(0, self._lag_seconds + 1 - earned_seconds)
            if self._arriving:
                self._arriving.is_stalled = self._lag_seconds >= 1
            if self._lag_seconds > MAX_LAG_SECONDS:
                self._end(_TOO_SLOW)

    @property
    def is_in_use(self) -> bool:
        """Whether anything has moved on it in the last second or two."""
        return self._idle_seconds <= 1

    def data_received(self, data: bytes) -> None:
        self._idle_seconds = 0
        self._unparsed_bytes += len(data)
        self._bytes_since_tick += len(data)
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
                else:
                    self._give_way(len(data))
                return

    def eof_received(self) -> bool:  # type: ignore[override]
        if not (self._close_after_replies() and self.transport.can_write_eof()):
            return False
        answered = self._last_started
        if answered and answered.response_complete:
            answered = None
        if self._droppable_task and not (answered and answered.response_started):
            self.transport = cast(asyncio.Transport, _ProbingTransport(self.transport))
            if answered:
                answered.transport = self.transport
        return True

    def resume_writing(self) -> None:
        self._idle_seconds = 0
        super().resume_writing()

    def on_message_begin(self) -> None:
        self._is_between_requests = False
        super().on_message_begin()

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
        self.cycle.keep_alive &= self.parser.should_keep_alive()
        if self.pipeline:
            self._unstarted[self.cycle] = self._admit(self.cycle)
        self._is_in_body, self._unparsed_bytes = True, 0
        self.headers = []  # Trailers come here, and must not pass for headers.

    def on_body(self, body: bytes) -> None:
        self._unparsed_bytes = 0
        if self._last_body:
            self._last_body.count(len(body))
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._is_between_requests, self._lag_seconds = True, 0
        if self._is_in_body:
            self._is_in_body, self._head_bytes, self._last_whole = False, 0, self.cycle
            if self._arriving:
                self._arriving.end_arrival()
            self._arriving = self._last_body = None
            super().on_message_complete()
            self.flow.resume_reading()  # Otherwise the client's leaving would not be seen.

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._unset_keepalive_if_required()  # `tick` stands in for uvicorn's timer.

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: ASGI3Application) -> None:
        body = self._unstarted.pop(cycle, None) or self._admit(cycle)

        async def run(scope: Any, *_: object) -> None:
            await app(scope, body.receive, _ReplySender(cycle, self.server_state).send)

        self._last_started = cycle
        self._run(cycle.run_asgi(run), cycle.scope["path"], body.allotment)

    def _give_way(self, num_read: int) -> None:
        if num_read >= _LONG_READ_BYTES and not (self._is_between_requests or self.flow.read_paused):
            self.flow.pause_reading()
            self.loop.call_soon(self._read_on)

    def _read_on(self) -> None:
        if not self.transport.is_closing():
            self.flow.resume_reading()

    def _admit(self, cycle: RequestResponseCycle) -> _Body:
        self._last_body = _Body(cycle, self._budget)
        self._arriving = self._last_body.allotment
        return self._last_body

    def _run(self, work: Coroutine[Any, Any, None], path: str, allotment: Allotment) -> None:
        """Answer a request in a task, which keeps the body's room until it ends."""
        task = self.loop.create_task(work)
        self._droppable_task = task if path in self._droppable else None
        self.tasks.add(task)
        task.add_done_callback(partial(self._finish, allotment))

    def _finish(self, allotment: Allotment, task: asyncio.Task[None]) -> None:
        allotment.release()
        self.tasks.discard(task)
        if self._arriving is allotment:
            self._arriving = self._last_body = None
        if self._droppable_task is task:
            self._droppable_task = None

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

    def _has_replied_early(self) -> bool:
        """Whether the request that is being read has had its reply already."""
        return self._is_in_body and self.cycle.response_started

    def _close_after_replies(self) -> bool:
        """Make the last whole request the connection's last. Returns whether its reply is still to come."""
        self._is_ending = True
        if self._last_whole:
            self._last_whole.keep_alive = False
        return self._owes_reply()

    def _end(self, failure: Failure) -> None:
        """Read no more. The client is told why, unless it is owed a reply or this request has had one."""
        if not self._close_after_replies():
            if not self._has_replied_early():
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
            if not cycle.keep_alive:  # Older versions of uvicorn would close without saying so.
                message = message | {"headers": [*message["headers"], (b"connection", b"close")]}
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
