"""Rebuilding an index from captures, and comparing its answers with the engine's."""

import heapq
from array import array
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

import msgspec

from indexer.errors import CaptureError, QueryError, SettingError
from indexer.events.topics import read_topic
from indexer.fleet import Fleet
from indexer.offline.capture import Connection, Message, Meta, Record, RecordedQuery, read_capture
from indexer.scoring.names import find_target
from indexer.scoring.scorer import Scorer
from indexer.scoring.types import Caveat, Query, bypasses_cache
from indexer.settings import MODEL_SETTING_NAMES, IndexSettings, ModelSettings, parse_model_settings


class Comparison(msgspec.Struct, frozen=True):
    """Our answer to one recorded query, beside the engine's."""

    file: str
    line: int
    pod: str
    engine_tokens: int
    predicted_tokens: int
    warnings: list[Caveat]


class _Source:
    def __init__(self, path: Path) -> None:
        self.path = path
        records = read_capture(path)
        first = next(records)
        self.meta = first[1] if isinstance(first[1], Meta) else Meta()
        self._records = records if first[1] is self.meta else chain([first], records)

    def timed(self, use_start: bool) -> Iterator[tuple[float, "_Source", int, Record]]:
        start = (self.meta.started or 0.0) if use_start else 0.0
        for line, record in self._records:
            if not isinstance(record, Meta):
                yield start + record.t, self, line, record
            elif (record.model, record.settings) != (self.meta.model, self.meta.settings):
                raise CaptureError(f"{self.path}, line {line}: a second meta line names other settings")


class Replay:
    """Several files are merged by time: Unix time if all say when they started, else their own."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._sources = [_Source(path) for path in paths]
        self.fleet = Fleet(IndexSettings(models=_model_settings(self._sources)))
        self._scorer = Scorer(self.fleet.settings)

    def run(self) -> Iterator[Comparison]:
        """Apply every record, and answer each query from the state at its moment."""
        use_start = all(source.meta.started is not None for source in self._sources)
        merged = heapq.merge(*(source.timed(use_start) for source in self._sources), key=lambda item: item[0])
        for _, source, line, record in merged:
            if isinstance(record, Message):
                origin = read_topic(record.topic, record.pod, record.model)
                if message := self.fleet.receive(origin, record.seq, record.payload):
                    self.fleet.set_contact(message.origin.pod, message.batch.rank, "heard")
            elif isinstance(record, Connection):
                self.fleet.set_contact(
                    record.pod, record.dp_rank or 0, "heard" if record.event == "up" else "down"
                )
            elif isinstance(record, RecordedQuery):
                yield self._compare(source, line, record)

    def _compare(self, source: _Source, line: int, record: RecordedQuery) -> Comparison:
        request = record.request
        try:
            query = Query(
                find_target(self.fleet, request.model or source.meta.model, request.lora),
                array("I", record.token_ids),
                salt=request.cache_salt,
                media=request.mm_items or (),
                pods=[record.pod],
                bypasses_cache=bypasses_cache(request.prompt_logprobs, request.echo, request.logprobs),
            )
            ranking = self._scorer.rank(self.fleet, query)
        except QueryError as error:
            raise CaptureError(f"{source.path}, line {line}: {error}") from None
        predicted = next(
            (row.cached_tokens for row in ranking.pods if row.dp_rank == (record.dp_rank or 0)), 0
        )
        return Comparison(
            str(source.path), line, record.pod, record.cached_tokens, predicted, ranking.warnings
        )


def _model_settings(sources: Sequence[_Source]) -> dict[str, ModelSettings]:
    models: dict[str, ModelSettings] = {}
    for source in sources:
        model = source.meta.model
        values = {
            name: value for name, value in (source.meta.settings or {}).items() if name in MODEL_SETTING_NAMES
        }
        if values and not model:
            raise CaptureError(f"{source.path}: the meta line has settings but no model")
        try:
            settings = parse_model_settings(model or "", values)
        except SettingError as error:
            raise CaptureError(f"{source.path}: {error}") from None
        if model and models.setdefault(model, settings) != settings:
            raise CaptureError(f"{source.path}: its settings for {model!r} differ from an earlier file's")
    return models
