"""The secret state of every prefix that an anonymizer may yet need.

A store's tokens are chained on from its parent, so the prefix that each engine hash ends is tracked.
"""

from array import array
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import NamedTuple

from kvindex.app.captures.secret import PrefixState, Secret
from kvindex.indexer import core
from kvindex.indexer.buffers import Keys, Tokens
from kvindex.indexer.events.types import GPU, LMCACHE, SGLANG_HOST, Stored

MAX_WAITING_TOKENS = 2**23
"""In stores whose parents are sought further on in a capture."""

_LINK = 2**64 - 1
_MOST_STARTS = 16
_MOST_GPU_BLOCKS = 2**18
_MOST_UNLISTED_TOKENS = 2**20
_STORE_TOKENS = 64
"""A store takes about as much memory as this many tokens more."""


class Run(NamedTuple):
    """Tokens that follow a prefix."""

    start: PrefixState
    links: Keys
    """That of the prefix up to each token."""

    @property
    def end(self) -> PrefixState:
        return PrefixState(self.start & ~_LINK | self.links[-1])

    def states(self, step: int = 1) -> list[PrefixState]:
        """Return the state after every `step` tokens."""
        root = self.start & ~_LINK
        return [root | link for link in self.links[step - 1 :: step]]  # type: ignore[misc]


def root_of(state: PrefixState) -> PrefixState:
    return PrefixState(state & ~_LINK | state >> 64)


def chain(state: PrefixState, tokens: Tokens) -> Run:
    return Run(state, core.chain_keys(tokens, 0, len(tokens), state & _LINK, 1, 0))


class GpuBlocks:
    """The places at which the GPUs lately stored each block of tokens, by which to find a chunk of LMCache's.

    Its event has no salt, and may have no parent. Its hashes are not the GPU's.
    """

    def __init__(self) -> None:
        self.sizes: set[int] = set()
        self.has_salts = False
        self._starts: dict[int, tuple[PrefixState, ...]] = {}
        self._ends: dict[PrefixState, None] = {}
        self._unlisted: deque[tuple[Tokens, int, Run]] = deque()
        """Most fleets have no LMCache, so blocks are listed only when a chunk is sought."""
        self._num_unlisted = 0

    def note(self, store: Stored, tokens: Tokens, run: Run) -> None:
        if store.form.medium == GPU:
            self.sizes.add(store.form.block_size)
            self.has_salts |= bool(store.salt)
            self._unlisted.append((tokens, store.form.block_size, run))
            self._num_unlisted += len(tokens) + _STORE_TOKENS
            while self._num_unlisted > _MOST_UNLISTED_TOKENS and len(self._unlisted) > 1:
                self._num_unlisted -= len(self._unlisted.popleft()[0]) + _STORE_TOKENS

    def before(self, chunk: Stored) -> PrefixState | None:
        """Return the latest state after which a GPU has stored all of a chunk's tokens."""
        while self._unlisted:
            self._list(*self._unlisted.popleft())
        self._num_unlisted = 0
        blocks = [hash(chunk.tokens[:size].tobytes()) for size in self.sizes]
        starts = (start for block in blocks for start in self._starts.get(block, ()))
        return next((start for start in starts if chain(start, chunk.tokens).end in self._ends), None)

    def _list(self, tokens: Tokens, size: int, run: Run) -> None:
        before = run.start
        for number, after in enumerate(run.states(size)):
            block = hash(tokens[number * size : (number + 1) * size].tobytes())
            others = [start for start in self._starts.pop(block, ()) if start != before]
            self._starts[block] = (before, *others[: _MOST_STARTS - 1])
            self._ends.pop(after, None)
            self._ends[before := after] = None
        if len(self._ends) > 2 * _MOST_GPU_BLOCKS:
            self._ends = dict.fromkeys(islice(self._ends, _MOST_GPU_BLOCKS, None))
            num_old = max(0, len(self._starts) - _MOST_GPU_BLOCKS)
            self._starts = dict(islice(self._starts.items(), num_old, None))


