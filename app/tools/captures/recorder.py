"""Records live streams to a capture, in the order in which the service would apply their messages."""

import asyncio
import math
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from kvindex.app.captures.anonymizer import Anonymizer
from kvindex.app.captures.capture import (
    Meta,
    RejectedLine,
    TimedLine,
)
from kvindex.app.captures.recording_index import RecordingIndex
from kvindex.app.captures.writer import CaptureWriter
from kvindex.app.discovery.follower import Followers
from kvindex.app.discovery.models import ServedModels
from kvindex.app.engines import Engines
from kvindex.app.lessons import Lessons
from kvindex.app.settings import Settings
from kvindex.errors import CaptureError
from kvindex.indexer.backends.memory import MemoryBackend
from kvindex.indexer.events.topics import Origin
from kvindex.indexer.events.types import Event, Rejection, RejectReason
from kvindex.indexer.index.doubts import Doubt, DoubtKind
from kvindex.indexer.index.local import Message
from kvindex.indexer.index.stream import Stream, StreamName
from kvindex.indexer.ingest.ingestor import Ingestor
from kvindex.indexer.ingest.leases import Leases
from kvindex.indexer.ingest.sources import Bind
from kvindex.indexer.ingest.zmq_transport import TURN_MESSAGES, ZmqTransport
from kvindex.indexer.scoring.names import listed
from kvindex.indexer.settings import IndexSettings
from kvindex.tokenization.engine_client import EngineClient

MAX_DRAIN_SECONDS = 120

_TICK_SECONDS = 0.01
_QUIET_TICKS = 50
"""Ticks, not seconds, so that a process which was kept from running does not take that for silence."""
FLUSH_SECONDS = 0.25


class Recorder(RecordingIndex):
    """The index of `record`, which also knows when all is written, and what was lost."""

    lists_silent_pods = False

    def __init__(self, settings: IndexSettings, sink: Callable[[TimedLine], None]) -> None:
        super().__init__(settings, self.write)
        self.started = time.time()
        self._origin_of_time = time.monotonic()
        self._timed_sink = sink
        self._written_pods: set[str] = set()
        self._pods_with_gaps: set[str] = set()
        self._dropped_from: set[str] = set()
        """The pods of which a full queue has dropped a message."""
        self._stopped: float | None = None
        self._passed: set[StreamName] = set()
        """The streams that have brought a message from after the stop."""
        self._idle_ticks = self._quiet_ticks = self._num_later = 0

    def write(self, line: TimedLine) -> None:
        line.t = round(time.monotonic() - self._origin_of_time, 6)
        self._timed_sink(line)

    def last_seq(self, pod: str, rank: int = 0) -> int:
        stream = self.find(pod, rank)
        return stream.last_seq if stream else -1

    async def drain(self, ingestor: Ingestor, transport: ZmqTransport, is_cut: Callable[[], bool]) -> bool:
        """Wait until all that was published so far is written. Returns false if that was cut short."""
        self._stopped, deadline = time.time(), time.monotonic() + MAX_DRAIN_SECONDS
        while not is_cut() and time.monotonic() < deadline:
            await asyncio.sleep(_TICK_SECONDS)
            self._idle_ticks += transport.is_idle
            self._quiet_ticks += 1
            all_had_a_turn = transport.is_idle or self._num_later > TURN_MESSAGES * len(self.streams())
            if (
                self._quiet_ticks >= _QUIET_TICKS
                and all_had_a_turn
                and self._passed >= set(ingestor.catching_up)
            ):
                return True
        return False

    def finish(self, is_drained: bool) -> set[str]:
        """End the recording, and return the pods that have lost messages, or may have.

        A gap shows by its numbers. For a loss at a stream's end, its next message is written as rejected.
        """
        lost = self._pods_with_gaps | (self._dropped_from - self._written_pods)
        for stream in self.streams():
            history = stream.history
            if stream.name not in self._passed and (
                not is_drained or (history.dropped_while_held and history.suspicion)
            ):
                self.write(
                    RejectedLine(
                        RejectReason.LIMIT, stream.pod, stream.model, stream.last_seq + 1, stream.rank or None
                    )
                )
                lost.add(stream.pod)
        return lost

    def apply(self, message: Message) -> list[Event]:
        events = super().apply(message)
        if stream := self.find(message.origin.pod, message.batch.rank):
            history = stream.history
            self._written_pods.add(stream.pod)
            was_dropped = history.dropped_while_held or stream.pod in self._dropped_from
            if history.gaps or (
                was_dropped and history.messages == 1 and history.lost == Doubt(DoubtKind.LATE_JOIN)
            ):
                self._pods_with_gaps.add(stream.pod)
            if self._stopped:
                self._note_draining(stream, message.batch.timestamp - self._stopped)
        return events

    def apply_following(
        self,
        stream: Stream,
        queue: deque[list[bytes]],
        max_frame_bytes: float = math.inf,
        not_before: float = -math.inf,
    ) -> list[Event]:
        return []  # Each message needs its line.

    def reject(
        self, origin: Origin, rejection: Rejection, seq: int | None = None, payload: bytes | None = None
    ) -> None:
        if rejection.reason is RejectReason.FRAME_SIZE:
            self._pods_with_gaps.add(origin.pod)
        super().reject(origin, rejection, seq, payload)

    def refuse_stream(self, pod: str) -> None:
        self._pods_with_gaps.add(pod)
        super().refuse_stream(pod)

    def note_dropped(self, pod: str, count: int) -> None:
        self._dropped_from.add(pod)
        super().note_dropped(pod, count)

    def _note_draining(self, stream: Stream, seconds_after_stop: float) -> None:
        """Note a message that was written after the stop, and when its engine says that it was published.

        The least lag is how far the engine's clock is behind ours, unless we were late from the start. So a
        clock is taken to be behind only once we have had time to spare.
        """
        lag = stream.least_lag_seconds
        is_offset = lag < 0 or (self._idle_ticks >= _QUIET_TICKS and lag < math.inf)
        if stream.name in self._passed or seconds_after_stop + (lag if is_offset else 0) > 0:
            self._passed.add(stream.name)
            self._num_later += 1
        else:
            self._quiet_ticks = self._num_later = 0


