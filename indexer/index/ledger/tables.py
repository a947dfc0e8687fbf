"""A ledger's tables. Each change to them goes to the block table, and to the journal if one is kept."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from kvindex.indexer import core
from kvindex.indexer.buffers import EngineHashes, Keys, no_keys
from kvindex.indexer.events.types import GPU
from kvindex.indexer.index.ledger import records
from kvindex.indexer.index.ledger.evictions import EvictionHistory
from kvindex.indexer.index.ledger.journal import Journal
from kvindex.indexer.index.ledger.records import (
    IMPLIED,
    Change,
    Place,
    Waits,
    in_slices,
    unpack_columns,
    unpack_hashes,
)
from kvindex.indexer.index.ledger.waiting import WaitingStores, size_of
from kvindex.indexer.index.table import BlockTable

GENERATION_BLOCKS = 32_768
_JOURNAL_BYTES = 4 * 2**20


@dataclass(slots=True)
class Holder:
    """One tier and attention group of a stream: its slot in the block table, and its blocks."""

    place: Place
    slot: int
    blocks: core.CopyTable
    fullest: int = 0
    """The most blocks that it has had just before an eviction, if it is a full group of the GPU."""
    evicted: int = 0
    """Blocks that have lost their last copy, other than by a clear."""


class Checkpoint(NamedTuple):
    """A ledger at one moment. Later changes do not reach it."""

    records: Iterator[Change]
    keys: dict[Place, Keys]
    """Each holder's keys, with a 0 for each orphan."""


class DepartedBlocks:
    """The keys of one or two generations of removed blocks, which an offload tier may yet announce."""

    def __init__(self) -> None:
        self.tables = (core.CopyTable(), core.CopyTable())

    def remember(self, hashes: EngineHashes, keys: Keys) -> None:
        if len(self.tables[0]) >= GENERATION_BLOCKS:
            self.tables = (core.CopyTable(), self.tables[0])
        self.tables[0].add(hashes, keys)


