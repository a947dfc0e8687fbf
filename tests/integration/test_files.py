"""Each file has one writer, and only a complete file replaces it."""

import resource
import signal
import stat
import subprocess
import sys

import pytest

from tests.support.commands import assert_refused, kvindex
from tests.support.recorded import capture
from tests.support.recorders import ANYWHERE, report_of, stop, wait_for_record
from tests.support.service import RunningService
from tests.support.traces import MOONCAKE, write
from tests.support.wire import stored


@pytest.fixture(params=["simulate", "anonymize"])
def command(request, tmp_path_factory):
    """Arguments that write a whole file, to be followed by its name."""
    if request.param == "anonymize":
        return "record", "--anonymize", "--from", capture("dense"), "--out"
    return "simulate", write(tmp_path_factory.mktemp("trace") / "trace", [MOONCAKE]), "--report"


@pytest.fixture
def old(tmp_path):
    (path := tmp_path / "file").write_text("old")
    return path


def test_on_a_full_disk_the_old_file_stays(command, old):
    result = subprocess.run(
        [sys.executable, "-B", "-m", "kvindex", *command, old, "--force"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000)),
        capture_output=True,
        text=True,
    )
    assert_refused(result, f"cannot write {old}: File too large")
    assert old.read_text() == "old"
    assert list(old.parent.iterdir()) == [old]


def test_a_symlink_is_followed(command, old):
    (link := old.with_name("link")).symlink_to(old)
    kvindex(*command, link, "--force").check_returncode()
    assert link.is_symlink()
    assert old.read_text() != "old"


def test_a_pipe_is_written_directly(command):
    output = subprocess.check_output([sys.executable, "-m", "kvindex", *command, "/dev/stdout"], text=True)
    assert output.lower().startswith(("<!doctype", '{"type":"meta"'))


def test_a_report_keeps_the_mode_of_the_old_one(old):
    old.chmod(0o640)
    kvindex("simulate", write(old.with_name("t"), [MOONCAKE]), "--report", old, "--force").check_returncode()
    assert stat.S_IMODE(old.stat().st_mode) == 0o640


@pytest.mark.parametrize("name", ["file", "file.draft", "file.lock"])
def test_force_does_not_take_a_running_recorders_files(command, old, record, name):
    record(old, ANYWHERE, "--force")
    assert_refused(kvindex(*command, old.with_name(name), "--force"), "another running command")


def test_force_does_not_take_a_running_services_snapshot(tmp_path):
    with RunningService(f"--snapshot={tmp_path}/index"):
        result = kvindex("record", ANYWHERE, "--out", tmp_path / "index", "--force")
    assert_refused(result, "another running command")


def test_a_recording_replaces_the_old_file_only_at_its_end(old, record, publisher):
    recorder = record(old, ANYWHERE, "--force")
    wait_for_record(old.with_name("file.draft"), seq=publisher(recorder).publish([stored()]))
    assert old.read_text() == "old"
    stop(recorder)
    assert report_of(old)["pods"][0]["blocks"] == {"gpu": 4}
    assert list(old.parent.iterdir()) == [old]


def test_a_killed_recorders_draft_replays_and_is_not_destroyed_unasked(command, old, record, publisher):
    recorder, draft = record(old, ANYWHERE, "--force"), old.with_name("file.draft")
    wait_for_record(draft, seq=publisher(recorder).publish([stored()]))
    stop(recorder, signal.SIGKILL)
    assert old.read_text() == "old"
    old.unlink()
    assert_refused(kvindex(*command, old), "file.draft exists")
    assert report_of(draft)["pods"][0]["blocks"] == {"gpu": 4}
    assert kvindex(*command, old, "--force").returncode == 0


def test_a_draft_is_not_destroyed_by_the_run_that_reads_it(old):
    (draft := old.with_name("file.draft")).write_bytes(capture("dense").read_bytes())
    result = kvindex("record", "--anonymize", "--from", draft, "--out", old, "--force")
    assert_refused(result, "both read and written")


def test_another_programs_lock_file_is_not_removed(command, tmp_path):
    (lock := tmp_path / "file.lock").write_text("theirs")
    kvindex(*command, tmp_path / "file").check_returncode()
    assert lock.read_text() == "theirs"
