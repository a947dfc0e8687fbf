"""`kvindex simulate`: its traces, its output and its refusals."""

import gzip
import json
import subprocess
import sys

import pytest

from kvindex.app.cli.main import run
from kvindex.app.tools.demo.vocabulary import write_tokenizer
from tests.support.traces import MOONCAKE, chats, write

IDS = {"model": "m", "prompt": list(range(33))}


@pytest.fixture
def simulate(tmp_path, capsys):
    def simulate(lines, *flags):
        path = write(tmp_path / "trace.jsonl", lines) if isinstance(lines, list) else lines
        assert run(["simulate", str(path), "--json", *flags]) == 0
        return json.loads(capsys.readouterr().out)

    return simulate


@pytest.fixture
def refusal(capsys):
    def refusal(*arguments):
        status = run(["simulate", *map(str, arguments)])
        out, err = capsys.readouterr()
        assert (status, out, err.count("\n")) == (2, "", 1), err
        return err

    return refusal


def saved(reply):
    return reply["trace"]["prompt_tokens"] - reply["bound"]["prefill_tokens"]


def test_route_has_the_best_p90_on_chats_and_no_policy_passes_the_bound(simulate):
    reply = simulate(chats(), "--pods=4", "--cache-tokens=150000")
    results = {result["policy"]: result for result in reply["policies"]}
    assert list(results) == ["round-robin", "least-loaded", "approximate", "affinity", "route"]
    assert min(results, key=lambda name: results[name]["ttft_seconds"]["p90"]) == "route"
    assert results["route"]["hit_rate"] > 1.5 * results["round-robin"]["hit_rate"]
    for result in results.values():
        assert 0 < result["hit_rate"] <= reply["bound"]["hit_rate"]
        assert sum(result["requests_by_pod"]) == 400


def test_the_bound_counts_repeated_hashes(simulate):
    lines, seen, repeated = chats(100), set(), 0
    for line in lines:
        repeated += 512 * len(seen.intersection(line["hash_ids"]))
        seen.update(line["hash_ids"])
    reply = simulate(lines, "--pods=1", "--cache-tokens=10000000", "--policy=route")
    assert saved(reply) == repeated
    assert reply["policies"][0]["prefill_tokens"] == reply["bound"]["prefill_tokens"]


def test_the_route_flags_reach_the_router(simulate):
    lines = chats(100)
    blind, usual = (simulate(lines, "--policy=route", *flags) for flags in (["--route-affinity=0"], []))
    assert blind["policies"][0]["hit_rate"] < usual["policies"][0]["hit_rate"]


def test_the_table_comes_with_its_assumptions_and_names_stay_text(tmp_path, capsys):
    path = write(tmp_path / "a\x1b[2J.jsonl", [IDS, IDS])
    assert run(["simulate", str(path), "--pods=1", "--rate=2", "--policy=route,least-loaded"]) == 0
    out = capsys.readouterr().out
    assert out.startswith("a\\x1b[2J.jsonl: 2 requests with 66 prompt tokens")
    words = " ".join(out.split())
    for part in (
        "route 48.5% 34 1.00",
        "unlimited cache 48.5% 34",
        "All tie, with a p90 of",
        "at random, 2 a second",
        "450,000 tokens",
    ):
        assert part in words


@pytest.mark.parametrize(
    "resave",
    [
        lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"),
        lambda data: b"\n" + data.replace(b"\n", b"\n \n").strip(),
        lambda data: data.replace(b', "output', b'.0, "output'),
        gzip.compress,
    ],
)
def test_a_trace_as_people_save_it_gives_the_same_result(simulate, tmp_path, resave):
    path = write(tmp_path / "chats.jsonl", chats(20))
    clean = simulate(path)
    path.write_bytes(resave(path.read_bytes()))
    assert simulate(path) == clean


def test_times_in_any_order_unit_or_as_dates(simulate):
    def seconds(times, *flags):
        return simulate([IDS | {"timestamp": time} for time in times], *flags)["trace"]["seconds"]

    assert seconds([5000, 2000, 3500.5]) == 3
    assert seconds([1_700_000_000, 1_700_000_008], "--time-unit=s", "--speed-up=2") == 4
    assert seconds(["2025-01-01T00:00:00", "2025-01-01T01:00:07+01:00"]) == 7
    assert simulate([IDS] * 400, "--rate=10", "--policy=round-robin")["trace"]["seconds"] == pytest.approx(
        40, 0.2
    )


