"""The records in which a stream is saved. Applying them in order rebuilds it.

So a log and a checkpoint are the same thing.
This is a stored format: a field may be added at the end, with a default, and nothing else may change.
Hashes, keys and counts are packed little-endian 64-bit numbers, and token ids 32-bit ones.
"""

from array import array
from collections.abc import Iterable, Iterator
from typing import Annotated, NamedTuple, TypeAlias

import msgspec

from kvindex.indexer.buffers import EngineHashes, Keys
from kvindex.indexer.events.decode import MAX_ADAPTER_LENGTH, MAX_BLOCK_SIZE
from kvindex.indexer.keys import Mark

RECORD_BLOCKS = 4000
"""A record then fits 64 KiB, and is applied in about a millisecond."""

_PIECE_BYTES = 32 * 1024

Place: TypeAlias = tuple[str, int]
"""A medium and an attention group: one holder of a stream."""

IMPLIED: Place = ("implied", 0)
"""Blocks that we never saw announced, but that the engine has built on. Engines' own media are upper case."""


class _Record(msgspec.Struct, array_like=True, gc=False):
    pass


class Added(_Record, tag=1):
    """One more copy of each block. A key of 0 is not known."""

    place: Place
    hashes: bytes
    keys: bytes


class Copied(_Record, tag=2):
    """So many more copies of blocks that are there."""

    place: Place
    hashes: bytes
    counts: bytes


class Named(_Record, tag=3):
    """Keys for those of the blocks that have none."""

    place: Place
    hashes: bytes
    keys: bytes


class Dropped(_Record, tag=4):
    """One copy less of each block."""

    place: Place
    hashes: bytes


class Emptied(_Record, tag=5):
    """A holder has lost all its blocks."""

    place: Place


class Departed(_Record, tag=6):
    """Blocks that have gone, and that an offload tier may yet announce."""

    hashes: bytes
    keys: bytes


class Waits(_Record, tag=7):
    """A store whose parent is not known. This is the only record that holds token ids."""

    parent: Annotated[int, msgspec.Meta(ge=0)]
    block_size: Annotated[int, msgspec.Meta(ge=1, le=MAX_BLOCK_SIZE)]
    hashes: bytes
    tokens: bytes
    marks: list[Mark]


class Released(_Record, tag=8):
    """The stores under these parents wait no more."""

    parents: list[int]


class Seen(_Record, tag=9):
    """The numbers and digests of recent messages."""

    numbers: bytes
    digests: bytes


class Adapters(_Record, tag=10):
    """All the adapter names that the stream has shown."""

    names: list[Annotated[str, msgspec.Meta(max_length=MAX_ADAPTER_LENGTH)]]


Change: TypeAlias = Added | Copied | Named | Dropped | Emptied | Departed | Waits | Released
Record: TypeAlias = Change | Seen | Adapters

_ENCODER = msgspec.msgpack.Encoder()
_DECODER = msgspec.msgpack.Decoder(list[Record])


def in_slices(*columns: Keys) -> Iterator[list[bytes]]:
    """The packed columns, cut so that each cut fits one record."""
    for start in range(0, len(columns[0]), RECORD_BLOCKS):
        yield [column[start : start + RECORD_BLOCKS].tobytes() for column in columns]


def unpack_keys(packed: bytes) -> Keys:
    return array("Q", packed)


def unpack_hashes(packed: bytes) -> EngineHashes:
    return EngineHashes(array("Q", packed))


def unpack_columns(hashes: bytes, values: bytes) -> tuple[EngineHashes, Keys]:
    """Unpack hashes and their values.

    Raises ValueError unless each hash has a value. A table might notice only after it had changed.
    """
    if len(hashes) != len(values):
        raise ValueError("its columns differ in length")
    return unpack_hashes(hashes), unpack_keys(values)


class Piece(NamedTuple):
    """Some records, and the msgpack array of them."""

    data: bytes
    records: list[Record]


def write_pieces(records: Iterable[Record]) -> Iterator[Piece]:
    """Group records into pieces, each small enough to send and to apply without a pause."""
    if isinstance(records, list) and records and len(whole := _ENCODER.encode(records)) <= _PIECE_BYTES:
        yield Piece(whole, records)
        return
    group: list[Record] = []
    encodings: list[msgspec.Raw] = []
    size = 0
    for record in records:
        encoded = _ENCODER.encode(record)
        if group and size + len(encoded) > _PIECE_BYTES:
            yield Piece(_ENCODER.encode(encodings), group)
            group, encodings, size = [], [], 0
        group.append(record)
        encodings.append(msgspec.Raw(encoded))
        size += len(encoded)
    if group:
        yield Piece(_ENCODER.encode(encodings), group)


def read_piece(piece: bytes) -> list[Record]:
    return _DECODER.decode(piece)
