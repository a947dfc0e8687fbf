"""Pods that can be picked before their first event, and after they were away, on both stores."""

import secrets
from contextlib import closing

import pytest

from kvindex.app.tools.publisher import Publisher
from kvindex.indexer.ingest import liveness
from tests.support.engine import ReplayingPublisher
from tests.support.mock_engines import MockVllm
from tests.support.ports import free_endpoint
from tests.support.routed_fleet import PODS, A, Fleet, new_prompt
from tests.support.service import ThreadService, wait_for
from tests.support.wire import stored


@pytest.fixture(params=["memory", "valkey"])
def store(request):
    return request.getfixturevalue("valkey") if request.param == "valkey" else None


@pytest.fixture
def serve(own, store):
    """Starts the replica that hears the engines and the one that scores, which on Valkey are two."""

    def start(*flags):
        if not store:
            return (own(ThreadService(*flags)),) * 2
        shared = f"--store={store.url}", f"--store-prefix=t{secrets.token_hex(4)}"
        writer = own(ThreadService(*shared, "--role=ingest", *flags))
        return writer, own(ThreadService(*shared, "--role=score"))

    return start


@pytest.fixture
def engine(own):
    return lambda topic="", kind=Publisher, **options: own(closing(kind(topic, **options)))


@pytest.fixture
def short_grace(monkeypatch):
    monkeypatch.setattr(liveness, "GRACE_SECONDS", 0.3)


def route(service, prompt=None, **fields):
    body = {"token_ids": prompt or new_prompt(64), "hold_seconds": 600, **fields}
    return service.http.post("/v1/route", json=body)


def picks(service, count):
    replies = [route(service).raise_for_status().json() for _ in range(count)]
    return {(reply["pod"], reply["dp_rank"]) for reply in replies}


def names(service):
    return {(row["pod"], row["dp_rank"]) for row in service.pods()}


def test_all_ranks_that_answer_are_picked_and_one_that_does_not_is_not(serve, engine):
    flags = [f"--connect={engine(rank=rank).endpoint},pod=a,model=m,rank={rank}" for rank in (0, 1)]
    writer, scorer = serve(*flags, f"--connect={free_endpoint()},pod=dead,model=m")
    body = {"endpoint": engine().endpoint, "pod": "b", "model": "m"}
    writer.http.post("/v1/pods", json=body).raise_for_status()
    body = {"instance_id": 7, "endpoint": engine().endpoint, "model_name": "m", "block_size": 4, "dp_rank": 2}
    writer.http.post("/register", json=body).raise_for_status()
    expected = {("a", 0), ("a", 1), ("b", 0), ("dynamo/default/7/2", 2)}
    wait_for(lambda: names(scorer) == expected, "the pods to be listed")
    assert picks(scorer, 8) == expected


def test_an_engine_that_is_given_by_its_url_is_picked(serve, own):
    vllm = own(MockVllm())
    _, scorer = serve(f"--engine={vllm.url},group=red")
    (row,) = wait_for(scorer.pods, "the pod to be listed")
    assert row["routing_group"] == "red"
    assert route(scorer, routing_group="red").json()["pod"] == vllm.url.removeprefix("http://")


def test_a_silent_pod_is_not_exact_and_keeps_its_claims_when_it_speaks(serve, engine):
    pod, prompt = engine(), new_prompt(100)
    _, scorer = serve(f"--connect={pod.endpoint},pod=a,model=m")
    pod.wait_for_subscriber()
    scorer.wait_for_pod("a", state="unknown", last_seq=-1)
    scorer.http.post(
        "/v1/claims", json={"pod": "a", "token_ids": prompt, "hold_seconds": 600}
    ).raise_for_status()
    reply = scorer.score(token_ids=prompt)
    assert [(row["claimed_tokens"], row["exact"]) for row in reply["pods"]] == [(96, False)]
    assert [warning["code"] for warning in reply["warnings"]] == ["no_events"]
    scorer.wait_for_pod(
        "a", state="live", restarts=0, last_seq=pod.publish([stored([1], prompt[:16], size=16)])
    )
    (row,) = scorer.score(token_ids=prompt)["pods"]
    assert (row["cached_tokens"], row["claimed_tokens"], row["exact"]) == (16, 80, True)


