"""Running the service until a signal ends it."""

import asyncio
import gc
import logging
import os
import signal
import socket
import ssl
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack, aclosing, suppress
from typing import Any

import uvloop

from kvindex.app.api.access import Access
from kvindex.app.api.application import Application
from kvindex.app.api.listener import Listener
from kvindex.app.process import on_stop_signals, prepare_process
from kvindex.app.runtime import Runtime
from kvindex.app.settings import Settings
from kvindex.app.tools.captures.recorded import RecordedState
from kvindex.errors import SettingError
from kvindex.indexer import core
from kvindex.indexer.hosts import with_port

logger = logging.getLogger("kvindex")

Companion = Callable[[str], Coroutine[Any, Any, None]]


def run_server(
    settings: Settings, companion: Companion | None = None, recorded: RecordedState | None = None
) -> None:
    """`companion` is given the service's URL and runs beside it. When it ends, so does the service."""
    prepare_process(settings)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # A requested stop is no failure.
    with (
        _listen(settings.host, settings.port) as listener,
        suppress(KeyboardInterrupt, asyncio.CancelledError),
    ):
        uvloop.run(_serve(settings, listener, companion, recorded))


async def _serve(
    settings: Settings, listener: socket.socket, companion: Companion | None, recorded: RecordedState | None
) -> None:
    # A signal ends the start between two steps, never within one. Later it must not cut short the last save.
    on_stop_signals((asyncio.current_task() or asyncio.Future()).cancel)
    host = listener.getsockname()[0]
    access = Access(
        settings.api_key, host, (with_port(settings.host, listener.getsockname()[1]), *settings.allowed_host)
    )
    async with aclosing(Runtime(settings, recorded)) as service, AsyncExitStack() as exits:
        tls = _load_certificate(settings)
        await service.start()
        if settings.grpc_port is not None:
            from kvindex.app.api.peers.llmd.grpc_api import GrpcApi

            _listen(host, settings.grpc_port).close()  # gRPC would report a taken port in many lines.
            grpc_api = await exits.enter_async_context(aclosing(GrpcApi(service, access)))
            logger.info("gRPC is on port %d", await grpc_api.start(host, settings.grpc_port))
        server, stop = Listener(Application(service, access)), asyncio.Event()
        on_stop_signals(stop.set)
        url = _url(listener, "https" if settings.tls_cert else "http")
        gc.freeze()  # Full collections would otherwise walk every imported module, and stall a score.
        logger.info("serving on %s with the %s core", url, core.NAME)
        beside = asyncio.create_task(companion(url) if companion else asyncio.Event().wait())
        beside.add_done_callback(lambda _: stop.set())
        try:
            await server.serve(listener, tls, stop)
        finally:
            beside.cancel()
            with suppress(asyncio.CancelledError):
                await beside


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((socket.getaddrinfo(host, port, family)[0][4][0], port), family=family)
    except (OSError, UnicodeError) as error:
        code = getattr(error, "errno", None) or 0
        cause = os.strerror(code) if code > 0 else getattr(error, "strerror", error)
        raise SettingError(f"cannot listen on {host}:{port}: {cause}") from None


def _load_certificate(settings: Settings) -> ssl.SSLContext | None:
    if not settings.tls_cert:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(settings.tls_cert, settings.tls_key, "")
    except OSError as error:
        raise SettingError(f"--tls-cert and --tls-key cannot be used: {error.strerror or error}") from None
    return context


def _url(listener: socket.socket, scheme: str) -> str:
    return f"{scheme}://{with_port(*listener.getsockname()[:2])}"