def test_openai_requests_bare_or_wrapped(simulate):
    lines = [
        IDS | {"max_tokens": 7},
        {"custom_id": "1", "url": "/v1/completions", "body": IDS | {"max_completion_tokens": 20}},
        {"token_ids": IDS["prompt"], "max_tokens": 900, "output_length": 100, "input_length": 33},
        IDS,
    ]
    reply = simulate(lines, "--model=m", "--output-tokens=1000")
    assert (saved(reply), reply["trace"]["output_tokens"], reply["trace"]["assumed_rate"]) == (96, 1127, 4)


@pytest.mark.parametrize(
    "other",
    [
        {"model": "n"},
        {"lora": "x"},
        {"cache_salt": "s"},
        {"lora_path": "x"},
        {"extra_key": "k"},
        {"mm_items": [{"id": "i", "offset": 3, "length": 2}]},
    ],
)
def test_what_parts_an_engines_blocks_parts_them_here(simulate, other):
    assert saved(simulate([IDS, IDS | other, IDS | other])) == 32


def test_text_and_chat_are_tokenized(simulate, tmp_path):
    write_tokenizer(tmp_path)
    chat = {"messages": [{"role": "user", "content": "x" * 40}]}
    reply = simulate(
        [{"prompt": "y" * 20}, chat, {"body": chat | {"model": "m"}}], f"--tokenizer=m={tmp_path}"
    )
    assert (reply["trace"]["prompt_tokens"], saved(reply)) == (20 + 60 + 60, 48)


TURN = [{"role": "user", "content": "x" * 40}]


@pytest.mark.parametrize(
    ("line", "prompt_tokens", "output_tokens"),
    [
        ({"url": "/v1/responses", "body": {"input": "x" * 40, "max_output_tokens": 7}}, 60, 7),
        ({"input": TURN, "max_output_tokens": 7, "max_tokens": 9}, 60, 7),
        (
            {"path": "/v1/messages?beta=true", "messages": TURN, "max_tokens": 5, "max_completion_tokens": 9},
            60,
            5,
        ),
        ({"url": "https://llm.example/v1/chat/completions/", "messages": TURN, "system": "unread"}, 60, 256),
        ({"route": "embeddings", "input": ["x" * 40, "y" * 10]}, 50, 2),
        ({"input": [1, 2, 3]}, 3, 1),
        ({"input": "x" * 40, "encoding_format": "float"}, 40, 1),
        ({"prompt": ["ab", "cde"], "max_tokens": 4, "route": 7}, 5, 8),
        ({"prompt": [[1], [2]], "output_length": 10}, 2, 10),
        ({"prompt": "x" * 40, "truncate_prompt_tokens": 10}, 10, 256),
        ({"prompt": [1] * 40, "truncate_prompt_tokens": 10}, 10, 256),
        ({"input": TURN, "truncation": "auto", "max_output_tokens": 1}, 49, 1),
    ],
)
def test_each_kind_has_its_prompt_and_its_output_limit(
    simulate, tmp_path, line, prompt_tokens, output_tokens
):
    write_tokenizer(tmp_path)
    flags = f"--tokenizer=m={tmp_path}", "--model-setting=m:max_model_len=50", "--policy=route"
    trace = simulate([line], *flags)["trace"]
    assert (trace["prompt_tokens"], trace["output_tokens"]) == (prompt_tokens, output_tokens)


def test_an_adapter_is_one_by_any_of_its_names(simulate):
    names = {"model": "sql"}, {"model": "m:sql"}, {"lora": "sql"}, {"lora_path": "sql"}, {}
    assert saved(simulate([IDS | name for name in names], "--lora=sql=m", "--model=m")) == 3 * 32


def test_a_request_for_the_prompts_logprobs_reuses_nothing(simulate):
    assert saved(simulate([IDS, IDS | {"prompt_logprobs": 1}])) == 0


