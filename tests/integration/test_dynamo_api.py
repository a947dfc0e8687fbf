"""Dynamo's API where Dynamo has nothing to compare with: replicas, snapshots, warnings and access."""

from contextlib import closing

import pytest

from tests.support.engine import ReplayingPublisher
from tests.support.redis_servers import Server
from tests.support.refusal import SECRET
from tests.support.service import RunningService, ThreadService, wait_for
from tests.support.wire import PROMPT, B, blocks

NOWHERE = {"instance_id": 1, "endpoint": "tcp://127.0.0.1:1", "model_name": "m", "block_size": B}


@pytest.fixture
def register(own):
    def start(service, **fields):
        engine = own(closing(ReplayingPublisher("", rank=None)))
        engine.registration = NOWHERE | {
            "endpoint": engine.endpoint,
            "replay_endpoint": engine.replay,
            **fields,
        }
        assert service.http.post("/register", json=engine.registration).status_code == 201
        engine.wait_for_subscriber()
        return engine

    return start


def query(service, **fields):
    return service.http.post("/query", json={"model_name": "m", "token_ids": PROMPT, **fields})


def wait_for_scores(service, expected, **fields):
    wait_for(lambda: query(service, **fields).json().get("scores") == expected, str(expected))


def test_a_scorer_replica_knows_the_workers_of_an_ingest_replica(own, register):
    store = own(Server())
    writer, scorer = (own(ThreadService(f"--store={store.url}", f"--role={r}")) for r in ("ingest", "score"))
    engines = [register(writer, routing_group="g", dp_rank=rank) for rank in (0, 1)]
    wait_for(lambda: query(scorer, routing_group="g").status_code == 200, "the silent workers")
    for count, engine in enumerate(engines, 1):
        engine.publish([blocks(0, count)])
    wait_for_scores(scorer, {"1": {"0": 4, "1": 8}}, routing_group="g")
    assert scorer.http.get("/workers").json() == writer.http.get("/workers").json()
    assert query(scorer).status_code == 404
    assert (query(writer).status_code, scorer.http.post("/register", json=NOWHERE).status_code) == (421, 421)

    assert scorer.http.post("/unregister", json=engines[1].registration).status_code == 200
    assert query(scorer, routing_group="g").json()["scores"] == {"1": {"0": 4}}
    wait_for(
        lambda: list(writer.http.get("/workers").json()[0]["endpoints"]) == ["0"], "the writer to drop it"
    )
    assert writer.http.post("/register", json=engines[1].registration).status_code == 201
    wait_for_scores(scorer, {"1": {"0": 4, "1": 8}}, routing_group="g")


def test_a_store_that_is_away_is_an_error_and_never_no_workers(own):
    with Server() as store:
        service = own(ThreadService(f"--store={store.url}"))
    for reply in (query(service), service.http.get("/workers")):
        assert (reply.status_code, type(reply.json()["error"])) == (503, str)
    reply = service.http.post("/score_completions", json={"model": "m", "prompt": PROMPT})
    assert (reply.status_code, reply.headers["content-type"]) == (500, "text/plain; charset=utf-8")


def test_registrations_outlive_a_restart_with_a_snapshot(tmp_path, register):
    flag = f"--snapshot={tmp_path / 'snapshot'}"
    with ThreadService(flag) as service:
        engine = register(service, routing_group="g", dp_rank=2)
        register(service, instance_id=5, model_name="silent", block_size=64)
        engine.publish([blocks(0, 1)])
        wait_for_scores(service, {"1": {"2": 4}}, routing_group="g")
        workers = service.http.get("/workers").json()
    engine.lose([blocks(1, 2)])
    with ThreadService(flag) as service:
        assert service.http.get("/workers").json() == workers
        wait_for_scores(service, {"1": {"2": 8}}, routing_group="g")
        assert service.http.post("/register", json=engine.registration).status_code == 409


