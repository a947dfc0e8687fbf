"""The API key and TLS, on HTTP and gRPC."""

import os
import re
import struct
import subprocess
import sys
from collections import Counter

import grpc
import pytest
from google.protobuf import empty_pb2, unknown_fields

from kvindex.app.api.access import Access
from kvindex.app.settings import Settings
from kvindex.errors import UnauthorizedError
from tests.support.recorded import SMOL
from tests.support.refusal import SECRET, refusal
from tests.support.service import Child, RunningService
from tests.support.wire import stored

TEXT = "The quick brown fox jumps over the lazy dog, again and again."


def get_pod_scores(channel, key, *pods):
    """Written from llm-d's field numbers, with no message classes."""
    fields = [(1, TEXT), (2, SMOL), *((3, pod) for pod in pods)]
    request = b"".join(bytes([number << 3 | 2, len(text)]) + text.encode() for number, text in fields)
    call = channel.unary_unary("/indexer.v1.IndexerService/GetPodScores")
    reply = call(request, metadata=[("authorization", f"Bearer {key}")] if key else [], timeout=60)
    scores = {}
    for row in unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(reply)):
        pod, score = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(row.data))
        assert (row.field_number, pod.field_number, score.field_number) == (1, 1, 2)
        scores[pod.data.decode()] = struct.unpack("<d", struct.pack("<Q", score.data))[0]
    return scores


def test_the_key_guards_every_route_but_the_probes():
    with RunningService(f"--api-key={SECRET}", "--log-level=debug") as service:
        paths = [
            path.replace("{", "").replace("}", "")
            for path in service.http.get("/openapi.json").json()["paths"]
        ]
        for wrong in ("", "Bearer", "Bearer other", f"Basic {SECRET}", f"Bearer {SECRET}x"):
            for path in (*paths, "/docs", "/", "/healthz/../metrics".replace("..", "%2E%2E")):
                for method in ("GET", "POST", "DELETE"):
                    reply = service.http.request(method, path, headers={"Authorization": wrong})
                    assert (reply.status_code == 401) == (path not in ("/healthz", "/readyz"))
        assert (reply.json()["error"]["code"], reply.headers["www-authenticate"]) == (
            "unauthorized",
            "Bearer",
        )
        as_browser = {"Authorization": "", "Accept": "text/html"}
        for path, kind in {
            "/": "text/html",
            "/docs": "text/html",
            "/openapi.json": "application/json",
            "/v1/overview": "application/json",
        }.items():
            reply = service.http.get(path, headers=as_browser)
            assert (reply.status_code, reply.headers["content-type"].partition(";")[0]) == (401, kind)
        assert service.metric("kvindex_unauthorized_total") > 100
        assert SECRET not in service.log + service.http.get("/metrics").text


DOCS = {"GET /docs", "GET /docs/files/swagger-ui.css", "GET /openapi.json"}
OPEN_TO_ANY_KEY = {"GET /healthz", "GET /readyz", "GET /health", *DOCS}
OPENED = {
    "reader": {"GET /", "GET /metrics", "GET /v1/pods", "GET /v1/overview", "GET /workers"},
    "scheduler": {
        *(f"POST /v1/{name}" for name in ("score", "explain", "route", "claims", "feedback")),
        *("POST /v1/tokenize", "POST /v1/detokenize", "GET /v1/models/model", "DELETE /v1/claims/claim_id"),
        *("POST /score_completions", "POST /score_chat_completions", "POST /query"),
    },
}


@pytest.fixture(scope="module")
def keyed(smol_folder):
    keys = {"api": ("old", "new"), "read": ("reader", "reader-2"), "score": ("scheduler", "scheduler-2")}
    flags = [f"--{kind}-key={key}" for kind, own in keys.items() for key in own]
    tokenizers = [f"--tokenizer={name}={smol_folder}" for name in (SMOL, "model")]
    with RunningService(*flags, *tokenizers, "--grpc-port=0") as service:
        yield service


