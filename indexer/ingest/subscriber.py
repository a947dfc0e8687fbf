"""Feeding a fleet from engines' ZMQ sockets, which may be added and dropped while it runs."""

import asyncio
import logging
import time
from functools import partial

import zmq

from kvindex.errors import SettingError
from kvindex.indexer.events.topics import Origin, read_topic
from kvindex.indexer.index.local import LocalIndex
from kvindex.indexer.ingest.delivery import Delivery
from kvindex.indexer.ingest.follower import Follower, IngestSettings, Key
from kvindex.indexer.ingest.inboxes import BoundInbox, DialledInbox, origin_at
from kvindex.indexer.ingest.pump import Pump
from kvindex.indexer.ingest.replay_socket import ReplaySocket
from kvindex.indexer.ingest.sources import Bind, Connect

logger = logging.getLogger("kvindex")

TICK_SECONDS = 0.2


class Subscriber:
    """Create, use and close it on the loop that owns the fleet. Messages queue until it is started."""

    def __init__(self, index: LocalIndex, settings: IngestSettings) -> None:
        self.follower = Follower(index, settings, time.monotonic, self._open_channel)
        self._index = index
        self._pump = Pump(index, settings.max_frame_bytes, settings.max_held_bytes)
        self.delivery = Delivery(index, self.follower, settings.max_frame_bytes)
        self._bound: list[BoundInbox] = []
        self._dialled: dict[str, DialledInbox] = {}
        self._ticking: asyncio.Task[None] | None = None

    @property
    def is_caught_up(self) -> bool:
        return self.follower.is_caught_up and not self._pump.has_set_aside

    @property
    def is_idle(self) -> bool:
        return self._pump.is_idle

    @property
    def followed(self) -> list[Connect]:
        return [inbox.source for inbox in self._dialled.values()]

    def listen(self, source: Bind) -> str:
        """Returns the endpoint, with any wildcard port resolved. Raises SettingError."""
        try:
            self._bound.append(BoundInbox(self._pump, self.delivery, self.follower, source.endpoint))
        except zmq.ZMQError as error:
            raise SettingError(f"cannot open {source.endpoint} for events: {_cause(error)}") from None
        return self._bound[-1].endpoint

    def follow(self, source: Connect) -> None:
        """In place of any other source at its endpoint. Raises SettingError."""
        if (old := self._dialled.get(source.endpoint)) and old.source == source:
            return
        if not old and len(self._dialled) >= self._index.settings.max_streams:
            self._index.refuse_stream(source.pod or source.endpoint)
            raise SettingError(
                f"{len(self._dialled)} engines are followed, which is the limit (--max-streams)"
            )
        if old:  # The connection stays, so that no message is missed.
            for stream in self._index.streams_at(source.endpoint) if source.pod != old.source.pod else ():
                if stream.pod != source.pod:
                    self._index.remove(stream.pod, stream.rank)
            old.rename(source)
            self.follower.follow(source)
            return
        try:
            self._dialled[source.endpoint] = DialledInbox(self._pump, self.delivery, self.follower, source)
        except zmq.ZMQError as error:
            raise SettingError(f"cannot connect to {source.endpoint}: {_cause(error)}") from None
        self.follower.follow(source)

    def unfollow(self, endpoint: str) -> None:
        if inbox := self._dialled.pop(endpoint, None):
            self.follower.drop(endpoint)
            inbox.close()

    def follows(self, endpoint: str) -> bool:
        return endpoint in self._dialled

    def may_speak_for(self, endpoint: str, pod: str) -> bool:
        """False if the engine there is known to go by another name."""
        inbox = self._dialled[endpoint]
        if inbox.topic is None:
            return inbox.source.pod in (None, pod)
        return origin_at(inbox.source, inbox.topic).pod == pod

    def endpoints_of(self, pod: str) -> set[str]:
        """Those that we dial for a pod, whether or not they have spoken."""
        named = {
            endpoint
            for endpoint, inbox in self._dialled.items()
            if pod in (origin_at(inbox.source, b"").pod, origin_at(inbox.source, inbox.topic or b"").pod)
        }
        streams = [self._index.find(pod, rank) for rank in self._index.ranks_of(pod)]
        return named | {s.endpoint for s in streams if s and s.endpoint and s.endpoint in self._dialled}

    def start(self) -> None:
        self._pump.start()
        self._ticking = asyncio.create_task(self._tick())

    def close(self) -> None:
        """The streams are left as they stand, so that they can be saved."""
        if self._ticking:
            self._ticking.cancel()
        for inbox in (*self._bound, *self._dialled.values()):
            inbox.stop()
        self._bound, self._dialled = [], {}
        self._pump.close()

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            try:
                self.follower.tick()
            except Exception:  # One stream must not end the watch on all.
                logger.exception("the streams' connections could not be checked")
            self._pump.wake()

    def _open_channel(self, key: Key, endpoint: str) -> ReplaySocket:
        recoveries = self.follower.recoveries
        return ReplaySocket(
            self._pump, endpoint, partial(self._replayed, key), lambda: recoveries[key].ended()
        )

    def _replayed(self, key: Key, topic: bytes | None, seq: int, payload: bytes) -> None:
        recovery = self.follower.recoveries[key]
        stream = self._index.find(*recovery.name) if recovery.name else None
        origin = Origin(stream.pod, stream.model, stream.endpoint, stream.peer) if stream else None
        if isinstance(key, str):
            inbox = self._dialled[key]
            inbox.topic = inbox.topic if topic is None else topic
            if inbox.topic is not None or origin is None:
                origin = origin_at(inbox.source, inbox.topic or b"")
            origin = origin._replace(rank=inbox.source.rank)
        elif origin and topic is not None:
            named = read_topic(topic.decode(errors="replace"))
            origin = named and named._replace(peer=origin.peer)
        if origin:
            self.delivery.replayed(key, origin, seq, payload)


def _cause(error: zmq.ZMQError) -> str:
    return zmq.strerror(error.errno or 0)
