"""The engines' own rule for how many of a prompt's tokens they reuse."""

from bisect import bisect_right
from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from math import lcm
from typing import NamedTuple

from kvindex.indexer.index.doubts import Doubt, DoubtKind
from kvindex.indexer.index.layout import Group, Layout
from kvindex.indexer.scoring.spans import Spans, end_of_span_at, total_length, union


class Hit(NamedTuple):
    """The tokens that a pod would reuse, in all and by tier."""

    tokens: int
    tiers: dict[str, int]
    doubts: tuple[Doubt, ...] = ()


def find_hit(
    layout: Layout, spans: MutableMapping[int, Spans], num_tokens: int, weights: Mapping[str, float]
) -> Hit:
    """Find what an engine would reuse. `weights` says which tier is best, for blocks that several hold."""
    limit = num_tokens - layout.uncacheable_tail
    limit = max(0, limit - limit % layout.alignment)
    groups = layout.groups
    if layout.implied is not None and layout.implied in spans:
        prefix = [0, spans[layout.implied][-1]]
        whole = {g.slot: union([prefix, spans.get(g.slot, [])]) for g in groups if g.lookback is None}
        spans = ChainMap(whole, spans)
    if len(groups) == 1 and groups[0].lookback is None and not layout.drops_last_block:
        held = spans.get(groups[0].slot)
        on_gpu = min(held[1], limit) if held and not held[0] else 0
    else:
        held_by_group = [(group, spans.get(group.slot, [])) for group in groups]
        on_gpu = _longest_hit(held_by_group, limit, layout.alignment, layout.drops_last_block)
    if layout.offloads and (end := _offloaded_end(layout, spans, on_gpu, num_tokens)) > on_gpu:
        return _split_by_tier(layout, spans, on_gpu, end, limit, weights)
    return Hit(on_gpu, {"gpu": on_gpu} if on_gpu else {})


def _longest_hit(groups: Sequence[tuple[Group, Spans]], limit: int, alignment: int, drop_last: bool) -> int:
    """The longest aligned length that suits every group at once.

    That is not the least of each group's own longest. Here full attention allows 64 and the window,
    which needs the 32 tokens before the end, allows 96. Only at 32 do they agree:

        tokens   0    16   32   48   64   80   96
        full     ####################
        window   ##########          ##########
    """
    length = limit - limit % alignment if groups else 0
    extra = alignment if drop_last else 0
    while length > 0:
        shorter = length
        for group, held in groups:
            shorter = _longest_for(held, group.lookback, shorter, alignment, extra)
        if shorter == length:
            break
        length = shorter
    return max(0, length - extra)


def _longest_for(held: Spans, lookback: int | None, limit: int, alignment: int, extra: int) -> int:
    last = 0 if lookback is None else (bisect_right(held, limit) - 1) // 2 * 2
    for i in range(last, -1, -2) if held else ():
        start, end = held[i], min(held[i + 1], limit)
        end -= end % alignment
        if end > start and (start == 0 or (lookback is not None and end - start >= lookback + extra)):
            return end
    return 0


def _offloaded_end(layout: Layout, spans: Mapping[int, Spans], on_gpu: int, num_tokens: int) -> int:
    """Follow whole chunks from the one in which the GPU hit ends. Less than a chunk is not worth loading."""
    offloads = layout.offloads
    chunk_size = min(offload.chunk_size for offload in offloads)
    if len(layout.groups) > 1 or any(group.lookback is not None for group in layout.groups):
        anywhere = []
        for group in layout.groups:
            slots = [group.slot, *(offload.slot for offload in offloads if offload.number == group.number)]
            anywhere.append((group, union(spans.get(slot, []) for slot in slots)))
        end = _longest_hit(anywhere, num_tokens - 1, lcm(layout.alignment, chunk_size), False)
    else:
        end = end_of_span_at(union(spans.get(offload.slot, []) for offload in offloads), on_gpu)
        # vLLM reports a whole offloaded prompt as cached, although it computes the last token again.
        if not any(offload.known_rule for offload in offloads):
            limit = num_tokens - layout.uncacheable_tail
            end = min(end, limit - limit % chunk_size)
    if layout.drops_last_block:
        end -= chunk_size
    return end if end - on_gpu >= chunk_size else on_gpu


def _split_by_tier(
    layout: Layout,
    spans: Mapping[int, Spans],
    on_gpu: int,
    end: int,
    gpu_limit: int,
    weights: Mapping[str, float],
) -> Hit:
    """Credit each token past the GPU hit to the best tier that holds it."""
    offloads = sorted(layout.offloads, key=lambda offload: -weights[offload.tier])
    sources = [(offload.tier, spans.get(offload.slot, []), end, offload.known_rule) for offload in offloads]
    if len(layout.groups) == 1 and not layout.drops_last_block:
        sources.insert(0, ("gpu", spans.get(layout.groups[0].slot, []), min(end, gpu_limit), True))
    tiers = {"gpu": on_gpu}
    unruled: dict[str, None] = {}
    covered = [0, on_gpu]
    for tier, held, stop, known_rule in sources:
        wider = union([covered, [min(edge, stop) for edge in held]])
        if gained := total_length(wider) - total_length(covered):
            tiers[tier] = tiers.get(tier, 0) + gained
            if not known_rule:
                unruled[tier] = None
        covered = wider
    # A window group needs no early blocks, so a hybrid hit can have tokens that no offload tier holds.
    tiers["gpu"] += end - total_length(covered)
    doubts = tuple(Doubt(DoubtKind.UNKNOWN_TIER_RULE, repr(tier)) for tier in unruled)
    return Hit(end, {tier: tokens for tier, tokens in tiers.items() if tokens}, doubts)
