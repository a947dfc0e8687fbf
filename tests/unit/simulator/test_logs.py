"""Traces as gateways log them: wrapped, in other units, in several files and with odd lines."""

import asyncio
import gzip
import json

import pytest

from kvindex.app.cli.main import run
from kvindex.app.settings import Settings
from kvindex.app.tools.demo.vocabulary import write_tokenizer
from kvindex.app.tools.simulator.assumptions import Assumptions
from kvindex.app.tools.simulator.trace import TraceOptions, read_trace
from kvindex.errors import KvindexError
from tests.support.recorded import capture
from tests.support.traces import MOONCAKE, chats, write

BODY = {"model": "m", "prompt": list(range(33)), "max_tokens": 4096}
USAGE = {"prompt_tokens": 33, "completion_tokens": 20}
UNIX = 1_760_000_000


@pytest.fixture
def read(tmp_path):
    write_tokenizer(tmp_path)
    settings = Settings(tokenizer=(f"m={tmp_path}",))

    def read(*files, **options):
        paths = [tmp_path / f"{number}.log" for number in range(len(files))]
        for path, content in zip(paths, files, strict=True):
            write(path, content) if isinstance(content, list) else path.write_bytes(content)
        return asyncio.run(read_trace(paths, TraceOptions(**options), settings, Assumptions()))

    return read


def events(*chunks):
    return "".join(f"event: x\r\ndata: {json.dumps(chunk)}\r\n\r\n" for chunk in chunks) + "data: [DONE]\n\n"


@pytest.mark.parametrize(
    "line",
    [
        BODY | {"usage": USAGE},
        BODY | {"completion_tokens": "20"},
        {"request": BODY, "usage": {"output_tokens": 20.0}},
        {"request": {"method": "POST", "body": BODY}, "response": {"status": 200, "body": {"usage": USAGE}}},
        {"request": "POST /v1/completions", "request_body": json.dumps(BODY), "usage": json.dumps(USAGE)},
        {"body": json.dumps(BODY), "response": json.dumps({"usage": USAGE})},
        {"request": json.dumps({"body": json.dumps(BODY)}), "response": {"meta_info": USAGE}},
        {"body": BODY, "usage": None, "response": [{"usage": {"output_tokens": 1}}, {"usage": USAGE}]},
        {"body": BODY, "response_body": events({"usage": None}, {"usage": USAGE})},
        {"body": BODY, "response": events({"usage": {"output_tokens": 20}}, {"type": "message_stop"})},
        {"body": BODY, "response": events({"response": {"usage": {"output_tokens": 20}}})},
        {"body": BODY | {"max_tokens": "20"}, "response": "It is noon."},
        {"model": "m", "token_ids": [str(n) for n in range(33)], "max_tokens": 20.0},
        {"model": "m", "prompt": [float(n) for n in range(33)], "output_length": "20.0"},
    ],
)
def test_a_request_and_its_real_length_however_they_are_wrapped(read, line):
    assert read([line]).requests == read([BODY | {"output_length": 20}]).requests


def test_one_hash_id_in_three_spellings_and_digests_that_look_like_numbers(read):
    lines = [MOONCAKE | {"hash_ids": ids} for ids in ([10, 2], [10.0, "2"], ["1e1", "02"])]
    assert [list(request.ids) for request in read(lines).requests] == [[0, 1], [0, 1], [2, 3]]


@pytest.mark.parametrize(
    "save",
    [
        json.dumps,
        lambda lines: json.dumps(lines, indent=2).replace("\n", "\r\n"),
        lambda lines: "\n".join(json.dumps(line, indent=2) for line in lines),
        lambda lines: "\n".join(
            json.dumps({name: value if name == "hash_ids" else str(value) for name, value in line.items()})
            for line in lines
        ),
    ],
)
def test_an_array_indented_objects_and_numbers_in_quotes(read, save):
    lines = chats(150)
    assert read(gzip.compress(b"\xef\xbb\xbf" + save(lines).encode())) == read(lines)


def test_several_files_are_one_trace(read):
    lines = chats(50)
    whole, parted = read(lines), read(lines[:20], [], lines[20:])
    assert parted == whole
    assert [each.arrival for each in read(lines[1::2], lines[::2]).requests] == [
        each.arrival for each in whole.requests
    ]


@pytest.mark.parametrize(
    ("field", "spell"),
    [
        ("timestamp", lambda t: UNIX + t),
        ("timestamp", lambda t: str(UNIX + t)),
        ("timestamp", lambda t: int((UNIX + t) * 1e3)),
        ("timestamp", lambda t: int((UNIX + t) * 1e6)),
        ("timestamp", lambda t: int((UNIX + t) * 1e9)),
        ("timestamp", lambda t: 1000 * t),
        ("timestamp", lambda t: f"2026-01-01 10:00:{t:06.3f} UTC"),
        ("ts", lambda t: UNIX + t),
        ("@timestamp", lambda t: f"2026-01-01T10:00:{t:06.3f}+0100"),
    ],
)
def test_times_whose_unit_shows(read, field, spell):
    times = [n / 4 for n in range(40)]
    trace = read([BODY | {field: spell(t)} for t in times])
    assert [request.arrival for request in trace.requests] == pytest.approx(times, abs=1e-5)


@pytest.mark.parametrize(
    ("step", "unit", "seconds"),
    [
        (0.25, "s", 0.25),
        (30.5, "s", 30.5),
        (1, "s", 1),
        (250_000, "us", 0.25),
        (1e7, "ns", 0.01),
        (2, "ms", 0.002),
    ],
)
def test_an_unclear_unit_is_asked_for(read, step, unit, seconds):
    lines = [MOONCAKE | {"timestamp": n * step} for n in range(400)]
    with pytest.raises(KvindexError, match="give --time-unit"):
        read(lines)
    assert read(lines, time_unit=unit).requests[-1].arrival == pytest.approx(399 * seconds)


