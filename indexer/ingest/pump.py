"""Reading many ZMQ sockets on the event loop, in slices short enough not to delay a score."""

import asyncio
import logging
import time
from collections.abc import Callable

import zmq

from indexer.ingest.sockets import Context, Socket, open_socket
from indexer.store import MemoryStore

logger = logging.getLogger("kvindex")

SLICE_SECONDS = 0.001


class Pump:
    """It reads nothing until it is started, and sweeps the store when it has nothing to read."""

    def __init__(self, store: MemoryStore, max_frame_bytes: int) -> None:
        self._store = store
        self._max_frame_bytes = max_frame_bytes
        self._loop = asyncio.get_running_loop()
        self._context: Context = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, self._context.get(zmq.SOCKET_LIMIT))
        self._readers: dict[Socket, Callable[[], None]] = {}
        self._ready: dict[Socket, None] = {}
        self._next_slice: asyncio.Handle | None = None
        self._is_started = False

    def open(self, kind: int, endpoint: str, read_one: Callable[[], None]) -> Socket:
        """`read_one` must take one message without waiting, or raise zmq.Again."""
        socket = open_socket(self._context, kind, endpoint, self._max_frame_bytes)
        self._readers[socket] = read_one
        self._loop.add_reader(socket.fileno(), self.wake, socket)
        self.wake(socket)
        return socket

    def discard(self, socket: Socket) -> None:
        del self._readers[socket]
        self._ready.pop(socket, None)
        self._loop.remove_reader(socket.fileno())
        socket.close()

    def start(self) -> None:
        self._is_started = True
        self.wake()

    def wake(self, socket: Socket | None = None) -> None:
        """Call after any call on a socket, which may use up its descriptor's one signal."""
        if socket is not None:
            self._ready[socket] = None
            if not self._is_started:
                socket.get(zmq.EVENTS)
        if self._next_slice is None and self._is_started:
            self._next_slice = self._loop.call_soon(self._run_slice)

    def close(self) -> None:
        self._is_started = False
        if self._next_slice:
            self._next_slice.cancel()
        for socket in list(self._readers):
            self.discard(socket)
        self._context.destroy(linger=0)

    def _run_slice(self) -> None:
        """Take one message from each ready socket in turn, so that a busy one cannot starve the rest."""
        store, ready = self._store, self._ready
        deadline = time.monotonic() + SLICE_SECONDS
        while ready or store.needs_sweep:
            if time.monotonic() > deadline:
                self._next_slice = self._loop.call_soon(self._run_slice)
                return
            if not ready:
                store.sweep()
                continue
            socket = next(iter(ready))
            del ready[socket]
            try:
                self._readers[socket]()
            except zmq.Again:
                continue
            except Exception:  # One message must not end ingest for every pod.
                logger.exception("a message could not be read")
            if socket in self._readers:
                ready[socket] = None
        self._next_slice = None
