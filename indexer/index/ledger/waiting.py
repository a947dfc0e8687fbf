"""Stores whose parent is not known yet."""

import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator

from kvindex.indexer.buffers import EngineHashes, Keys
from kvindex.indexer.index.ledger.records import Waits, unpack_hashes

MAX_WAITING_BYTES = 8 * 2**20
_EVENT_BYTES = 600
_MARK_BYTES = 200


def size_of(store: Waits) -> int:
    marks = sum(_MARK_BYTES + len(mark.identity) for mark in store.marks)
    return _EVENT_BYTES + len(store.tokens) + len(store.hashes) + marks


class WaitingStores:
    """The stores that wait for a parent, with their token ids, which are kept no longer than they can help.

    Past its bound it drops the oldest. Their blocks stay in the ledger, and count as orphans.
    """

    def __init__(self, on_change: Callable[[Waits, Waits | None], None]) -> None:
        """`on_change` is told of each store that goes or is shortened, and of what is left of it."""
        self.by_parent: OrderedDict[int, dict[int, Waits]] = OrderedDict()
        """By parent, and then by the store's identity."""
        self.size = 0
        self._num_dropped = 0
        self._by_last: dict[int, dict[int, Waits]] = {}
        """The same stores, by the hash of their last block."""
        self._on_change = on_change

    def __iter__(self) -> Iterator[Waits]:
        return (store for children in self.by_parent.values() for store in children.values())

    def add(self, store: Waits) -> None:
        self._enter(store)
        while self.size > MAX_WAITING_BYTES:
            self._num_dropped += len(self.take_children([next(iter(self.by_parent))]))

    def take_dropped(self) -> int:
        """Return how many stores the bound has dropped since the last call."""
        count, self._num_dropped = self._num_dropped, 0
        return count

    def parents_among(self, hashes: EngineHashes, keys: Keys) -> dict[int, int]:
        """The key of each of these blocks for which some store waits. Changes nothing."""
        return {h: key for h, key in zip(hashes, keys, strict=True) if key and h in self.by_parent}

    def take_children(self, parents: Iterable[int]) -> list[Waits]:
        children = [store for parent in parents for store in self.by_parent.get(parent, {}).values()]
        for store in children:
            self._replace(store, None)
        return children

    def trim(self, is_orphan: Callable[[int], bool], hashes: Iterable[int] | None = None) -> None:
        """Cut the useless last blocks off the stores that end in one of `hashes`, or off all stores.

        A block's tokens are of use while it is held without a key, or while a later block needs its key.
        """
        ends = list(self._by_last) if hashes is None else [h for h in hashes if h in self._by_last]
        while ends:
            for store in list(self._by_last.get(ends.pop(), {}).values()):
                blocks = unpack_hashes(store.hashes)
                count = len(blocks)
                while count and blocks[count - 1] not in self.by_parent and not is_orphan(blocks[count - 1]):
                    count -= 1
                if count < len(blocks):
                    self._replace(store, _first_blocks(store, count) if count else None)
                if not count:
                    ends.append(store.parent)

    def _enter(self, store: Waits) -> None:
        self.by_parent.setdefault(store.parent, {})[id(store)] = store
        self._by_last.setdefault(_last_hash(store), {})[id(store)] = store
        self.size += size_of(store)

    def _replace(self, store: Waits, rest: Waits | None) -> None:
        if rest:
            self._enter(rest)
        for index, engine_hash in ((self.by_parent, store.parent), (self._by_last, _last_hash(store))):
            del index[engine_hash][id(store)]
            if not index[engine_hash]:
                del index[engine_hash]
        self.size -= size_of(store)
        self._on_change(store, rest)


def _last_hash(store: Waits) -> int:
    return int.from_bytes(store.hashes[-8:], sys.byteorder)


def _first_blocks(store: Waits, count: int) -> Waits:
    """The ids after the last block are its lookahead, and as many must stay."""
    num_tokens = len(store.tokens) // 4 - (len(store.hashes) // 8 - count) * store.block_size
    marks = [mark for mark in store.marks if mark.position < num_tokens]
    return Waits(
        store.parent, store.block_size, store.hashes[: 8 * count], store.tokens[: 4 * num_tokens], marks
    )
