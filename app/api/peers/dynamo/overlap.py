"""Answering `/query`: how many of a prompt's first tokens each worker of a routing group holds."""

from collections.abc import Iterable

import msgspec

from kvindex.app.api.errors import NotFoundError, WrongRoleError
from kvindex.app.api.peers.dynamo.bodies import QueryBody
from kvindex.app.api.peers.dynamo.names import listener_named
from kvindex.app.api.peers.dynamo.registry import Registry, index_name
from kvindex.app.runtime import Runtime
from kvindex.indexer.buffers import Tokens
from kvindex.indexer.index.view import IndexView
from kvindex.indexer.scoring.types import PodScore, Query, Ranking, Target

SALT_PREFIX = "dynamo-cache-salt:"
"""Dynamo puts this before the salt that it gives to vLLM. Other engines publish the salt as it is."""


class InstanceOverlap(msgspec.Struct, gc=False):
    """Tokens, on the best rank. `cpu` includes `gpu`, and `disk` both. `dp` is `gpu` by rank."""

    longest_matched: int
    gpu: int
    dp: dict[int, int]
    cpu: int
    disk: int


class QueryReply(msgspec.Struct):
    """By instance id. `scores` is tokens on the GPU, by rank."""

    scores: dict[int, dict[int, int]]
    frequencies: list[int]
    instances: dict[int, InstanceOverlap]


class Overlaps:
    def __init__(self, service: Runtime, registry: Registry) -> None:
        self._service = service
        self._registry = registry

    async def rank(self, body: QueryBody, tokens: Tokens) -> Ranking:
        """A salted prompt may have two rows for a stream."""
        service, group = self._service, body.routing_group
        if service.settings.role == "ingest":
            raise WrongRoleError("this replica has --role ingest; ask one with --role score")
        model = service.index.settings.canonical(body.model_name)
        query = Query(Target(body.model_name, model, body.lora_name or None), tokens, rule="tier_by_tier")
        query.salt, view = body.cache_salt or None, service.backend.view
        query.pods = _members(view, model, group)
        ranking = await service.backend.rank(query)
        if service.backend.view is not view:  # A shared store has listed other streams since.
            query.pods = _members(service.backend.view, model, group)
            ranking = await service.backend.rank(query)
        if not query.pods and not self._is_registered(model, group):
            raise NotFoundError(f"no indexer for {index_name(body.model_name, group)}")
        if query.salt:
            query.salt = SALT_PREFIX + query.salt
            ranking.pods += (await service.backend.rank(query)).pods
            ranking.pods.sort(key=lambda row: -row.score)
        service.metrics.count_ranking(ranking)
        return ranking

    def _is_registered(self, model: str, group: str) -> bool:
        canonical = self._service.index.settings.canonical
        return any(
            each.listener.routing_group == group and canonical(each.model_name) == model
            for each in self._registry.own()
        )


def _members(view: IndexView, model: str, group: str) -> list[str]:
    pods = pool.by_pod if (pool := view.by_model.get(model)) else ()
    return [pod for pod in pods if (listener := listener_named(pod)) and listener.routing_group == group]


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
