"""Prometheus metrics. Those about streams are read from the fleet at each scrape, so ingest pays nothing."""

from collections.abc import Iterator
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily, Metric
from prometheus_client.registry import Collector

from indexer import core
from indexer.events.types import Reason
from indexer.fleet import Fleet
from indexer.scoring.types import Ranking
from indexer.stream import State, Stream

_SECONDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.5, 2.5, 10)
_STREAM = ["pod", "dp_rank", "model"]


class Metrics:
    def __init__(self, fleet: Fleet) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(_FleetCollector(fleet))
        self._seconds = Histogram(
            "kvindex_request_seconds",
            "Time to answer a POST",
            ["route", "status"],
            buckets=_SECONDS,
            registry=registry,
        )
        self._warnings = Counter("kvindex_warnings", "Warnings in score replies", ["code"], registry=registry)
        self._prompt_tokens = Counter("kvindex_prompt_tokens", "Tokens in scored prompts", registry=registry)
        self._cached_tokens = Counter(
            "kvindex_cached_tokens", "Of those, cached on the best pod", registry=registry
        )
        self._timers: dict[tuple[str, int], Histogram] = {}

    def count_request(self, route: str, status: int, seconds: float) -> None:
        if (route, status) not in self._timers:
            self._timers[route, status] = self._seconds.labels(route, status)
        self._timers[route, status].observe(seconds)

    def count_ranking(self, ranking: Ranking) -> None:
        self._prompt_tokens.inc(ranking.prompt_tokens or 0)
        if ranking.pods:
            self._cached_tokens.inc(ranking.pods[0].cached_tokens)
        for warning in ranking.warnings:
            self._warnings.labels(warning.code).inc()


class _FleetCollector(Collector):
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    def collect(self) -> Iterator[Metric]:
        store = self._fleet.store
        yield InfoMetricFamily("kvindex", "Which core runs", value={"core": core.NAME})
        yield GaugeMetricFamily(
            "kvindex_entries", "Index entries, as --max-blocks counts them", value=store.entries
        )
        stray = CounterMetricFamily(
            "kvindex_stray_messages", "Skipped messages of no stream", labels=["reason"]
        )
        for reason in (Reason.TOPIC, Reason.FRAMES, Reason.LIMIT):
            stray.add_metric([reason], self._fleet.stray[reason])
        yield stray
        streams = [([s.pod, str(s.rank), s.model], s) for s in self._fleet.streams()]
        yield from _stream_totals(streams)
        yield from _stream_details(streams)


def _stream_totals(streams: list[tuple[list[str], Stream]]) -> Iterator[Metric]:
    for name, description in (
        ("messages", "Batches applied"),
        ("redeliveries", "Batches that came again"),
        ("gaps", "Jumps in the sequence"),
        ("restarts", "Engine restarts"),
    ):
        counter = CounterMetricFamily(f"kvindex_stream_{name}", description, labels=_STREAM)
        for labels, stream in streams:
            counter.add_metric(labels, getattr(stream, name))
        yield counter


def _stream_details(streams: list[tuple[list[str], Stream]]) -> list[Metric]:
    state = GaugeMetricFamily("kvindex_stream_state", "1 for the current state", labels=[*_STREAM, "state"])
    blocks = GaugeMetricFamily("kvindex_stream_blocks", "Blocks that can score", labels=[*_STREAM, "tier"])
    orphans = GaugeMetricFamily("kvindex_stream_orphans", "Blocks with no known place", labels=_STREAM)
    rejected = CounterMetricFamily(
        "kvindex_stream_rejected", "Skipped events and messages", labels=[*_STREAM, "reason"]
    )
    drift = GaugeMetricFamily(
        "kvindex_tokenizer_drift", "1 if the engine tokenizes differently", labels=_STREAM
    )
    for labels, stream in streams:
        drift.add_metric(labels, stream.drift is not None)
        for name in get_args(State):
            state.add_metric([*labels, name], name == stream.state)
        for tier, count in stream.ledger.blocks_by_tier().items():
            blocks.add_metric([*labels, tier], count)
        orphans.add_metric(labels, stream.ledger.orphans)
        for reason, count in stream.rejected.items():
            rejected.add_metric([*labels, reason], count)
    return [state, blocks, orphans, rejected, drift]
