"""Ways in which indexers have misread events, each with the right answer."""

import msgspec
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


def test_array_and_map_events_score_alike_and_unknown_fields_are_ignored(fleet):
    for event in (stored(), removed(14)):
        fleet.send(event | {"added_later": {"x": [1]}}, pod="map")
        fleet.send([*as_array(event), "added later", [2]], pod="array")
        fleet.send(as_array(event, 5 if "token_ids" in event else 1), pod="oldest")
    assert fleet.cached() == {"map": 12, "array": 12, "oldest": 12}
    assert [status.rejected for status in fleet.statuses()] == [0, 0, 0]


def test_hashes_of_any_type_and_seed_link_and_remove(fleet):
    styles = {
        "bytes": [bytes([i]) * 32 for i in range(4)],
        "bytes that end alike": [bytes([i]) + bytes(31) for i in range(4)],
        "signed": [-1, -200, -(2**40), -(2**63)],
        "unsigned": [2**64 - 1, 2**63, 2**63 + 1, 2**40],
        "small": [1, 0, 2, 3],
        "small, another seed": [3, 2, 1, 0],
    }
    for pod, hashes in styles.items():
        fleet.send(stored(hashes[:2]), stored(hashes[2:], PROMPT[8:16], parent=hashes[1]), pod=pod)
    assert fleet.cached() == dict.fromkeys(styles, 16)
    for pod, hashes in styles.items():
        fleet.send(removed(hashes[1]), pod=pod)
    assert fleet.cached() == dict.fromkeys(styles, 4)


