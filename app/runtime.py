"""A running service: its construction, its background tasks and its shutdown."""

import asyncio
import logging
import os
import socket
import ssl
import time
from collections.abc import Coroutine, Iterable
from contextlib import AsyncExitStack, aclosing
from typing import TYPE_CHECKING, Any, Protocol, Self

from kvindex.app.allocator import release_after_bursts
from kvindex.app.api.access import Access
from kvindex.app.engines import Engines
from kvindex.app.monitoring.doctor.recency import FaultClock
from kvindex.app.monitoring.drift import DriftWatch
from kvindex.app.monitoring.feedback import Agreement
from kvindex.app.monitoring.metrics import Metrics
from kvindex.app.monitoring.stages import Stages
from kvindex.app.settings import MEMORY, Settings
from kvindex.app.snapshots import Snapshots
from kvindex.errors import NoTokenizerError, NotReadyError, SavedStateError, SettingError
from kvindex.indexer.backends.memory import IndexBackend, MemoryBackend
from kvindex.indexer.hosts import with_port
from kvindex.indexer.index.local import LocalIndex
from kvindex.indexer.ingest.sources import Bind
from kvindex.indexer.ingest.subscriber import Subscriber
from kvindex.indexer.routing.router import Router
from kvindex.indexer.scoring.names import find_target
from kvindex.indexer.scoring.types import Target
from kvindex.tokenization.router import Tokenizers
from kvindex.tokenization.settings import TokenizerSettings

if TYPE_CHECKING:
    from kvindex.app.discovery.watch import PodWatch
    from kvindex.app.monitoring.tracing import Tracing

logger = logging.getLogger("kvindex")

MAX_CATCH_UP_SECONDS = 60
"""After this, a stream that is still being replayed no longer keeps the whole replica from being ready."""


class StartingState(Protocol):
    """An index that was built elsewhere, such as from captures, for a service to answer from."""

    @property
    def index(self) -> LocalIndex: ...
    @property
    def is_anonymized(self) -> bool: ...
    def with_templates(self, text: TokenizerSettings) -> TokenizerSettings: ...
    async def write_out(self, backend: IndexBackend) -> None: ...