class Recording(NamedTuple):
    """A recording that is under way."""

    recorder: Recorder
    writer: CaptureWriter
    bound: list[str]
    """Where engines can publish to."""
    flushing: "asyncio.Task[None]"
    """Ends only if the file cannot be written."""


@asynccontextmanager
async def recording(
    settings: Settings,
    out: Path,
    *,
    force: bool = False,
    anonymize: bool = False,
    is_cut: Callable[[], bool] = lambda: False,
) -> AsyncIterator[Recording]:
    """Record to a file, which is made only once the sockets are open. Leaving drains it, until `is_cut`.

    Raises KvindexError, on leaving too: the file could not be written, or messages were lost.
    """
    anonymizer, ingest = Anonymizer(), settings.for_ingest()
    with (
        closing(CaptureWriter(out, force=force)) as writer,
        closing(ZmqTransport(ingest.max_frame_bytes, ingest.max_held_bytes)) as transport,
    ):
        of_index = settings.for_index()
        aliases, adapters = dict(of_index.aliases), dict(of_index.adapters)  # Engines add to these.
        recorder = Recorder(
            replace(of_index, aliases=aliases, adapters=adapters),
            lambda line: writer.write(anonymizer.rewrite(line) if anonymize else line),
        )
        ingestor, bound = Ingestor(recorder, transport, Leases(), ingest), []
        for source in settings.sources():
            if isinstance(source, Bind):
                bound.append(transport.listen(source.endpoint))
            else:
                ingestor.follow(source)
        finders = _finders(settings, recorder, ingestor, aliases, adapters)
        writer.start(Meta(started=recorder.started, anonymized=anonymize or None))
        flushing = asyncio.create_task(_keep_flushing(writer))
        tasks = [flushing, *map(asyncio.create_task, (ingestor.run(), transport.keep_relieving()))]
        tasks += [asyncio.create_task(run()) for run in finders]
        is_drained = False
        try:
            writer.flush()
            yield Recording(recorder, writer, bound, flushing)
        finally:
            try:
                is_drained = await recorder.drain(ingestor, transport, lambda: flushing.done() or is_cut())
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)  # Finishing raises the fault again.
                _finish(writer, recorder.finish(is_drained), is_drained)


def _finders(
    settings: Settings, index: Recorder, ingestor: Ingestor, aliases: dict[str, str], adapters: dict[str, str]
) -> list[Callable[[], Coroutine[Any, Any, None]]]:
    """Return the work that follows each `--engine` and Kubernetes' pods, to be started in this order."""
    if not (settings.engine or settings.k8s_selector):
        return []
    from kvindex.app.runtime import watch_pods  # It brings the whole server, which is slow to import.

    models = ServedModels(aliases, adapters, None, lambda *_: None, Lessons(index.standing, ingestor.teach))
    engines = Engines(ingestor, MemoryBackend(index))
    followers = Followers(
        settings.engine_urls(), engines, models, partial(EngineClient, key=settings.engine_key)
    )
    watch = watch_pods(settings, followers)
    return [followers.run, watch.run] if watch else [followers.run]


def _finish(writer: CaptureWriter, lost: set[str], is_drained: bool) -> None:
    writer.finish(is_whole=is_drained, may_replace=is_drained and not lost)
    if not is_drained:
        pods = f" of {listed(lost)}" if lost else ""
        raise CaptureError(
            f"the drain was cut short, so the last messages{pods} may be lost; {writer.remains}"
        )
    if lost:
        raise CaptureError(f"messages of {listed(lost)} were lost; {writer.remains}")


async def _keep_flushing(writer: CaptureWriter) -> None:
    while True:
        await asyncio.sleep(FLUSH_SECONDS)
        writer.flush()
