"""Holders' slots in the shards, and the stamps that fence the writes under them. See `shard.lua`."""

import asyncio
import secrets
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from typing import TypeAlias

from kvindex.errors import BehindError, StoreError
from kvindex.indexer.backends.redis.client import Command, RedisClient, Script, command
from kvindex.indexer.backends.redis.schema import SHARD_SHIFT, SHARDS, KeyNames, SlotState, shards_digest
from kvindex.indexer.backends.redis.session import WriterSession, checked
from kvindex.indexer.backends.redis.slices import SLICE_STREAMS, in_slices
from kvindex.indexer.backends.redis.table import TableContents, read_metadata
from kvindex.indexer.buffers import Keys
from kvindex.indexer.index.ledger.journal import KeyChanges
from kvindex.indexer.index.ledger.records import Place

SLICE_KEYS = 2048
"""The most keys in one write to all the shards, which then holds the server for about 3 ms."""
AUDIT_SLOTS = 512
MAX_SLOTS = 2**20
WRITER_BYTES = 8
MARK_BYTES = WRITER_BYTES + 4
"""A stamp starts with a mark: the writer's id, and a random part that is new for each use of a slot."""
SLICE_BLOCKS = 1000
REST_RATIO = 3
"""The pause after a slice of a sweep, in lengths of that slice, which leaves the server 3/4 free."""

_MOST_SWEPT_SLOTS = 2048
_BULK_KEYS = 256
_SCRIPT = Script("shard")

Stamps: TypeAlias = list[dict[int, bytes | None]]
"""By shard, and then by slot."""
Garbage: TypeAlias = dict[int, dict[int, bytes]]
"""Shard → slot → its stamp."""


class SlotAllocator:
    """Knows which slots this writer uses, finds free ones, and frees those that nobody uses any more."""

    def __init__(self, session: WriterSession) -> None:
        self.num_rewrites = 0
        """Streams that were written again under new slots, because the store had lost some of them."""
        self._session = session
        self._marks: set[bytes] = set()
        self._released: set[bytes] = set()
        """The marks given up since `read_all_stamps`, which the audit's table may be too old to list."""
        self._sweeping: asyncio.Task[None] | None = None
        self._next_slot = 0
        """No slot below this is known to be free."""

    def new_mark(self) -> bytes:
        self._marks.add(mark := _new_mark(self._session.writer))
        return mark

    def release(self, marks: set[bytes], *, is_rewrite: bool) -> None:
        self._marks -= marks
        self._released |= marks
        self.num_rewrites += is_rewrite

    def note_stamps(self, of_first_shard: dict[int, bytes | None]) -> None:
        self._next_slot = [*of_first_shard.values(), None].index(None)

    async def read_all_stamps(self) -> Stamps:
        client, names = self._session.client, self._session.names
        self._released.clear()
        sizes = await client.run([command("HGET", name, "slots") for name in names.shards])
        return await read_stamps(client, names, range(max(int(size or 0) for size in sizes)))

    async def allot(self, stamp: bytes) -> int:
        session, is_found, number = self._session, False, 0
        while not is_found:
            if self._next_slot >= MAX_SLOTS - 512:
                session.note_fault(StoreError("the store's slots are all in use, or wait to be swept"))
                await session.next_contents()
            call = _SCRIPT(session.names.shards[0], "allot", self._next_slot, stamp, secrets.token_hex(8))
            ((is_found, number),) = await session.run(call)
            self._next_slot = number + is_found
        return number

    async def start_sweep(self, contents: TableContents, stamps: Stamps) -> None:
        """Begin to free the unused slots, unless a sweep is under way or their users may come back."""
        is_idle = self._sweeping is None or self._sweeping.done()
        may_sweep = is_idle and self._session.is_calm and not contents.header.is_refilling
        if may_sweep and (garbage := await self._find_garbage(contents, stamps)):
            self._sweeping = self._session.spawn(self._sweep(garbage))

    async def _find_garbage(self, contents: TableContents, stamps: Stamps) -> Garbage:
        """Find the slots that no stream lists, and that are ours and unused, or a dead writer's."""
        others = {bytes.fromhex(writer) for writer in contents.header.leases.keys() - {self._session.writer}}
        unused: list[tuple[int, int, bytes]] = []
        every = ((shard, *each) for shard, of_shard in enumerate(stamps) for each in of_shard.items())
        async for some in in_slices(every, SHARDS * SLICE_STREAMS):
            unused += [
                (shard, slot, stamp)
                for shard, slot, stamp in some
                if stamp
                and (mark := stamp[:MARK_BYTES]) not in self._marks
                and mark not in self._released
                and stamp[:WRITER_BYTES] not in others
            ]
        listed: set[int] = set()
        async for rows in in_slices(contents.metadata.values() if unused else ()):
            listed.update(slot for encoded in rows for slot in read_metadata(encoded).slots)
        garbage: Garbage = defaultdict(dict)
        for shard, slot, stamp in unused:
            if slot not in listed and len(garbage[shard]) < _MOST_SWEPT_SLOTS:
                garbage[shard][slot] = stamp
        return dict(garbage)

    async def _sweep(self, garbage: Garbage) -> None:
        """Take slots out of the shards in small slices, and free them. What is left undone is found again."""
        client, names = self._session.client, self._session.names.shards
        mark = _new_mark(self._session.writer)
        taken: Garbage = {}
        with suppress(StoreError):
            for shard, found in garbage.items():
                ours = {slot: _stamp(mark, _writes_in(stamp)) for slot, stamp in found.items()}
                replies = await client.run([_swap_stamp(names[shard], s, found[s], ours[s]) for s in ours])
                taken[shard] = {slot: ours[slot] for slot, reply in zip(ours, replies, strict=True) if reply}
            # The first shard comes last, since a slot that is free there is allotted again.
            for shard, ours in sorted(taken.items(), reverse=True):
                written = [slot for slot, stamp in ours.items() if _writes_in(stamp)]
                if ours and (not written or await self._scan(names[shard], mark, written)):
                    await client.run([_swap_stamp(names[shard], *each, b"") for each in ours.items()])

    async def _scan(self, shard: bytes, mark: bytes, slots: list[int]) -> bool:
        """Sweep a shard, and return whether all of it was seen. A cursor means nothing to another server."""
        client, clock, cursor = self._session.client, self._session.clock, b"0"
        moves = client.moves
        while True:
            started = clock()
            (cursor,) = await client.run([_SCRIPT(shard, "sweep", cursor, SLICE_BLOCKS, mark, *slots)])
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
            stamp = _stamp(mark, 0)
            number = await self._allocator.allot(stamp)
            identities = await session.run(*(_swap_stamp(name, number, b"", stamp) for name in names))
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
                _swap_stamp(name, state.number, _stamp(state.mark, writes), _stamp(mark, writes))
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
        for by_shard in _net_changes(changes):
            calls = []
            for shard, (gained, lost) in by_shard.items():
                stamps = _stamp(state.mark, state.writes[shard]), _stamp(state.mark, state.writes[shard] + 1)
                keys = gained.tobytes(), lost.tobytes()
                calls.append(_SCRIPT(session.names.shards[shard], "write", state.number, *stamps, *keys))
            async with session.bulk_turns if is_bulk else nullcontext():
                checked(await session.run(*calls))
            for shard in by_shard:
                state.writes[shard] += 1

    def is_behind(self, stamps: Stamps, confirmed: list[SlotState]) -> bool:
        """Whether a shard has lost a slot that is still in use, or some of its confirmed writes."""
        for state in confirmed:
            if state.place in self.by_place and self.by_place[state.place].mark == state.mark:
                for of_shard, least in zip(stamps, state.writes, strict=True):
                    found = of_shard.get(state.number)
                    if not found or not found.startswith(state.mark) or _writes_in(found) < least:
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

    def _new_mark(self) -> bytes:
        self._marks.add(mark := self._allocator.new_mark())
        return mark


