"""The saved form of a stream, which is a head and records, and the way back from it. It does no I/O."""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import msgspec

from kvindex.errors import SavedStateError
from kvindex.indexer.buffers import Keys
from kvindex.indexer.events.decode import MAX_GROUP, MAX_LABEL_LENGTH
from kvindex.indexer.events.topics import is_name
from kvindex.indexer.index.doubts import Doubt, read_doubt
from kvindex.indexer.index.ledger.cache_spec import CacheSpec
from kvindex.indexer.index.ledger.records import (
    Adapters,
    Added,
    Piece,
    Place,
    Record,
    Waits,
    read_piece,
    write_pieces,
)
from kvindex.indexer.index.local import LocalIndex
from kvindex.indexer.index.stream import Head, History, Stream

_MALFORMED = (msgspec.DecodeError, ValueError, LookupError, ArithmeticError, RecursionError)
_MAX_COUNT = 2**53
"""Leaves room to go on counting, and to add counts up, within the 64 bits in which they are saved."""
_MAX_REASONS = 256
_MAX_MEDIUM_LENGTH = 3 * MAX_LABEL_LENGTH
"""In upper case, one letter can become three."""


encode_stored = msgspec.msgpack.Encoder(enc_hook=Doubt.__str__).encode
"""Encodes a stored record, with each doubt as its sentence."""


class SavedStream(NamedTuple):
    """A stream's head and records, and the keys of each of its holders."""

    head: bytes
    pieces: Iterator[Piece]
    keys: dict[Place, Keys]


def save_stream(stream: Stream) -> SavedStream:
    """Save the stream as it is now. It may go on changing while the pieces are read."""
    checkpoint = stream.ledger.tables.checkpoint()
    own: list[Record] = [stream.seen(), Adapters(list(stream.adapters))]
    return SavedStream(
        encode_stored(stream.head()), write_pieces(chain(own, checkpoint.records)), checkpoint.keys
    )


def read_head(encoded: bytes) -> Head:
    try:
        head = msgspec.msgpack.decode(encoded, type=Head, dec_hook=read_doubt)
        _check_names(head)
        _check_history(head.history)
        head.spec.check(head.places)
    except _MALFORMED as error:
        raise SavedStateError(f"a stream's head is malformed: {error}") from None
    return head


def _check_names(head: Head) -> None:
    if not all(map(is_name, [head.pod, head.model, *filter(None, [head.endpoint, head.host])])):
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
        if isinstance(value, str | Doubt) and not is_name(str(value)):
            raise ValueError("a cause is empty, too long or not printable")


class Restoration:
    """A stream being rebuilt, a piece at a time. No score sees it until the index adopts it.

    Raises SavedStateError for anything malformed. Call `abandon` unless the index adopts the stream.
    """

    def __init__(self, index: LocalIndex, head: Head) -> None:
        self.is_cut_short = False
        """Whether blocks were left out, because the index is full."""
        self.has_token_ids = False
        """Whether any record held token ids, which may be of no use any more."""
        self._index = index
        self._stream = index.make_stream(head)

    def apply(self, piece: bytes) -> None:
        try:
            for record in read_piece(piece):
                self._restore(record)
        except _MALFORMED as error:
            raise SavedStateError(f"a record of {self._stream} is malformed: {error!r:.200}") from None

    def finish(self) -> Stream:
        try:
            self._stream.ledger.finish_restoring()
        except _MALFORMED as error:
            raise SavedStateError(f"the layout of {self._stream} is malformed: {error!r:.200}") from None
        return self._stream

    def abandon(self) -> None:
        self._stream.ledger.tables.close()

    def _restore(self, record: Record) -> None:
        stream = self._stream
        self.has_token_ids |= isinstance(record, Waits)
        if isinstance(record, Added) and not self._index.table.has_room(len(record.hashes) // 8):
            stream.reject(self._index.table.full())
            self.is_cut_short = True
        elif isinstance(record, Waits) and not _fits(record, stream.ledger.spec):
            raise ValueError("a waiting store's tokens do not make its blocks")
        else:
            stream.restore(record)


def _fits(store: Waits, spec: CacheSpec) -> bool:
    if spec.scheme is None or store.block_size % spec.scheme.step or len(store.hashes) % 8:
        return False
    num_tokens = len(store.hashes) // 8 * store.block_size + spec.scheme.lookahead
    return len(store.tokens) == 4 * num_tokens
