"""Where a match ends and why, on every store."""

from array import array

import pytest

from kvindex.app.tools.captures import replay
from kvindex.indexer.explaining.explainer import explain_in_memory
from kvindex.indexer.index.ledger.evictions import LEAST_GENERATION, EvictionHistory
from kvindex.indexer.scoring.scorer import Scorer
from kvindex.indexer.scoring.types import Query
from tests.support.local_fleet import LocalFleet
from tests.support.recorded import ROOT
from tests.support.wire import CLEARED, HASHES, PROMPT, blocks, removed, stored, tokenless

FULL = {"group_idx": 0, "kv_cache_spec_kind": "full_attention"}
WINDOW = {"group_idx": 1, "kv_cache_spec_kind": "sliding_window", "kv_cache_spec_sliding_window": 5}


def test_each_pod_has_a_cause_of_its_own(fleet):
    fleet.send(stored(), pod="all")
    fleet.send(blocks(0, 2), pod="short")
    fleet.send(stored(), removed(*HASHES[1:]), pod="evicted")
    fleet.send(stored([1], [7] * 4), pod="late", seq=5)
    fleet.send(stored(), pod="down")
    fleet.set_contact("down", "down")
    assert fleet.explain() == {
        "all": (16, "partial_block"),
        "short": (8, "never_seen"),
        "evicted": (4, "evicted"),
        "late": (0, "lost_history"),
        "down": (0, "pod_down"),
    }
    assert fleet.explain(PROMPT[:16], pods=["all", "x"]) == {"all": (12, "last_token"), "x": (0, "no_events")}
    assert fleet.explain(PROMPT[:3], pods=["all"]) == {"all": (0, "partial_block")}
    assert fleet.explain([], pods=["all"]) == {"all": (0, "partial_block")}
    assert fleet.explain(pods=["all"], bypasses_cache=True) == {"all": (0, "cache_bypassed")}
    assert fleet.explain(model="other", pods=["all"]) == {"all": (0, "no_events")}


def test_another_adapter_is_found_but_not_another_salt(fleet):
    fleet.send(stored(), pod="plain")
    fleet.send(stored([1], PROMPT[:4]), stored(extra_keys=[["pepper"], None, None, None]), pod="salted")
    fleet.send(stored(lora_name="sql", extra_keys=[["sql"]] * 4), pod="sql")
    assert fleet.explain() == {
        "plain": (16, "partial_block"),
        "salted": (4, "never_seen"),
        "sql": (0, "other_adapter"),
    }
    assert fleet.explain(salt="sea")["plain"] == (0, "never_seen")
    assert fleet.explain(lora="sql")["plain"] == (0, "other_adapter")
    assert set(fleet.explain([9] * 9, salt="sea").values()) == {(0, "never_seen")}


def test_the_reader_of_a_capture_is_told_of_another_salt():
    fleet = LocalFleet()
    fleet.send(stored(extra_keys=[["pepper"], None, None, None]))
    (row,) = explain_in_memory(fleet.index, Query(fleet._target("m", None), array("I", PROMPT)))
    assert row.cause == "other_salt"


def test_the_engines_own_rules_are_named(new_fleet):
    fleet, eagle = new_fleet(), new_fleet({"eagle_drop": True})
    fleet.send(stored(**FULL), stored(**WINDOW), removed(*HASHES[2:], group_idx=1), pod="hybrid")
    fleet.send(stored(), tokenless(*HASHES), removed(*HASHES), pod="offloaded")
    assert fleet.explain(PROMPT[:16]) == {"hybrid": (8, "missing_window"), "offloaded": (16, "whole_prompt")}
    eagle.send(stored(), pod="all")
    eagle.send(blocks(0, 2), pod="short")
    assert eagle.explain() == {"all": (12, "eagle_drop"), "short": (4, "never_seen")}


def test_eagle_on_a_hybrid_model_is_not_taken_for_a_missing_window(new_fleet):
    fleet = new_fleet({"eagle_drop": True})
    fleet.send(stored(**FULL), stored(**WINDOW), pod="all")
    fleet.send(blocks(0, 3, **FULL), blocks(0, 3, **WINDOW), pod="short")
    fleet.send(stored(**FULL), stored(**WINDOW), removed(*HASHES[2:], group_idx=1), pod="no window")
    assert fleet.explain() == {
        "all": (12, "eagle_drop"),
        "short": (8, "never_seen"),
        "no window": (4, "missing_window"),
    }


def test_an_eviction_is_found_where_groups_have_blocks_of_different_sizes(fleet):
    window = stored([1, 2], PROMPT[:16], size=8, **WINDOW)
    fleet.send(stored(**FULL), window, removed(HASHES[2], group_idx=0), pod="hole")
    fleet.send(
        blocks(0, 3, **FULL), stored([1], size=8, **WINDOW), removed(HASHES[2], group_idx=0), pod="tail"
    )
    fleet.send(blocks(0, 3, **FULL), stored([1], size=8, **WINDOW), pod="short")
    assert fleet.explain() == {"hole": (8, "evicted"), "tail": (8, "evicted"), "short": (8, "never_seen")}


def test_a_reset_is_named_as_a_way_to_have_lost_the_blocks():
    fleet = LocalFleet()
    fleet.send(stored(), CLEARED)
    (row,) = explain_in_memory(fleet.index, Query(fleet._target("m", None), array("I", PROMPT)))
    assert "in a cache reset" in row.message


def test_a_scorer_without_the_ledger_says_only_what_it_can_tell(redis_fleet):
    fleet = redis_fleet()
    fleet.send(stored(), removed(HASHES[1]), pod="hole")
    fleet.send(stored(), removed(*HASHES[1:]), pod="tail")
    query = Query(fleet._target("m", None), array("I", PROMPT))
    rows = fleet.run(fleet.scorer.explain(query)).pods
    assert {row.pod: row.cause for row in rows} == {"hole": "evicted", "tail": "not_held"}


def test_evictions_are_remembered_within_a_bound():
    traces = EvictionHistory()
    for start in range(1, 10 * LEAST_GENERATION, 128):
        traces.note_evicted(array("Q", range(start << 20, (start + 128) << 20, 1 << 20)), 100)
    assert LEAST_GENERATION <= len(traces._older) + len(traces._newer) <= 2 * LEAST_GENERATION + 256
    assert (traces.has_forgotten, traces.was_evicted(start << 20), traces.was_evicted(1 << 20)) == (
        True,
        True,
        False,
    )


@pytest.mark.parametrize("path", sorted((ROOT / "tests/captures").rglob("*.gz")), ids=lambda path: path.name)
def test_every_recorded_querys_explanation_ends_where_the_engines_hit_did(path, monkeypatch):
    rank, rows, causes = Scorer.rank, [], []

    def explain_and_rank(self, index, query):
        rows[:] = explain_in_memory(index, query)
        return rank(self, index, query)

    monkeypatch.setattr(Scorer, "rank", explain_and_rank)
    for checked in replay.Replay([path]).run():
        # Not every answer of another publisher can be known. Its own test says which.
        hit = checked.predicted_tokens if path.parent.name == "publishers" else checked.engine_tokens
        assert hit in [row.ends_at for row in rows] or path.parent.name == "lossy"
        causes.extend(row.cause for row in rows)
    assert ("never_seen" in causes, "lost_history" in causes) == (True, False)
    assert "missing_window" not in causes or "hybrid" in path.name
