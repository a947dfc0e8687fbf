"""`record`, and `replay --serve` and `--store`, as child processes beside a real service."""

import os
import pty
import resource
import signal
import stat
import subprocess
import sys
from contextlib import closing

import httpx
import psutil
import pytest

from kvindex.app.tools.demo.traffic import MODEL
from kvindex.app.tools.demo.vocabulary import write_tokenizer
from tests.support.capture_lines import META, message, write
from tests.support.commands import assert_refused, kvindex
from tests.support.engine import ReplayingPublisher
from tests.support.recorded import capture
from tests.support.recorders import ANYWHERE, lines_in, report_of, stop, wait_for_record
from tests.support.service import Child, RunningService, ThreadService
from tests.support.wire import PROMPT, blocks, removed, stored


@pytest.fixture
def serve_replay(own):
    def start(*arguments, **environment):
        child = own(Child("replay", "--serve", "--port=0", *map(str, arguments), environment=environment))
        url = child.wait_for_line(r"serving on (\S+)")[1]
        return child, own(httpx.Client(base_url=url, trust_env=False, timeout=60))

    return start


def test_the_demo_replays_to_the_live_services_scores_also_when_anonymized(
    tmp_path, record, serve_replay, own
):
    events, queries = tmp_path / "events.gz", tmp_path / "with-queries"
    recorder = record(events, ANYWHERE)
    endpoint = recorder.wait_for_line(r"publish to (\S+)")[1]
    write_tokenizer(tmp_path)
    service = own(RunningService(f"--tokenizer={MODEL}={tmp_path}"))
    flags = f"--url={service.url}", f"--events={service.endpoint}", f"--copy-to={endpoint}"
    demo = own(Child("demo", *flags, f"--record={queries}"))
    demo.wait_for_line("^60 of 60 predictions")

    demo.process.send_signal(signal.SIGSTOP)  # Its engines stay connected, and fall silent.
    prompts = [line["token_ids"] for line in lines_in(queries) if line["type"] == "query"][-20:]
    while True:
        pods, live = service.pods(), [service.score(token_ids=prompt) for prompt in prompts]
        if pods == service.pods():
            break
    for pod in pods:
        wait_for_record(events, topic=f"kv@{pod['pod']}@{MODEL}", seq=pod["last_seq"])
    until = max(line["t"] for line in lines_in(events) if line["type"] == "message")
    assert stop(recorder) == 0
    demo.process.send_signal(signal.SIGCONT)
    assert stop(demo) == 0

    _, replayed = serve_replay(events, f"--until={until}")
    assert [replayed.post("/v1/score", json={"token_ids": prompt}).json() for prompt in prompts] == live
    assert sum(len(reply["pods"]) for reply in live) > len(live) > 0

    assert kvindex("record", "--from", queries, "--anonymize", "--out", tmp_path / "safe").returncode == 0
    plain, safe = (report_of("--check", path) for path in (queries, tmp_path / "safe"))
    assert plain == safe
    assert plain["exact"] == plain["queries"] >= 60


@pytest.mark.parametrize("flags", [[], ["--anonymize"]], ids=["as it came", "anonymized"])
def test_a_replay_says_what_the_service_says_of_a_faulty_stream(tmp_path, record, own, flags):
    engine, path = own(closing(ReplayingPublisher("any topic"))), tmp_path / "c"
    engine.publish([blocks(0, 1)])
    source = f"{engine.flag},pod=a,model=m", "--max-frame-bytes=1000"
    recorder, service = record(path, *source, *flags), own(ThreadService(*source))
    for _ in range(2):
        engine.wait_for_subscriber()

    def both_reach(seq, **line):
        service.wait_for_pod("a", last_seq=seq)
        wait_for_record(path, seq=seq, **line)

    both_reach(0, replayed=True)
    engine.lose([blocks(1, 2)])
    both_reach(engine.publish([blocks(2, 4)]), topic="any topic", pod="a", model="m")
    both_reach(engine.publish_payload(b"junk"))
    both_reach(engine.publish_payload(bytes(1001)), type="rejected")
    engine.socket.send_multipart([b"any topic", b"two frames"])
    both_reach(engine.publish([removed(14), {"type": "New"}]))
    assert stop(recorder, signal.SIGTERM) == 2  # The frame past the limit is lost.

    report, (live,) = report_of(path), service.pods()
    assert live.items() <= report["pods"][0].items()
    assert live["blocks"] == {"gpu": 3}
    assert live["rejected"] == 4
    assert live["gaps"] == 0
    assert "warnings" not in report
    assert any(line.get("replayed") and line["seq"] == 1 for line in lines_in(path))


