"""The store's copy of a stream that this writer owns, and the flushes that keep it level."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from kvindex.errors import BehindError
from kvindex.indexer.backends.redis import schema
from kvindex.indexer.backends.redis.client import Command, Reply
from kvindex.indexer.backends.redis.schema import LedgerHead, Owner, Progress, SlotState, StreamMetadata
from kvindex.indexer.backends.redis.session import WriterSession
from kvindex.indexer.backends.redis.slots import SlotAllocator, Slots, Stamps
from kvindex.indexer.backends.redis.stored_ledger import StoredLedger, read_ledger_head
from kvindex.indexer.backends.redis.table import Row, TableContents, read_metadata
from kvindex.indexer.index.doubts import DRIFT_KINDS, Doubt, DoubtKind
from kvindex.indexer.index.layout import Layout
from kvindex.indexer.index.ledger.journal import Journal, KeyChanges
from kvindex.indexer.index.ledger.records import Adapters, Piece, Place, Record, write_pieces
from kvindex.indexer.index.local import LocalIndex
from kvindex.indexer.index.saving import Restoration, encode_stored, read_head, save_stream
from kvindex.indexer.index.status import State
from kvindex.indexer.index.stream import Contact, Stream, StreamName

URGENT_TOKENS = 1024
"""A change of this many tokens at once is flushed on the next beat, however busy its stream."""

_SMALL_BYTES = 64 * 1024


def stale_metadata(encoded: bytes | None) -> bytes:
    """Mark a stream's stored metadata, if it has any, as being rewritten."""
    return encode_stored(_marked_stale(read_metadata(encoded))) if encoded else b""


def _marked_stale(metadata: StreamMetadata) -> StreamMetadata:
    state = State.PARTIAL if metadata.state is State.LIVE else metadata.state
    doubts = tuple(dict.fromkeys((*metadata.doubts, Doubt(DoubtKind.REWRITING))))
    return replace(metadata, state=state, doubts=doubts)


def _standing_of(stream: Stream) -> object:
    """Gather what decides a stream's scores, other than its blocks."""
    return stream.state, stream.doubts, tuple(stream.adapters), stream.layout, stream.group


class Confirmed(NamedTuple):
    """The writes that the store had confirmed when an audit began. It may go further, but not back."""

    read_ledger: Command
    slots: list[SlotState]
    fence: int
    step: int
    published: tuple[bytes | None, bytes | None]


