"""Rebuilds an index from captures, and compares its answers with the engine's."""

import math
from array import array
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import msgspec

from kvindex.app.captures.capture import (
    DroppedLine,
    MessageLine,
    PickLine,
    QueryLine,
    RejectedLine,
    StreamLine,
)
from kvindex.app.tools.captures.activity import Activity
from kvindex.app.tools.captures.timeline import OpenCapture, Timeline
from kvindex.errors import CaptureError, QueryError
from kvindex.indexer.changes.detector import ChangeDetector
from kvindex.indexer.events.decode import decode_batch
from kvindex.indexer.events.topics import BAD_TOPIC, MAX_REMEMBERED_TOPICS, Origin, read_topic
from kvindex.indexer.events.types import Cleared, Event, Rejection, Removed, Stored
from kvindex.indexer.explaining.explainer import explain_in_memory
from kvindex.indexer.index.ledger.records import IMPLIED
from kvindex.indexer.index.ledger.tables import Holder
from kvindex.indexer.index.local import LocalIndex, Message
from kvindex.indexer.index.status import PodStatus
from kvindex.indexer.index.stream import Contact, Stream, StreamName
from kvindex.indexer.ingest.sources import UNNAMED_MODEL
from kvindex.indexer.scoring.names import find_target, match_names
from kvindex.indexer.scoring.scorer import Scorer
from kvindex.indexer.scoring.types import Caveat, Query, bypasses_cache
from kvindex.indexer.settings import IndexSettings

_WAITING_BYTES = 262_144

_KEYS_A_LOOKUP = 65_536
MAX_EXPLAINED = 100


class MismatchCause(msgspec.Struct, frozen=True):
    """Why a prediction differs from the engine's recorded answer."""

    hint: str | None
    """What the size of the difference suggests."""
    code: str | None = None
    message: str | None = None
    """Why our match ends where it does, as `/v1/explain` says it."""


@dataclass(slots=True)
class _Churn:
    """A stream's blocks as they were announced: each copy, tier and attention group counts."""

    stored: int = 0
    removed: int = 0
    clears: int = 0

    def count(self, events: list[Event]) -> None:
        for event in events:
            if isinstance(event, Stored):
                self.stored += len(event.hashes)
            elif isinstance(event, Removed):
                self.removed += len(event.hashes)
            elif isinstance(event, Cleared):
                self.clears += 1


class PodSummary(PodStatus, frozen=True, kw_only=True):
    """What a pod holds at the end of a replay, and what it went through."""

    messages: int
    stored_blocks: int
    removed_blocks: int
    clears: int
    rejected_by_reason: dict[str, int]
    duplicated_blocks: int
    """Those of `blocks` that another pod or rank holds too."""


class CheckedQuery(msgspec.Struct, frozen=True):
    """Our answer to one recorded query, beside the engine's. The first mismatches have a cause."""

    file: str
    line: int
    pod: str
    engine_tokens: int
    predicted_tokens: int
    warnings: list[Caveat]
    cause: MismatchCause | None = None


