"""Adding and removing engines while the service runs: by hand, or as Kubernetes lists them."""

from kvindex.indexer.backends.memory import IndexBackend
from kvindex.indexer.ingest.sources import Connect, checked
from kvindex.indexer.ingest.subscriber import Subscriber


class Engines:
    def __init__(self, subscriber: Subscriber, backend: IndexBackend) -> None:
        self._subscriber = subscriber
        self._backend = backend
        self._by_hand: dict[str, Connect] = {}
        backend.on_removed = self._note_deleted

    @property
    def added_by_hand(self) -> list[Connect]:
        return list(self._by_hand.values())

    @property
    def followed(self) -> list[Connect]:
        """All that this replica dials, however it learned of them."""
        return self._subscriber.followed

    @property
    def unconnected(self) -> list[Connect]:
        return [each for each in self.followed if not self._subscriber.follower.is_connected(each.endpoint)]

    def follow(self, source: Connect) -> None:
        """Raises SettingError."""
        self._subscriber.follow(checked(source))

    def add_by_hand(self, source: Connect, *, unless_followed: bool = False) -> None:
        """Such an engine is dialled until it is deleted, however long it is away."""
        is_configured = self._subscriber.follows(source.endpoint) and source.endpoint not in self._by_hand
        if not (is_configured and unless_followed):
            self.follow(source)
        if not is_configured:
            self._by_hand[source.endpoint] = source

    def set_ready(self, pod: str, is_ready: bool) -> None:
        self._subscriber.follower.presence.set_ready(pod, is_ready)

    async def forget(self, pod: str, *, everywhere: bool = False) -> bool:
        """Returns whether the pod was known. Raises StoreError while a shared store is away."""
        endpoints = self._subscriber.endpoints_of(pod)
        for endpoint in endpoints:
            self._unfollow(endpoint)
        had_streams = await self._backend.remove(pod, everywhere)
        self.set_ready(pod, True)
        return had_streams or bool(endpoints)

    def _note_deleted(self, pod: str, endpoint: str | None) -> None:
        """The pod has been deleted on another replica."""
        if endpoint and endpoint in self._by_hand and self._subscriber.may_speak_for(endpoint, pod):
            self._unfollow(endpoint)

    def _unfollow(self, endpoint: str) -> None:
        self._by_hand.pop(endpoint, None)
        self._subscriber.unfollow(endpoint)
