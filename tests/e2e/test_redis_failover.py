"""Replicas and servers that die, pause, fail over and reshard under traffic."""

import signal
import time
from collections import Counter
from contextlib import closing
from functools import partial

import msgspec
import pytest
from redis.crc import key_slot

from kvindex.app.tools.publisher import Publisher
from kvindex.indexer.backends.redis.schema import KeyNames
from tests.support.engine import ReplayingPublisher
from tests.support.ports import free_endpoint
from tests.support.proxy import Proxy
from tests.support.redis_servers import Cluster, Sentinels, Server
from tests.support.service import RunningService, wait_for
from tests.support.traffic import Traffic
from tests.support.wire import PROMPT, blocks, removed, stored

NAMES = KeyNames("kvindex")


@pytest.fixture
def traffic(own):
    return own(closing(Traffic()))


@pytest.fixture
def replica(own):
    def start(store, role, *flags, traffic=None):
        sources = traffic.flags if traffic else []
        service = own(
            RunningService(f"--store={store.url}", f"--role={role}", "--lease-seconds=1", *sources, *flags)
        )
        if traffic:
            traffic.wait_for_subscriber()
        return service

    return start


def streams_by_writer(scorer):
    return Counter(pod["writer"] and int(pod["writer"].rpartition(":")[2]) for pod in scorer.pods())


def status_of(service, path="/readyz"):
    return service.http.get(path).status_code


def start_two_writers(store, replica, traffic):
    writers = [replica(store, "ingest", traffic=traffic) for _ in range(2)]
    scorer = replica(store, "score")
    traffic.serve(30)
    wait_for(lambda: sorted(streams_by_writer(scorer).values()) == [1, 2], "the writers to share the streams")
    traffic.serve(30)  # Only once a new writer has written is the handover complete.
    traffic.assert_matched_by(scorer)
    return *writers, scorer


def test_a_standby_takes_over_from_a_killed_writer(own, replica, traffic):
    first, second, scorer = start_two_writers(own(Server()), replica, traffic)
    with traffic.running():
        first.process.kill()
        wait_for(lambda: streams_by_writer(scorer) == {second.process.pid: 3}, "the takeover")
    traffic.assert_matched_by(scorer)


def test_a_writer_paused_past_its_lease_cannot_overwrite_its_successor(own, replica, traffic):
    first, second, scorer = start_two_writers(own(Server()), replica, traffic)
    with traffic.running():
        first.process.send_signal(signal.SIGSTOP)
        wait_for(lambda: streams_by_writer(scorer) == {second.process.pid: 3}, "the takeover")
    traffic.assert_matched_by(scorer)
    seqs = [pod["last_seq"] for pod in scorer.pods()]
    first.process.send_signal(signal.SIGCONT)
    while "no longer written" not in first.log:
        assert [pod["last_seq"] for pod in scorer.pods()] == seqs
    traffic.assert_matched_by(scorer)
    with traffic.running():
        wait_for(lambda: len(streams_by_writer(scorer)) == 2, "the woken writer to get its share")
    traffic.assert_matched_by(scorer)


def test_a_standby_that_has_lost_the_engine_leaves_its_stream_to_a_busier_writer(own, replica):
    store, engine = own(Server()), own(closing(Publisher("kv@a@m", bind=free_endpoint())))
    writer = replica(store, "all", f"--connect={engine.endpoint}", "--lease-seconds=5")
    engine.wait_for_subscriber()
    writer.wait_for_pod("a", last_seq=engine.publish([]))
    link = own(closing(Proxy(engine.endpoint)))
    standby = replica(store, "all", f"--connect={link.endpoint}", "--lease-seconds=5")
    engine.wait_for_subscriber()
    standby.wait_for_pod("a", last_seq=engine.publish([stored()]))
    time.sleep(1)
    link.cut()
    standby.wait_for_pod("b", last_seq=writer.publisher("kv@b@m").publish([]))
    time.sleep(2)  # In this time a standby that hears the engine would even the load.
    assert streams_by_writer(standby) == {writer.process.pid: 2}

    engine.publish([removed(14)])
    link.mend()
    engine.wait_for_subscriber()
    last_seq = engine.publish([])
    wait_for(lambda: len(streams_by_writer(standby)) == 2, "the standby to get its share")
    standby.wait_for_pod("a", last_seq=last_seq, state="live", gaps=0)
    assert standby.score(token_ids=PROMPT)["pods"][0]["cached_tokens"] == 12


