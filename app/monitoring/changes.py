"""Looks for changes in the streams that this replica applies, within a fixed share of its time."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Iterator

from kvindex.indexer.changes.detector import LONGEST_SECONDS, ChangeDetector
from kvindex.indexer.index.local import LocalIndex
from kvindex.indexer.index.status import Notice

_PAUSE_SECONDS = 0.25
_MOST_BATCHES = 1024
_SHARE = 0.005
_MOST_SAVED_SECONDS = 0.01
_SLICE_SECONDS = 0.001
_MOST_NOTICES = 4


class ChangeWatch:
    """Gives the detector as many batches as fit in half a percent of the time.

    Only those are kept for it, since ingest is much slower when it cannot reuse a batch's memory at once.
    What is found goes into the streams' reports, which a shared store takes to every replica's doctor.
    """

    def __init__(self, index: LocalIndex) -> None:
        self._index = index
        self._detector = ChangeDetector(index)
        index.sample.room = _MOST_BATCHES

    async def run(self) -> None:
        sample, credit, seconds_each = self._index.sample, _MOST_SAVED_SECONDS, _SLICE_SECONDS / _MOST_BATCHES
        while True:
            await asyncio.sleep(_PAUSE_SECONDS)
            await self._advance()
            had, count = credit, 0
            while sample.batches and credit > 0:
                started, waiting = time.thread_time(), len(sample.batches)
                self._observe_until(time.perf_counter() + _SLICE_SECONDS)
                credit -= time.thread_time() - started
                count += waiting - len(sample.batches)
                await asyncio.sleep(0)
            if sample.batches or sample.room < 0:
                self._detector.skip()
                sample.batches.clear()
            seconds_each = (had - credit) / count if count and credit < had else seconds_each
            credit = min(credit + _SHARE * _PAUSE_SECONDS, _MOST_SAVED_SECONDS)
            sample.room = min(max(math.ceil(credit / seconds_each), 0), _MOST_BATCHES)

    async def _advance(self) -> None:
        """End a period if that is due, and let the loop turn meanwhile."""
        pause_at = time.perf_counter() + _SLICE_SECONDS
        for _ in self._steps():
            if time.perf_counter() >= pause_at:
                await asyncio.sleep(0)
                pause_at = time.perf_counter() + _SLICE_SECONDS

    def _steps(self) -> Iterator[None]:
        is_due = False
        for _ in self._detector.steps_to(time.monotonic()):
            is_due = True
            yield
        if is_due:
            yield from self._post_notices()

    def _observe_until(self, deadline: float) -> None:
        batches = self._index.sample.batches
        while batches and time.perf_counter() < deadline:
            self._detector.observe(*batches.popleft())

    def _post_notices(self) -> Iterator[None]:
        now = time.monotonic()
        unix = round(time.time() - now)
        by_model: defaultdict[str, list[Notice]] = defaultdict(list)
        for change in self._detector.shifts:
            if (change.ended or now) > now - LONGEST_SECONDS:
                ended = change.ended and unix + change.ended
                figures = change.at_token, change.was_token, change.factor, change.room
                by_model[change.model].append(Notice(change.kind.value, unix + change.t, ended, *figures))
        for stream in list(self._index.in_any_order()):
            stream.set_notices(tuple(by_model.get(stream.model, ())[-_MOST_NOTICES:]))
            yield