def test_an_engine_that_restarts_and_stays_idle_loses_its_blocks_in_a_replay_too(tmp_path, record, own):
    engine, path = ReplayingPublisher("kv@a@m"), tmp_path / "c"
    with closing(engine):
        engine.publish([stored()])
        recorder = record(path, engine.flag)
        wait_for_record(path, seq=0)
    wait_for_record(path, type="stream", event="down")
    own(closing(ReplayingPublisher("kv@a@m", bind=engine.endpoint, replay=engine.replay)))
    wait_for_record(path, type="dropped")
    stop(recorder)
    assert [line["event"] for line in lines_in(path) if line["type"] == "stream"] == ["up", "down", "up"]
    (pod,) = report_of(path)["pods"]
    assert (pod["blocks"], pod["restarts"], pod["state"]) == ({"gpu": 0}, 1, "live")


@pytest.mark.parametrize("name", ["c.jsonl", "c.jsonl.gz"])
def test_a_killed_recorder_leaves_a_private_file_that_replays_with_a_warning(
    tmp_path, record, publisher, name
):
    recorder = record(path := tmp_path / name, ANYWHERE)
    publisher(recorder, "a wrong topic").publish([stored()])
    wait_for_record(path, topic="a wrong topic")
    wait_for_record(path, topic="kv@a@m", seq=publisher(recorder).publish([stored()]))
    stop(recorder, signal.SIGKILL)
    result = kvindex("replay", path)
    assert (result.returncode, stat.S_IMODE(path.stat().st_mode)) == (0, 0o600)
    assert "gpu 4" in result.stdout
    assert "1 messages belonged to no stream" in result.stdout
    assert f"warning: {path}, line 5: the file is cut off" in result.stderr


def test_seconds_ends_a_recording_and_an_empty_one_says_so(tmp_path):
    result = kvindex("record", "--out", tmp_path / "c.gz", ANYWHERE, "--seconds=0.1")
    assert result.returncode == 0
    assert "no message came" in result.stderr
    assert report_of(tmp_path / "c.gz") == {"pods": [], "stray_messages": 0, "timeline": [], "changes": []}


def test_a_disk_that_fills_ends_the_recording_with_its_cause(tmp_path, record, publisher):
    recorder = record(tmp_path / "c", ANYWHERE)
    resource.prlimit(recorder.process.pid, resource.RLIMIT_FSIZE, (4000, 4000))
    engine = publisher(recorder)
    for _ in range(100):
        engine.publish([stored()])
    assert recorder.process.wait(60) == 2
    assert recorder.log.endswith("File too large; the capture is cut off\n")
    assert "Traceback" not in recorder.log
    assert report_of(tmp_path / "c")["pods"][0]["blocks"] == {"gpu": 4}


def test_serve_answers_text_by_the_captures_template_and_listens_to_no_engine(tmp_path, serve_replay):
    write_tokenizer(tmp_path)
    meta = META | {"chat_template": "{{ messages[0].content }}!"}
    path = write(tmp_path / "c", meta, message(1, 0, stored()), message(2, 1, removed(12)))
    unwanted = {"KVINDEX_STORE": f"unix://{tmp_path}/none", "KVINDEX_ZMQ_BIND": "tcp://127.0.0.1:*"}
    child, http = serve_replay(path, "--until=1", f"--tokenizer=m={tmp_path}", **unwanted)
    chat = [{"role": "user", "content": bytes(PROMPT[:16]).decode()}]
    (row,) = http.post("/v1/score", json={"messages": chat}).json()["pods"]
    assert (row["cached_tokens"], row["state"], http.get("/readyz").status_code) == (16, "live", 200)
    sockets = psutil.Process(child.process.pid).net_connections()
    assert [each.laddr.port for each in sockets if each.status == "LISTEN"] == [http.base_url.port]
    assert stop(child) == 0


