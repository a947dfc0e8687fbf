"""Ways in which indexers have misanswered a query."""

import random

import pytest

from kvindex.errors import QueryError
from tests.support.local_fleet import LocalFleet
from tests.support.wire import HASHES, PROMPT, blocks, removed, stored, tokenless


def test_the_last_token_is_always_computed(fleet):
    fleet.send(stored())
    assert [fleet.row(PROMPT[:n]).cached_tokens for n in (0, 1, 4, 5, 16, 17)] == [0, 0, 0, 4, 12, 16]


def test_every_one_of_200_holders_gets_credit(fleet):
    pods = [f"pod-{i}" for i in range(200)]
    for pod in pods:
        fleet.send(stored(), pod=pod)
    assert fleet.cached() == dict.fromkeys(pods, 16)


def test_a_prompt_of_200_000_tokens_matches_whole(fleet):
    prompt = list(range(200_001))
    fleet.send(stored(range(12_500), prompt[:-1], size=16))
    assert fleet.cached(prompt) == {"a": 200_000}


@pytest.mark.parametrize(
    ("topic", "candidate"),
    [
        ("10.0.0.1", "10.0.0.1:8000"),
        ("10.0.0.1:8000", "10.0.0.1"),
        ("[fd00::1]:80", "fd00::1"),
        ("fd00::1", "[fd00::1]:80"),
    ],
)
def test_a_port_on_one_side_only_still_matches(fleet, topic, candidate):
    fleet.send(stored(), pod=topic)
    assert fleet.cached(pods=[candidate]) == {candidate: 16}
    assert fleet.warnings(pods=[candidate]) == {}


@pytest.mark.parametrize(
    ("topics", "candidates"),
    [(["h:1", "h:2"], ["h"]), (["h"], ["h:1", "h:2"]), (["h:1"], ["h:2"])],
)
def test_a_port_is_not_guessed_when_more_than_one_pod_could_be_meant(fleet, topics, candidates):
    for topic in topics:
        fleet.send(stored(), pod=topic)
    assert fleet.cached(pods=candidates) == dict.fromkeys(candidates, 0)
    assert list(fleet.warnings(pods=candidates)) == ["unknown_pod"]


def test_a_zero_names_its_cause(fleet):
    assert list(fleet.warnings()) == ["no_events"]
    fleet.send(stored(), model="llama")
    assert "llama" in fleet.warnings(model="lama")["unknown_model"]
    assert "pod-x" in fleet.warnings(model="llama", pods=["a", "pod-x"])["unknown_pod"]
    assert "sqll" in fleet.warnings(model="llama", lora="sqll")["unknown_adapter"]
    assert list(fleet.warnings(model="llama", bypasses_cache=True)) == ["cache_bypassed"]
    row = fleet.row(model="llama", pod="pod-x")
    assert (row.cached_tokens, row.state, row.exact) == (0, "unknown", False)


def test_models_never_hit_each_other(fleet):
    fleet.send(stored(), pod="a", model="one")
    fleet.send(blocks(0, 1), pod="b", model="two")
    assert (fleet.cached(model="one"), fleet.cached(model="two")) == ({"a": 16}, {"b": 4})
    with pytest.raises(QueryError, match=r"model: required.*one, two"):
        fleet.rank(model=None)


def test_rows_are_best_first_then_by_name_and_limited(fleet):
    for pod, count in (("c", 2), ("b", 2), ("d", 4), ("a", 1)):
        fleet.send(blocks(0, count), pod=pod)
    assert list(fleet.cached(model=None)) == ["d", "b", "c", "a"]
    assert list(fleet.cached())[:2] == ["d", "b"]
    assert list(fleet.cached(pods=["a", "c", "a", "z"])) == ["c", "a", "z"]


def test_tier_weights_decide_the_order(new_fleet):
    fleet = new_fleet(tier_weights={"CPU": 0.25})
    fleet.send(blocks(0, 2), pod="gpu")
    fleet.send(stored(medium="CPU"), pod="cpu")
    assert [(row.pod, row.score) for row in fleet.rank().pods] == [("gpu", 8 / 17), ("cpu", 4 / 17)]


def test_aliases_apply_to_requests_and_topics(new_fleet):
    fleet = new_fleet(aliases={"short": "m"})
    fleet.send(stored(), pod="a", model="m")
    fleet.send(stored(), tokenless(11), pod="b", model="short")
    assert fleet.cached(model="short") == fleet.cached(model="m") == {"a": 16, "b": 16}


def test_an_adapter_name_that_two_models_share_needs_lora(fleet):
    for model in ("one", "two"):
        fleet.send(stored(lora_name="sql", extra_keys=[["sql"]] * 4), pod=model, model=model)
    with pytest.raises(QueryError, match=r"sql.*one, two"):
        fleet.rank(model="sql")
    assert fleet.cached(model="two", lora="sql") == {"two": 16}


@pytest.mark.parametrize("media", [[("x", 10, 8)], [("x", 0, 4), ("y", 3, 2)]])
def test_media_must_lie_inside_the_prompt_and_apart(fleet, media):
    with pytest.raises(QueryError, match="mm_items"):
        fleet.rank(media=media)


@pytest.mark.parametrize("seed", range(5))
def test_a_pod_scores_among_others_as_it_does_alone(seed):
    rng, fleet = random.Random(seed), LocalFleet()
    pods = [str(number) for number in range(60)]
    for pod in pods:
        window = {"kv_cache_spec_kind": "sliding_window", "kv_cache_spec_sliding_window": rng.choice([4, 8])}
        fleet.send(stored(group_idx=0), stored(group_idx=1, **window), pod=pod)
        if medium := rng.choice([None, "CPU", "DISK"]):
            fleet.send(*(tokenless(*HASHES, medium=medium, group_idx=group) for group in (0, 1)), pod=pod)
        fleet.send(removed(rng.choice(HASHES), group_idx=rng.randrange(2)), pod=pod)
    together = {row.pod: row for row in fleet.rank(pods=pods).pods}
    assert together == {pod: fleet.row(pod=pod) for pod in pods}
    assert len({(row.cached_tokens, row.score) for row in together.values()}) > 3
