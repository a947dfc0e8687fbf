"""Turns the times of a trace's entries into seconds, and finds their unit where that is safe."""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple, TypeAlias

from kvindex.errors import SettingError

Time: TypeAlias = float | datetime

_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
_UNIX_SECONDS = (1.4e9, 4.1e9)
"""From 2014 to 2099. Times that count evenly from 0 have at most two thirds of them in such a range."""
_UNIX_SHARE = 0.8
_FEW = 10
_DAY_MS = 86_400_000


class Arrivals(NamedTuple):
    """The times of a trace."""

    seconds: list[float | None]
    """None for an entry that has no time, or one that does not go with the others."""
    notes: list[str]
    """Which unit was taken, if none was given."""
    warnings: list[str]
    """That seconds would fit too, if they would."""


def unix_unit(number: float) -> str | None:
    """Return the unit in which a number is a Unix time of our days.

    >>> unix_unit(1.7e9), unix_unit(1.7e15), unix_unit(5000)
    ('s', 'us', None)
    """
    first, last = _UNIX_SECONDS
    return next((unit for unit, scale in _PER_SECOND.items() if first <= number / scale < last), None)


def in_seconds(times: Sequence[Time | None], unit: str | None, *, is_mooncake: bool) -> Arrivals:
    """Read the times in that unit, or else in the one that they show. Raises SettingError if in doubt.

    Mooncake's form has milliseconds by definition, so it takes more to doubt them there.
    """
    given = [time for time in times if time is not None]
    unix = [_unix_seconds(time, unit) for time in times]
    numbers = [time for time in given if isinstance(time, float)]
    warnings = []
    if len(unix) - unix.count(None) >= _UNIX_SHARE * len(given):
        units = " and ".join(sorted(filter(None, set(map(unix_unit, numbers)))))
        seconds, taken = unix, units and f"Unix times in {units}"
    else:
        if not unit:
            warnings = _check_milliseconds(numbers, is_mooncake)
        seconds = [t / _PER_SECOND[unit or "ms"] if isinstance(t, float) else None for t in times]
        taken = "milliseconds"
    notes = [f"Timestamps are taken for {taken} (--time-unit)."] if taken and not unit else []
    return Arrivals(seconds, notes, warnings)


def _unix_seconds(time: Time | None, unit: str | None) -> float | None:
    if isinstance(time, datetime):
        return time.timestamp()
    own = unix_unit(time or 0)
    return time / _PER_SECOND[own] if time and own and unit in (None, own) else None


def _check_milliseconds(numbers: Sequence[float], is_mooncake: bool) -> list[str]:
    """Refuse times that would be odd as milliseconds, and ordinary in another unit. Returns any warning."""
    span = max(numbers) - min(numbers)
    if not span:
        return []
    gap = span / (len(numbers) - 1)
    has_fractions = not all(number.is_integer() for number in numbers)
    is_many = len(numbers) >= _FEW
    if gap < (100 if has_fractions or (is_many and not is_mooncake) else 10 if is_many else 0):
        other = "s"
    elif gap > 10_000 and span > _DAY_MS:
        other = "us" if gap < 1e7 else "ns"
    elif is_many and gap < (100 if is_mooncake else 1000):
        return [
            f"timestamps are taken for milliseconds, so {len(numbers):,} requests span {span / 1e3:,.6g} s; "
            "if they are seconds, give --time-unit s"
        ]
    else:
        return []
    raise SettingError(
        f"the unit of the timestamps is unclear: {len(numbers):,} requests span {span / 1e3:,.6g} s "
        f"if it is ms, and {span / _PER_SECOND[other]:,.6g} s if it is {other}; give --time-unit"
    )
