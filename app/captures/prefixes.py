"""Makes keyed stand-ins for prefixes. The key is random, and never leaves the process.

A store's tokens are chained on from its parent, so the prefix that each engine hash ends is tracked.
"""

import secrets
from collections import defaultdict
from collections.abc import Iterable, Sequence
from hashlib import blake2b
from typing import NewType

from kvindex.indexer.events.types import GPU, SGLANG_HOST, Stored
from kvindex.indexer.index.ledger.tier_spec import LMCACHE

PrefixState = NewType("PrefixState", bytes)
"""A whole prefix. Its first 31 bits replace the prefix's last token, and the rest stay secret.

It ends with the state in which its chain began, which is its salt's root or a made-up one.
"""

_STATE_BYTES = 20
_ROOT_BYTES = 16
_MOST_STARTS = 16


class Secret:
    """A random key, and the stand-ins that are made with it."""

    def __init__(self) -> None:
        self._key = secrets.token_bytes(32)

    def digest(self, purpose: bytes, value: bytes, size: int = _STATE_BYTES) -> bytes:
        return blake2b(value, digest_size=size, key=self._key, person=purpose).digest()

    def root(self, salt: str | None) -> PrefixState:
        """Return the state of the empty prefix under a salt."""
        return PrefixState(self.digest(b"root", (salt or "").encode("utf-8", "surrogatepass"), _ROOT_BYTES))

    def after_unknown(self, engine_hash: int) -> PrefixState:
        """Make up a state for a prefix of which only the engine's hash is known."""
        return PrefixState(self.digest(b"unknown", engine_hash.to_bytes(8), _ROOT_BYTES))

    def engine_hash(self, engine_hash: int) -> int:
        """Replace a hash. 0 stays, as some publishers mean by it that there is no parent."""
        return engine_hash and int.from_bytes(self.digest(b"hash", engine_hash.to_bytes(8), 8))

    def label(self, text: str, adapter: str | None, root: PrefixState) -> str:
        """Replace a salt or a media id, which events do not always tell apart. A leading `adapter:` stays."""
        prefix = f"{adapter}:" if adapter and text.startswith(f"{adapter}:") else ""
        rest = text.removeprefix(prefix).encode("utf-8", "surrogatepass")
        return prefix + (self.digest(b"label", root + rest, 12).hex() if rest else "")


def root_of(state: PrefixState) -> PrefixState:
    return PrefixState(state[-_ROOT_BYTES:])


def chain(state: PrefixState, tokens: Iterable[int]) -> list[PrefixState]:
    """The state after each token."""
    root = root_of(state)
    return [
        state := PrefixState(blake2b(state + token.to_bytes(4), digest_size=_STATE_BYTES).digest() + root)
        for token in tokens
    ]


def stand_ins(states: Iterable[PrefixState]) -> list[int]:
    return [int.from_bytes(state[:4]) >> 1 for state in states]


class GpuBlocks:
    """The places at which the GPUs stored each block of tokens, by which to find a chunk of LMCache's.

    Its event has no salt, and may have no parent. Its hashes are not the GPU's.
    """

    def __init__(self) -> None:
        self.sizes: set[int] = set()
        self.has_salts = False
        self._starts: dict[int, tuple[PrefixState, ...]] = {}
        self._ends: set[PrefixState] = set()

    def note(self, store: Stored, number: int, before: PrefixState, after: PrefixState) -> None:
        if store.form.medium == GPU:
            size = store.form.block_size
            self.sizes.add(size)
            self.has_salts |= bool(store.salt)
            block = hash(store.tokens[number * size : (number + 1) * size].tobytes())
            others = [start for start in self._starts.get(block, ()) if start != before]
            self._starts[block] = (before, *others[: _MOST_STARTS - 1])
            self._ends.add(after)

    def before(self, chunk: Stored) -> PrefixState | None:
        """Return the latest state after which a GPU has stored all of a chunk's tokens."""
        blocks = [hash(chunk.tokens[:size].tobytes()) for size in self.sizes]
        starts = (start for block in blocks for start in self._starts.get(block, ()))
        return next((start for start in starts if chain(start, chunk.tokens)[-1] in self._ends), None)


