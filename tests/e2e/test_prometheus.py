"""The Grafana dashboard's queries and the alert rules, on a Prometheus that scrapes real services.

There are three installations: the demo, two replicas in memory, and two on Valkey. Each is scraped twice: as
the chart does it, and as Prometheus Operator does by default, which renames our label `pod`.
"""

import json
import math
import re
import time
from contextlib import ExitStack

import pytest
import yaml

from tests.support.prometheus import RULES, Prometheus
from tests.support.recorded import ROOT
from tests.support.service import Child, ThreadService, wait_for
from tests.support.wire import HASHES, PROMPT, stored

DASHBOARD = json.loads((ROOT / "deploy" / "grafana" / "kvindex.json").read_text())
PANELS = {panel["title"]: panel for panel in DASHBOARD["panels"] if panel["type"] != "row"}
ALERTS = {rule["alert"]: rule for rule in yaml.safe_load(RULES.read_text())["groups"][0]["rules"]}
HONORING, RENAMING = JOBS = "kvindex", "someones-monitor"
NEEDS_KUBERNETES = "KvindexDiscoveryDown"
"""test_kubernetes.py reads its one metric."""
SETTLED = {
    "min_over_time(up[3s]) == 1 and count_over_time(up[1m]) > 6": 5,
    'group by (job, instance) (rate(kvindex_request_seconds_count{status="200"}[1m]) > 0)': 5,
    'kvindex_stream_state{state="live"} == 1': 4 + 2 + 2,
    'kvindex_stream_state{state="partial"} == 1': 2 + 2,
    'ALERTS{alertname="KvindexEventsRejected"}': 2,
}
"""The number of series in each job, at the moment that the tests ask about. On a busy machine, a scrape can
fail or a pod be late at any other."""

_LABEL_LISTS = r"\b(?:by|on) \(([^)]*)\)"
_SELECTOR = r'\b[a-zA-Z_]\w*\b(?!\s*\()(?:\{[^}]*\})?|"[^"]*"'
_OPERATORS = {"and", "or", "unless", "bool", "offset", "sum", "max", "group"}


def scrapes_of(urls_by_namespace, key):
    for job in JOBS:
        own, release = ("replica", {"release": "blue"}) if job == HONORING else ("pod", {})
        targets = [
            {
                "targets": [url.removeprefix("http://")],
                "labels": {"namespace": namespace, own: f"kvindex-{i}", **release},
            }
            for namespace, urls in urls_by_namespace.items()
            for i, url in enumerate(urls)
        ]
        yield {
            "job_name": job,
            "honor_labels": job == HONORING,
            "authorization": {"credentials": key},
            "static_configs": targets,
        }


def start_engines(listeners):
    """Pod a is live with 4 blocks, and has evicted one. Pod b is partial, and has had an event rejected."""
    engines = []
    for service in listeners:
        a, b, tier = (service.publisher(f"kv@{name}@m") for name in ("a", "b", "SHARED_STORAGE"))
        removal = {"type": "BlockRemoved", "block_hashes": HASHES[-1:], "medium": "GPU"}
        service.wait_for_pod("a", last_seq=a.publish([stored(), removal, stored()]))
        b.next_seq = 5
        service.wait_for_pod("b", last_seq=b.publish([{"type": "Novel"}]))
        tier.publish([stored(medium="SHARED_STORAGE")])
        engines.append(a)
    return engines


def ask(service):
    """Two picks, of which one fails, a warning, and a report on each pod, of which b's disagrees."""
    body = {"model": "m", "token_ids": PROMPT}
    service.http.post("/v1/route", json={**body, "pods": ["a"]}).raise_for_status()
    assert service.http.post("/v1/route", json={**body, "routing_group": "none"}).status_code == 503
    service.score(**body, pods=["unheard-of"])
    for pod, cached in (("a", 0), ("b", 8)):
        report = {"pod": pod, "predicted_cached_tokens": 0, "prompt_tokens": 17, "cached_tokens": cached}
        service.http.post("/v1/feedback", json=report).raise_for_status()


