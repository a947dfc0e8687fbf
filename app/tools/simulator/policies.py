"""The routing policies. Each sees the prompt and what a proxy can count, and never the inside of a pod."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kvindex.app.tools.simulator.assumptions import Assumptions
from kvindex.app.tools.simulator.cache import BlockPool
from kvindex.app.tools.simulator.workload import Batch, TraceRequest
from kvindex.indexer.events.topics import Origin
from kvindex.indexer.index.local import LocalIndex
from kvindex.indexer.routing.book import ClaimBook
from kvindex.indexer.routing.picker import Load, RouteSettings
from kvindex.indexer.routing.router import Router
from kvindex.indexer.scoring.scorer import Scorer
from kvindex.indexer.scoring.sums import RankingSum
from kvindex.indexer.scoring.types import Query, Ranking, Share, Target
from kvindex.indexer.settings import DEFAULT_MAX_CLAIM_BYTES, IndexSettings

_MODEL = "simulated"
_TARGET = Target(_MODEL, _MODEL, None)
PREFIX_WEIGHT = 4.0
"""In `approximate`, what a whole match is worth, where the gap from the busiest pod to the idlest is 1."""


class EventIndex:
    """The service's own index and scorer, for pods that go by numbers."""

    def __init__(self, assumptions: Assumptions) -> None:
        self.index = LocalIndex(IndexSettings(max_blocks=2 * assumptions.pods * assumptions.cache_blocks))
        self.names = [f"pod-{number}" for number in range(assumptions.pods)]
        self.number_of = {name: number for number, name in enumerate(self.names)}
        self._scorer = Scorer(self.index.settings)
        self._next_seq = [0] * assumptions.pods

    def receive(self, pod: int, payload: bytes) -> None:
        self.index.receive(Origin(self.names[pod], _MODEL), self._next_seq[pod], payload)
        self._next_seq[pod] += 1

    def rank(self, request: TraceRequest) -> tuple[Query, Ranking]:
        query = Query(_TARGET, request.tokens(), request.salt, pods=self.names)
        return query, self._scorer.rank(self.index, query)


class InFlight(NamedTuple):
    """What a proxy that streams the replies can count, by pod."""

    requests: list[int]
    """Sent and not finished."""
    prefill_tokens: list[int]
    """What it expected the pod to compute, for the requests that have no first token yet."""


class Pick(NamedTuple):
    """A policy's choice for one request."""

    pod: int
    prefill_tokens: int
    """What the policy expects the pod to compute."""


class Policy(ABC):
    """A way to choose a pod. A subclass's docstring is what the report says of it."""

    events: EventIndex | None = None
    """Where the pods' events go, if the policy reads them."""

    def __init__(self, assumptions: Assumptions, settings: RouteSettings) -> None:
        self._settings = settings

    @abstractmethod
    def pick(self, batch: Batch, in_flight: InFlight, now: float) -> Pick: ...


class RoundRobin(Policy):
    """Picks each pod in turn. It is given no loads."""

    def pick(self, batch: Batch, in_flight: InFlight, now: float) -> Pick:
        return Pick(batch.number % len(in_flight.requests), batch.prompt_tokens)


class LeastLoaded(Policy):
    """Picks the pod with the fewest requests in flight."""

    def pick(self, batch: Batch, in_flight: InFlight, now: float) -> Pick:
        return Pick(_least(in_flight.requests, batch), batch.prompt_tokens)


class LeastTokens(Policy):
    """Picks the pod with the fewest prompt tokens that await a first token, and then the fewest requests."""

    def pick(self, batch: Batch, in_flight: InFlight, now: float) -> Pick:
        loads = list(zip(in_flight.prefill_tokens, in_flight.requests, strict=True))
        return Pick(_least(loads, batch), batch.prompt_tokens)


class Approximate(Policy):
    """Weighs the share of the prompt that matches against requests in flight.

    It reads no events, but remembers what it sent to each pod, up to the cache's true size.
    """

    def __init__(self, assumptions: Assumptions, settings: RouteSettings) -> None:
        super().__init__(assumptions, settings)
        self._block_size = assumptions.block_size
        self._pools = [BlockPool(assumptions.cache_blocks) for _ in range(assumptions.pods)]

    def pick(self, batch: Batch, in_flight: InFlight, now: float) -> Pick:
        total = batch.prompt_tokens
        to_compute = [total] * len(self._pools)
        for _, request, path in batch.jobs:
            for pod, pool in enumerate(self._pools):
                to_compute[pod] -= request.reusable_tokens(pool.held_blocks(path), self._block_size)
        pod = _least(self._costs(to_compute, total, in_flight), batch)
        for job in batch.jobs:
            self._pools[pod].acquire(job.path, 0)
            self._pools[pod].release(job.path, 0)
        return Pick(pod, to_compute[pod])

    def _costs(self, to_compute: list[int], prompt_tokens: int, in_flight: InFlight) -> list[float]:
        gap = max(in_flight.requests) - min(in_flight.requests) or 1
        return [
            PREFIX_WEIGHT * tokens / prompt_tokens + requests / gap
            for tokens, requests in zip(to_compute, in_flight.requests, strict=True)
        ]


