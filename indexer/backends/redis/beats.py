"""The beats on which streams flush, so that they share their scripts and leave the loop turning."""

import asyncio
import math
from collections import deque
from collections.abc import Callable

from kvindex.indexer.backends.redis.slices import wake_in_slices

BEAT_SECONDS = 0.02
"""The least time between two rounds of flushes. All streams that have changed meanwhile share the next."""
SLOW_BEAT_SECONDS = 0.1
"""The same for streams that change a little all the time, as a decoding engine's does."""
PORTION = 64
"""The flushes that begin in one turn of the loop, and so share their scripts."""
HEAVY = 4
"""A flush that changes more than blocks counts as this many, since every reader must then load its row."""
MOST_FLUSHES = 512
"""A flush lasts some ten turns of the loop. With too few at once, callers would get most of each turn."""

_SAVED_FLUSHES = 2
_EXCUSED_FLUSHES = 32


class Allowance:
    """A stream's flushes that need not wait for a slow beat. It earns one with each, and may save two."""

    def __init__(self) -> None:
        self._next_earned = -math.inf
        self._num_excused = 0

    def is_spent(self, now: float) -> bool:
        return now < self._next_earned and not self._num_excused

    def note_idle_wait(self, seconds: float) -> None:
        """Note a wait during which no message came. After a long one, the next waits would gain nothing."""
        if seconds > SLOW_BEAT_SECONDS / 2:
            self._num_excused = _EXCUSED_FLUSHES

    def spend(self, now: float) -> None:
        self._num_excused = max(self._num_excused - 1, 0)
        earliest = now - (_SAVED_FLUSHES - 1) * SLOW_BEAT_SECONDS
        self._next_earned = min(max(self._next_earned, earliest), now) + SLOW_BEAT_SECONDS


class Beats:
    """Owns the streams that wait to flush, and lets them begin in order, a portion in each turn."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.num_flushing = 0
        """Whoever flushes keeps the count."""
        self._clock = clock
        self._last = -math.inf
        self._waiting: deque[tuple[asyncio.Future[None], int]] = deque()
        self._resting: list[asyncio.Future[None]] = []

    def next(self, weight: int = 1) -> asyncio.Future[None]:
        """Wait for a turn in the next round, which after a quiet spell is at once."""
        loop = asyncio.get_running_loop()
        if not self._waiting:
            loop.call_later(max(0, self._last + BEAT_SECONDS - self._clock()), self._wake_some)
        turn = loop.create_future()
        self._waiting.append((turn, weight))
        return turn

    def next_slow(self) -> asyncio.Future[None]:
        """Wait for the next slow beat. The caller may end the wait by giving the future its result."""
        loop = asyncio.get_running_loop()
        if not self._resting:
            loop.call_later(SLOW_BEAT_SECONDS - self._clock() % SLOW_BEAT_SECONDS, self._end_rest)
        self._resting.append(beat := loop.create_future())
        return beat

    def _end_rest(self) -> None:
        resting, self._resting = self._resting, []
        wake_in_slices(resting)

    def _wake_some(self) -> None:
        loop, waiting = asyncio.get_running_loop(), self._waiting
        if self.num_flushing >= MOST_FLUSHES:
            loop.call_later(BEAT_SECONDS, self._wake_some)
            return
        self._last, room = self._clock(), PORTION
        while waiting and room > 0:
            turn, weight = waiting.popleft()
            room -= weight
            if not turn.done():
                turn.set_result(None)
        if waiting:
            loop.call_soon(self._wake_some)
