"""Writes a capture so that whatever was flushed can be read, however the process ends."""

import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from kvindex.app.captures.capture import EndLine, Meta, OmittedLine, TimedLine, encode_line
from kvindex.app.files import OwnedFile, writing
from kvindex.errors import CaptureError

_BUFFER_BYTES = 2**18
_GZIP_LEVEL = 1
"""Token ids and hashes hardly compress, so a higher level costs much and gains little."""
_GZIP_FRAMING = 16 + zlib.MAX_WBITS


def packer_for(meta: Meta) -> "zlib._Compress":
    """Start a gzip file. Stand-ins seldom repeat, so no time is spent on a search for repeats among them."""
    strategy = zlib.Z_HUFFMAN_ONLY if meta.anonymized else zlib.Z_DEFAULT_STRATEGY
    return zlib.compressobj(_GZIP_LEVEL, wbits=_GZIP_FRAMING, strategy=strategy)


class CaptureWriter:
    """The writer of one capture. It is gzip if its name ends in .gz, and only its owner may read it.

    Call `start`, `write` and `finish`, and `close` in any case. Its faults are CaptureErrors.
    """

    def __init__(self, path: Path, *, force: bool = False, sources: Sequence[Path] = ()) -> None:
        """Take the right to write the file.

        A live recording cannot be had again, so it is written in place if its name is new, and otherwise its
        draft outlasts a bad end. Neither holds for a capture that is made from `sources`.
        """
        self.path = path
        self.num_lines = 0
        self._is_live = not sources
        self._packer: zlib._Compress | None = None
        self._buffer = bytearray()
        self._fault: OSError | None = None
        self._time = 0.0
        with writing(path, CaptureError):
            self._file = OwnedFile(path, force=force, in_place_if_new=self._is_live)
        if clash := next(filter(self._file.would_destroy, sources), None):
            self.close()
            raise CaptureError(f"{clash} cannot be both read and written; give --out another name")

    def start(self, meta: Meta) -> None:
        with writing(self.path, CaptureError):
            self._file.open()
        self._packer = packer_for(meta) if self.path.suffix == ".gz" else None
        self._buffer += encode_line(msgspec.structs.replace(meta, has_end=True))
        self._drain(zlib.Z_SYNC_FLUSH)

    def write(self, record: TimedLine | OmittedLine) -> None:
        """Add a record. After a failure it is dropped, and only `flush` and `finish` report that."""
        self._buffer += encode_line(record)
        self._time = record.t
        self.num_lines += 1
        if len(self._buffer) >= _BUFFER_BYTES:
            self._drain(zlib.Z_SYNC_FLUSH)

    def flush(self) -> None:
        """Write what is buffered. Raises CaptureError if any write has failed."""
        if self._buffer:
            self._drain(zlib.Z_SYNC_FLUSH)
        if self._fault:
            raise CaptureError(f"cannot write {self.path}: {self._fault.strerror}; {self.remains}")

    @property
    def remains(self) -> str:
        """What is on the disk after a bad end, in words."""
        if self._file.target == self._file.path:
            return "the capture is cut off" if self._fault else f"the rest is in {self.path}"
        draft = f", and what was recorded is in {self._file.target}" if self._is_live else ""
        return f"{self.path} is unchanged{draft}"

    def finish(self, *, is_whole: bool = True, may_replace: bool = True) -> None:
        """Finish the capture. One that is not whole gets no `end` line, so that a replay warns.

        After a failure, which raises CaptureError, or without `may_replace`, an old file stays.
        """
        if is_whole:
            self._buffer += encode_line(EndLine(t=self._time))
        self._drain(zlib.Z_FINISH)
        try:
            if may_replace and not self._fault:
                self._file.commit()
        except OSError as error:
            self._fault = error
        if self._is_live:
            with suppress(OSError):
                self._file.keep()
        self.close()
        self.flush()

    def close(self) -> None:
        self._file.close()

    def _drain(self, mode: int) -> None:
        data, self._buffer = bytes(self._buffer), bytearray()
        if self._fault:
            return
        try:
            self._file.write(self._packer.compress(data) + self._packer.flush(mode) if self._packer else data)
        except OSError as error:
            self._fault = error
