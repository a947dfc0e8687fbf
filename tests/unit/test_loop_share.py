"""The sharing of the loop, on a clock that only the requests' own work moves."""

import asyncio
from collections import Counter

import pytest

from kvindex.app.loop_share import (
    LAGGING_REFUSAL_SECONDS,
    LAGGING_STORE_SEATS,
    LONGEST_WAIT_SECONDS,
    PORTION_SECONDS,
    REFUSALS_A_TURN,
    SEAT_SECONDS,
    STORE_PORTION,
    STORE_SEATS,
    WAIT_SECONDS,
    LoopShare,
)
from kvindex.errors import OverloadedError
from tests.support.simulated_time import SimulatedLoop


class Callers:
    def __init__(self, writer_lag=None, waking_until=0):
        self.loop = loop = asyncio.get_running_loop()
        self.share = LoopShare(lambda: loop.time() < waking_until, writer_lag, loop.time)
        self.served, self.waits, self.turns = [], [], [0.0]
        self._is_watching = False

    async def ask(self, seconds, name=None):
        asked = self.loop.time()
        try:
            if not self.share.has_turn():
                await self.share.wait()
        except OverloadedError:
            return "refused"
        self.waits.append(self.loop.time() - asked)
        self.work(seconds)
        self.served.append(name)
        return "served"

    async def burst(self, costs):
        return Counter(await asyncio.gather(*(self.ask(cost, name) for name, cost in enumerate(costs))))

    def work(self, seconds):
        """Takes time, and adds it to what requests have taken since other work last had a turn."""
        self.loop.stall(seconds)
        self.turns[-1] += seconds
        if not self._is_watching:
            self._is_watching = True
            self.loop.call_soon(self._note_turn)

    def _note_turn(self):
        self._is_watching = False
        self.turns.append(0.0)


def simulate(run):
    with asyncio.Runner(loop_factory=SimulatedLoop) as runner:
        runner.run(run())


def test_hundreds_of_busy_callers_leave_the_loop_turning_and_are_served_or_refused():
    async def run():
        callers, outcomes = Callers(), Counter()

        async def call():
            while outcomes["served"] < 2000:
                outcomes[await callers.ask(0.003)] += 1
                await asyncio.sleep(0)

        await asyncio.gather(*(call() for _ in range(500)))
        assert max(callers.turns) < 3 * PORTION_SECONDS
        assert callers.share.refused == outcomes["refused"] > 0
        assert max(callers.waits[300:]) < 1.2 * WAIT_SECONDS
        assert callers.share.num_waiting == 0

    simulate(run)


@pytest.mark.parametrize(
    "costs", [[0.0001] * 3000, [5.0] + [0.001] * 200, [0.001] * 50 + [5.0] + [0.001] * 100]
)
def test_a_short_burst_is_served_in_order_even_behind_one_long_request(costs):
    async def run():
        callers = Callers()
        assert await callers.burst(costs) == {"served": len(costs)}
        assert callers.served == list(range(len(costs)))

    simulate(run)


def test_callers_at_an_even_pace_never_wait_even_after_an_overload_or_an_idle_spell():
    async def run():
        callers = Callers()
        assert (await callers.burst([0.01] * 500))["refused"]
        callers.waits.clear()
        for pause in [60] + [0.001] * 500:
            await asyncio.sleep(pause)
            assert await callers.ask(0.002) == "served"
        assert not any(callers.waits)

    simulate(run)


@pytest.mark.parametrize(("lag", "seats"), [(0, STORE_SEATS), (1, LAGGING_STORE_SEATS)])
def test_few_requests_wait_for_a_shared_store_at_once_and_fewer_while_its_writer_lags(lag, seats):
    async def run():
        callers, counts = Callers(lambda: lag), []

        async def ask():
            if await callers.ask(1e-6) == "served":
                callers.share.num_at_store += 1
                counts.append(callers.share.num_at_store)
                await asyncio.sleep(0.1)
                callers.share.num_at_store -= 1

        await asyncio.gather(*(ask() for _ in range(500)))
        assert max(counts) == seats
        assert callers.share.refused == 500 - len(counts) > 0

    simulate(run)


def test_a_sudden_crowd_gets_the_seats_of_a_writer_that_is_level_a_few_at_a_time():
    async def run():
        callers = Callers(lambda: 0.01)

        async def ask():
            if await callers.ask(1e-6) == "served":
                callers.share.num_at_store += 1

        asking = asyncio.gather(*(ask() for _ in range(STORE_SEATS)))
        await asyncio.sleep(0.04)
        assert callers.share.num_at_store == STORE_PORTION
        await asking
        assert callers.share.num_at_store == STORE_SEATS

    simulate(run)