class Runtime:
    """The whole service, which serves in the background inside `async with Runtime(settings)`.

    Enter and leave it in one task, on any thread's event loop. It handles no signal and changes nothing
    about the process. Parts that the settings do not ask for are not imported.
    """

    def __init__(
        self, settings: Settings, recorded: StartingState | None = None, *, serves: bool = True
    ) -> None:
        """With `recorded` it starts from that state, and listens to no engine."""
        settings.check()
        self.url = ""
        """Where HTTP is served, once it has been entered."""
        self.grpc_port: int | None = None
        self.event_endpoints: list[str] = []
        """The bound endpoints that engines can publish to."""
        self.settings = settings
        self.text = settings.for_tokenizers()
        if recorded:
            self.text = recorded.with_templates(self.text)
        self.metrics = Metrics()
        self.discovery: PodWatch | None = None
        self.is_anonymized = bool(recorded and recorded.is_anonymized)
        self._recorded = recorded
        self._serves = serves
        self._sources = [] if recorded else settings.sources()
        self._build_index()
        self.router = Router(self.backend.claims, settings.for_routing())
        self.agreement = Agreement()
        self.faults = FaultClock(self.backend)
        self.snapshots = Snapshots(self.index, self.engines, settings.snapshot)
        self.tokenizers = Tokenizers(self.text)
        self.drift = DriftWatch(self.index, self.tokenizers, set(self.text.named_models))
        self._tracing: Tracing | None = None
        self._started = 0.0
        self._has_caught_up = False
        self._group = asyncio.TaskGroup()
        self._tasks: list[asyncio.Task[None]] = []
        self._exits = AsyncExitStack()
        self._exits.callback(self.snapshots.close)
        self._exits.push_async_callback(self.tokenizers.close)
        self._exits.push_async_callback(self.backend.close)
        self._exits.callback(self._subscriber.close)

    async def __aenter__(self) -> Self:
        """Start it. Raises KvindexError if a socket, the store, the snapshot or Kubernetes cannot be used."""
        settings = self.settings
        async with self._exits:
            # The port is taken first, so that a second replica on it fails before it touches anything.
            listener = (
                self._exits.enter_context(_listen(settings.host, settings.port)) if self._serves else None
            )
            tls = _load_certificate(settings)
            self._start_tracing()
            await self._start_index()
            await self._start_tasks()
            if listener:
                await self._serve(listener, tls)
            self._exits = self._exits.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        """Stop it. Raises SavedStateError if the last snapshot cannot be saved."""
        await self._exits.aclose()

    def _build_index(self) -> None:
        settings = self.settings
        self.index = self._recorded.index if self._recorded else LocalIndex(settings.for_index())
        """The streams that this process applies. On a shared store, scores do not come from it."""
        # In this order, so that the keeper sees a message first. It may leave it to another replica.
        self._subscriber = Subscriber(self.index, settings.for_ingest())
        self.backend = self._make_backend()
        self.engines = Engines(self._subscriber, self.backend)

    async def _start_index(self) -> None:
        settings, subscriber = self.settings, self._subscriber
        self.discovery = self._make_discovery()
        # Events queue from here on, so that none falls between a snapshot and the subscription.
        self.event_endpoints = [subscriber.listen(each) for each in self._sources if isinstance(each, Bind)]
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
            self._exits.push_async_callback(self._save_last_snapshot)
        subscriber.start()
        self._started = time.monotonic()
        for endpoint in self.event_endpoints:
            logger.info("engines can publish to %s", endpoint)
        if settings.role == "score" and (settings.zmq_bind or settings.connect or settings.k8s_selector):
            logger.warning("with --role score, no events are read: the flags that name engines are ignored")

    async def _start_tasks(self) -> None:
        """Start the background work. If any of it fails, the task that entered the runtime is ended."""
        await self._group.__aenter__()
        self._exits.push_async_callback(self._stop_tasks)
        self._run_beside(self.drift.run())
        self._run_beside(release_after_bursts(self.index.table))
        self._run_beside(self.faults.run())
        if self.settings.snapshot:
            self._run_beside(self.snapshots.save_every(self.settings.snapshot_seconds))
        if self.discovery:
            self._run_beside(self.discovery.run())

    async def _serve(self, listener: socket.socket, tls: ssl.SSLContext | None) -> None:
        from kvindex.app.api.application import Application
        from kvindex.app.api.listener import Listener

        settings, (host, port) = self.settings, listener.getsockname()[:2]
        access = Access(settings.api_key, host, (with_port(settings.host, port), *settings.allowed_host))
        if settings.grpc_port is not None:
            from kvindex.app.api.peers.llmd.grpc_api import GrpcApi

            _listen(host, settings.grpc_port).close()  # gRPC would report a taken port in many lines.
            grpc_api = await self._exits.enter_async_context(aclosing(GrpcApi(self, access)))
            self.grpc_port = await grpc_api.start(host, settings.grpc_port)
            logger.info("gRPC is on port %d", self.grpc_port)
        stop = asyncio.Event()
        serving = self._group.create_task(Listener(Application(self, access)).serve(listener, tls, stop))
        self._exits.push_async_callback(asyncio.wait, [serving])
        self._exits.callback(stop.set)
        self.url = f"{'https' if tls else 'http'}://{with_port(host, port)}"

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

    def _run_beside(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.append(self._group.create_task(work))

    async def _stop_tasks(self) -> None:
        for task in self._tasks:
            task.cancel()
        # It is told of no error, since it would wrap the caller's own in a group.
        await self._group.__aexit__(None, None, None)

    async def _save_last_snapshot(self) -> None:
        self._subscriber.close()
        failures = self.snapshots.failures
        await self.snapshots.save()
        if self.snapshots.failures > failures:
            raise SavedStateError(f"the last snapshot was not saved to {self.settings.snapshot}")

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


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((socket.getaddrinfo(host, port, family)[0][4][0], port), family=family)
    except (OSError, UnicodeError) as error:
        code = getattr(error, "errno", None) or 0
        cause = os.strerror(code) if code > 0 else getattr(error, "strerror", error)
        raise SettingError(f"cannot listen on {host}:{port}: {cause}") from None


def _load_certificate(settings: Settings) -> ssl.SSLContext | None:
    if not settings.tls_cert:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(settings.tls_cert, settings.tls_key, "")
    except OSError as error:
        raise SettingError(f"--tls-cert and --tls-key cannot be used: {error.strerror or error}") from None
    return context
