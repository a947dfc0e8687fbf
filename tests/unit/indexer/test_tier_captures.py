"""What the cache layers' own code published and answered, on each store."""

import base64
from typing import NamedTuple

import pytest

from kvindex.indexer.events.topics import read_topic
from tests.support.recorded import lines_of


class Answer(NamedTuple):
    error: int
    exact: bool
    tiers: set


def answers(new_fleet, name, settings=None):
    """Our answer to each query whose pod had published by then. The error is ours less the engine's."""
    meta, *lines = lines_of(name)
    fleet, found = new_fleet(meta["settings"] if settings is None else settings), []
    for line in lines:
        if line["type"] == "message":
            origin = read_topic(line["topic"], model="m")
            fleet.receive(origin, line["seq"], base64.b64decode(line["payload"]))
            continue
        row = fleet.row(line["token_ids"], line["pod"], salt=line["request"].get("cache_salt"))
        if row.state != "unknown":
            found.append(Answer(row.cached_tokens - line["cached_tokens"], row.exact, {*row.tiers} - {"gpu"}))
    return found


def test_lmcaches_server_is_exact_for_its_pods_until_they_get_salts(new_fleet):
    found = answers(new_fleet, "lmcache_multi_process")
    plain, salted = found[:-40], found[-40:]
    assert {(each.error, each.exact) for each in plain} == {(0, True)}
    assert sum(each.tiers == {"cpu"} for each in plain) > 30
    assert {each.error for each in salted if each.exact} == {0}
    assert max(each.error for each in salted) == 0


def test_lmcache_in_process_is_right_and_exact_wherever_the_gpu_suffices(new_fleet):
    found = answers(new_fleet, "lmcache_in_process")
    assert {(each.error, each.exact, *each.tiers) for each in found} == {(0, True), (0, False, "cpu")}


def test_mooncake_counts_for_each_pod_once_it_has_written(new_fleet):
    found = answers(new_fleet, "mooncake")
    early, late = found[:10], found[10:]
    assert [each.exact for each in early if each.error] == [False]
    assert {(each.error, each.exact, *each.tiers) for each in late} == {(0, True), (0, False, "cpu")}


def test_llmds_storage_counts_for_both_pods(new_fleet):
    found = answers(new_fleet, "llmd_storage", {"offload_chunk_tokens": 64})
    outcomes = {(each.error, each.exact, *each.tiers) for each in found}
    assert outcomes == {(0, True), (0, False, "shared_storage")}


def test_llmds_storage_needs_no_setting_to_be_right(new_fleet):
    assert {each.error for each in answers(new_fleet, "llmd_storage")} == {0}


@pytest.mark.parametrize("name", ["swa", "mamba", "chunked_local"])
def test_a_hybrid_model_with_several_blocks_a_chunk_is_exact(new_fleet, name):
    found = answers(new_fleet, f"offload_chunks_hybrid_{name}")
    assert {(each.error, each.exact, *each.tiers) for each in found} == {(0, True), (0, True, "cpu")}


def test_an_offload_chunk_that_no_setting_gives_is_inferred(new_fleet):
    found = answers(new_fleet, "offload_tokenless", {})
    assert {each.error for each in found if each.exact} == {0}
    assert all(each.exact for each in found[10:])
