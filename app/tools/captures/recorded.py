"""Hands a state that was rebuilt from captures to a service, or to a shared store."""

import asyncio
from contextlib import aclosing
from dataclasses import replace

import msgspec

from kvindex.app.runtime import Runtime
from kvindex.app.settings import Settings
from kvindex.app.tools.captures.replay import Replay
from kvindex.errors import SettingError, StoreError
from kvindex.indexer.backends.memory import IndexBackend
from kvindex.indexer.backends.redis.address import parse_address
from kvindex.indexer.backends.redis.client import RedisClient
from kvindex.indexer.backends.redis.schema import KeyNames
from kvindex.indexer.backends.redis.table import StreamTable
from kvindex.indexer.index.doubts import Doubt, DoubtKind
from kvindex.indexer.scoring.names import listed
from kvindex.tokenization.settings import TokenizerSettings

_POLL_SECONDS = 0.02


class RecordedState:
    """The index of a finished replay, with what its captures say of their text."""

    def __init__(self, replay: Replay) -> None:
        self.index = index = replay.index
        metas = [capture.meta for capture in replay.timeline.captures]
        self._templates = {
            index.settings.canonical(m.model): m.chat_template for m in metas if m.model and m.chat_template
        }
        self.is_anonymized = any(meta.anonymized for meta in metas)
        for stream in index.streams() if self.is_anonymized else ():
            while stream.has_samples:  # No tokenizer can judge stand-ins, so the drift watch must not try.
                stream.take_sample()

    def with_templates(self, text: TokenizerSettings) -> TokenizerSettings:
        """Add the captures' chat templates. One that was given as a setting wins."""
        recorded = {
            model: msgspec.structs.replace(text.of_model(model), chat_template=template)
            for model, template in self._templates.items()
            if text.of_model(model).chat_template is None
        }
        return replace(text, models={**text.models, **recorded})

    async def write_out(self, backend: IndexBackend) -> None:
        """Wait until a shared store has every stream, and scores see all. Raises StoreError."""
        streams = self.index.streams()
        for stream in streams if self.is_anonymized else ():
            stream.set_drift(Doubt(DoubtKind.ANONYMIZED))
        wanted = {(stream.pod, stream.rank, stream.last_seq) for stream in streams}
        while not await _has_written(backend, wanted):
            if len(self.index.streams()) < len(streams):
                raise StoreError("another replica has begun to write the same pods to the store")
            await asyncio.sleep(_POLL_SECONDS)


async def _has_written(backend: IndexBackend, wanted: set[tuple[str, int, int]]) -> bool:
    await backend.check()
    statuses = [report.status for report in await backend.reports()]
    is_level = not (backend.writer_figures and backend.writer_figures.lag_seconds)
    return is_level and wanted <= {(each.pod, each.dp_rank, each.last_seq) for each in statuses}


async def make_room(settings: Settings, pods: set[str], *, may_replace: bool) -> None:
    """Remove these pods from the store. Raises KvindexError if that would harm what is there."""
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
