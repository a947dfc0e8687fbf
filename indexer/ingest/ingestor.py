"""The way of a live message from the transport to the index: it is named, admitted and put in order."""

import asyncio
import itertools
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import TypeVar

from kvindex.errors import SettingError
from kvindex.indexer.events.cursor import Arrival
from kvindex.indexer.events.decode import decode_batch
from kvindex.indexer.events.shared_names import shared_tier_of
from kvindex.indexer.events.topics import BAD_TOPIC, MAX_REMEMBERED_TOPICS, Origin, read_topic
from kvindex.indexer.events.types import Batch, Rejection, RejectReason
from kvindex.indexer.hosts import with_port
from kvindex.indexer.index.learned import Learned
from kvindex.indexer.index.local import LocalIndex, Message
from kvindex.indexer.index.stream import Stream, StreamName
from kvindex.indexer.ingest.leases import Leases
from kvindex.indexer.ingest.liveness import LivenessTracker, Turn
from kvindex.indexer.ingest.queues import Budget
from kvindex.indexer.ingest.recovery import Phase, Recovery
from kvindex.indexer.ingest.rivals import Rivals
from kvindex.indexer.ingest.sources import Connect, checked
from kvindex.indexer.ingest.transport import (
    Connection,
    ConnectionChange,
    Delivery,
    LiveMessages,
    Overflow,
    Oversized,
    ReplayKey,
    ReplayReply,
    Transport,
)
from kvindex.indexer.settings import IngestSettings

logger = logging.getLogger("kvindex")

SLICE_SECONDS = 0.00025
"""How long ingest keeps the event loop from a score, unless other work has kept it waiting."""
SHARE = 3
"""While it has more to do, ingest gets this many seconds of the loop for each that all other work takes."""
LONGEST_SLICE_SECONDS = 0.1
SURVEY_SECONDS = 0.05
TICK_SECONDS = 0.2
FRESH_SECONDS = 1.0
"""An answer that may be older than this is not exact."""
FIRST_CONTACT_SECONDS = 3.0
"""How long readiness waits for an engine that has not connected."""

_LATE_SECONDS = FRESH_SECONDS - 2 * SURVEY_SECONDS
"""A stream is marked this early, since its mark stands until the next survey, and a reply takes time."""
_PAUSE_SECONDS = 0.5
"""A loop that has not turned for this long has been paused, and is given as long again to catch up."""
_SWEEP_REST_SECONDS = 0.002
"""A score by text takes several turns of the loop, and should not wait for a slice at each."""
_BURST_SECONDS = 0.02
"""Messages that were waiting together reach a shared store in one flush, if they take no longer than this."""
_CHORE_ITEMS = 16
_CHORE_SECONDS = 0.003
"""Chores get only the start of a slice. The rest of ingest's share of a busy loop is for messages."""
_STORM_CHANGES, _STORM_SLICE_SECONDS = 32, 0.005
"""A slice with this many connection changes ends early, since each gives a store's writer more work still."""
_T = TypeVar("_T")
_BAD_FRAMES = Rejection(RejectReason.FRAMES, "a message that is not a topic, an 8-byte number and a payload")


@dataclass
class _Dialled:
    """An engine that we dial."""

    source: Connect
    is_added: bool
    """Whether it was added by hand, and not by a flag or by discovery."""
    connection: Connection | None = None
    topic: bytes | None = None
    """That of its last message since it connected."""
    on_change: Callable[[bool], None] | None = None
    earlier_topic: bytes | None = None
    """That of its last message on an earlier connection."""
    has_replayed: bool = False
    """Whether its replay socket has given any batch since it connected."""

    @property
    def expected(self) -> Origin | None:
        """Whom it will speak for, if its source or an earlier message has named both pod and model."""
        source = self.source
        is_named = (source.pod and source.model) or self.earlier_topic is not None
        return source.origin(self.earlier_topic or b"") if is_named else None


