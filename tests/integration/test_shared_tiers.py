"""A shared tier through real sockets: in the service's replies, in snapshots, and across writers."""

import secrets
from contextlib import ExitStack, closing

import msgspec
import pytest

import kvindex
from kvindex.app.tools.publisher import Publisher
from tests.support.commands import kvindex as run
from tests.support.recorders import report_of, stop, wait_for_record
from tests.support.service import Child, ThreadService, wait_for
from tests.support.storage import NAME, TOPIC, deleted, kept, storage_payload
from tests.support.wire import HASHES, PROMPT, blocks, removed, stored

OTHER = stored([90], [1, 2, 3, 4])


@pytest.fixture
def exits():
    with ExitStack() as stack:
        yield stack


def storage(exits):
    """It binds, and numbers from 1."""
    publisher = exits.enter_context(closing(Publisher(TOPIC)))
    publisher.next_seq = 1
    return publisher


def serve(exits, publishers, *flags):
    service = exits.enter_context(ThreadService(*(f"--connect={p.endpoint}" for p in publishers), *flags))
    for publisher in publishers:
        publisher.wait_for_subscriber()
    return service


def wait_for_tiers(service, pod, tiers):
    def row():
        return service.score(token_ids=PROMPT, model="m", pods=[pod])["pods"][0]

    return wait_for(lambda: (found := row())["tiers"] == tiers and found, f"{pod} with {tiers}", 20)


def tiers_of(service):
    return service.http.get("/v1/pods").json().get("shared_tiers", [])


def findings(service):
    return {finding["code"] for finding in service.http.get("/v1/overview").json()["findings"]}


def test_the_service_counts_a_store_and_never_takes_it_for_a_pod(exits):
    first, second = storage(exits), storage(exits)
    service = serve(exits, [first, second])
    service.publisher("kv@a@m").publish([stored()])
    service.publisher("kv@b@m").publish([OTHER])
    first.publish_payload(storage_payload(kept(*HASHES[:2])))
    wait_for_tiers(service, "b", {"shared_storage": 8})
    for publisher, num_blocks in [(second, 3), (first, 4), (second, 3), (second, 4)]:
        publisher.publish_payload(storage_payload(deleted(*HASHES), kept(*HASHES[:num_blocks])))
        wait_for_tiers(service, "b", {"shared_storage": 4 * num_blocks})
    assert [row["pod"] for row in service.pods()] == ["a", "b"]
    assert [(row["pod"], row["state"], row["doubts"]) for row in tiers_of(service)] == [(NAME, "live", [])]
    assert service.metric("kvindex_shared_tier_blocks") == 4
    assert f'pod="{NAME}"' not in service.http.get("/metrics").text
    assert not findings(service)
    scores = service.http.post("/score_completions", json={"token_ids": PROMPT, "model": "m"})
    assert scores.json() == {"a": 4, "b": 2}
    picks = {service.http.post("/v1/route", json={"token_ids": [i] * 9}).json()["pod"] for i in range(8)}
    assert picks == {"a", "b"}

    second.close()
    later = service.publisher("kv@c@m")
    later.publish([OTHER])
    service.wait_for_pod("c")
    later.close()
    service.wait_for_pod("c", state="partial")  # So the earlier loss has been noticed too.
    assert tiers_of(service)[0]["doubts"] == []
    first.close()
    wait_for(lambda: "shared_tier_away" in findings(service), "the finding")
    assert wait_for_tiers(service, "a", {"gpu": 16})["exact"]
    assert service.http.delete(f"/v1/pods/{NAME}").is_success
    wait_for_tiers(service, "b", {})


def test_a_snapshot_keeps_a_store_with_its_unplaced_hashes_and_its_numbers(exits, tmp_path):
    publisher, flag = storage(exits), f"--snapshot={tmp_path / 'index'}"
    service = serve(exits, [publisher], flag)
    service.publisher("kv@a@m").publish([blocks(0, 2)])
    service.publisher("kv@b@m").publish([OTHER])
    publisher.publish_payload(storage_payload(kept(*HASHES)))
    wait_for_tiers(service, "b", {"shared_storage": 8})
    service.stop()
    service = serve(exits, [publisher], flag)
    service.publisher("kv@c@m").publish([stored()])
    wait_for_tiers(service, "b", {"shared_storage": 16})
    publisher.publish_payload(storage_payload(deleted(HASHES[3])))
    wait_for_tiers(service, "b", {"shared_storage": 12})
    assert tiers_of(service)[0]["doubts"] == []


def test_another_writers_ledger_names_the_hashes_also_after_a_takeover(exits, valkey):
    store = f"--store={valkey.url}", f"--store-prefix=test-{secrets.token_hex(4)}"
    publisher = storage(exits)
    first = serve(exits, [publisher], *store)
    namer = serve(exits, [], *store)
    engine = namer.publisher("kv@a@m")
    engine.publish([blocks(0, 2)])
    namer.publisher("kv@b@m").publish([OTHER])
    publisher.publish_payload(storage_payload(kept(*HASHES[:3])))
    wait_for_tiers(first, "b", {"shared_storage": 8})
    second = serve(exits, [publisher], *store)
    first.stop()
    engine.publish([blocks(2, 4), removed(*HASHES)])
    wait_for_tiers(second, "b", {"shared_storage": 12})
    publisher.publish_payload(storage_payload(kept(HASHES[3])))
    wait_for_tiers(namer, "a", {"shared_storage": 16})
    wait_for(lambda: tiers_of(namer)[0]["doubts"] == [], "the tier to be whole")


def test_the_library_counts_a_store():
    index = kvindex.Index()
    index.apply(TOPIC, 1, storage_payload(kept(*HASHES)))
    index.apply("kv@a@m", 0, msgspec.msgpack.encode([1.0, [stored(), removed(*HASHES)]]))
    assert [row.tiers for row in index.score(PROMPT).pods] == [{"shared_storage": 16}]
    assert [[row.pod for row in rows] for rows in (index.pods(), index.shared_tiers())] == [["a"], [NAME]]


def test_a_recording_of_two_publishers_replays_plain_and_anonymized(exits, tmp_path):
    path, hidden = tmp_path / "fleet.jsonl", tmp_path / "hidden.jsonl"
    stores, engine = [storage(exits), storage(exits)], exits.enter_context(closing(Publisher("kv@a@m")))
    flags = [f"--connect={each.endpoint}" for each in (engine, *stores)]
    recorder = exits.enter_context(Child("record", *flags, f"--out={path}"))
    for each in (engine, *stores):
        each.wait_for_subscriber()
    engine.publish([stored()])
    wait_for_record(path, topic="kv@a@m")
    for i, block in enumerate(HASHES):
        stores[i % 2].publish_payload(storage_payload(kept(block, 777), deleted(777)))
    assert stop(recorder) == 0
    assert run("record", "--anonymize", f"--from={path}", f"--out={hidden}").returncode == 0
    for report in (report_of(path), report_of(hidden)):
        (pod,), (tier,) = report["pods"], report["shared_tiers"]
        assert (pod["pod"], tier["blocks"], tier["gaps"], tier["rejected"]) == (
            "a",
            {"shared_storage": 4},
            0,
            0,
        )
