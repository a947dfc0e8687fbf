"""Replicas of one store act as one: in what they delete, pick and count."""

import json
from contextlib import closing
from uuid import uuid4

import pytest

from kvindex.app.discovery import follower
from kvindex.app.tools.publisher import Publisher
from tests.support.commands import kvindex
from tests.support.mock_engines import MockVllm
from tests.support.proxy import Proxy
from tests.support.recorded import SMOL
from tests.support.redis_servers import Server
from tests.support.service import RunningService, ThreadService, wait_for
from tests.support.wire import PROMPT, stored

RELEASED_ACL = "~kvindex:* +@hash +@connection +evalsha +script|load +exists +unlink +time"
WORKER = {"instance_id": 7, "model_name": "m"}


@pytest.fixture
def replica(own, valkey, set_timing):
    set_timing(store_tick=0.02)
    prefix = f"--store-prefix=replicas-{uuid4().hex}"
    return lambda *flags, url=valkey.url: own(ThreadService(f"--store={url}", prefix, *flags))


@pytest.fixture
def engine(own):
    return lambda pod: own(closing(Publisher(f"kv@{pod}@m")))


def announce(publisher, scorer, pod):
    scorer.wait_for_pod(pod, last_seq=publisher.publish([stored()]), state="live")


def hits(scorer, **body):
    return {row["pod"]: row["cached_tokens"] for row in scorer.score(prompt=PROMPT, **body)["pods"]}


def wait_until_nobody_listens(publisher):
    """An XPUB socket reports only the end of its last subscription."""
    wait_for(lambda: publisher.socket.poll(10) and publisher.socket.recv() == b"\0", "all to hang up", 10)


def register(service, publisher):
    body = WORKER | {"endpoint": publisher.endpoint, "block_size": 4}
    service.http.post("/register", json=body).raise_for_status()


def add(service, publisher):
    service.http.post("/v1/pods", json={"endpoint": publisher.endpoint}).raise_for_status()


@pytest.mark.parametrize("asked", [0, 1, 2], ids=["writer", "standby", "scorer"])
@pytest.mark.parametrize("way", ["connect", "post", "register"])
def test_a_deletion_holds_on_every_replica(replica, engine, way, asked):
    publisher, pod = engine("a"), "dynamo/default/7/0" if way == "register" else "a"
    services = []
    for is_first in (True, False):  # The second has heard no message, so it does not know the pod's name.
        services.append(replica(*[f"--connect={publisher.endpoint}"] * (way == "connect")))
        if way != "connect":
            {"post": add, "register": register}[way](services[-1], publisher)
        publisher.wait_for_subscriber()
        if is_first:
            announce(publisher, services[0], pod)
    services.append(replica("--role=score"))
    if way == "register":
        services[asked].http.post("/unregister", json=WORKER).raise_for_status()
    else:
        services[asked].http.delete(f"/v1/pods/{pod}").raise_for_status()
    assert [service.pods() for service in services] == [[], [], []]
    wait_until_nobody_listens(publisher)
    assert services[1].http.delete(f"/v1/pods/{pod}").status_code == 404


def test_a_pod_that_has_not_spoken_is_deleted_on_every_replica(replica, engine):
    publisher = engine("a")
    writers = [replica(f"--connect={publisher.endpoint},pod=a") for _ in range(2)]
    for _ in writers:
        publisher.wait_for_subscriber()
    writers[0].http.delete("/v1/pods/a").raise_for_status()
    wait_until_nobody_listens(publisher)
    assert writers[1].http.delete("/v1/pods/a").status_code == 404


def test_a_deleted_engine_is_not_followed_again_when_it_is_next_asked(own, replica, monkeypatch):
    monkeypatch.setattr(follower, "REFRESH_SECONDS", 0.05)
    vllm, inquiries, inquire = own(MockVllm()), [], follower.inquire
    monkeypatch.setattr(follower, "inquire", lambda *given: inquiries.append(given) or inquire(*given))
    writers = [replica(f"--engine={vllm.url}") for _ in range(2)]
    for _ in writers:
        vllm.publisher.wait_for_subscriber()
    writers[0].wait_for_pod(vllm.pod, last_seq=vllm.cache(PROMPT))
    writers[0].http.delete(f"/v1/pods/{vllm.pod}").raise_for_status()
    inquiries.clear()
    wait_for(lambda: len(inquiries) > 20, "more inquiries")
    assert [each.http.delete(f"/v1/pods/{vllm.pod}").status_code for each in writers] == [404, 404]


