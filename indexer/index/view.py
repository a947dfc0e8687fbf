"""What a score sees of an index, whether this process follows the streams or a shared store lists them."""

from collections import Counter

from kvindex.indexer.events.types import RejectReason
from kvindex.indexer.index.pods import PodTable, StreamInfo
from kvindex.indexer.settings import IndexSettings


class IndexView:
    """The streams that can be scored, by model."""

    def __init__(self, settings: IndexSettings) -> None:
        self.settings = settings
        self.by_model: dict[str, PodTable] = {}
        self.shared_tiers: dict[str, list[StreamInfo]] = {}
        """The streams of the stores that a model's pods share. They are no candidates."""
        self.stray: Counter[RejectReason] = Counter()
        """Skipped messages that belong to no stream."""
        self.leaves_out_streams = False
        """Whether a stream was refused for the limit, and there has been no room since."""
        self.has_writer = True
        """False if nobody is listening for events on this index's behalf."""