def test_any_pod_with_a_workers_name_is_one_and_no_other_is(service):
    for pod in ("dynamo/default/7/0", "10.0.0.1:8000"):
        service.wait_for_pod(pod, last_seq=service.publisher(f"kv@{pod}@m").publish([blocks(0, 2)]))
    assert query(service).json()["scores"] == {"7": {"0": 8}}
    assert [(each["instance_id"], each["block_size"]) for each in service.http.get("/workers").json()] == [
        (7, B)
    ]
    assert [row["pod"] for row in service.score(token_ids=PROMPT)["pods"]] == [
        "10.0.0.1:8000",
        "dynamo/default/7/0",
    ]


def test_warnings_come_in_a_header_and_are_counted(service, register):
    whole, lossy = (
        register(service),
        register(service, instance_id=2, routing_group="g", replay_endpoint=None),
    )
    lossy.lose([blocks(0, 1)])
    service.wait_for_pod("dynamo/g/2/0", last_seq=lossy.publish([]))
    service.wait_for_pod("dynamo/default/1/0", last_seq=whole.publish([blocks(0, 1)]), state="live")
    assert "kvindex-warning" not in query(service).headers
    assert query(service, routing_group="g").headers["kvindex-warning"] == "approximate"
    assert service.metric("kvindex_warnings_total") == 1


def test_a_worker_that_is_down_gets_no_credit_and_stays_registered(own):
    service = own(ThreadService("--forget-seconds=6"))
    with closing(ReplayingPublisher("")) as engine:
        service.http.post("/register", json=NOWHERE | {"endpoint": engine.endpoint})
        engine.wait_for_subscriber()
        engine.publish([blocks(0, 1)])
        wait_for_scores(service, {"1": {"0": 4}})
    down = wait_for(
        lambda: (r := query(service)).headers.get("kvindex-warning") == "pod_down" and r, "a warning"
    )
    assert down.json()["instances"] == {}
    wait_for(lambda: service.pods() == [], "its blocks to be forgotten", pause=0.1)
    assert len(service.http.get("/workers").json()) == 1


def test_registering_is_privileged(service):
    for path in ("/register", "/unregister"):
        reply = service.http.post(path, json=NOWHERE, headers={"origin": "https://example.com"})
        assert reply.status_code == 401
        assert "--api-key" in reply.json()["error"]
    assert service.http.get("/workers").json() == []


def test_a_missing_key_is_refused_in_each_apis_own_form():
    with ThreadService(f"--api-key={SECRET}") as service:
        paths = service.http.get("/openapi.json").json()["paths"]
        operations = [(path, *each) for path in paths for each in paths[path].items()]
        theirs = [each for each in operations if each[2]["tags"] != ["kvindex"]]
        assert len(theirs) == 13
        for path, method, operation in theirs:
            reply = service.http.request(method, path, headers={"Authorization": ""})
            cause = reply.json()["error"] if operation["tags"] == ["Dynamo"] else reply.text
            assert reply.status_code == 401
            assert cause.startswith("this route needs")
        assert service.http.post("/register", json=NOWHERE).status_code == 201


def test_bad_input_is_refused_with_its_cause():
    with RunningService("--max-prompt-tokens=8", "--max-streams=1") as service:
        for fields in ({"routing_group": "a\nb"}, {"routing_group": "g" * 600}, {"model_name": ""}):
            reply = service.http.post("/register", json=NOWHERE | fields)
            assert reply.status_code == 400
            assert "printable" in reply.json()["error"]
        assert service.http.post("/register", json=NOWHERE).status_code == 201
        reply = service.http.post(
            "/register", json=NOWHERE | {"instance_id": 2, "endpoint": "tcp://127.0.0.1:2"}
        )
        assert reply.status_code == 400
        assert "--max-streams" in reply.json()["error"]
        assert query(service).status_code == 413
        assert "--max-prompt-tokens" in query(service).text
        for body in (b'{"a":' + b"[" * 100_000, b'{"token_ids": [], "model_name": "\xff"}'):
            reply = service.http.post("/query", content=body, headers={"content-type": "application/json"})
            assert reply.status_code == 400
        assert "Traceback" not in service.log
