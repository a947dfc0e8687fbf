"""Holders' slots in the shards, and the stamps that fence the writes under them. See `shard.lua`."""

import asyncio
import secrets
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeAlias

from kvindex.errors import BehindError, SavedStateError, StoreError
from kvindex.indexer.backends.redis.batches import Batcher
from kvindex.indexer.backends.redis.client import RedisClient, command
from kvindex.indexer.backends.redis.schema import SHARDS, KeyNames, SlotState, shards_digest
from kvindex.indexer.backends.redis.session import WriterSession
from kvindex.indexer.backends.redis.shard_writes import (
    MARK_BYTES,
    SCRIPT,
    SLICE_KEYS,
    WRITER_BYTES,
    ShardWriter,
    Swaps,
    stamp,
    stamp_field,
    writes_in,
)
from kvindex.indexer.backends.redis.slices import SLICE_STREAMS, in_slices
from kvindex.indexer.backends.redis.stored_ledger import read_keys
from kvindex.indexer.backends.redis.sweeper import Garbage, Remains, Sweep
from kvindex.indexer.backends.redis.table import TableContents, read_metadata
from kvindex.indexer.index.ledger.journal import KeyChanges, KeySources
from kvindex.indexer.index.ledger.records import Place
from kvindex.indexer.index.stream import StreamName

AUDIT_SLOTS = 192
MAX_SLOTS = 2**20

_MOST_SWEPT_SLOTS = 2048
_ALLOTTED_AT_ONCE = 128
_MOST_LOOKED_AT = 1024
"""More slots than one script looks at to allot that many."""

Stamps: TypeAlias = list[dict[int, bytes | None]]
"""By shard, and then by slot."""


