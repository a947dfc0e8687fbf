"""OpenTelemetry spans. They are made after the reply is sent, from the times that its stages noted."""

import logging
import threading
import time
from collections.abc import Mapping

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from kvindex.app.monitoring.stages import Stages

_LAST_EXPORT_SECONDS = 2


class Tracing:
    """Exports a span for each request. Spans hold routes, statuses and times, and nothing of a prompt."""

    def __init__(self, url: str, timeout_seconds: float) -> None:
        """The SDK reads its other variables itself. For a bad one it may raise ValueError or RuntimeError."""
        logging.getLogger("opentelemetry.util.re").addFilter(_hide_header)
        resource = Resource.create({SERVICE_NAME: "kvindex"}).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(url, timeout=timeout_seconds)))
        self._tracer = self._provider.get_tracer("kvindex")
        self._propagator = TraceContextTextMapPropagator()

    def record(self, route: str, status: int, headers: Mapping[bytes, bytes], stages: Stages) -> None:
        now, clock = time.time_ns(), time.perf_counter()

        def nanoseconds(moment: float) -> int:
            return now - int(1e9 * (clock - moment))

        traced = [name for name in headers if name.startswith(b"trace")]
        carrier = {name.decode(): headers[name].decode("latin-1") for name in traced}
        span = self._tracer.start_span(
            f"POST {route}",
            self._propagator.extract(carrier),
            trace.SpanKind.SERVER,
            {"http.request.method": "POST", "http.route": route, "http.response.status_code": status},
            start_time=nanoseconds(stages.started),
        )
        if status >= 500:
            span.set_status(trace.StatusCode.ERROR)
        inside, started = trace.set_span_in_context(span), stages.started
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
