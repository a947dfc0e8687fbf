"""What no event shows: it is learned from configs, engines, requests and feedback, on both stores."""

import asyncio
import json
import threading

import pytest

from kvindex.indexer.index.learned import Learned
from kvindex.tokenization.router import Tokenizers
from kvindex.tokenization.settings import TokenizerSettings
from tests.integration.test_capture_scores import play
from tests.support.mock_engines import MockSglang, MockVllm
from tests.support.model_folders import bytes_with_bos, load
from tests.support.recorded import lines_of
from tests.support.served_fleet import ServedFleet
from tests.support.service import wait_for
from tests.support.wire import CLEARED, HASHES, PROMPT, B, as_sglang, blocks, removed, stored

FULL = {"vllm_xargs": {"kv_cache_report_mode": "full"}}
OTHER = list(range(500, 517))
DENSE = {"model_type": "llama", "num_hidden_layers": 2}
MAMBA = DENSE | {"layer_types": ["linear_attention", "full_attention"]}
WINDOW = DENSE | {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8}


@pytest.fixture(params=["memory", "split"])
def start(request, own, tmp_path):
    store = request.getfixturevalue("valkey").url if request.param == "split" else None

    def started(*flags, config=None):
        if config:
            bytes_with_bos(tmp_path / "model")
            (tmp_path / "model" / "config.json").write_text(json.dumps(config))
        return ServedFleet(own, store, flags, [f"--tokenizer=m={tmp_path / 'model'}"] * bool(config))

    return started


def test_the_eagle_capture_is_learned_from_feedback(start):
    fleet, (meta, *lines) = start(), lines_of("eagle_drop")
    outcomes = []
    for line in play(fleet.ingest, lines, fleet.scorer):
        cached, exact = fleet.row(line["token_ids"], line["pod"], model=meta["model"])
        outcomes.append((cached == line["cached_tokens"], exact))
        if len(outcomes) > 1:
            fleet.report(cached, line["cached_tokens"], line["pod"], len(line["token_ids"]))
    assert outcomes.count((False, True)) <= 6
    assert set(outcomes[-100:]) == {(True, True)}


def test_one_pods_drop_casts_doubt_on_its_siblings_hits_until_their_own_feedback(start):
    fleet = start()
    for pod in "abc":
        fleet.send(stored(), pod=pod)
    fleet.tell_the_truth(12)
    assert fleet.comes_to(16, False, pod="b")
    assert fleet.row(OTHER, "b") == (0, True)
    fleet.tell_the_truth(16, "b")
    fleet.tell_the_truth(12, "c")
    assert not fleet.scorer.http.get("/v1/overview").text.count("replicas_differ")
    fleet.restart()
    fleet.send(blocks(0, 3))
    assert fleet.comes_to(12, False)


def test_an_obsolete_eagle_drop_is_unlearned(start):
    fleet = start("--model-setting=m:eagle_drop=true")
    fleet.send(stored())
    assert fleet.row() == (12, True)
    fleet.tell_the_truth(16)


def test_odd_reports_teach_nothing(start):
    fleet = start()
    fleet.send(stored())
    assert fleet.row() == (16, True)
    for cached in [16, 16, 16, 16, 16, 12] * 5:
        fleet.report(16, cached)
    assert fleet.row() == (16, True)
    for cached in [12, 8] * 10:
        fleet.report(16, cached)
    assert fleet.row() == (16, False)


@pytest.mark.parametrize(
    ("version", "drafts", "is_given", "expected"),
    [
        ("0.32.0", True, False, (16, False)),
        ("0.32.0", True, True, (12, True)),
        ("0.35.0", True, True, (16, True)),
        ("0.35.0", True, False, (16, True)),
        ("0.32.0", False, False, (16, True)),
    ],
)
def test_an_engine_tells_of_its_speculation(start, own, version, drafts, is_given, expected):
    engine = own(MockVllm())
    engine.routes = {
        "/version": lambda _: (200, {"version": version}),
        "/v1/models": lambda _: (200, {"data": [{"id": "m", "owned_by": "vllm"}]}),
        "/metrics": lambda _: (200, "vllm:spec_decode_num_drafts_total 0" if drafts else "vllm:other 0"),
    }
    given = [f"--model-setting=m:eagle_drop={is_given}"]
    fleet = start(f"--engine={engine.url}", *given, config=DENSE)
    engine.publisher.wait_for_subscriber()
    wait_for(lambda: ("/metrics", None) in engine.calls, "the question")
    fleet.scorer.wait_for_pod(engine.pod, last_seq=engine.cache(PROMPT), state="live")
    assert fleet.comes_to(*expected, pod=engine.pod)


