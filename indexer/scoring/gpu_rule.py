"""The rule by which an engine finds a hit in one pool of blocks."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import TypeAlias

from kvindex.indexer.index.layout import Attention, Group, Reach
from kvindex.indexer.scoring.spans import Spans, end_of_span_at

Holding: TypeAlias = tuple[Group, Reach, Spans]
"""An attention group, and what a pool has of it."""


def longest_hit(groups: Sequence[Holding], limit: int, alignment: int, drop_last: bool) -> int:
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
        for group, reach, held in groups:
            if reach.tokens and reach.attention is Attention.CHUNKED:
                # It needs nothing before the chunk in which the hit would end, and tries no earlier chunk.
                shorter = min(shorter, end_of_span_at(held, shorter - shorter % reach.tokens))
                shorter -= shorter % alignment
            else:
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