def test_with_no_writer_scores_say_so_and_a_new_one_resumes(own, replica, traffic):
    store = own(Server())
    writer, scorer = replica(store, "ingest", traffic=traffic), replica(store, "score")
    traffic.serve(200)
    traffic.assert_matched_by(scorer)
    writer.process.kill()
    wait_for(lambda: "no_writer" in str(scorer.score(token_ids=PROMPT)["warnings"]), "the lease to run out")
    reply = scorer.score(token_ids=traffic.prompts[-1])
    assert [warning["code"] for warning in reply["warnings"]] == ["no_writer"]
    assert {(row["state"], row["exact"], row["cached_tokens"] > 0) for row in reply["pods"]} == {
        ("partial", False, True)
    }
    assert {pod["state"] for pod in scorer.pods()} == {"partial"}

    successor = replica(store, "ingest", traffic=traffic)
    wait_for(lambda: streams_by_writer(scorer) == {successor.process.pid: 3}, "the takeover of idle streams")
    traffic.serve(100)
    traffic.assert_matched_by(scorer)
    assert successor.metric("kvindex_store_rewrites_total") == 0


def test_the_replica_that_an_engine_moves_to_takes_its_lease(own, replica):
    store = own(Server())
    first, second = replica(store, "all"), replica(store, "all")
    before = first.publisher("kv@a@m")
    before.publish([stored()])
    second.wait_for_pod("a", last_seq=0)
    after = second.publisher("kv@a@m")
    after.next_seq = 1
    after.publish([removed(14)])
    first.wait_for_pod("a", last_seq=1, state="live")
    assert first.score(token_ids=PROMPT)["pods"][0]["cached_tokens"] == 12


def test_a_server_that_restarts_empty_is_refilled_and_never_answered_from(own, replica, traffic):
    store = own(Server())
    first, _, scorer = start_two_writers(store, replica, traffic)
    quiet = first.publisher("kv@quiet@other")
    quiet.publish([stored()])
    scorer.wait_for_pod("quiet")
    traffic.reference.apply(quiet.topic, 0, _payload([stored()]))

    def ask():
        reply = scorer.http.post("/v1/score", json={"model": "other", "token_ids": PROMPT})
        assert reply.status_code == 503 or reply.json()["pods"][0]["cached_tokens"] == 16
        return reply

    with traffic.running():
        store.kill()
        assert ask().json()["error"]["code"] == "store_unavailable"
        assert (status_of(scorer), status_of(first), status_of(scorer, "/healthz")) == (503, 503, 200)
        assert first.metric("kvindex_store_up") == 0
        time.sleep(1.5)  # The outage outlasts the leases.
        store.start()
        wait_for(lambda: ask().status_code == 200, "the refill")
    traffic.assert_matched_by(scorer)
    assert (status_of(scorer), status_of(first), scorer.metric("kvindex_store_up")) == (200, 200, 1)


def _payload(events):
    return msgspec.msgpack.encode([0.0, events, 0])


def test_a_store_that_is_away_at_the_start_is_waited_for(own, replica, traffic):
    store = own(Server())
    store.kill()
    service = replica(store, "all", traffic=traffic)
    traffic.serve(200)
    assert (status_of(service), service.http.post("/v1/score", json={"token_ids": [1]}).status_code) == (
        503,
        503,
    )
    store.start()
    traffic.assert_matched_by(service)


def test_a_server_that_comes_back_with_old_data_is_brought_level(own, replica, traffic):
    store = own(Server())
    service = replica(store, "all", traffic=traffic)
    with traffic.running():
        store.ask("SAVE")
    traffic.assert_matched_by(service)
    store.kill()
    store.start()
    traffic.assert_matched_by(service)
    assert service.metric("kvindex_store_rewrites_total") == 3


@pytest.mark.parametrize("how", ["killed", "asked"])
def test_a_sentinel_failover(own, replica, traffic, how):
    store = own(Sentinels())
    _, _, scorer = start_two_writers(store, replica, traffic)
    with traffic.running():
        if how == "killed":
            store.master.kill()
        else:
            store.sentinels[0].ask("SENTINEL", "FAILOVER", "kv")
        for sentinel in store.sentinels:
            wait_for(partial(_names_master, sentinel, store.replica), "the failover", pause=0.05)
        store.sentinels[0].kill()
    traffic.assert_matched_by(scorer)
    store.master.kill()
    traffic.serve(20)
    traffic.assert_matched_by(scorer)


def _names_master(sentinel, server):
    return int(sentinel.ask("SENTINEL", "GET-MASTER-ADDR-BY-NAME", "kv")[1]) == server.port


