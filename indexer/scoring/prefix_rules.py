"""Plain prefix lengths, as other indexers report them.

Unlike the engines' rule, these count a prompt's last token, and look only at full attention if there is any.
They differ from each other where a lower tier bridges a hole:

    tokens   0    16   32   48
    gpu      #####     #####         on any tier: gpu 32, cpu 16
    cpu           #####              tier by tier: gpu 16, cpu 16
"""

from collections.abc import Iterator, Mapping, MutableMapping

from kvindex.indexer.index.layout import Layout
from kvindex.indexer.scoring.hit_rule import Hit
from kvindex.indexer.scoring.spans import Spans, end_of_span_at, total_length, union

LOWEST_TIER = "disk"
"""Tier by tier, it stands for all but gpu and cpu."""


def prefix_on_any_tier(
    layout: Layout, spans: MutableMapping[int, Spans], num_tokens: int, weights: Mapping[str, float]
) -> Hit:
    """The prefix ends at the first block that no tier holds. Each block counts for its best tier."""
    return _shortest([_on_any_tier(held, weights) for held in _held_by_tier(layout, spans)])


def prefix_tier_by_tier(
    layout: Layout, spans: MutableMapping[int, Spans], num_tokens: int, weights: Mapping[str, float]
) -> Hit:
    """The prefix on the GPU, then as far as the CPU continues it, and then as far as other tiers do."""
    return _shortest([_tier_by_tier(held) for held in _held_by_tier(layout, spans)])


def _shortest(hits: list[Hit]) -> Hit:
    return min(hits, key=lambda hit: hit[0], default=(0, {}, ()))


def _held_by_tier(layout: Layout, spans: Mapping[int, Spans]) -> Iterator[dict[str, Spans]]:
    """Yield each tier's spans, once for each attention group that counts."""
    full = {group.number: group.slot for group in layout.groups if group.lookback is None}
    slots = full or {group.number: group.slot for group in layout.groups}
    for number in slots or {offload.number for offload in layout.offloads}:
        held = {"gpu": spans.get(slots[number], []) if slots else []}
        if layout.implied is not None and layout.implied in spans:
            held["gpu"] = union([held["gpu"], [0, spans[layout.implied][-1]]])
        for offload in layout.offloads:
            if offload.number == number and offload.slot in spans:
                held[offload.tier] = union([held.get(offload.tier, []), spans[offload.slot]])
        yield held


def _on_any_tier(held: Mapping[str, Spans], weights: Mapping[str, float]) -> Hit:
    end = end_of_span_at(union(held.values()), 0)
    tiers = {}
    covered: Spans = []
    for tier in sorted(held, key=lambda tier: -weights[tier]):
        wider = union([covered, [min(edge, end) for edge in held[tier]]])
        if gained := total_length(wider) - total_length(covered):
            tiers[tier] = gained
        covered = wider
    return end, tiers, ()


def _tier_by_tier(held: dict[str, Spans]) -> Hit:
    tiers, end = {}, 0
    for tier in ("gpu", "cpu", LOWEST_TIER):
        stretches = union(held.values()) if tier == LOWEST_TIER else held.pop(tier, [])
        if (further := end_of_span_at(stretches, end)) > end:
            tiers[tier], end = further - end, further
    return end, tiers, ()
