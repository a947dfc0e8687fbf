"""Applying one stream's events: count the copies of each engine hash, and tell the store its key."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from math import gcd

from indexer import core
from indexer.buffers import EngineHashes, Keys, no_keys
from indexer.events.types import GPU, Cleared, Event, Form, Reason, Rejection, Removed, Stored
from indexer.keys import MAX_STEP, Scheme, root_key
from indexer.layout import Layout
from indexer.ledger.departed import DepartedBlocks
from indexer.ledger.placement import Trails, block_keys, complete_keys, fits
from indexer.ledger.shape import SGLANG_HOST, Shape, tier_of
from indexer.ledger.waiting import WaitingStores
from indexer.settings import ModelSettings
from indexer.store import MemoryStore

MAX_HOLDERS = 256
_MAX_FORMS = 1024


@dataclass(slots=True)
class _Holder:
    slot: int
    blocks: core.CopyTable


class Ledger:
    """Copies are counted as they are announced, even when a block's place in a prompt is not known.

    Such a block is an orphan: it has no key and no score. A later event may name it, and whatever
    removals came between are then already accounted for.
    """

    def __init__(self, model: str, settings: ModelSettings, store: MemoryStore) -> None:
        self.layout: Layout | None = None
        self.shape = Shape(settings)
        self._model = model
        self._store = store
        self._holders: dict[tuple[str, int], _Holder] = {}
        self._learned: dict[tuple[Form, int], _Holder] = {}
        self._waiting = WaitingStores()
        self._departed: DepartedBlocks | None = None
        self._placed: list[tuple[Stored, int]] = []
        self._unplaced: list[Stored] = []
        self._layout_is_stale = False
        self._has_extras = False

    def apply(self, events: Sequence[Event]) -> list[Rejection]:
        """Apply one batch. Returns a rejection for each store that a limit kept out."""
        if self.shape.scheme is None:
            self._choose_scheme(events)
        try:
            return self._apply(events)
        finally:
            self._placed.clear()
            if self._layout_is_stale:
                self._update_layout()

    def close(self) -> None:
        """Give every block back to the store. The ledger must not be used again."""
        for holder in self._holders.values():
            self._store.retire(holder.slot, holder.blocks)

    @property
    def orphans(self) -> int:
        return sum([holder.blocks.unnamed for holder in self._holders.values()])

    @property
    def has_lookalikes(self) -> bool:
        return any(self._store.has_lookalikes(holder.slot) for holder in self._holders.values())

    @property
    def outlasts_clear(self) -> bool:
        """Whether some tier keeps its blocks when the engine clears its cache."""
        return any(medium not in (GPU, SGLANG_HOST) for medium, _ in self._holders)

    def blocks_by_tier(self) -> dict[str, int]:
        """Blocks that can score. A block counts once for each attention group that holds it."""
        counts = Counter({"gpu": 0})
        for (medium, _), holder in self._holders.items():
            counts[tier_of(medium)] += len(holder.blocks) - holder.blocks.unnamed
        return dict(counts)

    def _apply(self, events: Sequence[Event]) -> list[Rejection]:
        refused = []
        for event in events:
            if isinstance(event, Stored):
                if rejection := self._stored(event):
                    refused.append(rejection)
            elif isinstance(event, Removed):
                self._removed(event)
            elif isinstance(event, Cleared):
                self._cleared()
        if self._unplaced:
            self._place_between_blocks()
        return refused

    def _choose_scheme(self, events: Sequence[Event]) -> None:
        stores = [event for event in events if isinstance(event, Stored) and event.tokens]
        if dense := next((event for event in stores if event.dense), None):
            step = gcd(MAX_STEP, *(event.form.block_size for event in stores))
            self.shape.scheme = Scheme(step, dense.form.lookahead)
            self._layout_is_stale = True

    def _stored(self, event: Stored) -> Rejection | None:
        holder = self._holder_for(event)
        if holder is None:
            return Rejection(Reason.LIMIT, f"more than {MAX_HOLDERS} tiers and attention groups")
        if self._is_report(event, holder):
            return None
        store = self._store
        if not store.has_room(len(event.hashes)):
            return Rejection(Reason.LIMIT, f"the index is full at {store.max_entries} blocks (--max-blocks)")
        keys = self._keys_for(event)
        before = len(holder.blocks)
        store.add(holder.slot, holder.blocks.add(event.hashes, keys))
        store.entries += len(holder.blocks) - before
        if self._waiting or len(self._holders) > 1:
            self._name(event.hashes, keys)
        return None

    def _holder_for(self, event: Stored) -> _Holder | None:
        form = event.form
        if isinstance(event.adapter, int) and not self.shape.numbers_adapters:
            self.shape.numbers_adapters = True
            self._learned.clear()
        lesson = form, 0 if form.medium == GPU else len(event.hashes)
        if holder := self._learned.get(lesson):
            return holder
        place = form.medium, form.group
        if place not in self._holders:
            if len(self._holders) >= MAX_HOLDERS:
                return None
            self._holders[place] = _Holder(self._store.new_slot(), core.CopyTable())
        if form.medium != GPU and self._departed is None:
            self._departed = DepartedBlocks()
        if len(self._learned) >= _MAX_FORMS:
            self._learned.clear()
        self.shape.learn(form, len(event.hashes))
        self._layout_is_stale = True
        holder = self._learned[lesson] = self._holders[place]
        return holder

    def _update_layout(self) -> None:
        self._layout_is_stale = False
        layout = self.shape.layout({place: holder.slot for place, holder in self._holders.items()})
        if layout != self.layout:
            self.layout = layout

    def _is_report(self, event: Stored, holder: _Holder) -> bool:
        """A full report announces a hit again. It is no new copy, and no removal will match it."""
        return (
            self.shape.settings.full_reports
            and event.parent is None
            and event.form.medium == GPU
            and not holder.blocks.fill(event.hashes, no_keys(len(event.hashes)))
        )

    def _keys_for(self, event: Stored) -> Keys:
        scheme = self.shape.scheme
        if scheme is None or not fits(event, scheme):
            keys = self._known_keys(event.hashes)
            if event.tokens and not event.dense and 0 in keys:
                self._unplaced.append(event)
            return keys
        if event.salt or event.marks:
            self._has_extras = True
        if event.parent is None:
            seed = root_key(scheme, self._model, event.adapter, event.salt)
        else:
            seed = self._known_key(event.parent)
        if seed and event.form.medium == GPU:
            self._placed.append((event, seed))
            return block_keys(event, scheme, seed)
        # Offload events leave out salts and media, so what the GPU's events said of a hash comes first.
        keys = self._known_keys(event.hashes)
        if self._has_extras and event.form.medium not in (GPU, SGLANG_HOST):
            return keys  # On this stream, tokens alone might name another block.
        if 0 in keys:
            complete_keys(event, scheme, keys, seed)
        if event.parent is not None and 0 in keys:
            self._waiting.add(event.parent, event)
        return keys

    def _tables(self) -> list[core.CopyTable]:
        tables = [holder.blocks for holder in self._holders.values()]
        return [*tables, *self._departed.tables] if self._departed else tables

    def _known_key(self, engine_hash: int) -> int:
        for table in self._tables():
            if key := table.get(engine_hash):
                return key
        return 0

    def _known_keys(self, hashes: EngineHashes) -> Keys:
        keys = no_keys(len(hashes))
        for table in self._tables():
            if not table.fill(hashes, keys):
                break
        return keys

    def _name(self, hashes: EngineHashes, keys: Keys) -> None:
        """Pass new keys on to every holder's orphans, and to the stores that waited for them."""
        news = [(hashes, keys)]
        while news:
            hashes, keys = news.pop()
            for holder in self._holders.values():
                if holder.blocks.unnamed:
                    self._store.add(holder.slot, holder.blocks.name(hashes, keys))
            if self._waiting and (scheme := self.shape.scheme):
                children = self._waiting.take_children(hashes, keys)
                news += [(child.hashes, block_keys(child, scheme, seed)) for child, seed in children]

    def _place_between_blocks(self) -> None:
        unplaced, self._unplaced = self._unplaced, []
        smaller = [event for event in unplaced if event.form.block_size < (self.shape.block_size or 0)]
        if smaller and (scheme := self.shape.scheme):
            trails = Trails(scheme, self._placed)
            for event in smaller:
                keys = self._known_keys(event.hashes)
                trails.fill_backwards(keys, event.form.block_size)
                self._name(event.hashes, keys)

    def _removed(self, event: Removed) -> None:
        holder = self._holders.get((event.medium, event.group))
        if holder is None:
            return
        if self._departed:
            self._departed.remember(event.hashes, self._known_keys(event.hashes))
        before = len(holder.blocks)
        self._store.remove(holder.slot, holder.blocks.remove(event.hashes))
        self._store.entries -= before - len(holder.blocks)

    def _cleared(self) -> None:
        """vLLM clears only its GPU pool. SGLang's host pool is part of the tree that it resets."""
        for (medium, _), holder in self._holders.items():
            if medium in (GPU, SGLANG_HOST) and len(holder.blocks):
                self._store.retire(holder.slot, holder.blocks)
                holder.slot, holder.blocks = self._store.new_slot(), core.CopyTable()
        if not self.outlasts_clear:
            self._waiting = WaitingStores()
        self._layout_is_stale = True
