"""Stores whose parent is not known yet."""

from collections import OrderedDict

from indexer.buffers import EngineHashes, Keys
from indexer.events.types import Stored

MAX_WAITING_BYTES = 8 * 2**20
_EVENT_BYTES = 600
_MARK_BYTES = 200


def _size(event: Stored) -> int:
    marks = sum(_MARK_BYTES + len(mark.identity) for mark in event.marks)
    return _EVENT_BYTES + 4 * len(event.tokens) + 8 * len(event.hashes) + marks + len(event.salt or "")


class WaitingStores:
    """Past its bound it drops the oldest. Their blocks stay in the ledger, and count as orphans."""

    def __init__(self) -> None:
        self._by_parent: OrderedDict[int, list[Stored]] = OrderedDict()
        self._bytes = 0

    def __bool__(self) -> bool:
        return bool(self._by_parent)

    def add(self, parent: int, event: Stored) -> None:
        self._by_parent.setdefault(parent, []).append(event)
        self._bytes += _size(event)
        while self._bytes > MAX_WAITING_BYTES:
            self._bytes -= sum(map(_size, self._by_parent.popitem(last=False)[1]))

    def take_children(self, hashes: EngineHashes, keys: Keys) -> list[tuple[Stored, int]]:
        """Remove the stores that waited for one of these blocks. Each comes with its parent's key."""
        children = [
            (event, key)
            for engine_hash, key in zip(hashes, keys, strict=True)
            if key and engine_hash in self._by_parent
            for event in self._by_parent.pop(engine_hash)
        ]
        self._bytes -= sum(_size(event) for event, _ in children)
        return children
