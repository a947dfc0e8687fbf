"""The cleaning of the shards: slots that no stream lists any more lose their blocks, and are freed."""

import asyncio
from array import array
from collections.abc import AsyncIterator, Mapping
from itertools import chain
from typing import NamedTuple, TypeAlias

import numpy as np

from kvindex.indexer.backends.redis.schema import SHARD_SHIFT, SHARDS, SlotState
from kvindex.indexer.backends.redis.session import WriterSession
from kvindex.indexer.backends.redis.shard_writes import (
    MARK_BYTES,
    SCRIPT,
    SLICE_KEYS,
    ShardWriter,
    stamp,
    writes_in,
)
from kvindex.indexer.backends.redis.slices import in_slices
from kvindex.indexer.buffers import Keys, no_keys
from kvindex.indexer.index.ledger.journal import KeyChanges, KeySources

SLICE_BLOCKS = 1000
REST_RATIO = 3
"""The pause after a slice of a sweep, in lengths of that slice, which leaves the server 3/4 free."""

_SLOTS_AT_ONCE = 128

Garbage: TypeAlias = dict[int, dict[int, bytes]]
"""Slot → shard → its stamp."""


class Remains(NamedTuple):
    """A slot that was given up, and keys among which are all that it may still have in the shards."""

    state: SlotState
    keys: KeySources

    def covers(self, shard: int, found: bytes) -> bool:
        """Whether that holds for a shard with this stamp. One write may have been left unconfirmed."""
        return 0 <= writes_in(found) - self.state.writes[shard] <= 1


class Sweep:
    """One pass over some unused slots. What it leaves undone is found again.

    A slot whose keys are known costs in proportion to them. For any others, it scans their shards.
    """

    def __init__(self, session: WriterSession, shards: ShardWriter, mark: bytes) -> None:
        self._session = session
        self._shards = shards
        self._mark = mark
        self._taken: dict[int, dict[int, int]] = {}
        """Slot → shard → the writes in its stamp, which now has our mark."""

    async def run(self, garbage: Garbage, remains: Mapping[bytes, Remains]) -> None:
        """Take these slots' garbage out of the store. Raises StoreError."""
        known: dict[int, tuple[KeySources, list[int]]] = {}
        unknown: dict[int, list[int]] = {}
        async for some in in_slices(garbage.items(), _SLOTS_AT_ONCE):
            # An audit drops the remains of a slot whose stamps have been taken, so they are looked up first.
            left = {slot: _remains_of(stamps, remains) for slot, stamps in some}
            await asyncio.gather(*(self._take(*each) for each in some))
            for slot, stamps in some:
                own = left[slot]
                for shard in (shard for shard, writes in self._taken[slot].items() if writes):
                    if own and stamps[shard].startswith(own.state.mark) and own.covers(shard, stamps[shard]):
                        known.setdefault(slot, (own.keys, []))[1].append(shard)
                    else:
                        unknown.setdefault(shard, []).append(slot)
        for slot, (keys, shards) in known.items():
            await self._remove(slot, keys, shards)
        scanned = {slot for slots in unknown.values() for slot in slots}
        await self._free([slot for slot in self._taken if slot not in scanned])
        for shard, slots in unknown.items():
            if not await self._scan(shard, slots):
                for slot in slots:
                    self._taken[slot].pop(shard, None)
        await self._free(list(scanned))

    async def _take(self, slot: int, stamps: dict[int, bytes]) -> None:
        swaps = {shard: (found, stamp(self._mark, writes_in(found))) for shard, found in stamps.items()}
        self._taken[slot] = {
            shard: writes_in(stamps[shard]) for shard in await self._shards.swap(slot, swaps)
        }

    async def _remove(self, slot: int, keys: KeySources, shards: list[int]) -> None:
        """Take a slot's keys out of some shards. These writes are stamped, so a lost one keeps it taken."""
        taken, clock = self._taken[slot], self._session.clock
        state = SlotState(("", 0), slot, self._mark, [taken.get(shard, 0) for shard in range(SHARDS)])
        is_wanted = np.zeros(SHARDS, bool)
        is_wanted[shards] = True
        async for batch in _in_batches(keys):
            some, started = np.frombuffer(batch, np.uint64), clock()
            wanted = array("Q", some[is_wanted[some >> np.uint64(SHARD_SHIFT)]].tobytes())
            if not await self._shards.write(state, KeyChanges.of(wanted, is_gain=False)):
                self._taken[slot] = {}
                return
            await asyncio.sleep(REST_RATIO * (clock() - started))
        taken.update({shard: state.writes[shard] for shard in shards})

    async def _scan(self, shard: int, slots: list[int]) -> bool:
        """Sweep a shard, and return whether all of it was seen. A cursor means nothing to another server."""
        client, clock, cursor = self._session.client, self._session.clock, b"0"
        name, moves = self._session.names.shards[shard], client.moves
        while True:
            started = clock()
            (cursor,) = await client.run([SCRIPT(name, "sweep", cursor, SLICE_BLOCKS, self._mark, *slots)])
            if cursor is None or client.moves != moves:
                return False
            if cursor == b"0":
                return True
            await asyncio.sleep(REST_RATIO * (clock() - started))

    async def _free(self, slots: list[int]) -> None:
        async for some in in_slices(slots, _SLOTS_AT_ONCE):
            # The first shard comes last, since a slot that is free there is allotted again.
            for shards in (range(1, SHARDS), range(1)):
                await asyncio.gather(*(self._free_in(slot, shards) for slot in some))

    async def _free_in(self, slot: int, shards: range) -> None:
        taken = self._taken[slot]
        if swaps := {shard: (stamp(self._mark, taken[shard]), b"") for shard in shards if shard in taken}:
            await self._shards.swap(slot, swaps)


async def _in_batches(sources: KeySources) -> AsyncIterator[Keys]:
    """Yield the keys in batches of the size that one write takes. The loop turns while they are gathered."""
    batch = no_keys()
    for keys in chain.from_iterable(sources):
        if not keys:
            await asyncio.sleep(0)
        start = 0
        while start < len(keys):
            stop = start + SLICE_KEYS - len(batch)
            batch.extend(keys[start:stop])
            start = stop
            if len(batch) == SLICE_KEYS:
                yield batch
                batch = no_keys()
    if batch:
        yield batch


def _remains_of(stamps: dict[int, bytes], remains: Mapping[bytes, Remains]) -> Remains | None:
    return next(filter(None, (remains.get(found[:MARK_BYTES]) for found in stamps.values())), None)
