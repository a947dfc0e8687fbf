"""Keeps the index in step with whichever pod is at one address."""

import asyncio
import logging
from contextlib import suppress
from typing import NamedTuple, Protocol

from kvindex.app.discovery.inquiry import EngineReport, Ports, inquire
from kvindex.app.discovery.pods import EnginePod
from kvindex.app.discovery.settings import MAX_PORT, DiscoverySettings
from kvindex.errors import SettingError, StoreError
from kvindex.indexer.ingest.sources import Connect

logger = logging.getLogger("kvindex")

FIRST_PAUSE_SECONDS = 0.25
MAX_PAUSE_SECONDS = 2.0
MAX_READY_PAUSE_SECONDS = 30.0
"""A pod that is ready and still does not answer is not about to."""
SPACING_SECONDS = 0.005
"""Between the starts of any two inquiries. A whole fleet's at once would stall scores, and time out."""


class EngineRegistry(Protocol):
    """What discovery needs of the service's list of engines."""

    def follow(self, source: Connect) -> None:
        """Follow one rank. Other values for the same endpoint replace its own, and keep its blocks."""

    def set_ready(self, pod: str, is_ready: bool) -> None:
        """Note a pod's readiness. One that is not ready keeps its blocks, but is `down` and scores 0."""

    async def forget(self, pod: str) -> bool:
        """Stop following all its ranks and drop its blocks. Raises StoreError while the store is away."""


class PodFollower:
    """Follows the engine at one address.

    One task does it all, so a pod is always forgotten before its successor is followed.
    """

    def __init__(
        self, name: str, settings: DiscoverySettings, engines: EngineRegistry, turns: asyncio.Lock
    ) -> None:
        self._name = name
        self._settings = settings
        self._engines = engines
        self._turns = turns
        self._pod: EnginePod | None = None
        self._changed = asyncio.Event()
        self._report = EngineReport()
        self._must_ask = True
        """The engine has not given a whole report since it last started or became ready."""
        self._must_forget = False
        """The index holds blocks of an earlier pod, or of ranks that are gone. Both can be due at once."""
        self._followed: dict[str, Connect] = {}
        self._complaints: set[str] = set()
        self.has_tried = asyncio.Event()

    def want(self, pod: EnginePod | None) -> None:
        """Note which pod is now at the address.

        Its readiness takes effect at once, and `run` does the rest.
        """
        old, self._pod = self._pod, pod
        if pod == old:
            return
        if old and (not pod or pod.uid != old.uid):
            self._must_forget, self._report = True, EngineReport()
            self._complaints.clear()
        # An engine that has restarted may have other ports.
        self._must_ask |= bool(pod and (not old or _life(pod) != _life(old)))
        self._changed.set()
        self._tell_readiness()

    async def run(self) -> None:
        """Work until no pod is at the address, and the last one is forgotten."""
        pause = FIRST_PAUSE_SECONDS
        while True:
            self._changed.clear()
            is_settled = await self._try_step()
            self.has_tried.set()
            if not self._pod and not self._must_forget:
                return
            with suppress(TimeoutError):
                async with asyncio.timeout(None if is_settled else pause):
                    await self._changed.wait()
            is_serving = self._pod and self._pod.is_ready and not self._must_forget
            longest = MAX_READY_PAUSE_SECONDS if is_serving else MAX_PAUSE_SECONDS
            pause = FIRST_PAUSE_SECONDS if self._changed.is_set() else min(2 * pause, longest)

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
        if self._pod and self._must_ask and _needs_report(self._pod):
            await self._ask(self._pod)
        if not self._pod or self._must_forget:
            return not self._must_forget
        plan = _make_plan(self._pod, self._report, self._settings)
        for complaint in plan.complaints:
            self._complain(complaint)
        if self._followed.keys() - {source.endpoint for source in plan.sources}:
            # A single rank cannot be dropped.
            self._must_forget = True
            self._changed.set()
            self._tell_readiness()
            return False
        is_followed = [self._follow(source) for source in plan.sources]
        self._tell_readiness()
        return all(is_followed) and not (self._must_ask and _needs_report(self._pod))

    async def _forget(self) -> None:
        await self._engines.forget(self._name)
        self._must_forget = False
        self._followed.clear()
        logger.info("forgot the pod at %s", self._name)

    async def _ask(self, pod: EnginePod) -> None:
        async with self._turns:
            await asyncio.sleep(SPACING_SECONDS)
        report, why_not = await inquire(pod, self._report)
        if self._pod and self._pod.uid == pod.uid:
            self._report = report
            self._must_ask = bool(why_not) or _life(self._pod) != _life(pod)
            if why_not and pod.is_ready:
                self._complain(f"{why_not}, so annotations and flags decide for now")

    def _follow(self, source: Connect) -> bool:
        try:
            # Also if nothing differs, since someone may have removed the pod by hand.
            self._engines.follow(source)
        except SettingError as error:
            self._complain(f"cannot follow {source.endpoint}: {error}")
            return False
        if self._followed.get(source.endpoint) != source:
            self._followed[source.endpoint] = source
            logger.info(
                "%s: following %s (replay: %s; model: %s)",
                *(self._subject(), source.endpoint, source.replay or "none", source.model or "the topic's"),
            )
        return True

    def _tell_readiness(self) -> None:
        self._engines.set_ready(self._name, bool(self._pod and self._pod.is_ready and not self._must_forget))

    def _complain(self, complaint: str, cause: Exception | None = None) -> None:
        if complaint not in self._complaints:
            self._complaints.add(complaint)
            logger.warning("%s: %s", self._subject(), complaint, exc_info=cause)

    def _subject(self) -> str:
        return f"pod {self._pod.title} at {self._name}" if self._pod else f"the pod at {self._name}"


