"""The credit for claims, which a ranking shows beside what the pods hold."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from kvindex.indexer.index.doubts import Doubt, DoubtKind
from kvindex.indexer.index.pods import PodTable, StreamInfo
from kvindex.indexer.index.status import State
from kvindex.indexer.index.stream import StreamName
from kvindex.indexer.routing.claims import STEP, ClaimBook
from kvindex.indexer.scoring.caveats import request_doubts
from kvindex.indexer.scoring.names import find_candidates
from kvindex.indexer.scoring.types import PodScore, Query

_UNWRITTEN = Doubt(DoubtKind.UNWRITTEN)


class Candidate(NamedTuple):
    """A row of a ranking, and the stream that it stands for."""

    row: PodScore
    name: StreamName
    """The stream's own, however the caller spells it. The caller's if the pod has sent nothing."""
    is_abandoned: bool = False
    """Whether no writer follows it any more, so that it may be gone."""


def credit(
    book: ClaimBook, table: PodTable, query: Query, prefix_keys: bytes, rows: Sequence[PodScore]
) -> list[Candidate]:
    """The rows with their `claimed_tokens`, best first. With no `pods`, a claim alone earns a row too."""
    streams = _streams_of(table, query)
    listed = {(row.pod, row.dp_rank): row for row in rows}
    if query.pods is None or query.skips_zeros:
        claimed_names = [name for name, each in streams.items() if (each.pod, each.rank) in book.by_stream]
        listed |= {name: _zeros(name, streams[name], query) for name in claimed_names if name not in listed}
    candidates = []
    for spelt, row in listed.items():
        stream = streams.get(spelt)
        name = (stream.pod, stream.rank) if stream else spelt
        claimed = book.by_stream.get(name)
        if claimed and prefix_keys and row.state is not State.DOWN:
            reach = _reusable(claimed.reach(prefix_keys, row.cached_tokens), stream, len(query.tokens or ()))
            if reach > row.cached_tokens:
                row = replace(row, claimed_tokens=reach - row.cached_tokens)
        if row.cached_tokens or row.claimed_tokens or query.pods is not None:
            candidates.append(Candidate(row, name, bool(stream and _UNWRITTEN in stream.doubts)))
    return sorted(candidates, key=lambda c: (-c.row.score, -c.row.claimed_tokens, c.row.pod, c.row.dp_rank))


def _streams_of(table: PodTable, query: Query) -> dict[StreamName, StreamInfo]:
    if query.pods is None:
        return {(stream.pod, stream.rank): stream for stream in table.streams}
    return {(name, stream.rank): stream for name, stream in find_candidates(table, query.pods)[0]}


def _zeros(name: StreamName, stream: StreamInfo, query: Query) -> PodScore:
    has_doubts = stream.doubts or request_doubts(stream, query, 0)
    return PodScore(*name, 0.0, 0, {}, stream.state, not has_doubts)


def _reusable(tokens: int, stream: StreamInfo | None, prompt_tokens: int) -> int:
    """Whole blocks, and never the prompt's last token."""
    if stream and stream.layout:
        return stream.layout.reusable(tokens, prompt_tokens)
    return min(tokens, prompt_tokens - 1) // STEP * STEP
