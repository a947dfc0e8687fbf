"""The ledger, which counts the copies of each engine hash and tells the block table its key."""

from array import array
from collections.abc import Iterable, Sequence
from math import gcd

from kvindex.indexer import core
from kvindex.indexer.buffers import EngineHashes, Keys, no_keys
from kvindex.indexer.events.types import (
    GPU,
    LMCACHE,
    SGLANG_HOST,
    Cleared,
    Event,
    Form,
    Publisher,
    Rejection,
    RejectReason,
    Removed,
    Stored,
)
from kvindex.indexer.index.doubts import DoubtKind
from kvindex.indexer.index.layout import Layout
from kvindex.indexer.index.learned import NOTHING, Learned, with_unseen
from kvindex.indexer.index.ledger.cache_spec import CacheSpec
from kvindex.indexer.index.ledger.evictions import Root
from kvindex.indexer.index.ledger.placement import (
    RecentPrompts,
    Trails,
    block_keys,
    complete_keys,
    fits,
    waiting_keys,
)
from kvindex.indexer.index.ledger.records import IMPLIED, Place, Waits, unpack_hashes
from kvindex.indexer.index.ledger.tables import Holder, LedgerTables
from kvindex.indexer.index.ledger.tier_spec import tier_of
from kvindex.indexer.index.ledger.tiers import Tiers
from kvindex.indexer.index.ledger.waiting import MAX_WAITING_BYTES, size_of
from kvindex.indexer.index.table import BlockTable
from kvindex.indexer.keys import MAX_STEP, Scheme, root_key
from kvindex.indexer.settings import ModelSettings

MAX_HOLDERS = 256
_MAX_FORMS = 1024
_HIDE_ADAPTERS = Publisher.MOONCAKE, Publisher.UMBP, Publisher.UNKNOWN
_CLEARED_MEDIA = GPU, SGLANG_HOST, IMPLIED[0]


