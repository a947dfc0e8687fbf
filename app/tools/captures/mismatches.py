"""Finds out why a prediction differs from the engine's recorded answer."""

import msgspec

from kvindex.app.tools.captures.capture import QueryLine
from kvindex.indexer.explaining.explainer import explain_in_memory
from kvindex.indexer.index.local import LocalIndex
from kvindex.indexer.index.stream import Stream
from kvindex.indexer.scoring.names import match_names
from kvindex.indexer.scoring.types import Query


class MismatchCause(msgspec.Struct, frozen=True):
    """Why a prediction differs from the engine's recorded answer."""

    hint: str | None
    """What the size of the difference suggests."""
    code: str | None = None
    message: str | None = None
    """Why our match ends where it does, as `/v1/explain` says it."""


def find_cause(
    index: LocalIndex, query: Query, record: QueryLine, predicted: int, *, is_certain: bool
) -> MismatchCause:
    """Explain a mismatch. `is_certain` says that the prediction came with no warning. Changes nothing."""
    rank = record.dp_rank or 0
    pod = match_names([record.pod], {stream.pod for stream in index.streams()}).get(record.pod)
    stream = index.find(pod, rank) if pod else None
    if stream is None:
        return MismatchCause("no message of this pod and rank stands before the query")
    is_unexplained = is_certain or predicted > record.cached_tokens  # A gap seldom raises a score.
    hint = _hint(index, stream, predicted, record.cached_tokens) if is_unexplained else None
    row = next((row for row in explain_in_memory(index, query) if row.dp_rank == rank), None)
    return MismatchCause(hint, row.cause, row.message) if row else MismatchCause(hint)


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
