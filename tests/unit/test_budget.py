"""The budget for request bodies."""

import random

import pytest

from kvindex.app.settings import Settings
from kvindex.budget import BodyBudget
from kvindex.errors import OverloadedError, SettingError

MIB = 2**20


def take(budget, num_bytes, on_eviction=None):
    allotment = budget.admit(on_eviction)
    allotment.resize(num_bytes)
    return allotment


def test_large_bodies_leave_room_for_smaller_ones():
    budget = BodyBudget(800, 200)
    for _ in range(7):
        take(budget, 100)
    with pytest.raises(OverloadedError, match="--max-buffered-bytes"):
        take(budget, 100)
    take(budget, 50)
    assert budget.num_bytes == 750


@pytest.mark.parametrize("total", [200, 201, 220, 800])
def test_the_largest_body_fits_in_any_budget(total):
    assert take(BodyBudget(total, 200), 200).num_bytes == 200


def test_only_a_stalled_upload_gives_way_to_another():
    budget, told = BodyBudget(200, 200), []
    first = take(budget, 150, told.append)
    with pytest.raises(OverloadedError):
        take(budget, 60, told.append)
    assert not told
    first.is_stalled = True
    take(budget, 60, told.append)
    assert len(told) == 1
    assert budget.num_bytes == 60


def test_a_small_whole_body_evicts_an_upload_but_no_body_that_has_arrived():
    budget, told = BodyBudget(200, 200), []
    take(budget, 200, told.append)
    take(budget, 10).release()
    assert len(told) == 1
    take(budget, 200, told.append).end_arrival()
    with pytest.raises(OverloadedError):
        take(budget, 10)


def test_nothing_is_evicted_in_vain():
    budget, told = BodyBudget(200, 200), []
    take(budget, 150)
    take(budget, 40, told.append).is_stalled = True
    with pytest.raises(OverloadedError):
        take(budget, 60)
    assert not told


@pytest.mark.parametrize("seed", range(5))
def test_the_count_is_the_sum_of_its_parts_and_within_the_limit(seed):
    rng, budget = random.Random(seed), BodyBudget(1000, 400)
    allotments = [budget.admit(lambda _: None) for _ in range(12)]
    for _ in range(2000):
        place = rng.randrange(len(allotments))
        try:
            allotments[place].resize(rng.randrange(401))
        except OverloadedError:
            allotments[place] = budget.admit(rng.choice([None, lambda _: None]))
        rng.choice(allotments).is_stalled = rng.random() < 0.3
        assert budget.num_bytes == sum(each.num_bytes for each in allotments) <= 1000


def test_the_default_budget_grows_with_the_largest_body():
    assert Settings().body_budget().max_bytes == 256 * MIB
    assert Settings(max_body_bytes=400 * MIB).body_budget().max_bytes == 500 * MIB


def test_a_given_budget_must_hold_the_largest_body():
    with pytest.raises(SettingError, match=r"--max-buffered-bytes 1000 has no room .* --max-body-bytes"):
        Settings(max_buffered_bytes=1000).check()
