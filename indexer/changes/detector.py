"""The detector of changes, which `replay` gives every batch and the service a sample."""

import math
from array import array
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from kvindex.indexer.buffers import EngineHashes
from kvindex.indexer.changes.churn import Churn, ChurnFinder
from kvindex.indexer.changes.pressure import PERIOD_SECONDS, Turnover
from kvindex.indexer.changes.room import Room, Shrinkage
from kvindex.indexer.changes.tree import PromptTree
from kvindex.indexer.changes.types import Change, ChangeKind
from kvindex.indexer.events.types import GPU, Cleared, Event, Stored
from kvindex.indexer.index.local import LocalIndex
from kvindex.indexer.index.shared import SharedStream
from kvindex.indexer.index.stream import Stream

MAX_CHANGES = 1000
"""Of restarts and resets, and as many of the other kinds. The latest are kept."""
LONGEST_SECONDS = 3600
"""After this long, what a change brought is the usual state."""
_TREES_COST = 2**22
_TREE_COSTS = (2**17, 2**20)
_STREAMS_A_STEP = 128
_TOGETHER_SECONDS = 20
_SAME_CHURN_SECONDS = 120
_SAME_CHURN_TOKENS = 32
_LEAD_SECONDS = 60
_AFTERMATH_SECONDS = (180, 900)
"""The least and the most time after a change in which more evictions are taken for its effect."""


@dataclass(slots=True)
class _Seen:
    """What was last seen of a stream."""

    restarts: int
    model: str
    room: Room = field(default_factory=Room)
    has_stored: bool = False
    held: int | None = None
    evicted: int = 0


class _ModelWatch:
    """One model's prompts and turnover, and its changes that still last."""

    def __init__(self, model: str) -> None:
        self.tree = PromptTree()
        self.finder = ChurnFinder(model, self.tree)
        self.turnover = Turnover()
        self.shrinkage = Shrinkage()
        self.num_stores = 0.0
        """In this period. Those that follow each other in a batch count as one."""
        self.churns: list[Churn] = []
        self.pressure: tuple[Change, float] | None = None
        """With the turnover below which it has ended."""
        self.shrunk: Change | None = None
        self.last_cause = self.aftermath_until = -math.inf
        self.stored_since_cause = 0


