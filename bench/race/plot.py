"""The race as an SVG: one bar for each ratio, on a scale of doublings."""

from collections.abc import Sequence
from html import escape
from math import log2
from typing import NamedTuple

_LABELS, _WIDTH, _TOP, _ROW = 350, 820, 56, 22
_TICKS = 0.5, 1, 2, 4, 8, 16


class Bar(NamedTuple):
    label: str
    ratio: float
    target: float


def _x(ratio: float) -> float:
    share = log2(min(max(ratio, _TICKS[0]), _TICKS[-1]) / _TICKS[0]) / log2(_TICKS[-1] / _TICKS[0])
    return round(_LABELS + share * (_WIDTH - _LABELS - 60), 1)


def plot(bars: Sequence[Bar]) -> str:
    bottom = _TOP + _ROW * len(bars)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {bottom + 12}" width="{_WIDTH}" '
        'font-family="sans-serif" font-size="13" fill="#222">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        '<text x="12" y="22" font-size="15">Dynamo\'s cost over kvindex\'s. Right of 1x, kvindex leads; '
        "a black mark is a target.</text>",
    ]
    for tick in _TICKS:
        colour = "#555" if tick == 1 else "#ddd"
        parts.append(f'<path d="M{_x(tick)} {_TOP - 6}V{bottom}" stroke="{colour}"/>')
        parts.append(f'<text x="{_x(tick)}" y="{_TOP - 11}" text-anchor="middle">{tick:g}x</text>')
    for number, (label, ratio, target) in enumerate(bars):
        y, (left, right) = _TOP + _ROW * number, sorted((_x(1), _x(ratio)))
        colour = "#2b7bba" if ratio >= target else "#d1603d"
        parts.append(f'<text x="{_LABELS - 10}" y="{y + 13}" text-anchor="end">{escape(label)}</text>')
        parts.append(f'<rect x="{left}" y="{y + 2}" width="{right - left:.1f}" height="14" fill="{colour}"/>')
        parts.append(f'<text x="{max(right, _x(target)) + 6}" y="{y + 13}">{ratio:.2f}</text>')
        if target != 1:
            parts.append(f'<path d="M{_x(target)} {y}v18" stroke="#000" stroke-width="2"/>')
    return "\n".join([*parts, "</svg>\n"])
