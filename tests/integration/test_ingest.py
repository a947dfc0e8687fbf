"""Lost messages, restarts and deaths, with real sockets, on both backends."""

import secrets
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import msgspec
import psutil
import pytest
import zmq

from kvindex.app.tools.publisher import Publisher
from tests.support.engine import ReplayingPublisher
from tests.support.ports import free_port
from tests.support.proxy import Proxy
from tests.support.service import RunningService, ThreadService, wait_for
from tests.support.wire import CLEARED, PROMPT, blocks, removed, stored

BIG = 2**40
"""Added to engine hashes that only one pod has."""


@pytest.fixture(params=["memory", "valkey"])
def serve(request, own):
    store = []
    if request.param == "valkey":
        store = [f"--store={request.getfixturevalue('valkey').url}", f"--store-prefix={secrets.token_hex(4)}"]
    return lambda *flags, kind=ThreadService: own(kind(*store, *flags))


@pytest.fixture
def engine(own):
    return lambda topic="kv@a@m", **options: own(closing(ReplayingPublisher(topic, **options)))


def row(service, pod="a", tokens=PROMPT):
    (found,) = service.score(token_ids=tokens, pods=[pod])["pods"]
    return found["cached_tokens"], found["state"], found["exact"]


def outwait_the_grace(service, engine):
    """Returns once a connection that is lost now has made its pod `down`, as any earlier loss would have."""
    witness = engine("kv@witness@m")
    service.http.post("/v1/pods", json={"endpoint": witness.endpoint}).raise_for_status()
    witness.wait_for_subscriber()
    service.wait_for_pod("witness", last_seq=witness.publish([]))
    witness.close()
    service.wait_for_pod("witness", state="down")
    service.http.delete("/v1/pods/witness").raise_for_status()
    wait_for(lambda: all(pod["pod"] != "witness" for pod in service.pods()), "the witness to go")


def restart(engine, old, **options):
    old.close()

    def start():
        try:
            return engine(old.topic, bind=old.endpoint, replay=old.replay, **options)
        except zmq.ZMQError:  # A socket's port is freed a moment after it is closed.
            return None

    return wait_for(start, "the ports", pause=0.05)


@pytest.mark.parametrize(
    ("has_replay", "lost"), [(False, 0), (False, 2), (True, 0), (True, 2), (True, 5), (True, 9)]
)
def test_a_restart_drops_old_blocks_even_if_its_first_messages_are_lost(serve, engine, has_replay, lost):
    old = engine()
    service = serve(old.flag if has_replay else f"--connect={old.endpoint}")
    old.wait_for_subscriber()
    for events in ([stored()], [], [], [], []):
        service.wait_for_pod("a", last_seq=old.publish(events))
    new = restart(engine, old)
    for _ in range(lost):
        new.lose([])
    new.wait_for_subscriber()
    is_whole = has_replay or not lost
    state = "live" if is_whole else "partial"
    service.wait_for_pod("a", last_seq=new.publish([blocks(0, 1)]), restarts=1, state=state)
    assert row(service) == (4, state, is_whole)


def test_an_engine_that_restarts_and_stays_idle_loses_its_blocks(serve, engine):
    old = engine()
    old.lose([stored()])
    service = serve(old.flag)
    service.wait_for_pod("a", last_seq=0, state="live")
    restart(engine, old)
    service.wait_for_pod("a", restarts=1, state="live")
    assert row(service) == (0, "live", True)


@pytest.mark.parametrize("sends_topic", [True, False])
def test_a_jump_is_filled_by_replay_and_so_is_a_lost_last_message(serve, engine, sends_topic):
    a = engine(sends_topic=sends_topic)
    service = serve(a.flag)
    a.wait_for_subscriber()
    service.wait_for_pod("a", last_seq=a.publish([blocks(0, 1)]))
    a.lose([blocks(1, 3)])
    service.wait_for_pod("a", last_seq=a.publish([blocks(3, 4)]), state="live", gaps=0)
    assert row(service) == (16, "live", True)
    service.wait_for_pod("a", last_seq=a.lose([removed(14)]), state="live", gaps=0)
    assert row(service) == (12, "live", True)
    assert service.metric("kvindex_stream_replayed_total") >= 2


