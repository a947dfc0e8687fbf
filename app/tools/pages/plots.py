"""The geometry of a report's plots. Positions are percentages, so that text keeps its size at any width."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

_MOST_TICKS = 6

Points = Sequence[tuple[float, float]]


class Axis(NamedTuple):
    """A plot's scale, with its labelled ticks."""

    title: str
    place: Callable[[float], float]
    """From a value to a percentage."""
    ticks: list[tuple[float, str]]


class Plot(NamedTuple):
    """One plot, with a line for each series."""

    title: str
    about: str
    x: Axis
    y: Axis
    lines: dict[str, str]
    """Each series' SVG path."""


def line_plot(title: str, about: str, x: Axis, y: Axis, series: Mapping[str, Points]) -> Plot:
    def path(points: Points) -> str:
        """Draw a line. The closing `h0` makes a lone point show."""
        return "M" + " ".join(f"{x.place(a):.2f},{100 - y.place(b):.2f}" for a, b in points) + "h0"

    return Plot(title, about, x, y, {name: path(points) for name, points in series.items()})


def linear_axis(title: str, most: float, least_step: float = 0) -> Axis:
    """Make an axis from 0, with ticks at round numbers.

    >>> [label for _, label in linear_axis("", 3537).ticks]
    ['0', '1,000', '2,000', '3,000']
    """
    most = most or 1
    power = 10.0 ** math.floor(math.log10(most))
    steps = (factor * power for factor in (0.2, 0.5, 1, 2))
    step = max(least_step, next(step for step in steps if most / step < _MOST_TICKS))
    ticks = [(100 * i * step / most, f"{i * step:,.10g}") for i in range(int(most / step) + 1)]
    return Axis(title, lambda value: 100 * value / most, ticks)


def log_axis(title: str, values: Iterable[float]) -> Axis:
    """Make an axis of whole powers of ten that covers the values.

    >>> log_axis("", [0.3, 25]).ticks[::3]
    [(0.0, '0.1'), (100.0, '100')]
    """
    logs = [_log(value) for value in values]
    low = math.floor(min(logs))
    span = max(1, math.ceil(max(logs)) - low)
    ticks = [(100 * i / span, f"{10.0 ** (low + i):,g}") for i in range(0, span + 1, span // _MOST_TICKS + 1)]
    return Axis(title, lambda value: 100 * (_log(value) - low) / span, ticks)


def _log(seconds: float) -> float:
    return math.log10(max(seconds, 1e-6))
