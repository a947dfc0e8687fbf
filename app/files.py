"""The rules for files that commands write: each has one writer, and only a complete file replaces it."""

import errno
import fcntl
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kvindex.errors import KvindexError


class OwnedFile:
    """The sole right to write a file, held as an flock on FILE.lock until `close` or the process's end.

    A symlink is followed. A pipe or a device has no owner and no draft, and is written directly.
    Every method raises OSError, whose `strerror` is the cause.
    """

    def __init__(self, path: Path, *, force: bool, in_place_if_new: bool = False) -> None:
        """Take the lock.

        Without `force`, neither the file nor a draft that an earlier run left is overwritten.
        """
        if path.is_dir():
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
        self._is_direct = path.exists() and not path.is_file()
        self.path = self.target = path if self._is_direct else Path(os.path.realpath(path))
        """`target` is where the bytes go: the file itself, or its draft."""
        self._lock_path = Path(f"{self.path}.lock")
        self._descriptor: int | None = None
        self._lock = None if self._is_direct else _take_lock(self._lock_path)
        if self._is_direct:
            return
        try:
            if os.path.lexists(self.path) or not in_place_if_new:
                self.target = Path(f"{self.path}.draft")
            self._check_unused()
            if not force and (taken := next(filter(Path.is_file, (self.path, self.target)), None)):
                raise OSError(errno.EEXIST, f"{taken.name} exists; --force overwrites it")
        except OSError:
            self.close()
            raise

    def would_destroy(self, other: Path) -> bool:
        return other.exists() and any(p.exists() and p.samefile(other) for p in (self.path, self.target))

    def open(self, *, is_private: bool = True) -> None:
        """Start the target afresh. Unless it is private, it has the mode of the file it replaces."""
        self.discard()
        if self._is_direct:
            self._descriptor = os.open(self.path, os.O_WRONLY)
            return
        self._check_unused()
        if self.target != self.path:
            self.target.unlink(missing_ok=True)
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        self._descriptor = os.open(self.target, flags, 0o600 if is_private else 0o666)
        _flock(self._descriptor)  # For commands that reach it by another name, such as FILE.draft.
        if not is_private and self.path.exists():
            os.fchmod(self._descriptor, stat.S_IMODE(self.path.stat().st_mode))

    def write(self, data: bytes) -> None:
        assert self._descriptor is not None
        rest = memoryview(data)
        while rest:
            rest = rest[os.write(self._descriptor, rest) :]

    def commit(self) -> None:
        """Finish a complete file, which takes the place of any old one."""
        assert self._descriptor is not None
        if not self._is_direct:
            os.fsync(self._descriptor)
        if self.target != self.path:
            self.target.replace(self.path)
        self.keep()

    def keep(self) -> None:
        """Stop writing, and leave the target where it is."""
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    def discard(self) -> None:
        """Remove a draft that is still open. Never raises."""
        with suppress(OSError):
            if self._descriptor is not None and self.target != self.path:
                self.target.unlink()
        with suppress(OSError):
            self.keep()

    def close(self) -> None:
        """Give up the lock, and discard a draft that is still open. Never raises."""
        self.discard()
        lock, self._lock = self._lock, None
        if lock is not None:
            with suppress(OSError):  # A lock file with content is some other program's.
                if _is_at(lock, self._lock_path) and not os.fstat(lock).st_size:
                    self._lock_path.unlink()
            os.close(lock)

    def _check_unused(self) -> None:
        for path in (self.path, self.target):
            if path.is_file() and os.access(path, os.R_OK):
                with path.open("rb") as file:
                    _flock(file.fileno(), fcntl.LOCK_SH)


@contextmanager
def writing(path: Path, kind: type[KvindexError]) -> Iterator[None]:
    """Turn an OSError into an error of that kind, which names the file."""
    try:
        yield
    except OSError as error:
        raise kind(f"cannot write {path}: {error.strerror}") from None


def _take_lock(path: Path) -> int:
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            _flock(descriptor)
            if _is_at(descriptor, path):  # Otherwise its owner ended, and removed it, after we opened it.
                return descriptor
        except OSError:
            os.close(descriptor)
            raise
        os.close(descriptor)


def _flock(descriptor: int, kind: int = fcntl.LOCK_EX) -> None:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        raise OSError(errno.EBUSY, "another running command is writing it") from None


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False
