"""Ranks LLM servers by how much of a prompt they already hold in their KV cache.

These names are the whole public library. The modules behind them are free to change.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvindex._index import Index
    from kvindex.errors import KvindexError
    from kvindex.indexer.index.status import PodStatus
    from kvindex.indexer.scoring.types import Caveat, MediaItem, PodScore, Ranking

__all__ = ["Caveat", "Index", "KvindexError", "MediaItem", "PodScore", "PodStatus", "Ranking"]


def __getattr__(name: str) -> Any:
    # The names are loaded on first use, so that a command can report a bad KVINDEX_CORE in one line.
    if name not in __all__:
        raise AttributeError(f"module 'kvindex' has no attribute {name!r}")
    return getattr(import_module("kvindex.errors" if name == "KvindexError" else "kvindex._index"), name)
