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
from kvindex.indexer.ingest.sources import Bind
from kvindex.indexer.scoring.names import listed

FLUSH_SECONDS = 0.25


class Recording(NamedTuple):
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
    sources, anonymizer = settings.sources(), Anonymizer()
    with (
        closing(own_capture(out, force=force)) as file,
        closing(Recorder(settings.for_index(), settings.for_ingest())) as recorder,
    ):
        bound = [recorder.subscriber.listen(source) for source in sources if isinstance(source, Bind)]
        for source in sources:
            if not isinstance(source, Bind):
                recorder.subscriber.follow(source)
        writer = CaptureWriter(out, Meta(started=recorder.started, anonymized=anonymize or None), file=file)
        recorder.start(lambda record: writer.write(anonymizer.rewrite(record) if anonymize else record))
        flushing = asyncio.create_task(_keep_flushing(writer))
        try:
            writer.flush()
            yield Recording(recorder, writer, bound, flushing)
        finally:
            try:
                await recorder.drain(lambda: flushing.done() or is_cut())
            finally:
                if not flushing.cancel():
                    flushing.exception()  # Closing the file raises it again.
                _finish(recorder, writer)


def _finish(recorder: Recorder, writer: CaptureWriter) -> None:
    lost, is_drained = recorder.finish(), recorder.is_drained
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
