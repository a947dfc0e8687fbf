"""The reply of `GET /v1/overview`: all that the dashboard and `kvindex doctor` show."""

import time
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


class OverviewPod(PodStatus, frozen=True, kw_only=True):
    """A stream's status, with its count of messages."""

    messages: int
    """Event batches applied."""


class Totals(msgspec.Struct):
    """This replica's totals since it started. Rates come from the difference between two."""

    prompt_tokens: int
    cached_tokens: int
    latency_bounds: tuple[float, ...]
    latency_counts: list[int]
    """Answered scores that took up to each bound in seconds and over the one before, and then the rest."""


class Overview(Diagnosis):
    """The findings, the totals and the pods. `pods` is null while the store cannot list them."""

    version: str
    core: str
    role: str
    store: str
    started: float
    uptime_seconds: float
    totals: Totals
    pods: list[OverviewPod] | None
    replicas: list[Replica]
    """Those of a shared store, with this one."""
    shared_tiers: list[OverviewPod]
    """The stores that a model's pods share."""


class Overviews:
    """Takes an overview of the service each time that one is asked for."""

    def __init__(self, doctor: Doctor, metrics: RequestMetrics, settings: Settings) -> None:
        self._doctor = doctor
        self._metrics = metrics
        self._settings = settings
        self._version = version("kvindex")
        self._started, self._clock_at_start = time.time(), time.monotonic()

    async def take(self, since_seconds: float) -> Overview:
        findings, reports, replicas = await self._doctor.examine(since_seconds)
        settings, metrics = self._settings, self._metrics
        rows = [OverviewPod(*msgspec.structs.astuple(r.status), messages=r.messages) for r in reports or ()]
        return Overview(
            healthy=not findings,
            findings=findings,
            version=self._version,
            core=core.NAME,
            role=settings.role,
            store="memory" if settings.store == MEMORY else "shared",
            started=self._started,
            uptime_seconds=time.monotonic() - self._clock_at_start,
            totals=Totals(metrics.prompt_tokens, metrics.cached_tokens, BOUNDS, metrics.score_counts()),
            pods=None if reports is None else [row for row in rows if not shared_tier_of(row.pod)],
            replicas=replicas,
            shared_tiers=[row for row in rows if shared_tier_of(row.pod)],
        )