def test_a_jump_past_the_engines_buffer_is_admitted(serve, engine):
    a = engine(buffer_steps=2)
    service = serve(a.flag)
    a.wait_for_subscriber()
    service.wait_for_pod("a", last_seq=a.publish([blocks(0, 1)]))
    for events in ([], [], [blocks(1, 2)]):
        a.lose(events)
    service.wait_for_pod("a", last_seq=a.publish([blocks(2, 3)]), gaps=1)
    assert row(service) == (12, "partial", False)


def test_a_silent_replay_socket_holds_up_no_other_stream_and_its_own_only_briefly(serve, engine):
    a, b = engine(), engine("kv@b@m")
    a.answers = False
    service = serve(a.flag, b.flag)
    for each in (a, b):
        each.wait_for_subscriber()
    service.wait_for_pod("a", last_seq=a.publish([blocks(0, 1)]))
    a.lose([])
    a.publish([blocks(1, 2)])
    service.wait_for_pod("a", state="partial", last_seq=0)
    service.wait_for_pod("b", last_seq=b.publish([stored()]))
    assert row(service) == (4, "partial", False)
    service.wait_for_pod("a", last_seq=2, gaps=1)
    assert row(service) == (8, "partial", False)
    assert service.metric("kvindex_stream_failed_replays_total") > 0


def test_a_replay_that_is_cut_short_is_resumed_and_held_messages_are_bounded(serve, engine):
    a, prompt = engine(), list(range(4 * 60 + 1))
    a.most_batches = 5

    def block(i):
        return [stored([i + 1], prompt[4 * i : 4 * i + 4], parent=i or None)]

    for i in range(30):
        a.lose(block(i))
    service = serve(a.flag, "--max-held-bytes=5000")
    a.wait_for_subscriber()
    for i in range(30, 60):
        a.publish(block(i))

    def is_ready():
        reply = service.http.get("/readyz")
        assert reply.is_success or reply.json()["error"]["code"] == "not_ready"
        return reply.is_success

    wait_for(is_ready, "the replay to end")
    assert a.requests[-1] >= 28
    service.wait_for_pod("a", last_seq=59, state="live")
    assert (row(service, tokens=prompt), a.requests[:2]) == ((240, "live", True), [0, 4])
    assert service.metric("kvindex_stream_dropped_total") > 0


@pytest.mark.parametrize(("sends_topic", "names"), [(True, ""), (False, ",pod=a,model=m")])
def test_a_late_start_beside_an_idle_engine_asks_for_replay_at_once(serve, engine, sends_topic, names):
    a = engine(sends_topic=sends_topic, rank=3)
    a.lose([stored()])
    service = serve(a.flag + names)
    service.wait_for_pod("a", dp_rank=3, last_seq=0, state="live")
    assert row(service) == (16, "live", True)


def test_a_stream_replayed_without_a_topic_is_renamed_by_its_first_live_message(serve, engine):
    a = engine(sends_topic=False)
    a.lose([stored()])
    service = serve(a.flag)
    service.wait_for_pod(a.endpoint.removeprefix("tcp://"), model="default", last_seq=0)
    a.wait_for_subscriber()
    service.wait_for_pod("a", last_seq=a.publish([removed(14)]), state="live")
    assert wait_for(lambda: len(service.pods()) == 1, "the first name to go")
    assert row(service) == (12, "live", True)


def test_an_engine_that_connects_to_us_is_replayed_at_its_own_host(serve, engine):
    port = free_port()
    service = serve(f"--replay-port={port - 1}")
    a = engine(connect=service.endpoint, replay=f"tcp://127.0.0.1:{port}", rank=1)
    a.lose([blocks(0, 2)])
    a.wait_for_subscriber()
    service.wait_for_pod("a", last_seq=a.publish([blocks(2, 4)]), state="live")
    assert row(service) == (16, "live", True)


