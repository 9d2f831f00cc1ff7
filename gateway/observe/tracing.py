"""One OTLP span for each request, after the GenAI conventions. Needs the `otel` extra."""

import threading
import time
from collections.abc import Sequence

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import ReadableSpan, SpanLimits, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult
from opentelemetry.trace import Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from gateway.core.parameters import Json
from gateway.core.record import Record
from gateway.observe.metrics import error_code

_NAME = "inference-gateway"
# Any other route is an operation of its own name.
_OPERATIONS = {
    "responses": "chat",
    "messages": "chat",
    "completions": "text_completion",
    "generate": "text_completion",
}
_CLOSE_TIMEOUT = 3.0


class Tracer:
    def __init__(self, endpoint: str) -> None:
        self._exporter = _MovableExporter(endpoint)
        # The variables, such as OTEL_SERVICE_NAME, come last so that they win.
        resource = Resource.create({"service.name": _NAME}).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(
            resource=resource,
            shutdown_on_exit=False,
            span_limits=SpanLimits(max_span_attribute_length=256),
        )
        self._provider.add_span_processor(BatchSpanProcessor(self._exporter))
        self._tracer = self._provider.get_tracer("gateway")
        self._propagator = TraceContextTextMapPropagator()
        self._open: dict[int, Span] = {}  # By the record's identity: clients may repeat an id.

    def move(self, endpoint: str) -> None:
        self._exporter.endpoint = endpoint

    def start(self, record: Record) -> None:
        parent = self._propagator.extract({"traceparent": record.traceparent or ""})
        span = self._open[id(record)] = self._tracer.start_span(
            record.route, parent, SpanKind.CLIENT, start_time=_wall_clock(record.started)
        )
        context = span.get_span_context()
        if context.is_valid:
            record.traceparent = (
                f"00-{context.trace_id:032x}-{context.span_id:016x}-{context.trace_flags:02x}"
            )

    def end(self, record: Record) -> None:
        span = self._open.pop(id(record), None)
        if span is None or not span.is_recording():
            return
        operation = _OPERATIONS.get(record.route, record.route)
        span.update_name(f"{operation} {record.model}".rstrip())
        span.set_attributes(_attributes(record, operation))
        if record.error:
            span.set_status(StatusCode.ERROR)
        span.end(_wall_clock(record.ended))

    def close(self) -> None:
        """Send what is left. A collector that is down delays the exit only briefly."""
        closing = threading.Thread(target=self._provider.shutdown, daemon=True)
        closing.start()
        closing.join(_CLOSE_TIMEOUT)


class _MovableExporter(SpanExporter):
    """Follows a reload to another collector, so that the spans under way are not lost."""

    def __init__(self, endpoint: str) -> None:
        self.endpoint = endpoint
        self._connect()

    def _connect(self) -> None:
        self._connected_to = self.endpoint
        self._exporter = OTLPSpanExporter(f"{self._connected_to}/v1/traces")

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        if self._connected_to != self.endpoint:
            self.shutdown()
            self._connect()
        return self._exporter.export(spans)

    def shutdown(self) -> None:
        self._exporter.shutdown()  # type: ignore[no-untyped-call]


def _attributes(record: Record, operation: str) -> Json:
    usage = record.usage
    first_token = record.first_token if record.stream else 0
    attributes = {
        "gen_ai.operation.name": operation,
        "gen_ai.provider.name": _NAME,
        "gen_ai.request.model": record.model,
        "gen_ai.request.stream": record.stream,
        "gen_ai.response.model": record.fallback or (record.finish_reason and record.model),
        "gen_ai.response.finish_reasons": [record.finish_reason] if record.finish_reason else None,
        "gen_ai.response.time_to_first_chunk": first_token - record.started
        if first_token
        else None,
        "gen_ai.usage.input_tokens": usage and usage.prompt_tokens,
        "gen_ai.usage.output_tokens": usage and usage.completion_tokens,
        "error.type": record.error and error_code(record.error),
        "http.response.status_code": record.status,
        "gateway.request_id": record.id.encode(errors="replace").decode(),
        "gateway.route": record.route,
        "gateway.key": record.key,
        "gateway.backend": record.backend,
        "gateway.fallback": record.fallback,
        "gateway.cache": record.cache,
        "gateway.retries": record.retries,
        "gateway.resumes": record.resumes,
        "gateway.queue_wait": record.queued,
    }
    return {name: value for name, value in attributes.items() if value not in (None, "")}


def _wall_clock(monotonic: float) -> int:
    return time.time_ns() - int((time.monotonic() - monotonic) * 1e9)
