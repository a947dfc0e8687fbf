"""Placement, which works out the keys of a store's blocks from its tokens."""

from array import array
from collections import deque
from collections.abc import Iterable, Sequence

from kvindex.indexer.buffers import Keys, Tokens
from kvindex.indexer.events.types import Stored
from kvindex.indexer.index.ledger.records import Waits
from kvindex.indexer.keys import Mark, Scheme, step_keys

MAX_RECENT_TOKENS = 262_144
MAX_RECENT_STORES = 256
_MOST_TRIES = 64


def fits(event: Stored, scheme: Scheme) -> bool:
    """Whether the event's tokens are enough to give its blocks keys of this scheme."""
    return (
        event.dense and event.form.lookahead == scheme.lookahead and event.form.block_size % scheme.step == 0
    )


def block_keys(event: Stored, scheme: Scheme, seed: int, first: int = 0) -> Keys:
    """The keys of the event's blocks from `first` on, given the key before that block."""
    return _chain(event.tokens, event.marks, event.form.block_size, first, len(event.hashes), scheme, seed)


def waiting_keys(store: Waits, scheme: Scheme, seed: int) -> Keys:
    """The keys of a store that waited, given its parent's."""
    tokens = array("I", store.tokens)
    return _chain(tokens, store.marks, store.block_size, 0, len(store.hashes) // 8, scheme, seed)


def _chain(
    tokens: Tokens, marks: Sequence[Mark], size: int, first: int, stop: int, scheme: Scheme, seed: int
) -> Keys:
    keys = step_keys(tokens, first * size, stop * size, seed, scheme, marks)
    stride = size // scheme.step
    return keys if stride == 1 else keys[stride - 1 :: stride]


def complete_keys(event: Stored, scheme: Scheme, keys: Keys, seed: int) -> None:
    """Fill in the unknown among `keys`, from the known one before them or else from `seed`."""
    first = keys.index(0)
    if seed := keys[first - 1] if first else seed:
        for i, key in enumerate(block_keys(event, scheme, seed, first), first):
            keys[i] = keys[i] or key


class Trails:
    """The key after every step of some dense stores, for placing a sparse group's smaller blocks.

    A window group with blocks of 16 keeps a, b, c, d. Full attention, in blocks of 32, names only b and d:

        tokens   0    16   32   48   64   80   96
        full          .    x    .    b    .    d
        window                  a    b    c    d

    Such a block lies just before the next one in its own list, so a is one block back from b.
    """

    def __init__(self, scheme: Scheme, placed: Iterable[tuple[Stored, int]]) -> None:
        self._step = scheme.step
        self._places: dict[int, tuple[Keys, int]] = {}
        for event, seed in placed:
            trail = step_keys(
                event.tokens, 0, len(event.hashes) * event.form.block_size, seed, scheme, event.marks
            )
            self._places.update((key, (trail, i)) for i, key in enumerate(trail))

    def fill_backwards(self, keys: Keys, block_size: int) -> None:
        back, off_step = divmod(block_size, self._step)
        for i in reversed(range(len(keys) - 1)):
            if not keys[i] and not off_step and (place := self._places.get(keys[i + 1])) and place[1] >= back:
                keys[i] = place[0][place[1] - back]


class RecentPrompts:
    """The GPU's latest stores, in which to find a chunk whose event does not say what precedes it.

    A chunk's key is that of the step at which it ends. The GPU stores only what it lacked, so its store may
    begin inside the chunk.
    """

    def __init__(self, scheme: Scheme) -> None:
        self._scheme = scheme
        self._stores: deque[tuple[bytes, Keys]] = deque()
        """Each store's packed tokens, and the key after each of its steps."""
        self._size = 0

    def note(self, event: Stored, seed: int) -> None:
        stop = len(event.hashes) * event.form.block_size
        trail = step_keys(event.tokens, 0, stop, seed, self._scheme, event.marks)
        self._stores.append((event.tokens[:stop].tobytes(), trail))
        self._size += stop
        while self._size > MAX_RECENT_TOKENS or len(self._stores) > MAX_RECENT_STORES:
            self._size -= len(self._stores.popleft()[0]) // 4

    def key_of(self, chunk: Tokens) -> int:
        """Return a chunk's key, or 0 unless just one place fits it."""
        packed, width = chunk.tobytes(), 4 * self._scheme.step
        last_step, keys, tries = packed[-width:], set(), 0
        for tokens, trail in self._stores:
            start = -1
            while (start := tokens.find(last_step, start + 1)) >= 0:
                if (tries := tries + 1) > _MOST_TRIES:
                    return 0
                end = start + width
                if not start % width and packed.endswith(tokens[max(0, end - len(packed)) : end]):
                    keys.add(trail[start // width])
        return keys.pop() if len(keys) == 1 else 0
