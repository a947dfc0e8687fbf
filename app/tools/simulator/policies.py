"""The routing policies. Each sees the prompt, and what a proxy can count or scrape."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from itertools import count
from typing import NamedTuple, Self

import msgspec

from kvindex.app.tools.simulator.assumptions import Assumptions
from kvindex.app.tools.simulator.cache import BlockPool
from kvindex.app.tools.simulator.pod import SHARED_MEDIUM, Gauges
from kvindex.app.tools.simulator.workload import Batch, Job, TraceRequest
from kvindex.indexer.events.topics import Origin
from kvindex.indexer.index.local import LocalIndex
from kvindex.indexer.index.shared import GENERATIONS_IN_INDEX
from kvindex.indexer.routing.book import ClaimBook
from kvindex.indexer.routing.claims import MAX_HOLD_SECONDS
from kvindex.indexer.routing.picker import Load, RouteSettings
from kvindex.indexer.routing.router import Router
from kvindex.indexer.scoring.scorer import Scorer
from kvindex.indexer.scoring.sums import RankingSum
from kvindex.indexer.scoring.types import Query, Ranking, Share, Target
from kvindex.indexer.settings import DEFAULT_MAX_CLAIM_BYTES, IndexSettings, ModelSettings

_MODEL = "simulated"
_TARGET = Target(_MODEL, _MODEL, None)
_SHARED_ORIGIN = Origin(f"{SHARED_MEDIUM}@{_MODEL}", _MODEL, topic=f"kv@{SHARED_MEDIUM}@{_MODEL}")
PREFIX_WEIGHT = 4.0
"""In `approximate`, what a whole match is worth, where the gap from the busiest pod to the idlest is 1."""


class EventIndex:
    """The service's own index and scorer, for pods that go by numbers."""

    def __init__(self, assumptions: Assumptions) -> None:
        self.index = LocalIndex(_index_settings(assumptions))
        self.names = [f"pod-{number}" for number in range(assumptions.pods)]
        self.number_of = {name: number for number, name in enumerate(self.names)}
        self._scorer = Scorer(self.index.settings)
        self._next_seq = [0] * assumptions.pods
        self._shared_seqs = count(1)

    def receive(self, pod: int, payload: bytes) -> None:
        self.index.receive(Origin(self.names[pod], _MODEL), self._next_seq[pod], payload)
        self._next_seq[pod] += 1

    def receive_shared(self, payload: bytes) -> None:
        self.index.receive(_SHARED_ORIGIN, next(self._shared_seqs), payload)

    def restart(self, pod: int, now: float) -> None:
        """Hear the first message of a pod's new life."""
        self._next_seq[pod] = 0
        self.receive(pod, msgspec.msgpack.encode([now, [{"type": "AllBlocksCleared"}], 0]))

    def rank(self, request: TraceRequest, names: Sequence[str]) -> tuple[Query, Ranking]:
        query = Query(_TARGET, request.tokens(), request.salt, pods=names)
        return query, self._scorer.rank(self.index, query)

    def cached_tokens(self, request: TraceRequest) -> dict[int, int]:
        return {self.number_of[row.pod]: row.cached_tokens for row in self.rank(request, self.names)[1].pods}


def _index_settings(fleet: Assumptions) -> IndexSettings:
    """Give the index room for every tier, and weigh each by the share of a prefill that a load saves."""
    num_blocks = (
        fleet.pods * (fleet.cache_blocks + fleet.cpu_blocks) + GENERATIONS_IN_INDEX * fleet.shared_blocks
    )
    speeds = {"cpu": fleet.cpu_load_speed, SHARED_MEDIUM.lower(): fleet.shared_load_speed}
    return IndexSettings(
        models={_MODEL: ModelSettings(offload_chunk_tokens=fleet.block_size)} if fleet.shared_blocks else {},
        tier_weights={tier: max(0, 1 - fleet.prefill_speed / speed) for tier, speed in speeds.items()},
        max_blocks=2 * num_blocks,
    )


