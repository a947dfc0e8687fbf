"""Answering `/workers`."""

from collections.abc import Iterable
from typing import Literal
from urllib.parse import parse_qsl

import msgspec

from kvindex.app.api.peers.dynamo.registry import Registration


class ListenerInfo(msgspec.Struct):
    endpoint: str
    status: Literal["active"] = "active"


class WorkerInfo(msgspec.Struct):
    """`endpoints` and `listeners` are by rank. As in Dynamo, `active` does not mean connected."""

    instance_id: int
    model_name: str
    routing_group: str
    block_size: int = 0
    endpoints: dict[int, str] = {}
    listeners: dict[int, ListenerInfo] = {}
    source: Literal["zmq"] = "zmq"
    status: Literal["active"] = "active"


def list_workers(registrations: Iterable[Registration], query_string: bytes) -> list[WorkerInfo]:
    filters = dict(parse_qsl(query_string.decode(errors="replace"), keep_blank_values=True))
    workers: dict[tuple[int, str, str], WorkerInfo] = {}
    for (group, instance_id, rank), model, endpoint, block_size in registrations:
        if filters.get("model_name", model) == model and filters.get("routing_group", group) == group:
            worker = workers.setdefault((instance_id, model, group), WorkerInfo(instance_id, model, group))
            worker.block_size = worker.block_size or block_size or 0
            worker.endpoints[rank], worker.listeners[rank] = endpoint, ListenerInfo(endpoint)
    return list(workers.values())
