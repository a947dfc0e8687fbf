"""Filling a shared store from captures, without harm to what is there."""

from kvindex.app.runtime import Runtime
from kvindex.app.settings import Settings
from kvindex.app.tools.captures.recorded import RecordedState
from kvindex.errors import SettingError
from kvindex.indexer.backends.redis.address import parse_address
from kvindex.indexer.backends.redis.backend import RedisBackend
from kvindex.indexer.backends.redis.client import RedisClient
from kvindex.indexer.backends.redis.schema import KeyNames
from kvindex.indexer.backends.redis.table import StreamTable
from kvindex.indexer.index.local import LocalIndex
from kvindex.indexer.scoring.names import listed


async def make_room(settings: Settings, pods: set[str], *, may_replace: bool) -> None:
    """Raises KvindexError unless the store answers, nobody writes to it, and these pods are gone from it."""
    url, prefix = settings.store, settings.store_prefix
    backend = RedisBackend(url, prefix, LocalIndex(settings.for_index()), None, lambda endpoint: False)
    link = RedisClient(parse_address(url))
    try:
        await backend.start()
        view = await StreamTable(link, KeyNames(prefix)).contents()
        if writers := {lease.name for lease in view.header.leases.values()}:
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
            await backend.remove(pod, everywhere=False)
    finally:
        await link.close()
        await backend.close()


async def fill(settings: Settings, recorded: RecordedState) -> None:
    async with Runtime(settings, recorded, serves=False):
        pass
