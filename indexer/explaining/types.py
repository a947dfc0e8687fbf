"""An explanation of a ranking."""

from typing import Literal, TypeAlias

import msgspec

from kvindex.indexer.scoring.types import Caveat

Cause: TypeAlias = Literal[
    "whole_prompt",
    "partial_block",
    "last_token",
    "never_seen",
    "evicted",
    "not_held",
    "other_salt",
    "other_adapter",
    "missing_window",
    "eagle_drop",
    "offload_chunk",
    "lost_history",
    "pod_down",
    "no_events",
    "cache_bypassed",
]


class PodExplanation(msgspec.Struct):
    """A score's row, the first token that the pod would compute, and why. The text is that around it."""

    pod: str
    dp_rank: int
    score: float
    cached_tokens: int
    tiers: dict[str, int]
    state: Literal["live", "partial", "down", "unknown"]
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
