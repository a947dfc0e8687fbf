"""Where a service's index is kept: what it can ask of either store, and the memory store's answers."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from indexer.explaining.explainer import explain
from indexer.explaining.types import Explanation
from indexer.fleet import Fleet
from indexer.roster import Roster
from indexer.routing.claims import Claim, ClaimBook
from indexer.scoring.lookup import run_in_memory
from indexer.scoring.scorer import Scorer
from indexer.scoring.types import Query, Ranking
from indexer.status import StreamReport


class WriterFigures(NamedTuple):
    lag_seconds: float
    """How long the oldest change has waited to be written."""
    rewrites: int
    """Streams that were written again, because the store had lost some of them."""


class Keeper(Protocol):
    """All but `start` and `close` raise StoreError while the store cannot answer."""

    fleet: Fleet
    """The streams that this process applies."""
    claims: ClaimBook
    """Our own, and after `rank` those that other replicas had shared by then."""
    on_removed: Callable[[str, str | None], None]
    """Told the pod and the endpoint of a stream that another replica has removed."""

    @property
    def roster(self) -> Roster:
        """The streams that can be scored, as last seen."""

    @property
    def writer_figures(self) -> WriterFigures | None: ...
    async def start(self) -> None: ...
    async def rank(self, query: Query) -> Ranking: ...
    async def explain(self, query: Query) -> Explanation: ...
    async def share(self, claim: Claim, seconds: float) -> None: ...
    async def reports(self) -> list[StreamReport]: ...
    async def check(self) -> None: ...
    async def remove(self, pod: str, everywhere: bool) -> bool:
        """Drop all its ranks; unless `everywhere`, not other replicas'. Returns whether it had any."""

    async def close(self) -> None: ...


class MemoryKeeper:
    writer_figures = None

    def __init__(self, fleet: Fleet) -> None:
        self.fleet = self.roster = fleet
        self.claims = ClaimBook(fleet.settings.max_claim_bytes)
        self.on_removed: Callable[[str, str | None], None] = lambda pod, endpoint: None
        self.scorer = Scorer(fleet.settings)

    async def start(self) -> None:
        pass

    async def rank(self, query: Query) -> Ranking:
        return self.scorer.rank(self.fleet, query)

    async def explain(self, query: Query) -> Explanation:
        return run_in_memory(explain(self.fleet, query, self.fleet, None), self.fleet.store)

    async def share(self, claim: Claim, seconds: float) -> None:
        pass

    async def reports(self) -> list[StreamReport]:
        return [stream.report() for stream in self.fleet.streams()]

    async def check(self) -> None:
        pass

    async def remove(self, pod: str, everywhere: bool) -> bool:
        ranks = self.fleet.ranks_of(pod)
        for rank in ranks:
            self.fleet.forget(pod, rank)
        return bool(ranks)

    async def close(self) -> None:
        pass