class Replay:
    """An index that is rebuilt from captures. It applies several messages at a time, as the service does."""

    def __init__(self, captures: Sequence[Path] | Timeline, settings: IndexSettings | None = None) -> None:
        """Open the captures. A model's settings in `settings` take the place of those in the captures."""
        self.timeline = captures if isinstance(captures, Timeline) else Timeline(captures)
        settings = settings or IndexSettings()
        recorded = {settings.canonical(name): own for name, own in self.timeline.model_settings().items()}
        self.index = LocalIndex(replace(settings, models={**recorded, **settings.models}))
        self._churn: defaultdict[StreamName, _Churn] = defaultdict(_Churn)
        self.activity = Activity()
        self.detector = ChangeDetector(self.index)
        self._waiting: dict[str, tuple[Origin, deque[list[bytes]]]] = {}
        """By pod. Only messages whose order among other pods' cannot matter wait here."""
        self._waiting_bytes = 0
        self._scorer = Scorer(self.index.settings)
        self._num_explained = 0

    def run(self, until: float = math.inf, *, compare: bool = True) -> Iterator[CheckedQuery]:
        """Apply every record up to that time, and answer each query from the state at its moment."""
        time = next_second = -math.inf
        for time, source, line, record in self.timeline.entries(until):
            if time >= next_second:  # The timeline and the changes go by the second.
                self._advance(time)
                next_second = time // 1 + 1
            if isinstance(record, MessageLine):
                self._take(record)
            elif isinstance(record, PickLine):
                sender = self._sender(record.model, record.pod, record.dp_rank)
                self.activity.count_pick(sender, record.prompt_tokens, record.cached_tokens)
            elif isinstance(record, QueryLine):
                if compare:
                    self._settle()
                    yield self._compare(source, line, record)
                model = record.request.model or source.meta.model
                sender = self._sender(model, record.pod, record.dp_rank or 0)
                self.activity.count_query(sender, len(record.token_ids), record.cached_tokens)
            else:
                self._settle()
                self._note(record)
        if time > -math.inf:
            self._advance(time)

    def summaries(self) -> list[PodSummary]:
        everyone = sum(map(_slots, self.index.streams()))
        return [self._summary(stream, everyone - _slots(stream)) for stream in self.index.streams()]

    def _summary(self, stream: Stream, others: int) -> PodSummary:
        churn = self._churn[stream.name]
        return PodSummary(
            **msgspec.structs.asdict(stream.status()),
            messages=stream.history.messages,
            stored_blocks=churn.stored,
            removed_blocks=churn.removed,
            clears=churn.clears,
            rejected_by_reason=dict(stream.history.rejected),
            duplicated_blocks=sum(_num_shared(self.index, holder, others) for holder in _holders(stream)),
        )

    def _advance(self, time: float) -> None:
        self._settle()
        self.activity.advance(time)
        self.detector.advance(time)

    def _sender(self, model: str | None, pod: str, rank: int) -> tuple[str, str, int]:
        """Name a request's model and pod as their events do. It may have asked for an adapter."""
        if stream := self.index.find(pod, rank):
            return stream.model, pod, rank
        settings, name = self.index.settings, model or UNNAMED_MODEL
        return settings.canonical(settings.adapters.get(name, name)), pod, rank

    def _count(self, stream: Stream, events: list[Event]) -> None:
        self._churn[stream.name].count(events)
        self.activity.count_events(stream, events)
        self.detector.observe(stream, events)

    def _take(self, line: MessageLine) -> None:
        origin = _origin(line.topic, line.pod, line.model, line.default_rank)
        if origin is None:
            self.index.reject_stray(BAD_TOPIC)
            return
        frames, waiting = [b"", line.seq.to_bytes(8), line.payload], self._waiting.get(origin.pod)
        if waiting is None:
            streams = self.index.streams_of(origin.pod)
            if streams and all(stream.can_merge_batches for stream in streams):
                waiting = self._waiting[origin.pod] = origin, deque()
        if waiting is None or waiting[0] is not origin:
            self._settle()
            self._apply(origin, deque([frames]))
            return
        waiting[1].append(frames)
        self._waiting_bytes += len(line.payload)
        if self._waiting_bytes > _WAITING_BYTES:
            self._settle()

    def _settle(self) -> None:
        """Apply the messages that wait, as must be done before anything else uses the index."""
        for origin, queue in self._waiting.values():
            self._apply(origin, queue)
        self._waiting.clear()
        self._waiting_bytes = 0

    def _apply(self, origin: Origin, queue: deque[list[bytes]]) -> None:
        index = self.index
        while queue:
            _, number, payload = queue.popleft()
            if isinstance(batch := decode_batch(payload, origin.rank), Rejection):
                index.reject(origin, batch, int.from_bytes(number))
                continue
            events = index.apply(Message(origin, int.from_bytes(number), batch, payload))
            if stream := index.find(origin.pod, batch.rank):
                stream.set_contact(Contact.HEARD)
                if queue and stream.origin is origin:
                    events = events + index.apply_following(stream, queue)
                self._count(stream, events)

    def _note(self, record: StreamLine | RejectedLine | DroppedLine) -> None:
        index = self.index
        if isinstance(record, StreamLine):
            if stream := index.find(record.pod, record.dp_rank or 0):
                stream.set_contact(Contact.HEARD if record.event == "up" else Contact.DOWN)
        elif isinstance(record, RejectedLine):
            rejection = Rejection(record.reason, f"a message that the recorder refused ({record.reason})")
            if origin := _origin("", record.pod, record.model, record.default_rank):
                index.reject(origin, rejection, record.seq)
            else:
                index.reject_stray(rejection)
        elif (stream := index.find(record.pod, record.dp_rank)) and (
            origin := read_topic("", record.pod, record.model)
        ):
            index.restart(stream, origin.model)
            self._count(stream, [])
        else:
            index.forget(record.pod, record.dp_rank)
            self._churn.pop((record.pod, record.dp_rank), None)
            self.activity.forget((record.pod, record.dp_rank))

    def _compare(self, source: OpenCapture, line: int, record: QueryLine) -> CheckedQuery:
        request, rank = record.request, record.dp_rank or 0
        try:
            query = Query(
                find_target(self.index, request.model or source.meta.model, request.lora),
                array("I", record.token_ids),
                salt=request.cache_salt,
                media=request.mm_items or (),
                pods=[record.pod],
                bypasses_cache=bypasses_cache(request.prompt_logprobs, request.echo, request.logprobs),
            )
            ranking = self._scorer.rank(self.index, query)
        except QueryError as error:
            raise CaptureError(f"{source.path}, line {line}: {error}") from None
        predicted = next((row.cached_tokens for row in ranking.pods if row.dp_rank == rank), 0)
        cause = None
        if predicted != record.cached_tokens and self._num_explained < MAX_EXPLAINED:
            self._num_explained += 1
            cause = self._find_cause(query, record, predicted, is_certain=not ranking.warnings)
        return CheckedQuery(
            str(source.path), line, record.pod, record.cached_tokens, predicted, ranking.warnings, cause
        )

    def _find_cause(self, query: Query, record: QueryLine, predicted: int, is_certain: bool) -> MismatchCause:
        """Explain a mismatch. `is_certain` says that the prediction came with no warning."""
        index, rank = self.index, record.dp_rank or 0
        pod = match_names([record.pod], {stream.pod for stream in index.streams()}).get(record.pod)
        stream = index.find(pod, rank) if pod else None
        if stream is None:
            return MismatchCause("no message of this pod and rank stands before the query")
        is_unexplained = is_certain or predicted > record.cached_tokens  # A gap seldom raises a score.
        hint = _hint(index, stream, predicted, record.cached_tokens) if is_unexplained else None
        row = next((row for row in explain_in_memory(index, query) if row.dp_rank == rank), None)
        return MismatchCause(hint, row.cause, row.message) if row else MismatchCause(hint)