def test_a_cluster_reshard(own, replica, traffic):
    store = own(Cluster())
    first, second, scorer = start_two_writers(store, replica, traffic)
    held = [list(node.client.scan_iter()) for node in store.nodes]
    assert [sum(key in NAMES.shards for key in keys) for keys in held] in (
        [6, 5, 5],
        [5, 6, 5],
        [5, 5, 6],
        [6, 4, 6],
    )
    with traffic.running():
        for i, keys in enumerate(held):
            for key in {key_slot(key): key for key in keys}.values():
                store.move(key, store.nodes[i], store.nodes[i - 1])
                scorer.score(token_ids=PROMPT)
    traffic.assert_matched_by(scorer)
    assert "scores are refused" not in scorer.log + first.log + second.log


def test_a_cluster_node_that_restarts_empty(own, replica, traffic):
    store = own(Cluster())
    _, _, scorer = start_two_writers(store, replica, traffic)
    for node in store.nodes[:2]:
        with traffic.running():
            node.kill()
            assert scorer.http.post("/v1/score", json={"token_ids": PROMPT}).status_code == 503
            node.start()
        traffic.assert_matched_by(scorer)


def test_an_ingest_replica_does_not_score_and_a_scorer_names_what_is_missing(own, replica):
    store = own(Server())
    scorer = replica(store, "score")
    assert [warning["code"] for warning in scorer.score(token_ids=PROMPT)["warnings"]] == [
        "no_events",
        "no_writer",
    ]
    writer = replica(store, "ingest")
    assert writer.http.post("/v1/score", json={"token_ids": PROMPT}).json()["error"]["code"] == "wrong_role"
    writer.publisher("wrong topic").publish([stored()])
    wait_for(lambda: "topic" in scorer.score(token_ids=PROMPT)["warnings"][0]["message"], "the hint")


def test_a_scorer_knows_a_new_model_and_adapter_in_its_very_next_reply(own, replica):
    store = own(Server())
    writer, scorer = replica(store, "ingest"), replica(store, "score")
    for i in range(5):
        writer.publisher(f"kv@pod-{i}@m{i}").publish(
            [blocks(0, 2, lora_name=f"l{i}", extra_keys=[[f"l{i}"]] * 2)]
        )
        writer.wait_for_pod(f"pod-{i}")
        assert scorer.score(model=f"l{i}", token_ids=PROMPT)["pods"][0]["cached_tokens"] == 8


def test_a_standby_asks_for_no_replay_and_invents_no_pod(own, replica):
    store, engine = own(Server()), own(closing(ReplayingPublisher("kv@a@m", sends_topic=False)))
    owner = replica(store, "all", engine.flag)
    engine.wait_for_subscriber()
    owner.wait_for_pod("a", last_seq=[engine.publish([stored()]) for _ in range(3)][-1], state="live")
    standby = replica(store, "all", engine.flag)
    engine.wait_for_subscriber()
    wait_for(lambda: status_of(standby) == 200, "the standby to settle")
    engine.requests.clear()
    for _ in range(3):  # A replica that applied these would ask for the messages before them.
        standby.wait_for_pod("a", last_seq=engine.publish([stored()]), state="live")
    assert [pod["pod"] for pod in standby.pods()] == ["a"]
    assert 0 not in engine.requests


def test_a_pod_that_nobody_takes_over_is_forgotten(own, replica):
    store = own(Server())
    first, second = replica(store, "all"), replica(store, "all", "--forget-seconds=1")
    second.wait_for_pod("a", last_seq=first.publisher("kv@a@m").publish([stored()]))
    first.process.kill()
    assert wait_for(lambda: not second.pods(), "the pod to be forgotten", pause=0.1)


def test_a_standby_goes_on_dialling_an_added_engine_that_its_writer_forgets(own, replica):
    store, engine = own(Server()), own(closing(ReplayingPublisher("kv@a@m")))
    writer = replica(store, "all", f"--connect={engine.endpoint}", "--forget-seconds=0.3")
    engine.wait_for_subscriber()
    writer.wait_for_pod("a", last_seq=engine.publish([stored()]))
    standby = replica(store, "all", "--forget-seconds=10")  # On a busy machine, it may become the writer.
    standby.http.post("/v1/pods", json={"endpoint": engine.endpoint}).raise_for_status()
    engine.wait_for_subscriber()
    standby.wait_for_pod("a", last_seq=engine.publish([]))
    engine.close()
    wait_for(lambda: standby.pods() == [], "the pod to be forgotten", pause=0.1)
    writer.close()
    time.sleep(2)  # Nothing shows that the standby has read the removal.
    again = own(closing(ReplayingPublisher("kv@a@m", bind=engine.endpoint)))
    again.wait_for_subscriber()
    standby.wait_for_pod("a", last_seq=again.publish([stored()]), state="live")