def test_a_silent_pod_that_had_published_before_turns_partial(serve, engine):
    pod = engine()
    pod.next_seq = 9
    _, scorer = serve(f"--connect={pod.endpoint},pod=a,model=m")
    pod.wait_for_subscriber()
    scorer.wait_for_pod("a", state="unknown")
    scorer.wait_for_pod("a", state="partial", last_seq=pod.publish([]))


def test_a_replay_socket_shows_that_a_pod_is_empty_or_what_it_holds(serve, engine):
    empty, warm, prompt = engine(kind=ReplayingPublisher), engine(kind=ReplayingPublisher), new_prompt(17)
    warm.lose([stored([1], prompt[:16], size=16)])
    pods = {"empty": empty, "warm": warm}
    _, scorer = serve(*(f"--connect={e.endpoint},replay={e.replay},pod={n},model=m" for n, e in pods.items()))
    scorer.wait_for_pod("empty", state="live", last_seq=-1)
    scorer.wait_for_pod("warm", state="live", last_seq=0)
    rows = scorer.score(token_ids=prompt, pods=list(pods))["pods"]
    assert [(row["pod"], row["cached_tokens"], row["exact"]) for row in rows] == [
        ("warm", 16, True),
        ("empty", 0, True),
    ]


def test_ranks_that_were_not_given_are_put_right_by_the_first_events(serve, engine):
    ranks = [engine(rank=rank) for rank in (8, 0)]
    writer, scorer = serve(f"--connect={ranks[0].endpoint},pod=a,model=m")
    scorer.wait_for_pod("a", dp_rank=0)
    writer.http.post("/v1/pods", json={"endpoint": ranks[1].endpoint, "pod": "a", "model": "m"})
    for rank in ranks:
        rank.wait_for_subscriber()
    ranks[0].publish([])
    scorer.wait_for_pod("a", dp_rank=8, state="live")
    scorer.wait_for_pod("a", dp_rank=0, state="unknown")
    scorer.wait_for_pod("a", dp_rank=0, last_seq=ranks[1].publish([]), state="live", doubts=[])


def test_no_name_or_model_is_guessed_for_a_source_that_gives_none(serve, engine):
    named, unnamed = engine(), engine("kv@b@other")
    _, scorer = serve(f"--connect={unnamed.endpoint},pod=b", f"--connect={named.endpoint},pod=a,model=m")
    unnamed.wait_for_subscriber()
    scorer.wait_for_pod("a")
    assert picks(scorer, 4) == {("a", 0)}
    scorer.wait_for_pod("b", model="other", restarts=0, last_seq=unnamed.publish([]))


@pytest.mark.usefixtures("short_grace")
def test_a_silent_pod_goes_down_comes_back_and_can_be_deleted(serve, engine):
    endpoint = free_endpoint()
    pod = engine(bind=endpoint)
    _, scorer = serve(f"--connect={endpoint},pod=a,model=m", f"--connect={engine().endpoint},pod=b,model=m")
    wait_for(lambda: len(scorer.pods()) == 2, "both pods")
    pod.close()
    scorer.wait_for_pod("a", state="down")
    assert picks(scorer, 3) == {("b", 0)}
    assert route(scorer, pods=["a"]).status_code == 503
    engine(bind=endpoint)
    scorer.wait_for_pod("a", state="unknown")
    assert picks(scorer, 1) == {("a", 0)}
    scorer.http.delete("/v1/pods/a").raise_for_status()
    assert picks(scorer, 8) == {("b", 0)}


