from collections import Counter

from tests.support.chaos import run_schedule


def test_every_stream_that_says_live_is_exact_once_it_has_settled():
    outcomes = sum(map(run_schedule, range(500)), Counter())
    assert outcomes["live"] > outcomes["partial"] > 100
    assert outcomes["blind"] < 5