class LedgerTables:
    """A stream's holders, waiting stores and departed blocks."""

    def __init__(self, table: BlockTable) -> None:
        self.holders: dict[Place, Holder] = {}
        self.waiting = WaitingStores(self._note_shortened)
        self.evictions = EvictionHistory()
        self.journal: Journal | None = None
        self.news: list[tuple[EngineHashes, Keys]] | None = None
        """The blocks that were added or named, for the model's directory to take away, if it has one."""
        self.has_tiers = False
        """Whether it has a holder below the GPU."""
        self._table = table
        self._departed: DepartedBlocks | None = None

    def open(self, place: Place) -> Holder:
        if place not in self.holders:
            self.holders[place] = Holder(place, self._table.new_slot(), core.CopyTable())
            if place[0] != GPU and place != IMPLIED and self._departed is None:
                self.has_tiers, self._departed = True, DepartedBlocks()
        return self.holders[place]

    def start_journal(self) -> Journal:
        self.journal = Journal()
        return self.journal

    def bound_journal(self) -> None:
        """Drop changes that have piled up past what it costs to save the whole ledger."""
        journal = self.journal
        if journal and journal.size > _JOURNAL_BYTES and journal.size > _JOURNAL_BYTES + 3 * self.saved_size:
            journal.abandon()
            self.journal = None

    def close(self) -> None:
        for holder in self.holders.values():
            retired = self._table.retire(holder.slot, holder.blocks)
            if self.journal:
                self.journal.retire(holder.place, retired)

    def add(self, holder: Holder, hashes: EngineHashes, keys: Keys) -> None:
        blocks, table = holder.blocks, self._table
        before = len(blocks)
        gained = blocks.add(hashes, keys)
        table.add(holder.slot, gained)
        table.entries += len(blocks) - before
        if self.journal:
            self.journal.added(holder.place, hashes, keys, gained)
        if self.news is not None and gained:
            self.news.append((hashes, keys))

    def name(self, holder: Holder, hashes: EngineHashes, keys: Keys) -> None:
        if holder.blocks.unnamed and (gained := holder.blocks.name(hashes, keys)):
            self._table.add(holder.slot, gained)
            if self.journal:
                self.journal.named(holder.place, hashes, keys, gained)
            if self.news is not None:
                self.news.append((hashes, keys))

    def remove(self, holder: Holder, hashes: EngineHashes) -> None:
        if self._departed:
            keys = self.known_keys(hashes)
            self._departed.remember(hashes, keys)
            if self.journal:
                self.journal.departed(hashes, keys)
        self.drop(holder, hashes)

    def empty(self, holder: Holder) -> None:
        if len(holder.blocks):
            self.evictions.has_forgotten = True
            retired = self._table.retire(holder.slot, holder.blocks)
            if self.journal:
                self.journal.empty(holder.place, retired)
            holder.slot, holder.blocks = self._table.new_slot(), core.CopyTable()

    def wait(self, store: Waits) -> None:
        if self.journal:
            self.journal.note(store, size_of(store))
        self.waiting.add(store)

    def trim_waiting(self, hashes: Iterable[int] | None = None) -> None:
        """Forget the token ids that can name no block any more, now that these blocks, or any, have gone."""
        self.waiting.trim(self._is_orphan, hashes)

    def release(self, parents: Collection[int]) -> list[Waits]:
        """Take out the stores that waited for these parents."""
        if self.journal and parents:
            self.journal.note(records.Released(list(parents)), 8 * len(parents))
        return self.waiting.take_children(list(parents))

    def holds(self, engine_hash: int) -> bool:
        """Tell whether any holder has a block, with a key or without."""
        return any(engine_hash in holder.blocks for holder in self.holders.values())

    def known_key(self, engine_hash: int) -> int:
        for holder in self.holders.values():
            if key := holder.blocks.get(engine_hash):
                return key
        for table in self._departed.tables if self._departed else ():
            if key := table.get(engine_hash):
                return key
        return 0

    def known_keys(self, hashes: EngineHashes) -> Keys:
        keys = no_keys(len(hashes))
        for holder in self.holders.values():
            if not holder.blocks.fill(hashes, keys):
                return keys
        for table in self._departed.tables if self._departed else ():
            if not table.fill(hashes, keys):
                break
        return keys

    @property
    def saved_size(self) -> int:
        """About how many bytes a checkpoint takes."""
        return 16 * sum(map(len, self._tables())) + self.waiting.size

    def checkpoint(self) -> Checkpoint:
        dumps = {place: holder.blocks.dump() for place, holder in self.holders.items()}
        departed = [table.dump() for table in reversed(self._departed.tables)] if self._departed else []
        waiting = list(self.waiting)

        def written() -> Iterator[Change]:
            for place, (hashes, keys, repeated, counts) in dumps.items():
                yield from (records.Added(place, *columns) for columns in in_slices(hashes, keys))
                yield from (records.Copied(place, *columns) for columns in in_slices(repeated, counts))
            for hashes, keys, _, _ in departed:
                yield from (records.Departed(*columns) for columns in in_slices(hashes, keys))
            yield from waiting

        return Checkpoint(written(), {place: dump[1] for place, dump in dumps.items()})

    def restore(self, record: Change) -> None:
        """Apply a saved record. Raises ValueError or KeyError if it is malformed."""
        self.evictions.has_forgotten = True
        match record:
            case records.Added(place, hashes, keys):
                self.add(self.holders[place], *unpack_columns(hashes, keys))
            case records.Copied(place, hashes, counts):
                self.holders[place].blocks.add_copies(*unpack_columns(hashes, counts))
            case records.Named(place, hashes, keys):
                self.name(self.holders[place], *unpack_columns(hashes, keys))
            case records.Dropped(place, hashes):
                self.drop(self.holders[place], unpack_hashes(hashes))
            case records.Emptied(place):
                self.empty(self.holders[place])
            case records.Departed(hashes, keys) if self._departed:
                self._departed.remember(*unpack_columns(hashes, keys))
            case records.Waits():
                self.wait(record)
            case records.Released(parents):
                self.release(parents)

    def drop(self, holder: Holder, hashes: EngineHashes) -> None:
        before = len(holder.blocks)
        lost = self._table.remove(holder.slot, holder.blocks.remove(hashes))
        gone = before - len(holder.blocks)
        self._table.entries -= gone
        holder.evicted += gone
        self.evictions.note_evicted(lost, before)
        if self.journal:
            self.journal.dropped(holder.place, hashes, lost)

    def _is_orphan(self, engine_hash: int) -> bool:
        return any(engine_hash in h.blocks and not h.blocks.get(engine_hash) for h in self.holders.values())

    def _note_shortened(self, store: Waits, rest: Waits | None) -> None:
        if self.journal:
            self.journal.shortened.append((store, rest))

    def _tables(self) -> list[core.CopyTable]:
        tables = [holder.blocks for holder in self.holders.values()]
        return [*tables, *self._departed.tables] if self._departed else tables
