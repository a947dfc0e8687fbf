"""The credit for claims, which a ranking shows beside what the pods hold."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from kvindex.indexer.index.doubts import Doubt, DoubtKind
from kvindex.indexer.index.pods import PodTable, StreamInfo
from kvindex.indexer.index.status import State
from kvindex.indexer.index.stream import StreamName
from kvindex.indexer.routing.claims import STEP
from kvindex.indexer.routing.loads import LoadTable
from kvindex.indexer.routing.prefix_tree import Match
from kvindex.indexer.scoring.caveats import request_doubts
from kvindex.indexer.scoring.names import find_candidates
from kvindex.indexer.scoring.types import PodScore, Query

_UNWRITTEN = Doubt(DoubtKind.UNWRITTEN)
_RETURNED = Doubt(DoubtKind.RETURNED)


class Candidate(NamedTuple):
    """A row of a ranking, and the stream that it stands for."""

    row: PodScore
    name: StreamName
    """The stream's own, however the caller spells it. The caller's if the pod has sent nothing."""
    stream: StreamInfo | None

    @property
    def is_abandoned(self) -> bool:
        """Whether no writer follows it any more, so that it may be gone."""
        return self.stream is not None and _UNWRITTEN in self.stream.doubts


def is_down(row: PodScore, stream: StreamInfo | None) -> bool:
    """Whether a pod is down, and no engine that may be its own has connected since."""
    return row.state is State.DOWN and not (stream and _RETURNED in stream.doubts)


def promises(matches: Sequence[Match], loads: LoadTable) -> dict[StreamName, int]:
    """Return how much of a prompt each stream has claimed and not yet stored."""
    ends: dict[int, int] = {}
    for stretch, end in matches:
        ends |= dict.fromkeys(stretch.promised, end)
    return dict(zip(map(loads.names.__getitem__, ends), ends.values(), strict=True))


def credit(
    promised: Mapping[StreamName, int], table: PodTable, query: Query, rows: Sequence[PodScore]
) -> list[Candidate]:
    """The rows with their `claimed_tokens`, best first. With no `pods`, a claim alone earns a row too."""
    streams = _streams_of(table, query)
    listed = {(row.pod, row.dp_rank): row for row in rows}
    if query.pods is None or query.skips_zeros:
        claimed_names = [name for name, each in streams.items() if (each.pod, each.rank) in promised]
        listed |= {name: _zeros(name, streams[name], query) for name in claimed_names if name not in listed}
    candidates = []
    for spelt, row in listed.items():
        stream = streams.get(spelt)
        name = (stream.pod, stream.rank) if stream else spelt
        if name in promised and not is_down(row, stream):
            reach = _reusable(promised[name], stream, len(query.tokens or ()))
            if reach > row.cached_tokens:
                row = replace(row, claimed_tokens=reach - row.cached_tokens)
        if row.cached_tokens or row.claimed_tokens or query.pods is not None:
            candidates.append(Candidate(row, name, stream))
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
