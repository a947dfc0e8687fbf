"""Warm starts from a file and from a peer."""

import random
import signal
from contextlib import closing

import pytest

from kvindex.errors import SavedStateError
from kvindex.indexer.backends.snapshot import SnapshotReader, write_snapshot
from tests.support.engine import ReplayingPublisher
from tests.support.local_fleet import LocalFleet
from tests.support.ports import free_port
from tests.support.recorded import ROOT
from tests.support.refusal import refusal
from tests.support.saved_streams import assert_goes_on, send_before
from tests.support.service import RunningService, wait_for
from tests.support.wire import PROMPT, blocks, removed, stored

FORMAT_1 = (ROOT / "tests" / "formats" / "snapshot-1").read_bytes()


@pytest.fixture
def engine(own):
    engine = own(closing(ReplayingPublisher("kv@a@m", buffer_steps=3)))
    engine.lose([stored()])
    return engine


def cached(service):
    return {
        row["pod"]: (row["cached_tokens"], row["exact"]) for row in service.score(token_ids=PROMPT)["pods"]
    }


def when_ready(service):
    wait_for(lambda: service.http.get("/readyz").is_success, "readiness")
    return service


def outgrow_the_buffer(engine, service):
    engine.wait_for_subscriber()
    service.wait_for_pod("a", last_seq=0)
    for _ in range(5):
        service.wait_for_pod("a", last_seq=engine.publish([]))


def load(data, fleet, step=2**20):
    with closing(SnapshotReader(fleet.index)) as reader:
        for start in range(0, len(data), step):
            reader.feed(data[start : start + step])
        for stream in reader.finish()[0]:
            fleet.index.adopt(stream)
    return fleet


@pytest.mark.parametrize("step", [1, 2**20])
def test_a_snapshot_opens_whole_now_and_as_version_1_wrote_it(core, step):
    before = LocalFleet()
    send_before(before)
    for data in (b"".join(write_snapshot(before.index, [])), FORMAT_1):
        assert_goes_on(load(data, LocalFleet(), step))


def test_any_damage_or_cut_is_refused_and_loads_nothing():
    rng = random.Random(0)
    for at in range(len(FORMAT_1)):
        flipped = FORMAT_1[:at] + bytes([FORMAT_1[at] ^ 1 << rng.randrange(8)]) + FORMAT_1[at + 1 :]
        for data in (FORMAT_1[:at], flipped, FORMAT_1 + FORMAT_1[at:]):
            fleet = LocalFleet()
            with pytest.raises(SavedStateError):
                load(data, fleet)
            assert (fleet.statuses(), fleet.index.table.entries) == ([], 0)


def test_streams_that_change_while_they_are_saved_are_each_saved_as_of_one_moment():
    fleet, chunks = LocalFleet(), []
    for pod in "abc":
        fleet.send(stored(range(20_000), list(range(80_000))), pod=pod)
    for i, chunk in enumerate(write_snapshot(fleet.index, [])):
        chunks.append(chunk)
        for pod in "abc":
            fleet.send(removed(i), pod=pod)
    statuses = load(b"".join(chunks), LocalFleet()).statuses()
    assert len({status.last_seq for status in statuses}) == 3
    assert {status.blocks["gpu"] + status.last_seq for status in statuses} == {20_000}


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_a_restart_loads_the_snapshot_and_replays_from_its_cursor(engine, tmp_path, ending):
    path = tmp_path / "index"
    flags = [engine.flag, f"--snapshot={path}", *["--snapshot-seconds=0.05"] * (ending == signal.SIGKILL)]
    with RunningService(*flags) as service:
        outgrow_the_buffer(engine, service)
        for _ in range(2 * (ending == signal.SIGKILL)):
            last = service.metric("kvindex_snapshot_saved_seconds")
            wait_for(lambda last=last: service.metric("kvindex_snapshot_saved_seconds") > last, "a save")
        service.process.send_signal(ending)
        service.process.wait()
    engine.lose([removed(14)])
    with RunningService(*flags) as service:
        assert cached(when_ready(service)) == {"a": (12, True)}
    assert ([each.name for each in tmp_path.iterdir()], path.stat().st_mode & 0o777) == (["index"], 0o600)


@pytest.mark.parametrize("messages", [0, 2, 3, 6])
def test_an_engine_that_restarted_while_we_were_down_is_noticed(own, tmp_path, messages):
    address = {"bind": f"ipc://{tmp_path}/events", "replay": f"ipc://{tmp_path}/replay"}
    flags = f"--connect={address['bind']},replay={address['replay']}", f"--snapshot={tmp_path}/index"
    with closing(ReplayingPublisher("kv@a@m", **address)) as old, RunningService(*flags) as service:
        old.wait_for_subscriber()
        for events in ([stored()], [], []):
            service.wait_for_pod("a", last_seq=old.publish(events))
    new = own(closing(ReplayingPublisher("kv@a@m", **address)))
    for i in range(messages):
        new.lose([] if i else [blocks(0, 1)])
    with RunningService(*flags) as service:
        assert cached(when_ready(service)) == ({"a": (4, True)} if messages else {})
        assert [(pod["restarts"], pod["state"]) for pod in service.pods()] == [(1, "live")]


