"""The stream table, arranged for scoring."""

import copy
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, fields

import msgspec

from kvindex.errors import StoreError
from kvindex.indexer.backends.redis.freshness import LateStreams, LeaseReading
from kvindex.indexer.backends.redis.schema import Progress, StreamMetadata, stream_id
from kvindex.indexer.backends.redis.slices import in_slices
from kvindex.indexer.backends.redis.table import TableContents, TableHeader, read_metadata
from kvindex.indexer.events.shared_names import shared_tier_of
from kvindex.indexer.events.topics import group_of
from kvindex.indexer.events.types import RejectReason
from kvindex.indexer.index.doubts import Doubt, DoubtKind
from kvindex.indexer.index.layout import Layout
from kvindex.indexer.index.pods import PodTable, StreamInfo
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
    capacity_tokens: int
    writer: str | None
    """The id under which it holds its lease."""
    group: str | None
    is_late: bool = False
    dispute: Doubt | None = None
    """That of a setting on which replicas differ."""
    contradiction: Doubt | None = None
    """That which comes from feedback."""
    touched: dict[StreamInfo, None] = field(default_factory=dict)
    state: State = field(init=False)
    doubts: tuple[Doubt, ...] = field(init=False)

    def __post_init__(self) -> None:
        self.sum_up()

    @property
    def names(self) -> object:
        """All by which a request may select it, besides its own name."""
        return self.model, self.adapters, self.group

    def sum_up(self) -> None:
        """Set the state and the doubts, from the stored ones and from what this replica knows besides."""
        self.touched[self] = None
        own = _BEHIND if self.is_late else None, self.dispute, self.contradiction
        self.doubts = (*self.stored_doubts, *filter(None, own))
        self.state = State.PARTIAL if self.is_late and self.stored_state is State.LIVE else self.stored_state


