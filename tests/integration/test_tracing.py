"""Spans, as a collector on loopback receives them, and the variables that decide where they go."""

import gzip
import os
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from kvindex.app.monitoring.otlp import traces_url
from kvindex.errors import SettingError
from tests.support.service import RunningService, ThreadService, wait_for

OTLP = "OTEL_EXPORTER_OTLP_"


class Collector(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        body = gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body
        self.server.posts.append((self.path, self.headers, ExportTraceServiceRequest.FromString(body)))
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def collector():
    with HTTPServer(("127.0.0.1", 0), Collector) as server:
        server.posts, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)


@pytest.fixture(autouse=True)
def wait_for_the_last_export(set_timing):
    """Only a service in this process can be made to. A child may end before the collector has read it."""
    set_timing(last_export=60)


@pytest.fixture
def posts_with(collector, monkeypatch):
    """Runs the service for one score. In flags and variables, `@` stands for the collector."""

    def run(variables, *flags):
        for name, value in ({f"{OTLP}ENDPOINT": "@"} | variables).items():
            monkeypatch.setenv(name, value.replace("@", collector.url))
        with ThreadService(*(flag.replace("@", collector.url) for flag in flags)) as service:
            service.score(token_ids=[1])
        return collector.posts

    return run


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


def spans_in(collector):
    return {
        span.name: span
        for _, _, exported in collector.posts
        for each in exported.resource_spans
        for scope in each.scope_spans
        for span in scope.spans
    }


def test_a_deletion_and_a_grpc_call_are_named_for_what_they_are(collector):
    method = "indexer.v1.IndexerService/GetPodScores"
    with RunningService("--api-key=key", "--grpc-port=0", f"--otel-endpoint={collector.url}") as service:
        service.http.delete("/v1/claims/a")
        address = f"127.0.0.1:{service.wait_for_line(r'gRPC is on port ([0-9]+)')[1]}"
        with grpc.insecure_channel(address) as channel, pytest.raises(grpc.RpcError):
            channel.unary_unary(f"/{method}")(b"", timeout=60)
    wait_for(lambda: method in spans_in(collector), "the last span")
    spans = spans_in(collector)
    assert spans["DELETE /v1/claims/{claim_id}"].attributes[0].value.string_value == "DELETE"
    assert {each.key: each.value.string_value for each in spans[method].attributes} == {
        "rpc.system.name": "grpc",
        "rpc.method": method,
        "rpc.status_code": "UNAUTHENTICATED",
    }


def test_a_callers_bad_trace_state_is_not_logged(collector, caplog):
    headers = {"traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01", "tracestate": "BAD STATE"}
    with ThreadService(f"--otel-endpoint={collector.url}") as service:
        service.http.post("/v1/score", json={"token_ids": [1]}, headers=headers)
    assert "POST /v1/score" in spans_in(collector)
    assert warnings_in(caplog) == []


@pytest.mark.parametrize(
    ("variables", "is_traced"),
    [
        ({"OTEL_PROPAGATORS": "tracecontext,baggage,b3"}, True),
        ({"OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT": "many"}, False),
    ],
)
def test_a_variable_that_is_read_on_import_does_not_stop_the_service(collector, variables, is_traced):
    with RunningService(environment={f"{OTLP}ENDPOINT": collector.url, **variables}) as service:
        service.score(token_ids=[1])
        assert ("no spans are sent" in service.log) != is_traced
    wait_for(lambda: bool(collector.posts) == is_traced, "the spans")


def test_spans_continue_the_callers_trace_and_hold_no_prompt(collector):
    trace, parent = "ab" * 16, "cd" * 8
    with RunningService(environment={f"{OTLP}ENDPOINT": collector.url}) as service:
        for header in (f"00-{trace}-{parent}-01", f"00-{'ef' * 16}-{parent}-00"):
            service.http.post("/v1/score", json={"token_ids": [987654]}, headers={"traceparent": header})
    wait_for(lambda: "POST /v1/score" in spans_in(collector), "the last span")
    spans = spans_in(collector)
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


