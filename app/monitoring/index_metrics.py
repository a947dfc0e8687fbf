"""The Prometheus metrics of the store and the streams, read at each scrape so that ingest pays nothing."""

import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily, Metric

from kvindex import tasks
from kvindex.app.monitoring.feedback import FeedbackTally
from kvindex.app.monitoring.load_metrics import LoadMetrics
from kvindex.app.snapshots import Snapshots
from kvindex.errors import StoreError
from kvindex.indexer import core
from kvindex.indexer.backends.memory import IndexBackend, report_in_slices
from kvindex.indexer.events.types import RejectReason
from kvindex.indexer.index.status import StreamReport

if TYPE_CHECKING:
    from kvindex.app.captures.feed import CaptureFeed
    from kvindex.app.discovery.watch import PodWatch


class IndexMetrics:
    """Reads the metrics of the store, streams, snapshots, discovery, recording, claims and feedback."""

    def __init__(
        self,
        backend: IndexBackend,
        load: LoadMetrics,
        feedback: FeedbackTally,
        snapshots: Snapshots | None,
        discovery: "PodWatch | None",
        feed: "CaptureFeed | None",
        role: str,
    ) -> None:
        self._role = InfoMetricFamily("kvindex_role", "The replica's --role", value={"role": role})
        self._backend = backend
        self._load = load
        self._feedback = feedback
        self._snapshots = snapshots
        self._discovery = discovery
        self._feed = feed

    async def collect(self) -> tuple[list[Metric], list[StreamReport]]:
        """Return the metrics, and the reports from which the streams' own are written."""
        backend = self._backend
        try:
            reports, is_up = await backend.reports(), True
        except StoreError:
            reports, is_up = await report_in_slices(backend.index), False
        own = [*self._of_sources(), *self._of_routing(), *self._load.collect(), _of_tasks()]
        own += self._feed.collect() if self._feed else ()
        return [*_of_store(backend, is_up), self._role, *own], reports

    def _of_sources(self) -> Iterator[Metric]:
        if snapshots := self._snapshots:
            yield CounterMetricFamily("kvindex_snapshot_failures", "Saves that failed", snapshots.failures)
            yield GaugeMetricFamily(
                "kvindex_snapshot_saved_seconds", "Unix time of the last save", snapshots.last_saved or 0
            )
        if watch := self._discovery:
            yield GaugeMetricFamily("kvindex_discovery_up", "1 while Kubernetes is watched", not watch.fault)
            yield GaugeMetricFamily(
                "kvindex_discovery_pods", "Pods that the selector matches", watch.num_pods
            )

    def _of_routing(self) -> Iterator[Metric]:
        book = self._backend.claims
        book.expire(time.monotonic())
        yield GaugeMetricFamily("kvindex_claims", "Claims that still last", len(book))
        pending = int(sum(book.loads.prefill_tokens))
        yield GaugeMetricFamily("kvindex_pending_prefill_tokens", "Claimed tokens not yet stored", pending)
        yield CounterMetricFamily("kvindex_claims_dropped", "Claims ended early, for room", book.dropped)
        yield from self._feedback.metrics()


def _of_store(backend: IndexBackend, is_up: bool) -> Iterator[Metric]:
    index = backend.index
    yield InfoMetricFamily("kvindex", "Which core runs", value={"core": core.NAME})
    yield GaugeMetricFamily(
        "kvindex_entries", "Index entries, as --max-blocks counts them", index.table.entries
    )
    yield GaugeMetricFamily("kvindex_max_entries", "The value of --max-blocks", index.table.max_entries)
    yield GaugeMetricFamily("kvindex_store_up", "1 if the store can answer scores", is_up)
    if figures := backend.writer_figures:
        yield GaugeMetricFamily(
            "kvindex_store_lag_seconds", "Age of the oldest unwritten change", figures.lag_seconds
        )
        yield CounterMetricFamily(
            "kvindex_store_rewrites", "Streams written again after a loss", figures.rewrites
        )
    stray = CounterMetricFamily("kvindex_stray_messages", "Skipped messages of no stream", labels=["reason"])
    for reason in (RejectReason.TOPIC, RejectReason.FRAMES, RejectReason.LIMIT):
        stray.add_metric([reason], index.stray[reason])
    yield stray


def _of_tasks() -> Metric:
    restarts = CounterMetricFamily("kvindex_task_restarts", "Failures of background work", labels=["task"])
    for name, count in tasks.restarts.items():
        restarts.add_metric([name], count)
    return restarts