def test_each_pod_is_matched_at_its_own_block_size(fleet):
    prompt = list(range(200))
    sizes = (1, 6, 16, 48, 128)
    for size in sizes:
        fleet.send(stored(range(200 // size), prompt[: 200 // size * size], size=size), pod=str(size))
    assert fleet.cached([*prompt[:143], 0, 0]) == {str(size): 143 // size * size for size in sizes}


@pytest.mark.parametrize(
    "bad",
    [
        pytest.param(event, id=name)
        for name, event in {
            "not an event": 7,
            "no type": {"block_hashes": [1]},
            "empty": [],
            "no parent field": {k: v for k, v in stored([9]).items() if k != "parent_block_hash"},
            "too few tokens": stored([8, 9], [1, 2, 3]),
            "too many tokens": stored([9], list(range(8))),
            "no tokens": stored([9], []),
            "block size 0": stored([9], [1], size=0),
            "negative block size": stored([9], [1], size=-1),
            "negative token": stored([9], [1, 2, 3, -4]),
            "huge token": stored([9], [1, 2, 3, 2**32]),
            "text token": stored([9], [1, 2, 3, "4"]),
            "broken pairs": stored([9], [[1, 2], [3, 4], [4, 5], [5, 6]]),
            "text hash": stored(["9"]),
            "odd extra key": stored([9], extra_keys=[[{"a": 1}]]),
            "too many extra keys": stored([9], extra_keys=[["s"], None]),
            "ragged lookahead": stored([8, 9], lookahead_token_ids=[[1]]),
            "removal of nil": removed(None),
        }.items()
    ],
)
def test_a_malformed_event_is_counted_and_its_batch_applies(fleet, bad):
    fleet.send(blocks(0, 2), bad, blocks(2, 4))
    status = fleet.status()
    assert fleet.cached() == {"a": 16}
    assert (status.rejected, status.blocks, status.state) == (1, {"gpu": 4}, "partial")


@pytest.mark.parametrize("unknown", [{"type": "BlockMoved", "to": 1}, ["BlockMoved", 1]])
def test_an_unknown_event_type_is_counted_and_costs_no_history(fleet, unknown):
    fleet.send(blocks(0, 2), unknown, blocks(2, 4))
    assert (fleet.row().cached_tokens, fleet.status().rejected, fleet.status().state) == (16, 1, "live")


@pytest.mark.parametrize(
    "payload",
    [b"", b"\xc1", b"not msgpack", b"\x92\x01\xdd\xff\xff\xff\xff", b"\x92\x01" + b"\x91" * 100_000],
    ids=["empty", "reserved byte", "text", "endless array", "deep"],
)
def test_a_payload_that_is_no_batch_is_counted_and_the_stream_goes_on(fleet, payload):
    fleet.send(blocks(0, 2))
    fleet.send_payload(payload)
    assert fleet.status().last_seq == 1
    fleet.send(blocks(2, 4))
    status = fleet.status()
    assert (fleet.row().cached_tokens, status.rejected, status.gaps, status.state) == (16, 1, 0, "partial")


def test_copies_are_counted(fleet):
    fleet.send(stored(), stored(), removed(*HASHES))
    assert fleet.cached() == {"a": 16}
    fleet.send(removed(*HASHES))
    assert fleet.cached() == {}


def test_a_redelivered_message_counts_once(fleet):
    store_again = fleet.send(stored())
    fleet.send(blocks(3, 4))
    remove_again = fleet.send(removed(14))
    remove_again()
    assert fleet.cached() == {"a": 16}
    store_again()
    fleet.send(removed(14))
    assert fleet.cached() == {"a": 12}
    assert (fleet.status().restarts, fleet.status().state) == (0, "live")


def test_a_match_stops_at_a_hole_until_it_is_filled(fleet):
    fleet.send(stored(), removed(12))
    assert fleet.cached() == {"a": 4}
    fleet.send(blocks(1, 2))
    assert fleet.cached() == {"a": 16}


def test_children_wait_for_their_parent_and_are_never_roots(fleet):
    fleet.send(blocks(3, 4))
    fleet.send(blocks(1, 3))
    assert fleet.cached() == fleet.cached(PROMPT[4:]) == fleet.cached(PROMPT[12:]) == {}
    assert (fleet.status().orphans, fleet.row().exact) == (3, False)
    fleet.send(blocks(0, 1))
    assert (fleet.row().cached_tokens, fleet.status().orphans, fleet.row().exact) == (16, 0, True)


def test_a_child_removed_while_it_waits_stays_removed(fleet):
    fleet.send(blocks(2, 4), blocks(2, 3), removed(13, 14), blocks(0, 2))
    assert fleet.cached() == {"a": 12}


@pytest.mark.parametrize(
    "change",
    [{"events": [removed(11)]}, {"events": [CLEARED]}, {"events": [], "seq": 0}],
    ids=["remove", "clear", "restart"],
)
def test_only_the_stream_that_loses_blocks_scores_less(fleet, change):
    for pod, rank in (("a", 0), ("a", 1), ("b", 0)):
        fleet.send(stored(), pod=pod, rank=rank)
    fleet.send(*change["events"], pod="a", rank=1, seq=change.get("seq"))
    fleet.sweep()
    rows = fleet.rank(pods=["a", "b"]).pods
    assert [(row.pod, row.dp_rank, row.cached_tokens) for row in rows] == [
        ("a", 0, 16),
        ("b", 0, 16),
        ("a", 1, 0),
    ]


def test_a_tokenless_cpu_copy_outlives_the_gpu_block(fleet):
    fleet.send(stored(), tokenless(13), tokenless(14), removed(13, 14))
    row = fleet.row()
    assert (row.cached_tokens, row.tiers, row.exact) == (16, {"gpu": 8, "cpu": 8}, True)
    assert row.score == pytest.approx((8 + 0.8 * 8) / 17)


def test_adapter_base_model_and_salt_never_match_each_other(fleet):
    fleet.send(stored(), pod="base")
    fleet.send(stored(lora_name="x", lora_id=1, extra_keys=[["x"]] * 4), pod="adapter")
    fleet.send(stored(extra_keys=[["x"], None, None, None]), pod="salt")
    fleet.send(stored(lora_name="x", lora_id=1, extra_keys=[["x", "x"], ["x"], ["x"], ["x"]]), pod="both")
    assert fleet.cached() == {"base": 16}
    assert fleet.cached(lora="x") == fleet.cached(model="x") == {"adapter": 16}
    assert fleet.cached(salt="x") == {"salt": 16}
    assert fleet.cached(lora="x", salt="x") == {"both": 16}


def test_another_image_matches_only_the_whole_blocks_before_it(fleet):
    fleet.send(stored(extra_keys=[None, [["cat", 2]], [["cat", -2]], None]))
    assert fleet.cached(media=[("cat", 6, 5)]) == {"a": 16}
    assert (
        fleet.cached(media=[("dog", 6, 5)])
        == fleet.cached(media=[("cat", 7, 4)])
        == fleet.cached()
        == {"a": 4}
    )


def test_an_adapter_with_only_a_number_is_no_hit_for_the_base_model(fleet):
    fleet.send(as_array(stored(lora_id=3), 6))
    assert fleet.cached() == fleet.cached(lora="3") == {}
    assert "adapter names" in fleet.warnings(lora="sql")["approximate"]


@pytest.mark.parametrize(
    "kind", ["unknown", "chunked_local_attention", "invented_next_year", "sliding_window"]
)
def test_a_group_with_no_known_rule_counts_as_full_attention_and_is_not_exact(fleet, kind):
    fleet.send(stored(group_idx=0, kv_cache_spec_kind=kind), removed(13, group_idx=0))
    assert (fleet.row().cached_tokens, fleet.row().exact) == (8, False)
    assert kind in fleet.warnings()["approximate"]


def test_sglang_token_pairs_match_a_plain_query(fleet):
    fleet.send(as_sglang(stored(tokens=[PROMPT[i : i + 2] for i in range(16)])))
    assert fleet.cached([*PROMPT, 0]) == {"a": 16}
    assert fleet.cached(PROMPT) == fleet.cached([*PROMPT[:16], 0, 0]) == {"a": 12}


@pytest.mark.parametrize("encode", [dict, as_array])
def test_a_parent_of_0_is_a_root_unless_the_engine_has_shown_otherwise(fleet, encode):
    fleet.send(encode(stored(parent=0)), encode(stored([21], [1, 2, 3, 4], parent=0)), pod="simulator")
    fleet.send(stored([0]), removed(0), encode(stored([21], [1, 2, 3, 4], parent=0)), pod="engine")
    assert fleet.cached() == {"simulator": 16}
    assert fleet.cached([1, 2, 3, 4, 5]) == {"simulator": 4}


def test_events_packed_again_and_a_fourth_element_of_the_batch_are_read(fleet):
    events = [stored(), ["BlockStored", HASHES, 0, [], 0, None, "DISK"], ["BlockRemoved", [14], "DISK"]]
    fleet.send_payload(msgspec.msgpack.encode([1.0, list(map(msgspec.msgpack.encode, events)), 0, "id"]))
    assert (fleet.status().blocks, fleet.status().rejected) == ({"gpu": 4, "disk": 3}, 0)


def test_a_chunk_with_one_id_too_many_is_read(fleet):
    fleet.send(blocks(0, 1), stored([91], PROMPT[:9], size=8, medium="cpu"))
    assert (fleet.status().blocks, fleet.status().rejected) == ({"gpu": 1, "cpu": 1}, 0)


@pytest.mark.parametrize(
    ("fields", "tier"),
    [
        ({"medium": "CPU", "locality": "REMOTE"}, "remote_cpu"),
        ({"medium": "GPU", "locality": "remote"}, "remote_gpu"),
        ({"medium": "CPU", "ownership": "kvcr"}, "kvcr_cpu"),
        ({"medium": "Tape"}, "tape"),
    ],
)
def test_remote_blocks_and_those_of_another_owner_have_their_own_tier(fleet, fields, tier):
    fleet.send(stored(), stored(**fields), removed(14, **fields))
    assert fleet.status().blocks == {"gpu": 4, tier: 3}
    assert (fleet.row().tiers, fleet.row().exact) == ({"gpu": 16}, True)


@pytest.mark.parametrize(
    ("event", "named"),
    [
        (removed(11, ownership="stranger"), "stranger"),
        (stored(locality="ORBIT"), "ORBIT"),
        (stored([9], [1, 2, 3], medium="CPU"), "CPU"),
        (as_array(stored(["9"], medium="DISK")), "DISK"),
        (as_array(removed(None, medium="DISK")), "DISK"),
    ],
)
def test_a_skipped_event_of_another_tier_is_named_and_costs_the_gpu_nothing(fleet, caplog, event, named):
    fleet.send(stored(), event)
    assert (fleet.row().cached_tokens, fleet.row().exact, fleet.status().rejected) == (16, True, 1)
    assert named in caplog.text
