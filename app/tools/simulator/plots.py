"""The plots of the simulator's report."""

from collections.abc import Mapping, Sequence

import numpy as np

from kvindex.app.tools.pages.plots import Plot, Points, line_plot, linear_axis, log_axis
from kvindex.app.tools.simulator.comparison import PolicyResult, Served

_MOST_PERIODS = 40
_LEAST_PER_PERIOD = 20


def ttft_distribution(runs: Mapping[str, Sequence[Served]]) -> Plot:
    shares = np.linspace(0, 100, 201).tolist()
    series = {
        name: list(zip(np.percentile([s.ttft for s in served], shares).tolist(), shares, strict=True))
        for name, served in runs.items()
    }
    x = log_axis("seconds", (ttft for points in series.values() for ttft, _ in points))
    about = "The share of requests that had their first token by then. Further left is better."
    return line_plot("Time to first token", about, x, linear_axis("% of requests", 100), series)


def ttft_over_time(runs: Mapping[str, Sequence[Served]]) -> Plot:
    series = {name: _p90_by_period(served) for name, served in runs.items()}
    x = linear_axis("arrival, in seconds", max(served[-1].arrival for served in runs.values()))
    y = log_axis("seconds", (ttft for points in series.values() for _, ttft in points))
    return line_plot("p90 through the trace", "A line that keeps rising is a queue that grows.", x, y, series)


def load_by_pod(results: Sequence[PolicyResult]) -> Plot:
    series: dict[str, Points] = {}
    for result in results:
        tokens = sorted(result.prefill_tokens_by_pod, reverse=True)
        mean = result.prefill_tokens / len(tokens)
        series[result.policy] = [(i + edge, own / mean) for i, own in enumerate(tokens) for edge in (0, 1)]
    x = linear_axis("pods, busiest first", len(results[0].requests_by_pod), least_step=1)
    y = linear_axis("times the mean", 1.1 * max(result.load_spread for result in results))
    return line_plot("Prefill by pod", "The tokens that each pod computed. Flat is even.", x, y, series)


def _p90_by_period(served: Sequence[Served]) -> Points:
    """Return the p90 through time, in periods that have the same number of requests."""
    count = min(_MOST_PERIODS, max(1, len(served) // _LEAST_PER_PERIOD))
    periods = np.array_split(np.array([(one.arrival, one.ttft) for one in served]), count)
    return [(float(period[:, 0].mean()), float(np.percentile(period[:, 1], 90))) for period in periods]
