"""The least that work can cost in this stack: processes that only receive requests, or only events."""

import asyncio
import select
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from multiprocessing import get_context
from typing import cast

import uvloop
import zmq

from bench.meter import Connection, Meter
from kvindex.app.allocator import keep_large_buffers
from kvindex.indexer import core
from kvindex.indexer.ingest.sockets import Context, open_socket
from kvindex.indexer.ingest.zmq_transport import LONGEST_REST_SECONDS


class _Sink(asyncio.Protocol):
    """Finds the end of each request, and sends an empty reply."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._missing = 0

    def data_received(self, data: bytes) -> None:
        if not self._missing:
            end = data.index(b"\r\n\r\n")
            self._missing = end + 4 + int(data[:end].partition(b"Content-Length:")[2] or 0)
        self._missing -= len(data)
        if not self._missing:
            self._transport.write(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n")


def _serve(listening: socket.socket) -> None:
    async def serve() -> None:
        await (await asyncio.get_running_loop().create_server(_Sink, sock=listening)).serve_forever()

    keep_large_buffers()
    uvloop.run(serve())


@contextmanager
def sink() -> Iterator[tuple[str, Meter]]:
    """A server on kvindex's event loop that drops its requests. Yields its URL and its meter."""
    with socket.create_server(("127.0.0.1", 0)) as listening:
        url = f"http://127.0.0.1:{listening.getsockname()[1]}/"
        server = get_context("spawn").Process(target=_serve, args=(listening,), daemon=True)
        server.start()
        try:
            with Connection(url) as connection:
                connection.ask(b"")  # Its start-up is then over.
            yield url, Meter(server.pid or 0)
        finally:
            server.kill()
            server.join()


def _receive(endpoints: Sequence[str]) -> None:
    context: Context = zmq.Context()
    signals, sockets = select.epoll(), {}
    for endpoint in endpoints:
        subscription = open_socket(context, zmq.SUB, 2**20)
        subscription.connect(endpoint)
        subscription.get(zmq.EVENTS)
        signals.register(subscription.fileno(), select.EPOLLIN)
        sockets[subscription.fileno()] = subscription
    while True:
        for descriptor, _ in signals.poll():
            while not core.receive_messages(sockets[descriptor], 64, 2**20)[1]:
                pass
        time.sleep(LONGEST_REST_SECONDS)


@contextmanager
def receiver(endpoints: Sequence[str]) -> Iterator[Meter]:
    """A process that takes messages from libzmq as often as kvindex does, and drops them."""
    process = get_context("spawn").Process(target=_receive, args=(endpoints,), daemon=True)
    process.start()
    try:
        yield Meter(process.pid or 0)
    finally:
        process.kill()
        process.join()
