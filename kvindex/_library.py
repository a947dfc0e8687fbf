"""Where each public name lives."""

from indexer.embedded import Index
from indexer.errors import KvindexError
from indexer.scoring.types import Caveat, MediaItem, PodScore, Ranking
from indexer.status import PodStatus

__all__ = ["Caveat", "Index", "KvindexError", "MediaItem", "PodScore", "PodStatus", "Ranking"]
