"""Reading JSON Lines as people save them: plain or gzip under any name, with a BOM, CRLF or blank lines."""

import gzip
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from io import BufferedReader, FileIO
from itertools import count
from pathlib import Path
from typing import IO, cast

from indexer.errors import CaptureError, CutOffError

MAX_LINE_BYTES = 128 * 2**20


def read_lines(
    path: Path, on_open: Callable[[IO[bytes]], None] = lambda file: None
) -> Iterator[tuple[int, bytes]]:
    """Each line that is not blank, with its number and its ending. `on_open` is given the file as stored.

    Raises CaptureError. For a gzip file that ends early it is a CutOffError, after the last whole line.
    """
    number = 0
    try:
        with ExitStack() as stack:
            raw = stack.enter_context(BufferedReader(FileIO(path), 2**18))
            on_open(raw)
            is_gzip = raw.peek(2).startswith(b"\x1f\x8b")
            file = cast(IO[bytes], stack.enter_context(gzip.open(raw))) if is_gzip else raw
            for number in count(1):
                line = file.readline(MAX_LINE_BYTES + 1)
                if not line:
                    return
                if len(line) > MAX_LINE_BYTES:
                    raise CaptureError(f"{path}, line {number}: longer than {MAX_LINE_BYTES} bytes")
                if number == 1 and line.startswith((b"\xff\xfe", b"\xfe\xff")):
                    raise CaptureError(f"{path} is UTF-16; save it as UTF-8")
                if (line := line.removeprefix(b"\xef\xbb\xbf")) and not line.isspace():
                    yield number, line
    except EOFError:
        raise CutOffError(f"{path}, line {number}: the file is cut off") from None
    except (OSError, zlib.error) as error:
        place = f"{path}, line {number}" if number else str(path)
        raise CaptureError(f"{place}: {getattr(error, 'strerror', None) or error}") from None