@lru_cache(MAX_REMEMBERED_TOPICS)
def _origin(topic: str, pod: str | None, model: str | None, rank: int | None) -> Origin | None:
    origin = read_topic(topic, pod, model)
    return origin._replace(rank=rank) if origin and rank else origin


def _hint(index: LocalIndex, stream: Stream, predicted: int, engine: int) -> str:
    settings, layout, excess = index.settings.of_model(stream.model), stream.layout, predicted - engine
    block, flag = layout.alignment if layout else 0, f"--model-setting {stream.model}:"
    if excess == block and not settings.eagle_drop:
        return f"one block too many: if it is always so, try {flag}eagle_drop=true"
    if excess == -block and settings.eagle_drop:
        return f"one block too few: if it is always so, try {flag}eagle_drop=false"
    if layout and layout.offloads and not settings.offload_chunk_tokens:
        return f"the engine may offload chunks of several blocks: try {flag}offload_chunk_tokens=N"
    if excess < 0:
        return "the engine had more: a message may stand after the query, or its salt or adapter be left out"
    less = "the engine had less: an eviction or reset may be unpublished, or the query's salt left out"
    return (
        less if settings.full_reports else f"{less}; if requests ask for reports, try {flag}full_reports=true"
    )


def _holders(stream: Stream) -> list[Holder]:
    return [holder for holder in stream.ledger.tables.holders.values() if holder.place != IMPLIED]


def _slots(stream: Stream) -> int:
    return sum(1 << holder.slot for holder in _holders(stream))


def _num_shared(index: LocalIndex, holder: Holder, others: int) -> int:
    """Count the holder's blocks that others hold too. An orphan's key is 0, which nobody holds."""
    keys = holder.blocks.dump()[1]
    return sum(
        length
        for start in range(0, len(keys) if others else 0, _KEYS_A_LOOKUP)
        for length, holders in index.table.runs(keys[start : start + _KEYS_A_LOOKUP])
        if holders & others
    )
