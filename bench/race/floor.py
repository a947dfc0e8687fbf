"""The least that work can cost in this stack: servers that only hash packed ids, or only receive events."""

import asyncio
import select
import socket
import time
from array import array
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from multiprocessing import get_context
from typing import cast

import uvloop
import zmq

from bench.meter import Meter
from bench.race.rounds import packed_body
from bench.workloads import Probe
from kvindex.app.allocator import keep_large_buffers
from kvindex.indexer import core
from kvindex.indexer.ingest.sockets import Context, open_socket
from kvindex.indexer.ingest.zmq_transport import LONGEST_REST_SECONDS


class _Hasher(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._pieces: list[bytes] = []
        self._missing = 0

    def data_received(self, data: bytes) -> None:
        if not self._missing:
            head, _, data = data.partition(b"\r\n\r\n")
            self._missing = int(head.rpartition(b" ")[2])
        self._pieces.append(data)
        self._missing -= len(data)
        if not self._missing:
            body, tokens, self._pieces = b"".join(self._pieces), array("I"), []
            tokens.frombytes(memoryview(body)[body.index(b"\n") + 1 :])
            core.chain_keys(tokens, 0, len(tokens) // 16, 0, 16, 0)
            self._transport.write(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n")


def _serve(listening: socket.socket) -> None:
    async def serve() -> None:
        await (await asyncio.get_running_loop().create_server(_Hasher, sock=listening)).serve_forever()

    keep_large_buffers()
    uvloop.run(serve())


def floors(probes: Mapping[str, Probe]) -> dict[str, float]:
    """Microseconds of CPU time a request."""
    with socket.create_server(("127.0.0.1", 0)) as listening:
        url = f"http://127.0.0.1:{listening.getsockname()[1]}/"
        server = get_context("spawn").Process(target=_serve, args=(listening,), daemon=True)
        server.start()
        try:
            meter = Meter(server.pid or 0)
            bodies = {
                name: [packed_body(prompt) for prompt in probe.prompts] for name, probe in probes.items()
            }
            meter.seconds_per_request(url, bodies["1k"])  # Its start-up goes into this.
            return {name: 1e6 * meter.seconds_per_request(url, bodies[name]) for name in ("1k", "8k", "128k")}
        finally:
            server.kill()
            server.join()


def _receive(endpoints: Sequence[str]) -> None:
    context: Context = zmq.Context()
    signals, sockets = select.epoll(), {}
    for endpoint in endpoints:
        subscription = open_socket(context, zmq.SUB, endpoint, 2**20)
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
