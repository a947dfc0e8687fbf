"""The Helm chart: what it refuses, what a real API server makes of it, and its pods run as processes."""

import json
import tomllib
from contextlib import ExitStack, closing
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import yaml
import zmq

from kvindex.app.capacity import blocks_that_fit
from kvindex.app.tools.publisher import Publisher
from tests.support.certificates import Authority
from tests.support.chart import CHART, SCHEMA, HelmError, helm, render, settings_schema
from tests.support.kubelet import Pod
from tests.support.kubernetes import ApiServer, Namespace
from tests.support.mock_engines import MockSglang
from tests.support.model_folders import load
from tests.support.ports import free_port
from tests.support.recorded import ROOT
from tests.support.redis_servers import Server
from tests.support.service import wait_for
from tests.support.wire import PROMPT, blocks

KEYS = {"api-key": "all-doors", "score-key": "scores", "read-key": "reads", "engine-key": "sesame"}
CHAT = {"messages": [{"role": "user", "content": "Weigh it."}]}
ON = {"enabled": True}
STORE = {"url": "valkey://valkey:6379"}


def template(*assignments):
    return helm("template", CHART, *(f"--set={each}" for each in assignments))


def container(objects, name="kvindex"):
    return objects["Deployment", name]["spec"]["template"]["spec"]["containers"][0]


def test_the_chart_passes_lint_and_has_the_projects_version():
    helm("lint", "--strict", CHART)
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == version


def test_the_schema_has_the_settings_of_serve():
    listed = json.loads(SCHEMA.read_text())["properties"]["settings"]["properties"]
    assert listed == settings_schema(), "run `python -m tests.support.chart`"


REFUSED = {
    "replicaz=2": "replicaz",
    "replicas=two": "replicas",
    "image.repository=registry/kvindex:1": "image.repository",
    "resources.limits.memory=4GB": "resources.limits.memory",
    "secrets.apiKey.nmae=x": "nmae",
    "settings.max-block=5": "max-block",
    "settings.api-key=x": "api-key",
    "settings.log-level=loud": "settings.log-level",
    "settings.alias={a}": "settings.alias",
    "settings.model-setting={m:eagle_dorp=true}": "settings.model-setting",
    "disruptionBudget.maxUnavailable=0": "disruptionBudget.maxUnavailable",
    "networkPolicy.kvindex.clients[0].podSelector.matchLabel.a=b": "matchLabel",
    "networkPolicy.engines.httpPorts[0].port=70000": "networkPolicy.engines.httpPorts",
    "engines.selector=app:vllm": "engines.selector",
    "store.url=valkey:6379": "store.url",
    "store.url=valkey://me:hunter2@valkey": "store.url has a login",
    "store.url=valkey://valkey,store.urlSecret.name=s": "store.url and store.urlSecret",
    "replicas=2,events.enabled=true": "events.enabled needs",
    "replicas=2,secrets.apiKey.key=": "need secrets.apiKey",
    "monitoring.serviceMonitor.enabled=true,secrets.readKey.key=": "needs secrets.readKey",
    "settings.lease-seconds=5": "settings.lease-seconds needs store.url",
    "settings.snapshot-seconds=5,store.url=valkey://valkey": "settings.snapshot-seconds needs",
    "settings.k8s-ranks=2,engines.discover=false": "settings.k8s-ranks needs engines.discover",
    "settings.record=/data": "settings.record must",
    "settings.max-buffered-bytes=1000": "settings.max-buffered-bytes",
    "settings.grpc-port=5558,events.enabled=true,events.ranks=2": "settings.grpc-port",
    "extraEnv[0].name=KVINDEX_MAX_BLOCKS": "extraEnv has KVINDEX_MAX_BLOCKS",
    "networkPolicy.engines.httpPorts[0].port=5600": "httpPorts overlaps",
    "settings.k8s-http-port=9000": "k8s-http-port needs the port 9000",
    "settings.replay-port=5756,settings.k8s-ranks=2": "port 5757",
}


@pytest.mark.parametrize("assignment", REFUSED)
def test_a_wrong_value_is_refused_by_its_name(assignment):
    # As a pattern, a dot also matches the slash with which newer Helms write a value's path.
    with pytest.raises(HelmError, match=REFUSED[assignment]) as raised:
        template(assignment)
    assert "hunter2" not in str(raised.value)