def test_store_fills_redis_for_scorers_and_replaces_nothing_unasked(tmp_path, valkey, serve_replay, own):
    store = f"--store={valkey.url}", f"--store-prefix={tmp_path.name}"
    path = write(tmp_path / "c", META, message(1, 0, stored()), message(2, 1, removed(13)))
    scorer = own(ThreadService(*store, "--role=score"))

    def answer():
        reply = scorer.score(token_ids=PROMPT, model="m")
        return [(row["cached_tokens"], row["state"]) for row in reply["pods"]], {
            w["code"] for w in reply["warnings"]
        }

    assert kvindex("replay", path, *store).returncode == 0
    assert answer() == ([(8, "partial")], {"no_writer"})
    assert_refused(kvindex("replay", path, *store), "--force")
    serve_replay(path, *store, "--force", "--until=1")
    assert answer() == ([(16, "live")], set())
    assert_refused(kvindex("replay", path, *store, "--force"), "a running replica writes")


@pytest.mark.parametrize("flags", [[], ["--force"]])
def test_store_refuses_the_prefix_of_a_live_service_that_has_no_pods_yet(tmp_path, valkey, own, flags):
    store = f"--store={valkey.url}", f"--store-prefix={tmp_path.name}"
    service = own(ThreadService(*store))
    path = write(tmp_path / "c", META, message(1, 0, stored()))
    assert_refused(kvindex("replay", path, *store, *flags), "a running replica writes")
    assert service.pods() == []


def test_store_needs_force_beside_pods_of_other_names(tmp_path, valkey):
    store = f"--store={valkey.url}", f"--store-prefix={tmp_path.name}"
    first, second = (write(tmp_path / pod, META, message(1, 0, stored(), pod=pod)) for pod in "ab")
    kvindex("replay", first, *store).check_returncode()
    assert_refused(kvindex("replay", second, *store), "already holds a")
    assert kvindex("replay", second, *store, "--force").returncode == 0


def test_scorers_warn_of_a_store_that_was_filled_from_an_anonymized_capture(tmp_path, valkey, own):
    store = f"--store={valkey.url}", f"--store-prefix={tmp_path.name}"
    write_tokenizer(tmp_path)
    path = write(tmp_path / "c", META | {"anonymized": True}, message(1, 0, stored()))
    kvindex("replay", path, *store).check_returncode()
    scorer = own(ThreadService(*store, "--role=score", f"--tokenizer=m={tmp_path}"))
    assert "anonymized capture" in str(
        scorer.score(prompt="Some text of a few blocks", model="m")["warnings"]
    )


def test_a_flag_overrides_a_captures_setting():
    result = kvindex(
        "replay", "--check", capture("eagle_drop"), "--model-setting=model-name:eagle_drop=false"
    )
    assert result.returncode == 1
    assert "try --model-setting model-name:eagle_drop=true" in result.stdout


@pytest.mark.parametrize("value", ["", "maybe"])
def test_a_bad_tokenizer_setting_in_a_capture_matters_only_to_serve_and_names_the_file(tmp_path, value):
    path = write(tmp_path / "c", META | {"settings": {"add_bos_token": value}}, message(1, 0, stored()))
    assert report_of(path)["pods"][0]["blocks"] == {"gpu": 4}
    assert_refused(kvindex("replay", path, "--serve", "--port=0"), f"{path}: a setting")


def test_an_anonymized_capture_warns_where_nothing_else_can_match_it(tmp_path, serve_replay):
    safe = write(tmp_path / "safe", META | {"anonymized": True}, message(1, 0, stored()))
    plain = write(tmp_path / "plain", META, message(1, 0, stored(), pod="b"))
    assert "warnings" not in report_of(safe)
    (warning,) = report_of(safe, plain)["warnings"]
    assert warning.startswith(f"{safe} was anonymized on its own")
    assert "only its own token ids can match" in serve_replay(safe)[0].log


def test_progress_goes_to_a_terminal():
    ours, its = pty.openpty()
    subprocess.run([sys.executable, "-m", "kvindex", "replay", capture("dense")], stderr=its, check=True)
    os.close(its)
    shown = os.read(ours, 4096)
    os.close(ours)
    assert b"replaying" in shown
