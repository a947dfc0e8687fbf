"""Noticing when an engine tokenizes differently from us, from the token ids in its own events."""

import asyncio
import logging
import time
from collections import Counter, deque
from collections.abc import Container
from dataclasses import dataclass, field
from itertools import islice
from typing import cast
from weakref import WeakKeyDictionary

from kvindex.app.monitoring.relay import Relay
from kvindex.errors import TokenizationError
from kvindex.indexer.buffers import Tokens
from kvindex.indexer.index.doubts import Doubt, DoubtKind
from kvindex.indexer.index.local import LocalIndex
from kvindex.indexer.index.stream import Stream
from kvindex.tokenization.backend import SampleVerdict
from kvindex.tokenization.router import Tokenizers

logger = logging.getLogger("kvindex")

WINDOW = 8
LASTING = 6
"""Drift is this many disagreements among a stream's last WINDOW samples that could be judged."""
START_WINDOW = 48
"""Or LASTING on BOS, if they are most of the completions and a quarter of this many prompts."""
QUIRK_WINDOW = 200
"""Or LASTING different samples among this many, with one and the same narrow disagreement."""

_PAUSE_SECONDS = 0.2
_LONGEST_PAUSE_SECONDS = 60
_SAMPLES_A_ROUND = 8


@dataclass
class _History:
    """The verdicts on one stream's recent samples."""

    restarts: int
    pieces: deque[bool] = field(default_factory=lambda: deque(maxlen=WINDOW))
    starts: deque[bool | None] = field(default_factory=lambda: deque(maxlen=START_WINDOW))
    quirks: deque[tuple[int, frozenset[tuple[int, ...]]]] = field(
        default_factory=lambda: deque(maxlen=QUIRK_WINDOW)
    )

    def add(self, sample: Tokens, at_start: bool, verdict: SampleVerdict) -> None:
        if verdict.pieces_agree is not None:
            self.pieces.append(verdict.pieces_agree)
            self.quirks.append((hash(sample.tobytes()), verdict.quirks))
            if at_start:
                self.starts.append(verdict.start_agrees)

    def drift(self) -> Doubt | None:
        if self.pieces.count(False) >= LASTING:
            return Doubt(DoubtKind.DRIFT_PIECES)
        if self.starts.count(False) >= max(LASTING, 3 * self.starts.count(True), len(self.starts) / 4):
            return Doubt(DoubtKind.DRIFT_BOS)
        recurring = Counter(quirk for _, quirks in set(self.quirks) for quirk in quirks)
        return Doubt(DoubtKind.DRIFT_QUIRK) if max(recurring.values(), default=0) >= LASTING else None


class DriftWatch:
    """Judges samples of the streams' token ids, and marks the streams that drift from our tokenizer."""

    def __init__(
        self, index: LocalIndex, tokenizers: Tokenizers, models: Container[str], relay: Relay | None = None
    ) -> None:
        self._models = models
        """Those that are judged here. A fleet that is only asked by ids should not have tokenizers loaded."""
        self._index = index
        self._relay = relay
        self._tokenizers = tokenizers
        self._histories: WeakKeyDictionary[Stream, _History] = WeakKeyDictionary()
        self._turn = 0
        self._paused: dict[str, tuple[float, float]] = {}
        """For a model whose tokenizer failed: until when it is left alone, and for how long that is."""

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_PAUSE_SECONDS)
            await self.check_some()

    async def check_some(self) -> None:
        """Judge a few samples, taking the streams in turn."""
        tables = [table for model, table in self._index.by_model.items() if self._judge_of(model)]
        streams = [each for table in tables for each in cast(list[Stream], table.streams) if each.has_samples]
        self._turn = (self._turn + _SAMPLES_A_ROUND) % max(1, len(streams))
        for stream in islice(
            (streams[self._turn :] + streams[: self._turn]) * _SAMPLES_A_ROUND, _SAMPLES_A_ROUND
        ):
            if stream.has_samples and time.monotonic() >= self._paused.get(stream.model, (0.0, 0.0))[0]:
                await self._check(stream)

    def _judge_of(self, model: str) -> Tokenizers | Relay | None:
        if model in self._models:
            return self._tokenizers
        return self._relay if self._relay and self._relay.has_judge(model) else None

    async def _check(self, stream: Stream) -> None:
        model, restarts = stream.model, stream.history.restarts
        sample, at_start = stream.take_sample()
        try:
            verdict = await (self._judge_of(model) or self._tokenizers).audit(model, sample, at_start)
        except TokenizationError:  # Requests report the cause.
            pause = min(2 * self._paused.get(model, (0.0, _PAUSE_SECONDS))[1], _LONGEST_PAUSE_SECONDS)
            self._paused[model] = time.monotonic() + pause, pause
            return
        except Exception as error:  # One odd sample must not end the watch.
            logger.error("%s: a sample could not be checked for drift: %s", stream, type(error).__name__)
            return
        self._paused.pop(model, None)
        if stream.history.restarts != restarts or self._index.find(stream.pod, stream.rank) is not stream:
            return
        history = self._histories.get(stream)
        if history is None or history.restarts != restarts:
            history = self._histories[stream] = _History(restarts)
        history.add(sample, at_start, verdict)
        if (drift := history.drift()) != stream.drift:
            stream.set_drift(drift)
            logger.warning(
                "%s: %s", stream, f"tokenizer drift: {drift}" if drift else "tokenizer drift has ended"
            )
