"""Filling a shared store from captures, without harm to what is there."""

from contextlib import aclosing

from app.recorded import RecordedState
from app.service import Service
from app.settings import Settings
from indexer.errors import SettingError
from indexer.fleet import Fleet
from indexer.redis_store.address import parse_address
from indexer.redis_store.keeper import RedisKeeper
from indexer.redis_store.link import Link
from indexer.redis_store.schema import KeyNames
from indexer.redis_store.table import Table
from indexer.scoring.names import listed


async def make_room(settings: Settings, pods: set[str], *, may_replace: bool) -> None:
    """Raises KvindexError unless the store answers, nobody writes to it, and these pods are gone from it."""
    url, prefix = settings.store, settings.store_prefix
    keeper = RedisKeeper(url, prefix, Fleet(settings.for_index()), None, lambda endpoint: False)
    link = Link(parse_address(url))
    try:
        await keeper.start()
        view = await Table(link, KeyNames(prefix)).view()
        if writers := {lease.name for lease in view.pulse.leases.values()}:
            raise SettingError(
                f"a running replica writes to the prefix {prefix!r} ({listed(writers)}); "
                "give another --store-prefix"
            )
        held = {pod for (pod, _), owner in view.owners.items() if owner.writer}
        if held and not may_replace:
            raise SettingError(
                f"the prefix {prefix!r} already holds {listed(held)}; give another --store-prefix, "
                "or --force to write beside them and replace those of the same names"
            )
        for pod in held & pods:
            await keeper.remove(pod, everywhere=False)
    finally:
        await link.close()
        await keeper.close()


async def fill(settings: Settings, recorded: RecordedState) -> None:
    async with aclosing(Service(settings, recorded)) as service:
        await service.start()
