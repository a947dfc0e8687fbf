"""The Prometheus metrics of requests."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from operator import itemgetter
from typing import TYPE_CHECKING, get_args

from prometheus_client import ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from kvindex.app.monitoring.histogram import BOUNDS, Durations, histogram
from kvindex.app.monitoring.stages import Stage, Stages
from kvindex.budget import BodyBudget
from kvindex.indexer.events.topics import MAX_NAME_LENGTH
from kvindex.indexer.scoring.scorer import BriefRanking
from kvindex.indexer.scoring.types import PodScore, Ranking, WarningCode

if TYPE_CHECKING:
    from kvindex.app.monitoring.tracing import Tracing

_UNSTAGED = {"/v1/tokenize", "/v1/detokenize", "/v1/feedback", "/v1/explain", "/v1/claims/{claim_id}"}
_CACHED = itemgetter(1)
_COUNTED_AT_ONCE = 32
_MOST_SIGHTINGS = 64
_MOST_MODELS = 1024
_OF_PICKS = (
    ("kvindex_picked_prompt_tokens", "Tokens in prompts that were routed or claimed"),
    ("kvindex_picked_cached_tokens", "Of those, cached on the pod that was picked"),
)


class Sightings:
    """The last few different names that were seen."""

    def __init__(self) -> None:
        self._times: dict[str, float] = {}

    def note(self, name: str) -> None:
        self._times.pop(name, None)
        self._times[name] = time.monotonic()
        if len(self._times) > _MOST_SIGHTINGS:
            del self._times[next(iter(self._times))]

    def after(self, moment: float) -> list[str]:
        return [name for name, seen in self._times.items() if seen >= moment]


class RequestMetrics:
    """Counts requests and their rankings, in plain numbers, since only the event loop touches them."""

    def __init__(self, budget: BodyBudget, tracing: "Tracing | None" = None) -> None:
        self._budget = budget
        self._tracing = tracing
        self.unauthorized = self.prompt_tokens = self.cached_tokens = 0
        self._requests: defaultdict[tuple[str, int], Durations] = defaultdict(Durations)
        self._uncounted: list[tuple[str, int, Stages]] = []
        self._picked: dict[str, list[int]] = {}
        """By model: the prompts' tokens, and those that the picked pods held."""
        self.warnings: Counter[str] = Counter()
        self.unknown_models: Sightings = Sightings()
        self.unknown_pods: Sightings = Sightings()
        self._stages = {name: Durations() for name in get_args(Stage)}
        self._process = ProcessCollector(registry=None)

    def count_request(
        self, method: str, route: str, status: int, headers: Mapping[bytes, bytes], stages: Stages
    ) -> None:
        """Count and trace a request whose reply has just been sent."""
        stages.end("reply")
        if self._tracing:
            self._tracing.record(method, route, status, headers, stages)
        # Counting many in a row costs each less, since the code is then in the processor's cache.
        self._uncounted.append((route, status, stages))
        if len(self._uncounted) >= _COUNTED_AT_ONCE:
            self._catch_up()

    @property
    def requests(self) -> Mapping[tuple[str, int], Durations]:
        """The requests' durations, by route and status."""
        self._catch_up()
        return self._requests

    def _catch_up(self) -> None:
        for route, status, stages in self._uncounted:
            started = stages.started
            self._requests[route, status].add(stages.ends[-1][1] - started)
            for name, ended in stages.ends if status == 200 and route not in _UNSTAGED else ():
                self._stages[name].add(ended - started)
                started = ended
        self._uncounted.clear()

    def count_ranking(self, ranking: Ranking) -> None:
        self.prompt_tokens += ranking.prompt_tokens or 0
        if isinstance(ranking, BriefRanking):
            self.cached_tokens += max(map(_CACHED, ranking.worths))
        elif ranking.pods:
            self.cached_tokens += ranking.pods[0].cached_tokens
        for warning in ranking.warnings:
            self.warnings[warning.code] += 1
            if warning.code == "unknown_model" and ranking.model:
                self.unknown_models.note(ranking.model[:MAX_NAME_LENGTH])
            elif warning.code == "unknown_pod":
                names = [row.pod for row in ranking.pods if row.state == "unknown"]
                if isinstance(ranking, BriefRanking):
                    names = ranking.candidates.unknown
                for name in names[:_MOST_SIGHTINGS]:
                    self.unknown_pods.note(name[:MAX_NAME_LENGTH])

    def count_pick(self, ranking: Ranking, pod: PodScore) -> None:
        """Count the hit of the pod that a prompt goes to. A model that no pod serves has the name ''."""
        model = ranking.model or ""
        if model not in self._picked:
            is_unknown = any(warning.code == "unknown_model" for warning in ranking.warnings)
            model = "" if is_unknown or len(self._picked) >= _MOST_MODELS else model
            self._picked.setdefault(model, [0, 0])
        tokens = self._picked[model]
        tokens[0] += ranking.prompt_tokens or 0
        tokens[1] += pod.cached_tokens

    def score_counts(self) -> list[int]:
        """Count the answered requests for a ranking, by any route, in each bucket of the histogram."""
        rows = [
            durations.counts
            for (route, status), durations in self.requests.items()
            if status == 200 and route not in (*_UNSTAGED, "/v1/claims")
        ]
        return [sum(row[i] for row in rows) for i in range(len(BOUNDS) + 1)]

    def collect(self) -> Iterator[Metric]:
        yield from self._process.collect()
        yield histogram(
            "kvindex_request_seconds", "Time to answer a request", ["route", "status"], self.requests.items()
        )
        stages = [([name], durations) for name, durations in self._stages.items()]
        yield histogram("kvindex_stage_seconds", "Time in each stage of a score", ["stage"], stages)
        warnings = CounterMetricFamily("kvindex_warnings", "Warnings in score replies", labels=["code"])
        for code in WarningCode:  # A rate would miss the first warnings of a series that began with them.
            warnings.add_metric([code], self.warnings[code])
        yield warnings
        yield CounterMetricFamily("kvindex_prompt_tokens", "Tokens in scored prompts", self.prompt_tokens)
        yield CounterMetricFamily(
            "kvindex_cached_tokens", "Of those, cached on the best pod", self.cached_tokens
        )
        for column, (name, about) in enumerate(_OF_PICKS):
            picked = CounterMetricFamily(name, about, labels=["model"])
            for model, tokens in self._picked.items():
                picked.add_metric([model], tokens[column])
            yield picked
        yield CounterMetricFamily("kvindex_unauthorized", "Requests without the key", self.unauthorized)
        yield GaugeMetricFamily("kvindex_buffered_bytes", "Request bodies in memory", self._budget.num_bytes)
        yield GaugeMetricFamily("kvindex_max_buffered_bytes", "Their budget", self._budget.max_bytes)
