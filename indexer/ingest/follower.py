"""Following engines over time: each stream's presence, and its recovery if it has a replay socket. No I/O."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from kvindex.indexer.events.topics import Origin
from kvindex.indexer.hosts import with_port
from kvindex.indexer.index.local import LocalIndex, Message, StreamName
from kvindex.indexer.index.stream import Stream
from kvindex.indexer.ingest.held import DEFAULT_MAX_HELD_BYTES, Budget
from kvindex.indexer.ingest.liveness import DEFAULT_FORGET_SECONDS, Connection, LivenessTracker
from kvindex.indexer.ingest.recovery import Recovery, ReplayChannel
from kvindex.indexer.ingest.sources import Connect

DEFAULT_MAX_FRAME_BYTES = 64 * 2**20
FIRST_CONTACT_SECONDS = 3.0
"""How long readiness waits for an engine that has not connected."""

_ROOM_FOR_A_RUN = 65_536

Key: TypeAlias = str | StreamName
"""What a recovery is for: an endpoint that we dial, or a stream whose engine connects to us."""


@dataclass(frozen=True, kw_only=True)
class IngestSettings:
    max_frame_bytes: int = DEFAULT_MAX_FRAME_BYTES
    max_held_bytes: int = DEFAULT_MAX_HELD_BYTES
    forget_seconds: float = DEFAULT_FORGET_SECONDS
    replay_port: int | None = None
    """Where the engines that connect to us have their replay socket, for rank 0."""


class Follower:
    """Puts itself in front of the fleet's intake. `open_channel` is given a key and a replay endpoint."""

    def __init__(
        self,
        index: LocalIndex,
        settings: IngestSettings,
        clock: Callable[[], float],
        open_channel: Callable[[Key, str], ReplayChannel],
    ) -> None:
        self.presence = presence = LivenessTracker(index, clock, settings.forget_seconds)
        self.recoveries: dict[Key, Recovery] = {}
        self._index = index
        self._settings = settings
        self._clock = clock
        self._open_channel = open_channel
        self._budget = Budget(settings.max_held_bytes)
        self._dialled: dict[str, Connection] = {}
        self._peers: dict[StreamName, str] = {}
        self._last_added = clock()
        index.intake, index.on_stream = self._take, self._meet
        presence.on_lost, presence.on_regained = self._interrupt, self._verify

    @property
    def is_caught_up(self) -> bool:
        is_early = self._clock() - self._last_added < FIRST_CONTACT_SECONDS
        return not any(r.is_catching_up or (is_early and not r.has_asked) for r in self.recoveries.values())

    def is_connected(self, endpoint: str) -> bool:
        return endpoint in self._dialled

    def follow(self, source: Connect) -> None:
        self.drop(source.endpoint)
        if source.replay:
            recovery = self._add(source.endpoint, source.replay)
            recovery.is_listed = lambda: self._index.is_listed(source.endpoint)
            for stream in self._index.streams_at(source.endpoint):
                recovery.name = stream.pod, stream.rank
                recovery.interrupt()
            if source.endpoint in self._dialled:
                recovery.verify()

    def drop(self, key: Key) -> None:
        if recovery := self.recoveries.pop(key, None):
            recovery.close()
        if not isinstance(key, str):
            self._peers.pop(key, None)

    def opened(self, line: Connection) -> None:
        if line.is_dialled:
            self._dialled[line.address] = line
        self.presence.opened(line)
        if line.is_dialled and (recovery := self.recoveries.get(line.address)):
            recovery.verify()

    def closed(self, line: Connection) -> None:
        if line.is_dialled:
            self._dialled.pop(line.address, None)
            if recovery := self.recoveries.get(line.address):
                recovery.interrupt()
        self.presence.closed(line)

    def receive(self, line: Connection, origin: Origin | None, seq: int, payload: bytes) -> Message | None:
        if message := self._index.receive(origin, seq, payload):
            self.presence.heard((message.origin.pod, message.batch.rank), line)
        return message

    def is_steady(self, stream: Stream, message: Message) -> bool:
        """Whether that message was applied at once, and so would the next on its line be."""
        if self._index.intake != self._take or stream.cursor.seq != message.seq or not stream.is_simple:
            return False
        store = self._index.table  # A refused store must be judged before a later message's clear.
        if store.entries + _ROOM_FOR_A_RUN > store.max_entries:
            return False
        if self._index.settings.canonical(message.origin.model) != stream.model:
            return False
        recovery = self._of(stream)
        return (stream.endpoint, stream.peer) == message.origin[2:4] and (not recovery or recovery.is_idle)

    def replayed(self, key: Key, message: Message) -> None:
        recovery, name = self.recoveries[key], (message.origin.pod, message.batch.rank)
        if not isinstance(key, str):
            if name == key:  # The socket that we guessed may be another engine's.
                recovery.replayed(message)
            return
        recovery.replayed(message)
        if (stream := self._index.find(*name)) and recovery.name == name and (line := self._dialled.get(key)):
            stream.endpoint, stream.peer = key, None
            self.presence.heard(name, line)

    def tick(self) -> None:
        self.presence.tick()
        for name in [name for name in self._peers if not self._index.find(*name)]:
            self.drop(name)
        for recovery in list(self.recoveries.values()):
            recovery.tick()

    def _take(self, message: Message) -> None:
        origin = message.origin
        if recovery := self._recovery(origin.pod, message.batch.rank, origin.endpoint, origin.peer):
            recovery.live(message)
        else:
            self._index.apply(message)

    def _recovery(self, pod: str, rank: int, endpoint: str | None, peer: str | None) -> Recovery | None:
        if endpoint:
            return self.recoveries.get(endpoint)
        port, name = self._settings.replay_port, (pod, rank)
        if not port or not peer or port + rank >= 2**16:
            return None
        if self._peers.get(name) != peer:
            has_moved = name in self._peers
            self.drop(name)
            self._peers[name] = peer
            recovery = self._add(name, f"tcp://{with_port(peer, port + rank)}")
            recovery.name = name
            if has_moved:
                recovery.interrupt()
                recovery.verify()
        return self.recoveries[name]

    def _add(self, key: Key, endpoint: str) -> Recovery:
        self._last_added = self._clock()
        self.recoveries[key] = Recovery(
            self._index, self._open_channel(key, endpoint), self._clock, self._budget
        )
        return self.recoveries[key]

    def _of(self, stream: Stream) -> Recovery | None:
        return self._recovery(stream.pod, stream.rank, stream.endpoint, stream.peer)

    def _meet(self, stream: Stream) -> None:
        recovery = self._of(stream) if stream.history.messages else None
        if recovery:
            recovery.close()
            if recovery.name and recovery.name != (stream.pod, stream.rank):
                self._index.remove(*recovery.name)
            recovery.name = stream.pod, stream.rank
            recovery.interrupt()
        self.presence.meet(stream)
        if recovery and self.presence.hears(stream):
            recovery.verify()

    def _interrupt(self, stream: Stream) -> None:
        if recovery := self._of(stream):
            recovery.interrupt()

    def _verify(self, stream: Stream) -> None:
        if recovery := self._of(stream):
            recovery.verify()
