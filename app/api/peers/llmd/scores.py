"""Scores in llm-d's unit: the blocks of an unbroken prefix, each weighted by its best tier."""

from typing import NamedTuple

from kvindex.app.bodies import ParsedBody, ScoreBody
from kvindex.app.monitoring.metrics import RequestMetrics
from kvindex.app.monitoring.stages import Stages
from kvindex.app.queries import QueryService
from kvindex.indexer.backends.memory import IndexBackend
from kvindex.indexer.index.layout import Layout
from kvindex.indexer.scoring.names import find_candidates
from kvindex.indexer.scoring.types import Caveat, Query, Ranking, Rule


class BlockScores(NamedTuple):
    """Each matching pod's weighted blocks, and the ranking's warnings."""

    by_pod: dict[str, float]
    warnings: list[Caveat]


class BlockScorer:
    """Scores a prompt as llm-d does, for its HTTP routes and its gRPC service."""

    def __init__(self, queries: QueryService, backend: IndexBackend, metrics: RequestMetrics) -> None:
        self._queries = queries
        self._backend = backend
        self._metrics = metrics

    async def score(self, body: ParsedBody[ScoreBody], stages: Stages) -> BlockScores:
        query, ranking = await self._queries.match_prefix(body, stages, Rule.ANY_TIER)
        self._metrics.count_ranking(ranking)
        return BlockScores(self._weighted_blocks(query, ranking), ranking.warnings)

    def _weighted_blocks(self, query: Query, ranking: Ranking) -> dict[str, float]:
        """Return each pod's score in blocks. llm-d knows no ranks, so a pod gets its best one's."""
        pool = self._backend.view.by_model.get(query.target.model or "")
        rows = [row for row in ranking.pods if row.cached_tokens]
        streams = find_candidates(pool, [row.pod for row in rows])[0] if pool else []
        layouts = {(name, stream.rank): stream.layout for name, stream in streams}
        usual = pool.readers[0][0] if pool and pool.readers else None  # For a hit on a shared tier alone.
        scores: dict[str, float] = {}
        for row in rows:
            if layout := layouts.get((row.pod, row.dp_rank)) or usual:
                weighted_tokens = row.score * (ranking.prompt_tokens or 0)
                scores.setdefault(row.pod, round(weighted_tokens / _block_size(layout), 9))
        return scores


def _block_size(layout: Layout) -> int:
    """Return a stream's block size, or its smallest offloaded chunk if it has shown no GPU block."""
    if layout.groups or not layout.offloads:
        return layout.alignment
    return min(offload.chunk_size for offload in layout.offloads)