def test_a_replay_without_a_topic_belongs_to_the_model_that_the_engine_has_restarted_with(serve, engine):
    port = free_port()
    service = serve(f"--replay-port={port}")
    old = engine("kv@a@old", connect=service.endpoint, replay=f"tcp://127.0.0.1:{port}", sends_topic=False)
    old.wait_for_subscriber()
    service.wait_for_pod("a", last_seq=old.publish([]), state="live")
    old.topic, old.next_seq = "kv@a@new", 0
    old.buffer.clear()
    old.lose([blocks(0, 2)])
    pod = service.wait_for_pod("a", last_seq=old.publish([blocks(2, 4)]), state="live")
    assert (pod["model"], pod["restarts"], pod["blocks"]) == ("new", 1, {"gpu": 4})


def test_orphans_under_a_resident_prompt_are_healed_by_a_peer_or_a_full_report(serve):
    service = serve()
    late, alone, peer = (service.publisher(f"kv@{pod}@m") for pod in ("late", "alone", "peer"))
    late.next_seq = alone.next_seq = 500
    late.publish([blocks(2, 4)])
    alone.publish([stored([BIG + 3, BIG + 4], PROMPT[8:16], parent=BIG + 2)])
    for pod in ("late", "alone"):
        service.wait_for_pod(pod, state="partial", orphans=2)
        assert row(service, pod) == (0, "partial", False)
    peer.publish([blocks(0, 2)])
    service.wait_for_pod("late", orphans=0)
    alone.publish([stored([BIG + 1, BIG + 2, BIG + 3])])
    service.wait_for_pod("alone", orphans=0)
    assert row(service, "late") == row(service, "alone") == (16, "partial", False)
    service.wait_for_pod("late", last_seq=late.publish([CLEARED]), state="live")


def test_a_stream_renamed_in_the_midst_of_its_first_replay_starts_over(serve, engine):
    a = engine(sends_topic=False)
    a.most_batches = 5
    for events in ([stored()], *[[]] * 30):
        a.lose(events)
    service = serve(a.flag)
    wait_for(service.pods, "the first part")
    a.wait_for_subscriber()
    service.wait_for_pod("a", last_seq=a.publish([]), state="live")
    assert row(service) == (16, "live", True)


def test_an_engine_whose_clock_is_set_back_is_still_followed(serve, engine):
    a = engine()
    a.lose([stored()])
    service = serve(a.flag)
    a.wait_for_subscriber()
    service.wait_for_pod("a", last_seq=0, state="live")
    a.publish_payload(msgspec.msgpack.encode([time.time() - 30, [removed(14)], 0]))
    while row(service) != (12, "live", True):
        assert a.publish_payload(msgspec.msgpack.encode([time.time() - 30, [], 0])) < 200
        time.sleep(0.05)


@pytest.mark.parametrize("direction", ["bind", "connect"])
@pytest.mark.slow
def test_a_backlog_during_a_slow_start_costs_no_message_and_no_connection(own, direction):
    endpoint = f"tcp://127.0.0.1:{free_port()}"
    a = own(closing(Publisher("kv@a@m", **{direction: endpoint})))
    silent_peer = own(socket.create_server(("127.0.0.1", 0)))
    flags = f"--snapshot-peer=http://127.0.0.1:{silent_peer.getsockname()[1]}", "--max-held-bytes=9000000"
    with ThreadPoolExecutor() as pool:
        starting = pool.submit(
            ThreadService, f"--{'connect' if direction == 'bind' else 'zmq-bind'}={endpoint}", *flags
        )
        a.wait_for_subscriber()
        for events in ([stored()], *[[]] * 4000):
            seq = a.publish(events)
        service = own(starting.result())
    service.wait_for_pod("a", last_seq=seq, state="live", gaps=0)
    assert row(service) == (16, "live", True)


def test_a_silent_neighbour_does_not_keep_a_dead_engine_alive(serve, set_timing):
    set_timing(grace=0.3)
    service = serve()
    service.publisher("kv@idle@m")
    dying = service.publisher("kv@a@m")
    service.wait_for_pod("a", last_seq=dying.publish([stored()]))
    time.sleep(0.1)  # A connection that opens just before another closes may be its successor.
    dying.close()
    assert service.wait_for_pod("a", state="down")["blocks"] == {"gpu": 4}


