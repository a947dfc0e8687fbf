"""Keeping the store level with one stream that this writer owns."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import msgspec

from kvindex.indexer.backends.redis.schema import LedgerHead, Owner, Progress, StreamMetadata
from kvindex.indexer.backends.redis.session import BehindError, WriterSession, checked
from kvindex.indexer.backends.redis.slots import Slots
from kvindex.indexer.backends.redis.stored_ledger import StoredLedger
from kvindex.indexer.index.ledger.journal import Journal, KeyChanges
from kvindex.indexer.index.ledger.ledger import Ledger
from kvindex.indexer.index.ledger.records import Adapters, Piece, Place, Record, Seen, Waits, write_pieces
from kvindex.indexer.index.local import StreamName
from kvindex.indexer.index.saving import save_head, save_stream
from kvindex.indexer.index.stream import Stream

_SMALL_BYTES = 64 * 1024
_JOURNAL_BYTES = 4 * 2**20
_STALE = "the store is being brought level with the pod's events"


def marked_stale(metadata: StreamMetadata) -> StreamMetadata:
    state = "partial" if metadata.state == "live" else metadata.state
    return msgspec.structs.replace(
        metadata, state=state, doubts=tuple(dict.fromkeys((*metadata.doubts, _STALE)))
    )


class _Cut(NamedTuple):
    """All that one flush writes, taken at one moment."""

    new_places: list[Place]
    changes: Mapping[Place, KeyChanges]
    pieces: Iterator[Piece]
    is_checkpoint: bool
    shortened: list[tuple[Waits, Waits | None]]
    head: bytes
    local_slots: dict[Place, int]
    metadata: StreamMetadata
    progress: bytes


class StreamMirror:
    """A flush writes the shards, then the ledger, then the table. So `last_seq` is never ahead of a score.

    Whatever is found amiss in the shards has one cure: the stream is written again under new slots.
    """

    def __init__(self, session: WriterSession, name: StreamName, owner: Owner) -> None:
        self.owner = owner
        self.slots = Slots(session)
        self.stored = StoredLedger(session, name)
        self.metadata: StreamMetadata | None = None
        self.progress = b""
        """These two as they were last published."""
        self.published: tuple[bytes | None, bytes | None] = None, None
        """The same, as the table must hold them. None while it may hold an earlier or a later one."""
        self.are_slots_lost = self.needs_checkpoint = self.needs_metadata = False
        self._session = session
        self._name = name
        self._ledger: Ledger | None = None
        self._seq = -1

    def follow(self, stream: Stream) -> None:
        """The store is level with the stream as it is now. Keep its further changes."""
        self._ledger, self._seq = stream.ledger, stream.cursor.seq
        stream.ledger.tables.journal = Journal()

    def bound_journal(self, stream: Stream) -> None:
        """Drop changes that have piled up past what it costs to write the whole stream."""
        tables = stream.ledger.tables
        size = tables.journal.size if tables.journal else 0
        if size > _JOURNAL_BYTES and size > _JOURNAL_BYTES + 3 * tables.saved_size:
            tables.journal, self.are_slots_lost = None, True

    async def flush(self, stream: Stream) -> None:
        """Raises BehindError, after which the caller must make sure of its lease and flush again."""
        session = self._session
        if not self.are_slots_lost and stream.ledger is self._ledger:
            async with session.flush_turns:
                if not self.are_slots_lost and stream.ledger is self._ledger:
                    await self._write(self._cut_changes(stream))
                    return
        if self.are_slots_lost and self.metadata:
            await self._publish(marked_stale(self.metadata), self.progress)
        async with (
            session.rewrite_turns if stream.ledger.tables.saved_size > _SMALL_BYTES else session.flush_turns
        ):
            session.rewrites += self.are_slots_lost
            self.slots.release()
            await self._write(self._cut_whole(stream))

    def _cut_whole(self, stream: Stream) -> _Cut:
        saved = save_stream(stream)
        changes = {place: [(True, keys)] for place, keys in saved.keys.items()}
        return self._cut(stream, list(changes), changes, saved.pieces, is_checkpoint=True)

    def _cut_changes(self, stream: Stream) -> _Cut:
        tables = stream.ledger.tables
        journal = tables.journal or Journal()
        places = [p for p in tables.holders if p in journal.emptied or p not in self.slots.by_place]
        if self.needs_checkpoint or self.stored.size > _SMALL_BYTES + 1.5 * tables.saved_size:
            return self._cut(stream, places, journal.keys, save_stream(stream).pieces, is_checkpoint=True)
        records: list[Record] = [*journal.records, Seen(*stream.cursor.recent(stream.cursor.seq - self._seq))]
        if self.metadata is None or self.metadata.adapters != tuple(stream.adapters):
            records.append(Adapters(list(stream.adapters)))
        return self._cut(stream, places, journal.keys, write_pieces(records), is_checkpoint=False)

    def _cut(
        self,
        stream: Stream,
        new_places: list[Place],
        changes: Mapping[Place, KeyChanges],
        pieces: Iterator[Piece],
        is_checkpoint: bool,
    ) -> _Cut:
        journal = stream.ledger.tables.journal
        shortened = journal.shortened if journal and not is_checkpoint else []
        self.follow(stream)
        self.are_slots_lost = self.needs_checkpoint = False
        model = stream.model if stream.history.messages else None
        metadata = StreamMetadata(
            model, stream.state, stream.doubts, stream.drift, tuple(stream.adapters), stream.layout, (), None
        )
        cursor = stream.cursor
        progress = msgspec.msgpack.encode(
            Progress(
                stream.report(), cursor.seq, cursor.timestamp, stream.endpoint, stream.contact == "heard"
            )
        )
        slots = {place: holder.slot for place, holder in stream.ledger.tables.holders.items()}
        return _Cut(
            new_places,
            changes,
            pieces,
            is_checkpoint,
            shortened,
            save_head(stream),
            slots,
            metadata,
            progress,
        )

    async def _write(self, cut: _Cut) -> None:
        slots = self.slots
        try:
            for place in cut.new_places:
                await slots.open(place)
            for place, changes in cut.changes.items():
                await slots.write(place, changes)
        except BehindError:
            self.are_slots_lost = True
            raise
        head = LedgerHead(msgspec.Raw(cut.head), list(slots.by_place.values()), slots.digest)
        try:
            await self.stored.append(cut.pieces, msgspec.msgpack.encode(head), cut.is_checkpoint)
            await self.stored.erase_token_ids(cut.shortened)
        except BehindError:
            self.needs_checkpoint = True
            raise
        numbers = {local: slots.by_place[place].number for place, local in cut.local_slots.items()}
        layout = cut.metadata.layout and cut.metadata.layout.with_slots(numbers)
        metadata = msgspec.structs.replace(
            cut.metadata, layout=layout, slots=tuple(numbers.values()), shards=slots.digest
        )
        await self._publish(metadata, cut.progress)
        slots.release_unused()

    async def _publish(self, metadata: StreamMetadata, progress: bytes) -> None:
        encoded = (
            msgspec.msgpack.encode(metadata) if self.needs_metadata or metadata != self.metadata else b""
        )
        stored_metadata = encoded or self.published[0]
        self.published = None if encoded else stored_metadata, None
        checked(
            await self._session.run(self._session.table.publish(self._name, self.owner, progress, encoded))
        )
        self.metadata, self.progress, self.needs_metadata = metadata, progress, False
        self.published = stored_metadata, progress