class ChangeDetector:
    """Finds an index's restarts, resets, eviction pressure and prefix churn. It only reads the index.

    Times are the caller's, in seconds. Its memory is bounded for each model.
    """

    def __init__(self, index: LocalIndex) -> None:
        self._index = index
        self._models: dict[str, _ModelWatch] = {}
        self._seen: WeakKeyDictionary[Stream, _Seen] = WeakKeyDictionary()
        self._emptyings: deque[Change] = deque(maxlen=MAX_CHANGES)
        self._shifts: deque[Change] = deque(maxlen=MAX_CHANGES)
        self._period: int | None = None
        self._now = -math.inf

    @property
    def changes(self) -> list[Change]:
        return sorted([*self._emptyings, *self._shifts], key=lambda change: change.t)

    @property
    def shifts(self) -> Sequence[Change]:
        """The changes that are no restart or reset."""
        return self._shifts

    def advance(self, now: float) -> None:
        """Move on to a time, before the events of that time are applied."""
        for _ in self.steps_to(now):
            pass

    def steps_to(self, now: float) -> Iterator[None]:
        """Advance in short steps, between which the index may change. There are none unless a period ends."""
        self._now = now = max(now, self._now)
        period, last = int(now // PERIOD_SECONDS), self._period
        self._period = period
        if last is None or period == last:
            return
        by_model: defaultdict[str, list[Stream]] = defaultdict(list)
        for stream in self._index.in_any_order():
            if not isinstance(stream, SharedStream):
                by_model[stream.model].append(stream)
        self._models = {model: self._models[model] for model in by_model if model in self._models}
        for model, streams in by_model.items():
            watch = self._watch_of(model)
            watch.tree.capacity = min(max(_TREES_COST // len(by_model), _TREE_COSTS[0]), _TREE_COSTS[1])
            self._look_for_churn(watch)
            yield from self._count_turnover(watch, streams, period - last - 1)
            self._look_for_shrinkage(model, watch)
            self._look_for_pressure(model, watch, period)

    def skip(self) -> None:
        """Note that some of this period's batches are not observed."""
        for watch in self._models.values():
            watch.num_stores = math.nan

    def observe(self, stream: Stream, events: Sequence[Event]) -> None:
        """Take in events that a stream has just applied. Batches may be left out, with `skip`."""
        if isinstance(stream, SharedStream):
            return
        seen = self._seen_of(stream)
        if stream.restarts > seen.restarts:
            room = seen.room if stream.model == seen.model else Room()
            self._seen[stream] = seen = _Seen(stream.restarts, stream.model, room)
            self._note_emptying(ChangeKind.RESTART, stream)
        # Stores that follow each other, as SGLang sends one for each page, by their last hash.
        chains: dict[int, list[Stored]] = {}
        is_full = stream.ledger.spec.is_full
        for event in events:
            if isinstance(event, Stored):
                seen.has_stored = True
                if event.dense and event.hashes and event.form.medium == GPU and is_full(event.form.group):
                    chain = chains.pop(event.parent or 0, None) if chains else None
                    if chain and chain[0].form.block_size == event.form.block_size:
                        chain.append(event)
                    chains.setdefault(event.hashes[-1], chain or [event])
            elif isinstance(event, Cleared):
                if seen.has_stored:  # An engine may start with a clear.
                    self._note_emptying(ChangeKind.RESET, stream)
                seen.has_stored = False
        if chains:
            watch = self._watch_of(stream.model)
            watch.num_stores += len(chains)
            for chain in chains.values():
                self._add_to_tree(watch.tree, stream, chain)

    def _watch_of(self, model: str) -> _ModelWatch:
        return self._models.get(model) or self._models.setdefault(model, _ModelWatch(model))

    def _seen_of(self, stream: Stream) -> _Seen:
        return self._seen.get(stream) or self._seen.setdefault(stream, _Seen(stream.restarts, stream.model))

    def _add_to_tree(self, tree: PromptTree, stream: Stream, chain: list[Stored]) -> None:
        """Add stores by their keys, which all pods share, or failing those by the engine's hashes."""
        tables, first = stream.ledger.tables, chain[0]
        hashes, tokens, size = first.hashes, first.tokens, first.form.block_size
        parent = (tables.known_key(first.parent) or first.parent) if first.parent else 0
        is_step = parent and len(chain) == len(hashes) == 1
        if is_step and (
            tree.extend_reply(parent, tables.known_key(hashes[0]) or hashes[0]) or not tree.find(parent)
        ):
            return
        if len(chain) > 1:
            hashes = EngineHashes(array("Q", b"".join([each.hashes for each in chain])))
            tokens = array("I", b"".join([each.tokens[: len(each.hashes) * size] for each in chain]))
        keys = tables.known_keys(hashes)
        if not (keys[0] and keys[-1]):
            keys = array("Q", [key or engine_hash for key, engine_hash in zip(keys, hashes, strict=True)])
        tree.add(parent, keys, tokens, size, self._now)

    def _note_emptying(self, kind: ChangeKind, stream: Stream) -> None:
        """Note a restart or a reset. Those of a model that come together are one change."""
        for change in reversed(self._emptyings):
            if change.t < self._now - _TOGETHER_SECONDS:
                break
            if (change.kind, change.model) == (kind, stream.model):
                if stream.pod not in change.pods:
                    change.pods.append(stream.pod)
                return
        self._emptyings.append(Change(self._now, kind, stream.model, [stream.pod]))

    def _look_for_churn(self, watch: _ModelWatch) -> None:
        now = self._now
        for churn in watch.churns:
            if now > churn.change.t + LONGEST_SECONDS or not churn.lasts(now):
                churn.change.ended = now
        watch.churns = [churn for churn in watch.churns if churn.change.ended is None]
        for churn in watch.finder.find(now):
            new = churn.change
            if same := next((old for old in self._shifts if _is_same_churn(old, new)), None):
                same.t = min(same.t, new.t)
                if same.was_token is None and new.at_token is not None:
                    same.at_token, same.was_token, same.around = new.at_token, new.was_token, new.around
                continue
            for effect in [old for old in self._shifts if _is_effect(old, new)]:
                self._shifts.remove(effect)
            self._shifts.append(new)
            watch.churns.append(churn)
            self._note_cause(watch, new)

    def _note_cause(self, watch: _ModelWatch, change: Change) -> None:
        watch.last_cause, watch.stored_since_cause = change.t, 0
        watch.aftermath_until = change.t + _AFTERMATH_SECONDS[0]

    def _count_turnover(self, watch: _ModelWatch, streams: list[Stream], idle_periods: int) -> Iterator[None]:
        """Count a period from the ledgers' own counters, which miss no batch."""
        stored = evicted = held = usual_room = room = 0
        for number, stream in enumerate(streams):
            if number % _STREAMS_A_STEP == 0:
                yield
            seen = self._seen_of(stream)
            own_held = own_evicted = 0
            for (medium, _), holder in stream.ledger.tables.holders.items():
                if medium == GPU:
                    own_held += len(holder.blocks)
                    own_evicted += holder.evicted
            if seen.held is not None and own_evicted >= seen.evicted:
                evicted += own_evicted - seen.evicted
                stored += max(0, own_evicted - seen.evicted + own_held - seen.held)
            seen.room.note(own_held, is_full=seen.held is not None and own_evicted > seen.evicted)
            seen.held, seen.evicted = own_held, own_evicted
            held += own_held
            usual_room += seen.room.usual
            room += seen.room.latest
        count = len(streams)
        watch.turnover.add(stored / count, evicted / count, watch.num_stores / count, idle_periods)
        watch.num_stores = 0
        if watch.shrinkage.add(room / count, usual_room / count, self._now):
            for stream in streams:
                self._seen_of(stream).room.accept()
        # Other prompts lose their blocks only once the new ones have gone through the whole cache.
        watch.stored_since_cause += stored
        if watch.stored_since_cause < 2 * held and self._now < watch.last_cause + _AFTERMATH_SECONDS[1]:
            watch.aftermath_until = max(watch.aftermath_until, self._now)

    def _look_for_shrinkage(self, model: str, watch: _ModelWatch) -> None:
        old, loss = watch.shrunk, watch.shrinkage.take_loss()
        if old and old.room and loss and loss.began <= old.t + _AFTERMATH_SECONDS[0]:
            old.room *= loss.share  # More pods have followed.
            return
        if old and (loss or watch.shrinkage.has_recovered or self._now > old.t + LONGEST_SECONDS):
            old.ended, watch.shrunk = self._now, None
        if not loss:
            return
        if watch.pressure and (effect := watch.pressure[0]).t >= loss.began - _LEAD_SECONDS:
            watch.pressure = None
            if effect in self._shifts:
                self._shifts.remove(effect)
        watch.shrunk = Change(loss.began, ChangeKind.EVICTION, model, room=loss.share)
        self._shifts.append(watch.shrunk)
        watch.last_cause, watch.aftermath_until = loss.began, loss.began + _AFTERMATH_SECONDS[1]

    def _look_for_pressure(self, model: str, watch: _ModelWatch, period: int) -> None:
        if watch.pressure:
            change, least = watch.pressure
            if watch.turnover.recent() < least or self._now > change.t + LONGEST_SECONDS:
                change.ended, watch.pressure = self._now, None
        if rise := watch.turnover.take_rise():
            onset = float((period - rise.periods_ago + 1) * PERIOD_SECONDS)  # Its first period's end.
            if not watch.last_cause - _LEAD_SECONDS <= onset <= watch.aftermath_until:
                if watch.pressure:
                    watch.pressure[0].ended = onset
                change = Change(onset, ChangeKind.EVICTION, model, factor=rise.after / rise.before)
                self._shifts.append(change)
                watch.pressure = change, (rise.before * rise.after) ** 0.5
                self._note_cause(watch, change)


def _is_same_churn(old: Change, new: Change) -> bool:
    if (old.kind, old.model) != (new.kind, new.model) or abs(old.t - new.t) > _SAME_CHURN_SECONDS:
        return False
    return (
        old.at_token is None or new.at_token is None or abs(old.at_token - new.at_token) <= _SAME_CHURN_TOKENS
    )


def _is_effect(old: Change, churn: Change) -> bool:
    """Tell whether eviction pressure that was named first has followed from this churn."""
    is_near = -_LEAD_SECONDS <= old.t - churn.t <= _AFTERMATH_SECONDS[0]
    return old.kind is ChangeKind.EVICTION and old.room is None and old.model == churn.model and is_near
