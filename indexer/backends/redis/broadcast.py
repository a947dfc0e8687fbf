"""The store's channels, on which replicas tell each other what must not be stored."""

from collections.abc import AsyncIterator

from kvindex.indexer.backends.redis.client import RedisClient, command


class Broadcast:
    """Sends messages to one replica or to all. One that is not listening at that moment misses them."""

    def __init__(self, client: RedisClient, prefix: str) -> None:
        self._client = client
        self._stem = f"{prefix}:{client.address.db}:replica:"  # All of a server's databases share channels.

    async def send(self, message: bytes, replica: str = "") -> None:
        """Send a message to one replica, or else to all. Raises StoreError."""
        await self._client.run([command("PUBLISH", f"{self._stem}{replica}".encode(), message)])

    def listen(self, replica: str) -> AsyncIterator[bytes]:
        """Yield the messages for all and for this replica, until StoreError."""
        return self._client.listen(self._stem, f"{self._stem}{replica}")

    async def close(self) -> None:
        await self._client.aclose()
