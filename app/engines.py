"""Adding and removing engines while the service runs: by hand, or as Kubernetes lists them."""

from collections.abc import Callable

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

    async def forget(self, pod: str, *, everywhere: bool = False) -> bool:
        """Stop following a pod and drop its blocks. Returns whether it was known, or raises StoreError."""
        was_dialled = self._ingestor.unfollow(pod)
        had_streams = await self._backend.remove(pod, everywhere)
        self.set_ready(pod, True)
        return had_streams or was_dialled
