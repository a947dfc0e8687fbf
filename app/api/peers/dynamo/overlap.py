"""The answer to `/query`: how many of a prompt's first tokens each worker of a routing group holds."""

from collections.abc import Iterable
from functools import partial

import msgspec

from kvindex.app.api.peers.dynamo.bodies import QueryBody
from kvindex.app.api.peers.dynamo.names import listener_named
from kvindex.app.api.peers.dynamo.registry import Registry, index_name
from kvindex.app.bodies import ParsedBody, ScoreBody
from kvindex.app.monitoring.metrics import RequestMetrics
from kvindex.app.monitoring.stages import Stages
from kvindex.app.queries import QueryService
from kvindex.errors import NotFoundError
from kvindex.indexer.buffers import Tokens
from kvindex.indexer.index.pods import PodTable
from kvindex.indexer.scoring.types import PodScore, Ranking, Rule, Target
from kvindex.indexer.settings import IndexSettings

SALT_PREFIX = "dynamo-cache-salt:"
"""Dynamo puts this before the salt that it gives to vLLM. Other engines publish the salt as it is."""


class InstanceOverlap(msgspec.Struct, gc=False):
    """The tokens on a worker's best rank. `cpu` includes `gpu`, and `disk` both. `dp` is `gpu` by rank."""

    longest_matched: int
    gpu: int
    dp: dict[int, int]
    cpu: int
    disk: int


class QueryReply(msgspec.Struct):
    """The overlaps by instance id. `scores` is tokens on the GPU, by rank."""

    scores: dict[int, dict[int, int]]
    frequencies: list[int]
    instances: dict[int, InstanceOverlap]


class Overlaps:
    """Ranks the workers of a routing group by Dynamo's rule."""

    def __init__(
        self, queries: QueryService, registry: Registry, metrics: RequestMetrics, settings: IndexSettings
    ) -> None:
        self._queries = queries
        self._registry = registry
        self._metrics = metrics
        self._settings = settings

    async def rank(self, body: QueryBody, tokens: Tokens, stages: Stages) -> Ranking:
        """Rank the group's workers. A salted prompt has a row for each spelling of its salt."""
        group, salt, model = (
            body.routing_group,
            body.cache_salt or None,
            self._settings.canonical(body.model_name),
        )
        target, members = Target(body.model_name, model, body.lora_name or None), partial(_members, group)
        match_prefix = partial(
            self._queries.match_prefix, rule=Rule.TIER_BY_TIER, select=members, target=target
        )
        query, ranking = await match_prefix(ParsedBody(ScoreBody(cache_salt=salt), tokens), stages)
        if not query.pods and not self._is_registered(model, group):
            raise NotFoundError(f"no indexer for {index_name(body.model_name, group)}")
        if salt:
            _, other = await match_prefix(
                ParsedBody(ScoreBody(cache_salt=SALT_PREFIX + salt), tokens), Stages()
            )
            ranking.pods = sorted(ranking.pods + other.pods, key=lambda row: -row.score)
        self._metrics.count_ranking(ranking)
        return ranking

    def _is_registered(self, model: str, group: str) -> bool:
        return any(
            each.listener.routing_group == group and self._settings.canonical(each.model_name) == model
            for each in self._registry.own()
        )


def _members(group: str, pool: PodTable | None) -> list[str]:
    """List the group's workers. Dynamo's reply has no way to name its other pods."""
    return list(filter(listener_named, pool.of_group(group).by_pod)) if pool else []


def query_reply(rows: Iterable[PodScore]) -> QueryReply:
    instances: dict[int, InstanceOverlap] = {}
    for row in rows:
        if row.cached_tokens and (listener := listener_named(row.pod)):
            overlap = instances.setdefault(listener.instance_id, InstanceOverlap(0, 0, {}, 0, 0))
            on_gpu = row.tiers.get("gpu", 0)
            overlap.dp[row.dp_rank] = max(overlap.dp.get(row.dp_rank, 0), on_gpu)
            overlap.gpu = max(overlap.gpu, on_gpu)
            overlap.cpu = max(overlap.cpu, on_gpu + row.tiers.get("cpu", 0))
            overlap.longest_matched = overlap.disk = max(overlap.disk, row.cached_tokens)
    scores = {
        instance_id: {rank: tokens for rank, tokens in overlap.dp.items() if tokens}
        for instance_id, overlap in instances.items()
        if overlap.gpu
    }
    return QueryReply(scores, [], instances)
