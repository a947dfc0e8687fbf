"""A folder of rotating captures: its limit, its faults, and the replay of several replicas' files."""

import errno
import os
import random
import shutil
import stat
import zlib

import msgspec
import pytest

from kvindex.app.captures import folder, lines
from kvindex.app.captures.anonymizer import Anonymizer
from kvindex.app.captures.capture import DroppedLine, MessageLine, Meta, PickLine, encode_line
from kvindex.app.captures.folder import FolderWriter
from kvindex.app.tools.captures.anonymized import anonymize_files
from kvindex.app.tools.captures.replay import Replay
from kvindex.app.tools.captures.timeline import Timeline
from kvindex.errors import CaptureError
from tests.support.capture_lines import write
from tests.support.wire import removed, stored

LIMIT = 2**17
STARTED = 1_760_000_000.123456


def step(seq, t=None, **fields):
    """Stores a prompt of 4 blocks, and removes that of ten steps before."""
    tokens = random.Random(seq).choices(range(10**5), k=16)
    events = [stored([4 * seq + n for n in range(1, 5)], tokens)]
    events += [removed(*(4 * (seq - 10) + n for n in range(1, 5)))] * (seq >= 10)
    payload = msgspec.msgpack.encode([float(seq), events, 0])
    return MessageLine(seq, payload, "kv@a@m", t=seq if t is None else t, **fields)


def writer_to(path, name="a", limit=LIMIT, report=pytest.fail, **meta):
    return FolderWriter(path, limit, Meta(started=STARTED, recording=name * 8, **meta), report)


def record(path, name, records, anonymized=None, **meta):
    writer, anonymizer = writer_to(path, name, anonymized=anonymized, **meta), Anonymizer()
    for line in records:
        writer.write(anonymizer.rewrite(line) if anonymized else line)
    writer.finish()


def replayed(*paths):
    replay = Replay(paths)
    list(replay.run())
    (pod,) = replay.summaries()
    return pod, replay.timeline


def size_of(path):
    return sum(each.stat().st_size for each in path.iterdir())


@pytest.mark.parametrize("seconds_apart", [1, 0])
def test_rotated_files_replay_as_one(tmp_path, seconds_apart):
    record(tmp_path / "f", "a", (step(seq, seq * seconds_apart) for seq in range(400)))
    files = sorted((tmp_path / "f").iterdir())
    assert len(files) > 5
    assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o600}
    assert stat.S_IMODE((tmp_path / "f").stat().st_mode) == 0o700
    for paths in ([tmp_path / "f"], files[::-1]):
        pod, timeline = replayed(*paths)
        assert (pod.state, pod.messages, pod.blocks, timeline.cuts) == ("live", 400, {"gpu": 40}, [])
    times = [time for time, *_ in Timeline(files).entries()]
    assert times == pytest.approx([seq * seconds_apart for seq in range(400)], abs=1e-4)


def test_replicas_keep_one_limit_and_remove_only_finished_captures(tmp_path):
    (tmp_path / "mine.txt").touch()
    busy, quiet = writer_to(tmp_path, "a"), writer_to(tmp_path, "b")
    quiet.write(PickLine("a", "m", 17, 16))
    quiet.flush()
    for seq in range(3000):
        busy.write(step(seq))
        if not seq % 7:
            busy.flush()
            assert size_of(tmp_path) <= LIMIT
    busy.finish()
    quiet.finish()
    assert size_of(tmp_path) > 0.8 * LIMIT
    assert (tmp_path / "mine.txt").exists()
    pod, timeline = replayed(tmp_path)
    assert (pod.state, pod.last_seq, pod.blocks, pod.gaps) == ("partial", 2999, {"gpu": 40}, 0)
    assert not timeline.cuts
    assert isinstance(next(Timeline([tmp_path]).entries())[3], PickLine)


@pytest.mark.parametrize("is_last", [False, True])
def test_what_a_full_disk_costs_is_marked(tmp_path, monkeypatch, is_last):
    warnings, real_write = [], os.write

    def full(descriptor, data):
        real_write(descriptor, data[:3])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(folder, "RETRY_SECONDS", 0)
    writer = writer_to(tmp_path / "f", report=warnings.append)
    for seq in range(25 if is_last else 40):
        with monkeypatch.context() as patch:
            if 20 <= seq < 25:
                patch.setattr(os, "write", full)
            writer.write(step(seq))
            writer.write(PickLine("a", "m", 17, 0, t=seq))
            writer.flush()
    writer.finish()
    assert len(warnings) == 1
    assert "No space left" in warnings[0]
    anonymize_files([tmp_path / "f"], tmp_path / "safe", False)
    for path in (tmp_path / "f", tmp_path / "safe"):
        pod, timeline = replayed(path)
        assert (pod.state, pod.messages) == ("partial", 20 if is_last else 35)
        assert (timeline.omitted.messages, timeline.omitted.picks) == (5, 5)


