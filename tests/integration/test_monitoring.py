"""Metrics, their page in the manual, and JSON logs."""

import json
import re

from prometheus_client.parser import text_string_to_metric_families

from tests.support.prometheus import RULES
from tests.support.recorded import ROOT
from tests.support.service import RunningService
from tests.support.wire import HASHES, PROMPT, stored, tokenless


def test_every_alert_is_documented_and_every_metric_too(valkey, tmp_path):
    page = (ROOT / "docs" / "monitoring.md").read_text()
    assert set(re.findall(r"alert: (\w+)", RULES.read_text())) == set(re.findall(r"`(Kvindex\w+)`", page))
    exported = {"kvindex_discovery_up", "kvindex_discovery_pods"}  # These are checked with a real API server.
    for flags in (
        [f"--snapshot={tmp_path}/index", f"--record={tmp_path}/captures"],
        [f"--store={valkey.url}", "--store-prefix=signals"],
    ):
        with RunningService(*flags) as service:
            text = service.http.get("/metrics").text
        exported |= {
            name for name in re.findall(r"# TYPE (kvindex\w*)", text) if not name.endswith("_created")
        }
    assert set(re.findall(r"`(kvindex_\w+)`", page)) == exported
    assert {
        re.sub("_(count|sum)$", "", name) for name in re.findall(r"kvindex_\w+", RULES.read_text())
    } <= exported


def test_a_score_is_timed_by_stage(service):
    service.score(token_ids=PROMPT)
    counts = re.findall(
        r'kvindex_stage_seconds_count\{stage="(\w+)"\} (\d)', service.http.get("/metrics").text
    )
    assert dict(counts) == {"parse": "1", "tokenize": "0", "lookup": "1", "reply": "1"}


def test_json_logs_are_one_object_a_line_and_name_their_stream():
    with RunningService("--log-format=json") as service:
        engine = service.publisher('kv@a"b@m')
        engine.next_seq = 5
        service.wait_for_pod('a"b', last_seq=engine.publish([stored()]))
        lines = [json.loads(line) for line in service.log.splitlines()]
    (warning,) = (line for line in lines if line["level"] == "warning")
    assert warning["pod"] == 'a"b'
    assert warning["dp_rank"] == 0
    assert "never came" in warning["message"]


def test_names_stay_text_in_the_metrics_of_many_streams(service):
    names = [f'{number}"\\' for number in range(501)]
    engine = service.publisher("")
    for name in names:
        engine.topic, engine.next_seq = f"kv@{name}@m}}", 0
        engine.publish([stored(), tokenless(HASHES[0], medium='A"\n')])
    service.wait_for_pod(names[-1], last_seq=0)
    families = {each.name: each for each in text_string_to_metric_families(service.http.get("/metrics").text)}
    assert families["kvindex_stream_messages"].type == "counter"
    samples = families["kvindex_stream_blocks"].samples
    found = {(s.labels["pod"], s.labels["model"], s.labels["tier"]): s.value for s in samples}
    assert found == {(name, "m}", tier): count for name in names for tier, count in (("gpu", 4), ('a"\n', 1))}


def test_a_pick_of_a_cold_pod_counts_its_own_hit_by_model(service):
    service.wait_for_pod("warm", last_seq=service.publisher("kv@warm@m").publish([stored()]))
    best = service.score(token_ids=PROMPT)["pods"][0]["cached_tokens"]
    body = {"model": "m", "token_ids": PROMPT}
    loaded = {**body, "pods": ["warm", "cold"], "loads": {"warm": 1000, "cold": 0}}
    assert service.http.post("/v1/route", json=loaded).json()["pod"] == "cold"
    assert service.metric('kvindex_picked_prompt_tokens_total{model="m"}') == len(PROMPT)
    assert service.metric('kvindex_picked_cached_tokens_total{model="m"}') == 0
    service.http.post("/v1/claims", json={**body, "pod": "warm"}).raise_for_status()
    assert service.metric('kvindex_picked_cached_tokens_total{model="m"}') == best > 0
    service.http.post("/v1/route", json={**loaded, "model": "made-up"})
    assert "made-up" not in service.http.get("/metrics").text


def test_evictions_count_blocks_that_have_gone_and_no_clear(service):
    engine = service.publisher("kv@a@m")
    removal = {"type": "BlockRemoved", "block_hashes": [*HASHES[-2:], 12345], "medium": "GPU"}
    service.wait_for_pod("a", last_seq=engine.publish([stored(), removal, {"type": "AllBlocksCleared"}]))
    assert service.metric('kvindex_stream_evicted_total{dp_rank="0",model="m",pod="a",tier="gpu"}') == 2