class Ledger:
    """One stream's blocks. Copies are counted as announced, even when a block's place is not known.

    Such a block is an orphan: it has no key and no score. A later event may name it, and whatever
    removals came between are then already accounted for.
    """

    def __init__(
        self,
        model: str,
        settings: ModelSettings,
        table: BlockTable,
        spec: CacheSpec,
        places: Iterable[Place] = (),
    ) -> None:
        self.layout: Layout | None = None
        self.spec = spec
        self.tables = LedgerTables(table)
        self.fullest_tokens = 0
        """The most that the GPU has held just before an eviction."""
        self.notable: list[Event] = []
        """Applied events, less the GPU's removals and most single blocks that are like those before them."""
        self._model = model
        self._settings = settings
        self._facts = NOTHING
        self._table = table
        self._holders = self.tables.holders
        self._learned: dict[tuple[Form, int], Holder] = {}
        self._usual: dict[tuple[int, str | int | None], tuple[Form, int, int, int]] = {}
        """What each group's and adapter's last store has shown, as `core.gather_events` takes it."""
        self._root = 0
        """The key before a prompt with no salt or adapter, once the GPU has stored any first block."""
        self._tiers = Tiers(spec, self.tables, table)
        self._flaws: list[tuple[Place, DoubtKind]] = []
        self._recent: RecentPrompts | None = None
        self._placed: list[tuple[Stored, int]] = []
        self._unplaced: list[Stored] = []
        self._layout_is_stale = False
        self._is_partial = False
        for place in places:
            self.tables.open(place)

    def apply(self, events: list[Event], is_partial: bool, now: float) -> list[Rejection]:
        """Apply one batch, sent at `now`. Returns a rejection for each store that a limit kept out."""
        self._is_partial = is_partial
        self._tiers.now = now
        if not self._usual and (not self.spec.has_groups or self.spec.scheme is None):
            self._choose_scheme(events)
        try:
            return self._apply(events)
        finally:
            self._placed.clear()
            if self.tables.has_tiers:
                self._tiers.tidy()
                self._layout_is_stale |= self._tiers.has_news or self._tiers.flaws() != self._flaws
            self.tables.bound_journal()
            if self._layout_is_stale:
                self._update_layout()

    def take_notable(self) -> list[Event]:
        events, self.notable = self.notable, []
        return events

    def borrow(self, parent: int, key: int) -> bool:
        """Learn a missing parent's key from elsewhere. Returns whether any store still waited for it.

        An engine stores a block only after a hit or a prefill of all before it, and evicts a prompt from its
        end. So while a child is held, the whole prefix up to the parent is too, although we never saw it.
        """
        tables = self.tables
        children = tables.waiting.by_parent.get(parent, {}).values()
        if not children or not self._table.has_room(1):
            return False
        hashes, keys = EngineHashes(array("Q", [parent])), array("Q", [key])
        on_gpu = [holder.blocks for (medium, _), holder in self._holders.items() if medium == GPU]
        firsts = [first for child in children for first in unpack_hashes(child.hashes[:8])]
        if any(first in blocks for first in firsts for blocks in on_gpu):
            tables.add(tables.open(IMPLIED), hashes, keys)
        self._name(hashes, keys)
        self._update_layout()
        return True

    def retune(self, settings: ModelSettings, learned: Learned) -> None:
        """Go by other settings from now on, and by what has been learned of the engine."""
        self._settings, self._facts = settings, learned
        if self.layout:
            self._update_layout()

    def lose_tier(self, medium: str) -> None:
        """Note that an event of a tier below the GPU was skipped."""
        self._tiers.lose(medium)
        self._update_layout()

    def finish_restoring(self) -> None:
        self._update_layout()
        self.tables.trim_waiting()
        self.tables.waiting.take_dropped()  # The stream's history has counted them.

    def _update_layout(self) -> None:
        self._layout_is_stale = self._tiers.has_news = False
        self._flaws = self._tiers.flaws()
        slots = {place: holder.slot for place, holder in self._holders.items()}
        layout = self.spec.layout(slots, self._settings, self._flaws)
        layout = layout and with_unseen(layout, self._facts, self.spec.has_repeats)
        if layout != self.layout:
            self.layout = layout

    @property
    def is_dense(self) -> bool:
        """Whether it has one holder, and no store that waits for a parent."""
        return len(self._holders) == 1 and self.layout is not None and not self.tables.waiting.by_parent

    @property
    def orphans(self) -> int:
        return sum([holder.blocks.unnamed for holder in self._holders.values()])

    @property
    def has_orphans(self) -> bool:
        """Whether it has any that no tier's rule answers for."""
        return any(h.blocks.unnamed for h in self._holders.values() if h.place[0] == GPU or not self.layout)

    @property
    def has_lookalikes(self) -> bool:
        return any(self._table.has_lookalikes(h.slot) for h in self._holders.values() if h.place[0] == GPU)

    @property
    def outlasts_clear(self) -> bool:
        """Whether some tier keeps its blocks when the engine clears its cache."""
        return any(medium not in _CLEARED_MEDIA for medium, _ in self._holders)

    def blocks_by_tier(self) -> dict[str, int]:
        """Blocks that can score. A block counts once for each attention group that holds it."""
        counts = {"gpu": 0}
        for (medium, _), holder in self._holders.items():
            if holder.place != IMPLIED:
                tier = tier_of(medium)
                counts[tier] = counts.get(tier, 0) + len(holder.blocks) - holder.blocks.unnamed
        return counts

    def evicted_by_tier(self) -> dict[str, int]:
        counts = {"gpu": 0}
        for place, holder in self._holders.items():
            if holder.evicted and place != IMPLIED:
                tier = tier_of(place[0])
                counts[tier] = counts.get(tier, 0) + holder.evicted
        return counts

    def _apply(self, events: list[Event]) -> list[Rejection]:
        refused, place = [], 0
        while place < len(events):
            if (stop := self._apply_together(events, place)) > place:
                place = stop
                continue
            event, place = events[place], place + 1
            self.notable.append(event)
            if isinstance(event, Stored):
                if rejection := self._stored(event):
                    refused.append(rejection)
            elif isinstance(event, Removed):
                if holder := self._holders.get((event.medium, event.group)):
                    self._tiers.remove(holder, event)
            elif isinstance(event, Cleared):
                self._cleared()
        if self._unplaced:
            self._place_between_blocks()
        if self.tables.waiting.by_parent:
            is_cleared = any(isinstance(event, Cleared) for event in events)
            touched = (h for event in events if not isinstance(event, Cleared) for h in event.hashes)
            self.tables.trim_waiting(None if is_cleared else touched)
        return refused

    def _choose_scheme(self, events: Sequence[Event]) -> None:
        """Choose the scheme. One made for another tier's stores gives way if it does not suit the GPU's."""
        stores = [event for event in events if isinstance(event, Stored) and event.tokens]
        on_gpu, old = [event for event in stores if event.form.medium == GPU], self.spec.scheme
        if old and all(fits(event, old) for event in on_gpu if event.dense):
            return
        if dense := next((event for event in on_gpu or stores if event.dense), None):
            step = gcd(MAX_STEP, *(event.form.block_size for event in on_gpu or stores))
            self.spec.scheme, self._recent = Scheme(step, dense.form.lookahead), None
            self._layout_is_stale = True
            for holder in self._tiers.holders if old else ():
                self.tables.empty(holder)
                self._tiers.lose(holder.place[0])
                self.tables.release(self.tables.waiting.by_parent)

    def _apply_together(self, events: list[Event], start: int) -> int:
        """Apply the GPU's removals and usual stores from `start` on. Returns where they end."""
        tables, holders, table = self.tables, self._holders, self._table
        usual = {} if tables.waiting.by_parent else self._usual
        root = 0 if self._is_partial or self._settings.full_reports else self._root
        stop, removals, stores, placed = core.gather_events(
            events, start, usual, holders.values(), table.max_entries - table.entries, root, Stored, Removed
        )
        for group, hashes in removals.items():
            if holder := holders.get((GPU, group)):
                held = len(holder.blocks)
                tables.remove(holder, hashes)
                # After a late join, what we know of is all that there is only once a part of it is evicted.
                if held > holder.fullest and len(holder.blocks) < held and self.spec.is_full(group):
                    holder.fullest = held
                    self.fullest_tokens = max(self.fullest_tokens, held * self.spec.block_size_of(group))
            if IMPLIED in holders and self.spec.is_full(group):
                tables.remove(holders[IMPLIED], hashes)
        num_stored = 0
        for group, (hashes, keys) in stores.items():
            tables.add(holders[GPU, group], hashes, keys)
            num_stored += len(hashes)
        if len(holders) > 1:
            for hashes, keys in stores.values():
                self._name(hashes, keys)
        self._placed += placed
        if self._recent or num_stored > len(placed):
            for event, seed in placed:
                self.notable.append(event)
                self._tiers.note_gpu_store(event)
                if self._recent:
                    self._recent.note(event, seed)
        return stop

    def _stored(self, event: Stored) -> Rejection | None:
        holder = self._holder_for(event)
        if event.form.medium != GPU:
            return self._stored_below(event, holder)
        if holder is None:
            return Rejection(RejectReason.LIMIT, f"more than {MAX_HOLDERS} tiers and attention groups")
        if not self._table.has_room(len(event.hashes)):
            return self._table.full()
        if not event.parent:
            self._settle_root(event)
        self._tiers.note_gpu_store(event)
        is_report = event.parent is None and self._is_report(event, holder)
        keys = self._keys_for(event)
        if is_report:
            self.tables.name(holder, event.hashes, keys)
            lacking = [i for i, engine_hash in enumerate(event.hashes) if engine_hash not in holder.blocks]
            hashes = EngineHashes(array("Q", (event.hashes[i] for i in lacking)))
            self.tables.add(holder, hashes, array("Q", (keys[i] for i in lacking)))
        else:
            self.tables.add(holder, event.hashes, keys)
        self._name(event.hashes, keys)
        if (scheme := self.spec.scheme) and fits(event, scheme):
            if len(self._usual) >= _MAX_FORMS:
                self._usual.clear()
            if event.parent is None and self.spec.has_nil_roots and not self._root:
                self._root = root_key(scheme, self._model, None, None)
            form = event.form
            self._usual[form.group, event.adapter] = form, *scheme, form.block_size // scheme.step
        return None

    def _stored_below(self, event: Stored, holder: Holder | None) -> Rejection | None:
        """Apply a store of another tier. One that is refused costs the GPU no history."""
        medium = event.form.medium
        if holder is None:
            return Rejection(RejectReason.TIER, f"a store of {medium!r}: there are too many tiers", medium)
        if not self._table.has_room(len(event.hashes)):
            return Rejection(RejectReason.TIER, self._table.full().detail, medium)
        tier = self.spec.tier(medium)
        if tier.publisher not in LMCACHE:
            keys = self._keys_for(event)
        elif event.form.block_size == self.spec.chunk_size(holder.place):
            keys = self._lmcache_keys(event)
        else:  # The short end of a prompt, which only a prompt of just that length can use.
            self._tiers.lose(medium)
            return None
        self._tiers.add(holder, tier, event.hashes, keys)
        self._name(event.hashes, keys)
        return None

    def _lmcache_keys(self, event: Stored) -> Keys:
        """Place LMCache's chunks. Its hashes are its own, and cover nothing but the tokens."""
        scheme, size = self.spec.scheme, event.form.block_size
        if scheme is None or not event.dense or size % scheme.step:
            return no_keys(len(event.hashes))
        if self._recent is None:
            self._recent = RecentPrompts(scheme)
            for placed in self._placed:
                self._recent.note(*placed)
        # In process, it gives the parent 0 to the first chunk of each store but a prompt's first.
        if event.parent != 0 and not (self.spec.hashes_more_than_tokens or self._is_partial):
            return self._keys_for(event)
        keys = self.tables.known_keys(event.hashes)
        for i, key in enumerate(keys):
            keys[i] = key or self._recent.key_of(event.tokens[i * size : (i + 1) * size])
        return keys

    def _settle_root(self, event: Stored) -> None:
        """Take a parent of 0 for none, as llm-d's simulator means it, unless it can be a block's hash."""
        if event.parent is None:
            self.spec.has_nil_roots = True
        elif not (self.spec.has_nil_roots or self.tables.holds(0)):
            event.parent = None

    def _holder_for(self, event: Stored) -> Holder | None:
        form = event.form
        if isinstance(event.adapter, int) and not self.spec.numbers_adapters:
            self.spec.numbers_adapters = True
            self._learned.clear()
        lesson = form, 0 if form.medium == GPU else len(event.hashes)
        if holder := self._learned.get(lesson):
            return holder
        place = form.medium, form.group
        has_room = len(self._holders) < MAX_HOLDERS and (form.medium == GPU or self._tiers.has_room)
        if place not in self._holders and not has_room:
            return None
        if len(self._learned) >= _MAX_FORMS:
            self._learned.clear()
        self.spec.learn(form, len(event.hashes), self._publisher_of(event))
        self._layout_is_stale = True
        holder = self._learned[lesson] = self.tables.open(place)
        return holder

    def _publisher_of(self, event: Stored) -> Publisher:
        """Tell a store's publisher. LMCache has one hash an event, which is never the GPU's."""
        form = event.form
        if form.publisher is Publisher.LMCACHE:
            on_gpu = [holder.blocks for holder in self._holders.values() if holder.place[0] == GPU]
            if len(event.hashes) > 1 or any(h in blocks for h in event.hashes for blocks in on_gpu):
                return Publisher.OFFLOADING
        return form.publisher

    def _is_report(self, event: Stored, holder: Holder) -> bool:
        """Tell whether a store is a report.

        A full report announces a hit again. It is no new copy, and no removal will match it.

        With history missing, a report is how we learn of blocks that we lack, or hold without a key.
        """
        reports = self._settings.full_reports
        if not (reports or self._is_partial):
            if not self.spec.has_repeats and event.hashes and event.hashes[0] in holder.blocks:
                self.spec.has_repeats = self._layout_is_stale = True
            return False
        if not holder.blocks.fill(event.hashes, no_keys(len(event.hashes))):
            return reports
        return self._is_partial and any(engine_hash in holder.blocks for engine_hash in event.hashes)

    def _keys_for(self, event: Stored) -> Keys:
        scheme = self.spec.scheme
        if scheme is None or not fits(event, scheme):
            keys = self.tables.known_keys(event.hashes)
            if event.tokens and not event.dense and 0 in keys:
                self._unplaced.append(event)
            return keys
        if event.salt or event.marks or event.adapter:
            self._layout_is_stale |= self.spec.learn_extras(event)
        if event.parent is None:
            seed = root_key(scheme, self._model, event.adapter, event.salt)
            if event.salt or event.adapter:
                self.tables.evictions.note_root(seed, Root(event.adapter, bool(event.salt)))
        else:
            seed = self.tables.known_key(event.parent)
        if seed and event.form.medium == GPU:
            self._placed.append((event, seed))
            if self._recent:
                self._recent.note(event, seed)
            return block_keys(event, scheme, seed)
        # Offload events leave out salts and media, so what the GPU's events said of a hash comes first.
        keys = self.tables.known_keys(event.hashes)
        hides_adapter = self.spec.has_adapters and event.form.publisher in _HIDE_ADAPTERS
        may_hide = self.spec.has_extras or self._is_partial or hides_adapter
        if may_hide and event.form.medium not in (GPU, SGLANG_HOST):
            return keys  # The block may have a salt or media, and tokens alone would then name another.
        if 0 in keys:
            complete_keys(event, scheme, keys, seed)
        if event.parent is not None and 0 in keys:
            hashes, tokens = event.hashes.tobytes(), event.tokens.tobytes()
            store = Waits(event.parent, event.form.block_size, hashes, tokens, list(event.marks))
            # Another tier's stores must not push out the GPU's.
            if (
                event.form.medium == GPU
                or 2 * (self.tables.waiting.size + size_of(store)) < MAX_WAITING_BYTES
            ):
                self.tables.wait(store)
        return keys

    def _name(self, hashes: EngineHashes, keys: Keys) -> None:
        """Pass new keys on to every holder's orphans, and to the stores that waited for them."""
        tables = self.tables
        if not tables.waiting.by_parent:
            for holder in self._holders.values():
                if holder.blocks.unnamed:
                    tables.name(holder, hashes, keys)
            return
        news = [(hashes, keys)]
        while news:
            hashes, keys = news.pop()
            for holder in self._holders.values():
                tables.name(holder, hashes, keys)
            if tables.waiting.by_parent and (scheme := self.spec.scheme):
                seeds = tables.waiting.parents_among(hashes, keys)
                news += [
                    (unpack_hashes(child.hashes), waiting_keys(child, scheme, seeds[child.parent]))
                    for child in tables.release(seeds)
                ]

    def _place_between_blocks(self) -> None:
        unplaced, self._unplaced = self._unplaced, []
        smaller = [event for event in unplaced if event.form.block_size < (self.spec.block_size or 0)]
        if smaller and (scheme := self.spec.scheme):
            trails = Trails(scheme, self._placed)
            for event in smaller:
                keys = self.tables.known_keys(event.hashes)
                trails.fill_backwards(keys, event.form.block_size)
                self._name(event.hashes, keys)

    def _cleared(self) -> None:
        """Empty vLLM's GPU pool, and SGLang's host pool too, which is part of the tree that it resets."""
        self.spec.has_repeats = False
        for (medium, _), holder in self._holders.items():
            if medium in _CLEARED_MEDIA:
                self.tables.empty(holder)
        self._tiers.set_aside()
        self._recent = None
        if not self.outlasts_clear:
            self._is_partial = False
            self.tables.release(self.tables.waiting.by_parent)
        self._layout_is_stale = True
