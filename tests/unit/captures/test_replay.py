"""Replaying captures: the recorded ones, and files as people save and damage them."""

import gzip
import json
import zlib
from collections import Counter

import pytest

from kvindex.app.captures.lines import read_lines
from kvindex.app.tools.captures.replay import Replay
from kvindex.errors import CaptureError
from tests.support.capture_lines import META, message, query, write
from tests.support.recorded import COMPLETE, EXACT_GIVEN_SETTINGS, capture, lines_of
from tests.support.storage import NAME, TOPIC, kept
from tests.support.wire import CLEARED, removed, stored


def answers(*paths):
    return [(each.predicted_tokens, each.engine_tokens) for each in Replay(paths).run()]


def test_all_the_captures_are_here():
    assert len(COMPLETE) == 25


@pytest.mark.parametrize("name", COMPLETE + EXACT_GIVEN_SETTINGS)
def test_a_capture_is_exact_and_claims_to_be(core, name):
    replay = Replay([capture(name)])
    comparisons = list(replay.run())
    assert [each.predicted_tokens for each in comparisons] == [
        line["cached_tokens"] for line in lines_of(name) if line["type"] == "query"
    ]
    assert "approximate" not in {warning.code for each in comparisons for warning in each.warnings}
    assert {(status.state, status.orphans, status.rejected) for status in replay.summaries()} == {
        ("live", 0, 0)
    }


def test_hits_inside_mamba_blocks_are_never_overestimated(core):
    comparisons = list(Replay([capture("hybrid_mamba_fine")]).run())
    assert all(each.predicted_tokens <= each.engine_tokens and each.warnings for each in comparisons)
    assert sum(each.predicted_tokens for each in comparisons) > 0.8 * sum(
        each.engine_tokens for each in comparisons
    )


def test_unpublished_salts_and_images_are_admitted(core):
    requests = [line["request"] for line in lines_of("old_0_15_salt_mm") if line["type"] == "query"]
    comparisons = Replay([capture("old_0_15_salt_mm")]).run()
    for request, each in list(zip(requests, comparisons, strict=True))[1:]:  # The first precedes every event.
        if "cache_salt" in request or "mm_items" in request or each.predicted_tokens != each.engine_tokens:
            assert "approximate" in {warning.code for warning in each.warnings}


def test_a_shared_tier_that_publishes_again_is_replayed(tmp_path):
    kept_ones = [message(2 + n, n, kept(n), topic=TOPIC) for n in range(3)]
    replay = Replay([write(tmp_path / "shared.jsonl", META, message(1, 0, stored()), *kept_ones)])
    assert list(replay.run()) == []
    assert {status.pod: status.messages for status in replay.summaries()} == {"a": 1, NAME: 3}


SMALL = "".join(json.dumps(line) + "\n" for line in (META, message(1, 0, stored()), query(2, 16))).encode()


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf" + SMALL,
        SMALL.replace(b"\n", b"\r\n"),
        SMALL.replace(b"\n", b"\n \n"),
        SMALL.rstrip(),
        gzip.compress(SMALL, mtime=0),
        gzip.compress(SMALL[:99], mtime=0) + gzip.compress(SMALL[99:], mtime=0) + bytes(9),
        SMALL.partition(b"\n")[2],
        SMALL + b'{"type": "from the future", "t": "x"}\n',
    ],
    ids=["bom", "crlf", "blank lines", "no last newline", "gzip", "joined gzip", "no meta", "unknown line"],
)
def test_a_capture_reads_the_same_however_it_was_saved(tmp_path, content):
    (tmp_path / "c.txt").write_bytes(content)
    assert answers(tmp_path / "c.txt") == [(16, 16)]


