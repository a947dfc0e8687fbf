"""The routing policies. Each sees the prompt and what a proxy can count, and never the inside of a pod."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kvindex.app.tools.simulator.assumptions import Assumptions
from kvindex.app.tools.simulator.indexes import EventIndex, GuessedIndex
from kvindex.app.tools.simulator.workload import Job
from kvindex.indexer.routing.claims import ClaimBook
from kvindex.indexer.routing.picker import Load, RouteSettings, cost
from kvindex.indexer.routing.router import Router
from kvindex.indexer.settings import DEFAULT_MAX_CLAIM_BYTES

PREFIX_WEIGHT = 4.0
"""In `approximate`, what a whole match is worth, where the gap from the busiest pod to the idlest is 1."""


class InFlight(NamedTuple):
    """What a proxy that streams the replies can count, by pod."""

    requests: list[int]
    """Sent and not finished."""
    prefill_tokens: list[int]
    """What it expected the pod to compute, for the requests that have no first token yet."""


class Pick(NamedTuple):
    pod: int
    prefill_tokens: int
    """What the policy expects the pod to compute."""


class Policy(ABC):
    about: str
    events: EventIndex | None = None
    """Where the pods' events go, if the policy reads them."""

    def __init__(self, assumptions: Assumptions, settings: RouteSettings) -> None:
        self._settings = settings

    @abstractmethod
    def pick(self, job: Job, in_flight: InFlight, now: float) -> Pick: ...


class RoundRobin(Policy):
    about = "Each pod in turn. It is given no loads."

    def pick(self, job: Job, in_flight: InFlight, now: float) -> Pick:
        return Pick(job.number % len(in_flight.requests), job.request.prompt_tokens)


class LeastLoaded(Policy):
    about = "The pod with the fewest requests in flight."

    def pick(self, job: Job, in_flight: InFlight, now: float) -> Pick:
        return Pick(_least(in_flight.requests, job), job.request.prompt_tokens)


class LeastTokens(Policy):
    about = "The pod with the fewest prompt tokens that await a first token, and then the fewest requests."

    def pick(self, job: Job, in_flight: InFlight, now: float) -> Pick:
        loads = list(zip(in_flight.prefill_tokens, in_flight.requests, strict=True))
        return Pick(_least(loads, job), job.request.prompt_tokens)


class Approximate(Policy):
    about = (
        "No events: it remembers what it sent to each pod, up to the cache's true size, and weighs the "
        "share of the prompt that matches against requests in flight."
    )

    def __init__(self, assumptions: Assumptions, settings: RouteSettings) -> None:
        super().__init__(assumptions, settings)
        self._index = GuessedIndex(assumptions)

    def pick(self, job: Job, in_flight: InFlight, now: float) -> Pick:
        to_compute = [job.request.prompt_tokens - cached for cached in self._index.cached_tokens(job)]
        pod = _least(self._costs(to_compute, job.request.prompt_tokens, in_flight), job)
        self._index.note_sent(pod, job)
        return Pick(pod, to_compute[pod])

    def _costs(self, to_compute: list[int], prompt_tokens: int, in_flight: InFlight) -> list[float]:
        gap = max(in_flight.requests) - min(in_flight.requests) or 1
        return [
            PREFIX_WEIGHT * tokens / prompt_tokens + requests / gap
            for tokens, requests in zip(to_compute, in_flight.requests, strict=True)
        ]


class ApproximateCost(Approximate):
    about = "The approximate index, with the cost and loads of route, but no claims or bound on imbalance."

    def _costs(self, to_compute: list[int], prompt_tokens: int, in_flight: InFlight) -> list[float]:
        terms = zip(to_compute, in_flight.prefill_tokens, in_flight.requests, strict=True)
        return [cost(tokens, queued, requests, self._settings) for tokens, queued, requests in terms]


class Affinity(Policy):
    about = "The best /v1/score. Requests in flight only break ties."
    events: EventIndex

    def __init__(self, assumptions: Assumptions, settings: RouteSettings) -> None:
        super().__init__(assumptions, settings)
        self.events = EventIndex(assumptions)

    def pick(self, job: Job, in_flight: InFlight, now: float) -> Pick:
        to_compute = [job.request.prompt_tokens - cached for cached in self.events.cached_tokens(job)]
        pod = _least(list(zip(to_compute, in_flight.requests, strict=True)), job)
        return Pick(pod, to_compute[pod])


class RoutePolicy(Policy):
    about = (
        "/v1/route, given requests in flight, and the prefill that its own replies predicted for those "
        "with no first token yet."
    )
    events: EventIndex

    def __init__(self, assumptions: Assumptions, settings: RouteSettings) -> None:
        super().__init__(assumptions, settings)
        self.events = EventIndex(assumptions)
        self._router = Router(ClaimBook(DEFAULT_MAX_CLAIM_BYTES), settings)

    def pick(self, job: Job, in_flight: InFlight, now: float) -> Pick:
        query, ranking = self.events.rank(job.request)
        row, claim = self._router.route(self.events.index, query, ranking, self._loads(in_flight), now)
        return Pick(self.events.number_of[row.pod], claim.prefill_tokens)

    def _loads(self, in_flight: InFlight) -> Mapping[str, Load]:
        return dict(zip(self.events.names, map(Load, *in_flight), strict=True))


class RouteByRequests(RoutePolicy):
    about = "/v1/route, given only requests in flight."

    def _loads(self, in_flight: InFlight) -> Mapping[str, Load]:
        return dict(zip(self.events.names, map(Load, in_flight.requests), strict=True))


class RouteByClaims(RoutePolicy):
    about = "/v1/route, given no loads. It goes by its claims alone."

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


def _least(costs: Sequence[float] | Sequence[tuple[int, int]], job: Job) -> int:
    """Ties go to each pod in turn."""
    least = min(costs)
    tied = [pod for pod, own in enumerate(costs) if own == least]
    return tied[job.number % len(tied)]