@pytest.mark.parametrize("step", [10, 60])
def test_whole_seconds_far_apart_are_not_taken_for_milliseconds_in_a_log(read, step):
    lines = [BODY | {"timestamp": n * step} for n in range(40)]
    with pytest.raises(KvindexError, match="give --time-unit"):
        read(lines)
    assert read(lines, time_unit="s").requests[-1].arrival == 39 * step


@pytest.mark.parametrize(
    ("line", "step", "warns"),
    [(MOONCAKE, 30, True), (MOONCAKE, 150, False), (BODY, 300, True), (BODY, 2000, False)],
)
def test_milliseconds_that_could_be_seconds_get_a_warning(read, line, step, warns):
    trace = read([line | {"timestamp": n * step} for n in range(40)])
    assert trace.requests[-1].arrival == pytest.approx(39 * step / 1000)
    assert any("--time-unit s" in warning for warning in trace.warnings) is warns


def test_a_duration_is_no_time(read):
    assert read([BODY | {"time": 0.35}, BODY | {"time": 1.2}]).assumed_rate == 4


def test_odd_lines_are_counted_by_cause_and_the_rest_is_as_without_them(read, tmp_path):
    good = [{"timestamp": UNIX + n, "request": BODY, "usage": USAGE} for n in range(50)]
    image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}
    odd = {
        "needs_engine": {"request": {"model": "m", "messages": [image]}},
        "no_tokenizer": {"request": {"model": str(tmp_path / "none"), "prompt": "Hello"}},
        "too_long": {"usage": {"completion_tokens": 10**6}},
        "no_prompt": {"request": "GET /health"},
        "no_time": {"timestamp": 0},
        "failed": {"status": "429"},
        "invalid": {"usage": {"completion_tokens": -1}},
        "not_json": {"request": json.dumps(BODY)[:40]},
    }
    lines = [json.dumps(line) for line in (*good, *(good[0] | each for each in odd.values()))]
    trace = read("\n".join(["[INFO] listening, at last", *lines, lines[0][:30]]).encode())
    assert trace.skipped == dict.fromkeys(odd, 1) | {"not_json": 3}
    assert [each._replace(output_tokens=20) for each in trace.requests] == read(good).requests
    assert trace.notes[0].startswith("Left out: 10 of 60 lines (3 cut short or not JSON, ")
    assert any("0.log, line 52: " in each and "--" not in each for each in trace.warnings)


def test_many_odd_lines_fail_unless_they_are_allowed(read):
    lines = [MOONCAKE] * 7 + [{}] * 3
    with pytest.raises(KvindexError, match=r"3 of 10 lines .*--max-skipped 0.2.*line 8: needs"):
        read(lines)
    assert read(lines, max_skipped=0.3).skipped == {"no_prompt": 3}
    with pytest.raises(KvindexError, match="1,000 of 1,000 lines"):
        read([{}] * 5000)
    with pytest.raises(KvindexError, match="5,000 of 5,000 lines"):
        read([{}] * 5000, max_skipped=1)


def test_a_limit_stands_in_only_where_the_log_has_little_usage(read):
    told, small = BODY | {"usage": USAGE}, BODY | {"max_tokens": 5}
    trace = read([told, told, BODY | {"max_tokens": 10**6}, small])
    assert [request.output_tokens for request in trace.requests] == [20, 20, 20, 5]
    assert "2 of 4 lines, so the mean" in trace.notes[0]
    trace = read([told, BODY, small])
    assert [request.output_tokens for request in trace.requests] == [20, 4096, 5]
    assert trace.warnings == trace.notes
    assert "2 of 3 lines, so the request's limit (max_tokens" in trace.notes[0]
    assert read([told]).notes == []


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"TIMESTAMP,ContextTokens,GeneratedTokens\n0,600,5\n", "looks like CSV.*hash_ids"),
        (b"Hello\n", "is not JSON"),
        (json.dumps([MOONCAKE] * 3).encode()[:-9], "begins as one JSON array"),
        (b"[]", "holds no request"),
    ],
)
def test_a_file_that_is_no_trace_is_told_so(read, content, cause):
    with pytest.raises(KvindexError, match=cause):
        read(content)


def test_a_capture_is_left_to_replay(capsys):
    assert run(["simulate", str(capture("vllm-server-restart"))]) == 2
    assert "is a capture of engines' events, which `kvindex replay` reads" in capsys.readouterr().err


def test_requests_keep_their_model_and_a_label_for_their_salt(read):
    salts = ["tenant-b", None, "tenant-a", "tenant-b"]
    trace = read([*(BODY | {"cache_salt": salt} for salt in salts), BODY | {"model": "n"}])
    assert [each.salt_label for each in trace.requests] == ["salt 1", "", "salt 2", "salt 1", ""]
    assert [each.model for each in trace.requests] == [*"mmmmn"]


def test_the_command_reports_what_it_left_out_and_shows_no_salt(tmp_path, capsys):
    first = write(tmp_path / "a.log", [BODY | {"cache_salt": "SECRET"}] * 9)
    second, page = write(tmp_path / "b.log", [{}]), tmp_path / "page.html"
    assert run(["simulate", str(first), str(second), "--json", f"--report={page}"]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["skipped"] == {"no_prompt": 1}
    assert "b.log, line 1" in err
    assert "max_tokens" in err
    assert "Left out: 1 of 10 lines" in page.read_text()
    assert "SECRET" not in out + page.read_text()
    assert run(["simulate", str(first), str(first)]) == 2
    assert "given twice" in capsys.readouterr().err