@pytest.mark.usefixtures("short_grace")
def test_a_forgotten_pod_is_picked_under_its_last_topic_when_it_answers_again(serve, engine):
    endpoint = free_endpoint()
    pod = engine("kv@a@m", bind=endpoint)
    _, scorer = serve(f"--connect={endpoint}", "--forget-seconds=1")
    pod.wait_for_subscriber()
    scorer.wait_for_pod("a", last_seq=pod.publish([]))
    pod.close()
    wait_for(lambda: not scorer.pods(), "the pod to be forgotten")
    engine("kv@a@m", bind=endpoint)
    scorer.wait_for_pod("a", state="unknown")
    assert picks(scorer, 1) == {("a", 0)}


@pytest.mark.usefixtures("short_grace")
def test_an_engine_that_connects_again_after_its_grace_is_picked_as_an_empty_pod(own, store):
    fleet, prompt = Fleet(own, store), new_prompt(65)
    fleet.hold(A, prompt)
    fleet.engines[A].close()
    fleet.second.wait_for_pod(A, state="down")
    assert picks(fleet.second, 6) == {(pod, 0) for pod in PODS[1:]}
    fleet.engines[A] = fleet.first.publisher(f"kv@{A}@m")
    wait_for(lambda: len(fleet.second.wait_for_pod(A)["doubts"]) == 2, "the connection to be noted")
    prompt += new_prompt(32)
    reply = route(fleet.second, prompt).json()
    assert (reply["pod"], reply["cached_tokens"]) == (A, 0)
    assert fleet.credit(prompt) == {A: (0, 96)}
    fleet.hold(A, new_prompt(16))
    fleet.second.wait_for_pod(A, state="live", restarts=1)


@pytest.mark.usefixtures("short_grace")
def test_one_late_connection_does_not_stand_for_two_lost_pods(own):
    fleet = Fleet(own)
    for pod in PODS[:2]:
        fleet.engines[pod].close()
        fleet.second.wait_for_pod(pod, state="down")
    fleet.first.publisher(f"kv@{A}@m")
    fleet.hold(PODS[2], new_prompt(16))
    assert picks(fleet.second, 8) == {(pod, 0) for pod in PODS[2:]}


def test_a_silent_pod_and_its_group_outlive_a_restart_from_a_snapshot(tmp_path, engine):
    flag = f"--snapshot={tmp_path / 'snapshot'}"
    with ThreadService(flag) as service:
        body = {"endpoint": engine().endpoint, "pod": "a", "model": "m", "rank": 3, "group": "red"}
        service.http.post("/v1/pods", json=body).raise_for_status()
        service.wait_for_pod("a")
    with ThreadService(flag) as service:
        service.wait_for_pod("a", dp_rank=3, state="unknown")
        assert route(service, routing_group="red").json()["pod"] == "a"


def test_a_standby_takes_over_silent_pods(own, valkey, engine):
    plain, replaying, prompt = engine(), engine(kind=ReplayingPublisher), new_prompt(17)
    shared = f"--store={valkey.url}", f"--store-prefix=t{secrets.token_hex(4)}"
    flags = (
        "--role=ingest",
        f"--connect={plain.endpoint},pod=a,model=m,group=red",
        f"--connect={replaying.endpoint},replay={replaying.replay},pod=b,model=m",
    )
    scorer, first = own(ThreadService(*shared, "--role=score")), own(ThreadService(*shared, *flags))
    scorer.wait_for_pod("a", state="unknown")
    scorer.wait_for_pod("b", state="live")
    own(ThreadService(*shared, *flags))
    for _ in range(2):
        plain.wait_for_subscriber()
    num_requests = len(replaying.requests)
    first.stop()
    wait_for(lambda: len(replaying.requests) > num_requests, "the standby to ask")
    scorer.wait_for_pod("b", state="live", doubts=[])
    wait_for(lambda: picks(scorer, 2) == {("a", 0), ("b", 0)}, "both to be picked")
    scorer.wait_for_pod("a", state="live", last_seq=plain.publish([stored([1], prompt[:16], size=16)]))
    assert route(scorer, prompt, routing_group="red").json()["cached_tokens"] == 16
