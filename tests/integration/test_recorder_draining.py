"""The end of a recording: all that was sent is kept, and a loss shows in the file and the exit status."""

import signal
import threading
import time
from contextlib import closing, contextmanager

import msgspec
import pytest

from tests.support.engine import ReplayingPublisher
from tests.support.recorders import ANYWHERE, report_of, stop, wait_for_record
from tests.support.wire import blocks, stored

STEPS = 1800


def burst(engine, steps=STEPS, tokens=512):
    for step in range(steps):
        hashes = range(1 + step * tokens, 1 + step * tokens + tokens // 16)
        engine.publish([stored(hashes, list(range(step, step + tokens)), size=16)])


@contextmanager
def never_pausing(engine, clock=time.time):
    def publish():
        while not done.wait(0.002):
            engine.publish_payload(msgspec.msgpack.encode([clock(), [], 0]))

    done, thread = threading.Event(), threading.Thread(target=publish)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def pod_in(path):
    (pod,) = report_of(path)["pods"]
    return pod


@pytest.mark.parametrize(("number", "flags"), [(signal.SIGTERM, ["--anonymize"]), (signal.SIGINT, [])])
def test_a_burst_before_a_signal_is_kept(tmp_path, record, publisher, number, flags):
    recorder = record(path := tmp_path / "c", ANYWHERE, *flags)
    engine = publisher(recorder)
    recorder.process.send_signal(signal.SIGSTOP)  # So that all of it still waits when the signal comes.
    burst(engine)
    recorder.process.send_signal(number)
    assert stop(recorder, signal.SIGCONT) == 0
    assert pod_in(path)["messages"] == STEPS


@pytest.mark.slow
def test_a_burst_before_the_end_of_seconds_is_kept(tmp_path, record, own):
    engine = own(closing(ReplayingPublisher("kv@a@m")))
    engine.socket.sndhwm = 0
    burst(engine)
    recorder = record(path := tmp_path / "c", engine.flag, "--anonymize", "--seconds=0.1")
    assert recorder.process.wait(120) == 0
    assert pod_in(path)["messages"] == STEPS


def test_messages_that_are_held_for_a_replay_are_kept_and_their_gap_is_an_error(tmp_path, record, own):
    engine = own(closing(ReplayingPublisher("kv@a@m")))
    recorder = record(path := tmp_path / "c", engine.flag)
    engine.wait_for_subscriber()
    wait_for_record(path, seq=engine.publish([blocks(0, 1)]))
    engine.answers = False
    engine.lose([blocks(1, 2)])
    last = engine.publish([blocks(2, 4)])
    assert stop(recorder) == 2
    assert "messages of a were lost" in recorder.log
    assert pod_in(path)["last_seq"] == last
    assert pod_in(path)["state"] == "partial"


@pytest.mark.parametrize("offset", [0, -3600, 3600])
def test_an_engine_that_never_pauses_does_not_keep_it_running(tmp_path, record, publisher, offset):
    recorder = record(path := tmp_path / "c", ANYWHERE)
    with never_pausing(publisher(recorder), lambda: time.time() + offset):
        wait_for_record(path, seq=0)
        assert stop(recorder) == 0
    assert pod_in(path)["state"] == "live"


def test_a_second_signal_cuts_the_drain_and_says_so(tmp_path, record, publisher):
    (path := tmp_path / "c").write_text("old")
    recorder, draft = record(path, ANYWHERE, "--force"), tmp_path / "c.draft"
    with never_pausing(publisher(recorder), lambda: 0.0):  # No message ever seems to be from after the stop.
        wait_for_record(draft, seq=0)
        recorder.process.terminate()
        recorder.wait_for_line("draining")
        assert stop(recorder) == 2
    assert "the last messages of a may be lost" in recorder.log
    assert pod_in(draft)["state"] == "partial"
    assert path.read_text() == "old"


def test_a_full_queue_shows_in_the_file_and_the_status(tmp_path, record, publisher):
    recorder = record(path := tmp_path / "c", ANYWHERE, "--anonymize", "--max-held-bytes=1000")
    engine = publisher(recorder)
    wait_for_record(path, seq=engine.publish([]))
    burst(engine, 60, 2**18)
    assert stop(recorder) == 2
    assert pod_in(path)["state"] == "partial"


def test_a_frame_past_the_limit_is_a_loss(tmp_path, record, publisher):
    recorder = record(path := tmp_path / "c", ANYWHERE, "--max-frame-bytes=2000")
    engine = publisher(recorder)
    burst(engine, 1, 2048)
    wait_for_record(path, seq=engine.publish([]))
    assert stop(recorder) == 2
    assert "messages of a were lost" in recorder.log


def test_a_pod_past_the_limit_of_streams_is_a_loss(tmp_path, record, publisher):
    recorder = record(path := tmp_path / "c", ANYWHERE, "--max-streams=1")
    engine = publisher(recorder)
    wait_for_record(path, seq=engine.publish([]))
    engine.socket.send_multipart([b"kv@b@m", bytes(8), msgspec.msgpack.encode([time.time(), [], 0])])
    assert stop(recorder) == 2
    assert "messages of b were lost" in recorder.log
