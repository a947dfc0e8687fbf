"""A stream: one publisher's numbered messages, and how far we can trust what we made of them."""

import logging
import math
from collections import deque
from collections.abc import Collection
from enum import Enum, StrEnum, auto
from typing import Annotated, Final, TypeAlias

import msgspec

from kvindex.indexer.buffers import Tokens
from kvindex.indexer.events.cursor import Arrival, Cursor
from kvindex.indexer.events.decode import MAX_RANK, decode_batch
from kvindex.indexer.events.topics import Origin, group_of
from kvindex.indexer.events.types import GPU, Batch, Cleared, Event, Rejection, RejectReason, Stored
from kvindex.indexer.index.doubts import DRIFT_KINDS, Doubt, DoubtKind
from kvindex.indexer.index.layout import Layout
from kvindex.indexer.index.learned import NOTHING, Learned, Standing, merged, settings_in_effect
from kvindex.indexer.index.ledger.cache_spec import CacheSpec
from kvindex.indexer.index.ledger.ledger import MAX_HOLDERS, Ledger
from kvindex.indexer.index.ledger.records import Adapters, Place, Record, Seen
from kvindex.indexer.index.pods import StreamInfo
from kvindex.indexer.index.status import Notice, PodStatus, State, StreamReport
from kvindex.indexer.index.table import BlockTable
from kvindex.indexer.settings import IndexSettings

logger = logging.getLogger("kvindex")

MAX_ADAPTERS = 4096
MAX_SAMPLES = 16
SAMPLE_TOKENS = 128
CAPACITY_STEP = 1.03
"""A capacity rises by at least this factor, so that a shared store seldom has to be told."""

LOSS_BY_REJECTION = {
    RejectReason.FRAME_SIZE: DoubtKind.UNREADABLE,
    RejectReason.PAYLOAD: DoubtKind.UNREADABLE,
    RejectReason.EVENT: DoubtKind.UNREADABLE,
    RejectReason.LIMIT: DoubtKind.LIMIT_REACHED,
}
"""The other reasons cannot hide a block: stray frames have no number, and an unknown type is no store."""

_SILENT = Doubt(DoubtKind.SILENT)

StreamName: TypeAlias = tuple[str, int]
"""A pod and a data-parallel rank."""


class Contact(Enum):
    """The state of a stream's connection. A lost one leaves the stream its credit for a moment."""

    HEARD = auto()
    LOST = auto()
    DOWN = auto()


class Count(StrEnum):
    """The counts in a stream's history that ingest adds to."""

    REDELIVERIES = auto()
    REPLAYS = auto()
    REPLAYED = auto()
    FAILED_REPLAYS = auto()
    DROPPED_WHILE_HELD = auto()


class History(msgspec.Struct, array_like=True):
    """What has befallen a stream. It is saved as it stands, so a field may only be added at the end."""

    messages: int = 0
    redeliveries: int = 0
    gaps: int = 0
    restarts: int = 0
    rejected: dict[str, int] = {}
    unreadable_seq: int = -1
    lost: Doubt | None = None
    """Why some events were last missed."""
    cleared_since_loss: bool = False
    suspicion: Doubt | None = None
    """Why messages may have been missed since the last one. The next one's number will tell."""
    replays: int = 0
    replayed: int = 0
    failed_replays: int = 0
    dropped_while_held: int = 0
    dropped_while_waiting: int = 0
    was_down: bool = False
    learned: Learned = NOTHING
    """What has been learned of the engine since it last started."""
    capacity_tokens: int = 0
    is_expected: bool = False
    """Whether its engine answered at a source that names it, which lists it before its first message."""
    group: str | None = None
    """The routing group that its source gives it."""


class Head(msgspec.Struct, array_like=True):
    """The small part of a stream, which is saved whole each time. A field may only be added at the end."""

    pod: str
    rank: Annotated[int, msgspec.Meta(ge=0, le=MAX_RANK)]
    model: str
    endpoint: str | None
    seq: Annotated[int, msgspec.Meta(ge=-1)]
    timestamp: float
    history: History
    spec: CacheSpec
    places: Annotated[list[Place], msgspec.Meta(max_length=MAX_HOLDERS + 1)]
    host: str | None = None
    publishers: dict[str, list[int]] = {}
    """Of a shared tier: the last number of each publisher, by address."""

    @classmethod
    def new(cls, origin: Origin, rank: int, model: str) -> "Head":
        return cls(origin.pod, rank, model, origin.endpoint, -1, 0.0, History(), CacheSpec(), [], origin.host)


