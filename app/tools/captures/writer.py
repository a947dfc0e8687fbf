"""Writes a capture so that whatever was flushed can be read, however the process ends."""

import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from kvindex.app.files import OwnedFile
from kvindex.app.tools.captures.capture import EndLine, Meta, TimedLine, encode_line
from kvindex.errors import CaptureError

_BUFFER_BYTES = 2**18
_GZIP_LEVEL = 1
"""Token ids and hashes hardly compress, so a higher level costs much and gains little."""
_GZIP_FRAMING = 16 + zlib.MAX_WBITS


def own_capture(path: Path, *, force: bool, sources: Sequence[Path] = ()) -> OwnedFile:
    """Take the right to write a capture, which the caller closes. Raises CaptureError.

    A live recording to a new name is written in place. One that is made from `sources` never is.
    """
    try:
        file = OwnedFile(path, force=force, in_place_if_new=not sources)
    except OSError as error:
        raise CaptureError(f"cannot write {path}: {error.strerror}") from None
    if clash := next(filter(file.would_destroy, sources), None):
        file.close()
        raise CaptureError(f"{clash} cannot be both read and written; give --out another name")
    return file


class CaptureWriter:
    """A capture being written. It is gzip if its name ends in .gz, and only its owner may read it."""

    def __init__(
        self,
        path: Path,
        meta: Meta,
        *,
        force: bool = False,
        file: OwnedFile | None = None,
        keeps_draft: bool = True,
    ) -> None:
        """Start the capture. Raises CaptureError.

        `file` is the right to write it, if the caller has that already. `keeps_draft` leaves the draft on the
        disk after a bad end, for what cannot be had again.
        """
        self._keeps_draft = keeps_draft
        self.path = path
        self.num_lines = 0
        self._compressor = (
            zlib.compressobj(_GZIP_LEVEL, wbits=_GZIP_FRAMING) if path.suffix == ".gz" else None
        )
        self._buffer = bytearray(encode_line(msgspec.structs.replace(meta, has_end=True)))
        self._fault: OSError | None = None
        self._time = 0.0
        self._file = file or own_capture(path, force=force)
        try:
            self._file.open()
        except OSError as error:
            self._file.close()
            raise CaptureError(f"cannot write {path}: {error.strerror}") from None
        self._drain(zlib.Z_SYNC_FLUSH)

    def write(self, record: TimedLine) -> None:
        """Add a record. After a failure it is dropped, and only `flush` and `close` report that."""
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
        draft = f", and what was recorded is in {self._file.target}" if self._keeps_draft else ""
        return f"{self.path} is unchanged{draft}"

    def close(self, *, is_whole: bool = True, may_replace: bool = True) -> None:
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
        if self._keeps_draft:
            with suppress(OSError):
                self._file.keep()
        self._file.close()
        self.flush()

    def _drain(self, mode: int) -> None:
        data, self._buffer = bytes(self._buffer), bytearray()
        if self._fault:
            return
        try:
            self._file.write(
                self._compressor.compress(data) + self._compressor.flush(mode) if self._compressor else data
            )
        except OSError as error:
            self._fault = error
