"""Matches that end by one of the engine's rules, although the pod has the tokens."""

from math import gcd
from typing import NamedTuple

from kvindex.indexer.explaining.types import Cause
from kvindex.indexer.index.layout import Layout
from kvindex.indexer.scoring.spans import Spans, end_of_span_at, union


class MatchEnd(NamedTuple):
    """The reason why a match ends, as a code and as a sentence."""

    cause: Cause
    message: str


def held_anywhere(layout: Layout, spans: dict[int, Spans], number: int) -> Spans:
    """What any tier has of one attention group."""
    slots = [
        each.slot for holders in (layout.groups, layout.offloads) for each in holders if each.number == number
    ]
    implied = (
        [[0, spans[layout.implied][-1]]] if layout.implied is not None and layout.implied in spans else []
    )
    return union([*implied, *(spans.get(slot, []) for slot in slots)])


def unbroken_tokens(layout: Layout, spans: dict[int, Spans]) -> int:
    """How far full attention has every block. A model without it is known up to its last block."""
    if full := [group.number for group in layout.groups if group.lookback is None]:
        return min(end_of_span_at(held_anywhere(layout, spans, number), 0) for number in full)
    return max(
        (edge for group in layout.groups for edge in held_anywhere(layout, spans, group.number)), default=0
    )


def missing_block_size(layout: Layout, spans: dict[int, Spans], held: int) -> int:
    """Full attention's blocks may be shorter than a hit's steps, and are evicted one by one."""
    ending = (
        group.block_size
        for group in layout.groups
        if group.lookback is None and end_of_span_at(held_anywhere(layout, spans, group.number), 0) == held
    )
    return gcd(layout.alignment, next(ending, 0))


def by_rule(layout: Layout, cached: int, held: int, num_tokens: int) -> MatchEnd | None:
    """Find the rule that ends a match, or None if it ends for want of the block after `held` tokens."""
    size, left = layout.alignment, num_tokens - cached
    most = max(0, num_tokens - layout.uncacheable_tail) // size * size
    if not num_tokens:
        return MatchEnd(Cause.PARTIAL_BLOCK, "The prompt is empty")
    if not left:
        return MatchEnd(Cause.WHOLE_PROMPT, "The whole prompt is cached")
    if left < size and (left > 1 or num_tokens % size):
        rest = "token does" if left == 1 else f"{left} tokens do"
        return MatchEnd(Cause.PARTIAL_BLOCK, f"The last {rest} not fill one of the pod's blocks of {size}")
    if cached >= most:
        return MatchEnd(
            Cause.LAST_TOKEN,
            "The engine always computes a prompt's last token, and so the block that it is in",
        )
    usable = min(held // size * size, most)
    if usable <= cached:
        return None
    if layout.unseen and usable <= layout.unseen.replayed_tokens:
        message = f"The pod has {usable} tokens, but drops a hit that is no longer than its window"
        return MatchEnd(Cause.MISSING_WINDOW, message)
    dropped = size if layout.drops_last_block else 0
    if usable > cached + dropped and any(group.lookback is not None for group in layout.groups):
        message = (
            f"The pod has {usable} tokens, but not the window, chunk or Mamba state that a longer match needs"
        )
        return MatchEnd(Cause.MISSING_WINDOW, message)
    if layout.drops_last_block and (held >= most or usable > cached + size):
        return MatchEnd(
            Cause.EAGLE_DROP,
            f"The pod has {held} tokens, but with EAGLE it computes the last block of a hit again",
        )
    if layout.drops_last_block:
        return None
    rule = "the engine loads only whole offloaded chunks, and uses no GPU block after them"
    return MatchEnd(Cause.OFFLOAD_CHUNK, f"The pod has {usable} tokens, but {rule}")