class ApproximateCost(Approximate):
    """Uses the approximate index with the cost and loads of route, but no claims or bound on imbalance."""

    def _costs(self, to_compute: list[int], prompt_tokens: int, in_flight: InFlight) -> list[float]:
        affinity, weight = self._settings.affinity, self._settings.request_tokens
        terms = zip(to_compute, in_flight.prefill_tokens, in_flight.requests, strict=True)
        return [affinity * tokens + queued + weight * requests for tokens, queued, requests in terms]


class _EventPolicy(Policy):
    """A policy that reads the pods' events."""

    events: EventIndex

    def __init__(self, assumptions: Assumptions, settings: RouteSettings) -> None:
        super().__init__(assumptions, settings)
        self.events = EventIndex(assumptions)


class Affinity(_EventPolicy):
    """Picks the best /v1/score. Requests in flight only break ties."""

    def pick(self, batch: Batch, in_flight: InFlight, now: float) -> Pick:
        to_compute = [batch.prompt_tokens] * len(self.events.names)
        for job in batch.jobs:
            for row in self.events.rank(job.request)[1].pods:
                to_compute[self.events.number_of[row.pod]] -= row.cached_tokens
        pod = _least(list(zip(to_compute, in_flight.requests, strict=True)), batch)
        return Pick(pod, to_compute[pod])


class RoutePolicy(_EventPolicy):
    """Asks /v1/route.

    It reports requests in flight, and the prefill that was predicted for those with no first token yet.
    """

    def __init__(self, assumptions: Assumptions, settings: RouteSettings) -> None:
        super().__init__(assumptions, settings)
        self._router = Router(ClaimBook(DEFAULT_MAX_CLAIM_BYTES), settings)

    def pick(self, batch: Batch, in_flight: InFlight, now: float) -> Pick:
        index, book = self.events.index, self._router.book
        if check := book.begin_check(now):
            book.end_check(check, index.table.runs(check.keys), index)
        ranked = [self.events.rank(job.request) for job in batch.jobs]
        (query, ranking), shares = ranked[0], list[Share]()
        if len(ranked) > 1:
            rankings = RankingSum()
            for part in ranked:
                self._router.show_claims(index, *part, now)
                rankings.add(part[1], batch.prompt_tokens)
            ranking = rankings.total(_MODEL, batch.prompt_tokens, keeps_zeros=True)
            shares = [Share([each for each, _ in ranked], self.events.names)]
        row, claim, _ = self._router.route(index, query, ranking, self._loads(in_flight), now, shares)
        return Pick(self.events.number_of[row.pod], sum(prompt.prefill_tokens for prompt in claim.prompts))

    def _loads(self, in_flight: InFlight) -> Mapping[str, Load]:
        return dict(zip(self.events.names, map(Load, *in_flight), strict=True))


class RouteByRequests(RoutePolicy):
    """Asks /v1/route, and reports only requests in flight."""

    def _loads(self, in_flight: InFlight) -> Mapping[str, Load]:
        return dict(zip(self.events.names, map(Load, in_flight.requests), strict=True))


class RouteByClaims(RoutePolicy):
    """Asks /v1/route, and reports no loads. The pick goes by claims alone."""

    def _loads(self, in_flight: InFlight) -> Mapping[str, Load]:
        return {}


POLICIES: dict[str, type[Policy]] = {
    "round-robin": RoundRobin,
    "least-loaded": LeastLoaded,
    "approximate": Approximate,
    "affinity": Affinity,
    "route": RoutePolicy,
    "route-requests": RouteByRequests,
    "route-claims": RouteByClaims,
    "least-tokens": LeastTokens,
    "approximate-cost": ApproximateCost,
}
USUAL_POLICIES = ("round-robin", "least-loaded", "approximate", "affinity", "route")


def _least(costs: Sequence[float] | Sequence[tuple[int, int]], batch: Batch) -> int:
    """Return the pod with the least cost. Ties go to each pod in turn."""
    least = min(costs)
    tied = [pod for pod, own in enumerate(costs) if own == least]
    return tied[batch.number % len(tied)]
