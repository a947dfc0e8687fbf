"""Accepting connections, closing idle ones, and ending without cutting a reply short."""

import asyncio
import socket
import ssl
from email.utils import formatdate

from kvindex.app.api.connection import Answerer, Connection

# Longer than clients keep idle connections (Go: 90 s), so that we never close one as a request is sent.
KEEP_ALIVE_SECONDS = 120
SHUTDOWN_SECONDS = 5

_BACKLOG = 2048


class Listener:
    def __init__(self, answerer: Answerer) -> None:
        self.answerer = answerer
        self.connections: set[Connection] = set()
        self.tasks: set[asyncio.Future[None]] = set()
        self.date_line = b""

    async def serve(self, listening: socket.socket, tls: ssl.SSLContext | None, stop: asyncio.Event) -> None:
        self._tick()
        loop = asyncio.get_running_loop()
        server = await loop.create_server(lambda: Connection(self), sock=listening, ssl=tls, backlog=_BACKLOG)
        try:
            await stop.wait()
        finally:
            self._next_tick.cancel()
            server.close()
            await self._finish()

    def _tick(self) -> None:
        self.date_line = b"date: %b\r\n" % formatdate(usegmt=True).encode()
        for connection in list(self.connections):
            connection.idle_ticks = 0 if connection.is_working else connection.idle_ticks + 1
            if connection.idle_ticks > KEEP_ALIVE_SECONDS:
                connection.transport.abort()
        self._next_tick = asyncio.get_running_loop().call_later(1, self._tick)

    async def _finish(self) -> None:
        for connection in list(self.connections):
            connection.finish()
        deadline = asyncio.get_running_loop().time() + SHUTDOWN_SECONDS
        while (self.connections or self.tasks) and asyncio.get_running_loop().time() < deadline:
            await asyncio.sleep(0.01)
        for task in self.tasks:
            task.cancel()
        await asyncio.gather(*self.tasks, return_exceptions=True)
