"""Set-ups that no capture records, and what is admitted about each."""

import pytest

from tests.support.wire import (
    CLEARED,
    HASHES,
    PROMPT,
    as_array,
    as_sglang,
    blocks,
    removed,
    stored,
    tokenless,
)

FULL = {"group_idx": 0, "kv_cache_spec_kind": "full_attention"}
WINDOW = {"group_idx": 1, "kv_cache_spec_kind": "sliding_window", "kv_cache_spec_sliding_window": 5}


def test_bare_media_ids_match_the_same_image_only(fleet):
    fleet.send(as_array(stored(extra_keys=[["pepper"], ["cat"], ["cat"], None]), 8))
    row = fleet.row(salt="pepper", media=[("cat", 6, 5)])
    assert (row.cached_tokens, row.exact) == (16, True)
    assert fleet.cached(salt="pepper", media=[("dog", 6, 5)]) == {"a": 4}


def test_a_bare_media_id_in_the_first_block_is_no_salt_but_is_not_certain(fleet):
    fleet.send(as_array(stored(extra_keys=[["cat"], ["cat"], None, None]), 8))
    row = fleet.row(media=[("cat", 1, 5)])
    assert (row.cached_tokens, row.exact) == (16, False)
    assert fleet.cached(salt="cat") == {}


@pytest.mark.parametrize("identifier", ["cat", "sql:cat"])
def test_a_tower_adapter_may_prefix_the_media_id(fleet, identifier):
    fleet.send(stored(lora_name="sql", extra_keys=[["sql"], ["sql", ["sql:cat", 0]], ["sql"], ["sql"]]))
    assert fleet.cached(lora="sql", media=[(identifier, 4, 4)]) == {"a": 16}


def test_prompt_embeddings_match_no_token_ids(fleet):
    fleet.send(stored(extra_keys=[[bytes(32)]] * 4))
    assert (fleet.cached(), fleet.status().state) == ({}, "live")


def test_lookahead_covers_an_image_that_starts_just_after_a_block(fleet):
    extra_keys = [None, [["cat", 4]], [["cat", 0]], None]
    fleet.send(stored(extra_keys=extra_keys, lookahead_token_ids=[[PROMPT[end]] for end in (4, 8, 12, 16)]))
    assert fleet.cached(media=[("cat", 8, 4)]) == {"a": 16}
    assert fleet.cached(media=[("dog", 8, 4)]) == {"a": 4}


def test_sglang_shows_salts_but_not_media(fleet):
    fleet.send(as_sglang(stored(cache_salt="pepper")))
    assert (fleet.cached(), fleet.row(salt="pepper").exact) == ({}, True)
    assert "media" in fleet.warnings(salt="pepper", media=[("cat", 0, 2)])["approximate"]


def test_two_hashes_of_one_key_both_have_to_go(fleet):
    fleet.send(as_array(stored(), 7), as_array(stored([21, 22]), 7))
    assert not fleet.row().exact
    fleet.send(removed(*HASHES))
    assert (fleet.row().cached_tokens, fleet.row().exact) == (8, True)
    fleet.send(removed(21))
    assert fleet.cached() == {}


def test_an_offload_may_be_announced_after_the_gpu_block_has_gone(fleet):
    fleet.send(stored(), tokenless(11), removed(*HASHES))
    fleet.send(tokenless(12))
    assert fleet.row().tiers == {"cpu": 8}


def test_an_offload_may_be_announced_before_the_gpu_block(fleet):
    fleet.send(tokenless(11))
    fleet.send(stored(), removed(*HASHES))
    assert fleet.row().tiers == {"cpu": 4}


def test_old_offload_events_give_the_chunk_size(fleet):
    fleet.send(stored(), stored([12], [], size=8, medium="CPU"), removed(*HASHES))
    assert fleet.row().tiers == {"cpu": 8}


def test_a_token_counts_for_the_best_tier_that_holds_it(fleet):
    fleet.send(stored(), *map(tokenless, HASHES), tokenless(12, medium="STORAGE"), removed(12))
    assert (fleet.row().tiers, fleet.row().exact) == ({"gpu": 12, "cpu": 4}, True)


def test_a_tier_with_no_known_rule_is_admitted_when_it_counts(fleet):
    fleet.send(stored(), tokenless(14, medium="STORAGE"))
    assert fleet.row().exact
    fleet.send(removed(14))
    row = fleet.row()
    assert (row.tiers, row.score, row.exact) == ({"gpu": 12, "storage": 4}, 14 / 17, False)


def test_sglangs_host_tier_is_cpu_loads_by_the_page_and_is_cleared(fleet):
    fleet.send(as_sglang(stored()), as_sglang(stored(medium="CPU_PINNED")), removed(12, 13, 14))
    assert fleet.row(PROMPT[:16]).tiers == {"gpu": 4, "cpu": 8}
    fleet.send(CLEARED)
    assert fleet.cached() == {}


def test_a_window_group_needs_only_its_last_blocks(fleet):
    fleet.send(stored([12, 14], PROMPT[:16], **WINDOW), stored(**FULL))
    assert [fleet.row(PROMPT[:n]).cached_tokens for n in (5, 9, 13, 17)] == [0, 8, 8, 16]
    assert fleet.row().exact


def test_a_sparse_store_and_its_removal_in_one_batch_leave_nothing(fleet):
    fleet.send(stored([14], PROMPT[:16], **WINDOW), removed(14, group_idx=1), stored(**FULL))
    assert (fleet.cached(), fleet.status().orphans) == ({}, 0)


def test_a_hybrid_model_that_offloads_is_estimated_until_its_chunk_shows(fleet):
    fleet.send(stored(**FULL), stored(**WINDOW), tokenless(14, group_idx=0), tokenless(14, group_idx=1))
    fleet.send(removed(14, group_idx=0), removed(14, group_idx=1))
    assert (fleet.row().tiers, fleet.row().exact) == ({"gpu": 12, "cpu": 4}, False)


def test_groups_without_kinds_are_exact_only_when_there_is_one(fleet):
    fleet.send(as_array(stored(group_idx=0), 9))
    assert fleet.row().exact
    fleet.send(as_array(stored(group_idx=1), 9))
    assert not fleet.row().exact


def test_eagle_drop_spares_engines_that_hash_the_lookahead(new_fleet):
    fleet = new_fleet({"eagle_drop": True})
    fleet.send(stored(), pod="drops")
    fleet.send(stored(lookahead_token_ids=[[PROMPT[end]] for end in (4, 8, 12, 16)]), pod="looks")
    assert fleet.cached() == {"drops": 12, "looks": 16}


def test_blocks_that_fit_no_step_are_orphans_not_wrong_keys(fleet):
    fleet.send(blocks(0, 2))
    fleet.send(stored([9], PROMPT[8:11], parent=12, size=3))
    assert (fleet.row().cached_tokens, fleet.status().orphans, fleet.row().exact) == (8, 1, False)


@pytest.mark.parametrize("leaving", [removed(*HASHES), CLEARED])
def test_an_offloaded_block_whose_salt_is_forgotten_is_no_plain_block(fleet, leaving):
    fleet.send(stored(extra_keys=[["pepper"], None, None, None]))
    fleet.send(leaving, stored(medium="CPU"))
    assert (fleet.cached(), fleet.row(salt="pepper").exact) == ({}, False)
