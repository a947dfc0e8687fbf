"""Each cache layer's events as its publisher writes them, with the hit that its own rule gives."""

import msgspec
import pytest

from kvindex.indexer.backends.snapshot import write_snapshot
from kvindex.indexer.index.ledger import tiers
from tests.support.fuzz import load
from tests.support.local_fleet import LocalFleet
from tests.support.wire import CLEARED, as_sglang, removed, stored, tokenless

LONG = list(range(1000, 2100))
FULL = {"group_idx": 0, "kv_cache_spec_kind": "full_attention"}
CHUNKED = {"group_idx": 1, "kv_cache_spec_kind": "chunked_local_attention"}
WINDOW = {"group_idx": 1, "kv_cache_spec_kind": "sliding_window", "kv_cache_spec_sliding_window": 32}
MOONCAKE = {"medium": "cpu", "group_idx": 0}
UMBP = {"medium": "CPU", "group_idx": 0, "locality": "LOCAL"}


def gpu(start, stop, **fields):
    """A store of tokens `start` to `stop` of LONG, in blocks of 16. A block's hash is where it ends."""
    return stored(range(start + 16, stop + 1, 16), LONG[start:stop], start or None, 16, **(fields or FULL))


def gone(start, stop, **fields):
    return removed(*range(start + 16, stop + 1, 16), **fields)


def offloaded(*ends, group=0, **fields):
    return [tokenless(end, group_idx=group, **fields) for end in ends]


def chunk(number, medium="CPU", extra=0, **fields):
    """LMCache's store of one chunk of LONG."""
    tokens = LONG[256 * number : 256 * (number + 1) + extra]
    return stored([9000 + number], tokens, 8999 + number if number else None, 256, medium=medium) | fields


def answer(fleet, length, **fields):
    row = fleet.row(LONG[:length], **fields)
    return row.cached_tokens, row.exact


def test_lmcache_gives_its_whole_chunks_however_little_they_add(fleet):
    fleet.send(gpu(0, 48), chunk(0))
    assert (fleet.row(LONG[:300]).tiers, answer(fleet, 300)) == ({"gpu": 48, "cpu": 208}, (256, True))
    assert (answer(fleet, 255), answer(fleet, 256)) == ((48, True), (255, True))
    assert fleet.explain(LONG[:256]) == {"a": (255, "last_token")}
    fleet.send(chunk(0), removed(9000, medium="CPU"))
    assert answer(fleet, 300) == (48, True)


def test_lmcache_without_the_chunks_that_the_gpu_has_is_not_exact(fleet):
    fleet.send(gpu(0, 272), chunk(0), chunk(1), removed(9000, medium="CPU"))
    assert (answer(fleet, 600), answer(fleet, 500)) == ((512, False), (272, True))


def test_lmcache_in_process_finds_a_later_stores_place_on_the_gpu(fleet):
    fleet.send(gpu(0, 288), chunk(0, "cpu"))
    fleet.send(gpu(288, 768))
    fleet.send(chunk(1, "cpu", 1, parent_block_hash=0), chunk(2, "cpu"))
    assert (answer(fleet, 760), fleet.status().orphans, fleet.status().state) == ((752, True), 0, "live")
    fleet.send(gone(48, 768))
    assert (answer(fleet, 800), answer(fleet, 200)) == ((768, False), (48, True))
    assert "no removals" in fleet.warnings(LONG)["approximate"]


def test_lmcaches_chunk_of_a_salted_prompt_is_no_hit_for_others(fleet):
    fleet.send(gpu(0, 256, extra_keys=[["pepper"], *[None] * 15]), chunk(0))
    assert answer(fleet, 257, salt="pepper") == (256, True)
    fleet.send(gone(0, 256))
    assert (answer(fleet, 300, salt="pepper"), answer(fleet, 300)) == ((256, False), (0, False))
    assert answer(fleet, 200) == (0, True)


def test_lmcaches_chunk_may_be_of_another_pods_salted_prompt(fleet):
    fleet.send(gpu(0, 48), chunk(0))
    assert answer(fleet, 300) == (256, True)
    fleet.send(gpu(0, 256, extra_keys=[["pepper"], *[None] * 15]), chunk(0), pod="b")
    assert (answer(fleet, 300), answer(fleet, 200)) == ((256, False), (48, True))