@pytest.mark.parametrize("key", ["old", "new", "reader", "reader-2", "scheduler", "scheduler-2"])
def test_each_key_opens_its_routes_and_no_others(keyed, key):
    paths = keyed.http.get("/openapi.json").json()["paths"]
    routes = {"GET /", *DOCS} | {
        f"{method.upper()} {path.replace('{', '').replace('}', '')}"
        for path in paths
        for method in paths[path]
    }
    headers = {"Authorization": f"Bearer {key}"}
    opened = {
        route
        for route in routes
        if keyed.http.request(
            *route.split(), headers=headers, json={} if "POST" in route else None
        ).status_code
        != 401
    }
    assert opened == OPENED.get(key.removesuffix("-2"), routes) | OPEN_TO_ANY_KEY


def test_a_key_of_the_wrong_kind_is_told_which_would_do(keyed):
    reply = keyed.http.delete("/v1/pods/a", headers={"Authorization": "Bearer scheduler"})
    assert reply.json()["error"]["message"] == "--score-key does not open this route; --api-key does"


def test_grpc_takes_a_score_key_but_no_read_key(keyed):
    with grpc.insecure_channel(f"127.0.0.1:{keyed.wait_for_line(r'gRPC is on port ([0-9]+)')[1]}") as channel:
        assert get_pod_scores(channel, "scheduler") == {}
        with pytest.raises(grpc.RpcError) as error:
            get_pod_scores(channel, "reader")
    assert error.value.code() == grpc.StatusCode.UNAUTHENTICATED


@pytest.mark.parametrize("kind", ["read_key", "score_key"])
@pytest.mark.parametrize("route", ["GET /metrics", "POST /v1/score", "DELETE /v1/pods/a"])
def test_a_lesser_key_alone_still_closes_every_route(kind, route):
    with pytest.raises(UnauthorizedError):
        Access(Settings(**{kind: ["key"]}), "127.0.0.1").check(*route.split(), {b"authorization": b"Bearer "})


def test_tls_and_the_key_on_http_grpc_and_the_command_line(certificate, monkeypatch, smol_folder):
    cert, key = certificate
    monkeypatch.setenv("SSL_CERT_FILE", str(cert))
    with RunningService(
        f"--api-key={SECRET}",
        f"--tls-cert={cert}",
        f"--tls-key={key}",
        "--grpc-port=0",
        f"--tokenizer={SMOL}={smol_folder}",
    ) as service:
        assert service.url.startswith("https://")
        ids = service.http.post("/v1/tokenize", json={"prompt": TEXT}).json()["token_ids"]
        for pod, event in {
            "a": stored([1, 2, 3], ids[:12]),
            "b": stored([1], ids[:8], size=8, medium="CPU"),
        }.items():
            service.wait_for_pod(pod, last_seq=service.publisher(f"kv@{pod}@{SMOL}").publish([event]))

        address = f"127.0.0.1:{service.wait_for_line(r'gRPC is on port ([0-9]+)')[1]}"
        with grpc.secure_channel(address, grpc.ssl_channel_credentials(cert.read_bytes())) as channel:
            assert get_pod_scores(channel, SECRET)["a"] == 3
            assert get_pod_scores(channel, SECRET, "a:8000", "c") == {"a:8000": 3}
            for wrong in (None, "other"):
                with pytest.raises(grpc.RpcError) as error:
                    get_pod_scores(channel, wrong)
                assert error.value.code() == grpc.StatusCode.UNAUTHENTICATED

        command = [sys.executable, "-m", "kvindex", "score", "--url", service.url, TEXT]
        assert "--api-key" in subprocess.run(command, capture_output=True, text=True).stderr
        assert "gpu 12" in subprocess.check_output(
            command, env=os.environ | {"KVINDEX_API_KEY": SECRET}, text=True
        )


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "10.0.0.1"])
def test_beyond_loopback_state_needs_a_key(host):
    Access(Settings(api_key=["key"]), host).check_privilege({})
    with pytest.raises(UnauthorizedError, match="beyond loopback"):
        Access(Settings(), host).check_privilege({})


