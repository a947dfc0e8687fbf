"""Follows the engines in the pods that a label selector picks."""

import asyncio
import logging
import random
from collections.abc import Iterable
from contextlib import suppress

from kvindex.app.discovery.cluster import Cluster, WatchExpiredError, describe
from kvindex.app.discovery.follower import Followers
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
    """Keeps a watch on the cluster, and tells the followers which pod is at each address."""

    def __init__(self, settings: DiscoverySettings, followers: Followers) -> None:
        settings.check()
        self.is_synced = False
        """The first list is done, and each ready pod in it has been followed or tried."""
        self.fault: str | None = None
        """Why the watch is failing now."""
        self._settings = settings
        self._followers = followers
        self._cluster = Cluster(settings)
        self._addresses = Addresses()
        self._tasks = asyncio.TaskGroup()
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
            self._tasks.create_task(self._sync([pod.name for pod in pods if pod.is_ready]))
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

    async def _sync(self, names: Iterable[str]) -> None:
        await self._followers.wait_until_tried(names)
        self.is_synced = True

    def _update(self, names: Iterable[str]) -> None:
        for name in names:
            self._followers.want(name, self._addresses.occupant(name), self._settings)
