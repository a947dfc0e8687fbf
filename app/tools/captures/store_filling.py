"""Filling a shared store from captures, without harm to what is there."""

from contextlib import aclosing

from kvindex.app.runtime import Runtime
from kvindex.app.settings import Settings
from kvindex.app.tools.captures.recorded import RecordedState
from kvindex.errors import SettingError
from kvindex.indexer.backends.redis.address import parse_address
from kvindex.indexer.backends.redis.client import RedisClient
from kvindex.indexer.backends.redis.schema import KeyNames
from kvindex.indexer.backends.redis.table import StreamTable
from kvindex.indexer.scoring.names import listed


async def make_room(settings: Settings, pods: set[str], *, may_replace: bool) -> None:
    """Raises KvindexError unless the store answers, nobody writes to it, and these pods are gone from it."""
    prefix = settings.store_prefix
    async with aclosing(RedisClient(parse_address(settings.store))) as client:
        table = StreamTable(client, KeyNames(prefix))
        contents = await table.contents()
        if writers := {lease.name for lease in contents.header.leases.values()}:
            raise SettingError(
                f"a running replica writes to the prefix {prefix!r} ({listed(writers)}); "
                "give another --store-prefix"
            )
        held = {pod for (pod, _), owner in contents.owners.items() if owner.writer}
        if held and not may_replace:
            raise SettingError(
                f"the prefix {prefix!r} already holds {listed(held)}; give another --store-prefix, "
                "or --force to write beside them and replace those of the same names"
            )
        for name in [name for name in contents.owners if name[0] in held & pods]:
            await table.remove(name, forgets=False)


async def fill(settings: Settings, recorded: RecordedState) -> None:
    async with Runtime(settings, recorded, serves=False):
        pass
