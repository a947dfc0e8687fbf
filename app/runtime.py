"""The parts of a running service, joined together."""

import asyncio
import logging
import time
from collections.abc import Coroutine, Iterable
from contextlib import AsyncExitStack, suppress
from typing import TYPE_CHECKING, Any

from kvindex.app.allocator import release_after_bursts
from kvindex.app.engines import Engines
from kvindex.app.monitoring.doctor.recency import FaultClock
from kvindex.app.monitoring.drift import DriftWatch
from kvindex.app.monitoring.feedback import Agreement
from kvindex.app.monitoring.metrics import Metrics
from kvindex.app.monitoring.stages import Stages
from kvindex.app.settings import MEMORY, Settings
from kvindex.app.snapshots import Snapshots
from kvindex.app.tools.captures.recorded import RecordedState
from kvindex.errors import NoTokenizerError, NotReadyError, SettingError
from kvindex.indexer.backends.memory import IndexBackend, MemoryBackend
from kvindex.indexer.index.local import LocalIndex
from kvindex.indexer.ingest.sources import Bind
from kvindex.indexer.ingest.subscriber import Subscriber
from kvindex.indexer.routing.router import Router
from kvindex.indexer.scoring.names import find_target
from kvindex.indexer.scoring.types import Target
from kvindex.tokenization.router import Tokenizers

if TYPE_CHECKING:
    from kvindex.app.discovery.watch import PodWatch
    from kvindex.app.monitoring.tracing import Tracing

logger = logging.getLogger("kvindex")

MAX_CATCH_UP_SECONDS = 60
"""After this, a stream that is still being replayed no longer keeps the whole replica from being ready."""


class Runtime:
    """Create, start, use and close it on one event loop. Parts that are not asked for are not imported."""

    def __init__(self, settings: Settings, recorded: RecordedState | None = None) -> None:
        """With `recorded` it starts from that state, and listens to no engine."""
        settings.check()
        self.settings = settings
        self.text = settings.for_tokenizers()
        if recorded:
            self.text = recorded.with_templates(self.text)
        self.index = recorded.index if recorded else LocalIndex(settings.for_index())
        """The streams that this process applies. On a shared store, scores do not come from it."""
        self.metrics = Metrics()
        self.discovery: PodWatch | None = None
        self.is_anonymized = bool(recorded and recorded.is_anonymized)
        self._recorded = recorded
        self._sources = [] if recorded else settings.sources()
        # In this order, so that the keeper sees a message first. It may leave it to another replica.
        self._subscriber = Subscriber(self.index, settings.for_ingest())
        self.backend = self._make_backend()
        self.router = Router(self.backend.claims, settings.for_routing())
        self.agreement = Agreement()
        self.faults = FaultClock(self.backend)
        self.engines = Engines(self._subscriber, self.backend)
        self.snapshots = Snapshots(self.index, self.engines, settings.snapshot)
        self.tokenizers = Tokenizers(self.text)
        self.drift = DriftWatch(self.index, self.tokenizers, set(self.text.named_models))
        self._tracing: Tracing | None = None
        self._started = 0.0
        self._has_caught_up = False
        self._exits = AsyncExitStack()
        self._exits.callback(self.snapshots.close)
        self._exits.push_async_callback(self.tokenizers.close)
        self._exits.push_async_callback(self.backend.close)
        self._exits.callback(self._subscriber.close)

    async def start(self) -> None:
        """Raises KvindexError if a socket, the store, the snapshot or Kubernetes cannot be used."""
        settings, subscriber = self.settings, self._subscriber
        self._start_tracing()
        self.discovery = self._make_discovery()
        # Events queue from here on, so that none falls between a snapshot and the subscription.
        bound = [subscriber.listen(source) for source in self._sources if isinstance(source, Bind)]
        for source in self._sources:
            if not isinstance(source, Bind):
                self.engines.follow(source)
        await self.backend.start()
        if self._recorded and settings.store != MEMORY:
            await self._recorded.write_out(self.backend)
        await self.snapshots.load_file()
        for url in settings.snapshot_peer:
            if await self.snapshots.load_peer(url, settings.api_key):
                break
        if settings.snapshot:
            self._exits.push_async_callback(self.snapshots.save)
            self._exits.callback(subscriber.close)
            self._run_beside(self.snapshots.save_every(settings.snapshot_seconds))
        subscriber.start()
        self._started = time.monotonic()
        self._run_beside(self.drift.run())
        self._run_beside(release_after_bursts(self.index.table))
        self._run_beside(self.faults.run())
        if self.discovery:
            self._run_beside(self.discovery.run())
        for endpoint in bound:
            logger.info("engines can publish to %s", endpoint)
        if settings.role == "score" and (settings.zmq_bind or settings.connect or settings.k8s_selector):
            logger.warning("with --role score, no events are read: the flags that name engines are ignored")

    async def check_ready(self) -> None:
        """Raises StoreError or NotReadyError. Only the first catch-up counts; replies show later ones."""
        await self.backend.check()
        if self._has_caught_up:
            return
        if self.discovery and not self.discovery.is_synced:
            raise NotReadyError(
                f"Kubernetes has not listed the pods yet: {self.discovery.fault or 'it is being asked'}"
            )
        if not self._subscriber.is_caught_up and time.monotonic() - self._started < MAX_CATCH_UP_SECONDS:
            raise NotReadyError("the engines' earlier messages are still being applied")
        self._has_caught_up = True

    def note_request(
        self, route: str, status: int, headers: Iterable[tuple[bytes, bytes]], stages: Stages
    ) -> None:
        self.metrics.count_request(route, status, stages)
        if self._tracing:
            self._tracing.record(route, status, headers, stages)

    def vetted(self, target: Target) -> str:
        """The model to tokenize for. A name from a request alone must not make us read a path or download."""
        index, text, model = self.index.settings, self.text, target.model
        known = (
            self.backend.view.by_model,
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
        return find_target(self.backend.view, model, lora, self.text.named_models)

    async def aclose(self) -> None:
        await self._exits.aclose()

    def _run_beside(self, work: Coroutine[Any, Any, None]) -> None:
        async def stop() -> None:
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task

        task = asyncio.create_task(work)
        self._exits.push_async_callback(stop)

    def _make_backend(self) -> IndexBackend:
        settings = self.settings
        if settings.store == MEMORY:
            return MemoryBackend(self.index)
        from kvindex.indexer.backends.redis.backend import RedisBackend
        from kvindex.indexer.backends.redis.replicator import Times

        times = None if settings.role == "score" else Times(settings.lease_seconds, settings.forget_seconds)
        return RedisBackend(
            settings.store, settings.store_prefix, self.index, times, self._subscriber.follows
        )

    def _make_discovery(self) -> "PodWatch | None":
        given = self.settings
        if not given.k8s_selector or given.role == "score":
            return None
        from kvindex.app.discovery.watch import DiscoverySettings, PodWatch

        discovery = DiscoverySettings(
            selector=given.k8s_selector,
            namespace=given.k8s_namespace,
            http_port=given.k8s_http_port,
            events_port=given.k8s_events_port,
            replay_port=given.replay_port,
            ranks=given.k8s_ranks,
            model=given.k8s_model,
        )
        return PodWatch(discovery, self.engines)

    def _start_tracing(self) -> None:
        if self.settings.otel_endpoint:
            try:
                from kvindex.app.monitoring.tracing import Tracing
            except ImportError:
                raise SettingError("--otel-endpoint needs the extra otel: pip install '.[otel]'") from None
            self._tracing = Tracing(self.settings.otel_endpoint)
            self._exits.callback(self._tracing.close)
