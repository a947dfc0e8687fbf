"""Answering `/query`: how many of a prompt's first tokens each worker of a routing group holds."""

from collections.abc import Iterable

import msgspec

from app.http.errors import NotFoundError, WrongRoleError
from app.peers.dynamo.bodies import QueryBody
from app.peers.dynamo.names import listener_named
from app.peers.dynamo.registry import Registry, index_name
from app.service import Service
from indexer.buffers import Tokens
from indexer.roster import Roster
from indexer.scoring.types import PodScore, Query, Ranking, Target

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
    def __init__(self, service: Service, registry: Registry) -> None:
        self._service = service
        self._registry = registry

    async def rank(self, body: QueryBody, tokens: Tokens) -> Ranking:
        """A salted prompt may have two rows for a stream."""
        service, group = self._service, body.routing_group
        if service.settings.role == "ingest":
            raise WrongRoleError("this replica has --role ingest; ask one with --role score")
        model = service.fleet.settings.canonical(body.model_name)
        query = Query(Target(body.model_name, model, body.lora_name or None), tokens, rule="tier_by_tier")
        query.salt, roster = body.cache_salt or None, service.keeper.roster
        query.pods = _members(roster, model, group)
        ranking = await service.keeper.rank(query)
        if service.keeper.roster is not roster:  # A shared store has listed other streams since.
            query.pods = _members(service.keeper.roster, model, group)
            ranking = await service.keeper.rank(query)
        if not query.pods and not self._is_registered(model, group):
            raise NotFoundError(f"no indexer for {index_name(body.model_name, group)}")
        if query.salt:
            query.salt = SALT_PREFIX + query.salt
            ranking.pods += (await service.keeper.rank(query)).pods
            ranking.pods.sort(key=lambda row: -row.score)
        service.metrics.count_ranking(ranking)
        return ranking

    def _is_registered(self, model: str, group: str) -> bool:
        canonical = self._service.fleet.settings.canonical
        return any(
            each.listener.routing_group == group and canonical(each.model_name) == model
            for each in self._registry.own()
        )


def _members(roster: Roster, model: str, group: str) -> list[str]:
    pods = pool.by_pod if (pool := roster.by_model.get(model)) else ()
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