class Stream:
    """One pod's data-parallel rank: its cursor, its ledger and its doubts.

    Only its own methods change it, and each enters it in `changed`. Those that can change its model, origin,
    group or layout are for `LocalIndex` alone, which then lists it anew.
    """

    def __init__(
        self,
        head: Head,
        settings: IndexSettings,
        table: BlockTable,
        changed: "dict[Stream, None]",
        standing: Standing,
    ) -> None:
        self.pod: Final = head.pod
        self.rank: Final = head.rank
        self.name: Final[StreamName] = head.pod, head.rank
        self._model = head.model
        self._origin = Origin(head.pod, head.model, head.endpoint, head.host)
        self._cursor = Cursor()
        if head.seq >= 0:
            self._cursor.resume(head.seq, head.timestamp)
        self._history = head.history
        self._ledger = Ledger(head.model, settings.of_model(head.model), table, head.spec, head.places)
        self._adapters: dict[str, None] = {}
        self._samples: deque[tuple[Tokens, bool]] = deque(maxlen=MAX_SAMPLES)
        self._drift: Doubt | None = None
        self._contradiction: Doubt | None = None
        self._notices: tuple[Notice, ...] = ()
        self._contact = Contact.HEARD
        self._is_catching_up = self._is_behind = self._has_rival = self._may_be_back = False
        self._group = group_of(head.pod, head.history.group)
        self._lag_seconds, self._least_lag_seconds = 0.0, math.inf
        self._settings = settings
        self._table = table
        self._changed = changed
        self.touched: dict[StreamInfo, None] = {}
        self._doubts: tuple[Doubt, ...] | None = None
        self._standing = standing
        self.take_standing()

    def __str__(self) -> str:
        return f"pod {self.pod} rank {self.rank}"

    @property
    def log_fields(self) -> dict[str, str | int]:
        return {"pod": self.pod, "dp_rank": self.rank, "model": self._model}

    @property
    def model(self) -> str:
        return self._model

    @property
    def origin(self) -> Origin:
        """Where its last message came from."""
        return self._origin

    @property
    def group(self) -> str | None:
        """Its routing group."""
        return self._group

    @property
    def is_introduced(self) -> bool:
        """Whether a readable batch or a source has named its model. So junk cannot invent a model."""
        return self._history.messages > 0 or self._history.is_expected

    @property
    def is_silent(self) -> bool:
        """Whether only its source has told of it so far."""
        history = self._history
        return history.is_expected and not history.messages and history.lost is None

    @property
    def position(self) -> tuple[float, int]:
        """The time and the number of the last message that was applied."""
        return self._cursor.timestamp, self._cursor.seq

    @property
    def last_seq(self) -> int:
        return max(self._cursor.seq, self._history.unreadable_seq)

    @property
    def history(self) -> History:
        return self._history

    @property
    def restarts(self) -> int:
        return self._history.restarts

    @property
    def capacity_tokens(self) -> int:
        """About how many tokens its GPU cache can hold, or 0 until it has had to evict."""
        return self._history.capacity_tokens

    @property
    def ledger(self) -> Ledger:
        return self._ledger

    @property
    def layout(self) -> Layout | None:
        return self._ledger.layout

    @property
    def adapters(self) -> Collection[str]:
        """The names that its events have shown, oldest first."""
        return self._adapters

    @property
    def contact(self) -> Contact:
        return self._contact

    @property
    def drift(self) -> Doubt | None:
        """Why the engine's token ids are not those of our requests, if that has been found."""
        return self._drift

    @property
    def least_lag_seconds(self) -> float:
        """The age of its freshest message, which is about how far the engine's clock is behind ours."""
        return self._least_lag_seconds

    @property
    def has_samples(self) -> bool:
        return bool(self._samples)

    @property
    def has_lost(self) -> bool:
        """Whether history is missing for good. A clear makes up for a loss, unless a tier outlasts it."""
        history = self._history
        return history.lost is not None and (not history.cleared_since_loss or self._ledger.outlasts_clear)

    @property
    def can_merge_batches(self) -> bool:
        """Whether consecutive batches can be applied as one."""
        is_whole = not (self.has_lost or self._is_catching_up or self._history.suspicion)
        return self._ledger.is_dense and self._contact is Contact.HEARD and is_whole

    @property
    def _missing(self) -> Doubt | None:
        """Why history is missing, or may be."""
        if self.has_lost:
            return self._history.lost
        if self._contact is Contact.LOST:
            return Doubt(DoubtKind.DISCONNECTED)
        if self.is_silent and self._history.suspicion:
            return _SILENT
        if self._is_behind:
            return Doubt(DoubtKind.BEHIND)
        return Doubt(DoubtKind.REPLAYING) if self._is_catching_up else self._history.suspicion

    @property
    def state(self) -> State:
        if self._contact is Contact.DOWN:
            return State.DOWN
        if (missing := self._missing) is None:
            return State.LIVE
        return State.UNKNOWN if missing is _SILENT else State.PARTIAL

    @property
    def doubts(self) -> tuple[Doubt, ...]:
        """Why no answer for this stream is certain. It is empty if the events settle everything."""
        if self._doubts is None:
            ledger = self._ledger
            doubts = list(ledger.layout.doubts) if ledger.layout else []
            if self._contact is Contact.DOWN:
                doubts.append(Doubt(DoubtKind.DOWN))
                doubts += [Doubt(DoubtKind.RETURNED)] if self._may_be_back else []
            elif missing := self._missing:
                doubts.append(missing if missing is _SILENT else missing.as_missing_history())
            if self._has_rival:
                doubts.append(Doubt(DoubtKind.CLASH))
            if ledger.has_orphans:
                doubts.append(Doubt(DoubtKind.ORPHANS))
            if ledger.has_lookalikes:
                doubts.append(Doubt(DoubtKind.LOOKALIKES))
            self._doubts = (*doubts, *filter(None, (self._drift, self._contradiction)))
        return self._doubts

    def arrival(self, model: str, seq: int, timestamp: float, payload: bytes) -> Arrival:
        """Say what a message's number means here. Changes nothing."""
        arrival = self._cursor.classify(seq, timestamp, payload)
        if arrival is Arrival.REDELIVERY or arrival is Arrival.RESTART:
            return arrival
        if model != self._model:
            return Arrival.RESTART
        return Arrival.NEXT if seq == self._history.unreadable_seq + 1 else arrival

    def remembers(self, seq: int, payload: bytes) -> bool:
        """Whether this very message is known to have been applied."""
        return self._cursor.compare(seq, payload) is True

    def receive(self, origin: Origin, model: str, seq: int, batch: Batch, payload: bytes) -> list[Event]:
        """Take in one message, whatever its number. Returns the events that were applied."""
        self._origin = origin
        is_next = seq == self._cursor.seq + 1 and model == self._model
        if not is_next and not self._make_way(model, seq, batch.timestamp, payload):
            self.count(Count.REDELIVERIES)
            return []
        self._cursor.advance(seq, batch.timestamp, payload)
        self.apply(batch.events, 1)
        for rejection in batch.rejections:
            self.reject(rejection)
        return batch.events

    def take_following(
        self, queue: deque[list[bytes]], room: int, max_frame_bytes: float, not_before: float
    ) -> list[Event]:
        """Move the cursor past the queue's first messages while each is sound and simply the next.

        Several are taken only if they can be merged, and within `room` bytes. `apply` must follow.
        """
        cursor, default_rank = self._cursor, self._origin.rank
        events: list[Event] = []
        if not self._history.messages:
            return events
        for _ in range(len(queue) if len(queue) > 1 and self.can_merge_batches else 1):
            if len(frames := queue[0]) != 3:
                break
            _, number, payload = frames
            room -= len(payload)
            is_next = len(number) == 8 and int.from_bytes(number) == cursor.seq + 1
            if not is_next or len(payload) > max_frame_bytes or room < 0:
                break
            batch = decode_batch(payload, default_rank)
            if type(batch) is not Batch or batch.rank != self.rank or batch.rejections:
                break
            if batch.timestamp < not_before:
                break
            cursor.advance(cursor.seq + 1, batch.timestamp, payload)
            events += batch.events
            queue.popleft()
        return events

    def apply(self, events: list[Event], num_messages: int) -> None:
        """Apply the events of the messages that the cursor has just passed."""
        history = self._history
        history.messages += num_messages
        history.suspicion = None
        self._touch()
        refused = self._ledger.apply(
            events, history.lost is not None and self.has_lost, self._cursor.timestamp
        )
        if self._ledger.fullest_tokens > CAPACITY_STEP * history.capacity_tokens:
            history.capacity_tokens = self._ledger.fullest_tokens
        if self._ledger.notable:
            self._note(self._ledger.take_notable())
        if dropped := self._ledger.tables.waiting.take_dropped():
            history.dropped_while_waiting += dropped
            if not self.has_lost:
                self.lose(DoubtKind.LIMIT_REACHED)
        for rejection in refused:
            self.reject(rejection)

    def borrow(self, parent: int, key: int) -> bool:
        """Learn a parent's key from another stream, if this one may have missed it. Returns if it did."""
        self._touch()
        return self.has_lost and self._ledger.borrow(parent, key)

    def restart(self, model: str) -> None:
        logger.info("%s has restarted; its blocks are dropped", self)
        self._ledger.tables.close()
        self._ledger = Ledger(model, self._settings.of_model(model), self._table, CacheSpec())
        if model != self._model:
            self._model = model
            self._origin = self._origin._replace(model=model, topic=None)  # A replay may have no topic.
            self._adapters.clear()
        self._cursor = Cursor()
        self._history.restarts += 1
        self._history.capacity_tokens = 0
        self._history.unreadable_seq = -1
        self._history.lost = self._drift = self._contradiction = None
        self._samples.clear()
        self._history.learned = NOTHING
        self.take_standing()
        self._touch()

    def take_standing(self) -> None:
        """Add to its own facts those that hold for every new stream of its model or its pod."""
        learned = self._history.learned
        for pod in (None, self.pod):
            learned = merged(learned, self._standing.get((self._model, pod), NOTHING))
        self._go_by(learned)

    def learn(self, facts: Learned) -> bool:
        """Take in facts about the engine, which hold until it restarts. Returns whether any is news."""
        learned = merged(self._history.learned, facts)
        if is_news := learned != self._history.learned:
            self._go_by(learned)
            self._touch()
        return is_news

    def reject(self, rejection: Rejection, seq: int | None = None) -> None:
        """Note that something was skipped. `seq` is its number, if it was a whole message."""
        self.count_rejection(rejection)
        if seq == self.last_seq + 1:
            self._history.unreadable_seq = seq
        if loss := LOSS_BY_REJECTION.get(rejection.reason):
            self.lose(loss)
        elif rejection.medium:
            self.lose_tier(rejection.medium)

    def lose_tier(self, medium: str) -> None:
        """Note that a tier below the GPU may hold what we do not know of."""
        self._ledger.lose_tier(medium)
        self._touch()

    def count_rejection(self, rejection: Rejection) -> None:
        rejected = self._history.rejected
        if rejection.reason not in rejected:
            logger.warning("%s: skipped %s. More of this kind are only counted", self, rejection.detail)
        rejected[rejection.reason.value] = rejected.get(rejection.reason, 0) + 1
        self._touch()

    def count(self, which: Count, number: int = 1) -> None:
        setattr(self._history, which, getattr(self._history, which) + number)
        self._touch()

    def lose(self, kind: DoubtKind) -> None:
        """Note that history is missing. What is known is kept, since no engine announces a block again."""
        self._history.lost, self._history.cleared_since_loss = Doubt(kind), False
        self._touch()

    def suspect(self, doubt: Doubt | None) -> None:
        """Note that a message may have been missed, which the next will show, or with None that none was."""
        self._history.suspicion = doubt
        self._touch()

    def set_catching_up(self, is_catching_up: bool) -> None:
        if is_catching_up != self._is_catching_up:
            self._is_catching_up = is_catching_up
            self._touch()

    def set_contact(self, contact: Contact) -> None:
        if contact is not self._contact:
            self._contact, self._history.was_down = contact, contact is Contact.DOWN
            self._touch()

    def set_may_be_back(self, may_be_back: bool) -> None:
        """Note whether a connection that has yet to speak may be its engine's, though it is down."""
        if may_be_back != self._may_be_back:
            self._may_be_back = may_be_back
            self._touch()

    def expect(self) -> None:
        """Note that its engine has answered. It may have been publishing before, so nothing is certain."""
        self._history.is_expected = True
        self.suspect(_SILENT)

    def set_group(self, group: str | None) -> None:
        self._history.group, self._group = group, group_of(self.pod, group)
        self._touch()

    def set_origin(self, origin: Origin) -> None:
        self._origin = origin
        self._touch()

    def set_drift(self, drift: Doubt | None) -> None:
        self._drift = drift
        self._touch()

    def set_contradiction(self, doubt: Doubt | None) -> None:
        """Note what callers' feedback says against it, until it restarts."""
        self._contradiction = doubt
        self._touch()

    def set_notices(self, notices: tuple[Notice, ...]) -> None:
        """Have its report carry its model's recent changes, to whichever replica is asked."""
        if notices != self._notices:
            self._notices = notices
            self._touch()

    def set_behind(self, is_behind: bool) -> None:
        """Note whether messages of it may have waited too long to be applied."""
        if is_behind != self._is_behind:
            self._is_behind = is_behind
            self._touch()

    def set_rival(self, has_rival: bool) -> None:
        """Note whether a second publisher that is still connected has spoken under its name."""
        if has_rival != self._has_rival:
            self._has_rival = has_rival
            self._touch()

    def note_lag(self, seconds: float) -> None:
        """Note a live message's age by the engine's clock."""
        self._lag_seconds = seconds
        if seconds < self._least_lag_seconds:
            self._least_lag_seconds = seconds

    def take_sample(self) -> tuple[Tokens, bool]:
        """Take a recent piece of a prompt as the engine tokenized it, and whether it starts its prompt."""
        return self._samples.popleft()

    def status(self) -> PodStatus:
        return PodStatus(
            pod=self.pod,
            dp_rank=self.rank,
            model=self._model,
            state=self.state,
            last_seq=self.last_seq,
            block_size=self._ledger.spec.block_size,
            blocks=self._ledger.blocks_by_tier(),
            gaps=self._history.gaps,
            orphans=self._ledger.orphans,
            rejected=sum(self._history.rejected.values()),
            restarts=self._history.restarts,
            doubts=tuple(map(str, self.doubts)),
            routing_group=self._group,
        )

    def report(self) -> StreamReport:
        history = self._history
        return StreamReport(
            self.status(),
            history.messages,
            history.redeliveries,
            dict(history.rejected),
            bool(self._drift and self._drift.kind in DRIFT_KINDS),
            history.replays,
            history.replayed,
            history.failed_replays,
            history.dropped_while_held,
            history.dropped_while_waiting,
            self._lag_seconds,
            self._origin.endpoint,
            self.doubts,
            self._ledger.evicted_by_tier(),
            self._notices,
        )

    def head(self) -> Head:
        (timestamp, seq), origin, ledger = self.position, self._origin, self._ledger
        names, places = (self.pod, self.rank, self._model, origin.endpoint), list(ledger.tables.holders)
        return Head(*names, seq, timestamp, self._history, ledger.spec, places, origin.host)

    def seen(self, after_seq: int = -1) -> Seen:
        """Make the record of the digests of its recent messages."""
        return Seen(*self._cursor.recent(self._cursor.seq - after_seq))

    def restore(self, record: Record) -> None:
        """Apply a saved record. Raises ValueError or KeyError if it is malformed."""
        if isinstance(record, Seen):
            self._cursor.recall(record.numbers, record.digests)
        elif isinstance(record, Adapters):
            if len(record.names) > MAX_ADAPTERS:
                raise ValueError(f"more than {MAX_ADAPTERS} adapters")
            self._adapters = dict.fromkeys(record.names)
        else:
            self._ledger.tables.restore(record)

    def _go_by(self, learned: Learned) -> None:
        self._history.learned = learned
        self._ledger.retune(settings_in_effect(self._settings.of_model(self._model), learned), learned)

    def _touch(self) -> None:
        self._doubts = self._changed[self] = self.touched[self] = None

    def _make_way(self, model: str, seq: int, timestamp: float, payload: bytes) -> bool:
        """Prepare for a message that is not simply the next. Returns false if it has come before."""
        arrival = self.arrival(model, seq, timestamp, payload)
        if arrival is Arrival.RESTART:
            self.restart(model)
            arrival = self.arrival(model, seq, timestamp, payload)
        if arrival is Arrival.GAP or arrival is Arrival.LATE_JOIN:
            if not self.has_lost:
                logger.warning(
                    "%s is partial: messages %d to %d never came", self, self.last_seq + 1, seq - 1
                )
            self._history.gaps += arrival is Arrival.GAP
            self.lose(DoubtKind.MESSAGES_LOST if arrival is Arrival.GAP else DoubtKind.LATE_JOIN)
        return arrival is not Arrival.REDELIVERY

    def _note(self, events: list[Event]) -> None:
        for event in events:
            if isinstance(event, Stored):
                # Single later blocks are mostly generated text, and media has no text at all.
                is_text = event.dense and (event.parent is None or len(event.hashes) > 1) and not event.marks
                if is_text and event.form.medium == GPU:
                    self._samples.append((event.tokens[:SAMPLE_TOKENS], event.parent is None))
                if isinstance(event.adapter, str) and event.adapter not in self._adapters:
                    if len(self._adapters) >= MAX_ADAPTERS:
                        del self._adapters[next(iter(self._adapters))]
                    self._adapters[event.adapter] = None
            elif isinstance(event, Cleared):
                self._history.cleared_since_loss = True
