"""Removing a stream from the store, from any replica."""

from kvindex.indexer.backends.redis.calls import LEDGER
from kvindex.indexer.backends.redis.client import RedisClient
from kvindex.indexer.backends.redis.schema import KeyNames, Owner
from kvindex.indexer.backends.redis.table import StreamTable
from kvindex.indexer.index.local import StreamName


async def remove_stream(
    client: RedisClient, names: KeyNames, name: StreamName, *, forgets: bool = True
) -> None:
    """It stops scoring at once, and its writer stands down. Raises StoreError.

    `forgets` is false if someone asked for the removal, which then ends the following of its engine too.
    """
    table, owner = StreamTable(client, names), None
    while owner is None or owner.writer:
        (found,) = await client.run([table.claim(name, owner, "", 0, forgets=forgets)])
        if found is None:
            return
        owner = Owner.decode(found) if found else None
    await client.run([LEDGER(names.ledger(name), "erase", owner.fence)])
