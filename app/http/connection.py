"""HTTP/1.1 on one connection. An answer that needs no waiting is written in the call that read its request.

An ASGI server starts a task for each request and copies it into dictionaries, which costs more than a score.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Protocol, cast
from urllib.parse import unquote

import httptools

from app.http.errors import error_body
from app.http.exchange import Reply, Request

logger = logging.getLogger("kvindex")

MAX_HEAD_BYTES = 65_536

_STATUS_LINES: dict[int, bytes] = {
    status: b"HTTP/1.1 %d %b\r\n" % (status, status.phrase.encode()) for status in HTTPStatus
}
_MALFORMED = Reply(400, error_body("bad_request", "this is not an HTTP/1.1 request"))
_LONG_HEAD = Reply(431, error_body("too_large", f"the URL and headers take more than {MAX_HEAD_BYTES} bytes"))


class Answerer(Protocol):
    def refusal(self, request: Request, size: int) -> Reply | None:
        """Asked before the body is read, and again as a body of unknown size grows."""

    def answer(self, request: Request, connection: "Connection") -> Awaitable[None] | None:
        """Send the reply now, or return the work that will."""


class Site(Protocol):
    answerer: Answerer
    connections: "set[Connection]"
    tasks: set[asyncio.Future[None]]
    date_line: bytes


class Connection(asyncio.Protocol):
    """Answers go in order. A refused request's body is read and dropped, so that its client hears us."""

    def __init__(self, site: Site) -> None:
        self.idle_ticks = 0
        self._site = site
        self._answerer = site.answerer
        self._parser = httptools.HttpRequestParser(self)
        self._url = b""
        self._headers: dict[bytes, bytes] = {}
        self._head_bytes = 0
        self._reading: Request | None = None
        self._pieces: list[bytes] = []
        self._size = self._promised = 0
        self._is_refused = self._is_last = self._is_paused = False
        self._waiting: deque[tuple[Request, Reply | None]] = deque()
        self._task: asyncio.Future[None] | None = None
        self._writable = asyncio.Event()
        self._writable.set()

    def finish(self) -> None:
        """Read no more, and close once what has been read is answered."""
        self._is_last = True
        self._go_on()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._site.connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._site.connections.discard(self)
        self._waiting.clear()
        self._pieces.clear()
        self._writable.set()
        del self._parser  # It holds us, and a cycle would wait for the collector.

    def eof_received(self) -> bool:
        """A client that has only shut its own side still gets its answers."""
        self._is_last = True
        return bool(self._task or self._waiting) and self.transport.can_write_eof()

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()
        self._go_on()

    def data_received(self, data: bytes) -> None:
        if self._is_last:
            return
        self.idle_ticks = 0
        self._head_bytes += len(data)
        try:
            while True:
                try:
                    self._parser.feed_data(data)
                    break
                except httptools.HttpParserUpgrade as upgrade:
                    data = self._decline_upgrade() + data[upgrade.args[0] :]
        except httptools.HttpParserError:
            self._end_with(_MALFORMED)
        if self._head_bytes > MAX_HEAD_BYTES:
            self._end_with(_LONG_HEAD)
        self._go_on()

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        if self._reading:  # The head that `_decline_upgrade` made up.
            return
        parser, headers, url = self._parser, self._headers, self._url
        path, _, query = url.partition(b"?")
        if not path.startswith(b"/") and b"://" in path:
            path = httptools.parse_url(url).path or b"/"
        method, name = parser.get_method().decode(), path.decode("latin-1")
        request = Request(b"", headers, method, unquote(name) if "%" in name else name, query)
        request.is_last = not parser.should_keep_alive() or parser.get_http_version() != "1.1"
        self._reading, self._head_bytes = request, 0
        self._promised = int(headers.get(b"content-length", 0))
        self._check(request, self._promised)
        if b"expect" in headers and not self._is_refused and not (self._task or self._waiting):
            self.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, piece: bytes) -> None:
        self._size, self._head_bytes = self._size + len(piece), 0
        if self._size > self._promised and self._reading and not self._is_refused:
            self._check(self._reading, self._size)
        if not self._is_refused:
            self._pieces.append(piece)

    def on_message_complete(self) -> None:
        if not (request := self._reading) or self._parser.should_upgrade():
            return
        if not self._is_refused:
            request.body = b"".join(self._pieces)
            self._waiting.append((request, None))
        self._url, self._headers, self._pieces, self._reading = b"", {}, [], None
        self._size, self._is_refused = 0, False

    def send(self, request: Request, reply: Reply) -> None:
        body = reply.body
        framing = b"content-length: %d\r\n" % len(body)
        if body:
            framing += b"content-type: %b\r\n" % reply.content_type
        self._write(self._head(request, reply, framing) + (b"" if request.method == "HEAD" else body))
        if request.is_last:
            self.transport.close()

    def start_stream(self, request: Request, reply: Reply) -> Callable[[bytes], Awaitable[None]]:
        """Returns what sends each chunk, the last being empty. That raises OSError if the client has left."""

        async def send_chunk(chunk: bytes) -> None:
            await self._writable.wait()
            if self.transport.is_closing():
                raise ConnectionResetError
            self.idle_ticks = 0
            self._write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
            if request.is_last and not chunk:
                self.transport.close()

        framing = b"transfer-encoding: chunked\r\ncontent-type: %b\r\n" % reply.content_type
        self._write(self._head(request, reply, framing))
        return send_chunk

    def _head(self, request: Request, reply: Reply, framing: bytes) -> bytes:
        for header in reply.headers:
            framing += b"%b: %b\r\n" % header
        ending = b"connection: close\r\n\r\n" if request.is_last else b"\r\n"
        return _STATUS_LINES[reply.status] + self._site.date_line + framing + ending

    def _write(self, data: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.write(data)

    def _check(self, request: Request, size: int) -> None:
        if refusal := self._answerer.refusal(request, size):
            request.is_last |= b"expect" in request.headers  # Its body may never come.
            self._is_refused = True
            self._pieces.clear()
            self._waiting.append((request, refusal))

    def _end_with(self, reply: Reply) -> None:
        self._is_last = True
        self._waiting.append((Request(b"", is_last=True), reply))

    def _decline_upgrade(self) -> bytes:
        """Java's client offers h2c unasked, and the parser stops there. Returns a head for a new one."""
        self._parser = httptools.HttpRequestParser(self)
        framing = [
            item for item in self._headers.items() if item[0] in (b"content-length", b"transfer-encoding")
        ]
        return b"POST / HTTP/1.1\r\n%b\r\n" % b"".join(b"%b: %b\r\n" % item for item in framing)

    def _go_on(self) -> None:
        """Answer what has been read. While anything has to wait, no more is read."""
        waiting, transport = self._waiting, self.transport
        while waiting and not self._task and self._writable.is_set() and not transport.is_closing():
            request, refusal = waiting.popleft()
            if refusal:
                self.send(request, refusal)
            elif work := self._answerer.answer(request, self):
                self._task = asyncio.ensure_future(work)
                self._site.tasks.add(self._task)
                self._task.add_done_callback(self._on_done)
        if transport.is_closing():
            return
        if self._is_last and not (waiting or self._task):
            transport.close()
        elif self._is_paused != bool(waiting):
            self._is_paused = bool(waiting)
            (transport.pause_reading if waiting else transport.resume_reading)()

    def _on_done(self, task: asyncio.Future[None]) -> None:
        self._site.tasks.discard(task)
        self._task, self.idle_ticks = None, 0
        if error := task.cancelled() or task.exception():
            logger.warning(
                "a reply was cut short by %s", "the shutdown" if error is True else type(error).__name__
            )
            self.transport.abort()
        self._go_on()
