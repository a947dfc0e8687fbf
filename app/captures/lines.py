"""Reads JSON Lines as people save them: plain or gzip under any name, with a BOM, CRLF or blank lines."""

import zlib
from collections.abc import Callable, Iterator
from io import BufferedReader, FileIO, RawIOBase
from itertools import count
from pathlib import Path
from typing import IO, Any

from kvindex.errors import CaptureError, CutOffError

MAX_LINE_BYTES = 128 * 2**20
Opener = Callable[[Path], RawIOBase]

_CHUNK_BYTES = 2**16
_GZIP_FRAMING = 16 + zlib.MAX_WBITS


class _Unpacked(RawIOBase):
    """A gzip file's content. `gzip.open` takes small steps, and needs a third more time for a capture."""

    def __init__(self, packed: IO[bytes]) -> None:
        self._packed = packed
        self._member = zlib.decompressobj(_GZIP_FRAMING)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            member = self._member
            data = member.unused_data if member.eof else member.unconsumed_tail
            data = data or self._packed.read(_CHUNK_BYTES)
            if member.eof:
                while data and not data.strip(b"\0"):  # Some tools pad the end.
                    data = self._packed.read(_CHUNK_BYTES)
                if not data:
                    return 0
                member = self._member = zlib.decompressobj(_GZIP_FRAMING)
            if text := member.decompress(data, len(buffer)):
                buffer[: len(text)] = text
                return len(text)
            if not data:
                raise EOFError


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
            file = BufferedReader(_Unpacked(raw), 4 * _CHUNK_BYTES) if is_gzip else raw
            for number in count(1):
                line = file.readline(most + 1)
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
    except (OSError, zlib.error) as error:
        place = f"{path}, line {number}" if number else str(path)
        raise CaptureError(f"{place}: {getattr(error, 'strerror', None) or error}") from None
