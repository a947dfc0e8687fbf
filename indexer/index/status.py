"""What operators are told of a stream."""

from typing import Literal

import msgspec

State = Literal["live", "partial", "down"]

BEHIND = "kvindex is seconds behind the pod's events"
DOWN = "the engine is down, so its blocks get no credit"
UNWRITTEN = "no ingest replica is writing the pod's events to the store"

LATE_JOIN = "the engine was publishing before kvindex listened"
LIMIT_REACHED = "a limit was reached"
MESSAGES_LOST = "messages were lost"
UNREADABLE = "an event was unreadable"


class PodStatus(msgspec.Struct, frozen=True):
    """One stream: a pod's data-parallel rank. Every message up to `last_seq` is visible to scores."""

    pod: str
    dp_rank: int
    model: str
    state: State
    last_seq: int
    block_size: int | None
    blocks: dict[str, int]
    gaps: int
    orphans: int
    rejected: int
    restarts: int
    doubts: tuple[str, ...]
    writer: str | None = None
    """The replica that writes the stream to a shared store."""


class StreamReport(msgspec.Struct, frozen=True):
    """A status, and what only the metrics show. A shared store holds it, so fields may only be added."""

    status: PodStatus
    messages: int
    redeliveries: int
    rejected: dict[str, int]
    drifts: bool
    replays: int = 0
    replayed: int = 0
    failed_replays: int = 0
    dropped_while_held: int = 0
    dropped_while_waiting: int = 0
    lag_seconds: float = 0.0
    endpoint: str | None = None
    """The engine's address, if it is we who connect."""
