"""One publisher's numbered messages, and how far we can trust what we made of them."""

import logging
import math
from collections import deque
from typing import Literal

import msgspec

from kvindex.indexer.buffers import Tokens
from kvindex.indexer.events.cursor import Arrival, Cursor
from kvindex.indexer.events.types import Batch, Cleared, Event, Rejection, RejectReason, Stored
from kvindex.indexer.index.layout import Layout
from kvindex.indexer.index.ledger.ledger import Ledger
from kvindex.indexer.index.status import (
    BEHIND,
    DOWN,
    LATE_JOIN,
    LIMIT_REACHED,
    MESSAGES_LOST,
    UNREADABLE,
    PodStatus,
    State,
    StreamReport,
)
from kvindex.indexer.index.table import BlockTable
from kvindex.indexer.settings import IndexSettings

logger = logging.getLogger("kvindex")

MAX_ADAPTERS = 4096
MAX_SAMPLES = 16
SAMPLE_TOKENS = 128

# The others cannot hide a block: stray frames have no number, and an unknown type is no store or removal.
_LOSES_HISTORY = (RejectReason.PAYLOAD, RejectReason.EVENT, RejectReason.LIMIT, RejectReason.FRAME_SIZE)

Contact = Literal["heard", "lost", "down"]
"""A lost connection leaves a stream its credit for a moment, in case it is soon back."""


class History(msgspec.Struct, array_like=True):
    """What has befallen a stream. It is saved as it stands, so a field may only be added at the end."""

    messages: int = 0
    redeliveries: int = 0
    gaps: int = 0
    restarts: int = 0
    rejected: dict[str, int] = {}
    unreadable_seq: int = -1
    lost: str | None = None
    """Why some events were last missed."""
    cleared_since_loss: bool = False
    suspicion: str | None = None
    """Why messages may have been missed since the last one. The next one's number will tell."""
    replays: int = 0
    replayed: int = 0
    failed_replays: int = 0
    dropped_while_held: int = 0
    dropped_while_waiting: int = 0
    was_down: bool = False


