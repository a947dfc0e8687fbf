"""Metrics, alert rules, JSON logs and traces."""

import json
import re
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.programs import program
from tests.support.recorded import ROOT
from tests.support.service import RunningService
from tests.support.wire import HASHES, PROMPT, stored, tokenless

RULES = ROOT / "deploy" / "prometheus" / "alerts.yaml"
MINUTES = 30
RISING, ONE = f"0+60x{MINUTES}", f"1+0x{MINUTES}"
FAULTS = {
    "KvindexStoreDown": {"kvindex_store_up": f"0+0x{MINUTES}"},
    "KvindexErrors": {'kvindex_request_seconds_count{status="503"}': RISING},
    "KvindexNoWriter": {'kvindex_warnings_total{code="no_writer"}': RISING},
    "KvindexPodDown": {'kvindex_stream_state{state="down"}': ONE},
    "KvindexPodPartial": {'kvindex_stream_state{state="partial"}': ONE},
    "KvindexSharedTierPartial": {'kvindex_shared_tier_state{state="live"}': f"0+0x{MINUTES}"},
    "KvindexReplayFailing": {"kvindex_stream_failed_replays_total": RISING},
    "KvindexEventsRejected": {"kvindex_stream_rejected_total": RISING},
    "KvindexStrayMessages": {"kvindex_stray_messages_total": RISING},
    "KvindexLagging": {"kvindex_store_lag_seconds": RISING},
    "KvindexBacklog": {"kvindex_ingest_backlog_seconds": RISING},
    "KvindexShedding": {"kvindex_shed_requests_total": RISING},
    "KvindexLoopDelayed": {
        "kvindex_loop_delay_seconds_sum": RISING,
        "kvindex_loop_delay_seconds_count": RISING,
    },
    "KvindexNearlyFull": {"kvindex_entries": ONE, "kvindex_max_entries": ONE},
    "KvindexTokenizerDrift": {"kvindex_tokenizer_drift": ONE},
    "KvindexPromptsDiffer": {'kvindex_feedback_total{verdict="prompt_differs"}': RISING},
    "KvindexPredictionsWrong": {'kvindex_feedback_total{verdict="overstated"}': RISING},
    "KvindexSnapshotFailing": {"kvindex_snapshot_failures_total": RISING},
    "KvindexTaskFailing": {"kvindex_task_restarts_total": RISING},
    "KvindexDiscoveryDown": {"kvindex_discovery_up": f"0+0x{MINUTES}"},
}


@pytest.mark.slow
def test_each_alert_fires_for_its_fault_alone_and_none_for_a_healthy_service(service, tmp_path):
    service.wait_for_pod("a", last_seq=service.publisher("kv@a@m").publish([stored()]))
    service.score(token_ids=PROMPT)
    samples = [
        line.rsplit(" ", 1)
        for line in service.http.get("/metrics").text.splitlines()
        if line.startswith("kv")
    ]
    healthy = {series: f"{float(value):f}+0x{MINUTES}" for series, value in samples if "lag" not in series}

    def case(series, alerts):
        firing = [{"labels": f'{{alertname="{alert}"}}', "value": 1} for alert in alerts]
        question = 'count by (alertname) (ALERTS{alertstate="firing"})'
        return {
            "interval": "1m",
            "input_series": [{"series": name, "values": values} for name, values in series.items()],
            "promql_expr_test": [{"expr": question, "eval_time": f"{MINUTES}m", "exp_samples": firing}],
        }

    cases = [case(healthy, []), *(case(series, [alert]) for alert, series in FAULTS.items())]
    (tmp_path / "cases.yaml").write_text(json.dumps({"rule_files": [str(RULES)], "tests": cases}))
    result = subprocess.run(
        [program("promtool"), "test", "rules", tmp_path / "cases.yaml"], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_every_alert_is_documented_and_every_metric_too(valkey, tmp_path):
    page = (ROOT / "docs" / "monitoring.md").read_text()
    assert (
        set(re.findall(r"alert: (\w+)", RULES.read_text()))
        == set(re.findall(r"`(Kvindex\w+)`", page))
        == set(FAULTS)
    )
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


def test_spans_continue_the_callers_trace_and_hold_no_prompt(own):
    received = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200 if self.path == "/v1/traces" else 404)
            self.end_headers()

    collector = own(HTTPServer(("127.0.0.1", 0), Collector))
    threading.Thread(target=collector.serve_forever, daemon=True).start()
    trace, parent = "ab" * 16, "cd" * 8
    with RunningService(f"--otel-endpoint=http://127.0.0.1:{collector.server_port}") as service:
        for header in (f"00-{trace}-{parent}-01", f"00-{'ef' * 16}-{parent}-00"):
            service.http.post("/v1/score", json={"token_ids": [987654]}, headers={"traceparent": header})
    collector.shutdown()
    exported = ExportTraceServiceRequest.FromString(b"".join(received))
    spans = {
        span.name: span
        for each in exported.resource_spans
        for scope in each.scope_spans
        for span in scope.spans
    }
    root = spans.pop("POST /v1/score")
    assert (root.trace_id.hex(), root.parent_span_id.hex(), list(spans)) == (
        trace,
        parent,
        ["parse", "lookup", "reply"],
    )
    for span in spans.values():
        assert span.parent_span_id == root.span_id
        assert (
            root.start_time_unix_nano
            <= span.start_time_unix_nano
            <= span.end_time_unix_nano
            <= root.end_time_unix_nano
        )
    assert [each.key for each in root.attributes] == [
        "http.request.method",
        "http.route",
        "http.response.status_code",
    ]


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
