"""Scores in llm-d's unit: the blocks of an unbroken prefix, each weighted by its best tier."""

from typing import NamedTuple

from kvindex.app.api.body import ScoreBody
from kvindex.app.api.exchange import Request
from kvindex.app.api.handlers import Handlers
from kvindex.app.monitoring.stages import Stages
from kvindex.app.runtime import Runtime
from kvindex.indexer.index.layout import Layout
from kvindex.indexer.scoring.names import find_candidates
from kvindex.indexer.scoring.types import Caveat, Query, Ranking


class BlockScores(NamedTuple):
    by_pod: dict[str, float]
    warnings: list[Caveat]


class BlockScorer:
    def __init__(self, service: Runtime) -> None:
        self._service = service
        self._handlers = Handlers(service)

    async def score(self, body: bytes, stages: Stages) -> BlockScores:
        """`body` is as for `/v1/score`."""
        _, query, ranking = await self._handlers.look_up(Request(body), stages, ScoreBody, _count_prefixes)
        self._service.metrics.count_ranking(ranking)
        return BlockScores(self._weighted_blocks(query, ranking), ranking.warnings)

    def _weighted_blocks(self, query: Query, ranking: Ranking) -> dict[str, float]:
        """llm-d knows no ranks, so a pod gets its best one's score."""
        pool = self._service.backend.view.by_model.get(query.target.model or "")
        rows = [row for row in ranking.pods if row.cached_tokens]
        streams = find_candidates(pool, [row.pod for row in rows])[0] if pool else []
        layouts = {(name, stream.rank): stream.layout for name, stream in streams}
        scores: dict[str, float] = {}
        for row in rows:
            if layout := layouts.get((row.pod, row.dp_rank)):
                weighted_tokens = row.score * (ranking.prompt_tokens or 0)
                scores.setdefault(row.pod, round(weighted_tokens / _block_size(layout), 9))
        return scores


def _count_prefixes(fields: ScoreBody, query: Query) -> None:
    query.rule = "any_tier"


def _block_size(layout: Layout) -> int:
    """Of a stream that has shown no GPU block, only the offloaded chunks are known."""
    if layout.groups or not layout.offloads:
        return layout.alignment
    return min(offload.chunk_size for offload in layout.offloads)
