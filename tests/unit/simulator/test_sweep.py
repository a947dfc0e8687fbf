"""Sweeps of `kvindex simulate`: their fleets, their advice, their splits and their refusals."""

import json

import pytest

from kvindex.app.cli.main import run
from kvindex.app.tools.demo.vocabulary import write_tokenizer
from tests.support.commands import kvindex
from tests.support.traces import chats, write

DOCUMENTS = [{"timestamp": 9000 * i, "prompt": [i % 10] * 2001, "output_length": 1} for i in range(60)]
"""Ten prompts in turn. A cache hits all repeats if it holds 20,000 tokens, and at 10,000 none."""


@pytest.fixture
def simulate(tmp_path, capsys):
    def simulate(lines, flags):
        path = write(tmp_path / "trace.jsonl", lines)
        assert run(["simulate", str(path), "--json", "--policy=route", "--workers=1", *flags.split()]) == 0
        return json.loads(capsys.readouterr().out)

    return simulate


def test_each_point_is_what_its_own_command_gives_in_any_number_of_processes(simulate, tmp_path):
    lines, flags = chats(40), "--policy=round-robin --pods=2,1 --cache-tokens=30000 --cpu-cache-tokens=0,1e6"
    reply = simulate(lines, flags)
    sizes = [(point["pods"], point["cpu_cache_tokens"]) for point in reply["sweep"]]
    assert sizes == [(2, 0), (1, 0), (2, 10**6), (1, 10**6)]
    assert reply["policies"] == reply["sweep"][0]["policies"]
    alone = simulate(lines, f"{flags} --pods=1 --cpu-cache-tokens=1000000")
    assert (alone["sweep"], alone["advice"]) == (reply["sweep"][-1:], "")
    result = kvindex(
        "simulate", tmp_path / "trace.jsonl", "--json", "--policy=route", "--workers=2", *flags.split()
    )
    assert (json.loads(result.stdout), result.stderr) == (reply, "")


@pytest.mark.parametrize(
    ("flags", "answer"),
    [
        ("--cache-tokens=1e4,3e4 --cpu-cache-tokens=0,1e4,3e4,9e4", "Buy more CPU cache: with 30,000 tokens"),
        ("--cache-tokens=1e4,3e4 --cpu-cache-tokens=0,3e4 --cpu-load-speed=2e4", "Buy more GPU cache"),
        (
            "--cache-tokens=1e4 --shared-cache-tokens=0,32768 --token-bytes=327680",
            "Buy more shared cache: with 10 GiB",
        ),
        ("--cache-tokens=3e4,9e4 --cpu-cache-tokens=0,9e4", "Buy none of these: the hit rate is 83.3%"),
        ("--cache-tokens=3e4,9e4 --pods=1,8 --prefill-speed=50", "Buy more pods: with 8 pods"),
        ("--cache-tokens=3e4,1e4", "No fleet is larger than the first"),
    ],
)
def test_the_advice_is_the_cheapest_purchase_that_helps(simulate, flags, answer):
    assert simulate(DOCUMENTS, f"--pods=1 {flags}")["advice"].startswith(answer)


def test_the_terminal_answers_first_and_says_what_was_not_tried(tmp_path, capsys):
    path = write(tmp_path / "trace.jsonl", DOCUMENTS)
    assert run(["simulate", str(path), "--pods=1", "--cache-tokens=10000, 30000,", "--workers=1"]) == 0
    answer = " ".join(capsys.readouterr().out.split("\n\n")[1].split())
    assert answer.startswith("Buy more GPU cache: with 30,000 tokens of GPU cache a pod, the hit rate goes")
    assert "from 0.0% to 83.3%" in answer
    assert "More CPU cache was not tried" in answer


def test_all_fleets_get_the_requests_that_fit_the_smallest(simulate):
    reply = simulate([*DOCUMENTS, DOCUMENTS[0] | {"prompt": [1] * 20_000}], "--cache-tokens=3e4,1e4")
    assert reply["skipped"] == {"too_long": 1}


def test_no_tier_passes_the_bound(simulate):
    reply = simulate([line | {"prompt": [1] * 64} for line in DOCUMENTS], "--pods=1 --cpu-cache-tokens=64")
    (result,) = reply["policies"]
    assert result["hit_rate"] == pytest.approx(reply["bound"]["hit_rate"])
    assert result["hit_rate_by_tier"] == pytest.approx({"gpu": 59 / 80, "cpu": 59 / 256, "shared": 0})


def test_the_result_is_split_by_model_and_salt_and_shows_no_salt(simulate):
    steady = [line | {"model": "a"} for line in DOCUMENTS]
    salted = [line | {"model": "b", "cache_salt": f"secret{i}"} for i, line in enumerate(DOCUMENTS[:30])]
    reply = simulate(steady + salted, "--pods=1")
    (result,) = reply["policies"]
    hits = [(part["name"], part["requests"], round(part["hit_rate"], 2)) for part in result["by_model"]]
    assert hits == [("a", 60, 0.83), ("b", 30, 0)]
    salts = [(part["name"], part["requests"]) for part in result["by_salt"]]
    assert salts == [("no salt", 60), *((f"salt {i}", 1) for i in range(1, 19)), ("12 others", 12)]
    assert "secret" not in json.dumps(reply)


def test_a_chats_reply_is_reused_and_the_config_gives_gib(simulate, tmp_path):
    write_tokenizer(tmp_path)
    config = {"num_hidden_layers": 32, "hidden_size": 4096, "num_attention_heads": 32}
    (tmp_path / "config.json").write_text(json.dumps(config))
    first = [{"role": "user", "content": "q" * 100}]
    second = [*first, {"role": "assistant", "content": "a" * 320}, {"role": "user", "content": "and?"}]

    def reused(output_tokens):
        lines = [
            {"timestamp": 60_000 * i, "model": "m", "messages": turn, "output_length": output_tokens}
            for i, turn in enumerate([first, second])
        ]
        reply = simulate(lines, f"--tokenizer=m={tmp_path} --pods=1 --cache-tokens=2048,4096")
        assert "1 pod with 1 GiB of GPU cache" in reply["advice"]
        return reply["trace"]["prompt_tokens"] - reply["policies"][0]["prefill_tokens"]

    assert reused(321) - reused(1) == 320


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--cache-tokens=450,000", "a comma parts the values"),
        ("--cache-tokens=1e5,,2e5", "--cache-tokens cannot be ''"),
        ("--cpu-cache-tokens=0,-1", "--cpu-cache-tokens cannot be '-1'"),
        ("--pods=4,1 --late-pods=2", "--late-pods must be fewer"),
        (
            "--pods=1,2,3,4,5,6,7,8,9 --shared-cache-tokens=0,1,2,3,4,5,6,7",
            "72 fleets, and a sweep may have 64",
        ),
        ("--workers=0", "--workers must be at least 1"),
    ],
)
def test_a_bad_list_is_refused_before_the_trace_is_read(capsys, flags, cause):
    assert run(["simulate", "missing.jsonl", *flags.split()]) == 2
    assert cause in capsys.readouterr().err