@pytest.mark.parametrize("fields", [{"salt": "pepper"}, {"lora": "sql"}])
def test_lmcache_may_have_a_first_salted_or_adapted_prompt_under_its_tokens(fleet, fields):
    fleet.send(gpu(0, 48), chunk(0))
    assert (answer(fleet, 300, **fields), answer(fleet, 200, **fields)) == ((0, False), (0, True))


def test_an_unknown_adapter_is_named_beside_lmcaches_doubt(fleet):
    fleet.send(gpu(0, 48), chunk(0))
    assert fleet.warnings(LONG, lora="sql").keys() == {"unknown_adapter", "approximate"}


def test_lmcaches_short_last_chunk_does_not_change_its_chunk_size(fleet):
    fleet.send(gpu(0, 48), chunk(0, "cpu"), stored([77], LONG[256:296], 9000, 40, medium="cpu"))
    assert (answer(fleet, 296), answer(fleet, 49)) == ((256, False), (48, True))


def test_a_tiers_store_that_comes_first_does_not_spoil_the_gpus_keys(fleet):
    fleet.send(chunk(0))
    fleet.send(stored())
    assert (fleet.row().cached_tokens, fleet.row().exact, answer(fleet, 300)) == (16, True, (0, False))


@pytest.mark.parametrize(
    ("fields", "is_exact"),
    [(UMBP, True), (UMBP | FULL, True), (MOONCAKE, False)],
    ids=["umbp", "simple", "mooncake"],
)
def test_a_pool_of_blocks_goes_on_from_the_gpu_and_leaves_the_last_token(fleet, fields, is_exact):
    fleet.send(gpu(0, 64), gpu(32, 48, **fields), gpu(48, 64, **fields) | {"token_ids": []})
    assert answer(fleet, 65) == (64, True)
    fleet.send(gone(32, 64))
    assert (answer(fleet, 65), answer(fleet, 64)) == ((64, is_exact), (48, is_exact))


def test_sglangs_host_pool_is_exact_and_its_storage_is_not(fleet):
    events = gpu(0, 64, medium="GPU"), gpu(0, 48, medium="CPU_PINNED"), gpu(0, 64, medium="EXTERNAL")
    fleet.send(*map(as_sglang, events), gone(16, 64))
    assert (answer(fleet, 64), answer(fleet, 65)) == ((48, True), (64, False))


def test_two_connectors_that_differ_are_not_exact(fleet):
    fleet.send(gpu(0, 48), chunk(0), gpu(16, 32, medium="DISK"), gone(16, 48))
    assert answer(fleet, 300) == (256, False)


def test_an_unplaced_hash_is_a_doubt_only_where_the_gpu_falls_short(fleet):
    fleet.send(gpu(0, 64), *offloaded(16, 32), tokenless(5, medium="STORAGE"))
    assert [answer(fleet, n) for n in (64, 65, 81)] == [(48, True), (64, True), (64, False)]
    assert not fleet.row([7] * 40).exact
    fleet.send(removed(5, medium="STORAGE"))
    assert answer(fleet, 81) == (64, True)


def test_a_tier_that_has_lost_an_event_is_doubted_where_it_could_count(fleet):
    fleet.send(gpu(0, 64), removed(None, medium="CPU"))
    assert (answer(fleet, 65), answer(fleet, 81), fleet.status().state) == ((64, True), (64, False), "live")


def test_cpu_copies_are_doubted_after_a_reset_until_they_are_stored_again(fleet):
    fleet.send(gpu(0, 64), *offloaded(16, 32, 48, 64))
    fleet.send(CLEARED)
    assert (answer(fleet, 65), fleet.status().blocks) == ((64, False), {"gpu": 0, "cpu": 4})
    fleet.send(gpu(0, 32), *offloaded(16, 32), removed(64, medium="CPU"))
    fleet.send(gone(0, 32))
    assert [answer(fleet, n) for n in (33, 65)] == [(32, True), (48, False)]
    fleet.send(gone(0, 48, medium="CPU"))
    assert (answer(fleet, 65), fleet.status().blocks) == ((0, True), {"gpu": 0, "cpu": 0})


