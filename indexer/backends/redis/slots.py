"""Holders' slots in the shards: allotting them, writing under them, and sweeping those that are left."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from typing import TypeAlias

from kvindex.errors import BehindError, StoreError
from kvindex.indexer.backends.redis import shards
from kvindex.indexer.backends.redis.schema import SHARDS, SlotState, shards_digest
from kvindex.indexer.backends.redis.session import WriterSession, checked
from kvindex.indexer.backends.redis.table import TableContents, read_metadata
from kvindex.indexer.index.ledger.journal import KeyChanges
from kvindex.indexer.index.ledger.records import Place

SLICE_BLOCKS = 1000
REST_RATIO = 3
"""The pause after a slice of a sweep, in lengths of that slice, which leaves the server 3/4 free."""

_MOST_SWEPT_SLOTS = 2048
_BULK_KEYS = 256

Garbage: TypeAlias = dict[int, dict[int, bytes]]
"""Shard → slot → its stamp."""


class SlotAllocator:
    """Knows which slots this writer uses, finds free ones, and frees those that nobody uses any more."""

    def __init__(self, session: WriterSession) -> None:
        self.num_rewrites = 0
        """Streams that were written again under new slots, because the store had lost some of them."""
        self._session = session
        self._marks: set[bytes] = set()
        self._next_slot = 0
        """No slot below this is known to be free."""

    def new_mark(self) -> bytes:
        self._marks.add(mark := shards.new_mark(self._session.writer))
        return mark

    def release(self, marks: set[bytes], *, is_rewrite: bool) -> None:
        self._marks -= marks
        self.num_rewrites += is_rewrite

    def note_stamps(self, of_first_shard: list[bytes | None]) -> None:
        self._next_slot = [*of_first_shard, None].index(None)

    async def allot(self, stamp: bytes) -> int:
        session, is_found, number = self._session, False, 0
        while not is_found:
            if self._next_slot >= shards.MAX_SLOTS - 512:
                session.note_fault(StoreError("the store's slots are all in use, or wait to be swept"))
                await session.next_contents()
            ((is_found, number),) = await session.run(
                shards.allot(session.names.shards[0], self._next_slot, stamp)
            )
            self._next_slot = number + is_found
        return number

    def find_garbage(self, contents: TableContents, stamps: shards.Stamps) -> Garbage:
        """Find the slots that no stream lists, and that are ours and unused, or a dead writer's."""
        others = {
            bytes.fromhex(writer) for writer in contents.header.leases if writer != self._session.writer
        }
        unused = [
            (shard, slot, stamp)
            for shard, of_shard in enumerate(stamps)
            for slot, stamp in enumerate(of_shard)
            if stamp
            and stamp[: shards.MARK_BYTES] not in self._marks
            and stamp[: shards.WRITER_BYTES] not in others
        ]
        rows = contents.metadata.values() if unused else ()
        listed = {slot for encoded in rows for slot in read_metadata(encoded).slots}
        garbage: Garbage = defaultdict(dict)
        for shard, slot, stamp in unused:
            if slot not in listed and len(garbage[shard]) < _MOST_SWEPT_SLOTS:
                garbage[shard][slot] = stamp
        return dict(garbage)

    async def sweep(self, garbage: Garbage) -> None:
        """Take slots out of the shards in small slices, and free them. What is left undone is found again."""
        mark, client, names = (
            shards.new_mark(self._session.writer),
            self._session.client,
            self._session.names.shards,
        )
        taken: Garbage = {}
        with suppress(StoreError):
            for shard, found in garbage.items():
                ours = {slot: shards.stamp(mark, shards.writes_in(stamp)) for slot, stamp in found.items()}
                replies = await client.run(
                    [shards.swap_stamp(names[shard], s, found[s], ours[s]) for s in ours]
                )
                taken[shard] = {slot: ours[slot] for slot, reply in zip(ours, replies, strict=True) if reply}
            # The first shard comes last, since a slot that is free there is allotted again.
            for shard, ours in sorted(taken.items(), reverse=True):
                written = [slot for slot, stamp in ours.items() if shards.writes_in(stamp)]
                if ours and (not written or await self._scan(names[shard], mark, written)):
                    await client.run([shards.swap_stamp(names[shard], *each, b"") for each in ours.items()])

    async def _scan(self, shard: bytes, mark: bytes, slots: list[int]) -> bool:
        """Returns whether the whole shard was seen. A cursor means nothing to another server."""
        client, clock, cursor = self._session.client, self._session.clock, b"0"
        moves = client.moves
        while True:
            started = clock()
            (cursor,) = await client.run([shards.sweep(shard, cursor, SLICE_BLOCKS, mark, slots)])
            if cursor is None or client.moves != moves:
                return False
            if cursor == b"0":
                return True
            await asyncio.sleep(REST_RATIO * (clock() - started))


class Slots:
    """One stream's holders in the shards. A stamp that is not the expected one raises BehindError."""

    def __init__(self, session: WriterSession, allocator: SlotAllocator) -> None:
        self.by_place: dict[Place, SlotState] = {}
        self.digest: int | None = None
        self._session = session
        self._allocator = allocator
        self._marks: set[bytes] = set()

    async def open(self, place: Place) -> None:
        """Give the holder a new, empty slot. The first shard allots it, and all the others must agree."""
        session, names = self._session, self._session.names.shards
        while True:
            mark = self._new_mark()
            stamp = shards.stamp(mark, 0)
            number = await self._allocator.allot(stamp)
            identities = await session.run(*(shards.swap_stamp(name, number, b"", stamp) for name in names))
            if None not in identities:
                break
        if self.digest not in (None, digest := shards_digest(identities)):
            raise BehindError
        self.digest = digest
        self.by_place[place] = SlotState(place, number, mark, [0] * SHARDS)

    async def adopt(self, states: Sequence[SlotState], digest: int | None) -> bool:
        """Take over another writer's slots, if they are just as its ledger says. That shuts it out."""
        for state in states:
            mark = self._new_mark()
            calls = [
                shards.swap_stamp(
                    name, state.number, shards.stamp(state.mark, writes), shards.stamp(mark, writes)
                )
                for name, writes in zip(self._session.names.shards, state.writes, strict=True)
            ]
            if None in (identities := await self._session.run(*calls)) or shards_digest(identities) != digest:
                return False
            self.by_place[state.place] = SlotState(state.place, state.number, mark, state.writes)
        self.digest = digest
        return True

    async def write(self, place: Place, changes: KeyChanges) -> None:
        session, state = self._session, self.by_place[place]
        is_bulk = sum(len(keys) for _, keys in changes) > _BULK_KEYS
        for by_shard in shards.in_slices(changes):
            calls = [
                shards.write(
                    session.names.shards[shard], state.number, state.mark, state.writes[shard], *keys
                )
                for shard, keys in by_shard.items()
            ]
            async with session.bulk_turns if is_bulk else nullcontext():
                checked(await session.run(*calls))
            for shard in by_shard:
                state.writes[shard] += 1

    def release_unused(self, *, is_rewrite: bool = False) -> None:
        """Leave the slots that no holder has any more to be swept."""
        used = {state.mark for state in self.by_place.values()}
        self._allocator.release(self._marks - used, is_rewrite=is_rewrite)
        self._marks = used

    def release(self, *, is_rewrite: bool = False) -> None:
        self.by_place, self.digest = {}, None
        self.release_unused(is_rewrite=is_rewrite)

    def _new_mark(self) -> bytes:
        self._marks.add(mark := self._allocator.new_mark())
        return mark
