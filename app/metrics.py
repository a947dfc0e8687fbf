"""The Prometheus metrics of requests."""

import time

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector

from app.stages import Stages
from indexer.scoring.types import Ranking

_STAGES = "parse", "tokenize", "lookup", "reply"
_UNSTAGED = {"/v1/tokenize", "/v1/detokenize", "/v1/feedback"}
_SECONDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.5, 2.5, 10)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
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
        self._stage_seconds = Histogram(
            "kvindex_stage_seconds",
            "Time in each stage of a score",
            ["stage"],
            buckets=_SECONDS,
            registry=registry,
        )
        self._stage_timers = {name: self._stage_seconds.labels(name) for name in _STAGES}
        self.unauthorized = Counter("kvindex_unauthorized", "Requests without the key", registry=registry)
        self._timers: dict[tuple[str, int], Histogram] = {}

    def count_request(self, route: str, status: int, stages: Stages) -> None:
        if (route, status) not in self._timers:
            self._timers[route, status] = self._seconds.labels(route, status)
        self._timers[route, status].observe(time.perf_counter() - stages.started)
        started = stages.started
        for name, ended in stages.ends if status == 200 and route not in _UNSTAGED else ():
            self._stage_timers[name].observe(ended - started)
            started = ended

    def count_ranking(self, ranking: Ranking) -> None:
        self._prompt_tokens.inc(ranking.prompt_tokens or 0)
        if ranking.pods:
            self._cached_tokens.inc(ranking.pods[0].cached_tokens)
        for warning in ranking.warnings:
            self._warnings.labels(warning.code).inc()