@pytest.mark.parametrize("backend", ["mooncake", None])
def test_sglang_tells_of_its_storage_which_could_lengthen_a_short_hit(start, own, smol_folder, backend):
    engine = own(MockSglang(load(smol_folder)))
    engine.info["hicache_storage_backend"] = backend
    fleet = start(f"--engine={engine.url}")
    engine.publisher.wait_for_subscriber()
    seq = engine.publisher.publish([as_sglang(stored())])
    fleet.scorer.wait_for_pod(engine.pod, last_seq=seq, state="live")
    wait_for(lambda: fleet.row(OTHER, engine.pod) == (0, not backend), "the miss")
    assert fleet.row(PROMPT + OTHER, engine.pod) == (16, not backend)
    assert fleet.row(PROMPT, engine.pod) == (16, True)


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("score", FULL),
        ("route", FULL),
        ("claims", FULL | {"pod": "a"}),
        ("score", {"sampling_params": {"extra_args": FULL["vllm_xargs"]}}),
    ],
)
def test_a_full_report_leaves_no_phantom(start, path, fields):
    fleet = start()
    fleet.send(stored())
    body = {"model": "m", "token_ids": PROMPT, **fields}
    fleet.scorer.http.post(f"/v1/{path}", json=body).raise_for_status()
    fleet.send(stored())
    fleet.send(removed(*HASHES))
    if fleet.scorer is fleet.ingest:
        assert fleet.row() == (0, True)
    assert wait_for(lambda: fleet.row() in [(0, True), (16, False)], "no exact phantom", 20)


def test_reports_from_before_the_first_sign_leave_hits_in_doubt_until_a_clear(start):
    fleet = start()
    fleet.send(stored(), stored(), removed(*HASHES))
    assert fleet.row(vllm_xargs={"kv_cache_report_mode": "incremental"}, sampling_params=3) == (16, True)
    assert fleet.row(OTHER, **FULL) == (0, True)
    assert fleet.comes_to(16, False)
    fleet.send(CLEARED, stored())
    assert fleet.row() == (16, True)


@pytest.mark.parametrize("config", [MAMBA, WINDOW, {"text_config": MAMBA}], ids=["mamba", "window", "inner"])
def test_sglangs_hits_on_a_hybrid_model_are_not_exact(start, config):
    fleet = start(config=config)
    fleet.send(as_sglang(stored()))
    fleet.send(stored(kv_cache_spec_kind="full_attention", group_idx=0), pod="vllm")
    assert fleet.comes_to(8, False, ids=PROMPT[:10] + OTHER)
    assert fleet.row(OTHER) == (0, True)
    assert fleet.row(pod="vllm") == (16, True)
    fleet.send(as_sglang(stored()), pod="later")
    assert fleet.row(pod="later") == (16, False)


def test_a_folders_config_counts_from_the_first_request(own, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(MAMBA), encoding="utf-8-sig")
    fleet = ServedFleet(own, None, [f"--tokenizer=m={tmp_path}"], [])
    fleet.send(as_sglang(stored()))
    assert fleet.row() == (16, False)


def test_a_config_on_a_slow_disk_does_not_hold_up_the_event_loop(tmp_path, monkeypatch):
    is_reading, has_turned = threading.Event(), threading.Event()

    def read_slowly(_):
        is_reading.set()
        return MAMBA if has_turned.wait(10) else DENSE

    async def ask():
        tokenizers = Tokenizers(TokenizerSettings(sources={"m": str(tmp_path)}))
        try:
            asking = asyncio.create_task(tokenizers.attention("m"))
            await asyncio.to_thread(is_reading.wait, 10)
            has_turned.set()
            return await asking
        finally:
            await tokenizers.close()

    monkeypatch.setattr("kvindex.tokenization.router.read_json", read_slowly)
    assert asyncio.run(ask()).has_mamba


