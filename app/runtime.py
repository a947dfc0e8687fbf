"""A running service: its construction, its background tasks and its shutdown."""

import asyncio
import logging
import os
import socket
import ssl
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AsyncExitStack, closing
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol, Self

from kvindex.app.allocator import release_after_bursts
from kvindex.app.api.access import Access
from kvindex.app.api.app import HttpApi
from kvindex.app.api.dashboard.overview import Overviews
from kvindex.app.api.direct import DirectRoutes
from kvindex.app.api.inline import InlineProtocol
from kvindex.app.api.peers.dynamo.overlap import Overlaps
from kvindex.app.api.peers.dynamo.registry import Registry
from kvindex.app.api.peers.dynamo.routes import add_dynamo_routes
from kvindex.app.api.peers.llmd.routes import add_llmd_routes
from kvindex.app.api.peers.llmd.scores import BlockScorer
from kvindex.app.api.query_routes import add_feedback_route, add_query_routes
from kvindex.app.api.server import HttpServer, listen, load_certificate
from kvindex.app.api.state_routes import add_state_routes
from kvindex.app.api.status_routes import add_fleet_routes, add_monitoring_routes
from kvindex.app.discovery.follower import Followers
from kvindex.app.discovery.models import ServedModels
from kvindex.app.engines import Engines
from kvindex.app.lessons import ConfigReader, Lessons
from kvindex.app.loop_share import LoopShare
from kvindex.app.monitoring.changes import ChangeWatch
from kvindex.app.monitoring.doctor.engines import EngineCheck
from kvindex.app.monitoring.doctor.examination import Doctor
from kvindex.app.monitoring.doctor.recency import FaultClock
from kvindex.app.monitoring.doctor.sources import SourceCheck
from kvindex.app.monitoring.doctor.tokenizers import TokenizerCheck
from kvindex.app.monitoring.drift import DriftWatch
from kvindex.app.monitoring.feedback import FeedbackTally
from kvindex.app.monitoring.index_metrics import IndexMetrics
from kvindex.app.monitoring.load_metrics import LoadMetrics
from kvindex.app.monitoring.metrics import RequestMetrics
from kvindex.app.monitoring.otlp import start_tracing
from kvindex.app.monitoring.readiness import Readiness
from kvindex.app.monitoring.relay import Relay
from kvindex.app.profiles import ProfileLearner
from kvindex.app.prompts import PromptReader
from kvindex.app.queries import QueryService
from kvindex.app.replicas import Replicas
from kvindex.app.settings import MEMORY, Settings
from kvindex.app.snapshots import Snapshots
from kvindex.errors import SavedStateError, SettingError
from kvindex.indexer.backends.memory import IndexBackend, MemoryBackend
from kvindex.indexer.hosts import with_port
from kvindex.indexer.index.local import LocalIndex
from kvindex.indexer.ingest.ingestor import Ingestor
from kvindex.indexer.ingest.leases import Leases
from kvindex.indexer.ingest.sources import Bind
from kvindex.indexer.ingest.zmq_transport import REST_SECONDS, SHARED_REST_SECONDS, ZmqTransport
from kvindex.indexer.settings import IndexSettings
from kvindex.tasks import keep_running
from kvindex.tokenization.router import Tokenizers
from kvindex.tokenization.settings import TokenizerSettings

if TYPE_CHECKING:
    from kvindex.app.captures.feed import CaptureFeed
    from kvindex.app.discovery.watch import PodWatch
    from kvindex.app.monitoring.tracing import Tracing
    from kvindex.indexer.backends.redis.broadcast import Broadcast
    from kvindex.indexer.backends.redis.replicator import Replicator

