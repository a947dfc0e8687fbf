"""Callers' feedback, which compares our predictions with what the engines then reported."""

import time
from collections import Counter, deque
from collections.abc import Collection, Iterator
from enum import StrEnum, auto
from typing import Annotated, ClassVar

import msgspec
from prometheus_client.core import CounterMetricFamily, Metric

from kvindex.errors import QueryError, UnknownPodError
from kvindex.indexer.index.view import IndexView
from kvindex.indexer.scoring.names import find_candidates, listed

_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**32)]
_KEPT_VERDICTS = 100


class Verdict(StrEnum):
    """How a prediction compares with the engine's own count."""

    AGREES = auto()
    PROMPT_DIFFERS = auto()
    OVERSTATED = auto()
    UNDERSTATED = auto()


class FeedbackBody(msgspec.Struct, frozen=True, kw_only=True):
    """A row of our reply, and then the engine's own `prompt_tokens` and `cached_tokens`."""

    example: ClassVar = {
        "pod": "pod-a",
        "predicted_cached_tokens": 16,
        "prompt_tokens": 31,
        "cached_tokens": 16,
    }

    pod: Annotated[str, msgspec.Meta(min_length=1, max_length=1024)]
    predicted_prompt_tokens: _Count | None = None
    predicted_cached_tokens: _Count
    predicted_claimed_tokens: _Count = 0
    prompt_tokens: _Count
    cached_tokens: _Count

    @property
    def verdict(self) -> Verdict:
        """The comparison. A claim may or may not have come true when the engine looked, so either agrees."""
        if self.predicted_prompt_tokens not in (None, self.prompt_tokens):
            return Verdict.PROMPT_DIFFERS
        if self.cached_tokens < self.predicted_cached_tokens:
            return Verdict.OVERSTATED
        most = self.predicted_cached_tokens + self.predicted_claimed_tokens
        return Verdict.UNDERSTATED if self.cached_tokens > most else Verdict.AGREES


class FeedbackTally:
    """Counts the verdicts of each pod, for as long as the pod is known."""

    def __init__(self) -> None:
        self._counts: dict[str, Counter[str]] = {}
        self._latest: dict[str, deque[tuple[float, Verdict]]] = {}

    def note(self, view: IndexView, report: FeedbackBody) -> Verdict:
        """Count a report, and return its verdict. Raises QueryError."""
        if report.cached_tokens > report.prompt_tokens:
            raise QueryError("cached_tokens: more than prompt_tokens")
        pod = _find_pod(view, report.pod)
        if pod not in self._counts:
            self._keep_only(_pods(view))
            self._counts[pod] = Counter()
            self._latest[pod] = deque(maxlen=_KEPT_VERDICTS)
        self._latest[pod].append((time.monotonic(), report.verdict))
        counts, verdict = self._counts[pod], report.verdict
        counts.update({verdict: 1, "kvindex": report.predicted_cached_tokens, "engine": report.cached_tokens})
        return verdict

    def verdicts_after(self, moment: float) -> dict[str, list[Verdict]]:
        return {pod: [each for at, each in latest if at >= moment] for pod, latest in self._latest.items()}

    def metrics(self, view: IndexView) -> Iterator[Metric]:
        self._keep_only(_pods(view))
        verdicts = CounterMetricFamily("kvindex_feedback", "Predictions checked", labels=["pod", "verdict"])
        tokens = CounterMetricFamily(
            "kvindex_feedback_cached_tokens", "Their cached tokens, by who said so", labels=["pod", "source"]
        )
        for pod, counts in self._counts.items():
            for verdict in Verdict:
                verdicts.add_metric([pod, verdict], counts[verdict])
            for source in ("kvindex", "engine"):
                tokens.add_metric([pod, source], counts[source])
        yield from (verdicts, tokens)

    def _keep_only(self, pods: Collection[str]) -> None:
        self._counts = {pod: counts for pod, counts in self._counts.items() if pod in pods}
        self._latest = {pod: self._latest[pod] for pod in self._counts}


def _pods(view: IndexView) -> set[str]:
    return {pod for pool in view.by_model.values() for pod in pool.by_pod}


def _find_pod(view: IndexView, name: str) -> str:
    pods = {stream.pod for pool in view.by_model.values() for _, stream in find_candidates(pool, [name])[0]}
    if name in pods:
        return name
    if len(pods) != 1:
        raise UnknownPodError(
            f"pod: no single pod goes by {name!r}; there are {listed(_pods(view)) or 'none'}"
        )
    return pods.pop()
