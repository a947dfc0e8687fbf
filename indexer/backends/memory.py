"""The interface of an index backend, and the backend that answers from this process's memory."""

import asyncio
import time
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple, Protocol

from kvindex.indexer.explaining.explainer import explain
from kvindex.indexer.explaining.types import Explanation
from kvindex.indexer.index.doubts import Doubt
from kvindex.indexer.index.local import LocalIndex
from kvindex.indexer.index.status import StreamReport
from kvindex.indexer.index.view import IndexView
from kvindex.indexer.routing.book import ClaimBook
from kvindex.indexer.routing.claims import Claim
from kvindex.indexer.scoring.lookup import run_in_memory
from kvindex.indexer.scoring.scorer import Scorer
from kvindex.indexer.scoring.types import Query, Ranking

_REPORTS_AT_ONCE = 256


class WriterFigures(NamedTuple):
    """The figures that a shared store's writer gives for metrics."""

    lag_seconds: float
    """How long the oldest change has waited to be written."""
    rewrites: int
    """Streams that were written again, because the store had lost some of them."""
    overdue_seconds: float
    """The lag, less any wait by choice."""


class IndexBackend(Protocol):
    """The place where a service's index is kept, and all that the service can ask of it.

    All but `start` and `close` raise StoreError while the store cannot answer.
    """

    index: LocalIndex
    """The streams that this process applies."""
    claims: ClaimBook
    """Our own, and after `rank` those that other replicas had shared by then."""

    @property
    def view(self) -> IndexView:
        """The streams that can be scored, as last seen."""

    @property
    def writer_figures(self) -> WriterFigures | None: ...
    async def start(self) -> None:
        """Check the store. A refusal raises StoreRefusedError, and an absence is waited for."""

    async def run(self) -> None:
        """Watch the store until cancelled."""

    async def rank(self, query: Query) -> Ranking:
        """Rank the pods, and end the claims' prefills that the index shows to be over."""

    async def explain(self, query: Query) -> Explanation: ...
    async def share(self, claim: Claim, seconds: float) -> None: ...
    async def end_claim(self, claim_id: str) -> None:
        """End a claim on every replica. After a StoreError it has ended here, and the others hear later."""

    def contradict(self, pod: str, doubt: Doubt | None) -> None:
        """Give this replica's answers for a pod a doubt, or None, until the pod restarts."""

    async def reports(self) -> list[StreamReport]: ...
    async def check(self) -> None: ...
    async def remove(self, pod: str) -> None:
        """Drop a pod's ranks, except those that another replica writes."""

    async def delete(self, dialled: Mapping[str, Collection[str]]) -> bool:
        """Delete pods for every replica, all or none, given the endpoints at which this one dials each.

        Returns whether any was known.
        """

    async def take_deletions(self) -> dict[str, list[str]]:
        """Drop the pods that a shared store newly notes as deleted. Returns their endpoints."""

    async def close(self) -> None: ...


class MemoryBackend:
    """Answers from the local index, so it has no store to start, watch, check or close."""

    writer_figures = None

    def __init__(self, index: LocalIndex, before_reading: Callable[[], None] = lambda: None) -> None:
        """`before_reading` lets whoever feeds the index mark the streams that are late."""
        self._before_reading = before_reading
        self.index = self.view = index
        self.claims = ClaimBook(index.settings.max_claim_bytes)
        self.scorer = Scorer(index.settings)

    async def start(self) -> None:
        pass

    async def run(self) -> None:
        pass

    async def rank(self, query: Query) -> Ranking:
        self._before_reading()
        if self.claims.prefilling and (check := self.claims.begin_check(time.monotonic())):
            self.claims.end_check(check, self.index.table.runs(check.keys), self.index)
        return self.scorer.rank(self.index, query)

    async def explain(self, query: Query) -> Explanation:
        self._before_reading()
        return run_in_memory(explain(self.index, query, self.index, None), self.index.table)

    async def share(self, claim: Claim, seconds: float) -> None:
        pass

    async def end_claim(self, claim_id: str) -> None:
        self.claims.end(claim_id)

    def contradict(self, pod: str, doubt: Doubt | None) -> None:
        for stream in self.index.streams_of(pod):
            stream.set_contradiction(doubt)

    async def reports(self) -> list[StreamReport]:
        self._before_reading()
        return await report_in_slices(self.index)

    async def check(self) -> None:
        pass

    async def remove(self, pod: str) -> None:
        for stream in self.index.streams_of(pod):
            self.index.forget(*stream.name)

    async def delete(self, dialled: Mapping[str, Collection[str]]) -> bool:
        is_known = any(endpoints or self.index.streams_of(pod) for pod, endpoints in dialled.items())
        for pod in dialled:
            await self.remove(pod)
        return is_known

    async def take_deletions(self) -> dict[str, list[str]]:
        return {}

    async def close(self) -> None:
        pass


async def report_in_slices(index: LocalIndex) -> list[StreamReport]:
    """Report on each stream, and let other work go on meanwhile."""
    reports: list[StreamReport] = []
    for number, stream in enumerate(index.streams(), 1):
        if index.find(*stream.name) is stream:
            reports.append(stream.report())
        if not number % _REPORTS_AT_ONCE:
            await asyncio.sleep(0)
    return reports
