"""The geometry of the report's plots. Positions are percentages, so that text keeps its size at any width."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from kvindex.app.tools.simulator.comparison import PolicyResult, Served

_MOST_TICKS = 6
_MOST_PERIODS = 40
_LEAST_PER_PERIOD = 20

_Points = Sequence[tuple[float, float]]


class Axis(NamedTuple):
    """A plot's scale, with its labelled ticks."""

    title: str
    place: Callable[[float], float]
    """From a value to a percentage."""
    ticks: list[tuple[float, str]]


class Plot(NamedTuple):
    """One plot, with a line for each policy."""

    title: str
    about: str
    x: Axis
    y: Axis
    lines: dict[str, str]
    """Each policy's SVG path."""


def ttft_distribution(runs: Mapping[str, Sequence[Served]]) -> Plot:
    shares = np.linspace(0, 100, 201).tolist()
    series = {
        name: list(zip(np.percentile([s.ttft for s in served], shares).tolist(), shares, strict=True))
        for name, served in runs.items()
    }
    x = _log_axis("seconds", (ttft for points in series.values() for ttft, _ in points))
    about = "The share of requests that had their first token by then. Further left is better."
    return _plot("Time to first token", about, x, _linear_axis("% of requests", 100), series)


def ttft_over_time(runs: Mapping[str, Sequence[Served]]) -> Plot:
    series = {name: _p90_by_period(served) for name, served in runs.items()}
    x = _linear_axis("arrival, in seconds", max(served[-1].arrival for served in runs.values()))
    y = _log_axis("seconds", (ttft for points in series.values() for _, ttft in points))
    return _plot("p90 through the trace", "A line that keeps rising is a queue that grows.", x, y, series)


def load_by_pod(results: Sequence[PolicyResult]) -> Plot:
    series: dict[str, _Points] = {}
    for result in results:
        tokens = sorted(result.prefill_tokens_by_pod, reverse=True)
        mean = result.prefill_tokens / len(tokens)
        series[result.policy] = [(i + edge, own / mean) for i, own in enumerate(tokens) for edge in (0, 1)]
    x = _linear_axis("pods, busiest first", len(results[0].requests_by_pod), least_step=1)
    y = _linear_axis("times the mean", 1.1 * max(result.load_spread for result in results))
    return _plot("Prefill by pod", "The tokens that each pod computed. Flat is even.", x, y, series)


def _p90_by_period(served: Sequence[Served]) -> _Points:
    """Return the p90 through time, in periods that have the same number of requests."""
    count = min(_MOST_PERIODS, max(1, len(served) // _LEAST_PER_PERIOD))
    periods = np.array_split(np.array([(one.arrival, one.ttft) for one in served]), count)
    return [(float(period[:, 0].mean()), float(np.percentile(period[:, 1], 90))) for period in periods]


def _plot(title: str, about: str, x: Axis, y: Axis, series: Mapping[str, _Points]) -> Plot:
    def path(points: _Points) -> str:
        """Draw a line. The closing `h0` makes a lone point show."""
        return "M" + " ".join(f"{x.place(a):.2f},{100 - y.place(b):.2f}" for a, b in points) + "h0"

    return Plot(title, about, x, y, {name: path(points) for name, points in series.items()})


def _linear_axis(title: str, most: float, least_step: float = 0) -> Axis:
    """Make an axis from 0, with ticks at round numbers.

    >>> [label for _, label in _linear_axis("", 3537).ticks]
    ['0', '1,000', '2,000', '3,000']
    """
    most = most or 1
    power = 10.0 ** math.floor(math.log10(most))
    steps = (factor * power for factor in (0.2, 0.5, 1, 2))
    step = max(least_step, next(step for step in steps if most / step < _MOST_TICKS))
    ticks = [(100 * i * step / most, f"{i * step:,.10g}") for i in range(int(most / step) + 1)]
    return Axis(title, lambda value: 100 * value / most, ticks)


def _log_axis(title: str, values: Iterable[float]) -> Axis:
    """Make an axis of whole powers of ten that covers the values.

    >>> _log_axis("", [0.3, 25]).ticks[::3]
    [(0.0, '0.1'), (100.0, '100')]
    """
    logs = [_log(value) for value in values]
    low = math.floor(min(logs))
    span = max(1, math.ceil(max(logs)) - low)
    ticks = [(100 * i / span, f"{10.0 ** (low + i):,g}") for i in range(0, span + 1, span // _MOST_TICKS + 1)]
    return Axis(title, lambda value: 100 * (_log(value) - low) / span, ticks)


def _log(seconds: float) -> float:
    return math.log10(max(seconds, 1e-6))
