"""Removing a stream from the store, from any replica."""

from indexer.fleet import StreamName
from indexer.redis_store.calls import LEDGER
from indexer.redis_store.link import Link
from indexer.redis_store.schema import KeyNames, Owner
from indexer.redis_store.table import Table


async def remove_stream(link: Link, names: KeyNames, name: StreamName, *, forgets: bool = True) -> None:
    """It stops scoring at once, and its writer stands down. Raises StoreError.

    `forgets` is false if someone asked for the removal, which then ends the following of its engine too.
    """
    table, owner = Table(link, names), None
    while owner is None or owner.writer:
        (found,) = await link.run([table.claim(name, owner, "", 0, forgets=forgets)])
        if found is None:
            return
        owner = Owner.decode(found) if found else None
    await link.run([LEDGER(names.ledger(name), "erase", owner.fence)])