class Prefixes:
    """The secret state of the prefix that each engine hash ends.

    It forgets nothing, since a block may be named as a parent long after its removal. A parent that was never
    announced gets a made-up state. That state, and those that follow from it, hold for good: tokens have been
    written with them, and a later store of the same hashes must match those.
    """

    def __init__(self, secret: Secret) -> None:
        self._secret = secret
        self._known: dict[int, PrefixState] = {}
        self._disputed: dict[tuple[str, int], PrefixState] = {}
        """Where a pod means another prefix by a hash than the first to use it did."""
        self._made_up: dict[int, PrefixState] = {}
        self._on_gpu = GpuBlocks()
        self._waiting: defaultdict[int, list[tuple[str, Stored]]] = defaultdict(list)

    def study(self, pod: str, stores: Sequence[Stored]) -> None:
        """Learn from a batch in advance, so that a child before its parent needs no made-up state."""
        by_store = [self._study(pod, store) for store in stores if store.dense]
        for engine_hash in self._place_sparse(pod, stores, by_store):
            for child in self._waiting.pop(engine_hash, ()):
                self._study(*child)

    def end_study(self) -> None:
        self._waiting.clear()

    def states_by_store(self, pod: str, stores: Sequence[Stored]) -> list[list[PrefixState]]:
        """For each store of a batch, the state after each of its tokens."""
        hashes = b"".join(store.hashes.tobytes() for store in stores)
        batch = PrefixState(self._secret.digest(b"unplaced", hashes))
        by_store = [self._follow(pod, store) if store.dense else _unplaced(store, batch) for store in stores]
        self._place_sparse(pod, stores, by_store)
        return by_store

    def _find(self, pod: str, engine_hash: int) -> PrefixState | None:
        return self._disputed.get((pod, engine_hash)) or self._known.get(engine_hash)

    def _learn(self, pod: str, engine_hash: int, state: PrefixState) -> None:
        if self._known.setdefault(engine_hash, state) != state:
            self._disputed[pod, engine_hash] = state
        elif self._disputed:
            self._disputed.pop((pod, engine_hash), None)

    def _study(self, pod: str, store: Stored) -> list[PrefixState]:
        states = self._study_one(pod, store)
        learned = [store] if states else []
        while learned and self._waiting:
            for engine_hash in learned.pop().hashes:
                if engine_hash in self._known:
                    children = self._waiting.pop(engine_hash, ())
                    learned += [child for its_pod, child in children if self._study_one(its_pod, child)]
        return states

    def _study_one(self, pod: str, store: Stored) -> list[PrefixState]:
        """The states from the first known place on."""
        state = self._known_start(pod, store)
        if state is None:
            self._waiting[store.hashes[0] if store.parent is None else store.parent].append((pod, store))
        size, states = store.form.block_size, []
        for number, engine_hash in enumerate(store.hashes):
            if state is None:
                state = self._find(pod, engine_hash)
            else:
                states += chain(state, store.tokens[number * size : (number + 1) * size])
                self._on_gpu.note(store, number, state, states[-1])
                self._learn(pod, engine_hash, state := states[-1])
        return states

    def _follow(self, pod: str, store: Stored) -> list[PrefixState]:
        state, is_made_up = self._start(pod, store)
        size, states = store.form.block_size, []
        for number, engine_hash in enumerate(store.hashes):
            states += chain(state, store.tokens[number * size : (number + 1) * size])
            self._on_gpu.note(store, number, state, states[-1])
            state = states[-1]
            if engine_hash in self._made_up:
                state, is_made_up = self._made_up[engine_hash], True
            elif not is_made_up:
                self._learn(pod, engine_hash, state)
            elif known := self._find(pod, engine_hash):
                state, is_made_up = known, False
            else:
                self._made_up[engine_hash] = state
        return states + chain(state, store.tokens[len(states) :])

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

    def _place_sparse(
        self, pod: str, stores: Sequence[Stored], by_store: list[list[PrefixState]]
    ) -> list[int]:
        """Place a sparse group's unknown hashes as the ledger does: one block before the next in the list."""
        sparse = [store for store in stores if store.tokens and not store.dense]
        places = (
            {state: (states, i) for states in by_store for i, state in enumerate(states)} if sparse else {}
        )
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


def _unplaced(store: Stored, batch: PrefixState) -> list[PrefixState]:
    """Filler that follows from the batch's hashes. The index only counts such a store's tokens."""
    return chain(batch, range(len(store.tokens)))