def test_a_pod_that_takes_over_an_address_outlasts_the_one_that_had_it(serve, engine):
    service, old = serve("--forget-seconds=0.5"), engine()
    service.http.post("/v1/pods", json={"endpoint": old.endpoint}).raise_for_status()
    old.wait_for_subscriber()
    service.wait_for_pod("a", last_seq=old.publish([stored()]))
    old.topic = "kv@b@m"
    new = restart(engine, old)
    new.wait_for_subscriber()
    new.publish([stored()])
    wait_for(
        lambda: [pod["pod"] for pod in service.pods()] == ["b"], "the old pod to be forgotten", pause=0.05
    )
    assert service.wait_for_pod("b", last_seq=new.publish([]))["state"] == "live"


def test_an_added_engine_is_dialled_until_it_is_deleted(serve, engine):
    service, old = serve("--forget-seconds=0.3"), engine()
    service.http.post("/v1/pods", json={"endpoint": old.endpoint}).raise_for_status()

    def come_and_go(publisher):
        publisher.wait_for_subscriber()
        service.wait_for_pod("a", last_seq=publisher.publish([stored()]))
        publisher.close()
        wait_for(lambda: service.pods() == [], "the pod to be forgotten", pause=0.05)

    come_and_go(old)
    come_and_go(restart(engine, old))
    assert service.http.delete("/v1/pods/a").status_code == 200
    assert service.http.delete("/v1/pods/a").status_code == 404


def test_an_idle_engine_that_is_given_another_name_stays_live(serve, engine, set_timing):
    set_timing(grace=0.3)
    service, a = serve(), engine()
    a.lose([stored()])
    for pod in "ab":
        service.http.post(
            "/v1/pods", json={"endpoint": a.endpoint, "replay": a.replay, "pod": pod}
        ).raise_for_status()
        service.wait_for_pod(pod, last_seq=0, state="live")
    outwait_the_grace(service, engine)
    assert [(pod["pod"], pod["state"]) for pod in service.pods()] == [("b", "live")]


ENGINE = """
import sys, time
from kvindex.app.tools.publisher import Publisher
from tests.support.wire import stored
engine = Publisher(f"kv@{sys.argv[1]}@m", **{sys.argv[2]: sys.argv[3]})
engine.wait_for_subscriber()
engine.publish([stored()])
time.sleep(120)
"""


@pytest.fixture
def engine_process(request):
    def start(pod, side, endpoint):
        process = subprocess.Popen([sys.executable, "-c", ENGINE, pod, side, endpoint])
        request.addfinalizer(lambda: (process.kill(), process.wait()))
        return process

    return start


@pytest.mark.slow
def test_a_dead_engine_is_down_in_either_direction_and_an_idle_one_stays_live(serve, engine_process):
    ports = {fate: f"tcp://127.0.0.1:{free_port()}" for fate in ("killed", "frozen", "idle")}
    service = serve(*(f"--connect={endpoint}" for endpoint in ports.values()), "--forget-seconds=9")
    engines = {}
    for fate, endpoint in ports.items():
        for side, at in (("bind", endpoint), ("connect", service.endpoint)):
            engines[f"{fate}-{side}"] = engine_process(f"{fate}-{side}", side, at)
    for pod in engines:
        service.wait_for_pod(pod, last_seq=0, state="live")
    dead = [pod for pod in engines if not pod.startswith("idle")]
    for pod in dead:
        engines[pod].send_signal(signal.SIGKILL if pod.startswith("killed") else signal.SIGSTOP)
    for pod in dead:
        service.wait_for_pod(pod, state="down")
        assert row(service, pod) == (0, "down", False)
    assert "pod_down" in [warning["code"] for warning in service.score(token_ids=PROMPT)["warnings"]]
    wait_for(lambda: len(service.pods()) == 2, "the dead to be forgotten", pause=0.1)
    assert row(service, "idle-bind") == row(service, "idle-connect") == (16, "live", True)
    assert wait_for(lambda: service.metric("kvindex_entries") == 8, "the sweep")


