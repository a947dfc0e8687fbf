"""The streams that can be scored, whether this process follows them or a shared store lists them."""

from collections import Counter

from indexer.events.types import Reason
from indexer.pool import Pool
from indexer.settings import IndexSettings


class Roster:
    def __init__(self, settings: IndexSettings) -> None:
        self.settings = settings
        self.by_model: dict[str, Pool] = {}
        self.stray: Counter[Reason] = Counter()
        """Skipped messages that belong to no stream."""
        self.has_writer = True
        """False if nobody is listening for events on this index's behalf."""
