"""The two ways in which a router can know the pods' caches: from events, or from its own picks."""

from indexer.events.topics import Origin
from indexer.fleet import Fleet
from indexer.scoring.scorer import Scorer
from indexer.scoring.types import Query, Ranking, Target
from indexer.settings import IndexSettings
from indexer.simulation.assumptions import Assumptions
from indexer.simulation.cache import BlockPool
from indexer.simulation.request import Request
from indexer.simulation.workload import Job

_MODEL = "simulated"
_TARGET = Target(_MODEL, _MODEL, None)


class EventIndex:
    """The service's own index and scorer, for pods that go by numbers."""

    def __init__(self, assumptions: Assumptions) -> None:
        self.fleet = Fleet(IndexSettings(max_blocks=2 * assumptions.pods * assumptions.cache_blocks))
        self.names = [f"pod-{number}" for number in range(assumptions.pods)]
        self.number_of = {name: number for number, name in enumerate(self.names)}
        self._scorer = Scorer(self.fleet.settings)
        self._next_seq = [0] * assumptions.pods

    def receive(self, pod: int, payload: bytes) -> None:
        self.fleet.receive(Origin(self.names[pod], _MODEL), self._next_seq[pod], payload)
        self._next_seq[pod] += 1

    def rank(self, request: Request) -> tuple[Query, Ranking]:
        query = Query(_TARGET, request.tokens(), request.salt, pods=self.names)
        return query, self._scorer.rank(self.fleet, query)

    def cached_tokens(self, job: Job) -> list[int]:
        """By pod."""
        cached = {row.pod: row.cached_tokens for row in self.rank(job.request)[1].pods}
        return [cached[name] for name in self.names]


class GuessedIndex:
    """Takes each pod to hold what was last sent to it, up to its cache's true size."""

    def __init__(self, assumptions: Assumptions) -> None:
        self._block_size = assumptions.block_size
        self._pools = [BlockPool(assumptions.cache_blocks) for _ in range(assumptions.pods)]

    def note_sent(self, pod: int, job: Job) -> None:
        self._pools[pod].acquire(job.path, 0)
        self._pools[pod].release(job.path, 0)

    def cached_tokens(self, job: Job) -> list[int]:
        """By pod."""
        return [job.request.reusable_tokens(p.held_blocks(job.path), self._block_size) for p in self._pools]
