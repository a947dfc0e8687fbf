"""`kvindex doctor` on real services, each set up wrongly in one way."""

import json
import random
import signal
from contextlib import closing

import pytest

from kvindex.app.api.dashboard import overview
from kvindex.app.tools.demo.vocabulary import write_tokenizer
from kvindex.app.tools.publisher import Publisher
from tests.support.commands import kvindex
from tests.support.engine import ReplayingPublisher
from tests.support.ports import free_port
from tests.support.prose import prose
from tests.support.redis_servers import Server
from tests.support.refusal import SECRET
from tests.support.service import Child, RunningService, RunningSidecar, ThreadService, wait_for
from tests.support.wire import CLEARED, PROMPT, blocks, stored, tokenless


def doctor(url, *flags):
    return kvindex("doctor", "--url", url, *flags)


def findings(service, **query):
    return service.http.get("/v1/overview", params=query).raise_for_status().json()["findings"]


def wait_for_codes(service, *codes, **query):
    def has_them():
        return [finding["code"] for finding in findings(service, **query)] == list(codes)

    wait_for(has_them, f"the findings {codes}", seconds=30, pause=0.05)


def sole_finding(service, code):
    """As the command gives it."""
    wait_for_codes(service, code)
    result = doctor(service.url, "--json")
    diagnosis = json.loads(result.stdout)
    (finding,) = diagnosis["findings"]
    assert result.returncode == 1
    assert diagnosis["healthy"] is False
    assert finding["code"] == code
    return finding


def live_engine(service, pod="a", model="m"):
    engine = service.publisher(f"kv@{pod}@{model}")
    service.wait_for_pod(pod, last_seq=engine.publish([stored()]))
    return engine


def test_the_demo_is_healthy():
    with Child("demo", "--port=0") as demo:
        url = demo.wait_for_line(r"serving on (http://[\d.:]+)")[1]
        demo.wait_for_line("predictions equalled")
        result = doctor(url)
    assert (result.returncode, result.stdout) == (0, "healthy: checked 4 pods and 1 model\n")


def test_no_events_until_the_first(service):
    assert f'"endpoint": "{service.endpoint}"' in sole_finding(service, "no_events")["cure"]
    live_engine(service)
    assert findings(service) == []


def test_a_wrong_topic_is_reported_until_it_has_stopped(service):
    engine = service.publisher("events")
    engine.publish([stored()])
    assert "kv@POD@MODEL" in sole_finding(service, "wrong_topic")["cure"]
    live_engine(service)
    assert doctor(service.url).returncode == 1
    assert doctor(service.url, "--since=0").returncode == 0
    engine.publish([stored()])
    wait_for_codes(service, "wrong_topic", since=0)


def test_an_unknown_model_is_named_with_its_near_match(service):
    live_engine(service, model="meta-llama/Llama-3-8B-Instruct")
    service.score(model="llama-3-8b", token_ids=PROMPT)
    finding = sole_finding(service, "unknown_model")
    assert finding["names"] == ["llama-3-8b"]
    assert "--alias llama-3-8b=meta-llama/Llama-3-8B-Instruct" in finding["cure"]
    assert findings(service, since=0) == []
    live_engine(service, "b", "llama-3-8b")
    assert findings(service) == []


def test_callers_names_are_bounded_and_stay_text(service):
    live_engine(service)
    for number in range(200):
        service.score(model=f"\x1b[2J{number:03}{'x' * 900}", token_ids=PROMPT)
    (finding,) = findings(service)
    assert (finding["count"], len(finding["names"]), len(finding["names"][0])) == (64, 8, 512)
    printed = doctor(service.url).stdout
    assert "\x1b" not in printed
    assert "\\x1b[2J136" in printed
    assert "and 56 more" in printed


@pytest.mark.parametrize("path", ["/v1/score", "/v1/route"])
def test_an_unknown_pod_is_named_with_its_near_match(service, path):
    live_engine(service, "vllm-0:8000")
    body = {"token_ids": PROMPT, "pods": ["vllm-0", "vllm_0:8000"], "limit": 0}
    service.http.post(path, json=body).raise_for_status()
    finding = sole_finding(service, "unknown_pod")
    assert finding["names"] == ["vllm_0:8000"]
    assert "is vllm-0:8000" in finding["cure"]


def test_200_late_pods_are_one_finding_that_a_reset_cures(service):
    engine = service.publisher("")

    def publish_as_each(seq, event):
        for number in range(200):
            engine.topic, engine.next_seq = f"kv@pod-{number:03}@m", seq
            engine.publish([event])
        service.wait_for_pod("pod-199", last_seq=seq)

    publish_as_each(7, blocks(2, 4))
    assert sole_finding(service, "late_join")["count"] == 200
    lines = doctor(service.url).stdout.splitlines()
    assert (len(lines), lines[-1]) == (6, "1 finding: checked 200 pods and 1 model")
    assert lines[2].endswith("pod-007 and 192 more")
    publish_as_each(8, CLEARED)
    assert findings(service) == []


