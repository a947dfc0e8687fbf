"""The plain prefix lengths of the peers' APIs, against a walk over the blocks."""

from itertools import product

import pytest

from kvindex.indexer.scoring.types import Rule
from tests.support.local_fleet import LocalFleet
from tests.support.wire import PROMPT, B, blocks, removed

TIERS = "gpu", "cpu", "disk"
HOLDINGS = [(), ("gpu",), ("cpu",), ("disk",), ("gpu", "cpu"), ("cpu", "disk")]


def on_any_tier(held):
    best = [tiers[0] for tiers in held[: (*held, ()).index(())]]
    return {tier: B * best.count(tier) for tier in best}


def tier_by_tier(held):
    counts, i = {}, 0
    for tier in TIERS:
        while i < len(held) and tier in held[i]:
            counts[tier], i = counts.get(tier, 0) + B, i + 1
    return counts


def test_every_placement_of_three_blocks():
    for held in product(HOLDINGS, repeat=3):
        fleet = LocalFleet()
        copies = [
            blocks(i, i + 1, medium=t.upper()) for i, tiers in enumerate(held) for t in tiers if t != "gpu"
        ]
        fleet.send(blocks(0, 3), *copies, *(removed(11 + i) for i in range(3) if "gpu" not in held[i]))
        for rule, expected in {
            Rule.ANY_TIER: on_any_tier(held),
            Rule.TIER_BY_TIER: tier_by_tier(held),
        }.items():
            row = fleet.row(PROMPT[: 3 * B], rule=rule)
            assert (row.tiers, row.cached_tokens) == (expected, sum(expected.values())), (held, rule)


@pytest.mark.parametrize("rule", [Rule.ANY_TIER, Rule.TIER_BY_TIER])
def test_of_a_hybrid_model_only_full_attention_counts(fleet, rule):
    window = {"group_idx": 1, "kv_cache_spec_kind": "sliding_window", "kv_cache_spec_sliding_window": B}
    fleet.send(blocks(0, 4, group_idx=0, kv_cache_spec_kind="full_attention"), blocks(0, 1, **window))
    assert (fleet.cached(), fleet.cached(rule=rule)) == ({"a": B}, {"a": 4 * B})


@pytest.mark.parametrize("rule", [Rule.ANY_TIER, Rule.TIER_BY_TIER])
def test_a_healed_prefix_counts(rule):
    fleet = LocalFleet()
    fleet.send(blocks(0, 2), pod="b")
    fleet.send(blocks(2, 3), seq=5)
    assert fleet.cached(rule=rule) == {"a": 3 * B, "b": 2 * B}
