"""The sharing of the event loop: requests get it in portions, and ingest has its turn between them."""

import asyncio
import math
import time
import types
from collections import deque
from collections.abc import Awaitable, Callable, Generator
from functools import partial
from typing import Any, TypeVar

from kvindex.errors import OverloadedError
from kvindex.indexer.ingest.ingestor import SHARE

PORTION_SECONDS = 0.01
"""How long requests may keep the loop from turning. The one that has begun is finished."""
WAIT_SECONDS = 0.25
"""As many requests may wait as were served in this time. Others are refused."""
LONGEST_WAIT_SECONDS = 0.75
"""A request that has waited this long is refused, however few wait."""
REFUSALS_A_TURN = 32
"""Further refusals are spread over the next turns, which callers who try again at once would make long."""
LAGGING_REFUSAL_SECONDS = 0.03
"""While this replica's writes are late, such turns are this far apart, and those between are the writer's."""
STORE_PORTION = 8
"""Requests in a portion on a shared store. Their work comes with its replies, so time cannot measure it."""
STORE_SEATS = 32
"""How many requests may wait for a shared store at once."""
SPARE_STORE_SEATS = 4
"""While this replica writes, only so many more than are in use. A sudden crowd's work would make it late."""
LAGGING_STORE_SEATS = 2
"""How many may wait for the store while this replica's own writes are late."""
SEAT_SECONDS = 0.25
"""After that, seats come back one at a time, at this interval. All at once would make it late again."""

_T = TypeVar("_T")
_MOST_WOKEN = 128
_LEAST_ROOM = 16
_SURPLUS_TURNS = 16
_LONGEST_TURN_SECONDS = WAIT_SECONDS / 2
"""A turn counts for no more than this, so that one pause or one long request gets nobody refused."""
_HOLD_SECONDS = 0.002
_LAGGING_SECONDS = 0.15
_LAG_SAMPLE_SECONDS = 0.05
_WRITING_SECONDS = 1.0
_REFUSAL = "more requests come than this replica can answer while it keeps up with events; try again"


async def enter_task() -> None:
    """Suspend once if no task runs this coroutine, which tells its caller to hand it to one.

    Call it before any wait: futures and `asyncio.timeout` work only in a task.
    """
    if asyncio.current_task() is None:
        await asyncio.sleep(0)


