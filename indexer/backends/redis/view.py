"""The stream table, arranged for scoring."""

from dataclasses import dataclass

import msgspec

from kvindex.errors import StoreError
from kvindex.indexer.backends.redis.schema import Lease, Progress, StreamMetadata
from kvindex.indexer.backends.redis.table import TableContents, TableHeader, read_metadata
from kvindex.indexer.events.types import RejectReason
from kvindex.indexer.index.doubts import Doubt, DoubtKind
from kvindex.indexer.index.layout import Layout
from kvindex.indexer.index.pods import PodTable
from kvindex.indexer.index.status import State, StreamReport
from kvindex.indexer.index.stream import StreamName
from kvindex.indexer.index.view import IndexView
from kvindex.indexer.settings import IndexSettings

_BLOCKS_LOST = Doubt(DoubtKind.BLOCKS_LOST)
_REMEMBERED_MILLISECONDS = 600_000
_REFILLING = "the store has lost data, and is being refilled"
_EMPTIED = "the store has lost data, and no ingest replica is there to refill it"


@dataclass(slots=True, eq=False)
class _Listed:
    """A stream as a score sees it, and the name of its writer."""

    pod: str
    rank: int
    model: str | None
    layout: Layout | None
    state: State
    doubts: tuple[Doubt, ...]
    adapters: tuple[str, ...]
    restarts: int
    writer: str | None
    contradiction: Doubt | None = None
    """The one of its doubts that comes from feedback, and not from the store."""

    def contradict(self, doubt: Doubt | None) -> None:
        stored = [each for each in self.doubts if each is not self.contradiction]
        self.doubts, self.contradiction = (*stored, doubt) if doubt else tuple(stored), doubt


class StoredView(IndexView):
    """The streams of the table at one moment. A score can keep to one view across its round trips."""

    def __init__(
        self, settings: IndexSettings, contents: TableContents, digest: int | None, last: "StoredView | None"
    ) -> None:
        super().__init__(settings)
        self.header = header = contents.header
        self.digest = digest
        self.has_writer = bool(header.leases)
        self.has_blocks = False
        self.fault = _REFILLING if header.is_refilling else None
        """Why no score may be answered, if none may."""
        if last and header.generation is None and (last._streams or last.fault):
            self.fault = _EMPTIED
        self._streams: dict[StreamName, _Listed] = {}
        known = last._metadata if last else {}
        self._metadata: dict[bytes, StreamMetadata] = {
            raw: known.get(raw) or read_metadata(raw) for raw in contents.metadata.values()
        }
        for name, raw in contents.metadata.items():
            self._add(name, self._metadata[raw], contents.lease_of(name))
        self._vanished: dict[StreamName, tuple[StreamMetadata, int]] = {}
        """Streams that were lost with a table and have not come back, and until when to warn of them."""
        if last:
            self._add_vanished(contents, last)
            for name, old in last._streams.items():
                if old.contradiction and (new := self._streams.get(name)) and new.restarts == old.restarts:
                    new.contradict(old.contradiction)
        for lease in header.leases.values():
            self.stray.update(
                {RejectReason.TOPIC: lease.bad_topics, RejectReason.LIMIT: lease.refused_streams}
            )
        self.stray = +self.stray
        self.leaves_out_streams = RejectReason.LIMIT in self.stray

    def check(self) -> None:
        if self.fault:
            raise StoreError(self.fault)

    def agrees_with(self, header: TableHeader, digest: int) -> bool:
        return digest == self.digest and _gist(header) == _gist(self.header)

    def contradict(self, pod: str, doubt: Doubt | None) -> None:
        for table in self.by_model.values():
            for stream in table.by_pod.get(pod, ()):
                self._streams[pod, stream.rank].contradict(doubt)

    def report(self, name: StreamName, progress: Progress) -> StreamReport:
        stream, report = self._streams[name], progress.report
        doubts = tuple(map(str, stream.doubts))
        status = msgspec.structs.replace(
            report.status, state=stream.state, doubts=doubts, writer=stream.writer
        )
        return msgspec.structs.replace(report, status=status, doubts=stream.doubts)

    def _add_vanished(self, contents: TableContents, last: "StoredView") -> None:
        now, vanished = contents.header.now, dict(last._vanished)
        if contents.header.generation != last.header.generation:
            for name, stream in last._streams.items():
                metadata = StreamMetadata(
                    stream.model, State.PARTIAL, (_BLOCKS_LOST,), None, (), None, (), None
                )
                vanished.setdefault(name, (metadata, now + _REMEMBERED_MILLISECONDS))
        for name, (metadata, until) in vanished.items():
            if until > now and name not in contents.owners:
                self._vanished[name] = metadata, until
                self._add(name, metadata, None)

    def _add(self, name: StreamName, metadata: StreamMetadata, lease: Lease | None) -> None:
        doubts = metadata.doubts if lease else (*metadata.doubts, Doubt(DoubtKind.UNWRITTEN))
        if lease and lease.is_lagging:
            doubts += (Doubt(DoubtKind.BEHIND),)
        self.has_blocks |= metadata.shards is not None
        layout = metadata.layout
        if metadata.shards not in (None, self.digest):
            doubts, layout = (*doubts, _BLOCKS_LOST), None  # Its slots may since have gone to another stream.
            if lease or not self.has_writer:
                self.fault = _REFILLING if lease else _EMPTIED
        state = (
            State.PARTIAL if metadata.state is State.LIVE and doubts != metadata.doubts else metadata.state
        )
        doubts = (*doubts, metadata.drift) if metadata.drift else doubts
        writer = lease.name if lease else None
        stream = _Listed(
            *name, metadata.model, layout, state, doubts, metadata.adapters, metadata.restarts, writer
        )
        self._streams[name] = stream
        if metadata.model is not None:
            self.by_model.setdefault(metadata.model, PodTable()).add(stream)


def _gist(header: TableHeader) -> object:
    strays = {writer: (lease.bad_topics, lease.refused_streams) for writer, lease in header.leases.items()}
    return header.version, header.is_refilling, strays
