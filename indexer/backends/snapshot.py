"""The snapshot format: a whole memory index as a stream of bytes. No I/O. docs/operations.md describes it."""

import struct
from collections.abc import Iterator, Sequence

import msgspec
from xxhash import xxh3_64

from kvindex.errors import SavedStateError, SettingError
from kvindex.indexer.index.doubts import Doubt, DoubtKind
from kvindex.indexer.index.local import LocalIndex
from kvindex.indexer.index.saving import Restoration, read_head, save_stream
from kvindex.indexer.index.stream import Stream, StreamName
from kvindex.indexer.ingest.sources import Connect, checked

MAGIC = b"kvindex snapshot"
VERSION = 1
MAX_FRAME_BYTES = 64 * 2**20

_START = struct.Struct("<16sI")
_FRAME = struct.Struct("<cI")
_CHECKSUM_BYTES = 8
_SOURCES, _STREAM, _PIECE, _END = b"C", b"S", b"P", b"E"


def write_snapshot(index: LocalIndex, sources: Sequence[Connect]) -> Iterator[bytes]:
    """Yield a snapshot in chunks. The index may change between them, but not within a stream."""
    start = _START.pack(MAGIC, VERSION)
    digest = xxh3_64(start)
    yield start
    for kind, body in _frames(index, sources):
        frame = _FRAME.pack(kind, len(body)) + body
        digest.update(frame)
        yield frame + digest.digest()


def _frames(index: LocalIndex, sources: Sequence[Connect]) -> Iterator[tuple[bytes, bytes]]:
    yield _SOURCES, msgspec.msgpack.encode(sources)
    for name in [stream.name for stream in index.streams()]:
        if (stream := index.find(*name)) and stream.history.messages:
            head, pieces, _ = save_stream(stream)
            yield _STREAM, head
            yield from ((_PIECE, piece.data) for piece in pieces)
    yield _END, b""


class SnapshotReader:
    """Rebuilds the streams of a snapshot: all of them, or none. Call `close` either way.

    Feed it the bytes, in chunks of any size, and then `finish`. Each raises SavedStateError with the cause.
    """

    def __init__(self, index: LocalIndex) -> None:
        self._index = index
        self._buffer = bytearray()
        self._digest: xxh3_64 | None = None
        self._sources: list[Connect] = []
        self._restorations: dict[StreamName, Restoration] = {}
        self._has_ended = False

    def feed(self, chunk: bytes) -> None:
        self._buffer += chunk
        if self._digest is None and len(self._buffer) >= _START.size:
            self._digest = self._read_start()
        while self._digest and self._read_frame(self._digest):
            pass

    def finish(self) -> tuple[list[Stream], list[Connect]]:
        """Return the streams, for the caller to adopt, and the engines that were added by hand."""
        if not self._has_ended:
            raise SavedStateError("it is cut short")
        streams = [restoration.finish() for restoration in self._restorations.values()]
        self._restorations = {}
        for stream in streams:
            stream.suspect(Doubt(DoubtKind.RESTORED))
        return streams, self._sources

    def close(self) -> None:
        while self._restorations:
            self._restorations.popitem()[1].abandon()

    def _read_start(self) -> xxh3_64:
        magic, version = _START.unpack_from(self._buffer)
        if magic != MAGIC:
            raise SavedStateError("it is not a kvindex snapshot")
        if version != VERSION:
            raise SavedStateError(f"it has version {version}, and this kvindex reads version {VERSION}")
        del self._buffer[: _START.size]
        return xxh3_64(_START.pack(magic, version))

    def _read_frame(self, digest: xxh3_64) -> bool:
        buffer = self._buffer
        if self._has_ended and buffer:
            raise SavedStateError("it has bytes after its end")
        if len(buffer) < _FRAME.size:
            return False
        kind, size = _FRAME.unpack_from(buffer)
        if size > MAX_FRAME_BYTES:
            raise SavedStateError(f"it is damaged: a frame gives its size as {size} bytes")
        end = _FRAME.size + size
        if len(buffer) < end + _CHECKSUM_BYTES:
            return False
        frame = bytes(buffer[:end])
        digest.update(frame)
        if digest.digest() != buffer[end : end + _CHECKSUM_BYTES]:
            raise SavedStateError("it is damaged: a checksum is wrong")
        del buffer[: end + _CHECKSUM_BYTES]
        self._take(kind, frame[_FRAME.size :])
        return True

    def _take(self, kind: bytes, body: bytes) -> None:
        if kind == _SOURCES:
            try:
                self._sources = [
                    checked(source) for source in msgspec.msgpack.decode(body, type=list[Connect])
                ]
            except (msgspec.DecodeError, ValueError, RecursionError, SettingError) as error:
                raise SavedStateError(f"its list of engines is malformed: {error}") from None
        elif kind == _STREAM:
            if len(self._restorations) >= (limit := self._index.settings.max_streams):
                raise SavedStateError(f"it has more than {limit} streams (--max-streams)")
            head = read_head(body)
            if (head.pod, head.rank) in self._restorations:
                raise SavedStateError(f"it has pod {head.pod} rank {head.rank} twice")
            self._restorations[head.pod, head.rank] = Restoration(self._index, head)
        elif kind == _PIECE and self._restorations:
            next(reversed(self._restorations.values())).apply(body)
        elif kind == _END:
            self._has_ended = True
        else:
            raise SavedStateError(f"it has a frame of the unexpected kind {kind!r}")
