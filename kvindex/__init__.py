"""Ranks LLM servers by how much of a prompt they already hold in their KV cache.

These names are the whole public library. The modules behind them are free to change.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvindex._client import AsyncClient, Client
    from kvindex._embedded import Embedded
    from kvindex._index import Index
    from kvindex._results import Claim, Feedback, Pick, Tokenized
    from kvindex.errors import DeadlineError, KvindexError, RefusedError, UnreachableError
    from kvindex.indexer.explaining.types import Explanation
    from kvindex.indexer.index.status import PodStatus
    from kvindex.indexer.scoring.types import Caveat, MediaItem, PodScore, Ranking

__all__ = [
    "AsyncClient",
    "Caveat",
    "Claim",
    "Client",
    "DeadlineError",
    "Embedded",
    "Explanation",
    "Feedback",
    "Index",
    "KvindexError",
    "MediaItem",
    "Pick",
    "PodScore",
    "PodStatus",
    "Ranking",
    "RefusedError",
    "Tokenized",
    "UnreachableError",
]

_NAMES_IN = {
    "_client": ("AsyncClient", "Client"),
    "_embedded": ("Embedded",),
    "_index": ("Index",),
    "_results": ("Claim", "Feedback", "Pick", "Tokenized"),
    "errors": ("DeadlineError", "KvindexError", "RefusedError", "UnreachableError"),
    "indexer.explaining.types": ("Explanation",),
    "indexer.index.status": ("PodStatus",),
    "indexer.scoring.types": ("Caveat", "MediaItem", "PodScore", "Ranking"),
}


def __getattr__(name: str) -> Any:
    # Each name is loaded on first use, so that a client does not load the service, and so that a command
    # can report a bad KVINDEX_CORE in one line.
    for module, names in _NAMES_IN.items():
        if name in names:
            return globals().setdefault(name, getattr(import_module(f"kvindex.{module}"), name))
    raise AttributeError(f"module 'kvindex' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