class StreamMirror:
    """The store's copy of one stream: its slots in the shards, its ledger, and its row in the table.

    A flush writes them in that order, so `last_seq` is never ahead of a score. Whatever is found amiss in
    the shards has one cure: the stream is written again under new slots.
    """

    def __init__(
        self,
        session: WriterSession,
        allocator: SlotAllocator,
        name: StreamName,
        owner: Owner,
        contents: TableContents,
    ) -> None:
        self.owner = owner
        self._session = session
        self._name = name
        self._slots = Slots(session, allocator)
        self._stored = StoredLedger(session, name)
        self._progress = contents.progress.get(name, b"")
        self._metadata = read_metadata(contents.metadata[name]) if self._progress else None
        """These two as they were last published."""
        self._published: tuple[bytes | None, bytes | None] = None, None
        """The same, as the table must hold them. None while it may hold an earlier or a later one."""
        self._are_slots_lost = self._needs_checkpoint = False
        self._needs_metadata = True
        self._journal: Journal | None = None
        self._unconfirmed: Mapping[Place, KeyChanges] = {}
        """The changes that are on their way to the shards."""
        self._renumbered: tuple[Layout | None, dict[int, int], Layout | None] = None, {}, None
        """The last layout, its slots' numbers in the store, and the layout with those."""
        self._seq = -1
        self._standing: object = None
        """That of the stream at the last flush."""

    async def take(self) -> bytes | None:
        """Shut earlier writers out of the stored ledger, and return its head."""
        return (await self._stored.take(self.owner.fence))[0]

    async def take_again(self, owner: Owner) -> None:
        """Go on under a higher fence, and write again whatever is not as we left it."""
        self.owner, self._needs_metadata = owner, True
        _, is_as_left = await self._stored.take(owner.fence)
        self._needs_checkpoint |= not is_as_left

    async def restore(self, index: LocalIndex, head: bytes) -> Stream:
        """Rebuild the stream from an earlier writer's ledger, and keep its slots if they match it."""
        stored = read_ledger_head(head)
        restoration = Restoration(index, read_head(bytes(stored.stream)))
        try:
            async for piece in self._stored.read():
                restoration.apply(piece)
            stream = restoration.finish()
            has_all_shards = all(len(slot.writes) == schema.SHARDS for slot in stored.slots)
            is_sound = has_all_shards and not restoration.is_cut_short
            self._are_slots_lost = not (is_sound and await self._slots.adopt(stored.slots, stored.shards))
        except BaseException:
            restoration.abandon()
            raise
        if self._are_slots_lost:
            holders = stream.ledger.tables.holders
            self._slots.retire({place: [[holder.blocks.dump()[1]]] for place, holder in holders.items()})
        self._follow(stream)
        self._needs_checkpoint = restoration.has_token_ids
        return stream

    def note_slots_lost(self) -> None:
        self._are_slots_lost = True

    def close(self) -> None:
        self._retire_slots()
        self._slots.release()

    def is_routine(self, stream: Stream) -> bool:
        """Whether only blocks have changed since the last flush."""
        return (
            self._has_all_changes(stream)
            and not (self._needs_metadata or (self._journal and self._journal.retired))
            and _standing_of(stream) == self._standing
        )

    def is_slight(self, stream: Stream) -> bool:
        """Whether blocks have changed only a few at a time, which can hardly change a pick."""
        most_blocks = self._journal.most_blocks if self._journal else 0
        return most_blocks * (stream.ledger.spec.block_size or 1) < URGENT_TOKENS

    async def flush(self, stream: Stream) -> None:
        """Write what has changed. After a BehindError, the caller must check its lease and try again."""
        beats = self._session.beats
        beats.num_flushing += 1
        try:
            if self._journal and self._has_all_changes(stream):
                return await self._write_changes(stream, self._journal)
            if self._are_slots_lost and self._metadata:
                await self._publish(_marked_stale(self._metadata), self._progress)
            if stream.ledger.tables.saved_size <= _SMALL_BYTES:
                return await self._write_all(stream)
        finally:
            beats.num_flushing -= 1
        async with self._session.rewrite_turns:
            return await self._write_all(stream)

    def confirmed(self) -> Confirmed | None:
        """Note what an audit that begins now must find, unless all is to be written again anyway."""
        if self._are_slots_lost:
            return None
        slots = [SlotState(s.place, s.number, s.mark, s.writes.copy()) for s in self._slots.by_place.values()]
        return Confirmed(self._stored.audit, slots, self._stored.fence, self._stored.step, self._published)

    def is_behind(self, confirmed: Confirmed, stamps: Stamps, ledger: Reply, contents: TableContents) -> bool:
        """Whether an audit has found less in the store than was confirmed."""
        if self._slots.is_behind(stamps, confirmed.slots):
            self._are_slots_lost = True
            return True
        owner = contents.owners.get(self._name)
        if owner is None or owner.writer != self.owner.writer or owner.fence < confirmed.fence:
            return True
        # A record that was sent during the audit may or may not have been seen, so it is not judged.
        rows = zip(confirmed.published, self._published, (contents.metadata, contents.progress), strict=True)
        return self._stored.is_behind(ledger, confirmed.fence, confirmed.step) or any(
            sent is not None and sent is current and found.get(self._name) != sent
            for sent, current, found in rows
        )

    def _follow(self, stream: Stream) -> None:
        """Keep the stream's further changes, since the store is level with it as it is now."""
        self._journal, self._seq = stream.ledger.tables.start_journal(), stream.position[1]

    def _retire_slots(self) -> None:
        """Give up the slots of the holders that were emptied or closed, with their keys for the sweep."""
        if self._journal and (retired := self._journal.retired) and not self._are_slots_lost:
            for place in retired.keys() & self._unconfirmed.keys():
                retired[place].append([self._unconfirmed[place].keys])
            self._slots.retire(retired)

    def _has_all_changes(self, stream: Stream) -> bool:
        """Whether the journal leads from the store's copy to the stream. After a restart it does not."""
        self._are_slots_lost |= bool(self._journal and self._journal.is_abandoned)
        return (
            not self._are_slots_lost
            and self._journal is not None
            and self._journal is stream.ledger.tables.journal
        )

    async def _write_all(self, stream: Stream) -> None:
        self._retire_slots()
        self._slots.release(is_rewrite=self._are_slots_lost)
        saved = save_stream(stream)
        changes = {place: KeyChanges.of(keys, is_gain=True) for place, keys in saved.keys.items()}
        await self._write(stream, list(changes), changes, saved.pieces, None)

    async def _write_changes(self, stream: Stream, journal: Journal) -> None:
        tables = stream.ledger.tables
        self._retire_slots()
        places = [place for place in tables.holders if place not in self._slots.by_place]
        if self._needs_checkpoint or self._stored.size > _SMALL_BYTES + 1.5 * tables.saved_size:
            return await self._write(stream, places, journal.keys, save_stream(stream).pieces, None)
        records: list[Record] = [*journal.records, stream.seen(self._seq)]
        if self._metadata is None or self._metadata.adapters != tuple(stream.adapters):
            records.append(Adapters(list(stream.adapters)))
        return await self._write(stream, places, journal.keys, write_pieces(records), journal)

    async def _write(
        self,
        stream: Stream,
        new_places: list[Place],
        changes: Mapping[Place, KeyChanges],
        pieces: Iterator[Piece],
        logged: Journal | None,
    ) -> None:
        """Write one flush, whose pieces are those of the journal `logged`, or else a checkpoint.

        All that it needs of the stream is taken before the first wait, since the stream goes on changing.
        """
        self._follow(stream)
        self._are_slots_lost = self._needs_checkpoint = False
        model, drift = stream.model if stream.is_introduced else None, stream.drift
        drift = drift if drift and drift.kind in DRIFT_KINDS else None
        doubts = tuple(doubt for doubt in stream.doubts if doubt is not drift)
        state, adapters, layout = stream.state, tuple(stream.adapters), stream.layout
        self._standing = _standing_of(stream)
        restarts, capacity, group = stream.restarts, stream.capacity_tokens, stream.group
        (timestamp, seq), is_heard = stream.position, stream.contact is Contact.HEARD
        progress = encode_stored(Progress(stream.report(), seq, timestamp, stream.origin.endpoint, is_heard))
        local_slots = {place: holder.slot for place, holder in stream.ledger.tables.holders.items()}
        stream_head, slots = msgspec.Raw(encode_stored(stream.head())), self._slots
        self._unconfirmed = changes
        try:
            for place in new_places:
                await slots.open(place)
            for place, of_place in changes.items():
                await slots.write(place, of_place)
        except BehindError:
            self._are_slots_lost = True
            raise
        self._unconfirmed = {}
        head = LedgerHead(stream_head, list(slots.by_place.values()), slots.digest)
        try:
            await self._stored.append(pieces, encode_stored(head), is_checkpoint=not logged)
            await self._stored.erase_token_ids(logged.shortened if logged else [])
        except BehindError:
            self._needs_checkpoint = True
            raise
        numbers = {local: slots.by_place[place].number for place, local in local_slots.items()}
        if self._renumbered[0] is not layout or self._renumbered[1] != numbers:
            self._renumbered = layout, numbers, layout and layout.with_slots(numbers)
        layout, listed = self._renumbered[2], tuple(numbers.values())
        metadata = StreamMetadata(
            model, state, doubts, drift, adapters, layout, listed, slots.digest, restarts, capacity, group
        )
        await self._publish(metadata, progress)
        slots.release_unused()

    async def _publish(self, metadata: StreamMetadata, progress: bytes) -> None:
        encoded = encode_stored(metadata) if self._needs_metadata or metadata != self._metadata else b""
        stored = encoded or self._published[0]
        self._published = None if encoded else stored, None
        await self._session.publish(Row(self._name, self.owner, progress, encoded))
        self._metadata, self._progress, self._needs_metadata = metadata, progress, False
        self._published = stored, progress
