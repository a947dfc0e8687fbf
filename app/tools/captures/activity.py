"""What a capture's pods did in each period of it: the figures of `replay`'s timeline."""

import math
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from itertools import count
from operator import attrgetter
from typing import Any, TypeAlias

import msgspec

from kvindex.indexer import core
from kvindex.indexer.buffers import EngineHashes
from kvindex.indexer.events.types import GPU, Cleared, Event, Removed, Stored
from kvindex.indexer.index.stream import Stream, StreamName

MOST_PERIODS = 120
_WIDTHS = (1, 5, 10, 30, 60, 120, 600, 1800, 3600, 7200, 21_600, 43_200)
"""In seconds. Each is a multiple of the one before, so that periods can be joined."""

_Source: TypeAlias = tuple[str, str, int]
"""A model, a pod and a rank."""


class Figures(msgspec.Struct, kw_only=True):
    """What happened in one period. Blocks are counted as announced: each copy and attention group."""

    stored_blocks: int
    evicted_blocks: int
    offloaded_blocks: int
    """Those stored in a tier below the GPU. All other figures of blocks are the GPU's."""
    lifetime_seconds: float | None
    """The mean time from store to eviction, of the blocks that were evicted."""
    restarts: int
    resets: int
    requests: int
    prompt_tokens: int
    cached_tokens: int
    hit_rate: float | None


class ModelFigures(Figures, kw_only=True):
    """One model's figures."""

    model: str


class PodFigures(ModelFigures, kw_only=True):
    """One stream's figures."""

    pod: str
    dp_rank: int


class Period(Figures, kw_only=True):
    """The whole fleet's figures from `t` on, with those of each model and pod that did anything."""

    t: float
    seconds: float
    """The last period ends with the capture, and the first begins with it."""
    models: list[ModelFigures]
    pods: list[PodFigures]


@dataclass(slots=True)
class _Sums:
    """Figures in a form that can be added up."""

    stored: int = 0
    evicted: int = 0
    offloaded: int = 0
    aged: int = 0
    """The evicted blocks whose store was seen."""
    age_seconds: int = 0
    restarts: int = 0
    resets: int = 0
    queries: int = 0
    query_tokens: int = 0
    query_hits: int = 0
    picks: int = 0
    pick_tokens: int = 0
    pick_hits: int = 0


class _Births:
    """The second in which each of a stream's live blocks was stored, by attention group."""

    def __init__(self, restarts: int) -> None:
        self.restarts = restarts
        self.by_group: defaultdict[int, core.CopyTable] = defaultdict(core.CopyTable)


