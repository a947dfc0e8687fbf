"""Keeps the index and the tokenizers in step with whichever engine is at each address."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from enum import Enum, auto
from functools import partial
from typing import NamedTuple, Protocol

from kvindex.app.discovery.inquiry import EngineReport, inquire
from kvindex.app.discovery.models import ServedModels
from kvindex.app.discovery.plan import make_plan, model_of
from kvindex.app.discovery.pods import EnginePod, given_pod
from kvindex.app.discovery.rank_ports import RankPorts, find_rank_ports
from kvindex.app.discovery.settings import DiscoverySettings
from kvindex.errors import SettingError, StoreError
from kvindex.indexer.ingest.sources import Connect
from kvindex.indexer.scoring.names import listed
from kvindex.tokenization.engine_client import EngineClient

logger = logging.getLogger("kvindex")

FIRST_PAUSE_SECONDS = 0.25
MAX_PAUSE_SECONDS = 2.0
REFRESH_SECONDS = 30.0
"""Between the inquiries of an engine that seems unchanged. It may have loaded an adapter."""
SPACING_SECONDS = 0.005
"""Between the starts of any two inquiries. A whole fleet's at once would stall scores, and time out."""


class EngineRegistry(Protocol):
    """What discovery needs of the service's list of engines."""

    def follow(self, source: Connect, on_change: Callable[[bool], None]) -> None:
        """Follow one rank. Other values for the same endpoint replace its own, and keep its blocks."""

    def set_ready(self, pod: str, is_ready: bool) -> None:
        """Note a pod's readiness. One that is not ready keeps its blocks, but is `down` and scores 0."""

    async def forget(self, pod: str) -> None:
        """Stop following all its ranks and drop its blocks. Raises StoreError while the store is away."""


class FaultKind(Enum):
    """What can be wrong with an engine."""

    AWAY = auto()
    LOCKED = auto()
    TOO_OLD = auto()
    NO_EVENTS = auto()
    SILENT_PORTS = auto()


class EngineFault(NamedTuple):
    """What is wrong with one engine."""

    pod: str
    kind: FaultKind
    cause: str


class Followers:
    """Runs a follower for each address that has an engine, whether a flag gave it or Kubernetes."""

    def __init__(
        self,
        given_urls: Mapping[str, str],
        engines: EngineRegistry | None,
        models: ServedModels,
        connect: Callable[[str], EngineClient],
        given_groups: Mapping[str, str | None] | None = None,
    ) -> None:
        """Take each `--engine` by its pod's name. Without `engines`, no events are followed."""
        self.engines = engines
        self.models = models
        self.connect = connect
        self.turns = asyncio.Lock()
        self._given_urls = given_urls
        self._given_groups = given_groups or {}
        self._followers: dict[str, PodFollower] = {}
        self._listed: dict[str, EnginePod] = {}
        self._further: dict[str, EnginePod] = {}
        self._tasks = asyncio.TaskGroup()

    @property
    def has_tried_given(self) -> bool:
        """Whether each `--engine` has been asked once."""
        followers = map(self._followers.get, self._given_urls)
        return all(follower and follower.has_tried.is_set() for follower in followers)

    @property
    def faults(self) -> Iterator[EngineFault]:
        return (fault for follower in self._followers.values() for fault in follower.faults)

    async def run(self) -> None:
        """Follow until cancelled. It must have started before the first `want`."""
        async with self._tasks:
            for name in self._given_urls:
                self._follower(name, None).want(given_pod(name, self._given_groups.get(name)))
            await asyncio.Event().wait()

    def want(self, name: str, pod: EnginePod | None, settings: DiscoverySettings) -> None:
        """Note which of Kubernetes' pods is now at an address. An `--engine` there goes first."""
        self._assign(self._listed, name, pod, settings)

    def want_further(self, name: str, pod: EnginePod | None, settings: DiscoverySettings) -> None:
        """Note whose further rank is now served at an address. A pod that is listed there goes first."""
        self._assign(self._further, name, pod, settings)

    async def wait_until_tried(self, names: Iterable[str]) -> None:
        for name in names:
            if follower := self._followers.get(name):
                await follower.has_tried.wait()
                await self.wait_until_tried(follower.further)

    def rival_at(self, endpoint: str, name: str) -> str | None:
        """Return another `--engine` that is followed at this endpoint. Two containers may report one."""
        rivals = (other for other in self._given_urls if other != name)
        return next((other for other in rivals if endpoint in self._followers[other].followed), None)

    def _assign(
        self, pods: dict[str, EnginePod], name: str, pod: EnginePod | None, settings: DiscoverySettings
    ) -> None:
        if pod:
            pods[name] = pod
        else:
            pods.pop(name, None)
        if name not in self._given_urls:
            self._follower(name, settings).want(self._listed.get(name) or self._further.get(name))

    def _follower(self, name: str, settings: DiscoverySettings | None) -> "PodFollower":
        if name not in self._followers:
            client = self.connect(self._given_urls.get(name, f"http://{name}"))
            self._followers[name] = PodFollower(name, client, settings, self)
            self._tasks.create_task(self._follow(name, client))
        return self._followers[name]

    async def _follow(self, name: str, client: EngineClient) -> None:
        try:
            await self._followers[name].run()
            del self._followers[name]
        finally:
            self.models.remove(name)
            await client.close()