logger = logging.getLogger("kvindex")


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
        """Build the parts. With `recorded` it starts from that state, and listens to no engine."""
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
        self.discovery: PodWatch | None = None
        self._recorded = recorded
        self._feed: CaptureFeed | None = None
        self._serves = serves
        self._budget = settings.body_budget()
        self._sources = [] if recorded else settings.sources()
        names, ingest = settings.for_index(), settings.for_ingest()
        rest_seconds = REST_SECONDS if settings.store == MEMORY else SHARED_REST_SECONDS
        self._transport = ZmqTransport(ingest.max_frame_bytes, ingest.max_held_bytes, rest_seconds)
        try:
            self._build_parts(names)
        except BaseException:
            self._transport.close()
            raise

    def _build_parts(self, names: IndexSettings) -> None:
        settings, recorded = self.settings, self._recorded
        aliases, adapters = dict(names.aliases), dict(names.adapters)  # Engines add to these.
        self._build_index(replace(names, aliases=aliases, adapters=adapters))
        self.faults = FaultClock(self.backend)
        self._changes = ChangeWatch(self.index)
        self.snapshots = Snapshots(self.index, self._ingestor, settings.snapshot)
        self.tokenizers = Tokenizers(self.text)
        self.profiles = ProfileLearner(self.backend, self.text)
        self._lessons = lessons = Lessons(self.index.standing, self._ingestor.teach)
        self.feedback = FeedbackTally(self.backend, lessons)
        text_models = set(self.text.named_models)
        offered = () if settings.role == "ingest" else text_models
        self._relay = (
            Relay(self._broadcast, self.feedback, lessons, self.tokenizers, offered)
            if self._broadcast
            else None
        )
        self.drift = DriftWatch(self.index, self.tokenizers, text_models, self._relay)
        self._configs = ConfigReader(lessons, self.tokenizers, text_models)
        self.prompts = PromptReader(
            settings,
            self.text,
            self.backend,
            self.tokenizers,
            self.profiles,
            text_models,
            lessons,
            self._configs,
            self._replicas,
        )
        probing = None if settings.role == "ingest" else self.tokenizers
        self._followers = Followers(
            {} if recorded else settings.engine_urls(),
            None if settings.role == "score" else self.engines,
            ServedModels(
                aliases,
                adapters,
                probing,
                self.profiles.note_probe,
                lessons,
            ),
            self.tokenizers.connect,
            settings.engine_groups(),
        )
        self._server: HttpServer | None = None
        self._group = asyncio.TaskGroup()
        self._tasks: list[asyncio.Task[None]] = []
        self._exits = AsyncExitStack()
        self._exits.callback(self.snapshots.close)
        self._exits.push_async_callback(self.tokenizers.close)
        self._exits.push_async_callback(self.backend.close)
        if self._replicas:
            self._exits.push_async_callback(self._replicas.close)
        if self._broadcast:
            self._exits.push_async_callback(self._broadcast.close)
        if self._replicator:
            self._exits.push_async_callback(self._replicator.aclose)
        self._exits.callback(self._transport.close)

    async def __aenter__(self) -> Self:
        """Start it. Raises KvindexError if a socket, the store, the snapshot or Kubernetes cannot be used."""
        settings = self.settings
        async with self._exits:
            # The port is taken first, so that a second replica on it fails before it touches anything.
            listener = (
                self._exits.enter_context(listen(settings.host, settings.port)) if self._serves else None
            )
            tls = load_certificate(settings.tls_cert, settings.tls_key) if settings.tls_cert else None
            self._metrics = metrics = RequestMetrics(self._budget, self._start_tracing())
            if self._feed:
                self._feed.start()
                self._exits.push_async_callback(self._feed.aclose)
            await self._group.__aenter__()
            self._exits.push_async_callback(self._stop_tasks)
            await self._start_index()
            await self._start_tasks()
            if listener:
                await self._serve(listener, tls, metrics)
            self._exits = self._exits.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        """Stop it. Raises SavedStateError if the last snapshot cannot be saved."""
        await self._exits.aclose()

    def direct_routes(self) -> DirectRoutes:
        """Make kvindex's own routes for a caller in this process, once it has been entered."""
        settings, metrics = self.settings, self._metrics
        access = Access(settings, settings.host)
        api = HttpApi(access, metrics, self._share, settings.max_body_bytes)
        self._add_own_routes(api, access, self._new_queries(metrics), metrics)
        return DirectRoutes(api.own)

    def drain(self) -> None:
        """Turn not ready, and end each connection with its next reply. Requests are still served."""
        self.readiness.note_stopping()
        if self._server:
            self._server.drain()

    def _build_index(self, of_index: IndexSettings) -> None:
        settings = self.settings
        self.index = self._recorded.index if self._recorded else self._new_index(of_index)
        """The streams that this process applies. On a shared store, scores do not come from it."""
        ingest = settings.for_ingest()
        self.backend: IndexBackend
        self._replicator: Replicator | None = None
        self._broadcast: Broadcast | None = None
        self._replicas: Replicas | None = None
        if settings.store == MEMORY:
            self._ingestor = Ingestor(self.index, self._transport, Leases(), ingest)
            self.backend = MemoryBackend(self.index, self._ingestor.keep_marks_current)
        else:
            from kvindex.indexer.backends.redis import (
                address,
                backend,
                broadcast,
                client,
                replica_list,
                replicator,
            )

            connect = partial(client.RedisClient, address.parse_address(settings.store))
            self._broadcast = broadcast.Broadcast(connect(), settings.store_prefix)
            lease_seconds = None if settings.role == "score" else settings.lease_seconds
            self.backend = shared = backend.RedisBackend(
                connect, settings.store_prefix, self.index, lease_seconds
            )
            self._ingestor = Ingestor(self.index, self._transport, shared.leases or Leases(), ingest)
            listing = replica_list.ReplicaList(connect(), settings.store_prefix)
            self._replicas = Replicas(listing, settings, shared)
            if shared.leases:
                self._replicator = replicator.Replicator(
                    shared.leases, self._ingestor, self.index, settings.forget_seconds
                )
        self.engines = Engines(self._ingestor, self.backend)
        writer_lag = None if settings.store == MEMORY else self._writer_lag
        self._share = LoopShare(self._ingestor.is_waking, writer_lag)
        self._load = LoadMetrics(self._ingestor, self._share)

    def _new_index(self, of_index: IndexSettings) -> LocalIndex:
        given = self.settings
        if not given.record:
            return LocalIndex(of_index)
        from kvindex.app.captures.feed import CaptureFeed
        from kvindex.app.captures.recording_index import RecordingIndex

        anonymize, is_leased = given.record_as == "anonymized", given.store != MEMORY
        self._feed = CaptureFeed(
            given.record, given.record_max_bytes, anonymize=anonymize, is_leased=is_leased
        )
        return RecordingIndex(of_index, self._feed.add)

    def _writer_lag(self) -> float:
        figures = self.backend.writer_figures
        return figures.overdue_seconds if figures else 0

    async def _start_index(self) -> None:
        settings = self.settings
        self.discovery = watch_pods(settings, self._followers)
        awaited = None if settings.role == "score" else self.discovery  # A scorer's pods are in the store.
        self.readiness = Readiness(
            self.backend, self._followers, awaited, lambda: self._ingestor.is_caught_up
        )
        # Events queue from here on, so that none falls between a snapshot and the subscription.
        self.event_endpoints = [
            self._transport.listen(each.endpoint) for each in self._sources if isinstance(each, Bind)
        ]
        for source in self._sources:
            if not isinstance(source, Bind):
                self.engines.follow(source)
        self._run_beside(self._transport.keep_relieving())
        await self.backend.start()
        self._run_beside(self.backend.run())
        if self._replicas:
            await self._replicas.start()
            self._run_beside(keep_running("replicas", self._replicas.run))
        if self._replicator:
            await self._replicator.start()
        if self._recorded and settings.store != MEMORY:
            await self._recorded.write_out(self.backend)
        await self.snapshots.load_file()
        for url in settings.snapshot_peer:
            if await self.snapshots.load_peer(url, settings.api_key, settings.snapshot_peer_ca):
                break
        if settings.snapshot:
            self._exits.push_async_callback(self._save_last_snapshot)
        self._run_beside(self._ingestor.run())
        for endpoint in self.event_endpoints:
            logger.info("engines can publish to %s", endpoint)
        if settings.role == "score" and (settings.zmq_bind or settings.connect):
            logger.warning("with --role score, no events are read: --zmq-bind and --connect are ignored")

    async def _start_tasks(self) -> None:
        """Start the background work. A failure of what is not restarted ends the task that entered."""
        await self._configs.read_folders()
        chores: dict[str, Callable[[], Awaitable[None]]] = {
            "drift": self.drift.run,
            "profiles": self.profiles.run,
            "lessons": self._lessons.run,
            "configs": self._configs.run,
            "rechecks": self.prompts.run,
            "faults": self.faults.run,
            "changes": self._changes.run,
            "load": self._load.run,
        }
        if self._serves:  # Otherwise the heap may be another program's.
            chores["allocator"] = partial(release_after_bursts, self.index.table)
        if self._relay:
            chores["relay"] = self._relay.run
        if self.settings.snapshot:
            chores["snapshots"] = partial(self.snapshots.save_every, self.settings.snapshot_seconds)
        for name, work in chores.items():
            self._run_beside(keep_running(name, work))
        self._run_beside(self._followers.run())
        if self.discovery:
            self._run_beside(self.discovery.run())

    async def _serve(
        self, listener: socket.socket, tls: ssl.SSLContext | None, metrics: RequestMetrics
    ) -> None:
        settings, (host, port) = self.settings, listener.getsockname()[:2]
        access = Access(settings, host, (with_port(settings.host, port), *settings.allowed_host))
        queries = self._new_queries(metrics)
        block_scorer = BlockScorer(queries, self.backend, metrics)
        if settings.grpc_port is not None:
            from kvindex.app.api.peers.llmd.grpc_api import GrpcApi

            grpc_api = GrpcApi(
                block_scorer, access, metrics, self._share, self.readiness, self._budget, settings
            )
            self._exits.push_async_callback(grpc_api.aclose)
            self.grpc_port = await grpc_api.start(host, settings.grpc_port)
            logger.info("gRPC is on port %d", self.grpc_port)
        api = HttpApi(access, metrics, self._share, settings.max_body_bytes)
        self._add_own_routes(api, access, queries, metrics)
        add_llmd_routes(api, block_scorer, settings)
        workers = Registry(self.engines, self.backend, reads_events=settings.role != "score")
        overlaps = Overlaps(queries, workers, metrics, self.index.settings)
        add_dynamo_routes(api, access, workers, overlaps, settings)
        protocol = partial(
            InlineProtocol, api.hot_routes, access, budget=self._budget, droppable=api.droppable
        )
        self._server = server = HttpServer(api.build(self.backend), protocol, tls)
        serving = self._group.create_task(server.serve([listener]))
        self._exits.push_async_callback(asyncio.wait, [serving])
        self._exits.callback(server.stop)
        self.url = f"{'https' if tls else 'http'}://{with_port(host, port)}"

    def _new_queries(self, metrics: RequestMetrics) -> QueryService:
        return QueryService(
            self.settings,
            self.backend,
            self.tokenizers,
            self.prompts,
            metrics,
            self._share,
            is_anonymized=bool(self._recorded and self._recorded.is_anonymized),
            on_pick=self._feed.add_pick if self._feed else None,
        )

    def _add_own_routes(
        self, api: HttpApi, access: Access, queries: QueryService, metrics: RequestMetrics
    ) -> None:
        settings, backend, discovery, feedback = self.settings, self.backend, self.discovery, self.feedback
        sources = SourceCheck(
            backend, self.engines, self.faults, discovery, settings.k8s_selector, self.event_endpoints
        )
        tokenizers = None if settings.role == "ingest" else TokenizerCheck(self.tokenizers, self.text)
        engines = EngineCheck(self._followers, self.tokenizers)
        doctor = Doctor(
            backend, self.faults, metrics, feedback, self._relay, self._replicas, sources, tokenizers, engines
        )
        index_metrics = IndexMetrics(
            backend,
            self._load,
            feedback,
            self.snapshots if settings.snapshot else None,
            discovery,
            self._feed,
            settings.role,
        )
        add_query_routes(api.own, queries, settings)
        add_feedback_route(api.own, feedback, settings.max_nesting)
        add_fleet_routes(api.own, backend, queries)
        add_state_routes(api.own, access, self.engines, self.snapshots, self.readiness, settings)
        overviews = Overviews(doctor, metrics, settings)
        self._run_beside(keep_running("overviews", overviews.run))
        add_monitoring_routes(api.own, self.readiness, metrics, index_metrics, overviews)

    def _run_beside(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.append(self._group.create_task(work))

    async def _stop_tasks(self) -> None:
        for task in self._tasks:
            task.cancel()
        # It is told of no error, since it would wrap the caller's own in a group.
        await self._group.__aexit__(None, None, None)

    async def _save_last_snapshot(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)
        failures = self.snapshots.failures
        await self.snapshots.save()
        if self.snapshots.failures > failures:
            raise SavedStateError(f"the last snapshot was not saved to {self.settings.snapshot}")

    def _start_tracing(self) -> "Tracing | None":
        # Without a server, the process and its variables are someone else's.
        tracing = start_tracing(self.settings.otel_endpoint, os.environ if self._serves else {})
        return tracing and self._exits.enter_context(closing(tracing))


def watch_pods(given: Settings, followers: Followers) -> "PodWatch | None":
    """Make the watch on Kubernetes' pods, if the settings ask for one. Raises SettingError."""
    if not given.k8s_selector:
        return None
    from kvindex.app.discovery.settings import DiscoverySettings
    from kvindex.app.discovery.watch import PodWatch

    discovery = DiscoverySettings(
        selector=given.k8s_selector,
        namespace=given.k8s_namespace,
        http_port=given.k8s_http_port,
        events_port=given.k8s_events_port,
        replay_port=given.replay_port,
        ranks=given.k8s_ranks,
        model=given.k8s_model,
    )
    try:
        return PodWatch(discovery, followers)
    except SettingError as error:
        if given.role != "score":
            raise
        logger.warning("engines are not probed: %s", error)
        return None