@pytest.mark.slow
def test_a_frozen_engine_is_down_within_the_stated_time(service, engine_process):
    def seconds_until_down(pod):
        process = engine_process(pod, "connect", service.endpoint)
        service.wait_for_pod(pod, last_seq=0, state="live")
        process.send_signal(signal.SIGSTOP)
        frozen = time.monotonic()
        service.wait_for_pod(pod, state="down")
        return time.monotonic() - frozen

    # A busy machine can only add to the time, so one attempt within it is proof.
    assert any(seconds_until_down(pod) < 10 for pod in "abc")


@pytest.mark.parametrize("direction", ["we connect", "it connects"])
def test_a_brief_disconnect_loses_nothing(serve, engine, own, direction):
    port = free_port()
    if direction == "we connect":
        a = engine()
        proxy = own(closing(Proxy(a.endpoint)))
        service = serve(f"--connect={proxy.endpoint},replay={a.replay}")
    else:
        service = serve(f"--replay-port={port}")
        proxy = own(closing(Proxy(service.endpoint)))
        a = engine(connect=proxy.endpoint, replay=f"tcp://127.0.0.1:{port}")
    a.wait_for_subscriber()
    service.wait_for_pod("a", last_seq=a.publish([stored()]), state="live")
    proxy.cut()
    service.wait_for_pod("a", state="partial")
    assert row(service) == (16, "partial", False)
    a.lose([removed(14)])
    proxy.mend()
    service.wait_for_pod("a", last_seq=1, state="live", gaps=0, restarts=0)
    outwait_the_grace(service, engine)
    assert row(service) == (12, "live", True)


def test_pods_are_followed_and_forgotten_by_hand(serve, engine):
    service, ranks = serve(), [engine("", rank=rank) for rank in (0, 1)]
    for each in ranks:
        each.lose([stored()])
        body = {"endpoint": each.endpoint, "replay": each.replay, "pod": "ns/a:80", "model": "m"}
        for _ in range(2):
            assert service.http.post("/v1/pods", json=body).json() == body | {"rank": 0, "group": None}
        service.wait_for_pod("ns/a:80", dp_rank=each.rank, last_seq=0, state="live")
    assert service.http.delete("/v1/pods/ns/a:80").status_code == 200
    assert (service.pods(), service.score(token_ids=PROMPT)["pods"]) == ([], [])
    assert service.http.delete("/v1/pods/ns/a:80").json()["error"]["code"] == "not_found"
    for each in ranks:
        while each.socket.recv() != b"\0":  # It is unsubscribed from.
            pass
    service.http.post("/v1/pods", json=body).raise_for_status()
    assert service.wait_for_pod("ns/a:80", last_seq=0, state="live")["blocks"] == {"gpu": 4}


@pytest.mark.slow
def test_memory_follows_live_blocks_as_prompts_and_pods_come_and_go(serve):
    service, sizes = serve(kind=RunningService), []
    for turn in range(12):
        with closing(Publisher(f"kv@pod-{turn}@m", connect=service.endpoint)) as pod:
            pod.wait_for_subscriber()
            for batch in range(20):
                hashes = range(5000 * batch, 5000 * batch + 5000)
                evicted = removed(*range(max(0, hashes[0] - 5000), hashes[0]))
                seq = pod.publish([evicted, stored(hashes, [turn, batch] * 2500, size=1)])
            assert service.wait_for_pod(f"pod-{turn}", last_seq=seq)["blocks"] == {"gpu": 5000}
        service.http.delete(f"/v1/pods/pod-{turn}").raise_for_status()
        sizes.append(psutil.Process(service.process.pid).memory_info().rss)
    wait_for(lambda: service.metric("kvindex_entries") == 0, "the sweep")
    assert "pod-" not in service.http.get("/metrics").text
    assert sizes[-1] - max(sizes[:4]) < 8 * 2**20
