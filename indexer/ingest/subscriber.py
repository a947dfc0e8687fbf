"""Feeding a fleet from ZMQ sockets, on the event loop, in slices short enough not to delay a score."""

import asyncio
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import zmq

from indexer.events.topics import Origin, read_topic
from indexer.events.types import Reason, Rejection
from indexer.fleet import Fleet
from indexer.ingest.sockets import Dialer, open_subscription
from indexer.ingest.sources import Bind, Connect

logger = logging.getLogger("kvindex")

DEFAULT_MAX_FRAME_BYTES = 64 * 2**20
UNNAMED_MODEL = "default"
SLICE_SECONDS = 0.001

_MAX_TOPIC_BYTES = 8192
_MAX_REMEMBERED_TOPICS = 16_384
_BAD_FRAMES = Rejection(Reason.FRAMES, "a message that is not a topic, an 8-byte number and a payload")


@dataclass(eq=False)
class _Inbox:
    socket: zmq.Socket[bytes]
    source: Bind | Connect
    origins: dict[bytes, Origin | None]

    def origin(self, topic: bytes) -> Origin | None:
        topic = topic[:_MAX_TOPIC_BYTES]
        if topic not in self.origins:
            if len(self.origins) >= _MAX_REMEMBERED_TOPICS:
                self.origins.clear()
            self.origins[topic] = self._read(topic.decode(errors="replace"))
        return self.origins[topic]

    def _read(self, topic: str) -> Origin | None:
        source = self.source
        if isinstance(source, Bind):
            return read_topic(topic)
        unnamed = Origin(source.pod or source.endpoint.removeprefix("tcp://"), source.model or UNNAMED_MODEL)
        return (read_topic(topic, source.pod, source.model) or unnamed)._replace(endpoint=source.endpoint)


class Subscriber:
    """Create and close it on the loop that owns the fleet."""

    def __init__(
        self, fleet: Fleet, sources: Sequence[Bind | Connect], max_frame_bytes: int = DEFAULT_MAX_FRAME_BYTES
    ) -> None:
        self.bound: list[str] = []
        """The endpoints at which engines can connect, with any wildcard port resolved."""
        self._fleet = fleet
        self._max_frame_bytes = max_frame_bytes
        self._loop = asyncio.get_running_loop()
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, self._context.get(zmq.SOCKET_LIMIT))
        self._inboxes: list[_Inbox] = []
        self._dialers: list[Dialer] = []
        self._ready: dict[_Inbox, None] = {}
        self._next_slice: asyncio.Handle | None = None
        try:
            for source in sources:
                self._open(source)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self._next_slice:
            self._next_slice.cancel()
        for dialer in self._dialers:
            dialer.close()
        for inbox in self._inboxes:
            self._loop.remove_reader(inbox.socket.fileno())
        self._context.destroy(linger=0)

    def _open(self, source: Bind | Connect) -> None:
        bind = isinstance(source, Bind)
        socket = open_subscription(
            self._context, source.endpoint, bind=bind, max_frame_bytes=self._max_frame_bytes
        )
        inbox = _Inbox(socket, source, {})
        wake = partial(self._wake, inbox)
        self._inboxes.append(inbox)
        self._loop.add_reader(socket.fileno(), wake)
        if bind:
            self.bound.append(socket.getsockopt_string(zmq.LAST_ENDPOINT))
        else:
            self._dialers.append(Dialer(socket, source.endpoint, wake))
        wake()

    def _wake(self, inbox: _Inbox) -> None:
        """A socket's descriptor signals only once, so it stays in `_ready` until it is read empty."""
        self._ready[inbox] = None
        if self._next_slice is None:
            self._next_slice = self._loop.call_soon(self._run_slice)

    def _run_slice(self) -> None:
        """Take one message from each ready socket in turn, so that a busy one cannot starve the rest."""
        self._next_slice = None
        store, ready = self._fleet.store, self._ready
        deadline = time.monotonic() + SLICE_SECONDS
        while ready or store.needs_sweep:
            if time.monotonic() > deadline:
                self._next_slice = self._loop.call_soon(self._run_slice)
                return
            if not ready:
                store.sweep()
                continue
            inbox = next(iter(ready))
            del ready[inbox]
            try:
                frames = inbox.socket.recv_multipart(zmq.NOBLOCK)
            except zmq.Again:
                continue
            ready[inbox] = None
            self._deliver(inbox.origin(frames[0]), frames)

    def _deliver(self, origin: Origin | None, frames: list[bytes]) -> None:
        if len(frames) != 3 or len(frames[1]) != 8:
            self._fleet.reject(origin, _BAD_FRAMES)
            return
        seq, payload = int.from_bytes(frames[1], "big"), frames[2]
        if origin and len(payload) > self._max_frame_bytes:
            detail = (
                f"a frame of {len(payload)} bytes; the limit is {self._max_frame_bytes} (--max-frame-bytes)"
            )
            self._fleet.reject(origin, Rejection(Reason.FRAME_SIZE, detail), seq)
        else:
            try:
                self._fleet.receive(origin, seq, payload)
            except Exception as error:  # One message must not end ingest for every pod.
                logger.exception("pod %s: message %d could not be applied", origin and origin.pod, seq)
                self._fleet.reject(
                    origin, Rejection(Reason.EVENT, f"the rest of a batch, after {type(error)}")
                )