def test_settings_become_flags_with_numbers_written_out():
    settings = {"max-blocks": 25_000_000, "route-affinity": 0.5, "alias": ["a=m", "b=m"], "lora": "l=m"}
    flags = container(render({"settings": settings, "extraArgs": ["--alias=c=m"]}))["args"]
    wanted = "--max-blocks=25000000 --route-affinity=0.5 --alias=a=m --alias=b=m --lora=l=m --alias=c=m"
    assert set(wanted.split()) <= set(flags)


def test_a_fraction_can_be_set_and_the_grace_period_outlasts_the_drain():
    text = template("settings.drain-seconds=100.5")
    assert "--drain-seconds=100.5" in text
    assert "terminationGracePeriodSeconds: 151" in text


@pytest.mark.parametrize(
    ("limit", "size"), [("512Mi", 2**29), ("4.5Gi", 9 * 2**29), ("1T", 10**12), (8 * 10**9, 8 * 10**9)]
)
def test_the_index_is_held_to_what_fits_in_the_memory_limit(limit, size):
    flags = container(render({"resources": {"limits": {"memory": limit}}}))["args"]
    assert f"--max-blocks={blocks_that_fit(size)}" in flags


def test_a_packaged_chart_has_the_alerts_and_the_dashboard(tmp_path):
    helm("package", CHART, f"--destination={tmp_path}")
    objects = render(
        {"monitoring": {"prometheusRule": ON, "grafanaDashboard": ON}}, chart=next(tmp_path.iterdir())
    )
    alerts = yaml.safe_load((ROOT / "deploy/prometheus/alerts.yaml").read_text())
    assert objects["PrometheusRule", "kvindex"]["spec"] == alerts
    dashboard = json.loads((ROOT / "deploy/grafana/kvindex.json").read_text())
    assert json.loads(objects["ConfigMap", "kvindex-dashboard"]["data"]["kvindex.json"]) == dashboard


def test_the_scrape_gives_the_labels_that_the_alerts_group_by():
    (monitor,) = (
        each
        for each in yaml.safe_load_all(template("monitoring.serviceMonitor.enabled=true"))
        if each["kind"] == "ServiceMonitor"
    )
    (endpoint,) = monitor["spec"]["endpoints"]
    assert endpoint["honorLabels"] is True
    assert {
        rule["targetLabel"]: rule.get("replacement") or rule["sourceLabels"]
        for rule in endpoint["relabelings"]
    } == {
        "job": "kvindex",
        "release": "release-name",
        "replica": ["__meta_kubernetes_pod_name"],
    }


# Network policies, read as a network plugin would read them.


def selects(selector, labels):
    def holds(key, operator, values=()):
        is_met = labels.get(key) in values if values else key in labels
        return is_met == (operator in ("In", "Exists"))

    return selector.get("matchLabels", {}).items() <= labels.items() and all(
        holds(**each) for each in selector.get("matchExpressions", ())
    )


def may_reach(objects, caller, target, port):
    """The caller and the target are each a namespace and a pod's labels."""

    def is_caller(peer):
        is_there = caller[0] == target[0]
        if "namespaceSelector" in peer:
            is_there = selects(peer["namespaceSelector"], {"kubernetes.io/metadata.name": caller[0]})
        return is_there and selects(peer.get("podSelector", {}), caller[1])

    def allows(rule):
        ports = rule.get("ports") or [{"port": port}]
        is_open = any(each["port"] <= port <= each.get("endPort", each["port"]) for each in ports)
        return is_open and any(map(is_caller, rule.get("from") or [{}]))

    policies = [
        each["spec"]
        for (kind, _), each in objects.items()
        if kind == "NetworkPolicy" and each["metadata"]["namespace"] == target[0]
        if selects(each["spec"]["podSelector"], target[1])
    ]
    return not policies or any(allows(rule) for policy in policies for rule in policy["ingress"])


def pod_of(objects, name="kvindex"):
    return "ours", objects["Deployment", name]["spec"]["template"]["metadata"]["labels"]


ENGINE, CLIENT, STRANGER = {"kvindex/engine": "true"}, {"kvindex/client": "true"}, {"app": "other"}


def test_by_default_kvindex_lets_in_only_its_clients_and_the_event_ports_are_closed():
    objects = render()
    kvindex = pod_of(objects)
    assert may_reach(objects, kvindex, kvindex, 8080)
    assert may_reach(objects, ("ours", CLIENT), kvindex, 8080)
    assert not may_reach(objects, ("ours", STRANGER), kvindex, 8080)
    assert not may_reach(objects, ("ours", CLIENT), ("ours", ENGINE), 5557)


