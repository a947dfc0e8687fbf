"""The upkeep of a stream's tiers below the GPU, which tell less than the GPU does."""

from array import array
from collections import deque
from collections.abc import Iterator
from itertools import compress, islice
from math import gcd
from operator import not_

from kvindex.indexer.buffers import EngineHashes, Keys
from kvindex.indexer.events.types import GPU, LMCACHE, SGLANG_HOST, Publisher, Removed, Stored
from kvindex.indexer.index.doubts import DoubtKind
from kvindex.indexer.index.layout import Loading
from kvindex.indexer.index.ledger.cache_spec import CacheSpec
from kvindex.indexer.index.ledger.records import IMPLIED, Place
from kvindex.indexer.index.ledger.tables import Holder, LedgerTables
from kvindex.indexer.index.ledger.tier_spec import CLEARED, TierSpec
from kvindex.indexer.index.table import BlockTable

MAX_TIER_HOLDERS = 192
"""Of a stream's holders, so that the GPU's groups always find room."""
MAX_SILENT_BLOCKS = 262_144
MAX_SILENT_SECONDS = 3600.0
MAX_UNPLACED = 65_536

_RUNS_KEPT = 16
"""So many of the GPU's recent stores are kept, to measure a tier's chunks by."""
_RUNS_BEFORE_TIERS = 3
"""A second, lower bound for each group, which holds until a tier shows: most pods never have one."""
_RUN_BLOCKS = 256
_MOST_CHUNKS_SEEN = 32
_AGED_TOGETHER = 1024
_AGE_STEP_SECONDS = 60.0


class _Ages:
    """The announcements of one holder, oldest first, in bundles of about one age."""

    def __init__(self) -> None:
        self.bundles: deque[tuple[float, EngineHashes]] = deque()
        self.size = 0

    def note(self, hashes: EngineHashes, now: float) -> None:
        for start in range(0, len(hashes), _AGED_TOGETHER):
            last = self.bundles[-1] if self.bundles else None
            if not last or len(last[1]) >= _AGED_TOGETHER or now - last[0] > _AGE_STEP_SECONDS:
                self.bundles.append((now, EngineHashes(array("Q"))))
            self.bundles[-1][1].extend(hashes[start : start + _AGED_TOGETHER])
        self.size += len(hashes)

    def take_oldest(self) -> EngineHashes:
        _, hashes = self.bundles.popleft()
        self.size -= len(hashes)
        return hashes