class Activity:
    """Sums by period and stream. Periods widen as the capture goes on, so that there are never many."""

    def __init__(self) -> None:
        self._first: float | None = None
        self._now = -math.inf
        self._width = 1
        self._sums: dict[int, defaultdict[_Source, _Sums]] = {}
        self._current: defaultdict[_Source, _Sums] = defaultdict(_Sums)
        self._births: dict[StreamName, _Births] = {}
        self._has_queries = False

    def advance(self, now: float) -> None:
        """Move on to a time. A line that is out of order counts for the latest."""
        self._now = now = max(now, self._now)
        if self._first is None:
            self._first = now
        if now // self._width - self._first // self._width >= MOST_PERIODS:
            self._width, self._sums = self._joined(MOST_PERIODS)
        self._current = self._sums.setdefault(int(now // self._width), defaultdict(_Sums))

    def count_events(self, stream: Stream, events: Sequence[Event]) -> None:
        sums, births = self._current[stream.model, stream.pod, stream.rank], self._births.get(stream.name)
        if births is None or births.restarts != stream.restarts:
            sums.restarts += stream.restarts - births.restarts if births else 0
            births = self._births[stream.name] = _Births(stream.restarts)
        stored: defaultdict[int, list[EngineHashes]] = defaultdict(list)
        removed: defaultdict[int, list[EngineHashes]] = defaultdict(list)
        for event in events:
            if isinstance(event, Removed):
                if event.medium == GPU:
                    removed[event.group].append(event.hashes)
            elif isinstance(event, Stored):
                if event.form.medium == GPU:
                    stored[event.form.group].append(event.hashes)
                else:
                    sums.offloaded += len(event.hashes)
            elif isinstance(event, Cleared):
                self._count_blocks(sums, births, stored, removed)
                sums.resets += bool(births.by_group)  # An engine may start with a clear.
                for emptied in (births.by_group, stored, removed):
                    emptied.clear()
        self._count_blocks(sums, births, stored, removed)

    def count_query(self, source: _Source, prompt_tokens: int, cached_tokens: int) -> None:
        sums, self._has_queries = self._current[source], True
        sums.queries += 1
        sums.query_tokens += prompt_tokens
        sums.query_hits += cached_tokens

    def count_pick(self, source: _Source, prompt_tokens: int, cached_tokens: int) -> None:
        sums = self._current[source]
        sums.picks += 1
        sums.pick_tokens += prompt_tokens
        sums.pick_hits += cached_tokens

    def forget(self, name: StreamName) -> None:
        self._births.pop(name, None)

    def periods(self, most: int = MOST_PERIODS) -> list[Period]:
        """Return the whole timeline in at most so many periods, idle ones included."""
        if self._first is None:
            return []
        width, sums = self._joined(most)
        periods = []
        for number in range(int(self._first // width), int(self._now // width) + 1):
            own = sorted(sums.get(number, {}).items())
            by_model = defaultdict(list)
            for (model, _, _), each in own:
                by_model[model].append(each)
            start = max(float(number * width), self._first)
            periods.append(
                Period(
                    t=start,
                    seconds=round(min((number + 1) * width, self._now) - start, 6),
                    models=[ModelFigures(model=m, **self._figures(_total(s))) for m, s in by_model.items()],
                    pods=[PodFigures(model=m, pod=p, dp_rank=r, **self._figures(s)) for (m, p, r), s in own],
                    **self._figures(_total(each for _, each in own)),
                )
            )
        return periods

    def _count_blocks(
        self,
        sums: _Sums,
        births: _Births,
        stored: dict[int, list[EngineHashes]],
        removed: dict[int, list[EngineHashes]],
    ) -> None:
        """Count the events of one second together. A table's values start at 1, since 0 means none."""
        second = int(min(self._now // 1 - (self._first or 0) // 1, 2**62)) + 1
        for group, pieces in stored.items():
            hashes = EngineHashes(array("Q", b"".join(pieces)))
            births.by_group[group].add(hashes, array("Q", [second]) * len(hashes))
            sums.stored += len(hashes)
        for group, pieces in removed.items():
            hashes = EngineHashes(array("Q", b"".join(pieces)))
            sums.evicted += len(hashes)
            if (table := births.by_group.get(group)) is not None:
                seconds = table.remove(hashes)
                sums.aged += len(seconds)
                sums.age_seconds += second * len(seconds) - sum(seconds)

    def _joined(self, most: int) -> tuple[int, dict[int, defaultdict[_Source, _Sums]]]:
        """Return the least width that makes at most so many periods, and the sums by those."""
        first, now = self._first or 0, self._now
        width = next(w for w in _widths() if w >= self._width and now // w - first // w < most)
        if width == self._width:
            return width, self._sums
        joined: dict[int, defaultdict[_Source, _Sums]] = {}
        for number, sources in self._sums.items():
            into = joined.setdefault(number * self._width // width, defaultdict(_Sums))
            for source, sums in sources.items():
                into[source] = _total((into[source], sums))
        return width, joined

    def _figures(self, sums: _Sums) -> dict[str, Any]:
        """Queries give the hit rate if the capture has any, since a pick may be of the same request."""
        requests, tokens, hits = (
            (sums.queries, sums.query_tokens, sums.query_hits)
            if self._has_queries
            else (sums.picks, sums.pick_tokens, sums.pick_hits)
        )
        return {
            "stored_blocks": sums.stored,
            "evicted_blocks": sums.evicted,
            "offloaded_blocks": sums.offloaded,
            "lifetime_seconds": round(sums.age_seconds / sums.aged, 1) if sums.aged else None,
            "restarts": sums.restarts,
            "resets": sums.resets,
            "requests": requests,
            "prompt_tokens": tokens,
            "cached_tokens": hits,
            "hit_rate": round(hits / tokens, 4) if tokens else None,
        }


def _widths() -> Iterator[int]:
    yield from _WIDTHS
    yield from (86_400 * 2**power for power in count())


def _total(some: Iterable[_Sums]) -> _Sums:
    return _Sums(*map(sum, zip(*map(_VALUES, some), strict=True)))


_VALUES = attrgetter(*(field.name for field in fields(_Sums)))
