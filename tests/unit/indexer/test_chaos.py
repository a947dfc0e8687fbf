from collections import Counter

import pytest

from kvindex.indexer.backends.redis import audit
from tests.support.chaos import run_schedule

pytestmark = pytest.mark.freshness


def test_every_stream_that_says_live_is_exact_once_it_has_settled():
    outcomes = sum(map(run_schedule, range(300)), Counter())
    assert outcomes["live"] > outcomes["partial"] > 60
    assert outcomes["blind"] < 5
    assert min(outcomes["doubted while starved"], outcomes["exact after starving"]) > 100
    assert outcomes["merged messages"] > 1000


@pytest.mark.parametrize("is_large", [False, True])
def test_the_same_holds_for_two_writers_on_a_store_that_fails(valkey, monkeypatch, is_large):
    if is_large:  # Most audits are then of the streams that were written lately.
        monkeypatch.setattr(audit, "STREAMS_AN_AUDIT", 0.2)
    outcomes = sum((run_schedule(seed + 10 * is_large, valkey) for seed in range(10)), Counter())
    assert outcomes["live"] > 10
    assert outcomes["doubted while starved"] > 0