@pytest.mark.parametrize(
    ("flags", "fields"),
    [(0, b""), (8, b"name\0"), (2, b""), (12, b"\2\0abname\0"), (24, b"name\0comment\0")],
    ids=["none", "name", "checksum", "extra and name", "name and comment"],
)
def test_a_joined_files_gzip_header_may_lie_across_two_reads(tmp_path, monkeypatch, flags, fields):
    first, second = gzip.compress(SMALL[:199], mtime=1), gzip.compress(SMALL[199:], mtime=1)
    header = second[:3] + bytes([flags]) + second[4:10] + fields
    header += zlib.crc32(header).to_bytes(4, "little")[:2] if flags & 2 else b""
    (tmp_path / "c").write_bytes(first + header + second[10:])
    for size in range(len(first), len(first) + len(header) + 10):
        monkeypatch.setattr("kvindex.app.captures.lines._CHUNK_BYTES", size)
        assert b"".join(line for _, line in read_lines(tmp_path / "c")) == SMALL


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "holds no"),
        (SMALL[:10], "line 1: the file is cut off"),
        (SMALL[:-20] + b"\n", "line 3"),
        (SMALL[:100] + SMALL[-150:], "line 2"),
        (SMALL + b"the end", "line 4"),
        (gzip.compress(SMALL, mtime=0)[:-8] + bytes(8), "Incorrect checksum"),
        (gzip.compress(SMALL, mtime=0)[:12] + bytes(range(200, 250)), "line 1: .*Invalid"),
        (SMALL.decode().encode("utf-16"), "UTF-16"),
        (SMALL.replace(b'"payload": "', b'"payload": "!'), "line 2.*payload"),
        (SMALL.replace(b'"seq": 0', b'"seq": -1'), "line 2.*seq"),
        (SMALL.replace(b"[100,", b"[-1,"), "line 3.*token_ids"),
        (b'{"type": "meta", "format": 2}', "format 2"),
        (b'{"type": "meta", "model": "m", "settings": {"eagle_drop": 7}}', "eagle_drop"),
        (b'{"x":' + b"[" * 100_000, "line 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_capture_names_the_place_and_the_cause(tmp_path, content, cause):
    (tmp_path / "c").write_bytes(content)
    with pytest.raises(CaptureError, match=cause):
        answers(tmp_path / "c")


def test_another_writer_may_use_the_recorders_names_in_its_own_way(tmp_path):
    foreign = [{"type": "dropped", "count": 3}, {"type": "rejected"}, {"type": "end", "t": "noon"}]
    lines = [message(1, 0, stored(), replayed=1), query(2, 16)]
    assert answers(write(tmp_path / "c", META | {"anonymized": "no"}, *lines, *foreign)) == [(16, 16)]
    for line in (*foreign, lines[0]):
        with pytest.raises(CaptureError, match="line 2"):
            answers(write(tmp_path / "c", META | {"has_end": True}, line))


def test_overrides_ranks_and_connections_are_followed(tmp_path):
    down = {"type": "stream", "t": 4, "pod": "a", "dp_rank": 1, "event": "down"}
    lines = [
        META,
        message(1, 0, stored(), rank=1, topic="", pod="a", model="m"),
        query(2, 0),
        query(3, 16, dp_rank=1),
    ]
    path = write(tmp_path / "c", *lines, down, query(5, 0, dp_rank=1))
    assert answers(path) == [(0, 0), (16, 16), (0, 0)]


def test_files_are_merged_by_time(tmp_path):
    events = write(
        tmp_path / "e", META | {"started": 100}, message(1, 0, stored()), message(5, 1, removed(13))
    )
    queries = write(tmp_path / "q", META | {"started": 102}, query(1, 16), query(4, 8))
    assert answers(queries, events) == [(16, 16), (8, 8)]


def test_a_file_cut_at_any_byte_replays_its_whole_lines_and_says_so(tmp_path):
    lines = [
        META | {"has_end": True},
        message(1.5e-7, 0, stored(), replayed=True, note="é\n"),
        query(2.5, 16),
    ]
    whole = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines).encode()
    for size in range(whole.index(b"\n"), len(whole) + 1):
        (tmp_path / "c").write_bytes(whole[:size])
        replay = Replay([tmp_path / "c"])
        assert (len(list(replay.run())), len(replay.timeline.cuts)) == (size >= len(whole) - 1, 1), size


def test_a_cut_gzip_file_replays_every_line_that_can_be_unpacked(tmp_path):
    packed = capture("dense").read_bytes()[:50_000]
    (tmp_path / "c").write_bytes(packed)
    whole_lines = zlib.decompressobj(31).decompress(packed).split(b"\n")[:-1]
    replay = Replay([tmp_path / "c"])
    assert len(list(replay.run())) == sum(json.loads(line)["type"] == "query" for line in whole_lines) > 50
    assert replay.timeline.cuts == [f"{tmp_path / 'c'}, line {len(whole_lines) + 1}: the file is cut off"]


@pytest.mark.parametrize(("until", "blocks"), [(1, [4]), (4.9, [4]), (5, [3])])
def test_until_includes_its_moment_and_counts_from_the_earliest_start(tmp_path, until, blocks):
    first = write(tmp_path / "a", META | {"started": 100}, message(1, 0, stored()))
    second = write(tmp_path / "b", META | {"started": 103}, message(2, 1, removed(14)))
    replay = Replay([second, first])
    list(replay.run(until))
    assert [pod.blocks["gpu"] for pod in replay.summaries()] == blocks


@pytest.mark.parametrize(("until", "blocks"), [(50, 4), (102, 3)])
def test_in_joined_captures_each_part_counts_from_its_own_start(tmp_path, until, blocks):
    first = META | {"started": 100}, message(1, 0, stored())
    replay = Replay([write(tmp_path / "c", *first, META | {"started": 200}, message(2, 1, removed(14)))])
    list(replay.run(until))
    assert replay.summaries()[0].blocks == {"gpu": blocks}


def test_the_summary_counts_churn_gaps_rejects_and_duplication(tmp_path):
    lines = [
        message(1, 0, stored()),
        message(2, 1, removed(14)),
        message(2, 1, removed(14)),
        message(3, 0, stored([1, 2]), pod="b"),
        message(4, 1, CLEARED, stored([1, 2]), pod="b"),
        message(5, 5, {"type": "Other"}, pod="b"),
    ]
    replay = Replay([write(tmp_path / "c", *lines)])
    list(replay.run())
    assert [
        (
            p.messages,
            p.stored_blocks,
            p.removed_blocks,
            p.clears,
            p.gaps,
            p.rejected_by_reason,
            p.duplicated_blocks,
        )
        for p in replay.summaries()
    ] == [(2, 4, 1, 0, 0, {}, 2), (3, 4, 0, 1, 1, {"event_type": 1}, 2)]


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("eagle_drop", "eagle_drop=true"),
        ("dense_full_report", "full_reports=true"),
    ],
)
def test_a_missing_setting_is_the_commonest_hint(tmp_path, name, setting):
    meta, *lines = lines_of(name)
    comparisons = Replay([write(tmp_path / "c", meta | {"settings": {}}, *lines)]).run()
    hints = Counter(each.cause.hint for each in comparisons if each.cause)
    assert setting in hints.most_common(1)[0][0]
