"""`serve --record`, with real sockets and its real writing process, and how `record` finds engines."""

import signal
from uuid import uuid4

import msgspec
import psutil
import pytest
import zmq

from kvindex.app.captures import feed
from kvindex.app.captures.capture import MessageLine, PickLine
from kvindex.app.tools.captures.timeline import Timeline
from kvindex.errors import SettingError
from kvindex.indexer.events.decode import decode_batch
from tests.support.mock_engines import MockVllm
from tests.support.recorders import report_of, stop, wait_for_record
from tests.support.service import RunningService, ThreadService, wait_for
from tests.support.wire import PROMPT, blocks, removed, stored

BODY = {"model": "m", "token_ids": PROMPT}


def lines_of(folder, kind):
    entries = Timeline([folder]).entries() if any(folder.glob("[!.]*")) else ()
    return [line for *_, line in entries if isinstance(line, kind)]


def wait_for_messages(folder, count):
    wait_for(lambda: len(lines_of(folder, MessageLine)) >= count, f"{count} messages", pause=0.05)


def omitted(service, kind, reason):
    name = f'kvindex_record_omitted_lines_total{{kind="{kind}",reason="{reason}"}} '
    return float(service.http.get("/metrics").text.partition(name)[2].split()[0])


def writer_of(process):
    def find():
        return next((each for each in process.children() if "folder_process" in str(each.cmdline())), None)

    return wait_for(find, "the writing process")


@pytest.mark.parametrize("form", ["raw", "anonymized"])
def test_the_folder_replays_to_the_services_state_and_has_its_picks(tmp_path, own, form):
    flags = f"--record={tmp_path}", f"--record-as={form}", f"--record-max-bytes={2**19}"
    service = own(ThreadService(*flags))
    engine = service.publisher("kv@a@m")
    for _ in range(500):
        engine.publish([blocks(2, 4) if _ % 2 else blocks(0, 2)])
        engine.publish([removed(13, 14)])
    service.wait_for_pod("a", last_seq=999)
    service.score(**BODY)
    service.http.post("/v1/route", json=BODY).raise_for_status()
    service.http.post("/v1/claims", json=BODY | {"pod": "a"}).raise_for_status()
    (live,) = service.pods()
    service.stop()
    report = report_of(tmp_path)
    assert live.items() <= report["pods"][0].items()
    assert (report["pods"][0]["messages"], report.get("warnings")) == (1000, None)
    picks = [
        (each.pod, each.model, each.prompt_tokens, each.cached_tokens, each.claimed_tokens, each.by_caller)
        for each in lines_of(tmp_path, PickLine)
    ]
    assert picks == [("a", "m", 17, 8, 0, None), ("a", "m", 17, 8, 8, True)]
    (first,) = decode_batch(lines_of(tmp_path, MessageLine)[0].payload).events
    assert (list(first.tokens) == PROMPT[:8]) is (form == "raw")


def test_a_writer_that_hangs_holds_up_nothing_and_its_loss_is_marked(tmp_path, own, monkeypatch):
    monkeypatch.setattr(feed, "MAX_QUEUED_BYTES", 2**16)
    service = own(ThreadService(f"--record={tmp_path}"))
    engine, writer = service.publisher("kv@a@m"), writer_of(psutil.Process())
    writer.suspend()
    for _ in range(300):
        engine.publish([stored(padding=bytes(10_000))])
    service.wait_for_pod("a", last_seq=299, state="live")
    assert service.http.post("/v1/route", json=BODY).json()["pod"] == "a"
    counted = omitted(service, "message", "queue_full")
    counted_picks = omitted(service, "pick", "queue_full")
    writer.resume()
    service.stop()
    report = report_of(tmp_path)
    (pod,) = report["pods"]
    assert (pod["state"], pod["messages"]) == ("partial", 300 - counted)
    assert len(lines_of(tmp_path, PickLine)) == 1 - counted_picks
    assert report["warnings"][0].startswith(f"the recording left out {300 - pod['messages']} messages")


