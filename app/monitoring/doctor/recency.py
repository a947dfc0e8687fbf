"""The times at which faults last happened, so that one that has been cured is reported no more."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

from kvindex.errors import StoreError
from kvindex.indexer.backends.memory import IndexBackend
from kvindex.indexer.index.status import StreamReport

FAILED_REPLAYS = "failed_replays"
_LOOK_SECONDS = 60


class FaultClock:
    """Dates the growth of fault counters by looking at them, so that ingest need read no clock.

    A fault is dated to the first look after it, and so at most a minute late.
    """

    def __init__(self, backend: IndexBackend) -> None:
        self._backend = backend
        self._seen: dict[tuple[str, int, str], tuple[int, float]] = {}
        """By pod, rank and kind: the count, and when it was first seen. Strays have the pod ''."""

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            with suppress(StoreError):
                self.look(await self._backend.reports())

    def look(self, reports: Sequence[StreamReport]) -> None:
        counts = {("", 0, str(reason)): count for reason, count in self._backend.view.stray.items()}
        for report in reports:
            kinds: Mapping[str, int] = {**report.rejected, FAILED_REPLAYS: report.failed_replays}
            counts |= {(report.status.pod, report.status.dp_rank, kind): n for kind, n in kinds.items()}
        now, seen = time.monotonic(), self._seen
        self._seen = {
            key: (count, seen[key][1] if key in seen and seen[key][0] >= count else now)
            for key, count in counts.items()
            if count
        }

    def has_grown(self, kind: str, moment: float, report: StreamReport | None = None) -> bool:
        """Whether a stream's count grew after that moment; with no stream, that of stray messages."""
        key = (report.status.pod, report.status.dp_rank, kind) if report else ("", 0, kind)
        return key in self._seen and self._seen[key][1] >= moment
