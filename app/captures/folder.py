"""A folder of rotating captures, which any number of replicas keep within one size limit."""

import errno
import fcntl
import os
import shutil
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec.structs import replace

from kvindex.app.captures.capture import EndLine, Meta, OmittedLine, TimedLine, encode_line
from kvindex.app.captures.omissions import Omissions
from kvindex.app.captures.writer import packer_for

PARTS = 32
"""A file takes at most this part of the limit, unless one line is larger."""
MAX_FILES = 256
"""A replay opens them all at once."""
RETRY_SECONDS = 2.0

_NAMES = "????????T??????Z-????????-??????.jsonl.gz"
"""When it was begun, its recording, and its number in that. No other file is ever removed."""
_BUFFER_BYTES = 2**18
_SPARE_BYTES = 512
"""For the meta line, the end line and gzip's framing."""
_LEAST_FREE_BYTES = 2**20


class _File:
    """One capture that is being written. Its lock keeps other replicas from removing it."""

    def __init__(self, path: Path, meta: Meta, start: float, most_bytes: int) -> None:
        """Make the file. It gets its name only once it has a meta line, so a replay can read any."""
        self.start = start
        self.room = most_bytes - _SPARE_BYTES
        self._packer = packer_for(meta)
        draft = path.with_name(f".{path.name}")
        self._descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX)
            self.write(encode_line(meta))
            draft.rename(path)
        except OSError:
            self.close()
            draft.unlink(missing_ok=True)
            raise

    def write(self, text: bytes | bytearray, mode: int = zlib.Z_SYNC_FLUSH) -> None:
        rest = memoryview(self._packer.compress(text) + self._packer.flush(mode))
        self.room -= len(rest)
        while rest:
            rest = rest[os.write(self._descriptor, rest) :]

    def close(self) -> None:
        with suppress(OSError):
            os.close(self._descriptor)


class FolderWriter:
    """Writes one recording to a folder. It never raises: what it cannot write, it marks once it can."""

    def __init__(self, folder: Path, max_bytes: int, meta: Meta, report: Callable[[str], None]) -> None:
        """`meta` names the recording, and its `started` is that from which the lines' times count."""
        self._folder = folder
        self._max_bytes = max_bytes
        self._file_bytes = max_bytes // PARTS
        self._meta = replace(meta, has_end=True)
        self._report = report
        self._file: _File | None = None
        self._num_files = 0
        self._buffer = bytearray()
        self._buffered: list[TimedLine | OmittedLine] = []
        self._omissions = Omissions()
        self._time = 0.0
        self._retry_at = 0.0
        self._fault: str | None = None

    @property
    def omitted(self) -> OmittedLine:
        """The lines that it could not write."""
        return replace(self._omissions.total)

    def write(self, line: TimedLine | OmittedLine) -> None:
        if self._omissions and time.monotonic() >= self._retry_at:
            for mark in self._omissions.take(line.t):
                self._add(mark)
        self._add(line)

    def flush(self) -> None:
        if self._file and self._buffer:
            try:
                self._file.write(self._buffer)
            except OSError as error:
                self._fail(error)
            else:
                self._buffer.clear()
                self._buffered.clear()
                self._fault = None

    def finish(self) -> None:
        self.flush()
        self._retry_at = 0.0
        for mark in self._omissions.take(self._time) if self._omissions else ():
            self._add(mark)
        if not self._num_files:  # So that the folder shows that nothing came.
            self._open(self._time, 0)
        self._end_file()

    def _add(self, line: TimedLine | OmittedLine) -> None:
        # Files are merged by time, so the next must begin later than the last has ended.
        earliest, self._time = self._time + 2e-6, max(self._time, line.t)
        text = self._encode(line)
        if len(text) > self._max_bytes // 2:
            self._omissions.add(line)
            return
        if self._file and len(self._buffer) + len(text) > min(self._file.room, _BUFFER_BYTES):
            self.flush()
            if self._file and len(text) > self._file.room:
                self._end_file()
        if not self._file and time.monotonic() >= self._retry_at:
            self._time = max(self._time, earliest)
            self._open(self._time, len(text))
            text = self._encode(line)
        if self._file:
            self._buffer += text
            self._buffered.append(line)
        else:
            self._omissions.add(line)

    def _encode(self, line: TimedLine | OmittedLine | EndLine) -> bytes:
        return encode_line(replace(line, t=round(self._time - (self._file.start if self._file else 0), 6)))

    def _open(self, start: float, line_bytes: int) -> None:
        started = (self._meta.started or 0) + start
        stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(started))
        path = self._folder / f"{stamp}-{self._meta.recording}-{self._num_files % 10**6:06}.jsonl.gz"
        size = max(self._file_bytes, line_bytes + 2 * _SPARE_BYTES)
        try:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            with _turn_at(self._folder):
                self._make_room(size)
                self._file = _File(path, replace(self._meta, started=started), start, size)
            self._num_files += 1
        except OSError as error:
            self._fail(error)

    def _make_room(self, size: int) -> None:
        """Remove the oldest files until one of this size fits, beside all that others are still writing.

        A full disk costs old files too, but not the last two files' worth, in case another program fills it.
        """
        finished, used = [], 0
        for path in self._folder.glob(_NAMES):
            with suppress(FileNotFoundError):  # Another replica has removed it.
                status = path.stat()
                if _is_open(path):
                    used += max(status.st_size, self._file_bytes)
                else:
                    finished.append((status.st_mtime_ns, path, status.st_size))
        kept, least_free = sum(each[2] for each in finished), min(size, _LEAST_FREE_BYTES)
        for number, (_, path, num_bytes) in enumerate(sorted(finished)):
            is_over = used + kept + size > self._max_bytes or len(finished) - number >= MAX_FILES
            can_spare = kept - num_bytes >= 2 * self._file_bytes
            if not (is_over or (can_spare and shutil.disk_usage(self._folder).free < least_free)):
                break
            path.unlink(missing_ok=True)
            kept -= num_bytes
        if shutil.disk_usage(self._folder).free < least_free:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def _end_file(self) -> None:
        self.flush()
        if self._file:
            with suppress(OSError):  # A replay then warns that it is cut off.
                self._file.write(self._encode(EndLine()), zlib.Z_FINISH)
            self._file.close()
            self._file = None

    def _fail(self, error: OSError) -> None:
        if self._file:
            self._file.close()
        for line in self._buffered:
            self._omissions.add(line)
        self._file, self._buffer, self._buffered = None, bytearray(), []
        self._retry_at = time.monotonic() + RETRY_SECONDS
        if error.strerror != self._fault:
            self._fault = error.strerror
            self._report(f"cannot write to {self._folder}: {error.strerror}; lines are left out until it can")


@contextmanager
def _turn_at(folder: Path) -> Iterator[None]:
    """Keep other replicas from counting on the same room."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # NFS locks only what is open for writing.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _is_open(path: Path) -> bool:
    """Tell whether a replica is writing a file. One of another user is not ours to remove either."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return True
    return False