def test_requests_wait_unrefused_while_ingest_makes_up_for_a_pause():
    async def run():
        callers = Callers(waking_until=asyncio.get_running_loop().time() + 0.5)
        assert await callers.burst([0.001] * 100) == {"served": 100}
        assert min(callers.waits) >= 0.5

    simulate(run)


def test_a_request_that_has_begun_goes_first_and_a_dropped_one_takes_no_turn():
    async def run():
        callers = Callers()
        asking = [asyncio.create_task(callers.ask(0.01, name)) for name in range(500)]
        await asyncio.sleep(0)
        asking[2].cancel()
        while not callers.share.refused:
            await asyncio.sleep(0)
        before = len(callers.served)
        await callers.share.resume()
        assert len(callers.served) <= before + 2
        await asyncio.wait(asking)
        assert callers.served[:3] == [0, 1, 3]

    simulate(run)


def test_a_few_callers_of_a_slow_store_are_refused_rather_than_kept_waiting():
    async def run():
        callers = Callers(lambda: 1)
        callers.share.num_at_store = LAGGING_STORE_SEATS
        started = callers.loop.time()
        assert await callers.burst([0.001] * 4) == {"refused": 4}
        assert callers.loop.time() - started == pytest.approx(LONGEST_WAIT_SECONDS, abs=0.01)

    simulate(run)


def test_callers_who_try_again_at_once_get_few_refusals_in_each_turn():
    async def run():
        callers, counts = Callers(), []

        async def call():
            while len(callers.served) < 1000:
                await callers.ask(0.003)
                await asyncio.sleep(0)

        calling = asyncio.gather(*(call() for _ in range(500)))
        while not calling.done():
            before = callers.share.refused
            await asyncio.sleep(0)
            counts.append(callers.share.refused - before)
        assert 0 < max(counts[len(counts) // 2 :]) <= 2 * REFUSALS_A_TURN

    simulate(run)


def test_callers_who_try_again_at_once_leave_a_late_writer_the_turns_between_their_refusals():
    async def run():
        callers = Callers(lambda: 1)
        callers.share.num_at_store, end = LAGGING_STORE_SEATS, callers.loop.time() + 4

        async def call():
            while callers.loop.time() < end:
                assert await callers.ask(0.003) == "refused"
                callers.work(0.0002)
                await asyncio.sleep(0)

        calling = asyncio.gather(*(call() for _ in range(500)))
        await asyncio.sleep(2)
        before = callers.share.refused
        await asyncio.sleep(1)
        assert 0 < callers.share.refused - before < 1.5 * REFUSALS_A_TURN / LAGGING_REFUSAL_SECONDS
        await calling

    simulate(run)


def test_seats_come_back_one_by_one_after_the_writer_has_lagged():
    async def run():
        lags = [1]
        share = Callers(lambda: lags[-1]).share
        assert share.has_turn()
        lags.append(0)
        await asyncio.sleep(3.5 * SEAT_SECONDS)
        share.num_at_store = LAGGING_STORE_SEATS + 2
        assert share.has_turn()
        await asyncio.sleep(2 * PORTION_SECONDS)
        share.num_at_store += 1
        assert not share.has_turn()
        await asyncio.sleep(STORE_SEATS * SEAT_SECONDS)
        share.num_at_store = STORE_SEATS - 1
        assert share.has_turn()

    simulate(run)


@pytest.mark.parametrize(("lag", "least", "most"), [(0, 0.9, 1), (1, 0.2, 0.3)])
def test_costly_requests_leave_a_late_writer_most_of_the_loop(lag, least, most):
    async def run():
        callers, cost = Callers(lambda: lag), 0.015
        started = callers.loop.time()

        async def pick():
            callers.share.num_at_store += 1
            await asyncio.sleep(0.001)
            callers.share.num_at_store -= 1
            callers.work(cost)
            return "picked"

        async def call():
            for _ in range(50):
                assert await callers.ask(1e-6) == "served"
                assert await callers.share.metered(pick()) == "picked"

        await asyncio.gather(*(call() for _ in range(4)))
        assert least < 200 * cost / (callers.loop.time() - started) <= most

    simulate(run)


def test_a_metered_request_is_cancelled_and_fails_as_any_other():
    async def run():
        callers = Callers(lambda: 1)
        await callers.ask(1e-6)

        async def wait():
            async with asyncio.timeout(1):
                await asyncio.sleep(2)

        with pytest.raises(TimeoutError):
            await callers.share.metered(wait())
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.5):
                await callers.share.metered(asyncio.sleep(2))

    simulate(run)
