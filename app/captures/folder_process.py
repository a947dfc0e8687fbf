"""The process that anonymizes, packs and writes a service's captures, so that no score waits for that.

It reads frames from its standard input, each a 4-byte length and msgpack: a `Job`, and then lists of lines.
It ends with its input, however the service has ended. Each line of its output is a warning for the log, or
`OMITTED` and the numbers of messages and picks that it has newly left out.
"""

import os
import secrets
import signal
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from kvindex.app.captures.capture import Meta, OmittedLine, TimedLine
from kvindex.app.captures.folder import FolderWriter

OMITTED = "omitted "

_NICENESS = 10
_LINES = msgspec.msgpack.Decoder(list[TimedLine | OmittedLine])


class Job(msgspec.Struct, frozen=True):
    """What to record, and where."""

    folder: str
    max_bytes: int
    meta: Meta


def frame(content: Job | list[TimedLine | OmittedLine]) -> bytearray:
    data = bytearray(4)
    msgspec.msgpack.Encoder().encode_into(content, data, 4)
    data[:4] = (len(data) - 4).to_bytes(4)
    return data


def _frames() -> Iterator[bytes]:
    with suppress(ConnectionError):
        while size := int.from_bytes(sys.stdin.buffer.read(4)):
            if len(data := sys.stdin.buffer.read(size)) == size:
                yield data


def _report(warning: str) -> None:
    with suppress(OSError):
        os.write(sys.stdout.fileno(), f"{warning}\n".encode(errors="replace"))


def _write(job: Job, frames: Iterator[bytes]) -> None:
    meta = msgspec.structs.replace(job.meta, recording=secrets.token_hex(4))
    writer, anonymizer = FolderWriter(Path(job.folder), job.max_bytes, meta, _report), None
    if meta.anonymized:
        from kvindex.app.captures.anonymizer import Anonymizer

        anonymizer = Anonymizer()
    told = writer.omitted
    for lines in map(_LINES.decode, frames):
        for line in lines:
            writer.write(
                anonymizer.rewrite(line) if anonymizer and not isinstance(line, OmittedLine) else line
            )
        writer.flush()
        if (omitted := writer.omitted) != told:
            _report(f"{OMITTED}{omitted.messages - told.messages} {omitted.picks - told.picks}")
            told = omitted
    writer.finish()


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # A supervisor may signal all, while the service drains.
        signal.signal(number, signal.SIG_IGN)
    os.nice(_NICENESS)
    frames = _frames()
    for first in frames:
        try:
            _write(msgspec.msgpack.decode(first, type=Job), frames)
        except Exception as error:  # Its text may hold a prompt.
            _report(f"the writer of captures has failed with {type(error).__name__}")
            sys.exit(1)


if __name__ == "__main__":
    main()
