"""The Prometheus metrics of the store and the streams, read at each scrape so that ingest pays nothing."""

import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily, Metric

from kvindex.app.monitoring.feedback import FeedbackTally
from kvindex.app.snapshots import Snapshots
from kvindex.errors import StoreError
from kvindex.indexer import core
from kvindex.indexer.backends.memory import IndexBackend
from kvindex.indexer.events.types import RejectReason
from kvindex.indexer.index.status import State, StreamReport

if TYPE_CHECKING:
    from kvindex.app.discovery.watch import PodWatch

_STREAM = ["pod", "dp_rank", "model"]
_Figure = tuple[
    type[CounterMetricFamily] | type[GaugeMetricFamily], str, str, Callable[[StreamReport], float]
]
_FIGURES: tuple[_Figure, ...] = (
    (CounterMetricFamily, "stream_messages", "Batches applied", lambda report: report.messages),
    (
        CounterMetricFamily,
        "stream_redeliveries",
        "Batches that came again",
        lambda report: report.redeliveries,
    ),
    (CounterMetricFamily, "stream_gaps", "Jumps in the sequence", lambda report: report.status.gaps),
    (CounterMetricFamily, "stream_restarts", "Engine restarts", lambda report: report.status.restarts),
    (CounterMetricFamily, "stream_replays", "Catch-ups by replay", lambda report: report.replays),
    (CounterMetricFamily, "stream_replayed", "Batches that a replay brought", lambda report: report.replayed),
    (
        CounterMetricFamily,
        "stream_failed_replays",
        "Replays with no answer",
        lambda report: report.failed_replays,
    ),
    (
        GaugeMetricFamily,
        "stream_lag_seconds",
        "Age of the last batch when read",
        lambda report: report.lag_seconds,
    ),
    (GaugeMetricFamily, "stream_orphans", "Blocks with no known place", lambda report: report.status.orphans),
    (
        GaugeMetricFamily,
        "tokenizer_drift",
        "1 if the engine tokenizes differently",
        lambda report: report.drifts,
    ),
)


class IndexMetrics:
    """Reads the metrics of the store, the streams, the snapshots, discovery, claims and feedback."""

    def __init__(
        self,
        backend: IndexBackend,
        feedback: FeedbackTally,
        snapshots: Snapshots | None,
        discovery: "PodWatch | None",
    ) -> None:
        self._backend = backend
        self._feedback = feedback
        self._snapshots = snapshots
        self._discovery = discovery

    async def collect(self) -> list[Metric]:
        backend = self._backend
        try:
            reports, is_up = await backend.reports(), True
        except StoreError:
            reports, is_up = [stream.report() for stream in backend.index.streams()], False
        return [*_of_store(backend, is_up), *self._of_sources(), *self._of_routing(), *_of_streams(reports)]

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


def _of_streams(reports: list[StreamReport]) -> Iterator[Metric]:
    labelled = [([r.status.pod, str(r.status.dp_rank), r.status.model], r) for r in reports]
    for kind, name, description, read in _FIGURES:
        metric = kind(f"kvindex_{name}", description, labels=_STREAM)
        for labels, report in labelled:
            metric.add_metric(labels, read(report))
        yield metric
    state = GaugeMetricFamily("kvindex_stream_state", "1 for the current state", labels=[*_STREAM, "state"])
    blocks = GaugeMetricFamily("kvindex_stream_blocks", "Blocks that can score", labels=[*_STREAM, "tier"])
    rejected = CounterMetricFamily(
        "kvindex_stream_rejected", "Skipped events and messages", labels=[*_STREAM, "reason"]
    )
    dropped = CounterMetricFamily(
        "kvindex_stream_dropped", "Items pushed out of a full queue", labels=[*_STREAM, "queue"]
    )
    for labels, report in labelled:
        dropped.add_metric([*labels, "held"], report.dropped_while_held)
        dropped.add_metric([*labels, "orphans"], report.dropped_while_waiting)
        for name in (State.LIVE, State.PARTIAL, State.DOWN):
            state.add_metric([*labels, name], name == report.status.state)
        for tier, count in report.status.blocks.items():
            blocks.add_metric([*labels, tier], count)
        for reason, count in report.rejected.items():
            rejected.add_metric([*labels, reason], count)
    yield from (state, blocks, rejected, dropped)
