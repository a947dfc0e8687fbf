"""Callers' feedback, which compares our predictions with what the engines then reported."""

import time
from collections import Counter, deque
from collections.abc import Collection, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Annotated

import msgspec
from prometheus_client.core import CounterMetricFamily, Metric

from kvindex.app.lessons import SIGN_SECONDS, Lesson, Lessons
from kvindex.errors import QueryError, UnknownPodError
from kvindex.indexer.backends.memory import IndexBackend
from kvindex.indexer.index.doubts import Doubt, DoubtKind
from kvindex.indexer.index.layout import Layout
from kvindex.indexer.index.learned import MAY_DROP, Learned
from kvindex.indexer.index.view import IndexView
from kvindex.indexer.scoring.names import find_candidates, listed

_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**32)]
_KEPT_VERDICTS = 100
_ENOUGH_REPORTS = 20
_ENOUGH_DISAGREEMENTS = 3
_KEPT_VOTES = 10
_ENOUGH_VOTES = 8


class Verdict(StrEnum):
    """How a prediction compares with the engine's own count."""

    AGREES = auto()
    PROMPT_DIFFERS = auto()
    OVERSTATED = auto()
    UNDERSTATED = auto()


_CONTRADICTIONS = {
    Verdict.PROMPT_DIFFERS: (0.02, Doubt(DoubtKind.PROMPTS_DIFFER)),
    Verdict.OVERSTATED: (0.2, Doubt(DoubtKind.OVERSTATED)),
    Verdict.UNDERSTATED: (0.2, Doubt(DoubtKind.UNDERSTATED)),
}
"""By verdict, the share of reports that timing can explain, as in the alerts, and the doubt above it."""


def is_common(verdict: Verdict, verdicts: Sequence[Verdict]) -> bool:
    count, share = verdicts.count(verdict), _CONTRADICTIONS[verdict][0]
    return count >= _ENOUGH_DISAGREEMENTS and count > share * max(len(verdicts), _ENOUGH_REPORTS)


class FeedbackBody(msgspec.Struct, frozen=True, kw_only=True):
    """A row of our reply, and then the engine's own `prompt_tokens` and `cached_tokens`."""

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

    def shows_drop(self, layout: Layout) -> bool | None:
        """Whether the engine gave up the hit's last block. None if the report fits neither answer."""
        whole = self.predicted_cached_tokens + layout.alignment * layout.drops_last_block
        if self.verdict is Verdict.PROMPT_DIFFERS:
            return None
        return {0: False, layout.alignment: True}.get(whole - self.cached_tokens)


@dataclass(slots=True)
class _Record:
    """One pod's feedback."""

    restarts: int = 0
    counts: Counter[str] = field(default_factory=Counter)
    """Of the reports that came to this replica."""
    verdicts: deque[Verdict] = field(default_factory=lambda: deque(maxlen=_KEPT_VERDICTS))
    times: deque[float] = field(default_factory=lambda: deque(maxlen=_KEPT_VERDICTS))
    """These two have the latest of all replicas' reports, since the pod's last restart."""
    doubt: Doubt | None = None
    drops_last_block: bool = False
    """The rule by which those predictions were made."""
    votes: deque[bool | None] = field(default_factory=lambda: deque(maxlen=_KEPT_VOTES))
    """What our latest reports of a hit say of that rule."""


