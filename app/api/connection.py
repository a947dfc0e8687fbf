"""HTTP/1.1 on one connection. An answer that needs no waiting is written in the call that read its request.

An ASGI server starts a task for each request and copies it into dictionaries, which costs more than a score.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from functools import lru_cache
from http import HTTPStatus
from typing import Protocol, cast

from kvindex.app.api.exchange import Headers, Reply, Request
from kvindex.app.api.framing import CONTINUE, RequestReader

logger = logging.getLogger("kvindex")


class Answerer(Protocol):
    def refusal(self, request: Request, size: int) -> Reply | None: ...
    def answer(self, request: Request, connection: "Connection") -> Awaitable[None] | None:
        """Send the reply now, or return the work that will."""


class Site(Protocol):
    answerer: Answerer
    connections: "set[Connection]"
    tasks: set[asyncio.Future[None]]
    date_line: bytes


class Connection(asyncio.Protocol):
    """Answers go in order."""

    def __init__(self, site: Site) -> None:
        self.idle_ticks = 0
        self._site = site
        self._reader = RequestReader(site.answerer.refusal)
        self.lost = asyncio.Event()
        self._is_paused = False
        self._answering: Request | None = None
        self._task: asyncio.Future[None] | None = None
        self._writable = asyncio.Event()
        self._writable.set()

    def finish(self) -> None:
        """Close once the requests that have begun are answered."""
        if not self._reader.finish() and self._task and self._answering:
            self._answering.is_last = True
        self._go_on()

    @property
    def is_working(self) -> bool:
        """Whether it is we who keep it waiting, and not its client."""
        return self._task is not None and self._writable.is_set()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._site.connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._site.connections.discard(self)
        self._reader.close()
        self.lost.set()
        self._writable.set()

    def eof_received(self) -> bool:
        """A client that has only shut its own side still gets its answers."""
        self._reader.has_ended = True
        return bool(self._task or self._reader.ready) and self.transport.can_write_eof()

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()
        self._go_on()

    def data_received(self, data: bytes) -> None:
        self.idle_ticks = 0
        self._reader.feed(data)
        self._go_on()

    def send(self, request: Request, reply: Reply) -> None:
        body = reply.body
        head = self._head(request, reply, b"content-length: %d\r\n" % len(body), bool(body))
        if not self.transport.is_closing():
            self.transport.write(head if request.method == "HEAD" else head + body)

    def start_stream(self, request: Request, reply: Reply) -> Callable[[bytes], Awaitable[None]]:
        """Returns what sends each chunk, the last being empty."""

        async def send_chunk(chunk: bytes) -> None:
            await self._writable.wait()
            if self.transport.is_closing():
                await self.lost.wait()
                return
            self.idle_ticks = 0
            self.transport.write(chunk if request.is_old else b"%x\r\n%b\r\n" % (len(chunk), chunk))

        framing = b"" if request.is_old else b"transfer-encoding: chunked\r\n"
        if not self.transport.is_closing():
            self.transport.write(self._head(request, reply, framing, True))
        return send_chunk

    def _head(self, request: Request, reply: Reply, framing: bytes, has_body: bool) -> bytes:
        lines = _fixed_lines(
            reply.status, reply.content_type if has_body else None, reply.headers, request.is_last
        )
        return b"%b%b%b\r\n" % (lines, self._site.date_line, framing)

    def _go_on(self) -> None:
        """Answer what has been read. While anything has to wait, no more is read."""
        waiting, transport = self._reader.ready, self.transport
        while waiting and not self._task and self._writable.is_set() and not transport.is_closing():
            request, reply = waiting.popleft()
            if reply is CONTINUE:
                transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            elif reply:
                self.send(request, reply)
            elif work := self._site.answerer.answer(request, self):
                self._answering, self._task = request, asyncio.ensure_future(work)
                self._site.tasks.add(self._task)
                self._task.add_done_callback(self._on_done)
        if not (waiting or self._is_paused or self._reader.has_ended) or transport.is_closing():
            return
        if self._reader.has_ended and not (waiting or self._task):
            transport.close()
        elif self._is_paused != bool(waiting):
            self._is_paused = bool(waiting)
            (transport.pause_reading if waiting else transport.resume_reading)()

    def _on_done(self, task: asyncio.Future[None]) -> None:
        self._site.tasks.discard(task)
        self._answering = self._task = None
        if error := task.cancelled() or task.exception():
            logger.warning(
                "a reply was cut short by %s", "the shutdown" if error is True else type(error).__name__
            )
            self.transport.abort()
        self._go_on()


@lru_cache(64)
def _fixed_lines(status: int, content_type: bytes | None, headers: Headers, is_last: bool) -> bytes:
    headers += ((b"content-type", content_type),) if content_type else ()
    headers += ((b"connection", b"close"),) if is_last else ()
    status_line = b"HTTP/1.1 %d %b\r\n" % (status, HTTPStatus(status).phrase.encode())
    return status_line + b"".join(b"%b: %b\r\n" % header for header in headers)
