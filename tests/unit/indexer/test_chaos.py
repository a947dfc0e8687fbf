from collections import Counter

from tests.support.chaos import run_schedule


def test_every_stream_that_says_live_is_exact_once_it_has_settled():
    outcomes = sum(map(run_schedule, range(300)), Counter())
    assert outcomes["live"] > outcomes["partial"] > 60
    assert outcomes["blind"] < 5
    assert min(outcomes["doubted while starved"], outcomes["exact after starving"]) > 100
    assert outcomes["merged messages"] > 1000


def test_the_same_holds_for_two_writers_on_a_store_that_fails(valkey):
    outcomes = sum((run_schedule(seed, valkey) for seed in range(10)), Counter())
    assert outcomes["live"] > 10
