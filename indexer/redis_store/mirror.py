"""Keeping the store level with one stream that this writer owns."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import msgspec

from indexer.fleet import StreamName
from indexer.ledger.journal import Journal, KeyChanges
from indexer.ledger.ledger import Ledger
from indexer.ledger.records import Adapters, Piece, Place, Record, Seen, Waits, write_pieces
from indexer.redis_store.schema import Card, LedgerHead, Owner, Progress
from indexer.redis_store.session import BehindError, Session, checked
from indexer.redis_store.slots import Slots
from indexer.redis_store.stored_ledger import StoredLedger
from indexer.saving import save_head, save_stream
from indexer.stream import Stream

_SMALL_BYTES = 64 * 1024
_JOURNAL_BYTES = 4 * 2**20
_STALE = "the store is being brought level with the pod's events"


def marked_stale(card: Card) -> Card:
    state = "partial" if card.state == "live" else card.state
    return msgspec.structs.replace(card, state=state, doubts=tuple(dict.fromkeys((*card.doubts, _STALE))))


class _Cut(NamedTuple):
    """All that one flush writes, taken at one moment."""

    new_places: list[Place]
    changes: Mapping[Place, KeyChanges]
    pieces: Iterator[Piece]
    is_checkpoint: bool
    shortened: list[tuple[Waits, Waits | None]]
    head: bytes
    local_slots: dict[Place, int]
    card: Card
    progress: bytes


class Mirror:
    """A flush writes the shards, then the ledger, then the table. So `last_seq` is never ahead of a score.

    Whatever is found amiss in the shards has one cure: the stream is written again under new slots.
    """

    def __init__(self, session: Session, name: StreamName, owner: Owner) -> None:
        self.owner = owner
        self.slots = Slots(session)
        self.stored = StoredLedger(session, name)
        self.card: Card | None = None
        self.progress = b""
        """These two as they were last published."""
        self.published: tuple[bytes | None, bytes | None] = None, None
        """The same, as the table must hold them. None while it may hold an earlier or a later one."""
        self.are_slots_lost = self.needs_checkpoint = self.needs_card = False
        self._session = session
        self._name = name
        self._ledger: Ledger | None = None
        self._seq = -1

    def follow(self, stream: Stream) -> None:
        """The store is level with the stream as it is now. Keep its further changes."""
        self._ledger, self._seq = stream.ledger, stream.cursor.seq
        stream.ledger.holdings.journal = Journal()

    def bound_journal(self, stream: Stream) -> None:
        """Drop changes that have piled up past what it costs to write the whole stream."""
        holdings = stream.ledger.holdings
        size = holdings.journal.size if holdings.journal else 0
        if size > _JOURNAL_BYTES and size > _JOURNAL_BYTES + 3 * holdings.saved_size:
            holdings.journal, self.are_slots_lost = None, True

    async def flush(self, stream: Stream) -> None:
        """Raises BehindError, after which the caller must make sure of its lease and flush again."""
        session = self._session
        if not self.are_slots_lost and stream.ledger is self._ledger:
            async with session.flush_turns:
                if not self.are_slots_lost and stream.ledger is self._ledger:
                    await self._write(self._cut_changes(stream))
                    return
        if self.are_slots_lost and self.card:
            await self._publish(marked_stale(self.card), self.progress)
        async with (
            session.rewrite_turns if stream.ledger.holdings.saved_size > _SMALL_BYTES else session.flush_turns
        ):
            session.rewrites += self.are_slots_lost
            self.slots.release()
            await self._write(self._cut_whole(stream))

    def _cut_whole(self, stream: Stream) -> _Cut:
        saved = save_stream(stream)
        changes = {place: [(True, keys)] for place, keys in saved.keys.items()}
        return self._cut(stream, list(changes), changes, saved.pieces, is_checkpoint=True)

    def _cut_changes(self, stream: Stream) -> _Cut:
        holdings = stream.ledger.holdings
        journal = holdings.journal or Journal()
        places = [p for p in holdings.holders if p in journal.emptied or p not in self.slots.by_place]
        if self.needs_checkpoint or self.stored.size > _SMALL_BYTES + 1.5 * holdings.saved_size:
            return self._cut(stream, places, journal.keys, save_stream(stream).pieces, is_checkpoint=True)
        records: list[Record] = [*journal.records, Seen(*stream.cursor.recent(stream.cursor.seq - self._seq))]
        if self.card is None or self.card.adapters != tuple(stream.adapters):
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
        journal = stream.ledger.holdings.journal
        shortened = journal.shortened if journal and not is_checkpoint else []
        self.follow(stream)
        self.are_slots_lost = self.needs_checkpoint = False
        model = stream.model if stream.history.messages else None
        card = Card(
            model, stream.state, stream.doubts, stream.drift, tuple(stream.adapters), stream.layout, (), None
        )
        cursor = stream.cursor
        progress = msgspec.msgpack.encode(
            Progress(
                stream.report(), cursor.seq, cursor.timestamp, stream.endpoint, stream.contact == "heard"
            )
        )
        slots = {place: holder.slot for place, holder in stream.ledger.holdings.holders.items()}
        return _Cut(
            new_places, changes, pieces, is_checkpoint, shortened, save_head(stream), slots, card, progress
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
        layout = cut.card.layout and cut.card.layout.with_slots(numbers)
        card = msgspec.structs.replace(
            cut.card, layout=layout, slots=tuple(numbers.values()), shards=slots.digest
        )
        await self._publish(card, cut.progress)
        slots.release_unused()

    async def _publish(self, card: Card, progress: bytes) -> None:
        encoded = msgspec.msgpack.encode(card) if self.needs_card or card != self.card else b""
        stored_card = encoded or self.published[0]
        self.published = None if encoded else stored_card, None
        checked(
            await self._session.run(self._session.table.publish(self._name, self.owner, progress, encoded))
        )
        self.card, self.progress, self.needs_card = card, progress, False
        self.published = stored_card, progress