class FeedbackTally:
    """Counts each pod's verdicts for as long as it is known, and clears `exact` while they contradict us."""

    def __init__(self, backend: IndexBackend, lessons: Lessons) -> None:
        self._backend = backend
        self._lessons = lessons
        self._records: dict[str, _Record] = {}
        self._unshared: dict[str, deque[Verdict]] = {}

    def note(self, report: FeedbackBody) -> Verdict:
        """Count a report, and return its verdict. Raises QueryError."""
        if report.cached_tokens > report.prompt_tokens:
            raise QueryError("cached_tokens: more than prompt_tokens")
        pod, verdict = _find_pod(self._backend.view, report.pod), report.verdict
        record = self._weigh(pod, [verdict])
        counts = record.counts
        counts.update({verdict: 1, "kvindex": report.predicted_cached_tokens, "engine": report.cached_tokens})
        self._unshared.setdefault(pod, deque(maxlen=_KEPT_VERDICTS)).append(verdict)
        is_hit = report.predicted_cached_tokens or report.cached_tokens
        if is_hit and not (report.predicted_claimed_tokens and verdict is Verdict.AGREES):
            self._vote(pod, record, report)
        return verdict

    def note_shared(self, verdicts: Mapping[str, Sequence[Verdict]]) -> None:
        """Take in the verdicts that another replica has had."""
        for pod in verdicts.keys() & _pods(self._backend.view):
            self._weigh(pod, verdicts[pod])

    def take_unshared(self) -> dict[str, list[Verdict]]:
        unshared, self._unshared = self._unshared, {}
        return {pod: list(verdicts) for pod, verdicts in unshared.items()}

    def verdicts_after(self, moment: float, contradicted: Container[str]) -> dict[str, list[Verdict]]:
        """Return each pod's recent verdicts, and for a contradicted pod all on which that rests."""
        return {
            pod: [
                verdict
                for at, verdict in zip(record.times, record.verdicts, strict=True)
                if at >= moment or pod in contradicted
            ]
            for pod, record in self._records.items()
        }

    def metrics(self) -> Iterator[Metric]:
        self._keep_only(_pods(self._backend.view))
        verdicts = CounterMetricFamily("kvindex_feedback", "Predictions checked", labels=["pod", "verdict"])
        tokens = CounterMetricFamily(
            "kvindex_feedback_cached_tokens", "Their cached tokens, by who said so", labels=["pod", "source"]
        )
        for pod, record in self._records.items():
            for verdict in Verdict:
                verdicts.add_metric([pod, verdict], record.counts[verdict])
            for source in ("kvindex", "engine"):
                tokens.add_metric([pod, source], record.counts[source])
        yield from (verdicts, tokens)

    def _vote(self, pod: str, record: _Record, report: FeedbackBody) -> None:
        """Learn whether a pod gives up each hit's last block, once nearly all its reports say the same."""
        for model, table in self._backend.view.by_model.items():
            layout = next((stream.layout for stream in table.by_pod.get(pod, ()) if stream.layout), None)
            if not layout or layout.style.scheme.lookahead:
                continue
            record.votes.append(drops := report.shows_drop(layout))
            if drops is None or record.votes.count(drops) < _ENOUGH_VOTES:
                continue
            if drops != layout.drops_last_block or (layout.unseen and MAY_DROP in layout.unseen.doubts):
                self._lessons.give(Lesson(model, pod, Learned(drops_last_block=drops)))
                if drops:
                    self._lessons.give(Lesson(model, None, Learned(sibling_drops=True)), SIGN_SECONDS)
                self._weigh(pod, [])

    def _weigh(self, pod: str, verdicts: Sequence[Verdict]) -> _Record:
        view = self._backend.view
        if pod not in self._records:
            self._keep_only(_pods(view))
        record = self._records.get(pod) or self._records.setdefault(pod, _Record())
        streams = [stream for table in view.by_model.values() for stream in table.by_pod.get(pod, ())]
        restarts = sum(stream.restarts for stream in streams)
        is_new_pod = record.doubt and not any(record.doubt in stream.doubts for stream in streams)
        drops = any(stream.layout and stream.layout.drops_last_block for stream in streams)
        if restarts != record.restarts or is_new_pod or drops != record.drops_last_block:
            record = self._records[pod] = _Record(restarts, record.counts, drops_last_block=drops)
        record.verdicts += verdicts
        record.times += [time.monotonic()] * len(verdicts)
        doubts = (
            doubt for verdict, (_, doubt) in _CONTRADICTIONS.items() if is_common(verdict, record.verdicts)
        )
        record.doubt = next(doubts, None)
        self._backend.contradict(pod, record.doubt)
        return record

    def _keep_only(self, pods: Collection[str]) -> None:
        self._records = {pod: record for pod, record in self._records.items() if pod in pods}
        self._unshared = {pod: verdicts for pod, verdicts in self._unshared.items() if pod in pods}


def _pods(view: IndexView) -> set[str]:
    return {pod for table in view.by_model.values() for pod in table.by_pod}


def _find_pod(view: IndexView, name: str) -> str:
    pods = {stream.pod for table in view.by_model.values() for _, stream in find_candidates(table, [name])[0]}
    if name in pods:
        return name
    if len(pods) != 1:
        raise UnknownPodError(
            f"pod: no single pod goes by {name!r}; there are {listed(_pods(view)) or 'none'}"
        )
    return pods.pop()