class Prefixes:
    """The secret state of the prefix that each engine hash ends.

    A parent that was never announced, or has been forgotten, gets a made-up state. That state, and those that
    follow from it, then hold: tokens have been written with them, and a later store of the same hashes must
    match those.
    """

    def __init__(self, secret: Secret) -> None:
        self._secret = secret
        self._known: dict[int, PrefixState] = {}
        self._disputed: dict[tuple[str, int], PrefixState] = {}
        """Where a pod means another prefix by a hash than the first to use it did."""
        self._made_up: dict[int, PrefixState] = {}
        self._on_gpu = GpuBlocks()
        self._waiting: defaultdict[int, list[tuple[str, Stored]]] = defaultdict(list)
        self._num_waiting = 0
        self._awaited: set[int] = set()
        """The hashes that were named before they were announced. They are never forgotten."""

    def __len__(self) -> int:
        return len(self._known) + len(self._made_up) + len(self._disputed)

    def keep_only(self, groups: Iterable[Iterable[int]]) -> None:
        """Forget the prefixes of all other hashes."""
        groups = [self._awaited, *groups]
        self._known, self._made_up = _only(self._known, groups), _only(self._made_up, groups)
        kept = set[int]().union(*groups) if self._disputed else ()
        self._disputed = {name: state for name, state in self._disputed.items() if name[1] in kept}

    def study(self, pod: str, stores: Sequence[Stored]) -> None:
        """Learn from a batch in advance, so that a child before its parent needs no made-up state."""
        by_store = [self._study(pod, store) for store in stores if store.dense]
        for engine_hash in self._place_sparse(pod, stores, by_store):
            for child in self._take_waiting(engine_hash):
                self._study(*child)

    def end_study(self) -> None:
        self._waiting.clear()

    def runs_by_store(self, pod: str, stores: Sequence[Stored]) -> list[list[Run]]:
        """For each store of a batch, the runs that make up its tokens."""
        by_store = [self._follow(pod, store) if store.dense else [] for store in stores]
        self._place_sparse(pod, stores, by_store)
        if not all(by_store):  # Filler follows from the batch's hashes. The index only counts such tokens.
            batch = self._secret.made_up(b"unplaced", b"".join(store.hashes.tobytes() for store in stores))
            for store, runs in zip(stores, by_store, strict=True):
                runs += () if runs else [chain(batch, array("I", range(len(store.tokens))))]
        return by_store

    def _find(self, pod: str, engine_hash: int) -> PrefixState | None:
        return self._disputed.get((pod, engine_hash)) or self._known.get(engine_hash)

    def _learn(self, pod: str, engine_hash: int, state: PrefixState) -> None:
        if self._known.setdefault(engine_hash, state) != state:
            self._disputed[pod, engine_hash] = state
        elif self._disputed:
            self._disputed.pop((pod, engine_hash), None)

    def _learn_all(self, pod: str, hashes: Sequence[int], states: list[PrefixState]) -> None:
        if list(map(self._known.setdefault, hashes, states)) != states or self._disputed:
            for engine_hash, state in zip(hashes, states, strict=True):
                self._learn(pod, engine_hash, state)

    def _run(self, store: Stored, state: PrefixState, first: int, stop: int) -> Run:
        """Chain those of a store's blocks on from a state."""
        tokens = store.tokens[first * store.form.block_size : stop * store.form.block_size]
        self._on_gpu.note(store, tokens, run := chain(state, tokens))
        return run

    def _take_waiting(self, engine_hash: int) -> list[tuple[str, Stored]]:
        if children := self._waiting.pop(engine_hash, []):
            self._awaited.add(engine_hash)
            self._num_waiting -= sum(len(child.tokens) + _STORE_TOKENS for _, child in children)
        return children

    def _study(self, pod: str, store: Stored) -> list[Run]:
        runs = self._study_one(pod, store)
        learned = [store] if runs else []
        while learned and self._waiting:
            for engine_hash in learned.pop().hashes:
                if engine_hash in self._known:
                    children = self._take_waiting(engine_hash)
                    learned += [child for its_pod, child in children if self._study_one(its_pod, child)]
        return runs

    def _study_one(self, pod: str, store: Stored) -> list[Run]:
        """The run from the first known place on, if there is one."""
        state, hashes = self._known_start(pod, store), store.hashes
        if state is None and self._num_waiting < MAX_WAITING_TOKENS:
            self._waiting[hashes[0] if store.parent is None else store.parent].append((pod, store))
            self._num_waiting += len(store.tokens) + _STORE_TOKENS
        for number, engine_hash in enumerate(hashes):
            if state is not None:
                run = self._run(store, state, number, len(hashes))
                self._learn_all(pod, hashes[number:], run.states(store.form.block_size))
                return [run]
            state = self._find(pod, engine_hash)
        return []

    def _follow(self, pod: str, store: Stored) -> list[Run]:
        state, is_made_up = self._start(pod, store)
        size, hashes = store.form.block_size, store.hashes
        may_meet_known = is_made_up and not self._known.keys().isdisjoint(hashes)
        if not may_meet_known and (not self._made_up or self._made_up.keys().isdisjoint(hashes)):
            runs = [run := self._run(store, state, 0, len(hashes))]
            if is_made_up:
                self._made_up.update(zip(hashes, run.states(size), strict=True))
            else:
                self._learn_all(pod, hashes, run.states(size))
            state = run.end
        else:
            runs, state = self._follow_each(pod, store, state, is_made_up)
        lookahead = store.tokens[size * len(hashes) :]
        return [*runs, chain(state, lookahead)] if lookahead else runs

    def _follow_each(
        self, pod: str, store: Stored, state: PrefixState, is_made_up: bool
    ) -> tuple[list[Run], PrefixState]:
        """Follow a store that may pass from known states to made-up ones, or back, at any block."""
        runs = []
        for number, engine_hash in enumerate(store.hashes):
            runs.append(run := self._run(store, state, number, number + 1))
            state = run.end
            if engine_hash in self._made_up:
                state, is_made_up = self._made_up[engine_hash], True
            elif not is_made_up:
                self._learn(pod, engine_hash, state)
            elif known := self._find(pod, engine_hash):
                state, is_made_up = known, False
            else:
                self._made_up[engine_hash] = state
        return runs, state

    def _start(self, pod: str, store: Stored) -> tuple[PrefixState, bool]:
        """The state before a store, and whether it is made up."""
        if known := self._known_start(pod, store):
            return known, False
        if not (parent := store.parent) or self._is_lmcaches(store):
            return self._secret.after_unknown(store.hashes[0]), True
        return self._made_up.setdefault(parent, self._secret.after_unknown(parent)), True

    def _is_lmcaches(self, store: Stored) -> bool:
        is_chunk = len(store.hashes) == 1 and store.form.block_size not in self._on_gpu.sizes
        return is_chunk and store.form.publisher in LMCACHE

    def _known_start(self, pod: str, store: Stored) -> PrefixState | None:
        parent = store.parent
        if self._is_lmcaches(store):
            # Prompts of every salt have the same parent.
            named = self._find(pod, parent) if parent and not self._on_gpu.has_salts else None
            return named or self._on_gpu.before(store)
        if parent is None or (parent == 0 and store.form.medium == GPU and not self._find(pod, 0)):
            return self._root(pod, store)
        return self._find(pod, parent)

    def _root(self, pod: str, store: Stored) -> PrefixState | None:
        """The state before a store that has no parent. None if its salt is not known.

        An offload event may leave the salt out, so it takes that of the GPU's event for the same blocks.
        """
        if store.salt or store.form.medium == GPU:
            return self._secret.root(store.salt)
        if known := next(filter(None, (self._find(pod, each) for each in store.hashes)), None):
            return root_of(known)
        return self._secret.root(None) if store.form.medium == SGLANG_HOST else None

    def _place_sparse(self, pod: str, stores: Sequence[Stored], by_store: list[list[Run]]) -> list[int]:
        """Place a sparse group's unknown hashes as the ledger does: one block before the next in the list."""
        sparse = [store for store in stores if store.tokens and not store.dense]
        chains = [[state for run in runs for state in run.states()] for runs in by_store] if sparse else []
        places = {state: (states, i) for states in chains for i, state in enumerate(states)}
        placed = []
        for store in sparse:
            size, later = store.form.block_size, None
            for engine_hash in reversed(store.hashes):
                state = self._find(pod, engine_hash) or self._made_up.get(engine_hash)
                if state is None and later and (place := places.get(later)) and place[1] >= size:
                    self._learn(pod, engine_hash, state := place[0][place[1] - size])
                    placed.append(engine_hash)
                later = state
        return placed


def _only(states: dict[int, PrefixState], groups: Iterable[Iterable[int]]) -> dict[int, PrefixState]:
    kept: dict[int, PrefixState] = {}
    for group in groups if states else ():
        kept |= {name: state for name in group if (state := states.get(name))}
    return kept
