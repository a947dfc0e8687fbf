"""The stream of a shared tier: a store that many pods read, whose events carry only engine hashes."""

from array import array
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from operator import not_

from msgspec.structs import replace

from kvindex.indexer.buffers import EngineHashes, Keys, no_keys
from kvindex.indexer.events.cursor import Arrival
from kvindex.indexer.events.shared_names import shared_tier_of
from kvindex.indexer.events.topics import Origin
from kvindex.indexer.events.types import Batch, Cleared, Event, Rejection, RejectReason, Removed, Stored
from kvindex.indexer.index.directory import Directory, only_named
from kvindex.indexer.index.doubts import Doubt, DoubtKind
from kvindex.indexer.index.layout import Group, KeyStyle, Layout
from kvindex.indexer.index.ledger.tables import Holder
from kvindex.indexer.index.status import PodStatus
from kvindex.indexer.index.stream import LOSS_BY_REJECTION, Count, Head, Stream
from kvindex.indexer.index.table import BlockTable
from kvindex.indexer.keys import MAX_STEP, Scheme
from kvindex.indexer.settings import IndexSettings

MAX_UNPLACED = 65_536
MAX_PUBLISHERS = 4096
_MAX_PUBLISHERS_A_HOST = 1024
GENERATIONS_IN_INDEX = 8
"""A tier's two generations take at most a quarter of the index, so that it cannot crowd out the GPUs."""

_LOSS_BY_REJECTION = LOSS_BY_REJECTION | {RejectReason.TIER: DoubtKind.UNREADABLE}
_UNPLACED = "unplaced", 0
_GENERATIONS = ("shared", 0), ("shared", 1)
_ANY_STYLE = KeyStyle(Scheme(MAX_STEP, 0), True, True, 0)


