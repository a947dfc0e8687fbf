"""Cache layers and other publishers through real sockets, with one service and with split roles."""

import pytest

from tests.integration.test_capture_scores import play
from tests.support.recorded import lines_of
from tests.support.served_fleet import ServedFleet
from tests.support.service import wait_for
from tests.support.storage import NAME, TOPIC, deleted, kept, storage_payload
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
from tests.unit.indexer.test_tiers import LONG, chunk, gone, gpu

OTHER = stored([90], [1, 2, 3, 4])
BODY = {"model": "m", "token_ids": PROMPT}


@pytest.fixture(params=["memory", "split"])
def served(request, own):
    return ServedFleet(own, request.getfixturevalue("valkey").url if request.param == "split" else None)


def post(served, path, **body):
    return served.scorer.http.post(path, json=body).raise_for_status().json()


def findings(served):
    found = served.scorer.http.get("/v1/overview").json()["findings"]
    return {finding["code"]: finding["names"] for finding in found}


def storage(served):
    publisher = served.ingest.publisher(TOPIC)
    publisher.next_seq = 1
    return publisher


def test_lmcache_counts_in_scores_picks_and_explanations(served):
    served.send(gpu(0, 48), chunk(0))
    served.send(gpu(0, 64), pod="b")
    assert served.row(LONG[:300]) == (256, True)
    assert post(served, "/v1/route", model="m", token_ids=LONG[:300])["pod"] == "a"
    rows = post(served, "/v1/explain", model="m", token_ids=LONG[:300])["pods"]
    assert [row["ends_at"] for row in rows] == [256, 64]


def test_lmcache_in_process_leaves_the_gpus_answers_exact(served):
    served.send(gpu(0, 528), chunk(0, "cpu", 1), chunk(1, "cpu"))
    assert (served.row(LONG[:529]), findings(served)) == ((528, True), {})
    served.send(gone(48, 528))
    assert (served.row(LONG[:529]), served.row(LONG[:49])) == ((512, False), (48, True))


def test_an_unplaced_hash_leaves_a_prompt_on_the_gpu_exact(served):
    served.send(stored(), tokenless(777, medium="STORAGE"))
    assert (served.row(), served.row([7] * 9)) == ((16, True), (0, False))


def test_cpu_copies_are_doubted_after_a_reset(served):
    served.send(stored(), *map(tokenless, HASHES))
    served.send(CLEARED)
    assert served.row() == (16, False)


@pytest.mark.parametrize("fields", [{"ownership": "stranger"}, {"locality": "ORBIT"}], ids=str)
def test_a_foreign_event_is_counted_and_named(served, fields):
    served.send(blocks(0, 2), blocks(2, 4, **fields), removed(*HASHES, **fields))
    assert served.row() == (8, True)
    assert served.scorer.metric("kvindex_stream_rejected_total") == 2
    assert findings(served) == {"rejected_events": ["a"]}


@pytest.mark.parametrize(
    ("fields", "tier"), [({"locality": "REMOTE"}, "remote_gpu"), ({"medium": "Tape"}, "tape")], ids=str
)
def test_an_unknown_tier_goes_by_its_own_name(served, fields, tier):
    served.send(blocks(0, 2), blocks(2, 4, **fields), removed(*HASHES[:2], **fields))
    assert (served.row(), served.row(PROMPT[:9])) == ((16, False), (8, True))
    assert served.scorer.wait_for_pod("a")["blocks"] == {"gpu": 2, tier: 2}


def test_the_offload_chunk_needs_no_setting(served):
    outcomes = []
    for line in play(served.ingest, lines_of("offload_tokenless"), served.scorer):
        cached, exact = served.row(line["token_ids"], line["pod"], **line["request"])
        outcomes.append((cached == line["cached_tokens"], exact))
    assert (False, True) not in outcomes
    assert set(outcomes[-150:]) == {(True, True)}


def test_tensorrt_llms_signed_hashes_are_read(served):
    hashes = [-1, -(2**63), 2**63 - 1, -5]
    served.send(stored(hashes[:2]), stored(hashes[2:], PROMPT[8:16], hashes[1]))
    assert served.row() == (16, True)
    served.send(removed(-5))
    assert served.row() == (12, True)


def test_other_spellings_of_a_topic_and_a_first_message(served):
    served.ingest.publisher(f"kv@fd00::7:8000@m/owner/{'0f' * 32}").publish([as_sglang(stored())])
    simulator = served.ingest.publisher("kv@simulator@m")
    simulator.next_seq = 1
    simulator.publish([as_array(stored(parent=0), 6)])
    assert served.comes_to(16, True, pod="[fd00::7]:8000")
    assert served.comes_to(16, True, pod="simulator")


def test_a_scorer_names_a_clash(served):
    served.send(stored())
    served.ingest.publisher("kv@a@m").publish([blocks(0, 2)])
    assert served.comes_to(8, False)
    assert findings(served) == {"publishers_clash": ["a"]}


def test_a_shared_tier_alone_is_no_fleet(served):
    storage(served).publish_payload(storage_payload(kept(*HASHES)))
    wait_for(lambda: served.scorer.metric("kvindex_shared_tier_orphans") == 4, "the hashes")
    assert (served.scorer.pods(), served.scorer.metric("kvindex_stream_state")) == ([], 0)
    assert findings(served) == {"no_events": [], "shared_tier_unplaced": [NAME]}
    assert "SHARED" not in served.scorer.http.post("/v1/route", json=BODY).text


def test_the_peers_count_a_shared_tier_for_each_worker(served):
    first, second, new = (f"dynamo/default/{number}/0" for number in (1, 2, 3))
    served.send(stored(), pod=first)
    served.send(OTHER, pod=second)
    served.send(CLEARED, pod=new)
    storage(served).publish_payload(storage_payload(deleted(*HASHES), kept(*HASHES)))
    assert served.comes_to(16, False, pod=second)
    served.send(removed(*HASHES[1:]), pod=first)
    found = post(served, "/query", model_name="m", token_ids=PROMPT)["instances"]
    assert {worker: (each["gpu"], each["cpu"], each["disk"]) for worker, each in found.items()} == {
        "1": (4, 4, 16),
        "2": (0, 0, 16),
        "3": (0, 0, 16),
    }
    assert len(served.scorer.http.get("/workers").json()) == 3
    assert post(served, "/score_completions", **BODY) == {first: 2.5, second: 2, new: 2}
    assert post(served, "/v1/route", **BODY)["pod"] == first
    assert [row["ends_at"] for row in post(served, "/v1/explain", **BODY)["pods"]] == [16] * 3
