"""The stretches of a prompt that a holder has."""

from bisect import bisect_right
from collections.abc import Iterable
from itertools import chain
from typing import TypeAlias

Spans: TypeAlias = list[int]
"""Token positions in pairs: [0, 32, 64, 80] holds tokens 0-31 and 64-79."""


def union(many: Iterable[Spans]) -> Spans:
    merged: Spans = []
    for start, end in sorted(chain.from_iterable(zip(s[::2], s[1::2], strict=True) for s in many)):
        if merged and start <= merged[-1]:
            merged[-1] = max(merged[-1], end)
        else:
            merged += (start, end)
    return merged


def total_length(held: Spans) -> int:
    return sum(held[1::2]) - sum(held[::2])


def end_of_span_at(held: Spans, position: int) -> int:
    i = bisect_right(held, position)
    return held[i] if i % 2 else position