@pytest.mark.parametrize("namespace", ["ours", "theirs"])
def test_the_engines_policy_opens_the_usual_ports_and_keeps_events_for_kvindex(namespace):
    objects = render({"engines": {"namespace": namespace}})
    engine, kvindex = (namespace, ENGINE), pod_of(objects)

    def ports_open_to(caller):
        ports = 5556, 5557, 5657, 8000, 8001, 30000, 40000
        return [port for port in ports if may_reach(objects, caller, engine, port)]

    assert ports_open_to(kvindex) == [5556, 5557, 5657, 8000, 8001, 30000]
    assert ports_open_to((namespace, CLIENT)) == [8000, 8001, 30000]
    assert ports_open_to(engine) == [5556, 5557, 5657, 8000, 8001, 30000, 40000]
    assert ports_open_to((namespace, STRANGER)) == []
    assert ports_open_to(("elsewhere", kvindex[1])) == []


def test_ports_are_values_and_an_empty_list_of_clients_lets_in_nobody():
    engines = {"eventPorts": [{"port": 7000}], "httpPorts": [{"port": 9000}], "clients": []}
    objects = render({"networkPolicy": {"engines": engines, "kvindex": {"clients": []}}})
    engine, kvindex = ("ours", ENGINE), pod_of(objects)
    assert [port for port in (5557, 7000, 8000, 9000) if may_reach(objects, kvindex, engine, port)] == [
        7000,
        9000,
    ]
    assert not may_reach(objects, ("ours", CLIENT), engine, 9000)
    assert not may_reach(objects, ("ours", CLIENT), kvindex, 8080)


def test_only_engines_may_publish_and_they_reach_the_ingest_replicas():
    objects = render({"events": ON | {"ranks": 2}, "store": STORE, "engines": {"namespace": "theirs"}})
    ingest, ports = pod_of(objects, "kvindex-ingest"), (5557, 5558, 5559, 8080)
    assert [port for port in ports if may_reach(objects, ("theirs", ENGINE), ingest, port)] == [5557, 5558]
    assert [port for port in ports if may_reach(objects, ("ours", CLIENT), ingest, port)] == [8080]


def test_each_role_has_its_own_service_and_disruption_budget():
    objects = render({"events": ON | {"ranks": 2}, "store": STORE})
    assert pod_of(objects) != pod_of(objects, "kvindex-ingest")
    for name, ports in {"kvindex": [8080], "kvindex-ingest": [5557, 5558, 8080]}.items():
        service = objects["Service", name]["spec"]
        budget = objects["PodDisruptionBudget", name]["spec"]
        assert service["selector"] == budget["selector"]["matchLabels"] == pod_of(objects, name)[1]
        targets = {port["name"]: port["containerPort"] for port in container(objects, name)["ports"]}
        assert [targets[port["targetPort"]] for port in service["ports"]] == ports


# With an API server.


class Release(Namespace):
    """A namespace that warns of any breach of the restricted Pod Security Standard."""

    def __init__(self, api, exits):
        super().__init__(api, {"pod-security.kubernetes.io/warn": "restricted"})
        self.exits, self.secrets = exits, {"kvindex": dict(KEYS)}
        # A socket's path may have about 100 characters, which `tmp_path` can exceed.
        self.folder = Path(exits.enter_context(TemporaryDirectory()))

    def install(self, **values):
        values["settings"] = {"port": free_port(), **values.get("settings", {})}
        self.objects = render(values, self.name)
        for (kind, _), each in self.objects.items():
            if "monitoring.coreos.com" not in each["apiVersion"]:
                reply = self.apply(each)
                assert (reply.status_code, reply.headers.get("Warning")) == (201, None), (kind, reply.text)

    def start(self, name="kvindex", peer=None):
        return Pod(
            self.objects["Deployment", name], self, self.secrets, self.folder, self.exits, peer and peer.ip
        )

    def engine(self, tokenizer_folder):
        """Its pod is for the caller to add."""
        return self.exits.enter_context(MockSglang(load(tokenizer_folder), host="127.0.0.2", key="sesame"))


@pytest.fixture(scope="module")
def api():
    with ApiServer() as server:
        yield server