def test_mamba_hits_inside_blocks_need_no_setting(start):
    fleet, (meta, *lines) = start(), lines_of("hybrid_mamba_fine")
    for line in play(fleet.ingest, lines[:120], fleet.scorer):
        cached, exact = fleet.row(line["token_ids"], line["pod"], model=meta["model"])
        assert cached == line["cached_tokens"] or (cached < line["cached_tokens"] and not exact)


def test_the_attention_chunk_comes_from_the_config(start):
    fleet = start(config={"text_config": DENSE | {"attention_chunk_size": 2 * B}})
    chunked = stored(kv_cache_spec_kind="chunked_local_attention", group_idx=1)
    fleet.send(stored(kv_cache_spec_kind="full_attention", group_idx=0), chunked)
    fleet.send(removed(*HASHES, group_idx=1))
    assert fleet.comes_to(8, True, ids=PROMPT[:13])
    assert fleet.row() == (16, True)


def test_a_short_hit_is_dropped_with_bounded_replay(start):
    fleet = start(config=DENSE | {"model_type": "deepseek_v41", "sliding_window": 8})
    fleet.send(stored(kv_cache_spec_kind="mla_attention", group_idx=0))
    assert fleet.comes_to(0, True, ids=PROMPT[:8] + OTHER)
    assert fleet.row(PROMPT[:12] + OTHER) == (12, True)
    body = {"model": "m", "token_ids": PROMPT[:8] + OTHER}
    assert fleet.scorer.http.post("/v1/explain", json=body).json()["pods"][0]["cause"] == "missing_window"


@pytest.mark.parametrize(("config", "is_exact"), [(DENSE, False), (WINDOW, True)])
def test_a_window_that_the_model_lacks_is_a_drafters(start, config, is_exact):
    fleet = start(config=config)
    window = {"kv_cache_spec_kind": "sliding_window", "kv_cache_spec_sliding_window": 2 * B, "group_idx": 1}
    fleet.send(stored(kv_cache_spec_kind="full_attention", group_idx=0), stored(**window))
    fleet.send(removed(HASHES[2], group_idx=1))
    assert fleet.comes_to(8, is_exact)
    assert fleet.row(PROMPT[:9]) == (8, True)


def test_an_extra_key_casts_doubt_on_sglangs_hits_alone(start):
    fleet = start(config=DENSE)
    fleet.send(as_sglang(stored()))
    fleet.send(stored(), pod="vllm")
    assert fleet.row() == (16, True)
    fleet.row(OTHER, extra_key="tenant")
    assert fleet.comes_to(16, False)
    assert (fleet.row(OTHER), fleet.row(pod="vllm")) == ((0, True), (16, True))


def test_a_prefix_that_sglang_stores_twice_shows_a_namespace(start):
    fleet = start()
    fleet.send(as_sglang(stored()))
    fleet.send(as_sglang(blocks(0, 2)))
    assert fleet.row() == (16, False)
    fleet.send(CLEARED, as_sglang(stored()))
    assert fleet.row() == (16, True)


def test_a_callers_salt_is_kept_apart_from_those_of_sglangs_media(start, own, smol_folder):
    engine, salt = own(MockSglang(load(smol_folder))), "sglang-mm-v1:abc"
    fleet = start(f"--engine={engine.url}")
    engine.publisher.wait_for_subscriber()
    of_media = stored([1, 2], cache_salt=salt)
    of_caller = stored([3], cache_salt=f"sglang-mm-page-v1:user:{salt}")
    seq = engine.publisher.publish([as_sglang(of_media), as_sglang(of_caller)])
    fleet.scorer.wait_for_pod(engine.pod, last_seq=seq)
    assert fleet.comes_to(4, True, pod=engine.pod, cache_salt=salt)


def test_a_snapshot_keeps_what_was_learned(own, tmp_path):
    flags = [f"--snapshot={tmp_path / 'snapshot'}"]
    first = ServedFleet(own, None, flags, [])
    first.send(stored())
    first.tell_the_truth(12)
    first.ingest.stop()
    assert ServedFleet(own, None, flags, []).row()[0] == 12


def test_the_next_writer_keeps_what_was_learned(redis_fleet):
    fleet = redis_fleet()
    fleet.send(stored())
    fleet.call(fleet.index.teach, "m", "a", Learned(drops_last_block=True))
    fleet.hand_over()
    fleet.send(removed(HASHES[-1]))
    assert fleet.cached() == {"a": 8}