class InFlight(NamedTuple):
    """What one router knows of the fleet, by pod. It counts only the requests that it sent itself."""

    requests: list[int]
    """Sent and not finished."""
    prefill_tokens: list[int]
    """What it expected the pod to compute, for the requests that have no first token yet."""
    up: list[int]
    """The pods that take requests."""
    gauges: Sequence[Callable[[], Gauges]]
    """Each reads an engine's metrics."""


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
        self._assumptions = assumptions
        self._settings = settings

    def another(self) -> Self:
        """Make another router of this kind, which knows nothing of this one's requests."""
        return type(self)(self._assumptions, self._settings)

    @abstractmethod
    def pick(self, batch: Batch, in_flight: InFlight, now: float) -> Pick: ...

    def see_first_token(self, job: Job, pod: int) -> None:  # noqa: B027
        """Learn that a request which this router sent has its first token."""

    def see_end(self, job: Job, pod: int) -> None:  # noqa: B027
        """Learn that a request which this router sent has ended."""


class RoundRobin(Policy):
    """Picks each pod in turn. It is given no loads."""

    _turn = -1

    def pick(self, batch: Batch, in_flight: InFlight, now: float) -> Pick:
        self._turn += 1
        return Pick(in_flight.up[self._turn % len(in_flight.up)], batch.prompt_tokens)


class LeastLoaded(Policy):
    """Picks the pod with the fewest requests in flight."""

    def pick(self, batch: Batch, in_flight: InFlight, now: float) -> Pick:
        return Pick(least(in_flight.requests, in_flight.up, batch), batch.prompt_tokens)


class LeastTokens(Policy):
    """Picks the pod with the fewest prompt tokens that await a first token, and then the fewest requests."""

    def pick(self, batch: Batch, in_flight: InFlight, now: float) -> Pick:
        loads = list(zip(in_flight.prefill_tokens, in_flight.requests, strict=True))
        return Pick(least(loads, in_flight.up, batch), batch.prompt_tokens)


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
        for job in batch.jobs:
            for pod, pool in enumerate(self._pools):
                to_compute[pod] -= job.request.reusable_tokens(pool.held_blocks(job.path), self._block_size)
        pod = least(self._costs(to_compute, total, in_flight), in_flight.up, batch)
        for job in batch.jobs:
            self._pools[pod].keep(job.path)
        return Pick(pod, to_compute[pod])

    def _costs(self, to_compute: list[int], prompt_tokens: int, in_flight: InFlight) -> list[float]:
        loads = [in_flight.requests[pod] for pod in in_flight.up]
        gap = max(loads) - min(loads) or 1
        return [
            PREFIX_WEIGHT * tokens / prompt_tokens + requests / gap
            for tokens, requests in zip(to_compute, in_flight.requests, strict=True)
        ]


class ApproximateCost(Approximate):
    """Uses the approximate index with the loads and weights of route, but nothing that needs claims."""

    def _costs(self, to_compute: list[int], prompt_tokens: int, in_flight: InFlight) -> list[float]:
        affinity, weight = self._settings.affinity, self._settings.request_tokens
        terms = zip(to_compute, in_flight.prefill_tokens, in_flight.requests, strict=True)
        return [affinity * tokens + queued + weight * requests for tokens, queued, requests in terms]


class EventPolicy(Policy):
    """A policy that reads the pods' events."""

    events: EventIndex

    def __init__(
        self, assumptions: Assumptions, settings: RouteSettings, events: EventIndex | None = None
    ) -> None:
        super().__init__(assumptions, settings)
        self.events = events or EventIndex(assumptions)

    def another(self) -> Self:
        """All routers hear the same events, so one index serves them."""
        return type(self)(self._assumptions, self._settings, self.events)