@pytest.fixture
def release(api):
    with ExitStack() as exits:
        yield Release(api, exits)


def port_of(engine):
    return int(engine.pod.partition(":")[2])


def cache_chat(engine, reader):
    """Returns how many of the chat's tokens the engine can reuse."""
    reader.wait_for_pod(engine.pod)
    engine.publisher.wait_for_subscriber()
    reader.wait_for_pod(engine.pod, model="m", last_seq=engine.cache(ids := engine.ids(CHAT)))
    return (len(ids) - 1) // 4 * 4


def test_in_memory_it_finds_an_engine_scores_text_and_drains(release, smol_folder):
    engine = release.engine(smol_folder)
    release.install(
        settings={"k8s-http-port": port_of(engine)},
        networkPolicy={"engines": {"httpPorts": [{"port": port_of(engine)}]}},
        monitoring={"serviceMonitor": ON},
    )
    release.add_pod("engine", "127.0.0.2")
    pod = release.start().wait_until_ready(KEYS["api-key"])
    cached = cache_chat(engine, pod)
    pod.http.headers["Authorization"] = f"Bearer {KEYS['score-key']}"
    wait_for(lambda: pod.http.get("/v1/models/m").json().get("backend") == "sidecar", "the engine's probe")
    assert pod.score(**CHAT)["pods"][0]["cached_tokens"] == cached
    assert pod.http.get("/metrics").status_code == 401

    monitor = release.objects["ServiceMonitor", "kvindex"]["spec"]
    assert selects(monitor["selector"], release.objects["Service", "kvindex"]["metadata"]["labels"])
    (endpoint,) = monitor["endpoints"]
    assert endpoint["port"] in pod.ports
    entry = endpoint["authorization"]["credentials"]
    headers = {"Authorization": f"Bearer {release.secrets[entry['name']][entry['key']]}"}
    assert f'pod="{engine.pod}"' in pod.http.get("/metrics", headers=headers).text

    pod.process.process.terminate()
    wait_for(lambda: not pod.passes("readinessProbe"), "the drain")
    assert pod.passes("livenessProbe")
    assert pod.score(**CHAT)["pods"][0]["cached_tokens"] == cached


def test_under_tls_a_second_replica_starts_from_the_first(release):
    authority = Authority(release.folder)
    files = (
        *authority.sign(",".join(f"IP:127.0.21.{number}" for number in range(1, 32))),
        authority.certificate,
    )
    release.secrets["tls"] = dict(
        zip(("tls.crt", "tls.key", "ca.crt"), map(Path.read_text, files), strict=True)
    )
    # It has no replay socket, so only the first replica can tell the second of its blocks.
    engine = release.exits.enter_context(closing(Publisher("")))
    release.install(
        replicas=2,
        tls={"secretName": "tls"},
        tokenizer={"enabled": False},
        engines={"discover": False},
        settings={"connect": f"{engine.endpoint},pod=a,model=m", "grpc-port": free_port()},
    )
    assert ("Role", "kvindex") not in release.objects
    assert "SSL_CERT" not in str(release.objects), "the hub's client would then trust no public authority"
    first = release.start().wait_until_ready(KEYS["api-key"])
    engine.wait_for_subscriber()
    first.wait_for_pod("a", last_seq=engine.publish([blocks(0, 2)]))
    second = release.start(peer=first).wait_until_ready(KEYS["score-key"])
    assert second.score(token_ids=PROMPT)["pods"][0]["cached_tokens"] == 8


def test_on_a_store_with_a_password_it_follows_engines_of_another_namespace(release, smol_folder):
    valkey = release.exits.enter_context(Server("requirepass hunter2"))
    release.secrets["valkey"] = {"url": valkey.url.replace("//", "//default:hunter2@")}
    engine, theirs = release.engine(smol_folder), Namespace(release.api)
    release.install(
        store={"urlSecret": {"name": "valkey"}},
        engines={"namespace": theirs.name, "selector": "app in (sglang, vllm),!canary"},
        settings={"k8s-http-port": port_of(engine)},
        networkPolicy={"engines": {"httpPorts": [{"port": port_of(engine)}], "eventPorts": [{"port": 80}]}},
    )
    theirs.add_pod("engine", "127.0.0.2", labels={"app": "sglang"})
    ingest, scorer = release.start("kvindex-ingest"), release.start()
    cached = cache_chat(engine, ingest.wait_until_ready(KEYS["read-key"]))
    scorer.wait_until_ready(KEYS["score-key"])
    wait_for(lambda: scorer.http.get("/v1/models/m").is_success, "the scorer to find the engine")
    assert scorer.score(**CHAT)["pods"][0]["cached_tokens"] == cached

    assert 'kvindex_role_info{role="ingest"} 1' in ingest.http.get("/metrics").text

    account = {"Authorization": f"Bearer {release.token_of('kvindex')}"}
    for path in (f"{release.path}/pods", f"{theirs.path}/pods/engine", f"{theirs.path}/secrets"):
        assert release.api.http.get(path, headers=account).status_code == 403


