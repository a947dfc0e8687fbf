"""Saving a stream as a head and records, and making it again from them. No I/O."""

from collections.abc import Iterator
from itertools import chain
from typing import Annotated, NamedTuple

import msgspec

from kvindex.errors import SavedStateError
from kvindex.indexer.buffers import Keys
from kvindex.indexer.events.decode import MAX_GROUP, MAX_LABEL_LENGTH, MAX_RANK
from kvindex.indexer.events.topics import is_name
from kvindex.indexer.index.ledger.cache_spec import CacheSpec
from kvindex.indexer.index.ledger.ledger import MAX_HOLDERS
from kvindex.indexer.index.ledger.records import (
    Adapters,
    Added,
    Piece,
    Place,
    Record,
    Seen,
    Waits,
    read_piece,
    write_pieces,
)
from kvindex.indexer.index.local import LocalIndex
from kvindex.indexer.index.stream import MAX_ADAPTERS, History, Stream

_MALFORMED = (msgspec.DecodeError, ValueError, LookupError, ArithmeticError, RecursionError)
_MAX_COUNT = 2**53
"""Leaves room to go on counting, and to add counts up, within the 64 bits in which they are saved."""
_MAX_REASONS = 256
_MAX_MEDIUM_LENGTH = 3 * MAX_LABEL_LENGTH
"""In upper case, one letter can become three."""


class Head(msgspec.Struct, array_like=True):
    """The small part of a stream, which is saved whole each time. A field may only be added at the end."""

    pod: str
    rank: Annotated[int, msgspec.Meta(ge=0, le=MAX_RANK)]
    model: str
    endpoint: str | None
    seq: Annotated[int, msgspec.Meta(ge=-1)]
    timestamp: float
    history: History
    spec: CacheSpec
    places: Annotated[list[Place], msgspec.Meta(max_length=MAX_HOLDERS + 1)]
    peer: str | None = None


class SavedStream(NamedTuple):
    head: bytes
    pieces: Iterator[Piece]
    keys: dict[Place, Keys]


def save_head(stream: Stream) -> bytes:
    cursor, ledger = stream.cursor, stream.ledger
    names = stream.pod, stream.rank, stream.model, stream.endpoint
    places = list(ledger.tables.holders)
    return msgspec.msgpack.encode(
        Head(*names, cursor.seq, cursor.timestamp, stream.history, ledger.spec, places, stream.peer)
    )


def save_stream(stream: Stream) -> SavedStream:
    """The stream as it is now. It may go on changing while the pieces are read."""
    checkpoint = stream.ledger.tables.checkpoint()
    own: list[Record] = [Seen(*stream.cursor.recent()), Adapters(list(stream.adapters))]
    return SavedStream(save_head(stream), write_pieces(chain(own, checkpoint.records)), checkpoint.keys)


def read_head(encoded: bytes) -> Head:
    try:
        head = msgspec.msgpack.decode(encoded, type=Head)
        _check_names(head)
        _check_history(head.history)
        head.spec.check(head.places)
    except _MALFORMED as error:
        raise SavedStateError(f"a stream's head is malformed: {error}") from None
    return head


def _check_names(head: Head) -> None:
    if not all(map(is_name, [head.pod, head.model, *filter(None, [head.endpoint, head.peer])])):
        raise ValueError("a name is empty, too long or not printable")
    if not all(
        len(medium) <= _MAX_MEDIUM_LENGTH and 0 <= group <= MAX_GROUP for medium, group in head.places
    ):
        raise ValueError("no event could name one of its holders")


def _check_history(history: History) -> None:
    fields = msgspec.structs.asdict(history)
    if fields.pop("unreadable_seq") < -1 or len(history.rejected) > _MAX_REASONS:
        raise ValueError("no stream could have its history")
    for value in chain(fields.values(), *history.rejected.items()):
        if isinstance(value, int) and not 0 <= value <= _MAX_COUNT:
            raise ValueError("a count is out of range")
        if isinstance(value, str) and not is_name(value):
            raise ValueError("a cause is empty, too long or not printable")


class Restoration:
    """A stream being rebuilt, a piece at a time. No score sees it until the fleet adopts it.

    Raises SavedStateError for anything malformed. Call `abandon` unless the fleet adopts the stream.
    """

    def __init__(self, index: LocalIndex, head: Head) -> None:
        self.is_cut_short = False
        """Whether blocks were left out, because the index is full."""
        self.has_token_ids = False
        """Whether any record held token ids, which may be of no use any more."""
        self._index = index
        self._stream = stream = Stream(head.pod, head.rank, head.model, index.settings, index.table)
        stream.endpoint, stream.history, stream.ledger.spec = head.endpoint, head.history, head.spec
        stream.peer = head.peer
        stream.cursor.resume(head.seq, head.timestamp)
        for place in head.places:
            stream.ledger.tables.open(place)

    def apply(self, piece: bytes) -> None:
        try:
            for record in read_piece(piece):
                self._restore(record)
        except _MALFORMED as error:
            raise SavedStateError(f"a record of {self._stream} is malformed: {error!r:.200}") from None

    def finish(self) -> Stream:
        try:
            self._stream.ledger.update_layout()
            self._stream.ledger.tables.trim_waiting()
            self._stream.ledger.tables.waiting.dropped = 0  # The history has counted them.
        except _MALFORMED as error:
            raise SavedStateError(f"the layout of {self._stream} is malformed: {error!r:.200}") from None
        return self._stream

    def abandon(self) -> None:
        self._stream.ledger.tables.close()

    def _restore(self, record: Record) -> None:
        stream = self._stream
        self.has_token_ids |= isinstance(record, Waits)
        if isinstance(record, Seen):
            stream.cursor.recall(record.numbers, record.digests)
        elif isinstance(record, Adapters):
            if len(record.names) > MAX_ADAPTERS:
                raise ValueError(f"more than {MAX_ADAPTERS} adapters")
            stream.adapters = dict.fromkeys(record.names)
        elif isinstance(record, Added) and not self._index.table.has_room(len(record.hashes) // 8):
            stream.reject(self._index.table.full())
            self.is_cut_short = True
        elif isinstance(record, Waits) and not _fits(record, stream.ledger.spec):
            raise ValueError("a waiting store's tokens do not make its blocks")
        else:
            stream.ledger.tables.restore(record)


def _fits(store: Waits, spec: CacheSpec) -> bool:
    if spec.scheme is None or store.block_size % spec.scheme.step or len(store.hashes) % 8:
        return False
    num_tokens = len(store.hashes) // 8 * store.block_size + spec.scheme.lookahead
    return len(store.tokens) == 4 * num_tokens
