"""Anonymizing keeps every answer, and nothing of the prompts."""

import base64
import json
import os
import random
import subprocess
import sys
from collections import Counter
from collections.abc import Sized

import msgspec
import numpy as np
import pytest

from kvindex.app.captures import anonymizer as anonymizer_module
from kvindex.app.captures import cached_hashes, prefixes
from kvindex.app.captures.anonymizer import Anonymizer
from kvindex.app.captures.capture import Meta
from kvindex.app.captures.secret import siphash
from kvindex.app.captures.writer import CaptureWriter
from kvindex.app.tools.captures.anonymized import anonymize_files
from kvindex.app.tools.captures.replay import Replay
from kvindex.app.tools.captures.timeline import Timeline
from tests.support.capture_lines import META, message, query, write
from tests.support.recorded import CAPTURES, capture, lines_of
from tests.support.wire import PROMPT, as_array, as_sglang, blocks, removed, stored

ALL = sorted(path.name.removesuffix(".jsonl.gz") for path in CAPTURES.rglob("*.jsonl.gz"))


def anonymized(path, folder, name="out"):
    anonymize_files([path], folder / name, False)
    return folder / name


def outcome(path):
    replay = Replay([path])
    answers = [(each.predicted_tokens, each.engine_tokens, each.warnings) for each in replay.run()]
    return answers, replay.summaries(), replay.index.stray


def contents(path):
    """Every line, with its payload unpacked."""
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    return [line | {"payload": base64.b64decode(line.get("payload", ""))} for line in lines]


def leaves(value):
    if isinstance(value, dict | list):
        return [
            leaf for each in (value.values() if isinstance(value, dict) else value) for leaf in leaves(each)
        ]
    return [value]


@pytest.mark.parametrize("name", ALL)
def test_every_answer_and_every_figure_stays(tmp_path, name):
    assert outcome(anonymized(capture(name), tmp_path)) == outcome(capture(name))


@pytest.mark.parametrize("name", ALL)
def test_they_stay_after_a_late_join_and_lost_messages(tmp_path, name):
    meta, *lines = lines_of(name)
    rng = random.Random(1)
    path = write(tmp_path / "c", meta, *(line for line in lines[40:500] if rng.random() > 0.1))
    assert outcome(anonymized(path, tmp_path)) == outcome(path)


def test_a_child_before_its_parent_still_matches_a_query(tmp_path):
    lines = [META, query(0, 0), message(1, 5, blocks(2, 4)), message(2, 6, blocks(0, 2)), query(3, 16)]
    answers, *_ = outcome(anonymized(write(tmp_path / "c", *lines), tmp_path))
    assert [answer[0] for answer in answers] == [0, 16]


def test_pods_may_mean_different_prefixes_by_one_hash(tmp_path):
    other = [7] * 17
    lines = [
        message(1, 0, blocks(0, 2)),
        message(2, 0, stored([11, 12], other[:8]), pod="b"),
        message(3, 1, blocks(2, 4)),
        message(4, 1, stored([13, 14], other[:8], 12), pod="b"),
        query(5, 16),
        query(6, 16, pod="b", token_ids=other),
    ]
    answers, *_ = outcome(anonymized(write(tmp_path / "c", META, *lines), tmp_path))
    assert [answer[0] for answer in answers] == [16, 16]


def test_in_one_pass_a_healed_orphan_still_matches_the_other_pods_block(tmp_path):
    path = write(tmp_path / "c", message(1, 5, blocks(2, 4)), message(2, 0, stored(), pod="b"))
    writer, anonymizer = CaptureWriter(tmp_path / "out"), Anonymizer()
    writer.start(Meta())
    for *_, record in Timeline([path]).entries():
        writer.write(anonymizer.rewrite(record))
    writer.finish()
    assert outcome(writer.path) == outcome(path)
    assert [pod.duplicated_blocks for pod in outcome(path)[1]] == [2, 2]


@pytest.mark.parametrize(
    "name", ["vllm-server-main", "lora_salt_mm", "sglang_page16_salt", "eagle_lookahead"]
)
def test_no_id_hash_salt_or_text_is_left(tmp_path, name):
    def values(path):
        lines = contents(path)
        events = [msgspec.msgpack.decode(line["payload"])[1] for line in lines if line["type"] == "message"]
        return set(leaves([events, [line.get("request") for line in lines]])), lines

    before, old = values(write(tmp_path / "c", *lines_of(name)))
    after, new = values(anonymized(capture(name), tmp_path))
    names = {line["request"].get(key) for line in old if "request" in line for key in ("model", "lora")}
    words = {"BlockStored", "BlockRemoved", "AllBlocksCleared", "GPU", "full_attention"}
    common = before & after
    assert {value for value in common if isinstance(value, str | bytes)} <= names | words
    assert not [value for value in common if isinstance(value, int) and abs(value) >= 2**32]
    prompts = [[line["token_ids"] for line in lines if line["type"] == "query"] for lines in (old, new)]
    assert not any(a == b for pair in zip(*prompts, strict=True) for a, b in zip(*pair, strict=True))


