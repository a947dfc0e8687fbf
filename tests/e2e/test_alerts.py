"""The alert rules over half an hour of made-up samples, in Prometheus's own rule tester."""

import json
import re
import subprocess

import pytest

from tests.support.programs import program
from tests.support.prometheus import RULES
from tests.support.wire import PROMPT, stored

RISING, ONE, ZERO = "0+60x30", "1x30", "0x30"
BURST = "_x19 40x11"
"""A series that begins in minute 19, at 40. There is a sample each minute."""
FAULTS = {
    "KvindexReplicaDown": {'up{instance="a"}': ZERO, 'kvindex_info{instance="a"}': "1", "kvindex_info": ONE},
    "KvindexDown": {"kvindex_info": "1"},
    "KvindexNoScorer": {'kvindex_role_info{role="score"}': "1", 'kvindex_role_info{role="ingest"}': ONE},
    "KvindexStoreDown": {"kvindex_store_up": ZERO},
    "KvindexErrors": {'kvindex_request_seconds_count{status="503"}': RISING},
    "KvindexNoWriter": {'kvindex_warnings_total{code="no_writer"}': RISING},
    "KvindexPodDown": {'kvindex_stream_state{state="down"}': ONE},
    "KvindexPodPartial": {'kvindex_stream_state{state="partial"}': ONE},
    "KvindexSharedTierPartial": {'kvindex_shared_tier_state{state="live"}': ZERO},
    "KvindexReplayFailing": {"kvindex_stream_failed_replays_total": RISING},
    "KvindexEventsRejected": {"kvindex_stream_rejected_total": RISING},
    "KvindexStrayMessages": {"kvindex_stray_messages_total": RISING},
    "KvindexLagging": {"kvindex_stream_lag_seconds": "3x30", "kvindex_stream_messages_total": RISING},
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
    "KvindexDiscoveryDown": {"kvindex_discovery_up": ZERO},
}
OF_BURSTS = [
    f"Kvindex{name}"
    for name in (
        *("ReplayFailing", "EventsRejected", "StrayMessages", "PromptsDiffer"),
        *("PredictionsWrong", "SnapshotFailing", "TaskFailing"),
    )
]
OF_PODS = [alert for alert, series in FAULTS.items() if re.match("kvindex_(stream|feedback)_", min(series))]


def labelled(series, **labels):
    """Adds labels to each series."""
    added = ",".join(f'{name}="{value}"' for name, value in labels.items())
    return {
        name.replace("{", f"{{{added},") if "{" in name else f"{name}{{{added}}}": values
        for name, values in series.items()
    }


def case(series, *firing, minute=25, by="alertname"):
    """Says that just these alerts fire, once each. One is a name, or all its labels among `by`."""
    labels = [{"alertname": alert} if isinstance(alert, str) else alert for alert in firing]
    samples = [{"labels": min(labelled({"": ""}, **each)), "value": 1} for each in labels]
    question = f'count by ({by}) (ALERTS{{alertstate="firing"}})'
    return {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "promql_expr_test": [{"expr": question, "eval_time": f"{minute}m", "exp_samples": samples}],
    }