class SharedStream(Stream):
    """All that is published on one shared tier's topic, by any number of publishers.

    The store is a set, so a block that is announced twice is there once. It outlasts its publishers, so
    nothing restarts it. Its layout only lists its holders: each pod looks keys up in its own style.
    """

    def __init__(
        self,
        head: Head,
        settings: IndexSettings,
        table: BlockTable,
        changed: dict[Stream, None],
        all_tiers: "Callable[[], Iterable[SharedStream]]",
    ) -> None:
        super().__init__(head, settings, table, changed, {})
        self._all_tiers = all_tiers
        self.directory = Directory(())
        """The model's directory. It is an empty one until the index has listed the stream."""
        self._publishers = head.publishers
        tables = self._ledger.tables
        self._unplaced = tables.open(_UNPLACED)
        self._generations = [tables.open(place) for place in _GENERATIONS]
        self._young: Holder | None = None
        self._layout: Layout | None = None

    def __str__(self) -> str:
        return f"shared tier {self.pod}"

    @property
    def layout(self) -> Layout:
        groups = tuple(Group(i, holder.slot, 1, None) for i, holder in enumerate(self._generations))
        if self._layout is None or self._layout.groups != groups:
            self._layout = Layout(_ANY_STYLE, groups, (), 1, 0, False, False, ())
        return self._layout

    @property
    def has_lost(self) -> bool:
        return self._history.lost is not None

    @property
    def can_merge_batches(self) -> bool:
        return False

    @property
    def doubts(self) -> tuple[Doubt, ...]:
        missing = Doubt(DoubtKind.DISCONNECTED) if self._history.was_down else self._missing
        doubts = [missing.as_missing_history()] if missing else []
        return (*doubts, Doubt(DoubtKind.ORPHANS)) if len(self._unplaced.blocks) else tuple(doubts)

    @property
    def unplaced(self) -> EngineHashes:
        """The hashes that no pod's ledger has named yet."""
        return EngineHashes(self._unplaced.blocks.dump()[0])

    def arrival(self, model: str, seq: int, timestamp: float, payload: bytes) -> Arrival:
        """Take every message for the next. `receive` checks its number against its own publisher's."""
        return Arrival.NEXT

    def take_following(
        self, queue: deque[list[bytes]], room: int, max_frame_bytes: float, not_before: float
    ) -> list[Event]:
        """Take none, since each publisher has numbers of its own."""
        return []

    def restart(self, model: str) -> None:
        """Do nothing, since the store keeps its blocks when a publisher restarts."""

    def receive(self, origin: Origin, model: str, seq: int, batch: Batch, payload: bytes) -> list[Event]:
        self._origin = origin
        if not self._follow(origin, seq, batch, payload):
            self.count(Count.REDELIVERIES)
            return []
        self._cursor.advance(seq, batch.timestamp, payload)
        self.apply(batch.events, 1)
        for rejection in batch.rejections:
            self.reject(rejection)
        return batch.events

    def apply(self, events: Sequence[Event], num_messages: int) -> None:
        self._history.messages += num_messages
        self._history.suspicion = None
        self._touch()
        tables = self._ledger.tables
        for event in events:
            if isinstance(event, Stored):
                self._store(EngineHashes(array("Q", dict.fromkeys(event.hashes))))
            elif isinstance(event, Removed):
                for holder in (self._unplaced, *self._generations):
                    if len(holder.blocks):
                        tables.drop(holder, event.hashes)
            elif isinstance(event, Cleared):
                for holder in (self._unplaced, *self._generations):
                    tables.empty(holder)
                self._history.lost = None
        tables.bound_journal()

    def place(self, hashes: EngineHashes, keys: Keys) -> None:
        """Learn the shared keys of some hashes, and hold those of them that had no place."""
        waiting = self._unplaced.blocks
        if not len(waiting):
            return
        found = {h: key for h, key in zip(hashes, keys, strict=True) if key and h in waiting}
        if found:
            self._touch()
            placed = EngineHashes(array("Q", found))
            self._ledger.tables.drop(self._unplaced, placed)
            self._hold(placed, array("Q", found.values()))
            self._ledger.tables.bound_journal()

    def reject(self, rejection: Rejection, seq: int | None = None) -> None:
        self.count_rejection(rejection)
        if loss := _LOSS_BY_REJECTION.get(rejection.reason):
            self.lose(loss)

    def status(self) -> PodStatus:
        held = sum(len(holder.blocks) for holder in self._generations)
        return replace(super().status(), blocks={shared_tier_of(self.pod) or "": held})

    def head(self) -> Head:
        return replace(super().head(), publishers=self._publishers)

    def _follow(self, origin: Origin, seq: int, batch: Batch, payload: bytes) -> bool:
        """Move the number of the publisher that sent a message. Returns false if it has come before.

        An endpoint has one publisher. A host may have several, which only their numbers tell apart.
        """
        publishers, address = self._publishers, origin.address
        numbers = publishers.pop(address, [])
        publishers[address] = numbers
        if seq - 1 in numbers:
            numbers.remove(seq - 1)
        else:
            is_old = bool(numbers) and seq <= max(numbers) and batch.timestamp < self._cursor.timestamp
            if (is_old and origin.endpoint) or self._cursor.compare(seq, payload):
                return False
            if seq > 1:
                self._judge_jump(address, seq, batch)
                if earlier := [number for number in numbers if number < seq]:
                    numbers.remove(max(earlier))
            if origin.endpoint:
                numbers.clear()
        numbers.append(seq)
        if len(numbers) == 1 and len(publishers) > MAX_PUBLISHERS:
            del publishers[next(iter(publishers))]
        del numbers[:-_MAX_PUBLISHERS_A_HOST]
        return True

    def _judge_jump(self, address: str, seq: int, batch: Batch) -> None:
        """Note a loss, unless an evictor has sent what is missing: it numbers all models' topics as one."""
        only_removes = all(isinstance(event, Removed) for event in batch.events)
        tiers = self._all_tiers() if only_removes else [self]
        known = [tier for tier in tiers if tier._publishers.get(address)]
        if not any(seq - 1 in tier._publishers[address] for tier in known):
            self._history.gaps += bool(known)
            for tier in (self, *known):
                tier.lose(DoubtKind.MESSAGES_LOST if known else DoubtKind.LATE_JOIN)

    def _store(self, hashes: EngineHashes) -> None:
        keys = no_keys(len(hashes))
        for holder in self._generations:
            num_new = holder.blocks.fill(hashes, keys)
        if num_new < len(hashes):
            hashes = EngineHashes(array("Q", compress(hashes, map(not_, keys))))
        keys = self.directory.look_up(hashes)
        waiting = self._unplaced.blocks
        if len(waiting):
            self._ledger.tables.drop(self._unplaced, hashes)
        if 0 in keys:
            self._keep_unplaced(EngineHashes(array("Q", compress(hashes, map(not_, keys)))))
            hashes, keys = only_named(hashes, keys)
        if hashes:
            self._hold(hashes, keys)

    def _keep_unplaced(self, hashes: EngineHashes) -> None:
        if len(self._unplaced.blocks) + len(hashes) > MAX_UNPLACED:
            self._forget(self._unplaced)
            hashes = EngineHashes(hashes[:MAX_UNPLACED])
        self._add(self._unplaced, hashes, no_keys(len(hashes)))

    def _hold(self, hashes: EngineHashes, keys: Keys) -> None:
        young = self._young or min(self._generations, key=lambda holder: len(holder.blocks))
        if len(young.blocks) >= max(1, self._table.max_entries // GENERATIONS_IN_INDEX):
            young = next(holder for holder in self._generations if holder is not young)
            if len(young.blocks):
                self._forget(young)
        self._young = young
        self._add(young, hashes, keys)

    def _add(self, holder: Holder, hashes: EngineHashes, keys: Keys) -> None:
        if self._table.has_room(len(hashes)):
            self._ledger.tables.add(holder, hashes, keys)
        else:
            self.reject(self._table.full())

    def _forget(self, holder: Holder) -> None:
        self._ledger.tables.empty(holder)
        self.lose(DoubtKind.LIMIT_REACHED)
