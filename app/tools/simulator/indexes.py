"""The two ways in which a router can know the pods' caches: from events, or from its own picks."""

from kvindex.app.tools.simulator.assumptions import Assumptions
from kvindex.app.tools.simulator.cache import BlockPool
from kvindex.app.tools.simulator.request import TraceRequest
from kvindex.app.tools.simulator.workload import Job
from kvindex.indexer.events.topics import Origin
from kvindex.indexer.index.local import LocalIndex
from kvindex.indexer.scoring.scorer import Scorer
from kvindex.indexer.scoring.types import Query, Ranking, Target
from kvindex.indexer.settings import IndexSettings

_MODEL = "simulated"
_TARGET = Target(_MODEL, _MODEL, None)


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
