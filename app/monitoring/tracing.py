"""OpenTelemetry spans. They are made after the reply is sent, from the times that its stages noted."""

import logging
import threading
import time
from collections.abc import Mapping

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from kvindex.app.monitoring.grpc_codes import GRPC, GRPC_CODES
from kvindex.app.monitoring.stages import Stages

_LAST_EXPORT_SECONDS = 2


class Tracing:
    """Exports a span for each request. Spans hold routes, statuses and times, and nothing of a prompt."""

    def __init__(self, url: str, timeout_seconds: float) -> None:
        """The SDK reads its other variables itself, and may raise any error for a bad one."""
        logging.getLogger("opentelemetry.util.re").addFilter(_hide_header)
        logging.getLogger("opentelemetry.trace.span").setLevel(logging.ERROR)  # It logs each bad tracestate.
        resource = Resource.create()
        if str(resource.attributes[SERVICE_NAME]).startswith("unknown_service"):
            resource = resource.merge(Resource({SERVICE_NAME: "kvindex"}))
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(url, timeout=timeout_seconds)))
        self._tracer = self._provider.get_tracer("kvindex")
        self._propagator = TraceContextTextMapPropagator()

    def record(
        self, method: str, route: str, status: int, headers: Mapping[bytes, bytes], stages: Stages
    ) -> None:
        """For gRPC, `method` is GRPC, and `status` is the one that HTTP would have given."""
        now, clock = time.time_ns(), time.perf_counter()

        def nanoseconds(moment: float) -> int:
            return now - int(1e9 * (clock - moment))

        traced = [name for name in headers if name.startswith(b"trace")]
        carrier = {name.decode(): headers[name].decode("latin-1") for name in traced}
        attributes: dict[str, str | int]
        if method == GRPC:
            name, code = route.removeprefix("/"), GRPC_CODES.get(status, "INTERNAL")
            attributes = {"rpc.system.name": "grpc", "rpc.method": name, "rpc.status_code": code}
        else:
            name = f"{method} {route}"
            attributes = {
                "http.request.method": method,
                "http.route": route,
                "http.response.status_code": status,
            }
        parent, started = self._propagator.extract(carrier), stages.started
        span = self._tracer.start_span(
            name, parent, trace.SpanKind.SERVER, attributes, start_time=nanoseconds(started)
        )
        if status >= 500:
            span.set_status(trace.StatusCode.ERROR)
        inside = trace.set_span_in_context(span)
        for name, ended in stages.ends if span.is_recording() else ():
            self._tracer.start_span(name, inside, start_time=nanoseconds(started)).end(nanoseconds(ended))
            started = ended
        span.end(now)

    def close(self) -> None:
        """Export the last spans, unless the collector keeps that waiting."""
        exporting = threading.Thread(target=self._provider.shutdown, daemon=True)
        exporting.start()
        exporting.join(_LAST_EXPORT_SECONDS)


def _hide_header(record: logging.LogRecord) -> bool:
    """The SDK quotes a header that it cannot parse, and that is most often a credential."""
    record.msg, record.args = "a header in OTEL_EXPORTER_OTLP_*HEADERS is ignored: it is not NAME=VALUE", ()
    return True
