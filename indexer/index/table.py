"""The block table: which holders have which block keys."""

import heapq
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from kvindex.indexer import core
from kvindex.indexer.buffers import Keys, no_keys
from kvindex.indexer.events.types import Rejection, RejectReason

_FEW_BLOCKS = 4096


@dataclass(slots=True)
class RetiredHolder:
    """A holder whose blocks are being reclaimed. Its keys are kept on the way: one copy would stall."""

    slot: int
    blocks: core.CopyTable
    sweep: Callable[[], None]
    reclaimed: list[Keys] = field(default_factory=list)

    def __iter__(self) -> Iterator[Keys]:
        """Yield all the keys that it had. A slice is empty while some are still to be reclaimed."""
        while len(self.blocks):
            self.sweep()
            yield no_keys()
        yield from self.reclaimed


class BlockTable:
    """Holders are numbered by slot. A set of holders is an integer with those slots' bits set."""

    def __init__(self, max_entries: int) -> None:
        self.max_entries = max_entries
        self.entries = 0
        """Blocks in all ledgers, named or not, and retired ones until swept. Ledgers keep this up."""
        self._table = core.HolderTable()
        self.runs = self._table.runs
        """(number of keys, holders) for each stretch of some keys with the same holders."""
        self._slots_made = 0
        self._free_slots: list[int] = []
        self._retired: deque[RetiredHolder] = deque()
        # An engine may keep apart blocks that look alike to us. The key then stays until the last goes.
        self._spare: dict[int, Counter[int]] = {}

    def new_slot(self) -> int:
        if self._free_slots:
            return heapq.heappop(self._free_slots)
        self._slots_made += 1
        return self._slots_made - 1

    def add(self, slot: int, keys: Keys) -> None:
        """The holder has gained one block for each of the keys."""
        if held := self._table.add(slot, keys):
            self._spare.setdefault(slot, Counter()).update(held)

    def remove(self, slot: int, keys: Keys) -> Keys:
        """The holder has lost one block for each of the keys. Returns those that it no longer holds."""
        if spare := self._spare.get(slot):
            last = no_keys()
            for key in keys:
                if (count := spare.pop(key, 0)) > 1:
                    spare[key] = count - 1
                elif not count:
                    last.append(key)
            keys = last
        self._table.remove(slot, keys)
        return keys

    def has_lookalikes(self, slot: int) -> bool:
        """Whether the holder has different blocks under one key."""
        return bool(self._spare.get(slot))

    def retire(self, slot: int, blocks: core.CopyTable) -> RetiredHolder:
        """Take over a holder that no layout names any more. `sweep` then reclaims its blocks and slot."""
        self._spare.pop(slot, None)
        retired = RetiredHolder(slot, blocks, self.sweep)
        if len(blocks) > _FEW_BLOCKS:
            self._retired.append(retired)
        else:
            # Otherwise a batch of many clears would use up a slot for each, and widen every holder set.
            while not self._reclaim_some(retired):
                pass
        return retired

    def has_room(self, count: int) -> bool:
        """Whether that many more entries fit. Retired ones are reclaimed first, as far as that takes."""
        while self.entries + count > self.max_entries and self._retired:
            self.sweep()
        return self.entries + count <= self.max_entries

    def full(self) -> Rejection:
        return Rejection(RejectReason.LIMIT, f"the index is full at {self.max_entries} blocks (--max-blocks)")

    @property
    def needs_sweep(self) -> bool:
        return bool(self._retired)

    def sweep(self) -> None:
        """Do one small slice of reclaiming, if there is any to do."""
        if self._retired and self._reclaim_some(self._retired[0]):
            self._retired.popleft()

    def _reclaim_some(self, retired: RetiredHolder) -> bool:
        """Returns whether that was all, and the slot is free again."""
        slot, blocks = retired.slot, retired.blocks
        before = len(blocks)
        retired.reclaimed.append(keys := blocks.pop_keys())
        self._table.remove(slot, keys)
        self.entries -= before - len(blocks)
        if not len(blocks):
            heapq.heappush(self._free_slots, slot)
        return not len(blocks)
