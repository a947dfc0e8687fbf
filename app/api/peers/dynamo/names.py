"""A worker's pod name. It holds the whole identity, so every replica and snapshot knows it."""

from functools import lru_cache
from typing import NamedTuple

from kvindex.indexer.events.topics import WORKER_NAME
from kvindex.indexer.settings import DEFAULT_MAX_STREAMS

DEFAULT_GROUP = "default"


class Listener(NamedTuple):
    """One registration. Each is a pod of its own, so that one rank can be dropped as any pod is."""

    routing_group: str
    instance_id: int
    dp_rank: int

    @property
    def pod(self) -> str:
        return f"dynamo/{self.routing_group}/{self.instance_id}/{self.dp_rank}"


@lru_cache(DEFAULT_MAX_STREAMS)
def listener_named(pod: str) -> Listener | None:
    """Return the registration that a pod's name spells, if it is a worker's.

    >>> listener_named("dynamo/team/a/7/1"), listener_named("10.0.0.1:8000")
    (Listener(routing_group='team/a', instance_id=7, dp_rank=1), None)
    """
    match = WORKER_NAME.fullmatch(pod)
    return Listener(match[1], int(match[2]), int(match[3])) if match else None
