"""One stream's holders in the shards."""

from collections.abc import Sequence
from contextlib import nullcontext

from kvindex.errors import StoreError
from kvindex.indexer.backends.redis import shards
from kvindex.indexer.backends.redis.schema import SHARDS, SlotState, shards_digest
from kvindex.indexer.backends.redis.session import BehindError, WriterSession, checked
from kvindex.indexer.index.ledger.journal import KeyChanges
from kvindex.indexer.index.ledger.records import Place

_BULK_KEYS = 256


class Slots:
    """Each method raises BehindError if a token is not the expected one. The slots are then of no use."""

    def __init__(self, session: WriterSession) -> None:
        self.by_place: dict[Place, SlotState] = {}
        self.digest: int | None = None
        self._session = session
        self._marks: set[bytes] = set()

    async def open(self, place: Place) -> None:
        """Give the holder a new, empty slot. The first shard allots it, and all the others must agree."""
        session, names = self._session, self._session.names.shards
        while True:
            mark = self._new_mark()
            stamp = shards.stamp(mark, 0)
            number = await self._allot(stamp)
            identities = await session.run(*(shards.swap_stamp(name, number, b"", stamp) for name in names))
            if None not in identities:
                break
        if self.digest not in (None, digest := shards_digest(identities)):
            raise BehindError
        self.digest = digest
        self.by_place[place] = SlotState(place, number, mark, [0] * SHARDS)

    async def adopt(self, states: Sequence[SlotState], digest: int | None) -> None:
        """Take over another writer's slots, if they are just as its ledger says. That shuts it out."""
        for state in states:
            mark = self._new_mark()
            calls = [
                shards.swap_stamp(
                    name, state.number, shards.stamp(state.mark, writes), shards.stamp(mark, writes)
                )
                for name, writes in zip(self._session.names.shards, state.writes, strict=True)
            ]
            if shards_digest(checked(await self._session.run(*calls))) != digest:
                raise BehindError
            self.by_place[state.place] = SlotState(state.place, state.number, mark, state.writes)
        self.digest = digest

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

    def release_unused(self) -> None:
        """Leave to the sweeper the slots that no holder has any more."""
        used = {state.mark for state in self.by_place.values()}
        self._session.marks -= self._marks - used
        self._marks = used

    def release(self) -> None:
        self.by_place, self.digest = {}, None
        self.release_unused()

    def _new_mark(self) -> bytes:
        mark = shards.new_mark(self._session.writer)
        self._marks.add(mark)
        self._session.marks.add(mark)
        return mark

    async def _allot(self, stamp: bytes) -> int:
        session, is_found, number = self._session, False, 0
        while not is_found:
            if session.next_slot >= shards.MAX_SLOTS - 512:
                session.note_fault(StoreError("the store's slots are all in use, or wait to be swept"))
                await session.next_contents()
            ((is_found, number),) = await session.run(
                shards.allot(session.names.shards[0], session.next_slot, stamp)
            )
            session.next_slot = number + is_found
        return number