class Affinity(EventPolicy):
    """Picks the best /v1/score. Requests in flight only break ties."""

    def pick(self, batch: Batch, in_flight: InFlight, now: float) -> Pick:
        to_compute = [batch.prompt_tokens] * len(self.events.names)
        for job in batch.jobs:
            for pod, cached in self.events.cached_tokens(job.request).items():
                to_compute[pod] -= cached
        pod = least(list(zip(to_compute, in_flight.requests, strict=True)), in_flight.up, batch)
        return Pick(pod, to_compute[pod])


class RoutePolicy(EventPolicy):
    """Asks /v1/route.

    It reports requests in flight, and the prefill that was predicted for those with no first token yet.
    """

    _hold_seconds: float | None = None

    def __init__(
        self, assumptions: Assumptions, settings: RouteSettings, events: EventIndex | None = None
    ) -> None:
        super().__init__(assumptions, settings, events)
        self._router = Router(ClaimBook(DEFAULT_MAX_CLAIM_BYTES), settings)

    def pick(self, batch: Batch, in_flight: InFlight, now: float) -> Pick:
        index, book = self.events.index, self._router.book
        if check := book.begin_check(now):
            book.end_check(check, index.table.runs(check.keys), index)
        names = [self.events.names[pod] for pod in in_flight.up]
        ranked = [self.events.rank(job.request, names) for job in batch.jobs]
        (query, ranking), shares = ranked[0], list[Share]()
        if len(ranked) > 1:
            rankings = RankingSum()
            for part in ranked:
                self._router.show_claims(index, *part, now)
                rankings.add(part[1], batch.prompt_tokens)
            ranking = rankings.total(_MODEL, batch.prompt_tokens, keeps_zeros=True)
            shares = [Share([each for each, _ in ranked], names)]
        loads = self._loads(in_flight)
        row, claim, _ = self._router.route(index, query, ranking, loads, now, shares, self._hold_seconds)
        self._keep(batch, claim.id)
        return Pick(self.events.number_of[row.pod], sum(prompt.prefill_tokens for prompt in claim.prompts))

    def _keep(self, batch: Batch, claim_id: str) -> None:
        """Note a claim's id. A caller that ends no claims has no use for it."""

    def _loads(self, in_flight: InFlight) -> Mapping[str, Load]:
        requests, queued = in_flight.requests, in_flight.prefill_tokens
        return {self.events.names[pod]: Load(requests[pod], queued[pod]) for pod in in_flight.up}


class RouteByRequests(RoutePolicy):
    """Asks /v1/route, and reports only requests in flight."""

    def _loads(self, in_flight: InFlight) -> Mapping[str, Load]:
        return {self.events.names[pod]: Load(in_flight.requests[pod]) for pod in in_flight.up}


class RouteByClaims(RoutePolicy):
    """Asks /v1/route, and reports no loads. The pick goes by claims alone."""

    def _loads(self, in_flight: InFlight) -> Mapping[str, Load]:
        return {}


class RouteHeld(RouteByClaims):
    """Asks /v1/route, and reports no loads. It holds each claim, and ends it with its request."""

    _hold_seconds = MAX_HOLD_SECONDS

    def __init__(
        self, assumptions: Assumptions, settings: RouteSettings, events: EventIndex | None = None
    ) -> None:
        super().__init__(assumptions, settings, events)
        self._claims: dict[int, tuple[str, set[int]]] = {}
        """By job: its claim, and the jobs of that claim that have not ended."""

    def _keep(self, batch: Batch, claim_id: str) -> None:
        numbers = {job.number for job in batch.jobs}
        self._claims |= dict.fromkeys(numbers, (claim_id, numbers))

    def see_end(self, job: Job, pod: int) -> None:
        claim_id, running = self._claims.pop(job.number)
        running.remove(job.number)
        if not running:
            self._router.book.end(claim_id)


def least(costs: Sequence[float] | Sequence[tuple[int, int]], pods: Sequence[int], batch: Batch) -> int:
    """Return the one of `pods` with the least cost. Ties go to each in turn."""
    lowest = min(costs[pod] for pod in pods)
    tied = [pod for pod in pods if costs[pod] == lowest]
    return tied[batch.number % len(tied)]
