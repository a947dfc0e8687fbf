"""The parts of a running service, joined together."""

import logging

from app.metrics import Metrics
from app.settings import Settings
from indexer.fleet import Fleet
from indexer.ingest.sources import Connect
from indexer.ingest.subscriber import Subscriber
from indexer.scoring.scorer import Scorer
from tokenization.pool import TokenizerPool

logger = logging.getLogger("kvindex")


class Service:
    """Create, use and close it on one event loop. Raises SettingError if a socket cannot be opened."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.text = settings.for_tokenizers()
        self.fleet = Fleet(settings.for_index())
        self.scorer = Scorer(self.fleet)
        self.metrics = Metrics(self.fleet)
        sources = settings.sources()
        self.subscriber = Subscriber(self.fleet, sources, settings.max_frame_bytes)
        self.tokenizers = TokenizerPool(self.text)
        self.tokenizers.preload()
        for endpoint in self.subscriber.bound:
            logger.info("engines can publish to %s", endpoint)
        if any(isinstance(source, Connect) and source.replay for source in sources):
            logger.warning("replay sockets are not read: a pod whose messages are lost stays partial")

    def may_load(self, model: str) -> bool:
        """A name that only a request has given must not make us read a path or download a repository."""
        index = self.fleet.settings
        return (
            model in self.fleet.by_model
            or model in self.text.sources
            or model in self.text.models
            or model in index.aliases.values()
            or model in index.adapters.values()
        )

    def close(self) -> None:
        self.subscriber.close()
        self.tokenizers.close()
