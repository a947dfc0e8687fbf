"""A histogram of durations. prometheus_client's own takes a lock and costs ten times as much."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import accumulate

from prometheus_client.core import HistogramMetricFamily

BOUNDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.5, 2.5, 10.0)


class Durations:
    """The bucket counts and the sum of one series."""

    __slots__ = ("counts", "total")

    def __init__(self) -> None:
        self.counts = [0] * (len(BOUNDS) + 1)
        self.total = 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect_left(BOUNDS, seconds)] += 1
        self.total += seconds


def histogram(
    name: str, description: str, labels: Sequence[str], series: Iterable[tuple[Sequence[object], Durations]]
) -> HistogramMetricFamily:
    family = HistogramMetricFamily(name, description, labels=labels)
    for values, durations in series:
        buckets = zip([*map(str, BOUNDS), "+Inf"], accumulate(durations.counts), strict=True)
        family.add_metric([str(value) for value in values], list(buckets), durations.total)
    return family