def test_a_worker_can_be_registered_again_at_once_on_another_replica(replica, engine, set_timing):
    publisher, writers = engine("a"), [replica(), replica()]
    for writer in writers:
        register(writer, publisher)
        publisher.wait_for_subscriber()
    announce(publisher, writers[0], "dynamo/default/7/0")
    set_timing(store_tick=0.2)
    writers[0].http.post("/unregister", json=WORKER).raise_for_status()
    register(writers[1], publisher)
    publisher.wait_for_subscriber()
    publisher.next_seq = 0
    announce(publisher, writers[0], "dynamo/default/7/0")
    assert hits(writers[0]) == {"dynamo/default/7/0": 16}


def test_a_replica_that_starts_after_a_deletion_follows_its_flags(replica, engine):
    publisher = engine("a")
    first = replica(f"--connect={publisher.endpoint},pod=a")
    publisher.wait_for_subscriber()
    first.http.delete("/v1/pods/a").raise_for_status()
    replica(f"--connect={publisher.endpoint},pod=a")
    publisher.wait_for_subscriber()
    announce(publisher, first, "a")
    assert hits(first) == {"a": 16}


def test_a_deletion_while_the_store_is_away_changes_nothing(own, replica, engine, valkey):
    publisher, path = engine("a"), own(closing(Proxy(valkey.url)))
    writer = replica(f"--connect={publisher.endpoint}", url=path.endpoint.replace("tcp", "redis"))
    scorer = replica("--role=score")
    publisher.wait_for_subscriber()
    announce(publisher, scorer, "a")
    path.cut()
    assert writer.http.delete("/v1/pods/a").status_code == 503
    path.mend()
    announce(publisher, scorer, "a")
    assert hits(scorer) == {"a": 16}


def test_a_replica_that_was_cut_off_learns_of_a_deletion(own, replica, engine, valkey):
    publisher, path = engine("a"), own(closing(Proxy(valkey.url)))
    replica(f"--connect={publisher.endpoint}", url=path.endpoint.replace("tcp", "redis"))
    scorer = replica("--role=score")
    publisher.wait_for_subscriber()
    announce(publisher, scorer, "a")
    path.cut()
    scorer.http.delete("/v1/pods/a").raise_for_status()
    publisher.publish([stored()])
    path.mend()
    wait_until_nobody_listens(publisher)
    assert scorer.pods() == []


def test_a_pod_that_no_writer_follows_is_picked_only_if_no_other_can_be(replica, engine):
    kept, dropped, scorer = engine("kept"), engine("dropped"), replica("--role=score")
    old = replica(f"--connect={dropped.endpoint}")
    dropped.wait_for_subscriber()
    announce(dropped, scorer, "dropped")
    old.stop()
    replica(f"--connect={kept.endpoint}")
    kept.wait_for_subscriber()
    scorer.wait_for_pod("kept", last_seq=kept.publish([stored([1], [0] * 4)]))

    def pick(prompt, **body):
        return scorer.http.post("/v1/route", json={"prompt": prompt, **body}).raise_for_status().json()["pod"]

    assert {pick(prompt) for prompt in [PROMPT, *([i] * 40 for i in range(1, 20))]} == {"kept"}
    assert pick(PROMPT, pods=["dropped"]) == "dropped"


@pytest.mark.parametrize(
    "config",
    [
        'rename-command SCRIPT ""',
        'rename-command EVAL ""',
        "user default on nopass ~* &* +@all -script",
        f"user default on nopass {RELEASED_ACL}",
    ],
)
def test_scripts_need_only_one_of_eval_and_script_load(own, config):
    service = own(ThreadService(f"--store={own(Server(config)).url}"))
    announce(service.publisher("kv@a@m"), service, "a")
    assert hits(service) == {"a": 16}
    assert service.http.post("/v1/route", json={"prompt": PROMPT}).json()["warnings"] == []
    assert service.http.delete("/v1/pods/a").status_code == 200
    assert [each["role"] for each in overview(service)["replicas"]] == ["all"]


def overview(service):
    return service.http.get("/v1/overview").raise_for_status().json()


def differences(service):
    return [each["message"] for each in overview(service)["findings"] if each["code"] == "replicas_differ"]


def is_exact(service, pod, **body):
    (row,) = service.score(**{"prompt": PROMPT, "pods": [pod], **body})["pods"]
    return row["exact"]


EAGLE = "--model-setting=m:eagle_drop=true"


