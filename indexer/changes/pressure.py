"""Finds eviction pressure: a sudden and lasting rise in the blocks that pass through full caches.

Evictions alone do not tell. They rise from nothing when a cache first fills, while its stores stay the same.
"""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

PERIOD_SECONDS = 5
_WINDOWS = {4: 2.2, 8: 1.8, 16: 1.6, 36: 1.5, 96: 1.5}
"""In periods, each with the least factor. A rise must last for two windows, and is set against three."""
_FAR_WINDOWS = 10
_KEPT = (_FAR_WINDOWS + 2) * max(_WINDOWS)
_RECENT = 12
_LATEST = 4
_LEAST_STEP_ERRORS = 4
_LEAST_NEAR_ERRORS = 2.5
_GREAT_FACTOR = 4
"""From one window to the next, no swell grows so much."""
_LEAST_STEP_SHARE = 0.7
_LEAST_STANDARD_ERRORS = 4.5
_LEAST_SIZE_ERRORS = 4.5
_LEAST_BUSY_PERIODS = 4


class Rise(NamedTuple):
    """A rise in turnover, from one number of blocks in a period to another."""

    periods_ago: int
    before: float
    after: float


class Turnover:
    """The blocks that a model's average pod took in, and those it evicted, in each recent period."""

    def __init__(self) -> None:
        self._passed: list[float] = []
        self._evicted: list[float] = []
        self._stores: list[float] = []
        """The number of stores that brought the blocks, or NaN where that is not known."""
        self._rise: Rise | None = None
        """One that has yet to fill the caches."""

    def add(self, stored: float, evicted: float, num_stores: float, idle_periods: int) -> None:
        """Add a period, and the empty ones that followed it."""
        idle = [0.0] * min(idle_periods, _KEPT)
        self._passed += [stored, *idle]
        self._stores += [num_stores, *idle]
        self._evicted += [evicted, *idle]
        del self._passed[:-_KEPT], self._stores[:-_KEPT], self._evicted[:-_RECENT]
        if self._rise:
            self._rise = self._rise._replace(periods_ago=self._rise.periods_ago + 1 + idle_periods)

    def recent(self) -> float:
        return _mean(self._passed[-_RECENT:])

    def take_rise(self) -> Rise | None:
        """Return a rise once it is clear and has led to evictions. What came before it is forgotten."""
        for window in _WINDOWS:
            if len(self._passed) >= 5 * window and (found := self._find_rise(window)):
                del self._passed[: -found.periods_ago], self._stores[: -found.periods_ago]
                self._rise = self._rise or found
        if not (rise := self._rise):
            return None
        level = _mean(self._passed[-max(2 * _LATEST, rise.periods_ago // 2) :])  # A lull is no end.
        if level < (rise.before * rise.after) ** 0.5 or rise.periods_ago > _KEPT:
            self._rise = None  # As when a pod has filled its cache after a restart.
        elif _mean(self._evicted[-_LATEST:]) >= max(level / 2, 1.4 * rise.before):
            self._rise = None
            return rise
        return None

    def _find_rise(self, window: int) -> Rise | None:
        passed = self._passed
        before, after = passed[-5 * window : -2 * window], passed[-2 * window :]
        level = min(_mean(after[:window]), _mean(after[window:]))
        usual = max(_mean(before), _mean(before[-window:]))
        if level < _WINDOWS[window] * usual or 3 * sum(map(bool, before)) < len(before):
            return None
        return self._find_longer_stores(window) or self._find_step(window, usual, level)

    def _find_longer_stores(self, window: int) -> Rise | None:
        """Find a rise in the blocks of one store. More requests do not bring that, nor does their noise."""
        blocks, stores = self._passed[-5 * window :], self._stores[-5 * window :]
        if not (total := sum(stores)) > 0:
            return None
        size = sum(blocks) / total
        excess = [0, *accumulate(some - size * count for some, count in zip(blocks, stores, strict=True))]
        split = min(range(len(excess)), key=excess.__getitem__)
        if not 2 * window <= split <= 3 * window:
            return None
        middle = (split + len(blocks)) // 2
        parts = slice(split), slice(split - window, split), slice(split, middle), slice(middle, None)
        if min(sum(map(bool, stores[part])) for part in parts) < _LEAST_BUSY_PERIODS:
            return None
        (usual, error), (last, _), (first, _), (second, _) = (_ratio(blocks[p], stores[p]) for p in parts)
        later, later_error = _ratio(blocks[split:], stores[split:])
        if min(first, second) < _WINDOWS[window] * max(usual, last):
            return None
        if later - usual < _LEAST_SIZE_ERRORS * math.hypot(error, later_error):
            return None
        # A cache that is too small for its load has such spells now and then.
        for start in range(len(self._passed) - 6 * window, window - 1, -window)[:_FAR_WINDOWS]:
            far = slice(start, start + 2 * window)
            if 1.3 * sum(self._passed[far]) > later * sum(self._stores[far]):
                return None
        return Rise(len(blocks) - split, _mean(blocks[:split]), _mean(blocks[split:]))

    def _find_step(self, window: int, usual: float, level: float) -> Rise | None:
        """Find a rise that stands out from the noise, and from any slope."""
        passed = self._passed
        before, after = passed[-5 * window : -2 * window], passed[-2 * window :]
        noise = (_variance(before) / len(before) + _variance(after) / len(after)) ** 0.5
        if _mean(after) - _mean(before) < _LEAST_STANDARD_ERRORS * noise:
            return None
        # Traffic that comes in bursts has reached this level before. The first window fills cold caches.
        starts = range(len(passed) - 3 * window, window - 1, -window)[:_FAR_WINDOWS]
        if any(level < 1.2 * _mean(passed[start : start + window]) for start in starts):
            return None
        both = before + after
        roots = [value**0.5 for value in both]  # These are about as noisy at any level.
        split = _best_split(roots, 2 * window, 4 * window)
        low, high = _mean(both[:split]), _mean(both[split:])
        # A daily swell is a slope. Over a whole wave it looks like a step, but not from close by.
        step, error = _step_beside_slope(roots, split)
        near_step, near_error = _step_beside_slope(roots[split - window : split + window], window)
        share = min(step, near_step) / max(high**0.5 - low**0.5, 1e-9)
        is_clear = step >= _LEAST_STEP_ERRORS * error and near_step >= _LEAST_NEAR_ERRORS * near_error
        is_great = level >= _GREAT_FACTOR * usual * len(before) / sum(map(bool, before))  # Gaps mean noise.
        if not ((is_clear and share >= _LEAST_STEP_SHARE) or (is_great and share >= _LEAST_STEP_SHARE / 2)):
            return None
        return Rise(len(both) - split, low, high)


def _best_split(values: Sequence[float], first: int, last: int) -> int:
    """Find where two levels fit the values best.

    >>> _best_split([1, 2, 1, 7, 8, 7], 1, 5)
    3
    """
    sums, count = [0, *accumulate(values)], len(values)
    return max(
        range(first, last + 1), key=lambda i: sums[i] ** 2 / i + (sums[-1] - sums[i]) ** 2 / (count - i)
    )


def _step_beside_slope(values: Sequence[float], split: int) -> tuple[float, float]:
    """Fit a straight line with a step at `split`. Return the step and its standard error.

    >>> _step_beside_slope([1, 2, 3, 14, 15, 16], 3)
    (10.0, 0.0)
    """
    parts = values[:split], values[split:]
    offsets = [i - (len(part) - 1) / 2 for part in parts for i in range(len(part))]
    means = [_mean(part) for part in parts]
    rest = [value - mean for part, mean in zip(parts, means, strict=True) for value in part]
    spread, apart = sum(x * x for x in offsets), len(values) / 2
    slope = sum(x * y for x, y in zip(offsets, rest, strict=True)) / spread
    noise = sum((y - slope * x) ** 2 for x, y in zip(offsets, rest, strict=True)) / (len(values) - 3)
    variance = noise * (1 / split + 1 / (len(values) - split) + apart**2 / spread)
    return means[1] - means[0] - slope * apart, variance**0.5


def _ratio(blocks: Sequence[float], stores: Sequence[float]) -> tuple[float, float]:
    """Return the blocks of one store, and the standard error of that.

    >>> _ratio([4, 0, 12], [1, 0, 3])
    (4.0, 0.0)
    """
    total = sum(stores)
    size = sum(blocks) / total
    squares = sum((some - size * count) ** 2 for some, count in zip(blocks, stores, strict=True))
    return size, squares**0.5 / total


def _mean(values: Sequence[float]) -> float:
    return sum(values) / len(values)


def _variance(values: Sequence[float]) -> float:
    mean = _mean(values)
    return sum((value - mean) ** 2 for value in values) / (len(values) - 1)
