"""An explanation of a ranking."""

from enum import StrEnum, auto

import msgspec

from kvindex.indexer.index.status import State
from kvindex.indexer.scoring.types import Caveat


class Cause(StrEnum):
    """Why a match ends where it does."""

    WHOLE_PROMPT = auto()
    PARTIAL_BLOCK = auto()
    LAST_TOKEN = auto()
    NEVER_SEEN = auto()
    EVICTED = auto()
    NOT_HELD = auto()
    OTHER_SALT = auto()
    OTHER_ADAPTER = auto()
    MISSING_WINDOW = auto()
    EAGLE_DROP = auto()
    OFFLOAD_CHUNK = auto()
    LOST_HISTORY = auto()
    POD_DOWN = auto()
    NO_EVENTS = auto()
    CACHE_BYPASSED = auto()


class PodExplanation(msgspec.Struct):
    """A score's row, the first token that the pod would compute, and why. The text is that around it."""

    pod: str
    dp_rank: int
    score: float
    cached_tokens: int
    tiers: dict[str, int]
    state: State
    exact: bool
    ends_at: int
    cause: Cause
    message: str
    text_before: str | None = None
    text_after: str | None = None


class Explanation(msgspec.Struct):
    """Pods, best first."""

    model: str | None
    prompt_tokens: int | None
    pods: list[PodExplanation]
    warnings: list[Caveat]