def test_the_offload_chunk_is_inferred_and_doubted_until_then(fleet):
    fleet.send(gpu(0, 480), *offloaded(48, 96))
    fleet.send(gone(0, 96))
    assert (answer(fleet, 100), answer(fleet, 40)) == ((0, False), (0, True))
    fleet.send(*offloaded(144, 192, 240, 288))
    assert (answer(fleet, 100), answer(fleet, 400)) == ((96, True), (288, True))


def test_a_window_model_loads_only_what_its_cpu_has_of_every_group(fleet):
    fleet.send(
        gpu(0, 96), gpu(0, 96, **WINDOW), *offloaded(16, 32, 48, 64, 80, 96), *offloaded(80, 96, group=1)
    )
    fleet.send(gone(0, 96, group_idx=0))
    assert [answer(fleet, n) for n in (97, 96, 81)] == [(96, True), (95, True), (0, True)]


def test_chunked_attention_needs_nothing_before_its_last_chunk(new_fleet):
    for settings, expected in [({"attention_chunk_tokens": 64}, (80, True)), ({}, (32, False))]:
        fleet = new_fleet(settings)
        fleet.send(gpu(0, 96), gpu(0, 96, **CHUNKED))
        assert answer(fleet, 200) == (96, True)
        fleet.send(removed(48, 96, group_idx=1))
        assert (answer(fleet, 200), answer(fleet, 40)) == (expected, (32, True))


def test_mamba_blocks_that_are_longer_than_attentions_have_hits_inside_them(fleet):
    fleet.send(gpu(0, 64), stored([64], LONG[:64], size=64, group_idx=1, kv_cache_spec_kind="mamba"))
    assert answer(fleet, 100) == (64, False)


def test_a_silent_tier_is_aged_out_unless_it_is_stored_again():
    fleet = LocalFleet()
    for seconds, events in [
        (0, [gpu(0, 32), gpu(0, 32, **MOONCAKE), gone(0, 32)]),
        (2000, [gpu(0, 16, **MOONCAKE)]),
        (4000, []),
    ]:
        fleet.send_payload(msgspec.msgpack.encode([float(seconds), events]))
    assert (answer(fleet, 33), fleet.status().blocks["cpu"]) == ((16, False), 1)


def test_a_silent_tier_cannot_fill_the_index():
    fleet = LocalFleet(max_blocks=8000)
    for first in range(1, 20_000, 100):
        hashes = range(first, first + 100)
        fleet.send(stored(hashes, [first] * 1600, size=16), tokenless(*hashes, **MOONCAKE), removed(*hashes))
    fleet.send(stored([2**40], LONG[:16], size=16))
    assert 0 < fleet.status().blocks["cpu"] <= 2000
    assert (answer(fleet, 17), fleet.status().rejected) == ((16, True), 0)


def test_unplaced_hashes_take_bounded_memory():
    fleet = LocalFleet()
    fleet.send(gpu(0, 64))
    for first in range(10**6, 10**6 + 4 * tiers.MAX_UNPLACED, 8192):
        fleet.send(tokenless(*range(first, first + 8192), medium="DISK"))
        assert fleet.index.table.entries <= tiers.MAX_UNPLACED + 4
    assert (answer(fleet, 65), answer(fleet, 81)) == ((64, True), (64, False))


def test_a_snapshot_keeps_each_tiers_rule_and_doubts():
    fleet, copy = LocalFleet(), LocalFleet()
    fleet.send(gpu(0, 48), chunk(0), pod="lmcache")
    fleet.send(gpu(0, 48), *offloaded(16, 32), CLEARED, pod="cleared")
    fleet.send(gpu(0, 48), gpu(0, 48, **MOONCAKE), gone(0, 48), pod="silent")
    load(copy.index, b"".join(write_snapshot(fleet.index, [])))
    for each in (fleet, copy):
        for pod in ("lmcache", "cleared", "silent"):
            each.send(pod=pod, seq=1)
        rows = {row.pod: (row.cached_tokens, row.exact) for row in each.rank(LONG[:300]).pods}
        assert rows == {"lmcache": (256, True), "cleared": (32, False), "silent": (48, False)}
