"""Stores whose parent is not known yet."""

from collections import OrderedDict
from collections.abc import Iterable

from indexer.buffers import EngineHashes, Keys
from indexer.ledger.records import Waits

MAX_WAITING_BYTES = 8 * 2**20
_EVENT_BYTES = 600
_MARK_BYTES = 200


def size_of(store: Waits) -> int:
    marks = sum(_MARK_BYTES + len(mark.identity) for mark in store.marks)
    return _EVENT_BYTES + len(store.tokens) + len(store.hashes) + marks


class WaitingStores:
    """Past its bound it drops the oldest. Their blocks stay in the ledger, and count as orphans."""

    def __init__(self) -> None:
        self.by_parent: OrderedDict[int, list[Waits]] = OrderedDict()
        self.size = 0
        self.dropped = 0

    def add(self, store: Waits) -> None:
        self.by_parent.setdefault(store.parent, []).append(store)
        self.size += size_of(store)
        while self.size > MAX_WAITING_BYTES:
            _, oldest = self.by_parent.popitem(last=False)
            self.size -= sum(map(size_of, oldest))
            self.dropped += len(oldest)

    def parents_among(self, hashes: EngineHashes, keys: Keys) -> dict[int, int]:
        """The key of each of these blocks for which some store waits. Changes nothing."""
        return {h: key for h, key in zip(hashes, keys, strict=True) if key and h in self.by_parent}

    def take_children(self, parents: Iterable[int]) -> list[Waits]:
        children = [store for parent in parents for store in self.by_parent.pop(parent, ())]
        self.size -= sum(map(size_of, children))
        return children
