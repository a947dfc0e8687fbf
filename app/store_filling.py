"""Filling a shared store from captures, without harm to what is there."""

from contextlib import aclosing

from app.recorded import RecordedState
from app.service import Service
from app.settings import Settings
from indexer.errors import SettingError
from indexer.fleet import Fleet
from indexer.redis_store.keeper import RedisKeeper
from indexer.scoring.names import listed


async def make_room(settings: Settings, pods: set[str], *, may_replace: bool) -> None:
    """Raises KvindexError unless the store answers, and holds none of these pods afterwards."""
    keeper = RedisKeeper(
        settings.store, settings.store_prefix, Fleet(settings.for_index()), None, lambda endpoint: False
    )
    try:
        await keeper.start()
        held = [report.status for report in await keeper.reports() if report.status.pod in pods]
        if written := {status.pod for status in held if status.writer}:
            raise SettingError(f"a running replica writes {listed(written)}; give another --store-prefix")
        stale = {status.pod for status in held}
        if stale and not may_replace:
            raise SettingError(f"the store already holds {listed(stale)}; --force replaces them")
        for pod in stale:
            await keeper.remove(pod, everywhere=False)
    finally:
        await keeper.close()


async def fill(settings: Settings, recorded: RecordedState) -> None:
    async with aclosing(Service(settings, recorded)) as service:
        await service.start()
