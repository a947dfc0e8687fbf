"""A recorder joined to its sources and its file."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing
from pathlib import Path
from typing import NamedTuple

from kvindex.app.settings import Settings
from kvindex.app.tools.captures.anonymizing.anonymizer import Anonymizer
from kvindex.app.tools.captures.capture import Meta
from kvindex.app.tools.captures.recorder import Recorder
from kvindex.app.tools.captures.writer import CaptureWriter, own_capture
from kvindex.errors import CaptureError
from kvindex.indexer.ingest.ingestor import Ingestor, Leases
from kvindex.indexer.ingest.sources import Bind
from kvindex.indexer.ingest.zmq_transport import ZmqTransport
from kvindex.indexer.scoring.names import listed

FLUSH_SECONDS = 0.25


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
    """A recording, whose file is made only once the sockets are open. Leaving drains it, until `is_cut`.

    Raises KvindexError, on leaving too: the file could not be written, or messages were lost.
    """
    anonymizer, ingest = Anonymizer(), settings.for_ingest()
    with (
        closing(own_capture(out, force=force)) as file,
        closing(ZmqTransport(ingest.max_frame_bytes, ingest.max_held_bytes)) as transport,
    ):
        recorder = Recorder(
            settings.for_index(), lambda line: writer.write(anonymizer.rewrite(line) if anonymize else line)
        )
        ingestor, bound = Ingestor(recorder, transport, Leases(), ingest), []
        for source in settings.sources():
            if isinstance(source, Bind):
                bound.append(transport.listen(source.endpoint))
            else:
                ingestor.follow(source)
        writer = CaptureWriter(out, Meta(started=recorder.started, anonymized=anonymize or None), file=file)
        flushing = asyncio.create_task(_keep_flushing(writer))
        tasks = [
            flushing,
            asyncio.create_task(ingestor.run()),
            asyncio.create_task(transport.keep_relieving()),
        ]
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
                await asyncio.gather(
                    *tasks, return_exceptions=True
                )  # Closing the file raises its fault again.
                _finish(writer, recorder.finish(is_drained), is_drained)


def _finish(writer: CaptureWriter, lost: set[str], is_drained: bool) -> None:
    writer.close(is_whole=is_drained, may_replace=is_drained and not lost)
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
