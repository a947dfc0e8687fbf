"""The stream table, arranged for scoring."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import msgspec

from kvindex.errors import StoreError
from kvindex.indexer.backends.redis.freshness import LateStreams, LeaseReading
from kvindex.indexer.backends.redis.schema import Progress, StreamMetadata, stream_id
from kvindex.indexer.backends.redis.table import TableContents, TableHeader, read_metadata
from kvindex.indexer.events.shared_names import shared_tier_of
from kvindex.indexer.events.types import RejectReason
from kvindex.indexer.index.doubts import Doubt, DoubtKind
from kvindex.indexer.index.layout import Layout
from kvindex.indexer.index.pods import PodTable
from kvindex.indexer.index.status import State, StreamReport
from kvindex.indexer.index.stream import StreamName
from kvindex.indexer.index.view import IndexView
from kvindex.indexer.settings import IndexSettings

_BEHIND = Doubt(DoubtKind.BEHIND)
_BLOCKS_LOST = Doubt(DoubtKind.BLOCKS_LOST)
_REMEMBERED_MILLISECONDS = 600_000
_REFILLING = "the store has lost data, and is being refilled"
_EMPTIED = "the store has lost data, and no ingest replica is there to refill it"


@dataclass(slots=True, eq=False)
class _Listed:
    """A stream as a score sees it, and its writer."""

    pod: str
    rank: int
    model: str | None
    layout: Layout | None
    stored_state: State
    stored_doubts: tuple[Doubt, ...]
    adapters: tuple[str, ...]
    restarts: int
    writer: str | None
    """The id under which it holds its lease."""
    is_late: bool = False
    dispute: Doubt | None = None
    """That of a setting on which replicas differ."""
    contradiction: Doubt | None = None
    """That which comes from feedback."""
    state: State = field(init=False)
    doubts: tuple[Doubt, ...] = field(init=False)

    def __post_init__(self) -> None:
        self.sum_up()

    def sum_up(self) -> None:
        """Set the state and the doubts, from the stored ones and from what this replica knows besides."""
        own = _BEHIND if self.is_late else None, self.dispute, self.contradiction
        self.doubts = (*self.stored_doubts, *filter(None, own))
        self.state = State.PARTIAL if self.is_late and self.stored_state is State.LIVE else self.stored_state


class StoredView(IndexView):
    """The streams of the table at one moment. A score can keep to one view across its round trips."""

    def __init__(
        self,
        settings: IndexSettings,
        contents: TableContents,
        asked: float,
        digest: int | None,
        last: "StoredView | None",
    ) -> None:
        """Arrange the contents, which were `asked` for at that moment by our clock."""
        super().__init__(settings)
        self.header = header = contents.header
        self.reading = LeaseReading(header.leases, header.now, asked)
        self.digest = digest
        self._late: LateStreams = {}
        self._disputes: Mapping[str, Doubt] = {}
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
            self._add(
                name, self._metadata[raw], contents.owners[name].writer if contents.lease_of(name) else None
            )
        self._vanished: dict[StreamName, tuple[StreamMetadata, int]] = {}
        """Streams that were lost with a table and have not come back, and until when to warn of them."""
        if last:
            self._add_vanished(contents, last)
            for name, old in last._streams.items():
                if old.contradiction and (new := self._streams.get(name)) and new.restarts == old.restarts:
                    new.contradiction = old.contradiction
                    new.sum_up()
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
                own = self._streams[pod, stream.rank]
                own.contradiction = doubt
                own.sum_up()

    def mark(self, late: LateStreams, disputes: Mapping[str, Doubt]) -> None:
        """Mark the streams that are late, and those of disputed models. It is free if nothing has changed."""
        if late == self._late and disputes == self._disputes:
            return
        self._late, self._disputes = late, disputes
        for name, stream in self._streams.items():
            named = late.get(stream.writer or "", ())
            is_late = named is None or (bool(named) and stream_id(name).decode() in named)
            marks = is_late, disputes.get(stream.model or "")
            if marks != (stream.is_late, stream.dispute):
                stream.is_late, stream.dispute = marks
                stream.sum_up()

    def report(self, name: StreamName, progress: Progress) -> StreamReport:
        stream, report = self._streams[name], progress.report
        doubts = tuple(map(str, stream.doubts))
        writer = self.header.leases[stream.writer].name if stream.writer else None
        status = msgspec.structs.replace(report.status, state=stream.state, doubts=doubts, writer=writer)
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

    def _add(self, name: StreamName, metadata: StreamMetadata, writer: str | None) -> None:
        doubts = metadata.doubts if writer else (*metadata.doubts, Doubt(DoubtKind.UNWRITTEN))
        self.has_blocks |= metadata.shards is not None
        layout = metadata.layout
        if metadata.shards not in (None, self.digest):
            doubts, layout = (*doubts, _BLOCKS_LOST), None  # Its slots may since have gone to another stream.
            if writer or not self.has_writer:
                self.fault = _REFILLING if writer else _EMPTIED
        state = (
            State.PARTIAL if metadata.state is State.LIVE and doubts != metadata.doubts else metadata.state
        )
        doubts = (*doubts, metadata.drift) if metadata.drift else doubts
        stream = _Listed(
            *name, metadata.model, layout, state, doubts, metadata.adapters, metadata.restarts, writer
        )
        self._streams[name] = stream
        if metadata.model is not None and shared_tier_of(name[0]):
            self.shared_tiers.setdefault(metadata.model, []).append(stream)
        elif metadata.model is not None:
            self.by_model.setdefault(metadata.model, PodTable()).add(stream)


def _gist(header: TableHeader) -> object:
    strays = {writer: (lease.bad_topics, lease.refused_streams) for writer, lease in header.leases.items()}
    return header.version, header.is_refilling, strays