@pytest.mark.parametrize(
    ("first", "second", "of_scorer", "do_differ"),
    [
        ([EAGLE], [], [], True),
        ([], [], [EAGLE], True),
        ([EAGLE], [EAGLE], ["--model-setting=m:eagle_drop=false"], True),
        ([EAGLE], ["--model-setting=m:eagle_drop=1"], [], False),
        ([], ["--model-setting=m:eagle_drop=false"], [], False),
    ],
)
def test_a_difference_that_changes_the_count_is_named_and_clears_exact(
    replica, first, second, of_scorer, do_differ
):
    writer, _ = replica(*first), replica("--role=ingest", *second)
    scorer = replica("--role=score", *of_scorer)
    announce(writer.publisher("kv@a@m"), scorer, "a")
    announce(writer.publisher("kv@b@other"), scorer, "b")
    for service in (scorer, writer):
        assert ["--model-setting m:eagle_drop" in each for each in differences(service)] == [True] * do_differ
        assert is_exact(service, "a", model="m") is not do_differ
        assert is_exact(service, "b", model="other")


def test_scores_follow_a_difference_with_nobody_asking_the_doctor(replica):
    writer = replica()
    announce(writer.publisher("kv@a@m"), writer, "a")
    other = replica("--role=ingest", EAGLE)
    wait_for(lambda: not is_exact(writer, "a"), "the doubt")
    assert "m:eagle_drop" in writer.score(prompt=PROMPT)["warnings"][0]["message"]
    other.stop()
    wait_for(lambda: is_exact(writer, "a"), "the doubt to go")


@pytest.mark.parametrize(
    ("flag", "named"),
    [
        ("--tier-weight=CPU=0.4", "--tier-weight cpu: 0.4 on"),
        ("--tier-weight=cpu=0.8", None),
        ("--route-affinity=2", "--route-affinity: 2 on"),
        ("--claim-seconds=4", None),
        ("--alias=x=m", "--alias x: m on"),
        ("--lora=x=m", "--lora x: m on"),
        ("--max-streams=5", None),
    ],
)
def test_a_difference_between_scorers_that_leaves_the_count_is_only_named(replica, flag, named):
    writer, scorer = replica(), replica("--role=score", flag)
    announce(writer.publisher("kv@a@m"), scorer, "a")
    assert [named in each for each in differences(writer)] == [True] * bool(named)
    assert is_exact(scorer, "a")


def test_a_writer_that_scores_nothing_needs_no_weights(replica):
    replica("--role=ingest")
    assert differences(replica("--role=score", "--tier-weight=cpu=0.4")) == []


def test_a_difference_in_tokenizing_touches_only_texts(replica, smol_folder):
    flags = [f"--tokenizer={SMOL}={smol_folder}", f"--model-setting={SMOL}:engine=vllm"]
    writer = replica(*flags)
    announce(writer.publisher(f"kv@a@{SMOL}"), writer, "a")
    assert is_exact(writer, "a", prompt="Hello there")
    scorer = replica("--role=score", *flags, f"--model-setting={SMOL}:add_bos_token=true")
    assert not is_exact(scorer, "a", prompt="Hello there")
    assert is_exact(scorer, "a")


def test_no_secret_goes_into_the_store(own, tmp_path):
    (template := tmp_path / "template.jinja").write_text("{{ messages }} hunter2")
    server = own(Server("user app on >hunter2 ~* &* +@all"))
    flags = "--api-key=hunter2", "--engine-key=hunter2", f"--model-setting=m:chat_template={template}"
    own(ThreadService(f"--store=redis://app:hunter2@127.0.0.1:{server.port}", *flags))
    held = b"".join(value for key in server.client.scan_iter() for value in server.client.hvals(key))
    assert b"chat_template" in held
    assert b"hunter2" not in held


def test_doctor_lists_the_replicas_until_they_stop_or_die(own):
    store = f"--store={own(Server(f'user default on nopass {RELEASED_ACL}')).url}"
    writer, scorer = own(ThreadService(store, "--role=ingest")), own(ThreadService(store, "--role=score"))
    doomed = own(RunningService(store))
    lines = kvindex("doctor", f"--url={scorer.url}").stdout.splitlines()
    assert sum(line.startswith("replica ") for line in lines) == 3
    assert any(f":{doomed.process.pid}: role all, " in line for line in lines)
    listed = json.loads(kvindex("doctor", f"--url={scorer.url}", "--json").stdout)["replicas"]
    assert [each["role"] for each in listed] == ["all", "ingest", "score"]
    writer.stop()
    assert [each["role"] for each in overview(scorer)["replicas"]] == ["all", "score"]
    doomed.process.kill()
    wait_for(lambda: len(overview(scorer)["replicas"]) == 1, "the dead replica to drop off")


def test_a_record_that_cannot_be_read_is_left_out(own):
    server = own(Server())
    service = own(ThreadService(f"--store={server.url}"))
    server.client.hset("kvindex:{table}:replicas", mapping={"a": b"%d x" % 2**50, "b": "x"})
    assert len(overview(service)["replicas"]) == 1
