"""A replay's timeline, its text round a change, and the page's file."""

import json
import stat

import pytest

from kvindex.app.captures.capture import PickLine
from kvindex.app.tools.captures.replay import Replay
from kvindex.app.tools.demo.vocabulary import write_tokenizer
from tests.support.capture_lines import META, message, query, write
from tests.support.commands import assert_refused, kvindex
from tests.support.incidents import Scene, lines, write_capture
from tests.support.wire import CLEARED, HASHES, removed, stored

SCENE = Scene(seconds=200, rate=2, blocks=600, restart=50, stamp=120, stamp_lead=b"\x1b[2J<b>")


@pytest.fixture(scope="module")
def fleet_file(tmp_path_factory):
    return write_capture(tmp_path_factory.mktemp("fleet") / "fleet.jsonl", SCENE)


def periods_of(path, *records):
    replay = Replay([write(path, META, *records)])
    list(replay.run())
    return replay.activity.periods()


def test_the_timeline_adds_up_to_the_totals(fleet_file):
    report = json.loads(kvindex("replay", fleet_file, "--json").stdout)
    rows = [row for period in report["timeline"] for row in period["pods"]]
    picks = [line for line in lines(SCENE) if isinstance(line, PickLine)]
    for pod in report["pods"]:
        own = [row for row in rows if row["pod"] == pod["pod"]]
        assert sum(row["stored_blocks"] for row in own) == pod["stored_blocks"]
        assert sum(row["evicted_blocks"] for row in own) == pod["removed_blocks"]
        assert sum(row["restarts"] for row in own) == pod["restarts"]
    assert sum(each["cached_tokens"] for each in report["timeline"]) == sum(p.cached_tokens for p in picks)
    assert sum(each["models"][0]["requests"] for each in report["timeline"] if each["models"]) == len(picks)


def test_a_lifetime_runs_from_store_to_eviction_and_ends_with_a_clear(tmp_path):
    events = {0: stored(), 7: removed(HASHES[-1]), 8: CLEARED, 20: stored(), 23: removed(HASHES[0])}
    records = [message(t, seq, event) for seq, (t, event) in enumerate(events.items())]
    periods = periods_of(tmp_path / "c", *records)
    assert {each.t: each.lifetime_seconds for each in periods if each.evicted_blocks} == {7: 7, 23: 3}
    assert [each.t for each in periods if each.resets] == [8]


@pytest.mark.parametrize("end", [86_400, 1e12])
def test_a_long_capture_has_few_periods(tmp_path, end):
    periods = periods_of(tmp_path / "c", message(0, 0, stored()), message(end, 1, removed(*HASHES)))
    assert 20 < len(periods) <= 120
    assert sum(each.seconds for each in periods) == end


def test_a_request_with_a_query_and_a_pick_counts_once(tmp_path):
    pick = {"type": "pick", "pod": "a", "model": "m", "prompt_tokens": 9, "cached_tokens": 9}
    (period,) = periods_of(tmp_path / "c", pick, query(0, 0))
    assert (period.requests, period.hit_rate) == (1, 0)


@pytest.mark.parametrize("until", ["2026-01-30T12:00:00Z", "-5"])
def test_until_before_the_capture_is_told_its_span(fleet_file, until):
    result = kvindex("replay", fleet_file, f"--until={until}")
    assert_refused(result, "(2026-01-31T12:00:0")
    assert "to 2026-01-31T12:03:1" in result.stderr


def test_a_tokenizer_shows_the_text_as_text_and_makes_the_page_private(fleet_file, tmp_path):
    write_tokenizer(tmp_path)
    page = tmp_path / "page.html"
    result = kvindex("replay", fleet_file, f"--tokenizer=m={tmp_path}", "--report", page)
    assert "\\x1b[2J<b>1" in result.stdout
    assert "\x1b" not in result.stdout
    assert "&lt;b&gt;1" in page.read_text()
    assert stat.S_IMODE(page.stat().st_mode) == 0o600
    assert "text_before" not in kvindex("replay", fleet_file, "--json").stdout


def test_the_page_replaces_no_file_unasked_and_never_a_capture(fleet_file, tmp_path):
    page = tmp_path / "page.html"
    page.write_text("mine")
    assert_refused(kvindex("replay", fleet_file, "--report", page), "--force")
    assert_refused(kvindex("replay", fleet_file, "--report", fleet_file, "--force"), "a capture")
    assert page.read_text() == "mine"


@pytest.mark.parametrize("records", [[], [message(0, 0, stored())]])
def test_a_capture_with_next_to_nothing_has_a_page(tmp_path, records):
    page = tmp_path / "page.html"
    assert kvindex("replay", write(tmp_path / "c", META, *records), "--report", page).returncode == 0
    assert "No changes were found" in page.read_text()
