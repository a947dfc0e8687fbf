"""The engines' own rule for how many of a prompt's tokens they reuse."""

from collections import ChainMap
from collections.abc import Mapping, MutableMapping
from typing import TypeAlias

from kvindex.indexer.index.doubts import Doubt, DoubtKind
from kvindex.indexer.index.layout import Attention, Layout
from kvindex.indexer.scoring.gpu_rule import longest_hit
from kvindex.indexer.scoring.spans import Spans, total_length, union
from kvindex.indexer.scoring.tier_rules import lengthen

Hit: TypeAlias = tuple[int, dict[str, int], tuple[Doubt, ...]]
"""The tokens that a pod would reuse, in all and by tier, and why that may be wrong."""


def find_hit(
    layout: Layout, spans: MutableMapping[int, Spans], num_tokens: int, weights: Mapping[str, float]
) -> Hit:
    """Find what an engine would reuse. `weights` says which tier is best, for blocks that several hold."""
    limit = num_tokens - layout.uncacheable_tail
    limit = max(0, limit - limit % layout.alignment)
    groups = layout.groups
    doubts: tuple[Doubt, ...] = ()
    if layout.implied is not None and layout.implied in spans:
        prefix = [0, spans[layout.implied][-1]]
        whole = {g.slot: union([prefix, spans.get(g.slot, [])]) for g in groups if g.lookback is None}
        spans = ChainMap(whole, spans)
    if len(groups) == 1 and groups[0].lookback is None and not layout.drops_last_block:
        held = spans.get(groups[0].slot)
        on_gpu = min(held[1], limit) if held and not held[0] else 0
    else:
        holdings = [(group, reach, spans.get(group.slot, [])) for group, reach in layout.attention]
        on_gpu = longest_hit(holdings, limit, layout.alignment, layout.drops_last_block)
        if layout.lacks_attention_chunk and _attention_chunk_matters(layout, spans, on_gpu, limit):
            doubts = (Doubt(DoubtKind.UNKNOWN_ATTENTION_CHUNK),)
    if layout.offloads:
        end, of_tiers = lengthen(layout, spans, on_gpu, num_tokens)
        doubts += of_tiers
        if end > on_gpu:
            return end, _split_by_tier(layout, spans, on_gpu, end, limit, weights), doubts
    return on_gpu, {"gpu": on_gpu} if on_gpu else {}, doubts


def _attention_chunk_matters(layout: Layout, spans: Mapping[int, Spans], on_gpu: int, limit: int) -> bool:
    """Tell whether the other groups allow a longer hit, as a chunk might begin just where that ends."""
    others = [
        (group, reach, spans.get(group.slot, []))
        for group, reach in layout.attention
        if reach.attention is not Attention.CHUNKED
    ]
    return (longest_hit(others, limit, layout.alignment, False) if others else limit) > on_gpu


def _split_by_tier(
    layout: Layout,
    spans: Mapping[int, Spans],
    on_gpu: int,
    end: int,
    gpu_limit: int,
    weights: Mapping[str, float],
) -> dict[str, int]:
    """Credit each token past the GPU hit to the best tier that holds it."""
    offloads = sorted(layout.offloads, key=lambda offload: -weights[offload.tier])
    sources = [(offload.tier, spans.get(offload.slot, []), end) for offload in offloads]
    if len(layout.groups) == 1 and not layout.drops_last_block:
        sources.insert(0, ("gpu", spans.get(layout.groups[0].slot, []), min(end, gpu_limit)))
    tiers = {"gpu": on_gpu}
    covered = [0, on_gpu]
    for tier, held, stop in sources:
        wider = union([covered, [min(edge, stop) for edge in held]])
        if gained := total_length(wider) - total_length(covered):
            tiers[tier] = tiers.get(tier, 0) + gained
        covered = wider
    # A window group needs no early blocks, so a hybrid hit can have tokens that no offload tier holds.
    tiers["gpu"] += end - total_length(covered)
    return {tier: tokens for tier, tokens in tiers.items() if tokens}
