"""Adding and removing engines while the service runs: by hand, or as Kubernetes lists them."""

from collections.abc import Callable
from contextlib import suppress

from kvindex.errors import StoreError
from kvindex.indexer.backends.memory import IndexBackend
from kvindex.indexer.ingest.ingestor import Ingestor
from kvindex.indexer.ingest.sources import Connect


class Engines:
    """What routes and discovery may do about engines. Removing one concerns both ingest and the store."""

    def __init__(self, ingestor: Ingestor, backend: IndexBackend) -> None:
        self._ingestor = ingestor
        self._backend = backend

    @property
    def followed(self) -> list[Connect]:
        """All that this replica dials, however it learned of them."""
        return self._ingestor.followed

    @property
    def unconnected(self) -> list[Connect]:
        return self._ingestor.unconnected

    def follow(self, source: Connect, on_change: Callable[[bool], None] | None = None) -> None:
        """Follow an engine that a flag or discovery names. Raises SettingError."""
        self._ingestor.follow(source, on_change=on_change)

    def add_by_hand(self, source: Connect) -> None:
        """Follow an engine that a caller names, and keep it in snapshots. Raises SettingError."""
        self._ingestor.follow(source, is_added=True)

    def set_ready(self, pod: str, is_ready: bool) -> None:
        self._ingestor.set_ready(pod, is_ready)

    async def forget(self, pod: str) -> None:
        """Stop following a pod that discovery has seen go, and drop its blocks. Raises StoreError."""
        self._ingestor.unfollow(pod)
        await self._backend.remove(pod)
        self.set_ready(pod, True)

    async def delete(self, *pods: str) -> bool:
        """Delete pods on every replica, or on none with a StoreError. Returns whether any was known."""
        dialled = {pod: self._ingestor.endpoints_of(pod) for pod in pods}
        if not await self._backend.delete(dialled):
            return False
        for pod, endpoints in dialled.items():
            self._ingestor.hang_up(endpoints)
            self.set_ready(pod, True)
        await self.heed_deletions()
        return True

    async def heed_deletions(self) -> None:
        """Act on deletions now. Do so before an engine is added, so that no earlier one undoes that."""
        with suppress(StoreError):  # The writer's audit acts on them when the store is back.
            for pod, endpoints in (await self._backend.take_deletions()).items():
                self._ingestor.unfollow(pod, endpoints)