@pytest.fixture
def check(tmp_path):
    def run(*cases, every="1m"):
        path = tmp_path / "cases.yaml"
        path.write_text(
            json.dumps({"rule_files": [str(RULES)], "evaluation_interval": every, "tests": cases})
        )
        result = subprocess.run([program("promtool"), "test", "rules", path], capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr

    return run


def test_each_alert_fires_for_its_fault_alone(check):
    assert set(re.findall(r"alert: (\w+)", RULES.read_text())) == set(FAULTS)
    check(*(case(series, alert) for alert, series in FAULTS.items()))


def test_none_fires_for_a_healthy_service(check, service):
    service.wait_for_pod("a", last_seq=service.publisher("kv@a@m").publish([stored()]))
    service.score(token_ids=PROMPT)
    lines = service.http.get("/metrics").text.splitlines()
    samples = [line.rsplit(" ", 1) for line in lines if line.startswith("kv") and "backlog" not in line]
    check(case({"up": ONE} | {series: f"{float(value):f}x30" for series, value in samples}))


def test_a_counter_that_begins_above_zero_alerts_and_then_stops(check):
    check(
        *(case(dict.fromkeys(FAULTS[alert], BURST), alert) for alert in OF_BURSTS),
        *(case(dict.fromkeys(FAULTS[alert], "40x30")) for alert in OF_BURSTS),
    )


def test_an_old_count_does_not_alert_again_after_scrapes_have_failed(check):
    check(*(case(dict.fromkeys(FAULTS[alert], "40x3 stale _x12 40x13")) for alert in OF_BURSTS))


def test_the_first_burst_after_a_restart_alerts(check):
    check(case({"kvindex_stream_rejected_total": "90x3 stale _x15 40x10"}, "KvindexEventsRejected"))


@pytest.mark.parametrize("alert", ["KvindexEventsRejected", "KvindexReplayFailing"])
def test_counts_that_a_new_replica_takes_over_do_not_alert(check, alert):
    old, new = dict.fromkeys(FAULTS[alert], "40x19 stale"), dict.fromkeys(FAULTS[alert], BURST)
    check(case(labelled(old, instance="a", pod="p") | labelled(new, instance="b", pod="p")))


def test_one_late_batch_never_alerts_and_a_late_store_does(check):
    idle = {"kvindex_stream_lag_seconds": "0x9 30x20", "kvindex_stream_messages_total": "5x9 6x20"}
    check(
        *(case(idle, minute=minute) for minute in range(10, 20)),
        case({"kvindex_store_lag_seconds": "3x30"}, "KvindexLagging"),
    )


def test_kvindex_is_down_when_no_replica_of_an_installation_answers(check):
    failing, gone = {"up": "1x9 0x20", "kvindex_info": "1x9 stale"}, {"kvindex_info": "1x9 stale"}
    well = {"up": ONE, "kvindex_info": ONE}
    check(
        case(labelled(failing, job="any"), "KvindexReplicaDown", "KvindexDown"),
        case(labelled(gone, job="any"), "KvindexDown"),
        *(
            case(labelled(gone, **{label: "a"}) | labelled(well, **{label: "b"}), "KvindexDown")
            for label in ("namespace", "job", "release")
        ),
        case(labelled(gone, instance="old") | labelled(well, instance="new")),
        case({'up{job="llm/kvindex"}': ZERO}, "KvindexReplicaDown", "KvindexDown"),
        case({'up{instance="another program"}': ZERO} | labelled(well, instance="a")),
    )


def test_scorers_are_missed_only_where_there_were_some_and_only_ingest_replicas_are_left(check):
    def replica(role, values=ONE, **labels):
        labels = {"instance": role} | labels
        return labelled({"kvindex_info": values, f'kvindex_role_info{{role="{role}"}}': values}, **labels)

    gone = replica("score", "1x9 stale", instance="old")
    check(
        case(replica("ingest")),
        case(gone | replica("ingest") | replica("score", instance="new")),
        case(gone | replica("ingest") | replica("all")),
        case(gone | replica("ingest") | replica("score", release="other"), "KvindexNoScorer"),
        case(gone | replica("ingest", "1x9 stale"), "KvindexDown"),
    )


def test_a_replica_that_is_down_for_days_still_alerts(check):
    series = {"up": "1 0x1600", "kvindex_info": "1"}
    check(case(series, "KvindexReplicaDown", "KvindexDown", minute=1600), every="4m")


@pytest.mark.parametrize("honors_labels", [True, False])
def test_each_engine_has_one_alert_under_its_own_name(check, honors_labels):
    engines = [{"namespace": namespace, "pod": pod} for namespace in "ab" for pod in ("p", "q")]

    def scraped(series):
        for replica in ("kvindex-0", "kvindex-1"):
            for engine in engines:
                renamed = {} if honors_labels else {"pod": replica, "exported_pod": engine["pod"]}
                yield from labelled(series, job="any", instance=replica, **engine | renamed).items()

    faults = [(alert, FAULTS[alert]) for alert in OF_PODS]
    faults += [(alert, dict.fromkeys(FAULTS[alert], BURST)) for alert in OF_PODS if alert in OF_BURSTS]
    check(
        *(
            case(
                dict(scraped(series)),
                *({"alertname": alert, **engine} for engine in engines),
                by="alertname, namespace, pod",
            )
            for alert, series in faults
        )
    )


def test_a_lag_is_told_as_the_engines_or_the_stores(check):
    series = labelled(FAULTS["KvindexLagging"], pod="p") | {"kvindex_store_lag_seconds": "3x30"}
    summaries = [({"pod": "p"}, "Events of p are read"), ({"instance": "i"}, "Changes at i are written")]
    alerts = [
        {
            "exp_labels": {"severity": "warning", **labels},
            "exp_annotations": {"summary": f"{what} more than 2 s late"},
        }
        for labels, what in summaries
    ]
    expected = {"eval_time": "25m", "alertname": "KvindexLagging", "exp_alerts": alerts}
    check(case(labelled(series, instance="i")) | {"promql_expr_test": [], "alert_rule_test": [expected]})