def _new_mark(writer: str) -> bytes:
    return bytes.fromhex(writer) + secrets.token_bytes(4)


def _stamp(mark: bytes, writes: int) -> bytes:
    return mark + writes.to_bytes(8, "little")


def _writes_in(found: bytes) -> int:
    return int.from_bytes(found[MARK_BYTES:], "little")


def _swap_stamp(shard: bytes, slot: int, expected: bytes, new: bytes) -> Command:
    """Replace a slot's stamp if it is as expected. An empty one is none, so this also opens and frees."""
    return _SCRIPT(shard, "write", slot, expected, new, "" if expected else secrets.token_hex(8), "")


async def read_stamps(client: RedisClient, names: KeyNames, slots: Iterable[int]) -> Stamps:
    stamps: Stamps = [{} for _ in names.shards]
    async for some in in_slices(slots, AUDIT_SLOTS):
        fields = [b"token%07d" % slot for slot in some]
        replies = await client.run([command("HMGET", name, *fields) for name in names.shards])
        for of_shard, reply in zip(stamps, replies, strict=True):
            of_shard.update(zip(some, reply, strict=True))
    return stamps


def _net_changes(changes: KeyChanges) -> Iterator[dict[int, tuple[Keys, Keys]]]:
    """Yield the keys gained and lost, by shard, a slice at a time. In each, a key's last change wins."""
    net: dict[int, bool] = {}
    for is_gain, keys in changes:
        start = 0
        while start < len(keys):
            stop = start + SLICE_KEYS - len(net)
            net.update(dict.fromkeys(keys[start:stop], is_gain))
            start = stop
            if len(net) == SLICE_KEYS:
                yield _by_shard(net)
                net = {}
    if net:
        yield _by_shard(net)


def _by_shard(net: dict[int, bool]) -> dict[int, tuple[Keys, Keys]]:
    net.pop(0, None)  # An orphan has no key.
    sorts: list[tuple[list[int], list[int]]] = [([], []) for _ in range(SHARDS)]
    for key, is_gain in net.items():
        sorts[key >> SHARD_SHIFT][is_gain].append(key)
    return {
        i: (array("Q", gained), array("Q", lost)) for i, (lost, gained) in enumerate(sorts) if gained or lost
    }
