"""The check behind `/readyz`."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from kvindex.app.discovery.follower import Followers
from kvindex.errors import NotReadyError
from kvindex.indexer.backends.memory import IndexBackend

if TYPE_CHECKING:
    from kvindex.app.discovery.watch import PodWatch

MAX_CATCH_UP_SECONDS = 60
"""After this, a stream that is still being replayed no longer keeps the whole replica from being ready."""


class Readiness:
    """Tells whether the store can answer and the first catch-up is over. Replies show later catch-ups."""

    def __init__(
        self,
        backend: IndexBackend,
        followers: Followers,
        discovery: "PodWatch | None",
        is_caught_up: Callable[[], bool],
    ) -> None:
        self._backend = backend
        self._followers = followers
        self._discovery = discovery
        self._is_caught_up = is_caught_up
        self._deadline = time.monotonic() + MAX_CATCH_UP_SECONDS
        self._was_ready = self._is_stopping = False

    def note_stopping(self) -> None:
        self._is_stopping = True

    async def check(self) -> None:
        """Return if the replica is ready, and otherwise raise StoreError or NotReadyError."""
        if self._is_stopping:
            raise NotReadyError("this replica is stopping")
        await self.check_index()

    async def check_index(self) -> None:
        """Do the same for the index alone, which a replica that stops may still hand to its successor."""
        await self._backend.check()
        if self._was_ready:
            return
        if not self._followers.has_tried_given:
            raise NotReadyError("the engines are being asked about themselves")
        if self._discovery and not self._discovery.is_synced:
            cause = self._discovery.fault or "it is being asked"
            raise NotReadyError(f"Kubernetes has not listed the pods yet: {cause}")
        if not self._is_caught_up() and time.monotonic() < self._deadline:
            raise NotReadyError("the engines' earlier messages are still being applied")
        self._was_ready = True
