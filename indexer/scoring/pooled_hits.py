"""Stores such as Mooncake's, in which each pod announces what it writes and reads what any has written."""

from collections.abc import Sequence

from kvindex.indexer.index.doubts import Doubt, DoubtKind
from kvindex.indexer.index.pods import Pool, StreamInfo
from kvindex.indexer.index.status import State
from kvindex.indexer.scoring.shared_hits import NOTHING, Worth
from kvindex.indexer.scoring.spans import Spans, end_of_span_at, union


def share_spans(pools: Sequence[Pool], spans: dict[int, Spans]) -> None:
    """Give each holder of a pool what any of them has, so that its pod's own rule counts it."""
    for pool in pools:
        if held := [spans[slot] for slot in pool.slots if slot in spans]:
            spans.update(dict.fromkeys(pool.slots, union(held)))


def add_pool_doubts(
    pool: Pool,
    candidates: Sequence[tuple[str, StreamInfo]],
    spans: dict[int, Spans],
    hits: dict[StreamInfo, Worth],
    num_tokens: int,
) -> None:
    """Doubt the hits that the pool could lengthen, if it may hold more than we know or have more readers."""
    name, held = repr(pool.tier), spans.get(pool.slots[0], [])
    is_whole = pool.is_whole and all(each.state is State.LIVE and not each.restarts for each in pool.members)
    if is_whole and not held:
        return
    incomplete, unproven = Doubt(DoubtKind.POOL_INCOMPLETE, name), Doubt(DoubtKind.SHARED_READER, name)
    for _, stream in candidates:
        score, cached, tiers, doubts = hits.get(stream, NOTHING)
        layout = stream.layout
        if not layout or (layout.style, layout.alignment) != pool.form:
            continue
        if layout.reusable(num_tokens, num_tokens) <= cached:
            continue
        if stream in pool.members and not is_whole:
            hits[stream] = score, cached, tiers, (*doubts, incomplete)
        elif stream not in pool.members and end_of_span_at(held, cached) > cached:
            hits[stream] = score, cached, tiers, (*doubts, unproven)