class Stream:
    def __init__(self, pod: str, rank: int, model: str, settings: IndexSettings, table: BlockTable) -> None:
        self.pod = pod
        self.rank = rank
        self.model = model
        self.endpoint: str | None = None
        self.peer: str | None = None
        """These two as in its last message's origin."""
        self.cursor = Cursor()
        self.history = History()
        self.ledger = Ledger(model, settings.of_model(model), table)
        self.adapters: dict[str, None] = {}
        """The names that its events have shown, oldest first."""
        self.samples: deque[tuple[Tokens, bool]] = deque(maxlen=MAX_SAMPLES)
        """Recent pieces of prompts as the engine tokenized them, and whether each starts its prompt."""
        self.drift: str | None = None
        """How those differ from our tokenizer's, if whoever checks them has found that they do."""
        self.contact: Contact = "heard"
        self.connected = True
        self.is_catching_up = self.is_behind = False
        self.least_lag_seconds = math.inf
        self.lag_seconds = 0.0
        """From the engine's timestamp to our reading of its last live message."""
        self._settings = settings
        self._table = table
        self._doubts: tuple[str, ...] | None = None

    @property
    def layout(self) -> Layout | None:
        return self.ledger.layout

    @property
    def last_seq(self) -> int:
        return max(self.cursor.seq, self.history.unreadable_seq)

    @property
    def has_lost(self) -> bool:
        """A clear makes up for a loss, unless some tier outlasts it."""
        history = self.history
        return history.lost is not None and (not history.cleared_since_loss or self.ledger.outlasts_clear)

    @property
    def is_simple(self) -> bool:
        """Whether it is of no matter where one batch ends and the next begins."""
        tables = self.ledger.tables
        return (
            len(tables.holders) == 1 and bool(self.layout) and not (tables.waiting.by_parent or self._missing)
        )

    @property
    def _missing(self) -> str | None:
        """Why history is missing, or may be."""
        if self.has_lost:
            return self.history.lost
        if self.contact == "lost":
            return "the connection to the engine is lost"
        if self.is_behind:
            return BEHIND
        return "a replay is under way" if self.is_catching_up else self.history.suspicion

    @property
    def state(self) -> State:
        return "down" if not self.connected else "partial" if self._missing else "live"

    @property
    def doubts(self) -> tuple[str, ...]:
        """Why no answer for this stream is certain. Empty if the events settle everything."""
        if self._doubts is None:
            ledger = self.ledger
            doubts = list(ledger.layout.doubts) if ledger.layout else []
            if not self.connected:
                doubts.append(DOWN)
            elif self._missing:
                doubts.append(f"history is missing, because {self._missing}")
            if ledger.orphans:
                doubts.append("some blocks have no known place in a prompt")
            if ledger.has_lookalikes:
                doubts.append("the engine keeps apart blocks that its events show as equal")
            self._doubts = tuple(doubts)
        return self._doubts

    def arrival(self, model: str, seq: int, timestamp: float, payload: bytes) -> Arrival:
        """Changes nothing."""
        arrival = self.cursor.classify(seq, timestamp, payload)
        if arrival is Arrival.REDELIVERY or arrival is Arrival.RESTART:
            return arrival
        if model != self.model:
            return Arrival.RESTART
        return Arrival.NEXT if seq == self.history.unreadable_seq + 1 else arrival

    def receive(self, model: str, seq: int, batch: Batch, payload: bytes) -> list[Event]:
        """Returns the events that it applied."""
        history = self.history
        is_next = seq == self.cursor.seq + 1 and model == self.model
        if not is_next and not self._admit(model, seq, batch.timestamp, payload):
            history.redeliveries += 1
            return []
        self.cursor.advance(seq, batch.timestamp, payload)
        self.apply(batch.events, 1)
        for rejection in batch.rejections:
            self.reject(rejection)
        return batch.events

    def apply(self, events: list[Event], num_messages: int) -> None:
        """The events of the messages that the cursor has just passed."""
        history = self.history
        history.messages += num_messages
        history.suspicion = self._doubts = None
        refused = self.ledger.apply(events, history.lost is not None and self.has_lost)
        self._note(events)
        if (waiting := self.ledger.tables.waiting).dropped:
            history.dropped_while_waiting += waiting.dropped
            waiting.dropped = 0
            if not self.has_lost:
                self.lose(LIMIT_REACHED)
        for rejection in refused:
            self.reject(rejection)

    def _admit(self, model: str, seq: int, timestamp: float, payload: bytes) -> bool:
        """Make way for a message that is not simply the next. False for one that has come before."""
        arrival = self.arrival(model, seq, timestamp, payload)
        if arrival is Arrival.RESTART:
            self.restart(model)
            arrival = self.arrival(model, seq, timestamp, payload)
        if arrival not in (Arrival.NEXT, Arrival.REDELIVERY):
            self._skip_to(seq, arrival)
        return arrival is not Arrival.REDELIVERY

    def borrow(self, parent: int, key: int) -> bool:
        """Learn a parent's key from another stream, if this one may have missed it. Returns if it did."""
        self._doubts = None
        return self.has_lost and self.ledger.borrow(parent, key)

    def reject(self, rejection: Rejection, seq: int | None = None) -> None:
        """Something was skipped. `seq` is its number, if it was a whole message."""
        self.count(rejection)
        if seq == self.last_seq + 1:
            self.history.unreadable_seq = seq
        if rejection.reason in _LOSES_HISTORY:
            self.lose(LIMIT_REACHED if rejection.reason is RejectReason.LIMIT else UNREADABLE)

    def count(self, rejection: Rejection) -> None:
        rejected = self.history.rejected
        if rejection.reason not in rejected:
            logger.warning("%s: skipped %s. More of this kind are only counted", self, rejection.detail)
        rejected[rejection.reason.value] = rejected.get(rejection.reason, 0) + 1

    def doubt_until_next_message(self, cause: str) -> None:
        """A message may have been missed. Our next one will show a gap if it was."""
        self.history.suspicion, self._doubts = cause, None

    def vouch(self) -> None:
        """The engine has confirmed that no message was missed."""
        self.history.suspicion = self._doubts = None

    def set_catching_up(self, is_catching_up: bool) -> None:
        self.is_catching_up, self._doubts = is_catching_up, None

    def set_behind(self, is_behind: bool) -> None:
        self.is_behind, self._doubts = is_behind, None

    def set_contact(self, contact: Contact) -> None:
        """A stream that is down keeps its blocks, but gets no credit for them."""
        self.contact, self.connected, self._doubts = contact, contact != "down", None
        self.history.was_down = not self.connected

    def status(self) -> PodStatus:
        return PodStatus(
            pod=self.pod,
            dp_rank=self.rank,
            model=self.model,
            state=self.state,
            last_seq=self.last_seq,
            block_size=self.ledger.spec.block_size,
            blocks=self.ledger.blocks_by_tier(),
            gaps=self.history.gaps,
            orphans=self.ledger.orphans,
            rejected=sum(self.history.rejected.values()),
            restarts=self.history.restarts,
            doubts=(*self.doubts, self.drift) if self.drift else self.doubts,
        )

    def report(self) -> StreamReport:
        history = self.history
        return StreamReport(
            self.status(),
            history.messages,
            history.redeliveries,
            dict(history.rejected),
            bool(self.drift),
            history.replays,
            history.replayed,
            history.failed_replays,
            history.dropped_while_held,
            history.dropped_while_waiting,
            self.lag_seconds,
            self.endpoint,
        )

    @property
    def log_fields(self) -> dict[str, str | int]:
        return {"pod": self.pod, "dp_rank": self.rank, "model": self.model}

    def __str__(self) -> str:
        return f"pod {self.pod} rank {self.rank}"

    def restart(self, model: str) -> None:
        logger.info("%s has restarted; its blocks are dropped", self)
        self.history.restarts += 1
        self.ledger.tables.close()
        self.ledger = Ledger(model, self._settings.of_model(model), self._table)
        if model != self.model:
            self.model = model
            self.adapters.clear()
        self.cursor = Cursor()
        self.history.unreadable_seq = -1
        self.history.lost = self.drift = self._doubts = None
        self.samples.clear()

    def _skip_to(self, seq: int, arrival: Arrival) -> None:
        """Keep what is known. An engine never announces a resident block again, so purging would be worse."""
        if not self.has_lost:
            logger.warning("%s is partial: messages %d to %d never came", self, self.last_seq + 1, seq - 1)
        if arrival is Arrival.GAP:
            self.history.gaps += 1
            self.lose(MESSAGES_LOST)
        else:
            self.lose(LATE_JOIN)

    def lose(self, cause: str) -> None:
        self.history.lost, self.history.cleared_since_loss, self._doubts = cause, False, None

    def _note(self, events: list[Event]) -> None:
        for event in events:
            if isinstance(event, Stored):
                # Single later blocks are mostly generated text, and media has no text at all.
                if event.dense and (event.parent is None or len(event.hashes) > 1) and not event.marks:
                    self.samples.append((event.tokens[:SAMPLE_TOKENS], event.parent is None))
                if isinstance(event.adapter, str) and event.adapter not in self.adapters:
                    if len(self.adapters) >= MAX_ADAPTERS:
                        del self.adapters[next(iter(self.adapters))]
                    self.adapters[event.adapter] = None
            elif isinstance(event, Cleared):
                self.history.cleared_since_loss = True
