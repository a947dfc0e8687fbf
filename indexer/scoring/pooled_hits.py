"""Stores such as Mooncake's, in which each pod announces what it writes and reads what any has written."""

from collections.abc import Sequence

from kvindex.indexer.buffers import Edges
from kvindex.indexer.index.doubts import Doubt, DoubtKind
from kvindex.indexer.index.pods import Pool, StreamInfo
from kvindex.indexer.scoring.shared_hits import Worth, unproven_reader, with_doubts
from kvindex.indexer.scoring.spans import Spans


def share_edges(pools: Sequence[Pool], edges: Edges) -> Edges:
    """Give each holder of a pool what any of them has, so that its pod's own rule counts it."""
    for pool in pools:
        if pool.is_common and (held := _held_by_any(pool, edges)):
            edges = [(position, others) for position, holders in edges if (others := holders & ~pool.holders)]
            edges += [(position, pool.holders) for position in held]
    return edges


def _held_by_any(pool: Pool, edges: Edges) -> Spans:
    """A pool's holders have one chunk size and key style, so their edges are in order among themselves."""
    spans, holding = [], 0
    for position, holders in edges:
        before, holding = holding, holding ^ holders & pool.holders
        if bool(before) != bool(holding):
            spans.append(position)
    return spans


def add_pool_doubts(
    pool: Pool, lossy: set[StreamInfo], edges: Edges, hits: dict[StreamInfo, Worth], num_tokens: int
) -> None:
    """Doubt the hits that the pool could lengthen, if it may hold more than we know or have more readers."""
    held = _held_by_any(pool, edges)
    is_whole = not pool.is_common or (pool.is_whole and pool.members.isdisjoint(lossy))
    if is_whole and not held:
        return
    incomplete, unproven = Doubt(DoubtKind.POOL_INCOMPLETE, repr(pool.tier)), unproven_reader(pool.tier)
    for stream, worth in hits.items():
        layout, cached = stream.layout or pool.layout, worth[1]
        if layout.groups and (layout.style, layout.alignment) != (pool.layout.style, pool.layout.alignment):
            continue
        if layout.reusable(num_tokens, num_tokens) <= cached:
            continue
        if pool.is_common and stream in pool.members:
            if not is_whole:
                hits[stream] = with_doubts(worth, (incomplete,))
        elif held and held[-1] > cached:  # A store may name only the last block of each chunk.
            hits[stream] = with_doubts(worth, (unproven,))
