"""KV events in one form, whichever engine and version sent them."""

from collections.abc import Sequence
from enum import StrEnum, auto
from typing import NamedTuple, TypeAlias

import msgspec

from kvindex.indexer.buffers import EngineHashes, Tokens
from kvindex.indexer.keys import Mark

GPU = "GPU"
SGLANG_HOST = "CPU_PINNED"


class Publisher(StrEnum):
    """Whose code wrote a store, as far as its shape tells. Saved cache specs hold these values."""

    ENGINE = auto()
    """The engine's own pool on the GPU."""
    OFFLOADING = auto()
    """vLLM's `OffloadingConnector`, on the CPU."""
    OFFLOADING_STORAGE = auto()
    """The tiers behind that one."""
    SIMPLE_OFFLOADING = auto()
    """vLLM's `SimpleCPUOffloadConnector`."""
    LMCACHE = auto()
    LMCACHE_IN_PROCESS = auto()
    MOONCAKE = auto()
    UMBP = auto()
    SGLANG_HOST = auto()
    SGLANG_STORAGE = auto()
    LLMD_STORAGE = auto()
    UNKNOWN = auto()


LMCACHE = Publisher.LMCACHE, Publisher.LMCACHE_IN_PROCESS


class RejectReason(StrEnum):
    """Why a message or an event was skipped."""

    FRAMES = "frames"
    FRAME_SIZE = "frame_size"
    TOPIC = "topic"
    PAYLOAD = "payload"
    EVENT_TYPE = "event_type"
    EVENT = "event"
    LIMIT = "limit"
    TIER = "tier"
    """An event that is not about the GPU, so that skipping it costs the GPU no history."""


class Rejection(NamedTuple):
    """A message or event that was skipped. `detail` is logged, so it never holds token ids."""

    reason: RejectReason
    detail: str
    medium: str | None = None
    """The tier that has lost an event, if it is one that is counted."""


class Form(msgspec.Struct, frozen=True, gc=False):
    """What a store tells of the engine's cache, as opposed to its blocks. A stream repeats a few forms."""

    medium: str
    group: int
    block_size: int
    kind: str | None
    window: int | None
    has_tokens: bool
    lookahead: int
    pairs: bool
    shows_salt: bool
    shows_media: bool
    bare_media: bool
    """Media ids come without offsets, once for each block that the item overlaps."""
    publisher: Publisher


class Stored(msgspec.Struct, gc=False):
    """An event that announces consecutive blocks of a prompt."""

    form: Form
    hashes: EngineHashes
    parent: int | None
    tokens: Tokens
    """Ends with the last block's lookahead."""
    dense: bool
    """Whether there is a hash for every block of `tokens`. If not, the event does not say which they are."""
    adapter: str | int | None
    salt: str | None
    marks: Sequence[Mark]


class Removed(msgspec.Struct, gc=False):
    """An event that takes one copy of each block away."""

    medium: str
    group: int
    hashes: EngineHashes


class Cleared(msgspec.Struct, gc=False):
    """An event that empties the engine's cache."""


Event: TypeAlias = Stored | Removed | Cleared


class Batch(msgspec.Struct, gc=False):
    """The events of one message."""

    timestamp: float
    rank: int
    events: list[Event]
    rejections: list[Rejection]
    """For the events that could not be read."""