class Ingestor:
    """Owns the engines that are followed, and each stream's liveness, replay state and lag.

    Create and use it on the loop that owns the index. Messages wait in the transport until it runs.
    """

    def __init__(
        self,
        index: LocalIndex,
        transport: Transport,
        leases: Leases,
        settings: IngestSettings,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._index = index
        self._transport = transport
        self._leases = leases
        self._settings = settings
        self._clock = clock
        self._loop = asyncio.get_running_loop()
        self._liveness = LivenessTracker(index, clock, transport.level_at, settings.forget_seconds)
        self._rivals = Rivals(index)
        self._budget = Budget(settings.max_held_bytes)
        self._dialled: dict[str, _Dialled] = {}
        self._silent: dict[str, None] = {}
        """The endpoints that have answered, and have yet to speak for any stream."""
        self._recoveries: dict[ReplayKey, Recovery] = {}
        self._hosts: dict[StreamName, str] = {}
        """Of the streams whose engines connect to us, and have a recovery."""
        self._has_late_streams = False
        self._marks_expire = self._woken = -math.inf
        self._surveyed = clock()
        self._chores: deque[Callable[[], None]] = deque()
        """What is left of the last tick."""
        self._left_off: float | None = None
        """This thread's processor time at the end of the last slice, if that left work undone."""
        self._last_added = self._busy_since = clock()
        self._next_slice: asyncio.Handle | None = None

    # The way of a message.

    async def run(self) -> None:
        """Ingest until cancelled. The streams are then left as they stand, so that they can be saved."""
        self._transport.notify(self._wake)
        try:
            for count in itertools.count(1):
                await asyncio.sleep(SURVEY_SECONDS)
                self.survey()
                # After a pause, times have run out for answers that libzmq has yet to pass on.
                is_due = not count % round(TICK_SECONDS / SURVEY_SECONDS) and not self._chores
                if is_due and self._clock() - self._woken > _PAUSE_SECONDS:
                    self._tick()
                    self._wake()
        finally:
            self._transport.notify(None)
            if self._next_slice:
                self._next_slice.cancel()

    def _wake(self) -> None:
        if self._next_slice is None:
            self._next_slice = self._loop.call_soon(self._run_slice)

    def _run_slice(self) -> None:
        """Take deliveries for a moment, and sweep the block table if there is time left."""
        clock, table = self._clock, self._index.table
        waited = 0 if self._left_off is None else time.thread_time() - self._left_off
        started, num_changes = clock(), 0
        deadline = started + min(max(SHARE * waited, SLICE_SECONDS), LONGEST_SLICE_SECONDS)
        has_more, chores, chores_end = True, self._chores, started + _CHORE_SECONDS
        while has_more and clock() < deadline:
            try:
                if chores and clock() < chores_end:
                    chores.popleft()()
                delivery = self._transport.receive()
                if type(delivery) is LiveMessages:
                    self._take_live(delivery)
                    continue
                if has_more := delivery is not None:
                    self._take_other(delivery)
                if type(delivery) is ConnectionChange and (num_changes := num_changes + 1) == _STORM_CHANGES:
                    deadline = min(deadline, started + _STORM_SLICE_SECONDS)
            except Exception:  # One message or stream must not end ingest for every pod.
                logger.exception("a message could not be read, or a connection checked")
            has_more = has_more or (bool(chores) and clock() < chores_end)
        has_more = has_more or bool(chores)
        while table.needs_sweep and clock() < deadline:
            table.sweep()
        if self._left_off is None:
            self._busy_since = started
        if not has_more or clock() - self._busy_since > _BURST_SECONDS:
            self._leases.note_changes()
        self._next_slice = None
        self._left_off = time.thread_time() if has_more else None
        if has_more:
            self._wake()
        elif table.needs_sweep:
            self._next_slice = self._loop.call_later(_SWEEP_REST_SECONDS, self._run_slice)

    def _take_other(self, delivery: Delivery | None) -> None:
        match delivery:
            case ReplayReply():
                self._take_reply(delivery)
            case ConnectionChange(connection, is_open):
                self._take_change(connection, is_open)
            case Overflow(connection, topic, count) if origin := self._origin(connection, topic):
                self._index.note_dropped(origin.pod, count)
            case Oversized(connection, most):
                detail = f"a message of over {most} bytes, and ended its connection with {connection.address}"
                self._index.reject_stray(Rejection(RejectReason.FRAMES, detail))

    def _take_live(self, live: LiveMessages) -> None:
        origin, queue = self._origin(live.connection, live.topic), live.queue
        while origin is None and queue:
            if _is_framed(frames := queue.popleft()):
                self._index.reject_stray(BAD_TOPIC, frames)
            else:
                self._index.reject_stray(_BAD_FRAMES)
        while origin and (num_queued := len(queue)):
            try:
                self._take_following(origin, live)
                if len(queue) == num_queued:
                    self._take_message(origin, queue.popleft(), live.connection)
            except Exception as error:
                if len(queue) == num_queued:
                    queue.popleft()
                self._fail(origin, error)

    def _take_following(self, origin: Origin, live: LiveMessages) -> None:
        """Apply the first messages if they go on from their connection's last, and so need no other check."""
        name = origin.pod, live.connection.rank
        stream = self._index.find(*name)
        if not stream or stream.origin is not origin or not self._leases.is_writing(name):
            return
        if self._liveness.connection_of(name) is not live.connection:
            return
        recovery = self._recovery_for(origin, stream.rank)
        if (not_before := recovery.make_way(name) if recovery else -math.inf) is None:
            return
        if self._index.apply_following(stream, live.queue, self._settings.max_frame_bytes, not_before):
            stream.note_lag(time.time() - stream.position[0])

    def _take_message(self, origin: Origin, frames: list[bytes], connection: Connection) -> None:
        """Apply any message in its turn, or reject it."""
        if not _is_framed(frames):
            self._reject(origin, _BAD_FRAMES)
            return
        seq, payload = int.from_bytes(frames[1]), frames[2]
        if isinstance(batch := self._decode(origin, payload), Rejection):
            self._reject(origin, batch, seq, payload)
            return
        message, name = Message(origin, seq, batch, payload), (origin.pod, batch.rank)
        connection.rank = batch.rank
        if (last := self._liveness.connection_of(name)) is not connection:
            self._take_first(message, connection, last)
        elif self._leases.admits(message):
            self.resume(message)
        if stream := self._index.find(*name):
            stream.note_lag(time.time() - batch.timestamp)

    def _take_first(self, message: Message, connection: Connection, last: Connection | None) -> None:
        """Take a message that has come over another connection than its stream's last."""
        name = message.origin.pod, message.batch.rank
        is_repeat = None
        if last and self._liveness.is_open(connection):
            known = self._index.find(*name)
            is_repeat = known.remembers(message.seq, message.payload) if known else None
        if self._leases.admits(message):
            if self._liveness.is_return(name, connection):
                self._check_for_restart(name, message)
            self.resume(message)
        if last and is_repeat is not None and not shared_tier_of(name[0]):
            self._rivals.note_change(name, last, connection, is_repeat)
        if self._liveness.heard(name, connection):
            if message.origin.endpoint:
                self._note_speaker(message.origin.endpoint, name)
            self._act_on_turns()

    def _check_for_restart(self, name: StreamName, message: Message) -> None:
        """An engine sends nothing twice. So on a new connection, what looks old is of a new life.

        Only a clock that has gone back makes it look so. Or a replay has overtaken it, and will tell.
        """
        stream = self._index.find(*name)
        if (
            stream
            and self._index.arrival(stream, message) is Arrival.REDELIVERY
            and not stream.remembers(message.seq, message.payload)
            and not (stream.history.replayed and self._recovery_for(message.origin, name[1]))
        ):
            self._index.restart(stream, message.origin.model)

    def resume(self, message: Message) -> None:
        """Apply a live message that has been admitted, or give it to its recovery."""
        origin, rank = message.origin, message.batch.rank
        if recovery := self._recovery_for(origin, rank):
            recovery.live(message)
        elif self.open_stream(origin, rank):
            self._index.apply(message)

    def _take_reply(self, reply: ReplayReply) -> None:
        recovery = self._recoveries[reply.key]
        dialled = self._dialled[reply.key] if isinstance(reply.key, str) else None
        if dialled and reply.seq is not None:
            dialled.has_replayed = True
        if reply.seq is None:
            recovery.ended()
            if dialled and not dialled.has_replayed and dialled.source.endpoint in self._silent:
                self._note_empty(dialled.source.endpoint)
        elif origin := self._origin_of_reply(reply, recovery.stream):
            try:
                if isinstance(batch := self._decode(origin, reply.payload), Batch):
                    self._take_replayed(reply.key, Message(origin, reply.seq, batch, reply.payload, True))
                elif recovery.replayed_unreadable(reply.seq):
                    self._reject(origin, batch, reply.seq)
            except Exception as error:
                self._fail(origin, error)

    def _take_replayed(self, key: ReplayKey, message: Message) -> None:
        recovery, name = self._recoveries[key], (message.origin.pod, message.batch.rank)
        if not isinstance(key, str):
            if name == key:  # The socket that we guessed may be another engine's.
                recovery.replayed(message)
            return
        recovery.replayed(message)
        if (
            (stream := recovery.stream)
            and stream.name == name
            and (connection := self._dialled[key].connection)
        ):
            self._index.set_origin(stream, message.origin._replace(endpoint=key, host=None))
            if self._liveness.heard(name, connection):
                self._note_speaker(key, name)
            self._act_on_turns()

    def _take_change(self, connection: Connection, is_open: bool) -> None:
        recovery = None
        if connection.is_dialled:
            dialled, recovery = self._dialled[connection.address], self._recoveries.get(connection.address)
            if dialled.topic is not None:
                dialled.earlier_topic = dialled.topic
            dialled.has_replayed = False
            if is_open:
                self._silent[connection.address] = None
            else:
                self._silent.pop(connection.address, None)
            dialled.connection, dialled.topic = (connection, None) if is_open else (None, dialled.topic)
            if dialled.on_change:
                dialled.on_change(is_open)
        (self._liveness.opened if is_open else self._liveness.closed)(connection)
        if not is_open:
            self._rivals.closed(connection)
        if recovery and not is_open:
            recovery.interrupt()
        self._act_on_turns()
        if recovery and is_open:
            recovery.verify()
        if connection.is_dialled:
            self._expect([connection.address])

    def _tick(self) -> None:
        """List what the passing of time may call for. With thousands of engines, it takes many slices."""
        self._chores += _in_parts(self._check_streams, self._liveness.adrift)
        self._chores += _in_parts(self._check_recoveries, list(self._recoveries))
        self._chores += _in_parts(self._expect, list(self._silent))

    def _check_streams(self, names: list[StreamName]) -> None:
        for name in names:
            self._liveness.judge(name)
        self._act_on_turns()

    def _check_recoveries(self, keys: list[ReplayKey]) -> None:
        for key in keys:
            if not isinstance(key, str) and not self._index.find(*key):
                self._drop_recovery(key)
            elif (recovery := self._recoveries.get(key)) and not self._transport.has_reply(key):
                recovery.tick()

    def _act_on_turns(self) -> None:
        for stream, turn in self._liveness.take_turns():
            if turn is Turn.GONE:
                self.remove_stream(stream.name)
            elif recovery := self._recovery_for(stream.origin, stream.rank):
                (recovery.interrupt if turn is Turn.LOST else recovery.verify)()

    def _decode(self, origin: Origin, payload: bytes) -> Batch | Rejection:
        if len(payload) > (limit := self._settings.max_frame_bytes):
            detail = f"a frame of {len(payload)} bytes; the limit is {limit} (--max-frame-bytes)"
            return Rejection(RejectReason.FRAME_SIZE, detail)
        return decode_batch(payload, origin.rank)

    def _reject(
        self, origin: Origin, rejection: Rejection, seq: int | None = None, payload: bytes | None = None
    ) -> None:
        if self._index.streams_of(origin.pod) or self.open_stream(origin, origin.rank):
            is_read = rejection.reason is not RejectReason.FRAME_SIZE
            self._index.reject(origin, rejection, seq, payload if is_read else None)

    def _fail(self, origin: Origin, error: Exception) -> None:
        logger.exception("pod %s: a message could not be applied", origin.pod)
        self._reject(origin, Rejection(RejectReason.EVENT, f"the rest of a batch, after {type(error)}"))

    def _origin(self, connection: Connection, topic: bytes) -> Origin | None:
        if not connection.is_dialled:
            return _origin_from(connection.address, topic)
        dialled = self._dialled[connection.address]
        dialled.topic = topic
        return dialled.source.origin(topic)

    def _origin_of_reply(self, reply: ReplayReply, stream: Stream | None) -> Origin | None:
        if not isinstance(reply.key, str):
            if stream and reply.topic is not None:
                return _origin_from(self._hosts[reply.key], reply.topic)
            return stream.origin if stream else None
        dialled = self._dialled[reply.key]
        dialled.topic = dialled.topic if reply.topic is None else reply.topic
        if dialled.topic is None and stream:
            return stream.origin._replace(rank=dialled.source.rank)
        return dialled.source.origin(dialled.topic or b"")

    # Engines that have answered, and wait for their first request.

    def _expect(self, endpoints: list[str]) -> None:
        """List the pods of engines that have yet to speak, since none does until it is picked.

        A replay socket is heard out first. No recovery is tied to such a stream, whose rank may be wrong.
        """
        for endpoint in endpoints if self._index.lists_silent_pods else ():
            if endpoint not in self._silent or self._index.streams_at(endpoint):
                continue
            origin, recovery = self._dialled[endpoint].expected, self._recoveries.get(endpoint)
            if not origin or shared_tier_of(origin.pod) or (recovery and recovery.phase is Phase.CATCHING_UP):
                continue
            if self._index.find(origin.pod, origin.rank) or self._leases.is_listed(endpoint):
                continue
            if stream := self.open_stream(origin, origin.rank):
                self._index.expect(stream)

    def _note_empty(self, endpoint: str) -> None:
        """Note that an engine's replay socket has no batch, so that it has never stored a block."""
        self._expect([endpoint])
        for stream in self._index.streams_at(endpoint):
            if stream.is_silent and stream.history.suspicion:
                stream.suspect(None)

    def _note_speaker(self, endpoint: str, name: StreamName) -> None:
        """Note whom an engine speaks for, which may not be the stream that was expected of it."""
        self._silent.pop(endpoint, None)
        self._drop_expected(endpoint, name)
        if stream := self._index.find(*name):
            self._give_group(stream)

    def _drop_expected(self, endpoint: str, spared: StreamName | None = None) -> None:
        for stream in self._index.streams_at(endpoint):
            if stream.is_silent and stream.name != spared:
                self.remove_stream(stream.name)

    def _give_group(self, stream: Stream) -> None:
        if dialled := self._dialled.get(stream.origin.endpoint or ""):
            self._index.set_group(stream, dialled.source.group)

    # Freshness.

    def level_at(self, stream: Stream) -> float:
        """The moment up to which all that had reached this process for a stream has been applied.

        It is its connection's, whether or not a message of its own has been read. It moves in steps of
        SURVEY_SECONDS. A stream that no connection has spoken for may be on any.
        """
        dialled = self._dialled.get(stream.origin.endpoint or "")
        connection = dialled.connection if dialled else self._liveness.connection_of(stream.name)
        return self._transport.level_at(connection) if connection else self._transport.level_of_all

    def level_of_all(self) -> float:
        """The oldest level, of any stream or of one that is yet to be heard."""
        return self._transport.level_of_all

    def is_waking(self) -> bool:
        """Whether the loop has just been paused, and what came meanwhile has yet to be applied."""
        if self._clock() - self._surveyed > _PAUSE_SECONDS:
            self.survey()
        now = self._clock()
        return now - self._woken < _PAUSE_SECONDS < now - self._transport.level_of_all

    def keep_marks_current(self) -> None:
        """Make sure that each late stream says so. Call it before the index is read."""
        if self._clock() >= self._marks_expire:
            self.survey()

    def survey(self) -> None:
        """Bring the levels up to now, and mark the streams that are late."""
        self._transport.survey()
        now, oldest = self._clock(), self._transport.level_of_all
        if now - self._surveyed > _PAUSE_SECONDS:
            self._woken = now
        self._surveyed = now
        is_any_late = now - oldest > _LATE_SECONDS
        if (is_any_late or self._has_late_streams) and not self._leases.shares_levels:
            for stream in self._index.in_any_order():
                stream.set_behind(is_any_late and now - self.level_at(stream) > _LATE_SECONDS)
            self._leases.note_changes()
        self._has_late_streams = is_any_late
        self._marks_expire = max(now, oldest + _LATE_SECONDS) + SURVEY_SECONDS

    # Streams and their recoveries.

    @property
    def is_caught_up(self) -> bool:
        """Whether every replay socket has been asked, and has answered."""
        is_early = self._clock() - self._last_added < FIRST_CONTACT_SECONDS
        is_unasked = is_early and any(each.phase is Phase.NEW for each in self._recoveries.values())
        return not (is_unasked or self.catching_up or self._transport.has_set_aside)

    @property
    def catching_up(self) -> list[StreamName | None]:
        """The streams for which a replay is under way, with None for one that no message has named yet."""
        return [each.name for each in self._recoveries.values() if each.phase is Phase.CATCHING_UP]

    def open_stream(self, origin: Origin, rank: int) -> Stream | None:
        """Find or make a stream, unless it is another replica's to write or past the limit."""
        stream = self._index.find(origin.pod, rank)
        if stream is None and self._leases.may_open((origin.pod, rank)):
            stream = self._index.open_stream(origin, rank)
            if stream:
                self._give_group(stream)
                self._liveness.meet(stream)
        return stream

    def adopt(self, stream: Stream, *, is_own: bool = False) -> None:
        """Follow a stream that was restored, and have its engine confirm it.

        It is our own if this replica saved it before it last stopped, so that no live message is older.
        """
        self._index.adopt(stream)
        self._give_group(stream)
        recovery = self._recovery_for(stream.origin, stream.rank) if stream.history.messages else None
        if recovery:
            recovery.resume(stream)
        self._liveness.meet(stream, is_overtaken=not is_own)
        self._act_on_turns()
        if recovery and self._liveness.hears(stream):
            recovery.verify()
        endpoint = stream.origin.endpoint or ""
        if stream.is_silent and endpoint in self._silent and (unasked := self._recoveries.get(endpoint)):
            unasked.interrupt()  # As a standby, this replica left the replay socket to the writer.
            unasked.verify()

    def is_connected(self, name: StreamName) -> bool:
        """Whether the connection that brought a stream's last message is still open."""
        return self._liveness.connection_of(name) is not None

    def remove_stream(self, name: StreamName) -> None:
        if self._index.find(*name):
            self._index.forget(*name)
            self._leases.note_removed(name)

    def is_listed(self, key: ReplayKey) -> bool:
        if not isinstance(key, str) or any(stream.is_silent for stream in self._index.streams_at(key)):
            return False
        return self._leases.is_listed(key)

    def set_ready(self, pod: str, is_ready: bool) -> None:
        """Note what Kubernetes says of a pod. One that is not ready keeps its blocks, but is `down`."""
        self._liveness.set_ready(pod, is_ready)
        self._act_on_turns()
        self._leases.note_changes()

    def teach(self, model: str, pod: str | None, facts: Learned) -> None:
        """Give facts to the streams that this replica applies, and have them reach a shared store."""
        self._index.teach(model, pod, facts)
        self._leases.note_changes()

    def _recovery_for(self, origin: Origin, rank: int) -> Recovery | None:
        if shared_tier_of(origin.pod):  # Its publishers have no replay socket.
            return None
        if origin.endpoint:
            return self._recoveries.get(origin.endpoint)
        port, name = self._settings.replay_port, (origin.pod, rank)
        if not port or not origin.host or port + rank >= 2**16:
            return None
        if self._hosts.get(name) != origin.host:
            has_moved = name in self._hosts
            recovery = self._add_recovery(name, f"tcp://{with_port(origin.host, port + rank)}")
            self._hosts[name] = origin.host
            if has_moved:
                recovery.interrupt()
                recovery.verify()
        return self._recoveries[name]

    def _add_recovery(self, key: ReplayKey, endpoint: str) -> Recovery:
        self._drop_recovery(key)
        self._last_added = self._clock()
        recovery = Recovery(key, endpoint, self._index, self, self._transport, self._clock, self._budget)
        self._recoveries[key] = recovery
        return recovery

    def _drop_recovery(self, key: ReplayKey) -> None:
        if recovery := self._recoveries.pop(key, None):
            recovery.close()
        if not isinstance(key, str):
            self._hosts.pop(key, None)

    # The engines that we dial.

    @property
    def followed(self) -> list[Connect]:
        return [each.source for each in self._dialled.values()]

    @property
    def added(self) -> list[Connect]:
        return [each.source for each in self._dialled.values() if each.is_added]

    @property
    def unconnected(self) -> list[Connect]:
        return [each.source for each in self._dialled.values() if not each.connection]

    def follows(self, endpoint: str) -> bool:
        return endpoint in self._dialled

    def follow(
        self, source: Connect, *, is_added: bool = False, on_change: Callable[[bool], None] | None = None
    ) -> None:
        """Dial an engine until it is deleted, in place of any source at its endpoint. Raises SettingError.

        `on_change` is told whenever its connection opens or closes.
        """
        endpoint = checked(source).endpoint
        if (dialled := self._dialled.get(endpoint)) is None:
            if len(self._dialled) >= self._index.settings.max_streams:
                self._index.refuse_stream(source.pod or endpoint)
                raise SettingError(
                    f"{len(self._dialled)} engines are followed, which is the limit (--max-streams)"
                )
            self._transport.dial(endpoint)
            dialled = self._dialled[endpoint] = _Dialled(source, is_added)
        elif dialled.source._replace(group=source.group) == source:
            dialled.source, dialled.on_change = source, on_change or dialled.on_change
            self._regroup(endpoint)
            return
        elif source.pod != dialled.source.pod:  # The connection stays, so that no message is missed.
            for stream in self._index.streams_at(endpoint):
                if stream.pod != source.pod:
                    self.remove_stream(stream.name)
        self._drop_expected(endpoint)
        dialled.source, dialled.on_change = source, on_change
        self._regroup(endpoint)
        self._drop_recovery(endpoint)
        if source.replay:
            recovery = self._add_recovery(endpoint, source.replay)
            for stream in self._index.streams_at(endpoint)[-1:]:
                recovery.resume(stream)
            if dialled.connection:
                recovery.verify()

    def _regroup(self, endpoint: str) -> None:
        for stream in self._index.streams_at(endpoint):
            self._give_group(stream)
        self._leases.note_changes()

    def endpoints_of(self, pod: str, known_at: Collection[str] = ()) -> list[str]:
        """List where a pod's engines are dialled. Those of `known_at` count, unless they have a new name."""
        heard = {stream.origin.endpoint for stream in self._index.streams_of(pod)}
        return [
            endpoint
            for endpoint, each in self._dialled.items()
            if endpoint in heard
            or pod in (each.source.origin(b"").pod, each.source.origin(each.topic or b"").pod)
            or (endpoint in known_at and each.topic is None and each.source.pod is None)
        ]

    def unfollow(self, pod: str, known_at: Collection[str] = ()) -> None:
        """Stop dialling a pod's engines, whether or not they have spoken."""
        self.hang_up(self.endpoints_of(pod, known_at))

    def hang_up(self, endpoints: Collection[str]) -> None:
        for endpoint in endpoints:
            if endpoint in self._dialled:
                self._hang_up(endpoint)

    def note_deleted(self, pod: str, endpoint: str | None) -> None:
        """Stop dialling an added engine that another replica has removed, unless it has a new name."""
        if (dialled := self._dialled.get(endpoint or "")) and dialled.is_added:
            named = dialled.source.pod if dialled.topic is None else dialled.source.origin(dialled.topic).pod
            if named in (None, pod):
                self._hang_up(dialled.source.endpoint)

    def _hang_up(self, endpoint: str) -> None:
        self._drop_recovery(endpoint)
        self._silent.pop(endpoint, None)
        self._drop_expected(endpoint)
        self._transport.hang_up(endpoint)
        if connection := self._dialled.pop(endpoint).connection:
            self._liveness.closed(connection)
            self._rivals.closed(connection)
            self._act_on_turns()
        self._index.note_room()


def _is_framed(frames: list[bytes]) -> bool:
    return len(frames) == 3 and len(frames[1]) == 8


def _in_parts(check: Callable[[list[_T]], None], items: list[_T]) -> list[Callable[[], None]]:
    return [partial(check, items[i : i + _CHORE_ITEMS]) for i in range(0, len(items), _CHORE_ITEMS)]


@lru_cache(MAX_REMEMBERED_TOPICS)
def _origin_from(host: str, topic: bytes) -> Origin | None:
    """Name the sender of a message from an engine that has connected to us."""
    origin = read_topic(topic.decode(errors="replace"))
    return origin and origin._replace(host=host)
