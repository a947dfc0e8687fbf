"""Follows the engines in the pods that a label selector picks."""

import asyncio
import logging
import random
from collections.abc import Iterable
from contextlib import suppress

from kvindex.app.discovery.cluster import Cluster, WatchExpiredError, describe
from kvindex.app.discovery.follower import EngineRegistry, PodFollower
from kvindex.app.discovery.pods import Addresses
from kvindex.app.discovery.settings import DiscoverySettings

logger = logging.getLogger("kvindex")

FIRST_PAUSE_SECONDS = 0.25
MAX_PAUSE_SECONDS = 15.0
RELIST_SECONDS = 300.0
"""A connection that died without a word looks like a quiet fleet, so no watch is trusted for longer."""
STEADY_SECONDS = 1.0
"""A watch does not say that it was accepted. One that has lasted this long was."""


class PodWatch:
    """Keeps a watch on the cluster, and a follower for each address that has a pod."""

    def __init__(self, settings: DiscoverySettings, engines: EngineRegistry) -> None:
        settings.check()
        self.is_synced = False
        """The first list is done, and each ready pod in it has been followed or tried."""
        self.fault: str | None = None
        """Why the watch is failing now."""
        self._settings = settings
        self._engines = engines
        self._cluster = Cluster(settings)
        self._addresses = Addresses()
        self._followers: dict[str, PodFollower] = {}
        self._tasks = asyncio.TaskGroup()
        self._turns = asyncio.Lock()
        self._pause = FIRST_PAUSE_SECONDS

    @property
    def num_pods(self) -> int:
        return len(self._addresses)

    async def run(self) -> None:
        """Watch until cancelled. Only the API's word removes a pod, never its silence."""
        logger.info(
            "watching pods with %s in the namespace %s", self._settings.selector, self._cluster.namespace
        )
        try:
            async with self._tasks:
                while True:
                    await self._try_watch()
                    await asyncio.sleep(self._pause * random.uniform(0.5, 1))
                    self._pause = min(2 * self._pause, MAX_PAUSE_SECONDS)
        finally:
            await self._cluster.close()

    async def _try_watch(self) -> None:
        try:
            await self._watch(await self._list())
        except WatchExpiredError:
            logger.debug("the watch of pods has expired")
        except Exception as error:
            fault = f"cannot watch pods in the namespace {self._cluster.namespace}: {describe(error)}"
            if fault != self.fault:
                logger.warning("%s", fault)
            self.fault = fault

    async def _list(self) -> str:
        pods, version = await self._cluster.list_pods()
        self._update(self._addresses.replace(pods))
        if not self.is_synced:
            self._tasks.create_task(self._sync([self._followers[pod.name] for pod in pods if pod.is_ready]))
        return version

    async def _watch(self, version: str) -> None:
        steady = asyncio.get_running_loop().call_later(STEADY_SECONDS, self._recover)
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(RELIST_SECONDS):
                    async for uid, pod in self._cluster.changes(version):
                        self._update(self._addresses.put(pod) if pod else self._addresses.remove(uid))
        finally:
            steady.cancel()

    def _recover(self) -> None:
        if self.fault:
            logger.info("watching pods again")
        self.fault, self._pause = None, FIRST_PAUSE_SECONDS

    async def _sync(self, followers: Iterable[PodFollower]) -> None:
        for follower in followers:
            await follower.has_tried.wait()
        self.is_synced = True

    def _update(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self._followers:
                self._followers[name] = PodFollower(name, self._settings, self._engines, self._turns)
                self._tasks.create_task(self._follow(name))
            self._followers[name].want(self._addresses.occupant(name))

    async def _follow(self, name: str) -> None:
        await self._followers[name].run()
        del self._followers[name]