def live(path, folder):
    writer, anonymizer = CaptureWriter(folder / "out"), Anonymizer()
    writer.start(Meta())
    for *_, record in Timeline([path]).entries():
        writer.write(anonymizer.rewrite(record))
    writer.finish()
    return writer.path


def tenants_events(kind, salt, first):
    """What one engine publishes of PROMPT under a salt. Its hashes start at `first`."""
    hashes = list(range(first, first + 4))
    extras = {"extra_keys": [salt and [salt], None]}
    root, child = stored(hashes[:2], **extras), stored(hashes[2:], PROMPT[8:16], hashes[1])
    offloaded = stored(hashes[:2], medium="CPU", extra_keys=None)
    image = [["cat", 1], b"embedding"]
    return {
        "child": [root, child],
        "child first": [child, root],
        "orphan": [child],
        "offload": [root, offloaded, child | {"medium": "CPU"}],
        "offload first": [offloaded, root],
        "offload alone": [offloaded],
        "sglang": [as_sglang(each | {"cache_salt": salt}) for each in (stored(hashes[:2]), child)],
        "sparse": [root, stored(hashes[1:2], PROMPT[:8], group_idx=1, kv_cache_spec_kind="mamba")],
        "lookahead": [root | {"lookahead_token_ids": [PROMPT[4:5], PROMPT[8:9]]}],
        "media": [root, child | {"extra_keys": [image, None]}],
    }[kind]


def stand_ins_of(line):
    if line["type"] == "query":
        return {*line["token_ids"], *(item["id"] for item in line["request"]["mm_items"])}
    (_, events, _), names = msgspec.msgpack.decode(line["payload"]), ("token_ids", "lookahead_token_ids")
    extras = leaves([event.get("extra_keys") for event in events])
    ids = leaves([event.get(name, []) for event in events for name in names])
    return {*ids, *(each for each in extras if isinstance(each, str | bytes))}


@pytest.mark.parametrize("anonymize", [anonymized, live])
@pytest.mark.parametrize("other_salt", ["b", None])
@pytest.mark.parametrize(
    "kind",
    [
        *("child", "child first", "orphan", "offload", "offload first", "offload alone"),
        *("sglang", "sparse", "lookahead", "media"),
    ],
)
def test_one_prompt_under_two_salts_shares_no_stand_in(tmp_path, kind, other_salt, anonymize):
    lines = []
    for seq, salt in enumerate(["a", other_salt]):
        request = {"cache_salt": salt, "mm_items": [{"id": "cat", "offset": 9, "length": 2}]}
        lines += [
            query(seq, 0, request=request),
            message(seq, seq, *tenants_events(kind, salt, 10 * seq + 1)),
        ]
    _, *lines, _ = contents(anonymize(write(tmp_path / "c", META, *lines), tmp_path))
    first, second = (stand_ins_of(asked) | stand_ins_of(told) for asked, told in (lines[:2], lines[2:]))
    assert not first & second


@pytest.mark.parametrize("name", ["offload_described", "lora_salt_mm", "sglang_page16_salt"])
def test_salted_prompts_keep_their_answers_in_one_pass(tmp_path, name):
    path = write(tmp_path / "c", *lines_of(name))
    out = live(path, tmp_path)
    out.write_text(json.dumps(lines_of(name)[0]) + "\n" + out.read_text().partition("\n")[2])
    assert outcome(out)[1] == outcome(path)[1]


@pytest.mark.parametrize("is_on_gpu", [True, False])
def test_lmcaches_chunk_of_a_salted_prompt_shares_no_stand_in_with_a_plain_one(tmp_path, is_on_gpu):
    tokens = PROMPT[:16]
    on_gpu = stored(tokens=tokens if is_on_gpu else [7] * 16, extra_keys=[["a"], None, None, None])
    lines = [query(0, 0), message(1, 0, on_gpu, stored([99], tokens, size=16, medium="CPU"))]
    _, asked, told, _ = contents(anonymized(write(tmp_path / "c", META, *lines), tmp_path))
    salted, chunk = (event["token_ids"] for event in msgspec.msgpack.decode(told["payload"])[1])
    assert (chunk == salted) is is_on_gpu
    assert not {*chunk} & {*asked["token_ids"]}


def test_a_repeated_token_gets_another_id_at_each_place_and_in_each_run(tmp_path):
    path = write(tmp_path / "c", META, query(1, 0, token_ids=[5] * 100))
    ids = [each for name in "ab" for each in contents(anonymized(path, tmp_path, name))[1]["token_ids"]]
    assert Counter(Counter(ids).values()) == {1: 200}