@pytest.fixture(scope="module")
def prometheus(valkey, tmp_path_factory):
    folder = tmp_path_factory.mktemp("prometheus")
    with ExitStack() as exits:

        def serve(*flags):
            return exits.enter_context(ThreadService("--api-key=all", "--read-key=read", *flags))

        demo = exits.enter_context(Child("demo", "--port=0"))
        memory = [serve(f"--snapshot={folder / 'snapshot'}"), serve()]
        store = f"--store={valkey.url}", "--store-prefix=scraped"
        shared = [serve(*store), serve(*store, "--role=score")]
        engines = start_engines([*memory, shared[0]])
        shared[1].wait_for_pod("b")
        urls = {
            "demo": [demo.wait_for_line(r"serving on (\S+),")[1]],
            "memory": [service.url for service in memory],
            "shared": [service.url for service in shared],
        }
        keyless = {"targets": [memory[0].url.removeprefix("http://")], "labels": {"namespace": "keyless"}}
        scrapes = [*scrapes_of(urls, "read"), {"job_name": "keyless/kvindex", "static_configs": [keyless]}]
        server = exits.enter_context(Prometheus(folder, scrapes))
        wait_for(server.is_ready, "Prometheus", pause=0.1)

        def has_settled():
            for engine in engines:
                engine.publish([stored()])
            for service in (*memory, *shared):
                ask(service)
            server.moment = time.time() - 2  # All its scrapes have ended.
            return all(len(server.query(query)) == len(JOBS) * count for query, count in SETTLED.items())

        wait_for(has_settled, "a moment when all was scraped", seconds=120, pause=0.5)
        yield server


def filled(text, namespace=".*", job=".*", release=".*"):
    """Puts in the variables, as Grafana does."""
    chosen = {"namespace": namespace, "job": job, "release": release}
    for name, value in (chosen | {"__rate_interval": "5m", "__range": "1h"}).items():
        text = text.replace(f"${name}", value)
    return text


def misspelt(prometheus, expression, caption):
    """The selectors that match no series, and the labels that none of the matched series has."""
    bare = re.sub(_LABEL_LISTS, "", expression)
    selectors = {each for each in re.findall(_SELECTOR, bare) if each[0] != '"'} - _OPERATORS
    matched = {selector: prometheus.query(selector) for selector in selectors}
    known = {label for rows in matched.values() for labels, _ in rows for label in labels}
    used = re.findall(r"\w+", " ".join(re.findall(_LABEL_LISTS, expression)))
    used += re.findall(r'(\w+)(?:=~?|![=~])"', expression)
    used += re.findall(r'"(\w+)", "\$1"', expression) + re.findall(r'"\$1", "(\w+)"', expression)
    used += re.findall(r"(?:\{\{|labels\.)(\w+)", caption)
    return [selector for selector, rows in matched.items() if not rows] + sorted(set(used) - known)


def shown(prometheus, title, namespace, job):
    """A panel's values, by the names in its legend."""
    values = [
        (re.sub(r"\{\{(\w+)\}\}", r"{\1}", target["legendFormat"]).format(**labels), value)
        for target in PANELS[title]["targets"]
        for labels, value in prometheus.query(filled(target["expr"], namespace, job))
    ]
    assert len(dict(values)) == len(values), f"{title} has two lines of one name"
    return dict(values)


@pytest.mark.parametrize("title", PANELS)
def test_each_query_of_a_panel_has_data_under_both_kinds_of_scrape(prometheus, title):
    for target in PANELS[title]["targets"]:
        assert misspelt(prometheus, filled(target["expr"]), target["legendFormat"]) == []
        for job in JOBS:
            rows = prometheus.query(filled(target["expr"], "shared", job))
            assert any(not math.isnan(value) for _, value in rows)
        for variable in ("namespace", "job", "release"):
            assert prometheus.query(filled(target["expr"], **{variable: "another"})) == []
    assert (
        shown(prometheus, title, "shared", HONORING).keys()
        == shown(prometheus, title, "shared", RENAMING).keys()
    )


