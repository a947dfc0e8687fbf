"""Freshness through the store: each writer's lease says how far the store is level with its engines.

All times in the store are by the store's own clock, so no two machines' clocks are ever compared. A level
is a moment and not an age, so it ages by itself while its writer is frozen or cut off, or its call is late.
"""

import heapq
import math
from collections.abc import Mapping
from operator import itemgetter
from typing import NamedTuple, TypeAlias

from kvindex.indexer.backends.redis.schema import Lease, stream_id
from kvindex.indexer.index.stream import StreamName
from kvindex.indexer.ingest.ingestor import FRESH_SECONDS

TIMELY_SECONDS = FRESH_SECONDS / 2
"""A stream whose level is older than this is named in its writer's lease, so that it spoils no other."""
MOST_NAMED = 64
"""Every score reads the leases, so they must stay small."""

_LATE_SECONDS = FRESH_SECONDS - 0.1
"""The rest is for the reply."""
_CLOCK_DRIFT = 0.001

LateStreams: TypeAlias = Mapping[str, frozenset[str] | None]
"""By writer, the ids of its late streams, or None for all of them."""


class StoreClock:
    """Converts between this process's clock and the store's. It errs towards an earlier time in the store."""

    def __init__(self) -> None:
        self._offset, self._measured = -math.inf, 0.0

    def note(self, sent: float, store_milliseconds: int, received: float) -> None:
        """Note the store's time during a call. A slow reply says little, so an earlier measure may stand."""
        least, most = store_milliseconds / 1000 - received, (store_milliseconds + 1) / 1000 - sent
        earlier = self._offset - _CLOCK_DRIFT * (received - self._measured)
        self._offset, self._measured = earlier if least < earlier <= most else least, received

    def in_store(self, moment: float) -> int:
        """Return a moment in the store's milliseconds, or 0 until its clock has been read."""
        return int(max(0.0, 1000 * (moment + self._offset)))

    def here(self, store_milliseconds: int) -> float:
        return store_milliseconds / 1000 - self._offset


class WriterLevels(NamedTuple):
    """The moments up to which the store has all that had reached a writer."""

    usual: float
    """That of all the streams that are not named."""
    named: dict[StreamName, float]

    @classmethod
    def of(cls, usual: float, late: dict[StreamName, float]) -> "WriterLevels":
        """Name the oldest of the late streams. Any others hold back the usual level."""
        oldest = heapq.nsmallest(MOST_NAMED + 1, late.items(), key=itemgetter(1))
        return cls(min([usual, *(level for _, level in oldest[MOST_NAMED:])]), dict(oldest[:MOST_NAMED]))

    def in_store(self, clock: StoreClock) -> tuple[int, dict[str, int]]:
        named = {stream_id(name).decode(): clock.in_store(level) for name, level in self.named.items()}
        return clock.in_store(self.usual), named


class LeaseReading(NamedTuple):
    """The leases at one moment."""

    leases: Mapping[str, Lease]
    now: int
    """By the store's clock."""
    asked: float
    """By ours, before the call was sent."""


class FreshnessJudge:
    """Tells which streams are late. A writer that gives no level is judged by its renewals."""

    def __init__(self) -> None:
        self._renewals: dict[str, tuple[int, int]] = {}
        """For each such writer, its lease's end, and a time that was before it renewed."""
        self._last_read = 0

    def note(self, reading: LeaseReading) -> None:
        known, self._renewals = self._renewals, {}
        for writer, lease in reading.leases.items():
            if lease.level is None:
                until, before = known.get(writer, (lease.until, reading.now))
                self._renewals[writer] = (
                    (lease.until, self._last_read) if lease.until > until else (until, before)
                )
        self._last_read = reading.now

    def late_streams(self, reading: LeaseReading, moment: float) -> LateStreams:
        """Judge what was read together with the leases, as of a later moment by our clock."""
        now = reading.now + 1000 * (moment - reading.asked)
        oldest, late = now - 1000 * _LATE_SECONDS, dict[str, frozenset[str] | None]()
        for writer, lease in reading.leases.items():
            level = lease.level
            if level is None:
                level = 0 if lease.is_busy else self._renewals.get(writer, (0, 0))[1]
            # A level in the future was given before the store's clock went back.
            if not oldest <= level <= now + 1000 * TIMELY_SECONDS:
                late[writer] = None
            elif lease.levels and (named := [name for name, own in lease.levels.items() if own < oldest]):
                late[writer] = frozenset(named)
        return late
