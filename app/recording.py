"""A recorder joined to its sources and its file."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from pathlib import Path
from typing import NamedTuple

from app.settings import Settings
from indexer.ingest.sources import Bind
from indexer.offline.anonymizing.anonymizer import Anonymizer
from indexer.offline.capture import Meta
from indexer.offline.recorder import Recorder
from indexer.offline.writer import CaptureWriter, check_vacant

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
    settings: Settings, out: Path, *, force: bool = False, anonymize: bool = False
) -> AsyncIterator[Recording]:
    """The file is made only once the sockets are open. Raises KvindexError, on leaving too."""
    if not force:
        check_vacant(out)
    sources, anonymizer = settings.sources(), Anonymizer()
    with closing(Recorder(settings.for_index(), settings.for_ingest())) as recorder:
        bound = [recorder.subscriber.listen(source) for source in sources if isinstance(source, Bind)]
        for source in sources:
            if not isinstance(source, Bind):
                recorder.subscriber.follow(source)
        meta = Meta(started=recorder.started, anonymized=anonymize or None)
        with closing(CaptureWriter(out, meta, force=force)) as writer:
            writer.flush()
            recorder.start(lambda record: writer.write(anonymizer.rewrite(record) if anonymize else record))
            flushing = asyncio.create_task(_keep_flushing(writer))
            try:
                yield Recording(recorder, writer, bound, flushing)
            finally:
                if not flushing.cancel():
                    flushing.exception()  # Closing the file raises it again.


async def _keep_flushing(writer: CaptureWriter) -> None:
    while True:
        await asyncio.sleep(FLUSH_SECONDS)
        writer.flush()