@pytest.mark.parametrize(("disk_bytes", "last_seq"), [(LIMIT // 3, 1999), (0, 399)])
def test_a_small_disk_keeps_the_newest_and_a_full_one_some(tmp_path, monkeypatch, disk_bytes, last_seq):
    writer, usage = writer_to(tmp_path, report=lambda _: None), shutil.disk_usage(tmp_path)
    for seq in range(2000):
        if seq == 400:
            monkeypatch.setattr(shutil, "disk_usage", lambda p: usage._replace(free=disk_bytes - size_of(p)))
        writer.write(step(seq))
    writer.finish()
    assert last_seq <= replayed(tmp_path)[0].last_seq < last_seq + 100
    assert 2 * LIMIT // folder.PARTS <= size_of(tmp_path) <= LIMIT // 3


def test_a_line_past_half_the_limit_is_left_out_and_a_large_one_has_its_own_file(tmp_path):
    junk = random.Random(0).randbytes(LIMIT)
    large = [MessageLine(2 + n, junk[:size], "kv@a@m", t=2) for n, size in enumerate([LIMIT // 4, LIMIT])]
    record(tmp_path, "a", [step(0), step(1), *large])
    pod, timeline = replayed(tmp_path)
    assert (pod.rejected_by_reason, timeline.omitted.messages) == ({"payload": 1, "limit": 1}, 1)


@pytest.mark.parametrize("anonymized", [None, True])
def test_replicas_that_hear_the_same_engine_count_it_once(tmp_path, anonymized):
    for name, lag in (("a", 0), ("b", 2.5)):
        records = [step(seq, seq + lag) for seq in range(5)] + [DroppedLine("a", 0, "m", t=5 + lag)]
        records += [step(seq, 6 + seq + lag) for seq in range(30)]
        record(tmp_path, name, [*records, PickLine("a", "m", 17, 0, t=40)], anonymized)
    pod, _ = replayed(tmp_path)
    assert (pod.state, pod.messages, pod.restarts, pod.blocks) == ("live", 35, 1, {"gpu": 40})
    assert sum(isinstance(entry[3], PickLine) for entry in Timeline([tmp_path]).entries()) == 2


@pytest.mark.parametrize(("anonymized", "state"), [(None, "live"), (True, "partial")])
@pytest.mark.parametrize("leased", [None, True])
def test_a_stream_goes_on_in_another_replicas_files(tmp_path, anonymized, state, leased):
    stays = [PickLine("a", "m", 17, 0, t=99)] if leased else []
    record(tmp_path, "a", [*map(step, range(20)), *stays], anonymized, leased=leased)
    second = (step(seq, seq + 0.1) for seq in range(20 if leased else 5, 50))
    record(tmp_path, "b", second, anonymized, leased=leased)
    pod, _ = replayed(tmp_path)
    assert (pod.state, pod.last_seq, pod.restarts, pod.blocks) == (state, 49, 0, {"gpu": 40})


@pytest.mark.parametrize("anonymized", [None, True])
def test_a_restarted_service_that_has_the_history_replayed_loses_nothing(tmp_path, anonymized):
    record(tmp_path, "a", map(step, range(20)), anonymized)
    record(tmp_path, "b", (step(seq, 100, replayed=True) for seq in range(25)), anonymized)
    pod, _ = replayed(tmp_path)
    assert (pod.state, pod.last_seq, pod.restarts, pod.blocks) == ("live", 24, 0, {"gpu": 40})


@pytest.mark.parametrize("is_gzip", [True, False])
def test_a_killed_writers_file_can_be_joined_to_the_next(tmp_path, monkeypatch, is_gzip):
    def content(steps):
        text = b"".join(map(encode_line, [Meta(started=STARTED, has_end=True), *map(step, steps)]))
        packer = zlib.compressobj(1, wbits=31)
        return packer.compress(text) + packer.flush(zlib.Z_SYNC_FLUSH) if is_gzip else text

    record(tmp_path / "next", "b", map(step, range(20, 25)))
    following = next((tmp_path / "next").iterdir()).read_bytes()
    killed, rng = content(range(20)), random.Random(0)
    for cut in [0, *rng.sample(range(1, 200), 40)]:
        monkeypatch.setattr(lines, "_CHUNK_BYTES", rng.choice([7, 100, 2**16]))
        joined = killed[: len(killed) - cut] + (following if is_gzip else zlib.decompress(following, 31))
        (tmp_path / "c").write_bytes(joined)
        pod, timeline = replayed(tmp_path / "c")
        assert (pod.last_seq, pod.state) == (24, "live" if pod.messages == 25 else "partial")
        assert pod.messages >= (21 if cut else 25)
        assert "joined is cut off" in timeline.cuts[0]


def test_an_empty_folder_and_another_writers_lines_of_our_newer_names(tmp_path):
    with pytest.raises(CaptureError, match="a directory in which no"):
        Timeline([tmp_path])
    theirs = {"type": "meta", "recording": 7}, {"type": "pick", "pod": 1}, {"type": "omitted", "picks": "x"}
    assert not list(Timeline([write(tmp_path / "c", *theirs)]).entries())