class PodFollower:
    """Follows the engine at one address.

    One task does it all, so a pod is always forgotten before its successor is followed.
    """

    def __init__(
        self, name: str, client: EngineClient, settings: DiscoverySettings | None, group: Followers
    ) -> None:
        self.followed: dict[str, Connect] = {}
        self.further: list[str] = []
        """The addresses of the pod's other ranks, if each has a port. They have followers of their own."""
        self.has_tried = asyncio.Event()
        self._name = name
        self._client = client
        self._settings = settings
        self._group = group
        self._pod: EnginePod | None = None
        self._changed = asyncio.Event()
        self._report = EngineReport()
        self._ports = RankPorts()
        self._away: str | None = None
        """Why the last report was not whole."""
        self._gaps: list[str] = []
        self._lost: set[str] = set()
        """The endpoints that have hung up. An engine that restarts may come back at others."""
        self._must_forget = False
        """The index holds blocks of an earlier pod, or of ranks that are gone. Both can be due at once."""
        self._complaints: set[str] = set()

    @property
    def faults(self) -> Iterator[EngineFault]:
        if not (self._pod and self._pod.is_ready and self.has_tried.is_set()):
            return
        fault = partial(EngineFault, self._name)
        if away := self._away or self._client.away:
            yield fault(FaultKind.AWAY, away)
            return
        if locked := self._client.locked:
            yield fault(FaultKind.LOCKED, locked)
        elif self._report.ranks is None and self._group.engines and not self._settings:
            yield fault(FaultKind.TOO_OLD, "it has neither /kv_event_sources nor kv_events in /server_info")
        for gap in self._gaps[:1]:
            yield fault(FaultKind.NO_EVENTS, gap)
        if silent := self._ports.silent:
            yield fault(
                FaultKind.SILENT_PORTS, f"there is no answer at its port {listed(list(map(str, silent)))}"
            )

    def want(self, pod: EnginePod | None) -> None:
        """Note which pod is now at the address.

        Its readiness takes effect at once, and `run` does the rest.
        """
        old, self._pod = self._pod, pod
        if pod == old:
            return
        if old and (not pod or pod.uid != old.uid):
            self._must_forget, self._report, self._away = True, EngineReport(), None
            self._complaints.clear()
            self._group.models.remove(self._name)
            self._ports = RankPorts()
        elif old and pod and (pod.num_restarts, pod.is_ready) != (old.num_restarts, old.is_ready):
            self._group.models.forget_probe(self._name)
        self._changed.set()
        self._tell_readiness()
        self._hand_on(min(self._ports.num_ports, 1 + len(self.further)))

    async def run(self) -> None:
        """Work until no pod is at the address, and the last one is forgotten."""
        pause = FIRST_PAUSE_SECONDS
        while True:
            self._changed.clear()
            is_settled = await self._try_step()
            self.has_tried.set()
            for fault in self.faults:
                self._complain(
                    fault.cause if fault.kind is not FaultKind.AWAY else f"no answer: {fault.cause}"
                )
            if not self._pod and not self._must_forget:
                return
            with suppress(TimeoutError):
                async with asyncio.timeout(REFRESH_SECONDS if is_settled else pause):
                    await self._changed.wait()
            # A pod that Kubernetes calls ready, and that still does not answer, is not about to.
            is_serving = self._settings and self._pod and self._pod.is_ready and not self._must_forget
            longest = REFRESH_SECONDS if is_serving else MAX_PAUSE_SECONDS
            pause = FIRST_PAUSE_SECONDS if is_settled or self._changed.is_set() else min(2 * pause, longest)

    async def _try_step(self) -> bool:
        try:
            return await self._step()
        except StoreError as error:
            self._complain(f"cannot forget it yet: {error}")
        except Exception as error:
            self._complain(f"cannot follow it: {error!r}", error)
        return False

    async def _step(self) -> bool:
        """Forget, ask and follow, as far as each is due. Return False if something is left to try again."""
        if self._must_forget:
            await self._forget()
        if self._pod and (self._group.models.probes or _needs_report(self._pod)):
            await self._ask(self._pod)
        if not self._pod or self._must_forget:
            return not self._must_forget
        for complaint in self._pod.annotations.complaints:
            self._complain(complaint)
        is_followed = not self._group.engines or self._follow_all(self._pod, self._group.engines)
        if not self._must_forget:  # Or else we still hold sockets that the other followers will want.
            self._hand_on(self._ports.num_ports)
        if not self._away:
            await self._group.models.study(self._name, self._client)
        return is_followed and not (self._away or self._lost or self._client.locked or self._ports.silent)

    def _hand_on(self, num_ports: int) -> None:
        """Have the pod's ports after ours followed, up to that many in all, and no others."""
        if self._settings:
            pods = [self._pod.at_port(offset) for offset in range(1, num_ports)] if self._pod else []
            wanted = dict.fromkeys(self.further) | {pod.name: pod for pod in pods}
            self.further = [pod.name for pod in pods]
            for name, pod in wanted.items():
                self._group.want_further(name, pod, self._settings)

    async def _forget(self) -> None:
        if self._group.engines:
            await self._group.engines.forget(self._name)
        self._must_forget = False
        self.followed.clear()
        self._lost.clear()
        logger.info("forgot the pod at %s", self._name)

    async def _ask(self, pod: EnginePod) -> None:
        async with self._group.turns:
            await asyncio.sleep(SPACING_SECONDS)
        report, away = await inquire(self._client, self._report)
        ports = self._ports
        if self._settings and not away:
            ports = await find_rank_ports(pod, report, ports, self._settings, self._group.connect)
        if not self._pod or self._pod.uid != pod.uid:
            return
        self._ports = ports
        if self._away and not away:
            self._complaints.clear()
        self._report, self._away, models = report, away, self._group.models
        if away:
            models.forget_probe(self._name)
        else:
            models.put(self._name, model_of(self._pod, report, self._settings), self._client, report.served)
            models.probe_again(self._name)

    def _follow_all(self, pod: EnginePod, engines: EngineRegistry) -> bool:
        if self._away and not self._settings:  # Half a report could file its blocks under the wrong model.
            return False
        own = pod.at_port(0) if self._ports.num_ports > 1 else pod
        sources, self._gaps = make_plan(own, self._report, self._settings)
        if self.followed.keys() - {source.endpoint for source in sources}:
            # A single rank cannot be dropped.
            self._must_forget = True
            self._changed.set()
            self._tell_readiness()
            return False
        is_followed = [self._follow(source, engines) for source in sources]
        self._tell_readiness()
        return all(is_followed) and bool(sources)

    def _follow(self, source: Connect, engines: EngineRegistry) -> bool:
        try:
            if rival := self._group.rival_at(source.endpoint, self._name):
                raise SettingError(f"the engine at {rival} has reported it first")
            # A pod that was deleted by hand is followed again only if Kubernetes still lists it.
            if self._settings or self.followed.get(source.endpoint) != source:
                engines.follow(source, partial(self._note_connection, source.endpoint))
        except SettingError as error:
            self._gaps.append(gap := f"cannot follow {source.endpoint}: {error}")
            self._complain(gap)
            return False
        if self.followed.get(source.endpoint) != source:
            self.followed[source.endpoint] = source
            logger.info(
                "%s: following %s (replay: %s; model: %s)",
                *(self._subject(), source.endpoint, source.replay or "none", source.model or "the topic's"),
            )
        return True

    def _note_connection(self, endpoint: str, is_open: bool) -> None:
        """Ask and probe again when a connection is lost, and when it is back."""
        if is_open == (endpoint in self._lost):
            self._lost ^= {endpoint}
            self._group.models.forget_probe(self._name)
            self._changed.set()

    def _tell_readiness(self) -> None:
        if engines := self._group.engines:
            engines.set_ready(self._name, bool(self._pod and self._pod.is_ready and not self._must_forget))

    def _complain(self, complaint: str, cause: Exception | None = None) -> None:
        if complaint not in self._complaints:
            self._complaints.add(complaint)
            logger.warning("%s: %s", self._subject(), complaint, exc_info=cause)

    def _subject(self) -> str:
        title = self._pod.title if self._pod else ""
        return f"pod {title} at {self._name}" if title else f"the pod at {self._name}"


def _needs_report(pod: EnginePod) -> bool:
    given = pod.annotations
    return given.ranks != 1 or None in (given.events_port, given.replay_port, given.model)
