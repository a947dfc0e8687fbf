"""The parts of a running service, joined together."""

import asyncio
import logging

from app.drift import DriftWatch
from app.metrics import Metrics
from app.settings import Settings
from indexer.fleet import Fleet
from indexer.ingest.sources import Connect
from indexer.ingest.subscriber import Subscriber
from indexer.scoring.names import find_target
from indexer.scoring.scorer import Scorer
from indexer.scoring.types import Target
from tokenization.errors import NoTokenizerError
from tokenization.router import Tokenizers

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
        self.tokenizers = Tokenizers(self.text)
        self.drift = DriftWatch(self.fleet, self.tokenizers, set(self.text.named_models))
        self._watching = asyncio.create_task(self.drift.run())
        for endpoint in self.subscriber.bound:
            logger.info("engines can publish to %s", endpoint)
        if any(isinstance(source, Connect) and source.replay for source in sources):
            logger.warning("replay sockets are not read: a pod whose messages are lost stays partial")

    def vetted(self, target: Target) -> str:
        """The model to tokenize for. A name from a request alone must not make us read a path or download."""
        index, text, model = self.fleet.settings, self.text, target.model
        known = (
            self.fleet.by_model,
            text.named_models,
            text.models,
            index.aliases.values(),
            index.adapters.values(),
        )
        if model is None or not any(model in names for names in known):
            name = f"the model {target.name!r}" if target.name else "a request that names no model"
            raise NoTokenizerError(
                f"no tokenizer for {name}: no pod has announced it, and no --tokenizer names it"
            )
        return model

    def target(self, model: str | None, lora: str | None = None) -> Target:
        return find_target(self.fleet, model, lora, self.text.named_models)

    async def aclose(self) -> None:
        self._watching.cancel()
        self.subscriber.close()
        await self.tokenizers.close()