def test_a_batch_goes_to_one_pod_which_all_its_prompts_choose(simulate):
    first, second, third = ([n] * 1601 for n in range(3))
    prompts = [first, second, [third, second]]
    lines = [{"timestamp": 60_000 * n, "prompt": prompt} for n, prompt in enumerate(prompts)]
    for result in simulate(lines, "--pods=3", "--policy=all")["policies"]:
        is_blind = result["policy"] in ("round-robin", "least-loaded", "least-tokens", "sglang")
        assert result["prefill_tokens"] == 4 * 1601 - (0 if is_blind else 1600), result["policy"]
        assert sorted(result["requests_by_pod"]) in ([0, 1, 3], [0, 0, 4], [1, 1, 2])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"timestamp": 1, "input_le', "truncated"),
        ("[1, 2]", "object"),
        ({"timestamp": 1}, "one of token_ids, prompt, messages and input"),
        (MOONCAKE | {"hash_ids": [1]}, "needs 2 hash_ids of 512 tokens (--hash-tokens), but there are 1"),
        (MOONCAKE | {"hash_ids": None}, "needs input_length and hash_ids"),
        (MOONCAKE | {"input_length": None}, "needs input_length"),
        (MOONCAKE | {"input_length": 0, "hash_ids": []}, "empty"),
        (MOONCAKE | {"input_length": 10**9}, "--max-prompt-tokens"),
        (MOONCAKE | {"input_length": 600.5}, "input_length"),
        (MOONCAKE | {"output_length": -1}, "output_length"),
        (MOONCAKE | {"output_length": 10**6}, "--cache-tokens"),
        (MOONCAKE | {"timestamp": "noon"}, "timestamp"),
        (MOONCAKE | {"timestamp": None}, "every line needs one"),
        ({"timestamp": 1, "prompt": [1, -2]}, "integers in [0, 2^32)"),
        ({"timestamp": 1, "prompt": "text"}, "--model"),
        ({"timestamp": 1, "prompt": [[1], []]}, "no tokens"),
        ({"timestamp": 1, "model": "m", "input": "a", "previous_response_id": "r"}, "previous_response_id"),
        (IDS | {"mm_items": [{"id": "i", "offset": 33, "length": 1}]}, "mm_items"),
    ],
)
def test_a_bad_line_is_named_with_its_cause(refusal, tmp_path, line, cause):
    path = tmp_path / "bad.jsonl"
    path.write_text(f"{json.dumps(MOONCAKE)}\n\n{line if isinstance(line, str) else json.dumps(line)}")
    message = refusal(path)
    assert f"{path}, line 3: " in message
    assert cause in message


def test_bad_files_and_flags(refusal, tmp_path):
    path = tmp_path / "trace.jsonl"
    assert "No such file" in refusal(path)
    assert "holds no request" in refusal(write(path, []))
    assert "line 1: " in refusal(write(path, [{"prompt": "a"}]), f"--tokenizer=m={tmp_path}")
    path.write_bytes(gzip.compress(write(path, chats(50)).read_bytes())[:-99])
    assert "cut off" in refusal(path)
    for flag in ("--pods=0", "--pods=1.5", "--speed-up=nan", "--policy=best", "--route-affinity=-1"):
        assert f"{flag.partition('=')[0]} cannot be" in refusal(path, flag)


def test_a_report_is_checked_before_the_run_and_not_overwritten_unasked(simulate, refusal, tmp_path):
    report, missing = tmp_path / "report.html", tmp_path / "missing.jsonl"
    assert "missing.jsonl" in refusal(missing, "--report", report)
    assert not report.exists()
    assert "cannot write" in refusal(missing, "--report", tmp_path / "no" / "report.html")
    assert "cannot write" in refusal(missing, "--report", tmp_path)
    report.write_text("mine")
    assert "--force" in refusal(missing, "--report", report)
    assert "missing.jsonl" in refusal(missing, "--report", report, "--force")
    assert "the trace itself" in refusal(report, "--report", report, "--force")
    assert report.read_text() == "mine"
    simulate([MOONCAKE], f"--report={report}", "--force")
    assert "Routing policies compared" in report.read_text()


def test_the_report_is_written_even_if_nobody_reads_the_table(tmp_path):
    trace, report = write(tmp_path / "trace.jsonl", [MOONCAKE]), tmp_path / "report.html"
    command = [sys.executable, "-m", "kvindex", "simulate", trace, "--report", report]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.close()
    assert report.read_text().endswith("</html>")


def test_the_bound_on_imbalance_can_be_set_and_is_stated(simulate):
    lines = [{"timestamp": 0, "prompt": list(range(20_000))}] * 8
    usual, strict = (
        simulate(lines, "--pods=2", "--policy=route", *flags) for flags in ([], ["--route-max-imbalance=1"])
    )
    assert [max(each["policies"][0]["requests_by_pod"]) for each in (usual, strict)] == [8, 4]
    assert "more than 64 requests" in usual["notes"][-1]


def test_a_services_other_variables_are_ignored(simulate, monkeypatch, tmp_path):
    write_tokenizer(tmp_path)
    monkeypatch.setenv("KVINDEX_PORT", "not a port")
    monkeypatch.setenv("KVINDEX_TOKENIZER_SOCKET", str(tmp_path / "none"))
    assert simulate([{"prompt": "hello"}], f"--tokenizer=m={tmp_path}")["trace"]["requests"] == 1