class LoopShare:
    """Owns the requests that wait for the loop. Use it as `if not share.has_turn(): await share.wait()`.

    It only makes sure that the loop turns often. `Ingestor` then takes its share of each turn.
    """

    def __init__(
        self,
        is_waking: Callable[[], bool],
        writer_lag: Callable[[], float] | None = None,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        """Requests wait while `is_waking`, so that after a pause they get an exact answer if one is near.

        `writer_lag` is given on a shared store, and tells how long this replica's oldest write has waited.
        """
        self.refused = 0
        self.num_at_store = 0
        """The requests that wait for a shared store. Whoever asks it keeps the count."""
        self._writer_lag = writer_lag
        self._seats, self._seats_expire = STORE_SEATS, -math.inf
        self._lagged = self._wrote = -math.inf
        self._is_lagging = False
        self._owed_until = -math.inf
        """The moment until which the loop is the late writer's, for the time that requests have taken."""
        self._is_waking = is_waking
        self._clock = clock
        self._loop = asyncio.get_running_loop()
        self._portion_ends = -math.inf
        self._left = 0.0
        self._has_turned = True
        """Whether the loop has turned since the last portion began, and nobody waits."""
        self._new: deque[asyncio.Future[bool]] = deque()
        self._begun: deque[asyncio.Future[bool]] = deque()
        self._deadlines: dict[asyncio.Future[bool], float] = {}
        """Of the new requests, by `_queued_seconds`."""
        self._queued_seconds = 0.0
        """The length of all the turns in which requests have waited."""
        self._surplus: deque[asyncio.Future[bool]] = deque()
        """The requests that are yet to be told that they are refused."""
        self._num_refused_in_turn = 0
        self._room = math.inf
        self._num_to_wake = 1
        self._woken_at = self._last_turn = 0.0
        self._window_seconds, self._window_served = 0.0, 0

    @property
    def num_waiting(self) -> int:
        return len(self._new) + len(self._begun)

    def has_turn(self) -> bool:
        """Whether a request may go on at once."""
        now = self._clock()
        if now < self._portion_ends and self._left:
            self._left -= 1
            return True
        if not self._has_turned:
            return False
        self._has_turned = False
        self._loop.call_soon(self._begin_queue)
        if self._is_waking() or not (most := self._most_in_portion()):
            return False
        self._portion_ends, self._left = now + PORTION_SECONDS, most - 1
        return True

    async def wait(self) -> None:
        """Wait for a new request's turn. Raises OverloadedError, within a few turns if the queue is full."""
        if len(self._new) < self._room:
            if await self._stand_in(self._new):
                return
        elif not self._may_refuse():
            await self._stand_in(self._surplus)
        self.refused += 1
        raise OverloadedError(_REFUSAL)

    async def resume(self) -> None:
        """Get a turn for a request that has waited for something else. It goes first, and is not refused."""
        if not self.has_turn():
            await self._stand_in(self._begun)

    def metered(self, answer: Awaitable[_T]) -> Awaitable[_T]:
        """Wrap the work of a request. While the writer is late, it is owed SHARE times as long."""
        return self._metering(answer) if self._is_lagging else answer

    @types.coroutine
    def _metering(self, answer: Awaitable[_T]) -> Generator[Any, Any, _T]:
        steps = answer.__await__()
        go_on = partial(steps.send, None)
        while True:
            started = self._clock()
            try:
                awaited = go_on()
            except StopIteration as end:
                result: _T = end.value
                return result
            finally:
                now = self._clock()
                owed = max(self._owed_until, started) + (1 + SHARE) * (now - started)
                self._owed_until = min(owed, now + WAIT_SECONDS)
            try:
                go_on = partial(steps.send, (yield awaited))
            except BaseException as error:
                go_on = partial(steps.throw, error)

    async def _stand_in(self, queue: deque[asyncio.Future[bool]]) -> bool:
        turn: asyncio.Future[bool] = self._loop.create_future()
        queue.append(turn)
        if queue is self._new:
            self._deadlines[turn] = self._queued_seconds + LONGEST_WAIT_SECONDS
        self._left = 0
        await enter_task()
        return await turn

    def _answer(self, turn: asyncio.Future[bool], *, may_go: bool) -> bool:
        """Returns false if the request has been dropped meanwhile."""
        self._deadlines.pop(turn, None)
        if is_awaited := not turn.done():
            turn.set_result(may_go)
        return is_awaited

    def _may_refuse(self) -> bool:
        if not self._num_refused_in_turn:
            self._plan_refusals()
        self._num_refused_in_turn += 1
        return self._num_refused_in_turn <= REFUSALS_A_TURN

    def _plan_refusals(self) -> None:
        if self._is_lagging:
            self._loop.call_later(LAGGING_REFUSAL_SECONDS, self._refuse_surplus)
        else:
            self._loop.call_soon(self._refuse_surplus)

    def _refuse_surplus(self) -> None:
        """Refuse a turn's worth, or a share of a great many, so that they cannot pile up."""
        count = min(len(self._surplus), max(REFUSALS_A_TURN, len(self._surplus) // _SURPLUS_TURNS))
        for _ in range(count):
            self._answer(self._surplus.popleft(), may_go=False)
        self._num_refused_in_turn = REFUSALS_A_TURN if count else 0
        if count:
            self._plan_refusals()

    def _most_in_portion(self) -> float:
        if self._writer_lag is None:
            return math.inf
        if (now := self._clock()) > self._seats_expire:
            self._count_seats(now, self._writer_lag())
        if self._is_lagging and now < self._owed_until - PORTION_SECONDS:
            return 0
        return max(0, min(STORE_PORTION, self._seats - self.num_at_store))

    def _count_seats(self, now: float, lag: float) -> None:
        self._is_lagging = lag > _LAGGING_SECONDS
        if self._is_lagging:
            self._lagged = now
        if lag:
            self._wrote = now
        self._seats = int(min(STORE_SEATS, LAGGING_STORE_SEATS + (now - self._lagged) / SEAT_SECONDS))
        if now - self._wrote < _WRITING_SECONDS:
            self._seats = min(self._seats, max(STORE_PORTION, self.num_at_store + SPARE_STORE_SEATS))
        self._seats_expire = now + _LAG_SAMPLE_SECONDS

    def _begin_queue(self) -> None:
        self._room, self._num_to_wake = math.inf, 1
        self._window_seconds, self._window_served, self._last_turn = 0.0, 0, self._clock()
        self._wake_some()

    def _wake_some(self) -> None:
        """Wake a portion of those that wait. They run in the loop's next turn, between two readings."""
        if not self.num_waiting:
            self._has_turned = True
        elif self._is_waking():
            self._loop.call_later(_HOLD_SECONDS, self._begin_queue)
        elif not (most := min(self._num_to_wake, self._most_in_portion())):
            self._loop.call_later(_HOLD_SECONDS, self._end_turn, 0)
        else:
            self._loop.call_soon(self._note_start)
            count = 0
            while count < most and (queue := self._begun or self._new):
                count += self._answer(queue.popleft(), may_go=True)
            if count < most:  # There is time to spare, so the next need not queue.
                self._has_turned = True
            else:
                self._loop.call_soon(self._note_end, count)

    def _note_start(self) -> None:
        self._woken_at = self._clock()

    def _note_end(self, count: int) -> None:
        # Refusing callers who try again at once can take long, and must not crowd out those who are served.
        portion = min(max((self._woken_at - self._last_turn) / 3, PORTION_SECONDS), 3 * PORTION_SECONDS)
        fitting = count * portion / max(self._clock() - self._woken_at, 1e-9)
        self._num_to_wake = max(1, int(min(fitting, 4 * count, _MOST_WOKEN)))
        self._end_turn(count)

    def _end_turn(self, num_served: int) -> None:
        now = self._clock()
        self._window_served += num_served
        self._window_seconds += (seconds := min(now - self._last_turn, _LONGEST_TURN_SECONDS))
        self._queued_seconds += seconds
        self._last_turn = now
        if self._window_seconds > WAIT_SECONDS:
            self._room = max(_LEAST_ROOM, self._window_served * WAIT_SECONDS / self._window_seconds)
            self._window_seconds, self._window_served = 0.0, 0
            while len(self._new) > self._room:
                self._answer(self._new.pop(), may_go=False)
        while self._new and self._deadlines[self._new[0]] < self._queued_seconds:
            self._answer(self._new.popleft(), may_go=False)
        self._wake_some()