def test_the_routes_that_change_or_export_state_are_the_privileged_ones(service):
    def statuses(**headers):
        asked = [("POST", "/v1/pods"), ("DELETE", "/v1/pods/a"), ("GET", "/v1/snapshot"), ("GET", "/v1/pods")]
        return [service.http.request(*each, headers=headers).status_code for each in asked]

    assert statuses() == [400, 404, 200, 200]
    assert statuses(origin="https://example.com") == [401] * 4
    assert statuses(origin=service.url) == [401, 401, 401, 200]


@pytest.mark.parametrize(
    ("body", "status", "named"),
    [
        ({}, 400, "endpoint"),
        ({"endpoint": "http://127.0.0.1:1"}, 400, "tcp://HOST:PORT"),
        ({"endpoint": "tcp://*:5557"}, 400, "wildcard"),
        ({"endpoint": "tcp://127.0.0.1:1", "replay": ""}, 400, "tcp://HOST:PORT"),
        ({"endpoint": "tcp://127.0.0.1:1", "pod": "a\nb"}, 400, "printable"),
        ({"endpoint": "x" * 70_000}, 413, "bytes"),
    ],
)
def test_a_bad_engine_is_refused_with_its_cause(service, body, status, named):
    reply = service.http.post("/v1/pods", json=body)
    assert reply.status_code == status
    assert named in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ([f"--api-key={SECRET} x"], "--api-key"),
        (["--alias=a=\x1b"], "printable"),
        (["--api-key="], "--api-key"),
        (["--tls-cert=pyproject.toml"], "go together"),
        (["--tls-cert=pyproject.toml", "--tls-key=pyproject.toml"], "cannot be used"),
        (["--snapshot-peer-ca=ca.crt"], "needs --snapshot-peer"),
        ([f"--snapshot-peer=ftp://u:{SECRET}@h"], "--snapshot-peer"),
        (["--snapshot=x", "--store=redis://127.0.0.1:1"], "memory store"),
    ],
)
def test_settings_that_cannot_work_are_one_line(flags, named):
    assert named in refusal(*flags)


def test_a_key_that_the_service_lacks_is_not_called_missing(keyed):
    reply = keyed.http.get("/v1/pods", headers={"Authorization": "Bearer retired"})
    assert reply.json()["error"]["message"].startswith("the service has no such key")


def test_a_refused_key_is_counted_under_its_route(keyed):
    def counts():
        text = keyed.http.get("/metrics").text
        rows = re.findall(r'_seconds_count\{route="(.*)",status="401"\} (.*)', text)
        return Counter({route: float(count) for route, count in rows})

    before, total = counts(), keyed.metric("kvindex_unauthorized_total")
    for route in ("POST /v1/score?api=chat", "DELETE /v1/claims/a", "GET /v1/score", "POST /made-up"):
        keyed.http.request(*route.split(), headers={"Authorization": "Bearer retired"})
    address = f"127.0.0.1:{keyed.wait_for_line(r'gRPC is on port ([0-9]+)')[1]}"
    with grpc.insecure_channel(address) as channel, pytest.raises(grpc.RpcError):
        get_pod_scores(channel, "retired")
    routes = ["/v1/score", "/v1/claims/{claim_id}", "/indexer.v1.IndexerService/GetPodScores"]
    assert counts() - before == Counter(routes)
    assert keyed.metric("kvindex_unauthorized_total") == total + 5


@pytest.mark.parametrize(
    ("arguments", "printed"),
    [(["doctor", "--json"], "findings"), (["score", "--json", f"--model={SMOL}", TEXT], "prompt_tokens")],
)
@pytest.mark.parametrize("by_flag", [False, True])
def test_a_command_takes_the_lesser_key_that_opens_its_route(keyed, arguments, printed, by_flag):
    flag = {"doctor": "--read-key=reader", "score": "--score-key=scheduler"}[arguments[0]]
    variables = {"KVINDEX_READ_KEY": '["reader", "other"]', "KVINDEX_SCORE_KEY": "scheduler"}
    arguments = [*arguments, f"--url={keyed.url}", *[flag] * by_flag]
    with Child(*arguments, environment={"KVINDEX_API_KEY": "retired"} if by_flag else variables) as command:
        command.process.wait(60)
        assert printed in command.log