def test_on_ipv6_an_engine_connects_to_it(release, monkeypatch):
    monkeypatch.setitem(zmq.Context.instance().sockopts, zmq.IPV6, True)
    values = {"ipv6": True, "events": ON | {"port": free_port()}, "engines": {"discover": False}}
    release.install(tokenizer={"enabled": False}, **values)
    pod = release.start().wait_until_ready(KEYS["api-key"])
    engine = Publisher("kv@a@m", connect=f"tcp://{pod.ip}:{pod.ports['events-0']}")
    release.exits.callback(engine.close)
    engine.wait_for_subscriber()
    pod.wait_for_pod("a", last_seq=engine.publish([blocks(0, 2)]))
    assert pod.score(token_ids=PROMPT)["pods"][0]["cached_tokens"] == 8


@pytest.mark.parametrize(
    "selector",
    ["app=a", "app==a, tier!=x", "app in (a, b),tier", "app notin (a) , ! tier", "example.com/in=,app"],
)
def test_the_engines_policy_selects_the_pods_that_discovery_finds(release, selector):
    pods = [{}, {"app": "a"}, {"app": "b", "tier": "x"}, {"app": "a", "tier": "x", "example.com/in": ""}]
    for number, labels in enumerate(pods):
        release.add_pod(f"pod-{number}", None, labels=labels)
    release.install(engines={"selector": selector})
    found = release.api.http.get(f"{release.path}/pods", params={"labelSelector": selector}).json()["items"]
    selected = release.objects["NetworkPolicy", "kvindex-engines"]["spec"]["podSelector"]
    assert [each for each in pods if selects(selected, each)] == [
        each["metadata"].get("labels", {}) for each in found
    ]


def test_helm_installs_and_upgrades_it_and_says_what_is_open_or_cut_off(release):
    kubeconfig = release.environment(release.folder)["KUBECONFIG"]
    notes = helm("install", "kvindex", CHART, kubeconfig=kubeconfig)
    assert 'the Secret "kvindex" has the entry "api-key"' in notes
    assert "it is cut off until" in notes
    variables = [{"name": "HF_ENDPOINT", "value": "http://mirror"}]
    mounts = [{"name": "data", "mountPath": "/data"}]
    extras = {"extraEnv": variables, "extraVolumeMounts": mounts, "extraArgs": ["--log-level=debug"]}
    values = {
        **extras,
        "tokenizer": extras,
        "extraVolumes": [{"name": "data", "emptyDir": {}}],
        "settings": {"record": "/data/captures"},
        "store": STORE,
        "networkPolicy": {"engines": {"extraRules": [{"ports": [{"port": 9400}]}]}},
        "image": {"tag": 20261231, "pullSecrets": ["registry"]},
        **{name: {"team": "llm"} for name in ("podLabels", "podAnnotations", "nodeSelector")},
        "tolerations": [{"operator": "Exists"}],
    }
    opened = {"networkPolicy": {"engines": {"enabled": False}}}
    notes = helm("upgrade", "kvindex", CHART, values=opened, kubeconfig=kubeconfig)
    assert "event ports give the token ids" in notes
    helm("upgrade", "kvindex", CHART, values=values, kubeconfig=kubeconfig)
    pod = release.api.ask("GET", f"/apis/apps/v1/namespaces/{release.name}/deployments/kvindex")
    spec = pod["spec"]["template"]["spec"]
    assert (spec["nodeSelector"], spec["tolerations"]) == ({"team": "llm"}, values["tolerations"])
    for each in (*spec["initContainers"], *spec["containers"]):
        assert (each["image"], each["args"][-1]) == ("kvindex:20261231", "--log-level=debug")
        assert (each["env"][-1:], each["volumeMounts"][-1:]) == (variables, mounts)
