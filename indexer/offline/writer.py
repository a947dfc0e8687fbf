"""Writing a capture so that whatever was flushed can be read, however the process ends."""

import os
import stat
import zlib
from pathlib import Path

import msgspec

from indexer.errors import CaptureError
from indexer.offline.capture import End, Meta, Timed, encode_line

_BUFFER_BYTES = 2**18
_GZIP_LEVEL = 1
"""Token ids and hashes hardly compress, so a higher level costs much and gains little."""
_GZIP_FRAMING = 16 + zlib.MAX_WBITS


def check_vacant(path: Path) -> None:
    """Raises CaptureError if writing there would replace a file."""
    if path.is_file():
        raise CaptureError(f"{path} exists; --force overwrites it")


class CaptureWriter:
    """The file is gzip if its name ends in .gz, and only its owner may read it."""

    def __init__(self, path: Path, meta: Meta, *, force: bool = False) -> None:
        """Raises CaptureError."""
        self.path = path
        self.num_lines = 0
        self._compressor = (
            zlib.compressobj(_GZIP_LEVEL, wbits=_GZIP_FRAMING) if path.suffix == ".gz" else None
        )
        self._buffer = bytearray(encode_line(msgspec.structs.replace(meta, has_end=True)))
        self._fault: OSError | None = None
        self._time = 0.0
        self._descriptor = _create(path, force)
        self._drain(zlib.Z_SYNC_FLUSH)

    def write(self, record: Timed) -> None:
        """Never raises. After a failure it drops the record, and `flush` and `close` report that."""
        self._buffer += encode_line(record)
        self._time = record.t
        self.num_lines += 1
        if len(self._buffer) >= _BUFFER_BYTES:
            self._drain(zlib.Z_SYNC_FLUSH)

    def flush(self) -> None:
        """Raises CaptureError."""
        if self._buffer:
            self._drain(zlib.Z_SYNC_FLUSH)
        if self._fault:
            raise CaptureError(f"cannot write {self.path}: {self._fault.strerror}; the capture is cut off")

    def close(self, *, is_whole: bool = True) -> None:
        """Raises CaptureError. A capture that is not whole gets no `end` line, so that a replay warns."""
        if is_whole:
            self._buffer += encode_line(End(t=self._time))
        self._drain(zlib.Z_FINISH)
        try:
            os.close(self._descriptor)
        except OSError as error:
            self._fault = self._fault or error
        self.flush()

    def _drain(self, mode: int) -> None:
        data, self._buffer = bytes(self._buffer), bytearray()
        if self._fault:
            return
        rest = memoryview(
            self._compressor.compress(data) + self._compressor.flush(mode) if self._compressor else data
        )
        try:
            while rest:
                rest = rest[os.write(self._descriptor, rest) :]
        except OSError as error:
            self._fault = error


def _create(path: Path, force: bool) -> int:
    if not force:
        check_vacant(path)
    try:
        may_exist = force or path.exists()  # A pipe or a device holds nothing to overwrite.
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | (os.O_TRUNC if may_exist else os.O_EXCL), 0o600)
        if stat.S_ISREG(os.fstat(descriptor).st_mode):
            os.fchmod(descriptor, 0o600)
    except OSError as error:
        raise CaptureError(f"cannot write {path}: {error.strerror}") from None
    return descriptor
