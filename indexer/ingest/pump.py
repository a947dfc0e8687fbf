"""Reading many ZMQ sockets on the event loop, in slices short enough not to delay a score."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec
import zmq

from kvindex.indexer.events.topics import Origin
from kvindex.indexer.index.local import LocalIndex
from kvindex.indexer.ingest.liveness import Connection
from kvindex.indexer.ingest.sockets import QUEUED_MESSAGES, Context, Socket, open_socket

logger = logging.getLogger("kvindex")

SLICE_SECONDS = 0.00025
RELIEF_SECONDS = 1.0
RUN_BYTES = 32_768

_MESSAGE_BYTES = 300
_REFILL_READS = QUEUED_MESSAGES // 2 + 1
"""libzmq reads from a connection again each time half of its queue has been taken."""
_SWEEP_REST_SECONDS = 0.002
"""A score by text takes several turns of the loop, and should not wait for a slice at each."""


class Received(msgspec.Struct, gc=False):
    frames: list[bytes]
    origin: Origin | None = None
    line: Connection | None = None


@dataclass(eq=False)
class Tap:
    """A socket, and what to do with its messages."""

    receive: Callable[[int], list[Received]]
    """Takes up to that many without waiting, or fewer once they make RUN_BYTES."""
    handle: Callable[[list[Received]], None]
    most: int = 1
    """How many to take before they are handled."""
    num_connections: Callable[[], int] = lambda: 0
    """Those that have heartbeats."""
    on_drained: Callable[[], None] = lambda: None
    set_aside: deque[Received] = field(default_factory=deque)
    reads: int = 0


def _size(message: Received) -> int:
    return _MESSAGE_BYTES + sum(map(len, message.frames))


class Pump:
    """It applies nothing until it is started, and sweeps the store when it has nothing to apply.

    A connection whose queue stays full hears no heartbeats either, and libzmq takes it for dead. So each is
    read enough to refill, every second, even if what is read must be set aside.
    """

    def __init__(self, index: LocalIndex, max_frame_bytes: int, max_aside_bytes: int) -> None:
        self._index = index
        self._max_frame_bytes = max_frame_bytes
        self._room = max_aside_bytes
        self._loop = asyncio.get_running_loop()
        self._context: Context = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, self._context.get(zmq.SOCKET_LIMIT))
        self._taps: dict[Socket, Tap] = {}
        self._ready: dict[Socket, None] = {}
        self._next_slice: asyncio.Handle | None = None
        self._is_started = False
        self._relieving = asyncio.create_task(self._keep_relieving())

    @property
    def has_set_aside(self) -> bool:
        return any(tap.set_aside for tap in self._taps.values())

    @property
    def is_idle(self) -> bool:
        """Whether every socket was empty at its last turn, with nothing set aside."""
        return not self._ready

    def open(self, kind: int, endpoint: str, tap: Tap) -> Socket:
        socket = open_socket(self._context, kind, endpoint, self._max_frame_bytes)
        self._taps[socket] = tap
        self._loop.add_reader(socket.fileno(), self.wake, socket)
        self.wake(socket)
        return socket

    def discard(self, socket: Socket) -> None:
        self._room += sum(map(_size, self._taps.pop(socket).set_aside))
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
        self._relieving.cancel()
        if self._next_slice:
            self._next_slice.cancel()
        for socket in list(self._taps):
            self.discard(socket)
        self._context.destroy(linger=0)

    def _run_slice(self) -> None:
        """Take a few messages from each ready socket in turn, so that a busy one cannot starve the rest."""
        index, ready = self._index, self._ready
        deadline = time.monotonic() + SLICE_SECONDS
        while ready and time.monotonic() < deadline:
            socket = next(iter(ready))
            del ready[socket]
            if self._take_some(self._taps[socket]) and socket in self._taps:
                ready[socket] = None
        while index.table.needs_sweep and time.monotonic() < deadline:
            index.table.sweep()
        self._next_slice = None
        if ready:
            self._next_slice = self._loop.call_soon(self._run_slice)
        elif index.table.needs_sweep:
            self._next_slice = self._loop.call_later(_SWEEP_REST_SECONDS, self._run_slice)

    def _take_some(self, tap: Tap) -> bool:
        """Returns whether there may be more."""
        try:
            if tap.set_aside:
                run = [tap.set_aside.popleft()]
                self._room += _size(run[0])
            else:
                run = tap.receive(tap.most)
                tap.reads += len(run)
            if not run:
                tap.on_drained()
                return False
            tap.handle(run)
        except Exception:  # One message must not end ingest for every pod.
            logger.exception("a message could not be read")
        return True

    async def _keep_relieving(self) -> None:
        while True:
            await asyncio.sleep(RELIEF_SECONDS)
            for socket, tap in list(self._taps.items()):
                wanted, tap.reads = tap.num_connections() * _REFILL_READS - tap.reads, 0
                while wanted > 0 and socket in self._ready and self._set_aside(tap):
                    wanted -= _REFILL_READS
                    await asyncio.sleep(0)

    def _set_aside(self, tap: Tap) -> bool:
        """Returns whether there were enough for a refill."""
        wanted = _REFILL_READS
        while wanted > 0 and (run := tap.receive(wanted)):
            wanted -= len(run)
            tap.set_aside += run
            self._room -= sum(map(_size, run))
            while self._room < 0 and len(tap.set_aside) > 1:
                oldest = tap.set_aside.popleft()
                self._room += _size(oldest)
                if oldest.origin:
                    self._index.note_dropped(oldest.origin.pod)
        return wanted <= 0
