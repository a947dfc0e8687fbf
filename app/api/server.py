"""The HTTP server: uvicorn, on a socket and an event loop that it is given."""

import asyncio
import os
import socket
import ssl
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import cast

import uvicorn
from fastapi import FastAPI

from kvindex.app.api.protocol import DrainableState, HttpProtocol
from kvindex.errors import SettingError

SHUTDOWN_SECONDS = 5
PARTING_SECONDS = 1.0
"""How long a connection in use has to send a last request, since closing it might cross that on the way."""
ACCEPTS_A_TURN = 16
"""libuv accepts one connection from a descriptor in each turn of the loop, which is slow on a busy loop."""


class HttpServer(uvicorn.Server):
    """Serves until `stop` is called. It handles no signal, and logs no request."""

    server_state: DrainableState

    def __init__(
        self, app: FastAPI, protocol: Callable[..., HttpProtocol], tls: ssl.SSLContext | None
    ) -> None:
        config = uvicorn.Config(
            app,
            http=cast(type[HttpProtocol], protocol),
            ws="none",
            lifespan="off",
            workers=1,
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=SHUTDOWN_SECONDS,
            ssl_context_factory=(lambda *_: tls) if tls else None,
        )
        super().__init__(config)
        self.server_state = DrainableState()
        self._stopped = asyncio.Event()

    def drain(self) -> None:
        """Answer with `Connection: close` from now on, so that clients connect anew, and so elsewhere."""
        self.server_state.is_draining = True

    def stop(self) -> None:
        """Close idle connections, and give the requests that have begun SHUTDOWN_SECONDS to end."""
        self._stopped.set()

    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await self.on_tick(0)
        await super().startup([each.dup() for each in sockets or () for _ in range(ACCEPTS_A_TURN)])

    async def main_loop(self) -> None:
        """Once a second, renew the Date header and close the connections that have stalled."""
        while not self._stopped.is_set():
            await self.on_tick(0)
            for connection in self._connections():
                connection.tick()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stopped.wait(), 1)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Shut down, and leave no connection or task behind on the loop."""
        for server in self.servers:
            server.close()
        for listener in sockets or ():
            listener.close()
        deadline = time.monotonic() + PARTING_SECONDS * self.server_state.is_draining
        while time.monotonic() < deadline and any(each.is_in_use for each in self._connections()):
            await asyncio.sleep(0.01)
        await super().shutdown(sockets)
        for connection in self._connections():
            connection.transport.abort()
        await asyncio.gather(*self.server_state.tasks, return_exceptions=True)

    def _connections(self) -> list[HttpProtocol]:
        return cast(list[HttpProtocol], list(self.server_state.connections))


def listen(host: str, port: int) -> socket.socket:
    """Return a listening socket. Raises SettingError."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((socket.getaddrinfo(host, port, family)[0][4][0], port), family=family)
    except (OSError, UnicodeError) as error:
        code = getattr(error, "errno", None) or 0
        cause = os.strerror(code) if code > 0 else getattr(error, "strerror", error)
        raise SettingError(f"cannot listen on {host}:{port}: {cause}") from None


def load_certificate(chain: str, key: str | None) -> ssl.SSLContext:
    """Return a server's TLS context. Raises SettingError."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(chain, key, "")
    except OSError as error:
        raise SettingError(f"--tls-cert and --tls-key cannot be used: {error.strerror or error}") from None
    return context
