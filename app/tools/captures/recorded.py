"""A state that was rebuilt from captures, for a service to answer from or a shared store to keep."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import msgspec

from kvindex.app.tools.captures.replay import Replay
from kvindex.errors import StoreError
from kvindex.indexer.backends.memory import IndexBackend
from kvindex.indexer.index.doubts import Doubt, DoubtKind
from kvindex.indexer.index.local import LocalIndex
from kvindex.tokenization.settings import TokenizerSettings

_POLL_SECONDS = 0.02


class _Progress(NamedTuple):
    pod: str
    rank: int
    last_seq: int


@dataclass(frozen=True)
class RecordedState:
    index: LocalIndex
    chat_templates: Mapping[str, str]
    is_anonymized: bool

    @classmethod
    def of(cls, replay: Replay) -> Self:
        canonical, metas = replay.index.settings.canonical, [each.meta for each in replay.timeline.captures]
        templates = {
            canonical(meta.model): meta.chat_template for meta in metas if meta.model and meta.chat_template
        }
        is_anonymized = any(meta.anonymized for meta in metas)
        for stream in replay.index.streams() if is_anonymized else ():
            while stream.has_samples:  # No tokenizer can judge stand-ins, so the drift watch must not try.
                stream.take_sample()
        return cls(replay.index, templates, is_anonymized)

    def with_templates(self, text: TokenizerSettings) -> TokenizerSettings:
        """A template that was given as a setting wins."""
        recorded = {
            model: msgspec.structs.replace(text.of_model(model), chat_template=template)
            for model, template in self.chat_templates.items()
            if text.of_model(model).chat_template is None
        }
        return replace(text, models={**text.models, **recorded})

    async def write_out(self, backend: IndexBackend) -> None:
        """Wait until a shared store has every stream, and scores see all. Raises StoreError."""
        streams = self.index.streams()
        for stream in streams if self.is_anonymized else ():
            stream.set_drift(Doubt(DoubtKind.ANONYMIZED))
        wanted = {_Progress(stream.pod, stream.rank, stream.last_seq) for stream in streams}
        while not await _has_written(backend, wanted):
            if len(self.index.streams()) < len(streams):
                raise StoreError("another replica has begun to write the same pods to the store")
            await asyncio.sleep(_POLL_SECONDS)


async def _has_written(backend: IndexBackend, wanted: set[_Progress]) -> bool:
    await backend.check()
    statuses = [report.status for report in await backend.reports()]
    is_level = not (backend.writer_figures and backend.writer_figures.lag_seconds)
    return is_level and wanted <= {_Progress(each.pod, each.dp_rank, each.last_seq) for each in statuses}
