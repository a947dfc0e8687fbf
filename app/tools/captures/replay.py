"""Rebuilding an index from captures, and comparing its answers with the engine's."""

import math
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from kvindex.app.tools.captures.capture import DroppedLine, MessageLine, QueryLine, RejectedLine, StreamLine
from kvindex.app.tools.captures.intake import Intake
from kvindex.app.tools.captures.mismatches import MismatchCause, find_cause
from kvindex.app.tools.captures.summary import PodSummary, summarize
from kvindex.app.tools.captures.timeline import OpenCapture, Timeline
from kvindex.errors import CaptureError, QueryError
from kvindex.indexer.events.topics import read_topic
from kvindex.indexer.events.types import Rejection
from kvindex.indexer.index.local import LocalIndex
from kvindex.indexer.index.stream import Contact
from kvindex.indexer.scoring.names import find_target
from kvindex.indexer.scoring.scorer import Scorer
from kvindex.indexer.scoring.types import Caveat, Query, bypasses_cache
from kvindex.indexer.settings import IndexSettings

MAX_EXPLAINED = 100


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
    def __init__(self, captures: Sequence[Path] | Timeline, settings: IndexSettings | None = None) -> None:
        """A model's settings in `settings` take the place of those in the captures."""
        self.timeline = captures if isinstance(captures, Timeline) else Timeline(captures)
        settings = settings or IndexSettings()
        recorded = {settings.canonical(name): own for name, own in self.timeline.model_settings().items()}
        self.index = LocalIndex(replace(settings, models={**recorded, **settings.models}))
        self._intake = Intake(self.index)
        self._scorer = Scorer(self.index.settings)
        self._num_explained = 0

    def run(self, until: float = math.inf, *, compare: bool = True) -> Iterator[CheckedQuery]:
        """Apply every record up to that time, and answer each query from the state at its moment."""
        intake = self._intake
        for _, source, line, record in self.timeline.entries(until):
            if isinstance(record, MessageLine):
                intake.take(record)
            elif not isinstance(record, QueryLine):
                intake.settle()
                self._note(record)
            elif compare:
                intake.settle()
                yield self._compare(source, line, record)
        intake.settle()

    def summaries(self) -> list[PodSummary]:
        return summarize(self.index, self._intake.churn)

    def _note(self, record: StreamLine | RejectedLine | DroppedLine) -> None:
        index = self.index
        if isinstance(record, StreamLine):
            if stream := index.find(record.pod, record.dp_rank or 0):
                stream.set_contact(Contact.HEARD if record.event == "up" else Contact.DOWN)
        elif isinstance(record, RejectedLine):
            rejection = Rejection(record.reason, f"a message that the recorder refused ({record.reason})")
            if origin := read_topic("", record.pod, record.model):
                index.reject(origin, rejection, record.seq)
            else:
                index.reject_stray(rejection)
        elif (stream := index.find(record.pod, record.dp_rank)) and (
            origin := read_topic("", record.pod, record.model)
        ):
            index.restart(stream, origin.model)
        else:
            index.forget(record.pod, record.dp_rank)
            self._intake.churn.pop((record.pod, record.dp_rank), None)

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
            cause = find_cause(self.index, query, record, predicted, is_certain=not ranking.warnings)
        return CheckedQuery(
            str(source.path), line, record.pod, record.cached_tokens, predicted, ranking.warnings, cause
        )