class StoredView(IndexView):
    """The streams of the table at one moment. Its `header` is replaced when it moves on to a later one."""

    def __init__(
        self, settings: IndexSettings, header: TableHeader, asked: float, digest: int | None
    ) -> None:
        """Make a view with no streams. The header was `asked` for at that moment by our clock."""
        super().__init__(settings)
        self.digest = digest
        self._late: LateStreams = {}
        self._disputes: Mapping[str, Doubt] = {}
        self.has_writer = bool(header.leases)
        self.has_blocks = False
        self.fault = _REFILLING if header.is_refilling else None
        """Why no score may be answered, if none may."""
        self._streams: dict[StreamName, _Listed] = {}
        self._metadata: dict[StreamName, tuple[bytes, StreamMetadata]] = {}
        self._vanished: dict[StreamName, tuple[StreamMetadata, int]] = {}
        """Streams that were lost with a table and have not come back, and until when to warn of them."""
        self._take_header(header, asked)

    async def succeeded_by(self, contents: TableContents, asked: float, digest: int) -> "StoredView":
        """Make a new view of the whole table, in slices. This one is left as it is."""
        view = StoredView(self.settings, contents.header, asked, digest)
        if contents.header.generation is None and (self._streams or self.fault):
            view.fault = _EMPTIED
        async for some in in_slices(contents.metadata.items()):
            for name, raw in some:
                known = self._metadata.get(name)
                row = view._metadata[name] = known if known and known[0] == raw else (raw, read_metadata(raw))
                view._add(view._listed(name, row[1], _writer_of(name, contents)))
        await view._add_vanished(contents, self)
        for name, old in self._streams.items():
            if old.contradiction and (new := view._streams.get(name)) and new.restarts == old.restarts:
                new.contradiction = old.contradiction
                new.sum_up()
        return view

    def edited(self, edits: TableContents, asked: float, digest: int) -> "StoredView | None":
        """Apply the rows that were edited, in place. Returns None, with nothing changed, if that will not do.

        If names have changed, it comes back as another object, which tells callers to resolve them again.
        """
        header, last = edits.header, self.header
        is_alike = (digest, header.leases.keys()) == (self.digest, last.leases.keys())
        if not is_alike or header.is_refilling or self.fault or self._vanished:
            return None
        rows = {name: (raw, read_metadata(raw)) for name, raw in edits.metadata.items()}
        self._take_header(header, asked)
        has_new_names = False
        for name in sorted(edits.names):
            self._metadata.pop(name, None)
            old, new = self._streams.get(name), None
            if row := rows.get(name):
                self._metadata[name] = row
                new = self._listed(name, row[1], _writer_of(name, edits))
                new.contradiction = old.contradiction if old and old.restarts == new.restarts else None
                self._set_marks(new)
                new.sum_up()
            has_new_names |= (old and old.names) != (new and new.names)
            if old and new and old.model == new.model:
                self._replace(old, new)
                continue
            if old:
                self._remove(old)
            if new:
                self._add(new)
        return copy.copy(self) if has_new_names else self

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
        for stream in self._streams.values():
            self._set_marks(stream)

    def report(self, name: StreamName, progress: Progress) -> StreamReport:
        stream, report = self._streams[name], progress.report
        doubts = tuple(map(str, stream.doubts))
        writer = self.header.leases[stream.writer].name if stream.writer else None
        status = msgspec.structs.replace(
            report.status, state=stream.state, doubts=doubts, writer=writer, routing_group=stream.group
        )
        return msgspec.structs.replace(report, status=status, doubts=stream.doubts)

    def _take_header(self, header: TableHeader, asked: float) -> None:
        self.header = header
        self.reading = LeaseReading(header.leases, header.now, asked)
        stray = Counter[RejectReason]()
        for lease in header.leases.values():
            stray.update({RejectReason.TOPIC: lease.bad_topics, RejectReason.LIMIT: lease.refused_streams})
        self.stray = +stray
        self.leaves_out_streams = RejectReason.LIMIT in self.stray

    def _set_marks(self, stream: _Listed) -> None:
        named = self._late.get(stream.writer or "", ())
        is_late = named is None or (bool(named) and stream_id((stream.pod, stream.rank)).decode() in named)
        marks = is_late, self._disputes.get(stream.model or "")
        if marks != (stream.is_late, stream.dispute):
            stream.is_late, stream.dispute = marks
            stream.sum_up()

    async def _add_vanished(self, contents: TableContents, last: "StoredView") -> None:
        now, vanished = contents.header.now, dict(last._vanished)
        if contents.header.generation != last.header.generation:
            for name, stream in last._streams.items():
                metadata = StreamMetadata(
                    stream.model, State.PARTIAL, (_BLOCKS_LOST,), None, (), None, (), None, group=stream.group
                )
                vanished.setdefault(name, (metadata, now + _REMEMBERED_MILLISECONDS))
        async for some in in_slices(vanished.items()):
            for name, (metadata, until) in some:
                if until > now and name not in contents.owners:
                    self._vanished[name] = metadata, until
                    self._add(self._listed(name, metadata, None))

    def _listed(self, name: StreamName, metadata: StreamMetadata, writer: str | None) -> _Listed:
        """Make a stream's entry, and note what its row says of the whole store."""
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
        adapters, restarts, capacity = metadata.adapters, metadata.restarts, metadata.capacity_tokens
        model, group = metadata.model, group_of(name[0], metadata.group)
        return _Listed(*name, model, layout, state, doubts, adapters, restarts, capacity, writer, group)

    def _add(self, stream: _Listed) -> None:
        self._streams[stream.pod, stream.rank] = stream
        if stream.model is not None and shared_tier_of(stream.pod):
            self.shared_tiers.setdefault(stream.model, []).append(stream)
        elif stream.model is not None:
            if stream.model not in self.by_model:
                self.by_model[stream.model] = PodTable()
            self.by_model[stream.model].add(stream)

    def _replace(self, old: _Listed, new: _Listed) -> None:
        """Keep the old entry, since what its table has derived holds it."""
        is_relaid, is_regrouped = old.layout != new.layout, old.group != new.group
        new.touched, old.touched[old] = old.touched, None
        for each in fields(_Listed):
            if is_relaid or each.name != "layout":
                setattr(old, each.name, getattr(new, each.name))
        if (is_relaid or is_regrouped) and (table := self.by_model.get(old.model or "")):
            table.note_new_layout()

    def _remove(self, stream: _Listed) -> None:
        del self._streams[stream.pod, stream.rank]
        if stream.model is not None and shared_tier_of(stream.pod):
            self.shared_tiers[stream.model].remove(stream)
            if not self.shared_tiers[stream.model]:
                del self.shared_tiers[stream.model]
        elif stream.model is not None:
            self.by_model[stream.model].remove(stream)
            if not self.by_model[stream.model].streams:
                del self.by_model[stream.model]


def _writer_of(name: StreamName, contents: TableContents) -> str | None:
    return contents.owners[name].writer if contents.lease_of(name) else None


def _gist(header: TableHeader) -> object:
    strays = {writer: (lease.bad_topics, lease.refused_streams) for writer, lease in header.leases.items()}
    return header.version, header.is_refilling, strays