@pytest.mark.parametrize("name", sorted(ALERTS.keys() - {NEEDS_KUBERNETES}))
def test_each_alert_reads_series_and_labels_that_exist(prometheus, name):
    assert misspelt(prometheus, ALERTS[name]["expr"], ALERTS[name]["annotations"]["summary"]) == []


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("stream_state", "stream_states"),
        ('state="down"', 'state="dwon"'),
        ("{state=", "{sate!="),
        ("(namespace,", "(namspace,"),
        ("exported_pod", "export_pod"),
        ("labels.pod", "labels.pdo"),
    ],
)
def test_a_misspelling_would_be_noticed(prometheus, right, wrong):
    rule = ALERTS["KvindexPodDown"]
    assert misspelt(
        prometheus, *(text.replace(right, wrong) for text in (rule["expr"], str(rule["annotations"])))
    )


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("namespace", ["memory", "shared"])
def test_two_replicas_count_each_pod_once_and_add_up_their_requests(prometheus, namespace, job):
    def panel(title):
        return shown(prometheus, title, namespace, job)

    assert panel("Replicas up") == {"Replicas up": 2}
    assert panel("Pods by state") == {"live": 1, "partial": 1, "unknown": 0, "down": 0}
    assert panel("Pods that are not live") == {"b": 2}
    assert panel("Cached blocks") == {"gpu": 4}
    assert panel("Lost and skipped events")["rejected: event_type"] == 1
    assert panel("Pods that disagree most") == {"a": 0, "b": 1}
    assert panel("Hit rate")["picked pod, m"] == pytest.approx(16 / len(PROMPT))
    counts = prometheus.query(
        f'kvindex_request_seconds_count{{namespace="{namespace}",job="{job}",status="503"}}'
    )
    assert panel("Failed requests") == {"503 /v1/route": sum(count for _, count in counts)}


@pytest.mark.parametrize("job", JOBS)
def test_installations_are_shown_apart_or_added_up(prometheus, job):
    assert shown(prometheus, "Pods by state", "demo", job)["live"] == 4
    assert 0.5 < shown(prometheus, "Hit rate", "demo", job)["best pod"] < 1
    assert shown(prometheus, "Pods by state", ".*", job)["live"] == 4 + 1 + 1


def test_the_variables_list_the_installations_and_every_panel_uses_the_chosen_source(prometheus):
    source, *others = DASHBOARD["templating"]["list"]
    assert source["type"] == "datasource"
    assert {each["datasource"]["uid"] for each in (*others, *PANELS.values())} == {f"${{{source['name']}}}"}
    choices = {}
    for variable in (each for each in others if each["type"] == "query"):
        selector, label = re.fullmatch(r"label_values\((.+), (\w+)\)", filled(variable["query"])).groups()
        choices[variable["name"]] = prometheus.ask(f"label/{label}/values", **{"match[]": selector})
    assert choices == {"namespace": ["demo", "memory", "shared"], "job": list(JOBS), "release": ["blue"]}


def test_real_faults_raise_their_alerts_under_the_engines_names(prometheus):
    rules = prometheus.ask("rules")["groups"][0]["rules"]
    assert {rule["name"]: rule["health"] for rule in rules} == dict.fromkeys(ALERTS, "ok")
    assert {labels["namespace"] for labels, _ in prometheus.query('ALERTS{alertname="KvindexDown"}')} == {
        "keyless"
    }
    rejected = prometheus.query('ALERTS{alertname="KvindexEventsRejected"}')
    assert {(labels["pod"], labels["reason"]) for labels, _ in rejected} == {("b", "event_type")}