def test_a_gap_with_no_replay_socket(service):
    engine = live_engine(service)
    engine.next_seq += 1
    engine.publish([])
    finding = sole_finding(service, "gaps_without_replay")
    assert finding["names"] == ["a"]
    assert "replay_endpoint" in finding["cure"]


@pytest.mark.parametrize(("answers", "code"), [(False, "replay_failing"), (True, "replay_too_short")])
def test_a_gap_that_a_replay_socket_does_not_fill(own, answers, code):
    engine = own(closing(ReplayingPublisher("kv@a@m", buffer_steps=1)))
    service = own(ThreadService(engine.flag))
    engine.wait_for_subscriber()
    service.wait_for_pod("a", last_seq=engine.publish([stored()]), state="live")
    engine.answers = answers
    engine.next_seq += 1
    engine.publish([])
    service.wait_for_pod("a", gaps=1)
    assert sole_finding(service, code)["names"] == ["a"]


def test_a_pod_that_is_down(service):
    live_engine(service).close()
    assert sole_finding(service, "pod_down")["names"] == ["a"]
    service.http.delete("/v1/pods/a")
    wait_for_codes(service, "no_events")


def test_an_engine_that_never_connects(own):
    endpoint = f"tcp://127.0.0.1:{free_port()}"
    service = own(ThreadService(f"--connect={endpoint}"))
    assert sole_finding(service, "never_connected")["names"] == [endpoint]
    own(closing(Publisher("kv@a@m", bind=endpoint)))
    wait_for_codes(service, "no_events")
    assert f"kvindex dials {endpoint}," in sole_finding(service, "no_events")["cure"]


def test_a_rejection_is_reported_for_as_long_as_it_harms(service):
    engine = live_engine(service)
    engine.publish([{"type": "BlockPainted"}])
    assert "unknown type" in sole_finding(service, "rejected_events")["message"]
    assert findings(service, since=0) == []
    engine.publish_payload(b"junk")
    wait_for_codes(service, "rejected_events", "rejected_events")
    (finding,) = findings(service, since=0)
    assert "batches that cannot be read" in finding["message"]
    engine.publish([CLEARED])
    wait_for_codes(service, since=0)


def test_an_index_at_its_limit():
    with ThreadService("--max-blocks=4") as service:
        live_engine(service)
        assert "4 of at most 4" in sole_finding(service, "nearly_full")["message"]


def test_a_pod_past_the_limit_of_streams():
    with ThreadService("--max-streams=1") as service:
        live_engine(service)
        service.publisher("kv@b@m").publish([stored()])
        assert "--max-streams" in sole_finding(service, "too_many_streams")["cure"]


def test_messages_that_are_no_engines(service):
    live_engine(service)
    service.publisher("").socket.send(b"hello")
    assert "--zmq-bind" in sole_finding(service, "stray_messages")["cure"]


def test_an_engine_whose_events_cannot_settle_its_hits(service):
    live_engine(service).publish([tokenless(99)])
    assert sole_finding(service, "approximate")["names"] == ["a"]


@pytest.mark.parametrize(
    ("code", "prompt_tokens", "cached_tokens"),
    [("prompt_differs", 101, 32), ("overstated", 100, 16), ("understated", 100, 48)],
)
def test_poor_agreement_with_the_engine(service, code, prompt_tokens, cached_tokens):
    def report(pod, count, **usage):
        body = {"pod": pod, "predicted_prompt_tokens": 100, "predicted_cached_tokens": 32, **usage}
        for _ in range(count):
            service.http.post("/v1/feedback", json=body).raise_for_status()

    live_engine(service, "a")
    live_engine(service, "b")
    report("b", 20, prompt_tokens=100, cached_tokens=32)
    report("a", 20, prompt_tokens=prompt_tokens, cached_tokens=cached_tokens)
    finding = sole_finding(service, code)
    assert finding["names"] == ["a"]
    assert "20 of 20" in finding["message"]
    report("a", 100, prompt_tokens=100, cached_tokens=32)
    assert findings(service) == []


def test_prompts_that_never_match(service):
    live_engine(service)
    for _ in range(100):
        service.score(token_ids=[1, *PROMPT])
    assert "chat template" in sole_finding(service, "no_hits")["cure"]
    service.score(token_ids=PROMPT)
    assert findings(service) == []