class Tiers:
    """Keeps the holders of a ledger's other tiers within bounds, and learns what their events imply."""

    def __init__(self, spec: CacheSpec, tables: LedgerTables, table: BlockTable) -> None:
        self.now = 0.0
        """The time of the batch in hand, by the engine's clock."""
        self.has_news = False
        """Whether the spec has changed since the ledger last made a layout."""
        self._spec = spec
        self._tables = tables
        self._table = table
        self._ages: dict[Place, _Ages] = {}
        self._runs: deque[tuple[Keys, bool, int]] = deque(maxlen=_RUNS_KEPT)
        """Recent stores of the GPU: the first hashes, whether they start a prompt, and the group."""
        self._unmeasured: set[Place] = set()

    @property
    def holders(self) -> list[Holder]:
        return [h for place, h in self._tables.holders.items() if place[0] != GPU and place != IMPLIED]

    @property
    def has_room(self) -> bool:
        return len(self.holders) < MAX_TIER_HOLDERS

    def flaws(self) -> list[tuple[Place, DoubtKind]]:
        holders = self.holders
        flaws = [(holder.place, DoubtKind.TIER_UNPLACED) for holder in holders if holder.blocks.unnamed]
        return flaws + [
            (h.place, DoubtKind.TIER_BLIND) for h in holders if self._table.has_lookalikes(h.slot)
        ]

    def note_gpu_store(self, event: Stored) -> None:
        if event.dense and (event.parent is None or len(event.hashes) > 1):
            self._runs.append((event.hashes[:_RUN_BLOCKS], event.parent is None, event.form.group))
            tables = self._tables
            if not tables.has_tiers and len(self._runs) > _RUNS_BEFORE_TIERS * len(tables.holders):
                self._runs.popleft()

    def add(self, holder: Holder, tier: TierSpec, hashes: EngineHashes, keys: Keys) -> None:
        if tier.keeps_silent:
            self._ages_of(holder).note(hashes, self.now)
        elif tier.publisher in LMCACHE:  # It has a chunk once, however often it is stored.
            self._tables.name(holder, hashes, keys)
            is_new = [engine_hash not in holder.blocks for engine_hash in hashes]
            hashes, keys = (
                EngineHashes(array("Q", compress(hashes, is_new))),
                array("Q", compress(keys, is_new)),
            )
        self._tables.add(holder, hashes, keys)
        if cleared := self._cleared_twin(holder.place):
            self._tables.drop(cleared, hashes)
        if tier.blocks_per_chunk != 1 and tier.chunks_seen < _MOST_CHUNKS_SEEN:
            self._unmeasured.add(holder.place)

    def remove(self, holder: Holder, event: Removed) -> None:
        tier = self._spec.tier(event.medium)
        if not tier.has_removed:
            tier.has_removed = self.has_news = True
            self._ages = {place: ages for place, ages in self._ages.items() if place[0] != event.medium}
        if cleared := self._cleared_twin(holder.place):
            for hashes in _without_repeats(event.hashes):
                older = EngineHashes(array("Q", (h for h in hashes if h not in holder.blocks)))
                self._tables.remove(cleared, older)
                self._tables.remove(holder, hashes)
        else:
            self._tables.remove(holder, event.hashes)

    def lose(self, medium: str) -> None:
        """Note that a tier may hold what we do not know of."""
        medium = medium.removeprefix(CLEARED)
        place = next((place for place in self._tables.holders if place[0] == medium), (medium, 0))
        if place in self._tables.holders or self.has_room:
            self._tables.open(place)
            tier = self._spec.open_tier(place)
            self.has_news |= not tier.is_incomplete
            tier.is_incomplete = True

    def set_aside(self) -> None:
        """Set aside the copies that a reset of the cache may have emptied. No event says whether it did."""
        for holder in self.holders:
            medium, group = holder.place
            tier, place = self._spec.tier(medium), (CLEARED + medium, group)
            is_doubted = tier.keeps_silent or tier.loading is Loading.BEHIND or medium.startswith(CLEARED)
            if is_doubted or medium == SGLANG_HOST or not len(holder.blocks):
                continue
            if place not in self._tables.holders and not self.has_room:
                self.lose(medium)
                continue
            cleared = self._tables.open(place)
            if len(cleared.blocks) > MAX_SILENT_BLOCKS:
                self._tables.empty(cleared)
                self.lose(medium)
            hashes, keys = _copies(holder)
            self._tables.empty(holder)
            self._tables.add(cleared, hashes, keys)

    def tidy(self) -> None:
        """Do what is left to do at the end of a batch."""
        while self._unmeasured:
            self._measure_chunks(self._tables.holders[self._unmeasured.pop()])
        for holder in self.holders:
            if self._spec.tier(holder.place[0]).keeps_silent:
                self._age(holder)
            if holder.blocks.unnamed > MAX_UNPLACED:
                hashes, keys = _copies(holder)
                unplaced = islice(compress(hashes, map(not_, keys)), keys.count(0) - MAX_UNPLACED // 2)
                self._forget(holder, EngineHashes(array("Q", unplaced)))

    def _cleared_twin(self, place: Place) -> Holder | None:
        twin = self._tables.holders.get((CLEARED + place[0], place[1]))
        return twin if twin and len(twin.blocks) else None

    def _ages_of(self, holder: Holder) -> _Ages:
        """Return a holder's ages. They are not saved, so the blocks of a restored one count as new."""
        if holder.place not in self._ages:
            self._ages[holder.place] = _Ages()
            self._ages[holder.place].note(_copies(holder)[0], self.now)
        return self._ages[holder.place]

    def _age(self, holder: Holder) -> None:
        """Take away the copy that each old announcement made. A block that was announced again stays."""
        ages, table = self._ages_of(holder), self._table
        most = min(MAX_SILENT_BLOCKS, table.max_entries // 4)
        if 10 * table.entries > 9 * table.max_entries:  # What may be long gone must not crowd out the GPUs.
            most = ages.size // 2
        while ages.bundles and (ages.size > most or self.now - ages.bundles[0][0] > MAX_SILENT_SECONDS):
            self._forget(holder, ages.take_oldest())

    def _forget(self, holder: Holder, hashes: EngineHashes) -> None:
        before = len(holder.blocks)
        self._tables.drop(holder, hashes)
        if len(holder.blocks) < before:
            self.lose(holder.place[0])

    def _measure_chunks(self, holder: Holder) -> None:
        """Find the chunk from the blocks that a tier names, which are the last of each.

        With three blocks a chunk, it has c and f of a prompt's blocks a to g. Full attention skips no chunk.
        """
        medium, number = holder.place
        tier: TierSpec = self._spec.tier(medium)
        is_chunked = tier.publisher is Publisher.OFFLOADING or tier.loading is Loading.BEHIND
        if not is_chunked or self._spec.chunk_size(holder.place):
            return
        before, blocks, seen = tier.inferred_blocks, tier.blocks_per_chunk, set[int]()
        for hashes, is_root, group in self._runs:
            ends = [i for i, h in enumerate(hashes, 1) if h in holder.blocks] if group == number else []
            if ends and (is_root or len(ends) > 1):
                blocks = gcd(blocks, *(end - (0 if is_root else ends[0]) for end in ends))
                seen.update(hashes[end - 1] for end in ends)
        tier.blocks_per_chunk = blocks
        if self._spec.is_full(number):
            tier.chunks_seen = max(tier.chunks_seen, len(seen))
        self.has_news |= tier.inferred_blocks != before


def _without_repeats(hashes: EngineHashes) -> Iterator[EngineHashes]:
    """Cut a list of hashes wherever one comes again."""
    piece: dict[int, None] = {}
    for engine_hash in hashes:
        if engine_hash in piece:
            yield EngineHashes(array("Q", piece))
            piece = {}
        piece[engine_hash] = None
    yield EngineHashes(array("Q", piece))


def _copies(holder: Holder) -> tuple[EngineHashes, Keys]:
    """List a holder's blocks, each once for every copy."""
    hashes, keys, repeated, counts = holder.blocks.dump()
    for engine_hash, count in zip(repeated, counts, strict=True):
        hashes.extend([engine_hash] * count)
        keys.extend([holder.blocks.get(engine_hash)] * count)
    return EngineHashes(hashes), keys
