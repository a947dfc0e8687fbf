"""One publisher's numbered messages, and how far we can trust what we made of them."""

import logging
from collections import Counter, deque
from typing import Literal

import msgspec

from indexer.buffers import Tokens
from indexer.events.cursor import Arrival, Cursor
from indexer.events.decode import Batch, decode_events
from indexer.events.types import Cleared, Event, Reason, Rejection, Stored
from indexer.ledger.ledger import Ledger
from indexer.settings import IndexSettings
from indexer.store import MemoryStore

logger = logging.getLogger("kvindex")

MAX_ADAPTERS = 4096
MAX_SAMPLES = 16
SAMPLE_TOKENS = 128

# The others cannot hide a block: stray frames have no number, and an unknown type is no store or removal.
_LOSES_HISTORY = (Reason.PAYLOAD, Reason.EVENT, Reason.LIMIT, Reason.FRAME_SIZE)

State = Literal["live", "partial", "down"]


class PodStatus(msgspec.Struct, frozen=True):
    """One stream: a pod's data-parallel rank. Every message up to `last_seq` is visible to scores."""

    pod: str
    dp_rank: int
    model: str
    state: State
    last_seq: int
    block_size: int | None
    blocks: dict[str, int]
    gaps: int
    orphans: int
    rejected: int
    restarts: int
    doubts: tuple[str, ...]


class Stream:
    def __init__(self, pod: str, rank: int, model: str, settings: IndexSettings, store: MemoryStore) -> None:
        self.pod = pod
        self.rank = rank
        self.model = model
        self.ledger = Ledger(model, settings.of_model(model), store)
        self.adapters: dict[str, None] = {}
        """The names that its events have shown, oldest first."""
        self.samples: deque[tuple[Tokens, bool]] = deque(maxlen=MAX_SAMPLES)
        """Recent pieces of prompts as the engine tokenized them, and whether each starts its prompt."""
        self.drift: str | None = None
        """How those differ from our tokenizer's, if whoever checks them has found that they do."""
        self.connected = True
        self.messages = self.redeliveries = self.gaps = self.restarts = 0
        self.rejected: Counter[Reason] = Counter()
        self._settings = settings
        self._store = store
        self._cursor = Cursor()
        self._unreadable_seq = -1
        self._lost: str | None = None
        self._cleared_since_loss = False
        self._is_suspect = False
        self._doubts: tuple[str, ...] | None = None

    @property
    def last_seq(self) -> int:
        return max(self._cursor.seq, self._unreadable_seq)

    @property
    def _missing(self) -> str | None:
        """Why history is missing, if it is. A clear makes up for a loss, unless some tier outlasts it."""
        if self._lost and (not self._cleared_since_loss or self.ledger.outlasts_clear):
            return self._lost
        return "one of the pod's ranks sent an unreadable message" if self._is_suspect else None

    @property
    def state(self) -> State:
        return "down" if not self.connected else "partial" if self._missing else "live"

    @property
    def doubts(self) -> tuple[str, ...]:
        """Why no answer for this stream is certain. Empty if the events settle everything."""
        if self._doubts is None:
            ledger = self.ledger
            doubts = list(ledger.layout.doubts) if ledger.layout else []
            if self._missing:
                doubts.append(f"history is missing, because {self._missing}")
            if ledger.orphans:
                doubts.append("some blocks have no known place in a prompt")
            if ledger.has_lookalikes:
                doubts.append("the engine keeps apart blocks that its events show as equal")
            self._doubts = tuple(doubts)
        return self._doubts

    def receive(self, model: str, seq: int, batch: Batch, payload: bytes) -> None:
        arrival = self._cursor.classify(seq, batch.timestamp, payload)
        if arrival is Arrival.REDELIVERY:
            self.redeliveries += 1
            return
        if arrival is Arrival.RESTART or model != self.model:
            self._restart(model)
            arrival = self._cursor.classify(seq, batch.timestamp, payload)
        if arrival is not Arrival.NEXT and seq != self._unreadable_seq + 1:
            self._skip_to(seq, arrival)
        self._cursor.advance(seq, batch.timestamp, payload)
        self.messages += 1
        self.connected = True
        self._is_suspect = False
        self._doubts = None

        events, rejections = decode_events(batch)
        rejections += self.ledger.apply(events)
        self._note(events)
        for rejection in rejections:
            self.reject(rejection)

    def reject(self, rejection: Rejection, seq: int | None = None) -> None:
        """Something was skipped. `seq` is its number, if it was a whole message."""
        self.count(rejection)
        if seq == self.last_seq + 1:
            self._unreadable_seq = seq
        if rejection.reason in _LOSES_HISTORY:
            self._lose(
                "a limit was reached" if rejection.reason is Reason.LIMIT else "an event was unreadable"
            )

    def count(self, rejection: Rejection) -> None:
        if not self.rejected[rejection.reason]:
            logger.warning("%s: skipped %s. More of this kind are only counted", self, rejection.detail)
        self.rejected[rejection.reason] += 1

    def doubt_until_next_message(self) -> None:
        """A message that may have been ours was skipped. Our next one will show a gap if it was."""
        self._is_suspect, self._doubts = True, None

    def status(self) -> PodStatus:
        return PodStatus(
            pod=self.pod,
            dp_rank=self.rank,
            model=self.model,
            state=self.state,
            last_seq=self.last_seq,
            block_size=self.ledger.shape.block_size,
            blocks=self.ledger.blocks_by_tier(),
            gaps=self.gaps,
            orphans=self.ledger.orphans,
            rejected=self.rejected.total(),
            restarts=self.restarts,
            doubts=(*self.doubts, self.drift) if self.drift else self.doubts,
        )

    def __str__(self) -> str:
        return f"pod {self.pod} rank {self.rank}"

    def _restart(self, model: str) -> None:
        logger.info("%s has restarted; its blocks are dropped", self)
        self.restarts += 1
        self.ledger.close()
        self.ledger = Ledger(model, self._settings.of_model(model), self._store)
        if model != self.model:
            self.model = model
            self.adapters.clear()
        self._cursor = Cursor()
        self._unreadable_seq = -1
        self._lost = self.drift = None
        self.samples.clear()

    def _skip_to(self, seq: int, arrival: Arrival) -> None:
        """Keep what is known. An engine never announces a resident block again, so purging would be worse."""
        if not self._missing:
            logger.warning("%s is partial: messages %d to %d never came", self, self.last_seq + 1, seq - 1)
        if arrival is Arrival.GAP:
            self.gaps += 1
            self._lose("messages were lost")
        else:
            self._lose("the engine was publishing before kvindex listened")

    def _lose(self, cause: str) -> None:
        self._lost, self._cleared_since_loss, self._doubts = cause, False, None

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
                self._cleared_since_loss = True
