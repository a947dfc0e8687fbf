"""Stores such as Mooncake's, in which each pod announces what it writes and reads what any has written."""

from collections.abc import Sequence

from kvindex.indexer.index.doubts import Doubt, DoubtKind
from kvindex.indexer.index.pods import Pool, StreamInfo
from kvindex.indexer.index.status import State
from kvindex.indexer.scoring.shared_hits import NOTHING, Worth, unproven_reader, with_doubts
from kvindex.indexer.scoring.spans import Spans, union


def share_spans(pools: Sequence[Pool], spans: dict[int, Spans]) -> None:
    """Give each holder of a pool what any of them has, so that its pod's own rule counts it."""
    for pool in pools:
        if pool.is_common and (held := [spans[slot] for slot in pool.slots if slot in spans]):
            spans.update(dict.fromkeys(pool.slots, union(held)))


def add_pool_doubts(
    pool: Pool,
    candidates: Sequence[tuple[str, StreamInfo]],
    spans: dict[int, Spans],
    hits: dict[StreamInfo, Worth],
    num_tokens: int,
) -> None:
    """Doubt the hits that the pool could lengthen, if it may hold more than we know or have more readers."""
    slots = pool.slots[:1] if pool.is_common else pool.slots
    held = union(spans[slot] for slot in slots if slot in spans)
    is_whole = not pool.is_common or (pool.is_whole and all(map(_is_heard_whole, pool.members)))
    if is_whole and not held:
        return
    incomplete, unproven = Doubt(DoubtKind.POOL_INCOMPLETE, repr(pool.tier)), unproven_reader(pool.tier)
    for _, stream in candidates:
        worth, layout = hits.get(stream, NOTHING), stream.layout or pool.layout
        cached = worth[1]
        if layout.groups and (layout.style, layout.alignment) != (pool.layout.style, pool.layout.alignment):
            continue
        if layout.reusable(num_tokens, num_tokens) <= cached:
            continue
        if pool.is_common and stream in pool.members:
            if not is_whole:
                hits[stream] = with_doubts(worth, (incomplete,))
        elif held and held[-1] > cached:  # A store may name only the last block of each chunk.
            hits[stream] = with_doubts(worth, (unproven,))


def _is_heard_whole(stream: StreamInfo) -> bool:
    return stream.state is State.LIVE and not stream.restarts
