"""The Prometheus metrics of the event loop's load: its delay, ingest's backlog and the requests that wait."""

import asyncio
import time
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from kvindex.app.loop_share import LoopShare
from kvindex.app.monitoring.histogram import Durations, histogram
from kvindex.indexer.ingest.ingestor import Ingestor

_SAMPLE_SECONDS = 0.1


class LoadMetrics:
    """Owns the samples of the loop's delay."""

    def __init__(self, ingestor: Ingestor, share: LoopShare) -> None:
        self._ingestor = ingestor
        self._share = share
        self._delays = Durations()

    async def run(self) -> None:
        """Measure how late a timer fires, until cancelled."""
        while True:
            due = time.monotonic() + _SAMPLE_SECONDS
            await asyncio.sleep(_SAMPLE_SECONDS)
            self._delays.add(max(0, time.monotonic() - due))

    def collect(self) -> Iterator[Metric]:
        backlog = time.monotonic() - self._ingestor.level_of_all()
        yield GaugeMetricFamily(
            "kvindex_ingest_backlog_seconds", "The longest that an event may have waited", backlog
        )
        yield histogram("kvindex_loop_delay_seconds", "How late a timer fires", [], [((), self._delays)])
        yield GaugeMetricFamily(
            "kvindex_waiting_requests", "Requests that wait for their turn", self._share.num_waiting
        )
        yield CounterMetricFamily(
            "kvindex_shed_requests", "Requests refused for lack of time", self._share.refused
        )
