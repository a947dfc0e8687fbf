"""What operators are told of a stream."""

from enum import StrEnum

import msgspec

from kvindex.indexer.index.doubts import Doubt


class State(StrEnum):
    """How far a pod's answers can be trusted. Only a candidate that has sent nothing is `unknown`."""

    LIVE = "live"
    PARTIAL = "partial"
    DOWN = "down"
    UNKNOWN = "unknown"


class PodStatus(msgspec.Struct, frozen=True, gc=False):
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
    routing_group: str | None = None


class Notice(msgspec.Struct, frozen=True, gc=False):
    """A recent change in how a model's pods use their caches. It holds nothing of any prompt."""

    kind: str
    """A `ChangeKind`, or one of a later release."""
    began: float
    """In Unix time."""
    ended: float | None = None
    at_token: int | None = None
    was_token: int | None = None
    factor: float | None = None
    room: float | None = None


class StreamReport(msgspec.Struct, frozen=True, gc=False):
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
    doubts: tuple[Doubt, ...] = ()
    """Those that the status gives as sentences."""
    evicted: dict[str, int] = {}
    """Blocks by tier, since the engine started or this replica began to follow it."""
    notices: tuple[Notice, ...] = ()
    """Those of its model."""