def test_what_the_disk_refuses_is_counted(tmp_path, own):
    folder = tmp_path / "captures"
    service = own(ThreadService(f"--record={folder}"))
    folder.rename(tmp_path / "moved")
    folder.touch()
    engine = service.publisher("kv@a@m")
    for _ in range(5):
        engine.publish([stored()])
    wait_for(lambda: omitted(service, "message", "not_written") == 5, "the count")
    assert omitted(service, "message", "queue_full") == 0


@pytest.mark.parametrize("form", ["raw", "anonymized"])
def test_batches_that_name_no_rank_replay_under_their_sources(tmp_path, own, form):
    context = zmq.Context.instance()
    with context.socket(zmq.XPUB) as first, context.socket(zmq.XPUB) as second:
        flags = [
            f"--connect=tcp://127.0.0.1:{socket.bind_to_random_port('tcp://127.0.0.1')},pod=a,model=m,rank={rank}"
            for rank, socket in ((2, first), (3, second))
        ]
        service = own(ThreadService(*flags, f"--record={tmp_path}", f"--record-as={form}"))
        for socket, event in ((first, blocks(0, 2)), (second, blocks(0, 4))):
            assert socket.poll(10_000)
            socket.send_multipart([b"kv@a@m", bytes(8), msgspec.msgpack.encode([1.0, [event]])])
        wait_for(lambda: [pod["last_seq"] for pod in service.pods()] == [0, 0], "both ranks")
        service.stop()
    held = {pod["dp_rank"]: pod["blocks"] for pod in report_of(tmp_path)["pods"]}
    assert held == {2: {"gpu": 2}, 3: {"gpu": 4}}


def test_after_a_kill_of_the_writer_and_then_of_the_service_all_replays(tmp_path, own):
    service = own(RunningService(f"--record={tmp_path}"))
    engine, process = service.publisher("kv@a@m"), psutil.Process(service.process.pid)
    engine.publish([blocks(0, 2)])
    wait_for_messages(tmp_path, 1)
    writer = writer_of(process)
    writer.kill()
    wait_for(lambda: writer.status() == psutil.STATUS_ZOMBIE, "its end")
    engine.publish([blocks(2, 4)])
    wait_for_messages(tmp_path, 2)
    writer = writer_of(process)
    stop(service, signal.SIGKILL)
    wait_for(lambda: len(report_of(tmp_path)["warnings"]) == 1, "the second file's end")
    (pod,) = report_of(tmp_path)["pods"]
    assert (pod["state"], pod["blocks"]) == ("live", {"gpu": 4})


def test_split_roles_share_a_folder(tmp_path, own, valkey):
    flags = f"--store={valkey.url}", f"--store-prefix={uuid4().hex}", f"--record={tmp_path}"
    ingest, scorer = (own(ThreadService(*flags, f"--role={role}")) for role in ("ingest", "score"))
    ingest.publisher("kv@a@m").publish([stored()])
    scorer.wait_for_pod("a", last_seq=0, state="live")
    scorer.http.post("/v1/route", json=BODY).raise_for_status()
    scorer.stop()
    ingest.stop()
    assert [pod["blocks"] for pod in report_of(tmp_path)["pods"]] == [{"gpu": 4}]
    assert [pick.cached_tokens for pick in lines_of(tmp_path, PickLine)] == [16]


def test_a_folder_that_cannot_be_made_and_a_form_with_no_folder_stop_the_start(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SettingError, match="cannot write"):
        ThreadService(f"--record={tmp_path / 'file'}")
    with pytest.raises(SettingError, match="needs --record"):
        ThreadService("--record-as=anonymized")


def test_record_finds_an_engine_by_its_url(tmp_path, own, record):
    engine = own(MockVllm())
    recorder = record(tmp_path / "c", f"--engine={engine.url}")
    engine.publisher.wait_for_subscriber()
    wait_for_record(tmp_path / "c", seq=engine.cache(PROMPT))
    assert stop(recorder) == 0
    (pod,) = report_of(tmp_path / "c")["pods"]
    assert (pod["pod"], pod["state"], pod["blocks"]) == (engine.pod, "live", {"gpu": 4})