def test_an_engine_with_another_tokenizer(smol_folder):
    rng = random.Random(0)
    with ThreadService(f"--tokenizer=m={smol_folder}") as service:

        def letter_by_letter(text):
            ids = {c: service.score(prompt=c, return_token_ids=True)["token_ids"][0] for c in set(text)}
            return [ids[c] for c in text[:128]]

        events = [stored([n], letter_by_letter(prose(rng, 400)), size=128) for n in range(12)]
        service.publisher("kv@a@m").publish(events)
        finding = sole_finding(service, "tokenizer_drift")
    assert finding["names"] == ["a"]
    assert "other tokens" in finding["message"]


@pytest.mark.slow
def test_a_tokenizer_that_does_not_load(tmp_path):
    with ThreadService(f"--tokenizer=m={tmp_path / 'late'}") as service:
        live_engine(service)
        assert "late is not a folder" in sole_finding(service, "no_tokenizer")["message"]
        (tmp_path / "late").mkdir()
        write_tokenizer(tmp_path / "late")
        wait_for_codes(service)


def test_an_unnamed_tokenizer_matters_only_once_text_is_sent(service, tmp_path):
    live_engine(service, model=str(tmp_path / "absent"))
    assert findings(service) == []
    assert service.http.post("/v1/score", json={"prompt": "hello"}).status_code == 404
    assert sole_finding(service, "no_tokenizer")["names"] == [str(tmp_path / "absent")]


def test_a_sidecar_that_is_not_there(own, socket_path):
    service = own(RunningService(f"--tokenizer-socket={socket_path}"))
    live_engine(service)
    assert f"--socket {socket_path}" in sole_finding(service, "sidecar_unreachable")["cure"]
    own(RunningSidecar(socket_path))
    wait_for_codes(service)


def test_a_sidecar_that_is_frozen(own, socket_path, tmp_path):
    write_tokenizer(tmp_path)
    sidecar = own(RunningSidecar(socket_path))
    service = own(RunningService(f"--tokenizer-socket={socket_path}", f"--tokenizer=m={tmp_path}"))
    live_engine(service)
    sidecar.process.send_signal(signal.SIGSTOP)
    assert sole_finding(service, "tokenizer_unavailable")["names"] == ["m"]
    sidecar.process.send_signal(signal.SIGCONT)
    wait_for_codes(service)


def test_a_shared_store_without_its_writer_and_then_without_its_server(own):
    server = own(Server())
    scorer = own(RunningService(f"--store={server.url}", "--role=score"))
    assert "--role ingest" in sole_finding(scorer, "no_writer")["cure"]
    writer = own(RunningService(f"--store={server.url}", "--role=ingest", "--lease-seconds=2"))
    live_engine(writer)
    wait_for_codes(scorer)
    writer.process.kill()
    assert sole_finding(scorer, "no_writer")["names"] == ["a"]
    server.kill()
    assert str(server.port) in sole_finding(scorer, "store_unreachable")["message"]
    assert doctor(scorer.url).stdout.endswith("the pods could not be checked\n")


def test_a_service_that_cannot_be_asked_is_one_line_and_status_2():
    with ThreadService(f"--api-key={SECRET}") as service:
        assert doctor(service.url, "--api-key", SECRET).returncode == 1
        assert service.http.get("/v1/overview?since=nan").json()["error"]["message"].startswith("since:")
        for named, result in {
            "--api-key": doctor(service.url),
            "--since": doctor(service.url, "--since=-1"),
            "cannot ask": doctor(f"127.0.0.1:{free_port()}"),
        }.items():
            (line,) = result.stderr.splitlines()
            assert result.returncode == 2
            assert result.stdout == ""
            assert named in line


def test_a_replay_socket_that_worked_once_and_then_fails_is_not_said_to_answer(own):
    engine = own(closing(ReplayingPublisher("kv@a@m")))
    engine.publish([stored()])
    service = own(ThreadService(engine.flag))
    engine.wait_for_subscriber()
    service.wait_for_pod("a", last_seq=0, state="live")
    engine.answers = False
    engine.next_seq += 1
    engine.publish([])
    service.wait_for_pod("a", gaps=1)
    for since in (300, 0):
        (finding,) = findings(service, since=since)
        assert (finding["code"], "buffer_steps" in finding["cure"]) == ("replay_failing", since == 0)


def test_a_score_leaves_the_recent_totals_as_it_ages(monkeypatch, own):
    monkeypatch.setattr(overview, "_RECENT_SECONDS", 0)
    monkeypatch.setattr(overview, "_READING_SECONDS", 1)
    service = own(ThreadService())
    service.score(token_ids=PROMPT)

    def prompt_tokens(of):
        return service.http.get("/v1/overview").json()[of]["prompt_tokens"]

    wait_for(lambda: prompt_tokens("recent") == 0, "the score to age")
    assert prompt_tokens("totals") == len(PROMPT)
