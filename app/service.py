"""The parts of a running service, joined together."""

import asyncio
import logging
from contextlib import AsyncExitStack

from app.drift import DriftWatch
from app.metrics import Metrics
from app.settings import MEMORY, Settings
from indexer.errors import SettingError
from indexer.fleet import Fleet
from indexer.ingest.sources import Connect
from indexer.ingest.subscriber import Subscriber
from indexer.keeper import Keeper, MemoryKeeper
from indexer.scoring.names import find_target
from indexer.scoring.types import Target
from tokenization.errors import NoTokenizerError
from tokenization.router import Tokenizers

logger = logging.getLogger("kvindex")


class Service:
    """Create, start, use and close it on one event loop."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.text = settings.for_tokenizers()
        self.fleet = Fleet(settings.for_index())
        """The streams that this process applies. On a shared store, scores do not come from it."""
        self._sources = [] if settings.role == "score" else settings.sources()
        self.keeper = _keeper(
            settings, self.fleet, {s.endpoint for s in self._sources if isinstance(s, Connect)}
        )
        self.metrics = Metrics()
        self.tokenizers = Tokenizers(self.text)
        self.drift = DriftWatch(self.fleet, self.tokenizers, set(self.text.named_models))
        self._exits = AsyncExitStack()

    async def start(self) -> None:
        """Raises KvindexError if a socket cannot be opened, or the store refuses us."""
        exits, settings = self._exits, self.settings
        exits.push_async_callback(self.tokenizers.close)
        exits.push_async_callback(self.keeper.close)
        await self.keeper.start()
        subscriber = Subscriber(self.fleet, self._sources, settings.max_frame_bytes)
        exits.callback(subscriber.close)
        exits.callback(asyncio.create_task(self.drift.run()).cancel)
        for endpoint in subscriber.bound:
            logger.info("engines can publish to %s", endpoint)
        if settings.role == "score" and (settings.zmq_bind or settings.connect):
            logger.warning("with --role score, no events are read: --zmq-bind and --connect are ignored")
        if any(isinstance(source, Connect) and source.replay for source in self._sources):
            logger.warning("replay sockets are not read: a pod whose messages are lost stays partial")

    def vetted(self, target: Target) -> str:
        """The model to tokenize for. A name from a request alone must not make us read a path or download."""
        index, text, model = self.fleet.settings, self.text, target.model
        known = (
            self.keeper.roster.by_model,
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
        return find_target(self.keeper.roster, model, lora, self.text.named_models)

    async def aclose(self) -> None:
        await self._exits.aclose()


def _keeper(settings: Settings, fleet: Fleet, endpoints: set[str]) -> Keeper:
    if settings.store == MEMORY:
        if settings.role != "all":
            raise SettingError(f"--role {settings.role} needs a shared --store, such as redis://HOST:6379")
        return MemoryKeeper(fleet)
    from indexer.redis_store.keeper import RedisKeeper  # The client takes a tenth of a second to import.

    lease_seconds = None if settings.role == "score" else settings.lease_seconds
    return RedisKeeper(settings.store, settings.store_prefix, fleet, lease_seconds, endpoints.__contains__)
