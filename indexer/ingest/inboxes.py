"""The SUB sockets: one at which engines connect, and one for each engine that we dial."""

import asyncio
import time
from contextlib import suppress

import zmq

from kvindex.errors import SettingError
from kvindex.indexer import core
from kvindex.indexer.events.topics import MAX_REMEMBERED_TOPICS, MAX_TOPIC_BYTES, Origin, read_topic
from kvindex.indexer.ingest.delivery import Delivery
from kvindex.indexer.ingest.follower import Follower
from kvindex.indexer.ingest.liveness import Connection
from kvindex.indexer.ingest.pump import RUN_BYTES, Pump, Received
from kvindex.indexer.ingest.sockets import Monitor, Socket, bind, peer_host
from kvindex.indexer.ingest.sources import Connect

UNNAMED_MODEL = "default"

_REDIAL_SECONDS = 1.0
_LEFTOVER_SECONDS = 5.0


def origin_at(source: Connect, topic: bytes) -> Origin:
    """Any topic will do for an engine that we dial."""
    unnamed = Origin(source.pod or source.endpoint.removeprefix("tcp://"), source.model or UNNAMED_MODEL)
    named = read_topic(topic[:MAX_TOPIC_BYTES].decode(errors="replace"), source.pod, source.model)
    return (named or unnamed)._replace(endpoint=source.endpoint, rank=source.rank)


class _Inbox:
    def __init__(self, pump: Pump, delivery: Delivery, follower: Follower, endpoint: str) -> None:
        self._pump, self._follower = pump, follower
        self._socket: Socket = pump.open(
            zmq.SUB, endpoint, delivery.tap(self._receive, self._num_connections)
        )
        self._monitor: Monitor | None = None

    def _receive(self, most: int) -> list[Received]:
        raise NotImplementedError

    def _num_connections(self) -> int:
        return 1

    def stop(self) -> None:
        if self._monitor:
            self._monitor.close()
        self._pump.discard(self._socket)


class DialledInbox(_Inbox):
    def __init__(self, pump: Pump, delivery: Delivery, follower: Follower, source: Connect) -> None:
        """Raises zmq.ZMQError."""
        super().__init__(pump, delivery, follower, source.endpoint)
        self.source = source
        self.topic: bytes | None = None
        """That of the last message since it connected."""
        self._line = Connection(source.endpoint, is_dialled=True)
        self._origins: dict[bytes, Origin] = {}
        self._redial: asyncio.TimerHandle | None = None
        try:
            events = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED
            self._monitor = Monitor(self._socket, events, self._on_event)
            self._socket.connect(source.endpoint)
        except zmq.ZMQError:
            self.stop()
            raise

    def _receive(self, most: int) -> list[Received]:
        messages, run = core.receive_messages(self._socket, most, RUN_BYTES), []
        if messages and not self._line.is_open and self._monitor:
            self._monitor.read()
        for frames, _ in messages:
            if (origin := self._origins.get(topic := frames[0][:MAX_TOPIC_BYTES])) is None:
                if len(self._origins) >= MAX_REMEMBERED_TOPICS:
                    self._origins.clear()
                origin = self._origins[topic] = origin_at(self.source, topic)
            self.topic = topic
            run.append(Received(frames, origin, self._line))
        return run

    def rename(self, source: Connect) -> None:
        self.source = source
        self._origins.clear()

    def stop(self) -> None:
        self._cancel_redial()
        super().stop()

    def close(self) -> None:
        self.stop()
        if self._line.is_open:
            self._follower.closed(self._line)

    def _on_event(self, event: int, descriptor: int) -> None:
        self._cancel_redial()
        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self._line, self.topic = Connection(self.source.endpoint, is_dialled=True), None
            self._follower.opened(self._line)
        elif event == zmq.EVENT_DISCONNECTED:
            if self._line.is_open:
                self._follower.closed(self._line)
            # libzmq dials again after a lost connection, but not after one that it dropped for bad framing.
            self._redial = asyncio.get_running_loop().call_later(_REDIAL_SECONDS, self._dial_again)

    def _cancel_redial(self) -> None:
        if self._redial:
            self._redial.cancel()

    def _dial_again(self) -> None:
        with suppress(zmq.ZMQError):
            self._socket.disconnect(self.source.endpoint)
        self._socket.connect(self.source.endpoint)
        self._pump.wake(self._socket)


class _Connection:
    def __init__(self, line: Connection) -> None:
        self.line = line
        self.origins: dict[bytes, Origin | None] = {}
        self.closed = 0.0


class BoundInbox(_Inbox):
    """A message's descriptor ties it to its connection."""

    def __init__(self, pump: Pump, delivery: Delivery, follower: Follower, endpoint: str) -> None:
        """Raises zmq.ZMQError or SettingError."""
        super().__init__(pump, delivery, follower, endpoint)
        self._open: dict[int, _Connection] = {}
        self._closed: dict[int, _Connection] = {}
        """Those that may have messages queued, although a new connection may have their descriptor."""
        try:
            self._monitor = Monitor(self._socket, zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED, self._on_event)
            bind(self._socket, endpoint)
        except (zmq.ZMQError, SettingError):
            self.stop()
            raise
        self.endpoint = self._socket.getsockopt_string(zmq.LAST_ENDPOINT)
        """With any wildcard port resolved."""

    def _receive(self, most: int) -> list[Received]:
        run = []
        for frames, descriptor in core.receive_messages(self._socket, most, RUN_BYTES):
            topic = frames[0] = frames[0][:MAX_TOPIC_BYTES]
            connection = self._open.get(descriptor)
            if self._closed or connection is None or topic not in connection.origins:
                connection = self._connection_for(descriptor, topic)
            run.append(Received(frames, connection.origins[topic], connection.line))
        if not run:
            self._closed.clear()
        return run

    def _num_connections(self) -> int:
        return len(self._open)

    def _connection_for(self, descriptor: int, topic: bytes) -> _Connection:
        if self._monitor:
            self._monitor.read()
        connection, old = self._open.get(descriptor), self._closed.get(descriptor)
        if old and time.monotonic() - old.closed > _LEFTOVER_SECONDS:
            del self._closed[descriptor]
        elif old and topic in old.origins:
            return old
        connection = connection or old or _Connection(Connection("", is_dialled=False))
        if topic not in connection.origins:
            if len(connection.origins) >= MAX_REMEMBERED_TOPICS:
                connection.origins.clear()
            origin = read_topic(topic.decode(errors="replace"))
            connection.origins[topic] = origin and origin._replace(peer=connection.line.address)
        return connection

    def _on_event(self, event: int, descriptor: int) -> None:
        if connection := self._open.pop(descriptor, None):
            connection.closed = time.monotonic()
            self._closed[descriptor] = connection
            self._follower.closed(connection.line)
            self._pump.wake(self._socket)
        if event == zmq.EVENT_ACCEPTED:
            self._open[descriptor] = _Connection(Connection(peer_host(descriptor), is_dialled=False))
            self._follower.opened(self._open[descriptor].line)
