"""The plots of the simulator's report."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from kvindex.app.tools.pages.plots import Plot, Points, line_plot, linear_axis, log_axis
from kvindex.app.tools.simulator.comparison import PolicyResult, Served
from kvindex.app.tools.simulator.sizing import amount, scale
from kvindex.app.tools.simulator.sweep import SWEPT, Comparison, Point

_MOST_LINES = 5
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


def by_size(comparison: Comparison) -> Iterator[Plot]:
    """Plot the hit rate and the time to first token against each setting that was swept."""
    for setting in comparison.swept:
        name, (divisor, unit) = SWEPT[setting], scale(comparison, setting)
        most = max(comparison.sizes(setting))
        if unit == "tokens" and most >= 10**5:
            divisor, unit = 10**6, "million tokens"
        title = unit + (" a pod" if setting in ("cache_tokens", "cpu_cache_tokens") else "")
        x = linear_axis(title, most / divisor, least_step=setting == "pods")
        lines = _lines(comparison, setting)
        hits = {
            k: [(p.size(setting) / divisor, 100 * p.result.hit_rate) for p in v] for k, v in lines.items()
        }
        about = f"No cache can hit more than {comparison.bound.hit_rate:.1%}."
        yield line_plot(f"Hit rate by {name}", about, x, linear_axis("% of prompt tokens", 100), hits)
        times = {
            k: [(p.size(setting) / divisor, p.result.mean_ttft_seconds) for p in v] for k, v in lines.items()
        }
        values = [ttft for points in times.values() for _, ttft in points]
        is_wide = max(values) > 20 * min(values)
        y = log_axis("seconds", values) if is_wide else linear_axis("seconds", 1.1 * max(values))
        yield line_plot(f"Time to first token by {name}", "The mean. Lower is better.", x, y, times)


def _lines(comparison: Comparison, setting: str) -> dict[str, list[Point]]:
    """Give a line for each of the first values of one other setting. The rest are as in the first fleet."""
    other = next(
        (name for name in comparison.swept if name != setting),
        "cache_tokens" if setting == "pods" else "pods",
    )
    label = "" if other == "pods" else f"{SWEPT[other]}: "
    return {
        label + amount(comparison, other, size): comparison.along(setting, **{other: size})
        for size in comparison.sizes(other)[:_MOST_LINES]
    }


def _p90_by_period(served: Sequence[Served]) -> Points:
    """Return the p90 through time, in periods that have the same number of requests."""
    count = min(_MOST_PERIODS, max(1, len(served) // _LEAST_PER_PERIOD))
    periods = np.array_split(np.array([(one.arrival, one.ttft) for one in served]), count)
    return [(float(period[:, 0].mean()), float(np.percentile(period[:, 1], 90))) for period in periods]
