"""The HTTP server: uvicorn, on a socket and an event loop that it is given."""

import asyncio
import os
import socket
import ssl
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import cast

import uvicorn
from fastapi import FastAPI

from kvindex.app.api.protocol import HttpProtocol
from kvindex.errors import SettingError

SHUTDOWN_SECONDS = 5


class HttpServer(uvicorn.Server):
    """Serves until `stop` is called. It handles no signal, and logs no request."""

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
        self._stopped = asyncio.Event()

    def stop(self) -> None:
        """Close idle connections, and give the requests that have begun SHUTDOWN_SECONDS to end."""
        self._stopped.set()

    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await self.on_tick(0)
        await super().startup(sockets)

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