@pytest.mark.parametrize(
    ("variables", "flags", "paths"),
    [
        ({f"{OTLP}ENDPOINT": "@/team/"}, [], ["/team/v1/traces"]),
        ({f"{OTLP}TRACES_ENDPOINT": "@/as/given"}, [], ["/as/given"]),
        ({f"{OTLP}TRACES_ENDPOINT": "@"}, [], ["/"]),
        ({f"{OTLP}TRACES_ENDPOINT": "", "OTEL_TRACES_EXPORTER": "console, OTLP"}, [], ["/v1/traces"]),
        ({f"{OTLP}PROTOCOL": "grpc", f"{OTLP}TRACES_PROTOCOL": "http/protobuf"}, [], ["/v1/traces"]),
        ({f"{OTLP}TIMEOUT": "0", "OTEL_SDK_DISABLED": "false"}, [], ["/v1/traces"]),
        (
            {f"{OTLP}PROTOCOL": "grpc", "OTEL_TRACES_EXPORTER": "none"},
            ["--otel-endpoint=@/a"],
            ["/a/v1/traces"],
        ),
        ({f"{OTLP}ENDPOINT": ""}, [], []),
        ({"OTEL_TRACES_EXPORTER": "none"}, [], []),
        ({"OTEL_TRACES_SAMPLER": "always_off"}, [], []),
        ({"OTEL_SDK_DISABLED": "TRUE"}, ["--otel-endpoint=@"], []),
    ],
)
def test_the_variables_decide_where_spans_go(posts_with, caplog, variables, flags, paths):
    assert [path for path, _, _ in posts_with(variables, *flags)] == paths
    assert warnings_in(caplog) == []


def test_asking_for_otlp_alone_means_the_specifications_default_address():
    assert traces_url(None, {"OTEL_TRACES_EXPORTER": "otlp"}) == "http://localhost:4318/v1/traces"


def test_headers_and_compression_are_followed(posts_with):
    variables = {"HEADERS": "team=all", "TRACES_HEADERS": "team=a%20b", "COMPRESSION": "gzip"}
    ((_, headers, _),) = posts_with({OTLP + name: value for name, value in variables.items()})
    assert headers["team"] == "a b"
    assert headers["Content-Encoding"] == "gzip"


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, {"service.name": "kvindex"}),
        ({"OTEL_RESOURCE_ATTRIBUTES": "service.name=a,zone=b"}, {"service.name": "a", "zone": "b"}),
        ({"OTEL_RESOURCE_ATTRIBUTES": "service.name=a", "OTEL_SERVICE_NAME": "b"}, {"service.name": "b"}),
    ],
)
def test_the_variables_name_the_service(posts_with, variables, expected):
    ((_, _, exported),) = posts_with(variables)
    found = {each.key: each.value.string_value for each in exported.resource_spans[0].resource.attributes}
    assert expected.items() <= found.items()


@pytest.mark.parametrize(
    ("variables", "words", "num_posts"),
    [
        ({f"{OTLP}PROTOCOL": "grpc"}, "OTLP_PROTOCOL is grpc", 0),
        ({f"{OTLP}TRACES_PROTOCOL": "http/json"}, "TRACES_PROTOCOL is http/json", 0),
        ({f"{OTLP}ENDPOINT": "no-scheme"}, "OTLP_ENDPOINT is not of the form", 0),
        ({"OTEL_TRACES_EXPORTER": "zipkin"}, "does not list otlp", 0),
        ({"OTEL_BSP_MAX_QUEUE_SIZE": "-1"}, "max_queue_size", 0),
        ({f"{OTLP}PROTOCOL": "smoke"}, "OTLP_PROTOCOL is ignored", 1),
        ({"OTEL_RESOURCE_ATTRIBUTES": "zone"}, "zone", 1),
        ({f"{OTLP}TIMEOUT": "5s"}, "OTLP_TIMEOUT is ignored", 1),
        ({f"{OTLP}HEADERS": "x-token: sesame"}, "is not NAME=VALUE", 1),
    ],
)
def test_a_variable_that_cannot_be_followed_is_said_once(posts_with, caplog, variables, words, num_posts):
    assert len(posts_with(variables)) == num_posts
    (warning,) = warnings_in(caplog)
    assert words in warning
    assert "sesame" not in caplog.text


def test_without_the_extra_a_variable_is_a_warning_and_the_flag_an_error(posts_with, caplog, monkeypatch):
    monkeypatch.delitem(sys.modules, "kvindex.app.monitoring.tracing", raising=False)
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.trace", None)
    assert posts_with({}) == []
    (warning,) = warnings_in(caplog)
    assert "the extra otel" in warning
    with pytest.raises(SettingError, match="--otel-endpoint: tracing needs the extra otel"):
        posts_with({}, "--otel-endpoint=@")


def test_the_timeout_is_in_milliseconds():
    with socket.create_server(("127.0.0.1", 0)) as stalled:
        variables = {
            f"{OTLP}ENDPOINT": f"http://127.0.0.1:{stalled.getsockname()[1]}",
            f"{OTLP}TRACES_TIMEOUT": "200",
            "OTEL_BSP_SCHEDULE_DELAY": "10",
        }
        with RunningService(environment=variables) as service:
            service.score(token_ids=[1])
            stalled.settimeout(60)
            with stalled.accept()[0] as connection, connection.makefile("rb") as until_closed:
                connection.settimeout(8)  # The default is 10 s.
                assert until_closed.read().startswith(b"POST /v1/traces")
