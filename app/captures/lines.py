"""Reads JSON Lines as people save them: plain or gzip under any name, with a BOM, CRLF or blank lines."""

import zlib
from collections.abc import Callable, Iterator
from io import BufferedReader, FileIO, RawIOBase
from itertools import count
from pathlib import Path
from typing import IO, Any

from isal import isal_zlib

from kvindex.errors import CaptureError, CutOffError

MAX_LINE_BYTES = 128 * 2**20
JOINED_CUT = "one of the files that were joined is cut off, and the next is read too"
Opener = Callable[[Path], RawIOBase]

_CHUNK_BYTES = 2**16
_GZIP_FRAMING = 16 + isal_zlib.MAX_WBITS
_OWN_HEADER = b"\x1f\x8b\x08" + bytes(5)
"""How our writers begin a gzip file. It is too long to occur by chance."""
_PLAIN_FLAGS = b"\x00", b"\x08"
"""Those of a header with at most a name. ISA-L may misread others, if they come in two pieces."""


class _Unpacked(RawIOBase):
    """A gzip file's content. ISA-L unpacks a capture in under half of zlib's time."""

    def __init__(self, packed: IO[bytes]) -> None:
        self.has_cut = False
        """Whether a member has ended early, with another right behind it, as after `kill -9` and `cat`."""
        self._pieces = _pieces(packed)
        self._member: Any = isal_zlib.decompressobj(_GZIP_FRAMING)
        self._is_first = True

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            member = self._member
            data = member.unused_data if member.eof else member.unconsumed_tail
            if not data:
                if not member.eof and (text := member.decompress(b"", len(buffer))):
                    break
                data = next(self._pieces, b"")
                if data.startswith(_OWN_HEADER) and not (member.eof or self._is_first):
                    member = self._member = isal_zlib.decompressobj(_GZIP_FRAMING)
                    self.has_cut = True
                self._is_first = False
            if member.eof:
                while data and not data.strip(b"\0"):  # Some tools pad the end.
                    data = next(self._pieces, b"")
                if not data:
                    return 0
                library = isal_zlib if data[3:4] in _PLAIN_FLAGS else zlib
                member = self._member = library.decompressobj(_GZIP_FRAMING)
            if text := member.decompress(data, len(buffer)):
                break
            if not data and not member.eof:
                raise EOFError
        buffer[: len(text)] = text
        return len(text)


def _pieces(packed: IO[bytes]) -> Iterator[bytes]:
    """Read a file in pieces, such that each of our headers opens one."""
    data = b""
    while chunk := packed.read(_CHUNK_BYTES):
        data += chunk
        while (end := data.find(_OWN_HEADER, 1)) > 0 or (end := len(data) - len(_OWN_HEADER)) >= 64:
            yield data[:end]
            data = data[end:]
    yield data


def read_lines(
    path: Path, opener: Opener = FileIO, max_bytes: int | None = None
) -> Iterator[tuple[int, bytes]]:
    """Yield each line that is not blank, with its number and its ending.

    Raises CaptureError. For a gzip file that ends early it is a CutOffError, after the last whole line.
    """
    number, most = 0, max_bytes or MAX_LINE_BYTES
    try:
        with BufferedReader(opener(path), _CHUNK_BYTES) as raw:
            is_gzip = raw.peek(2).startswith(b"\x1f\x8b")
            unpacked = _Unpacked(raw)
            file = BufferedReader(unpacked, 4 * _CHUNK_BYTES) if is_gzip else raw
            for number in count(1):
                line = file.readline(most + 1)
                if not line and unpacked.has_cut:
                    raise CutOffError(f"{path}: {JOINED_CUT}")
                if not line:
                    return
                if len(line) > most:
                    raise CaptureError(f"{path}, line {number}: longer than {most} bytes")
                if number == 1 and line.startswith((b"\xff\xfe", b"\xfe\xff")):
                    raise CaptureError(f"{path} is UTF-16; save it as UTF-8")
                if (line := line.removeprefix(b"\xef\xbb\xbf")) and not line.isspace():
                    yield number, line
    except EOFError:
        raise CutOffError(f"{path}, line {number}: the file is cut off") from None
    except (isal_zlib.error, zlib.error) as error:  # type: ignore[misc]
        raise CaptureError(f"{path}, line {number}: {error}; if files were joined, give them apart") from None
    except OSError as error:
        place = f"{path}, line {number}" if number else str(path)
        raise CaptureError(f"{place}: {error.strerror or error}") from None