class SlotAllocator:
    """Knows which slots this writer uses, finds free ones, and frees those that nobody uses any more."""

    def __init__(self, session: WriterSession) -> None:
        self.num_rewrites = 0
        """Streams that were written again under new slots, because the store had lost some of them."""
        self.shards = ShardWriter(session)
        self._session = session
        self._marks: set[bytes] = set()
        self._remains: dict[bytes, Remains] = {}
        """By their marks, until no shard has those any more."""
        self._released: set[bytes] = set()
        """The marks given up since `read_all_stamps`, which the audit's table may be too old to list."""
        self._sweeping: asyncio.Task[None] | None = None
        self._allotments = Batcher(session.spawn, self._allot_some, _ALLOTTED_AT_ONCE, most_at_once=1)
        self._next_slot = 0
        """No slot below this is known to be free."""

    def new_mark(self) -> bytes:
        self._marks.add(mark := _new_mark(self._session.writer))
        return mark

    def release(self, marks: set[bytes], *, is_rewrite: bool) -> None:
        self._marks -= marks
        self._released |= marks
        self.num_rewrites += is_rewrite

    def note_remains(self, remains: Remains) -> None:
        self._remains[remains.state.mark] = remains

    async def salvage(self, name: StreamName) -> None:
        """Take the slots of a stored ledger that is about to go, so that they can be swept by its keys.

        If that fails, they are swept by a scan.
        """
        with suppress(StoreError, SavedStateError):
            for state, keys in await read_keys(self._session, name):
                mark = self.new_mark()
                try:
                    await self.shards.swap(state.number, _taking(state, mark))
                    taken = SlotState(state.place, state.number, mark, state.writes)
                    self.note_remains(Remains(taken, [keys]))
                finally:
                    self.release({mark}, is_rewrite=False)

    def note_stamps(self, of_first_shard: dict[int, bytes | None]) -> None:
        self._next_slot = [*of_first_shard.values(), None].index(None)

    async def read_all_stamps(self) -> Stamps:
        client, names = self._session.client, self._session.names
        self._released.clear()
        sizes = await client.run([command("HGET", name, "slots") for name in names.shards])
        return await read_stamps(client, names, range(max(int(size or 0) for size in sizes)))

    async def allot(self, first_stamp: bytes) -> int:
        """Open a free slot in the first shard, however long that takes."""
        while True:
            if self._next_slot >= MAX_SLOTS - _MOST_LOOKED_AT:
                self._session.note_fault(StoreError("the store's slots are all in use, or wait to be swept"))
                await self._session.next_contents()
            elif (
                slot := await self._session.retry(partial(self._allotments.add, first_stamp, 1))
            ) is not None:
                return slot

    async def start_sweep(self, contents: TableContents, stamps: Stamps) -> None:
        """Begin to free the unused slots, unless a sweep is under way or their users may come back."""
        async for some in in_slices(list(self._remains.items())):
            for mark, (state, _) in some:
                found = (of_shard.get(state.number) or b"" for of_shard in stamps)
                is_recent = mark in self._marks or mark in self._released
                if not (is_recent or any(each.startswith(mark) for each in found)):
                    del self._remains[mark]
        is_idle = self._sweeping is None or self._sweeping.done()
        may_sweep = is_idle and self._session.is_calm and not contents.header.is_refilling
        if may_sweep and (garbage := await self._find_garbage(contents, stamps)):
            self._sweeping = self._session.spawn(self._sweep(garbage))

    async def _allot_some(self, stamps: list[bytes]) -> list[int | None]:
        shard, first = self._session.names.shards[0], self._next_slot
        slots: list[int] = []
        if first < MAX_SLOTS - _MOST_LOOKED_AT:
            call = SCRIPT(shard, "allot", first, secrets.token_hex(8), *stamps)
            ((following, slots),) = await self._session.client.run([call])
            if self._next_slot == first:
                self._next_slot = following
        return [*slots, *[None] * (len(stamps) - len(slots))]

    async def _find_garbage(self, contents: TableContents, stamps: Stamps) -> Garbage:
        """Find the slots that no stream lists, and that are ours and unused, or a dead writer's."""
        others = {bytes.fromhex(writer) for writer in contents.header.leases.keys() - {self._session.writer}}
        unused: list[tuple[int, int, bytes]] = []
        every = ((shard, *each) for shard, of_shard in enumerate(stamps) for each in of_shard.items())
        async for some in in_slices(every, SHARDS * SLICE_STREAMS):
            unused += [
                (shard, slot, found)
                for shard, slot, found in some
                if found
                and (mark := found[:MARK_BYTES]) not in self._marks
                and mark not in self._released
                and found[:WRITER_BYTES] not in others
            ]
        listed: set[int] = set()
        async for rows in in_slices(contents.metadata.values() if unused else ()):
            listed.update(slot for encoded in rows for slot in read_metadata(encoded).slots)
        garbage: Garbage = {}
        async for several in in_slices(unused, SHARDS * SLICE_STREAMS):
            for shard, slot, found in several:
                if slot not in listed and (slot in garbage or len(garbage) < _MOST_SWEPT_SLOTS):
                    garbage.setdefault(slot, {})[shard] = found
        return garbage

    async def _sweep(self, garbage: Garbage) -> None:
        with suppress(StoreError):
            await Sweep(self._session, self.shards, _new_mark(self._session.writer)).run(
                garbage, self._remains
            )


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
        while True:
            mark = self._new_mark()
            number = await self._allocator.allot(first := stamp(mark, 0))
            if identities := await self._swap(number, dict.fromkeys(range(SHARDS), (b"", first))):
                break
        if self.digest not in (None, digest := shards_digest(identities)):
            raise BehindError
        self.digest = digest
        self.by_place[place] = SlotState(place, number, mark, [0] * SHARDS)

    async def adopt(self, states: Sequence[SlotState], digest: int | None) -> bool:
        """Take over another writer's slots, if they are just as its ledger says. That shuts it out."""
        is_sound = True
        for state in states:
            mark = self._new_mark()
            identities = await self._swap(state.number, _taking(state, mark))
            is_sound &= identities is not None and shards_digest(identities) == digest
            self.by_place[state.place] = SlotState(state.place, state.number, mark, state.writes)
        self.digest = digest
        return is_sound

    async def write(self, place: Place, changes: KeyChanges) -> None:
        for some in changes.in_slices(SLICE_KEYS):
            if not await self._session.retry(
                partial(self._allocator.shards.write, self.by_place[place], some)
            ):
                raise BehindError

    def retire(self, keys: Mapping[Place, KeySources]) -> None:
        """Take these holders' slots from them, each with keys among which are all that it has."""
        for place, own in keys.items():
            if state := self.by_place.pop(place, None):
                self._allocator.note_remains(Remains(state, own))

    def is_behind(self, stamps: Stamps, confirmed: list[SlotState]) -> bool:
        """Whether a shard has lost a slot that is still in use, or some of its confirmed writes."""
        for state in confirmed:
            if state.place in self.by_place and self.by_place[state.place].mark == state.mark:
                for of_shard, least in zip(stamps, state.writes, strict=True):
                    found = of_shard.get(state.number)
                    if not found or not found.startswith(state.mark) or writes_in(found) < least:
                        return True
        return False

    def release_unused(self, *, is_rewrite: bool = False) -> None:
        """Leave the slots that no holder has any more to be swept."""
        used = {state.mark for state in self.by_place.values()}
        self._allocator.release(self._marks - used, is_rewrite=is_rewrite)
        self._marks = used

    def release(self, *, is_rewrite: bool = False) -> None:
        self.by_place, self.digest = {}, None
        self.release_unused(is_rewrite=is_rewrite)

    async def _swap(self, slot: int, swaps: Swaps) -> list[bytes] | None:
        """Replace a slot's stamps. Returns the shards' identities, if all were as expected."""
        identities = await self._session.retry(partial(self._allocator.shards.swap, slot, swaps))
        return list(identities.values()) if len(identities) == SHARDS else None

    def _new_mark(self) -> bytes:
        self._marks.add(mark := self._allocator.new_mark())
        return mark


def _new_mark(writer: str) -> bytes:
    return bytes.fromhex(writer) + secrets.token_bytes(4)


def _taking(state: SlotState, mark: bytes) -> Swaps:
    return {shard: (stamp(state.mark, n), stamp(mark, n)) for shard, n in enumerate(state.writes)}


async def read_stamps(client: RedisClient, names: KeyNames, slots: Iterable[int]) -> Stamps:
    stamps: Stamps = [{} for _ in names.shards]
    async for some in in_slices(slots, AUDIT_SLOTS):
        fields = list(map(stamp_field, some))
        replies = await client.run([command("HMGET", name, *fields) for name in names.shards])
        for of_shard, reply in zip(stamps, replies, strict=True):
            of_shard.update(zip(some, reply, strict=True))
    return stamps