def test_what_is_unreadable_or_unknown_is_counted_as_before_but_not_copied(tmp_path):
    junk = {"payload": base64.b64encode(b"SECRET text").decode()}
    lines = [
        META | {"how": "SECRET", "chat_template": "SECRET"},
        message(1, 0, stored(session_id="SECRET"), {"type": "SECRET"}, stored(tokens=["SECRET"]), "SECRET"),
        message(2, 1) | junk,
        message(3, 2, [*as_array(stored(extra_keys=[["SECRET"], [b"SECRET"], None, None])), "SECRET"]),
        message(4, 0, stored(cache_salt="SECRET"), topic="wrong"),
        {"type": "note", "text": "SECRET"},
        query(5, 16, request={"prompt": "SECRET"}, text="SECRET"),
    ]
    path = write(tmp_path / "c", *lines)
    out = anonymized(path, tmp_path)
    assert outcome(out) == outcome(path)
    assert outcome(out)[1][0].rejected == 4
    assert "SECRET" not in repr(contents(out))
    assert msgspec.msgpack.encode(PROMPT[:4])[1:] not in b"".join(line["payload"] for line in contents(out))


@pytest.mark.parametrize(
    "name", ["lora_salt_mm", "hybrid_swa_mixed_blocks", "sglang_bigram", "eagle_lookahead"]
)
def test_damaged_payloads_are_rejected_as_often_as_before(tmp_path, name):
    rng, lines = random.Random(2), [line for line in lines_of(name) if line["type"] == "message"][:300]
    for line in lines:
        payload = bytearray(base64.b64decode(line["payload"]))
        payload[rng.randrange(11, len(payload) - 1)] = rng.choice(b"\x00\x01\x90\x91\x80\xa0\xa1\xc0\xc2\xff")
        line["payload"] = base64.b64encode(payload).decode()
    path = write(tmp_path / "c", *lines)
    before, after = (
        [(pod.last_seq, pod.stored_blocks, pod.rejected_by_reason) for pod in outcome(each)[1]]
        for each in (path, anonymized(path, tmp_path))
    )
    assert before == after
    assert before[0][2]


def test_siphash_is_that_of_cpython():
    words = [1, 2**63, *(random.Random(seed).getrandbits(64) for seed in range(20))]
    code = f"print(*(hash(word.to_bytes(8, 'little')) % 2**64 for word in {words}))"
    theirs = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": "0"})
    assert siphash((0, 0), np.array(words, np.uint64)).tolist() == list(map(int, theirs.split()))


@pytest.fixture
def short_memory(monkeypatch):
    monkeypatch.setattr(anonymizer_module, "SPARE_PREFIXES", 32)
    monkeypatch.setattr(cached_hashes, "RECENT_BLOCKS", 16)


def churn(steps, *, removes=True):
    """Prompts that come and go, which share no hash with PROMPT."""
    for n in range(steps):
        hashes = list(range(1000 + 4 * n, 1004 + 4 * n))
        yield message(n + 2, n, stored(hashes, [n] * 16), *[removed(*hashes)] * removes, pod="b")


@pytest.mark.usefixtures("short_memory")
@pytest.mark.parametrize("seqs", [(0, 1), (5, 6)], ids=["parent first", "child first"])
def test_a_parent_is_remembered_however_much_has_come_and_gone(tmp_path, seqs):
    first, second = (blocks(0, 2), blocks(2, 4))[:: -1 if seqs[0] else 1]
    lines = [META, message(1, seqs[0], first), *churn(200), message(300, seqs[1], second), query(301, 16)]
    answers, *_ = outcome(anonymized(write(tmp_path / "c", *lines), tmp_path))
    assert answers[0][0] == 16


@pytest.mark.usefixtures("short_memory")
@pytest.mark.parametrize("name", ["offload_described", "hybrid_swa_mixed_blocks", "lora_salt_mm"])
def test_forgetting_what_has_gone_changes_no_answer(tmp_path, name):
    assert outcome(anonymized(capture(name), tmp_path)) == outcome(capture(name))


@pytest.mark.usefixtures("short_memory")
@pytest.mark.parametrize("removes", [True, False])
def test_memory_is_bounded_even_if_no_removal_is_announced(tmp_path, monkeypatch, removes):
    monkeypatch.setattr(cached_hashes, "MAX_CACHED_BLOCKS", 64)
    monkeypatch.setattr(prefixes, "_MOST_UNLISTED_TOKENS", 1000)
    anonymizer, sizes = Anonymizer(), []
    for *_, record in Timeline([write(tmp_path / "c", *churn(1000, removes=removes))]).entries():
        anonymizer.rewrite(record)
        sizes.append(size_of(anonymizer))
    assert max(sizes[200:]) < 1.3 * max(sizes[:200])


def size_of(value):
    """The number of items in all its containers."""
    if hasattr(value, "__dict__") and not isinstance(value, dict):
        return size_of(vars(value))
    if isinstance(value, dict):
        return len(value) + sum(map(size_of, value.values()))
    return len(value) if isinstance(value, Sized) else 0
