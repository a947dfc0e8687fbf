"""The streams that can be scored, whether this process follows them or a shared store lists them."""

from collections import Counter

from kvindex.indexer.events.types import RejectReason
from kvindex.indexer.index.pods import PodTable
from kvindex.indexer.settings import IndexSettings


class IndexView:
    def __init__(self, settings: IndexSettings) -> None:
        self.settings = settings
        self.by_model: dict[str, PodTable] = {}
        self.stray: Counter[RejectReason] = Counter()
        """Skipped messages that belong to no stream."""
        self.has_writer = True
        """False if nobody is listening for events on this index's behalf."""
