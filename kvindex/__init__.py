"""Ranks LLM servers by how much of a prompt they already hold in their KV cache.

These names are the whole public library. The packages behind them are free to change.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvindex._library import Caveat, Index, KvindexError, MediaItem, PodScore, PodStatus, Ranking

__all__ = ["Caveat", "Index", "KvindexError", "MediaItem", "PodScore", "PodStatus", "Ranking"]


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that `python -m kvindex` can find its own packages first.
    if name not in __all__:
        raise AttributeError(f"module 'kvindex' has no attribute {name!r}")
    from kvindex import _library

    return getattr(_library, name)
