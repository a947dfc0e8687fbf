"""The service's end of `--record`: it queues lines for the writing process, and never waits for that."""

import asyncio
import logging
import os
import re
import socket
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from prometheus_client.core import CounterMetricFamily, Metric

from kvindex.app.captures.capture import MessageLine, Meta, OmittedLine, PickLine, TimedLine
from kvindex.app.captures.folder_process import OMITTED, Job, frame
from kvindex.app.captures.omissions import Omissions
from kvindex.app.files import writing
from kvindex.errors import SettingError
from kvindex.indexer.scoring.types import PodScore, Ranking
from kvindex.tasks import keep_running

logger = logging.getLogger("kvindex")

MAX_QUEUED_BYTES = 64 * 2**20
SEND_SECONDS = 0.05
STOP_SECONDS = 10.0

_LINE_BYTES = 256
"""About what a line takes in the queue, besides a payload."""
_FRAME_BYTES = 2**17
"""A frame is made and sent in one turn of the event loop, so it is small."""


class CaptureFeed:
    """The queue of lines on their way to a folder of captures. Call `start`, and then `aclose`."""

    def __init__(self, folder: str, max_bytes: int, *, anonymize: bool, is_leased: bool) -> None:
        self._folder = Path(folder).expanduser().absolute()
        meta = Meta(started=time.time(), anonymized=anonymize or None, leased=is_leased or None)
        self._job = Job(str(self._folder), max_bytes, meta)
        self._origin_of_time = time.monotonic()
        self._queue: deque[TimedLine | OmittedLine] = deque()
        self._queued_bytes = 0
        self._omissions = Omissions()
        self._unwritten = OmittedLine()
        """What the writing process has left out."""
        self._has_warned = self._is_stopping = False
        self._task: asyncio.Task[None] | None = None

    def start(self) -> None:
        """Begin to write. Raises SettingError if the folder cannot be used."""
        with writing(self._folder, SettingError):
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
        if not os.access(self._folder, os.R_OK | os.W_OK | os.X_OK):
            raise SettingError(f"cannot write {self._folder}: it is read-only, or another user's")
        self._task = asyncio.create_task(keep_running("record", self._run))
        logger.info("recording to %s", self._folder)

    async def aclose(self) -> None:
        """Have all that is queued written, unless the disk hangs."""
        self._is_stopping = True
        try:
            if self._task:
                await asyncio.wait_for(self._task, STOP_SECONDS)
        except TimeoutError:
            logger.warning("the last lines were not written to %s in time", self._folder)

    def add(self, line: TimedLine) -> None:
        """Queue a line. Once the queue is full, all are left out until half of it is free."""
        line.t = self._now()
        if self._omissions or self._queued_bytes > MAX_QUEUED_BYTES:
            self._omissions.add(line)
        else:
            self._queue.append(line)
            self._queued_bytes += _size(line)

    def add_pick(self, ranking: Ranking, row: PodScore, model: str | None, by_caller: bool) -> None:
        tokens = ranking.prompt_tokens or 0, row.cached_tokens, row.claimed_tokens
        self.add(PickLine(row.pod, model or "", *tokens, row.dp_rank, by_caller or None))

    def collect(self) -> Iterator[Metric]:
        omitted = CounterMetricFamily(
            "kvindex_record_omitted_lines", "Lines that the captures leave out", labels=["kind", "reason"]
        )
        for reason, counts in (("queue_full", self._omissions.total), ("not_written", self._unwritten)):
            omitted.add_metric(["message", reason], counts.messages)
            omitted.add_metric(["pick", reason], counts.picks)
        yield omitted

    def _now(self) -> float:
        return time.monotonic() - self._origin_of_time

    async def _run(self) -> None:
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                process = subprocess.Popen(
                    [sys.executable, "-P", "-m", Job.__module__],
                    stdin=theirs.fileno(),
                    stdout=theirs.fileno(),
                    env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
                    start_new_session=True,
                )
            ours.setblocking(False)
            listening = asyncio.create_task(self._listen(ours))
            try:
                await self._send(ours)
                ours.shutdown(socket.SHUT_WR)
                await listening
            finally:
                listening.cancel()
                process.kill()
                await asyncio.wait([listening])
                with suppress(subprocess.TimeoutExpired):  # A disk that hangs can keep it from ending.
                    await asyncio.to_thread(process.wait, 1)

    async def _send(self, connection: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        await loop.sock_sendall(connection, frame(self._job))
        while self._queue or self._omissions or not self._is_stopping:
            lines = self._take()
            try:
                if lines:
                    await loop.sock_sendall(connection, frame(lines))
            except OSError:
                self._queue.extendleft(reversed(lines))
                self._queued_bytes += sum(map(_size, lines))
                raise
            await asyncio.sleep(0 if self._queue else SEND_SECONDS)

    async def _listen(self, connection: socket.socket) -> None:
        """Count or log what the writing process says, until it ends."""
        rest = b""
        with suppress(ConnectionError):
            while text := await asyncio.get_running_loop().sock_recv(connection, 2**16):
                *lines, rest = (rest + text).split(b"\n")
                for line in (each.decode(errors="replace") for each in lines):
                    if counts := re.fullmatch(rf"{OMITTED}(\d+) (\d+)", line):
                        self._unwritten.messages += int(counts[1])
                        self._unwritten.picks += int(counts[2])
                    else:
                        logger.warning("%s", line)

    def _take(self) -> list[TimedLine | OmittedLine]:
        if self._omissions and self._queued_bytes <= MAX_QUEUED_BYTES // 2:
            self._queue += (marks := self._omissions.take(self._now()))
            self._queued_bytes += sum(map(_size, marks))
            if not self._has_warned:
                logger.warning("the captures could not keep up; what they leave out is marked in them")
            self._has_warned = True
        lines, least = [], self._queued_bytes - _FRAME_BYTES
        while self._queue and self._queued_bytes > least:
            lines.append(line := self._queue.popleft())
            self._queued_bytes -= _size(line)
        return lines


def _size(line: TimedLine | OmittedLine) -> int:
    return _LINE_BYTES + len(line.payload) if type(line) is MessageLine else _LINE_BYTES
