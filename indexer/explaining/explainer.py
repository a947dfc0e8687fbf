"""The explainer, which finds for each pod the token at which a prompt's match ends, and why."""

from collections import defaultdict
from collections.abc import Generator
from dataclasses import replace as with_fields

from msgspec.structs import replace

from kvindex.indexer.buffers import Keys
from kvindex.indexer.explaining.gaps import Gap, probe, why_missing
from kvindex.indexer.explaining.rules import (
    MatchEnd,
    by_rule,
    held_anywhere,
    missing_block_size,
    unbroken_tokens,
)
from kvindex.indexer.explaining.types import Cause, Explanation, PodExplanation
from kvindex.indexer.index.layout import KeyStyle
from kvindex.indexer.index.local import LocalIndex
from kvindex.indexer.index.pods import PodTable, StreamInfo
from kvindex.indexer.index.status import State
from kvindex.indexer.index.stream import StreamName
from kvindex.indexer.index.view import IndexView
from kvindex.indexer.scoring.caveats import CACHE_BYPASSED
from kvindex.indexer.scoring.lookup import EVERY_HOLDER, Runs, Windows, find_edges, run_in_memory, spans_of
from kvindex.indexer.scoring.names import find_candidates
from kvindex.indexer.scoring.pooled_hits import share_edges
from kvindex.indexer.scoring.scorer import Scorer
from kvindex.indexer.scoring.spans import Spans
from kvindex.indexer.scoring.types import PodScore, Query

_NO_EVENTS = MatchEnd(Cause.NO_EVENTS, "The pod has announced no block of this model")
_DOWN = MatchEnd(Cause.POD_DOWN, "The engine is down or not ready, so its blocks get no credit")
_BYPASSED = MatchEnd(Cause.CACHE_BYPASSED, CACHE_BYPASSED.message.capitalize())


def explain_in_memory(index: LocalIndex, query: Query) -> list[PodExplanation]:
    """Explain for whoever holds a capture, and so every salt's prompts. A service must not use this."""
    return run_in_memory(explain(index, query, index, None, reveals_salts=True), index.table).pods


def explain(
    index: LocalIndex, query: Query, view: IndexView, windows: Windows | None, *, reveals_salts: bool = False
) -> Generator[list[Keys], list[Runs], Explanation]:
    """Explain from any store, in the manner of `Scorer.steps`. `index` has the streams that we apply."""
    model, tokens = query.target.model or "", query.tokens
    table = view.by_model.get(model) or PodTable()
    members = table.of_group(query.group)
    query = replace(query, pods=list(members.by_pod) if query.pods is None else query.pods)
    ranking = yield from Scorer(view.settings).steps(view, query, windows)
    streams = {(name, stream.rank): stream for name, stream in find_candidates(members, query.pods or ())[0]}
    reasons: dict[StreamName, MatchEnd] = {}
    if tokens is not None and streams:
        to_the_end = [with_fields(key_group, unbounded=EVERY_HOLDER) for key_group in table.key_groups]
        edges = yield from find_edges(to_the_end, query, tokens, windows)
        spans = spans_of(share_edges(table.pools, edges))
        gaps: defaultdict[KeyStyle, dict[StreamName, Gap]] = defaultdict(dict)
        for row in ranking.pods:
            name = row.pod, row.dp_rank
            found = _reason_or_gap(index, streams.get(name), row, query, spans)
            if isinstance(found, Gap):
                gaps[found.layout.style][name] = found
            else:
                reasons[name] = found
        for style, alike in gaps.items():
            yield from probe(list(alike.values()), style, query, tokens, reveals_salts)
            reasons |= {name: why_missing(gap, query) for name, gap in alike.items()}
    rows = [_explained(row, reasons.get((row.pod, row.dp_rank), _NO_EVENTS)) for row in ranking.pods]
    return Explanation(ranking.model, ranking.prompt_tokens, rows, ranking.warnings)


def _reason_or_gap(
    index: LocalIndex, stream: StreamInfo | None, row: PodScore, query: Query, spans: dict[int, Spans]
) -> MatchEnd | Gap:
    if stream and stream.state is State.DOWN:
        return _DOWN
    if query.bypasses_cache:
        return _BYPASSED
    if not stream or not (layout := stream.layout):
        return (
            MatchEnd(Cause.LOST_HISTORY, "; ".join(map(str, stream.doubts)).capitalize())
            if stream and stream.doubts and stream.state is not State.UNKNOWN
            else _NO_EVENTS
        )
    held = unbroken_tokens(layout, spans)
    if reason := by_rule(layout, row.cached_tokens, held, len(query.tokens or ())):
        return reason
    size = missing_block_size(layout, spans, held)
    end = (max(held, row.cached_tokens) // size + 1) * size
    later = [edge for group in layout.groups for edge in held_anywhere(layout, spans, group.number)]
    own = index.find(stream.pod, stream.rank)
    evictions = own.ledger.tables.evictions if own else None
    return Gap(stream, layout, end - size, end, max(later, default=0) > end, evictions)


def _explained(row: PodScore, reason: MatchEnd) -> PodExplanation:
    cached = row.cached_tokens
    return PodExplanation(
        row.pod, row.dp_rank, row.score, cached, row.tiers, row.state, row.exact, cached, *reason
    )