def test_without_a_replay_socket_a_restored_pod_is_partial_until_its_next_message(own, tmp_path):
    endpoint = f"tcp://127.0.0.1:{free_port()}"
    flags = f"--zmq-bind={endpoint}", f"--snapshot={tmp_path}/index"
    engine = own(closing(ReplayingPublisher("kv@a@m", connect=endpoint)))
    with RunningService(*flags) as service:
        engine.wait_for_subscriber()
        service.wait_for_pod("a", last_seq=engine.publish([stored()]))
    with RunningService(*flags) as service:
        engine.wait_for_subscriber()
        assert cached(when_ready(service)) == {"a": (16, False)}
        service.wait_for_pod("a", last_seq=engine.publish([removed(14)]))
        assert cached(service) == {"a": (12, True)}


def test_a_pod_that_was_saved_as_down_gets_no_credit_on_loading(tmp_path):
    with RunningService(f"--snapshot={tmp_path}/index") as service:
        engine = service.publisher("kv@a@m")
        service.wait_for_pod("a", last_seq=engine.publish([stored()]))
        engine.close()
        service.wait_for_pod("a", state="down")
    with RunningService(f"--snapshot={tmp_path}/index") as service:
        assert (cached(service), service.pods()[0]["blocks"]) == ({}, {"gpu": 4})


def test_a_new_replica_starts_from_the_first_peer_that_answers(engine, own):
    key = "--api-key=sesame"
    peer = own(RunningService(key))
    peer.http.post("/v1/pods", json={"endpoint": engine.endpoint, "replay": engine.replay}).raise_for_status()
    outgrow_the_buffer(engine, peer)
    peers = [f"--snapshot-peer={url}" for url in (f"http://127.0.0.1:{free_port()}", peer.url)]
    replica = own(RunningService("--api-key=newer", key, *peers))
    assert cached(when_ready(replica)) == {"a": (16, True)}
    replica.wait_for_pod("a", last_seq=engine.publish([removed(14)]), state="live")
    stranger = own(RunningService(*peers))
    assert "it answered 401" in stranger.log
    assert when_ready(stranger).pods() == []


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (FORMAT_1[:16] + b"\2" + FORMAT_1[17:], "it has version 2"),
        (FORMAT_1[:-20], "it is cut short"),
        (FORMAT_1[:200] + b"?" + FORMAT_1[201:], "a checksum is wrong"),
        (b"some other file of the user's", "not a kvindex snapshot"),
        (b"", "it is cut short"),
    ],
    ids=["newer", "cut", "damaged", "foreign", "empty"],
)
def test_a_bad_snapshot_is_kept_and_named_in_one_line(tmp_path, data, cause):
    path = tmp_path / "index"
    path.write_bytes(data)
    line = refusal(f"--snapshot={path}")
    assert cause in line
    assert str(path) in line
    assert path.read_bytes() == data
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize("name", ["index", "link"])
def test_a_second_replica_with_the_same_snapshot_does_not_start(tmp_path, name):
    (tmp_path / "link").symlink_to("index")
    with RunningService(f"--snapshot={tmp_path}/index"):
        (draft := tmp_path / "index.draft").write_text("being saved")
        assert f"{tmp_path}/index: another running command" in refusal(f"--snapshot={tmp_path}/{name}")
        assert draft.read_text() == "being saved"


def test_a_snapshot_that_cannot_be_written_is_refused_at_the_start_and_counted_later(tmp_path):
    folder = tmp_path / "folder"
    assert "No such file" in refusal(f"--snapshot={folder}/index")
    folder.mkdir()
    with RunningService(f"--snapshot={folder}/index", "--snapshot-seconds=0.05") as service:
        folder.rename(tmp_path / "moved")
        wait_for(lambda: service.metric("kvindex_snapshot_failures_total"), "a failure")
        assert "cannot save the snapshot" in service.log


def test_the_exit_status_is_not_0_if_the_last_snapshot_cannot_be_saved(tmp_path):
    (folder := tmp_path / "folder").mkdir()
    with RunningService(f"--snapshot={folder}/index") as service:
        folder.rename(tmp_path / "moved")
        service.process.terminate()
        assert service.process.wait(20) == 2
        assert "the last snapshot was not saved" in service.log