def _life(pod: EnginePod) -> tuple[str, int, bool]:
    return pod.uid, pod.num_restarts, pod.is_ready


class _SourcePlan(NamedTuple):
    """The sources to follow for one pod, and what is wrong with its set-up."""

    sources: list[Connect]
    complaints: list[str]


def _needs_report(pod: EnginePod) -> bool:
    given = pod.annotations
    return None in (given.events_port, given.replay_port, given.ranks, given.model)


def _make_plan(pod: EnginePod, report: EngineReport, settings: DiscoverySettings) -> _SourcePlan:
    """Choose a pod's sources: each value from its annotation, else from the engine, else from the flags."""
    given = pod.annotations
    model = given.model or report.model or settings.model
    plan = _SourcePlan([], [*given.complaints, *(() if given.events_port else report.complaints)])
    for rank in _ranks(given.ranks, report, settings):
        assumed = _ports(rank, report, settings)
        events = _add(given.events_port, rank) or assumed.events
        replay = _add(given.replay_port, rank) or assumed.replay
        if max(events or 0, replay or 0) > MAX_PORT:
            plan.complaints.append(f"ranks from {rank} on are not followed: their ports pass {MAX_PORT}")
            break
        if events:
            replay_endpoint = f"tcp://{pod.host}:{replay}" if replay else None
            plan.sources.append(Connect(f"tcp://{pod.host}:{events}", replay_endpoint, pod.name, model))
    return plan


def _ranks(num_annotated: int | None, report: EngineReport, settings: DiscoverySettings) -> list[int]:
    """Return a pod's ranks. Where data-parallel ranks span several pods, its first is not 0."""
    if num_annotated:
        first = min(report.ranks, default=0)
        return list(range(first, first + num_annotated))
    return list(report.ranks or range(settings.ranks))


def _ports(rank: int, report: EngineReport, settings: DiscoverySettings) -> Ports:
    if rank in report.ranks:
        return report.ranks[rank]
    first = min(report.ranks, default=0)
    base = report.ranks.get(first, Ports(settings.events_port, settings.replay_port))
    return Ports(_add(base.events, rank - first), _add(base.replay, rank - first))


def _add(port: int | None, rank: int) -> int | None:
    return None if port is None else port + rank
