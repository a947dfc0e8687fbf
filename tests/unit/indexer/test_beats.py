"""The beats on which a writer's streams flush, on a simulated clock."""

import asyncio
from itertools import groupby

import pytest

from kvindex.indexer.backends.redis.beats import (
    HEAVY,
    MOST_FLUSHES,
    PORTION,
    SLOW_BEAT_SECONDS,
    Allowance,
    Beats,
)
from tests.support.simulated_time import SimulatedLoop


@pytest.fixture
def runner():
    with asyncio.Runner(loop_factory=SimulatedLoop) as runner:
        yield runner


@pytest.mark.parametrize("weight", [1, HEAVY])
def test_flushes_begin_in_order_and_a_portion_in_each_turn(runner, weight):
    loop, begun, turns = runner.get_loop(), [], [0]
    beats = Beats(loop.time)

    def count_turn():
        turns[0] += 1
        if len(begun) < 500:
            loop.call_soon(count_turn)

    async def flush(number):
        await beats.next(weight)
        if not begun:
            loop.call_soon(count_turn)
        begun.append((turns[0], number))

    async def flush_all():
        await asyncio.gather(*map(flush, range(500)))

    runner.run(flush_all())
    assert [number for _, number in begun] == list(range(500))
    sizes = [len(list(some)) for _, some in groupby(turn for turn, _ in begun)]
    assert set(sizes[:-1]) == {PORTION // weight}


def test_no_flush_begins_while_too_many_are_under_way(runner):
    async def run():
        beats = Beats(asyncio.get_running_loop().time)
        beats.num_flushing = MOST_FLUSHES
        turn = beats.next()
        await asyncio.sleep(1)
        assert not turn.done()
        beats.num_flushing -= 1
        await asyncio.wait_for(turn, 1)

    runner.run(run())


def test_a_stream_may_flush_twice_after_a_quiet_spell_and_then_once_a_slow_beat():
    allowance, flushes = Allowance(), []
    for tick in range(95):
        if not allowance.is_spent(now := tick * SLOW_BEAT_SECONDS / 9.9):
            allowance.spend(now)
            flushes.append(tick)
    assert flushes == [0, 1, *range(10, 100, 10)]
