"""The reply of `GET /v1/overview`: all that the dashboard and `kvindex doctor` show."""

import asyncio
import time
from collections import deque
from importlib.metadata import version

import msgspec

from kvindex.app.monitoring.doctor.examination import Doctor
from kvindex.app.monitoring.doctor.finding import Diagnosis
from kvindex.app.monitoring.histogram import BOUNDS
from kvindex.app.monitoring.metrics import RequestMetrics
from kvindex.app.replicas import Replica
from kvindex.app.settings import MEMORY, Settings
from kvindex.indexer import core
from kvindex.indexer.events.shared_names import shared_tier_of
from kvindex.indexer.index.status import PodStatus

_RECENT_SECONDS = 60
_READING_SECONDS = 2


class OverviewPod(PodStatus, frozen=True, kw_only=True):
    """A stream's status, with its count of messages."""

    messages: int
    """Event batches applied."""


class Totals(msgspec.Struct):
    """This replica's scores over some time."""

    prompt_tokens: int
    cached_tokens: int
    latency_bounds: tuple[float, ...]
    latency_counts: list[int]
    """Answered scores that took up to each bound in seconds and over the one before, and then the rest."""

    def since(self, earlier: "Totals") -> "Totals":
        return Totals(
            self.prompt_tokens - earlier.prompt_tokens,
            self.cached_tokens - earlier.cached_tokens,
            self.latency_bounds,
            [now - then for now, then in zip(self.latency_counts, earlier.latency_counts, strict=True)],
        )


class Overview(Diagnosis):
    """The findings, the totals and the pods. `pods` is null while the store cannot list them."""

    version: str
    core: str
    role: str
    store: str
    started: float
    uptime_seconds: float
    totals: Totals
    """Since this replica started."""
    pods: list[OverviewPod] | None
    replicas: list[Replica]
    """Those of a shared store, with this one."""
    shared_tiers: list[OverviewPod]
    """The stores that a model's pods share."""
    recent: Totals
    recent_seconds: float
    """The time that `recent` covers: about a minute, or less just after the start."""


class Overviews:
    """Takes an overview of the service each time that one is asked for."""

    def __init__(self, doctor: Doctor, metrics: RequestMetrics, settings: Settings) -> None:
        self._doctor = doctor
        self._metrics = metrics
        self._settings = settings
        self._version = version("kvindex")
        self._started, self._clock_at_start = time.time(), time.monotonic()
        self._readings = deque([self._read()], maxlen=_RECENT_SECONDS // _READING_SECONDS + 1)

    async def run(self) -> None:
        """Keep the last minute's readings of the totals, so that a score need do nothing for them."""
        while True:
            await asyncio.sleep(_READING_SECONDS)
            self._readings.append(self._read())

    def _read(self) -> tuple[float, Totals]:
        metrics = self._metrics
        totals = Totals(metrics.prompt_tokens, metrics.cached_tokens, BOUNDS, metrics.score_counts())
        return time.monotonic(), totals

    async def take(self, since_seconds: float) -> Overview:
        findings, reports, replicas = await self._doctor.examine(since_seconds)
        settings, (then, earlier), (now, totals) = self._settings, self._readings[0], self._read()
        rows = [OverviewPod(*msgspec.structs.astuple(r.status), messages=r.messages) for r in reports or ()]
        return Overview(
            healthy=not findings,
            findings=findings,
            version=self._version,
            core=core.NAME,
            role=settings.role,
            store="memory" if settings.store == MEMORY else "shared",
            started=self._started,
            uptime_seconds=now - self._clock_at_start,
            totals=totals,
            pods=None if reports is None else [row for row in rows if not shared_tier_of(row.pod)],
            replicas=replicas,
            shared_tiers=[row for row in rows if shared_tier_of(row.pod)],
            recent=totals.since(earlier),
            recent_seconds=now - then,
        )
