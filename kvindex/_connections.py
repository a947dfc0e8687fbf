"""The clients' connections, on which a deadline bounds a whole call.

httpx's own timeouts start anew with each read and write, and leave out the look-up of the host's name.
"""

import asyncio
import os
import socket
import ssl
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import httpcore
import httpx

from kvindex.indexer.hosts import ip_of

_MOST_IDLE = 32
_IDLE_SECONDS = 5


class _Deadline(threading.local):
    """The end of the call that each thread is making."""

    at = 0.0

    def seconds_left(self) -> float:
        if (seconds := self.at - time.monotonic()) <= 0:
            raise TimeoutError
        return seconds


class AsyncConnections:
    """The connections of one event loop. Each has a transport of its own, which is closed if its call fails.

    A shared transport would keep some connections of cancelled calls for ever, and is slow when it has many.
    """

    def __init__(self, tls: ssl.SSLContext) -> None:
        self._tls = tls
        self._idle: list[httpx.AsyncHTTPTransport] = []
        self._loop: asyncio.AbstractEventLoop | None = None
        self._is_closed = False

    async def fetch(self, request: httpx.Request, seconds: float) -> httpx.Response:
        """Send a request and read its reply. Raises TimeoutError or httpx's errors."""
        self._keep_to_this_loop()
        transport = self._idle.pop() if self._idle else httpx.AsyncHTTPTransport(verify=self._tls)
        is_kept = False
        try:
            async with asyncio.timeout(seconds):
                response = await transport.handle_async_request(request)
                await response.aread()
            is_kept = len(self._idle) < _MOST_IDLE and not self._is_closed
            return response
        finally:
            if is_kept:
                self._idle.append(transport)
            else:
                await transport.aclose()

    async def aclose(self) -> None:
        """Close the idle connections now, and the others when their calls end."""
        self._is_closed = True
        self._keep_to_this_loop()
        while self._idle:
            await self._idle.pop().aclose()

    def _keep_to_this_loop(self) -> None:
        """Forget the connections of an earlier `asyncio.run`, which cannot be used or closed any more."""
        if self._loop is not (loop := asyncio.get_running_loop()):
            self._loop, self._idle = loop, []


class BlockingConnections(httpx.HTTPTransport):
    """A pool of connections that any number of threads may use."""

    def __init__(self, tls: ssl.SSLContext) -> None:
        self._tls = tls
        self._deadline = _Deadline()
        self._open_pool()

    def _open_pool(self) -> None:
        self._pool = httpcore.ConnectionPool(
            ssl_context=self._tls,
            max_connections=None,
            max_keepalive_connections=_MOST_IDLE,
            keepalive_expiry=_IDLE_SECONDS,
            network_backend=_Network(self._deadline),
        )
        self._pid = os.getpid()

    def fetch(self, request: httpx.Request, seconds: float) -> httpx.Response:
        """Send a request and read its reply. Raises TimeoutError or httpx's errors."""
        if self._pid != os.getpid():  # On a connection from before a fork, processes would swap replies.
            self._open_pool()
        self._deadline.at = time.monotonic() + seconds
        response = self.handle_request(request)
        try:
            response.read()
        finally:
            response.close()
        return response


class _Network(httpcore.SyncBackend):
    """Opens connections within the deadline."""

    def __init__(self, deadline: _Deadline) -> None:
        self._deadline = deadline

    def connect_tcp(self, host: str, port: int, *_: Any, **__: Any) -> httpcore.NetworkStream:
        *first, last = addresses = _addresses_of(host, self._deadline.seconds_left())
        for number, address in enumerate(first):
            share = self._deadline.seconds_left() / (len(addresses) - number)
            with suppress(httpcore.ConnectError, httpcore.ConnectTimeout):
                return _Stream(super().connect_tcp(address, port, share), self._deadline)
        return _Stream(super().connect_tcp(last, port, self._deadline.seconds_left()), self._deadline)


class _Stream(httpcore.NetworkStream):
    """A connection on which each step gets only the time that is left."""

    def __init__(self, stream: httpcore.NetworkStream, deadline: _Deadline) -> None:
        self._stream = stream
        self._deadline = deadline

    def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        return self._stream.read(max_bytes, self._deadline.seconds_left())

    def write(self, buffer: bytes, timeout: float | None = None) -> None:
        connection, rest = self._stream.get_extra_info("socket"), memoryview(buffer)
        try:
            while rest:
                connection.settimeout(self._deadline.seconds_left())
                rest = rest[connection.send(rest) :]
        except TimeoutError:
            raise
        except OSError as error:  # Told so, httpcore still reads a refusal that was sent early.
            raise httpcore.WriteError(error) from None

    def start_tls(
        self, ssl_context: ssl.SSLContext, server_hostname: str | None = None, timeout: float | None = None
    ) -> httpcore.NetworkStream:
        seconds = max(self._deadline.at - time.monotonic(), 1e-6)  # If it fails, it closes the socket.
        return _Stream(self._stream.start_tls(ssl_context, server_hostname, seconds), self._deadline)

    def get_extra_info(self, info: str) -> Any:
        return self._stream.get_extra_info(info)

    def close(self) -> None:
        self._stream.close()


def _addresses_of(host: str, seconds: float) -> list[str]:
    """Look a name up. The system's resolver cannot be interrupted, so a thread waits for it."""
    if ip_of(host):
        return [host]
    found: Future[list[str]] = Future()

    def look_up() -> None:
        try:
            entries = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
            found.set_result([str(entry[4][0]) for entry in entries])
        except (OSError, UnicodeError) as error:
            found.set_exception(httpcore.ConnectError(error))

    threading.Thread(target=look_up, name="kvindex-resolve", daemon=True).start()
    return found.result(seconds)
