"""The store's list of the replicas that use it."""

import secrets

from kvindex.indexer.backends.redis.client import RedisClient, Script
from kvindex.indexer.backends.redis.schema import KeyNames
from kvindex.indexer.backends.redis.table import StreamTable

_SCRIPT = Script("replicas")


class ReplicaList:
    """Keeps this replica's record in the list, and reads the others'. Its methods raise StoreError."""

    def __init__(self, client: RedisClient, prefix: str) -> None:
        self._client = client
        self._names = KeyNames(prefix)
        self._id = secrets.token_hex(8)

    async def renew(self, record: bytes, seconds: float) -> list[bytes]:
        """List this replica for so long, or no longer with 0. Returns all the records."""
        call = _SCRIPT(self._names.replicas, "renew", self._id, record, int(1000 * seconds))
        (records,) = await self._client.run([call])
        return list(records)

    async def unlisted_writers(self) -> list[str]:
        """Name the writers of a release that leaves no record."""
        header = await StreamTable(self._client, self._names).header()
        return [lease.name for lease in header.leases.values() if lease.level is None]

    async def close(self) -> None:
        await self._client.aclose()
