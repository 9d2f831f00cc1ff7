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

from gateway.core.access_log import AccessLog
from gateway.core.parameters import Json
from gateway.observe.logs import attempt_list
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
    """Makes the spans, and sends them to a collector in batches."""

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
        self._open: dict[int, Span] = {}  # By the log's identity: clients may repeat an id.

    def move(self, endpoint: str) -> None:
        self._exporter.endpoint = endpoint

    def start(self, log: AccessLog) -> None:
        parent = self._propagator.extract({"traceparent": log.traceparent or ""})
        span = self._open[id(log)] = self._tracer.start_span(
            log.route, parent, SpanKind.CLIENT, start_time=_wall_clock(log.started)
        )
        context = span.get_span_context()
        if context.is_valid:
            log.traceparent = (
                f"00-{context.trace_id:032x}-{context.span_id:016x}-{context.trace_flags:02x}"
            )

    def end(self, log: AccessLog) -> None:
        span = self._open.pop(id(log), None)
        if span is None or not span.is_recording():
            return
        operation = _OPERATIONS.get(log.route, log.route)
        span.update_name(f"{operation} {log.model}".rstrip())
        span.set_attributes(_attributes(log, operation))
        for attempt in attempt_list(log.generation, False) if log.generation else ():
            told = {
                f"gateway.{name}": value for name, value in attempt.items() if value is not None
            }
            span.add_event("attempt", told)
        if log.error:
            span.set_status(StatusCode.ERROR)
        span.end(_wall_clock(log.ended))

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


def _attributes(log: AccessLog, operation: str) -> Json:
    usage, own = log.tokens, log.own_generation
    fallback = log.generation.fallback if log.generation else ""
    first_token = log.first_token if log.stream else 0
    attributes = {
        "gen_ai.operation.name": operation,
        "gen_ai.provider.name": _NAME,
        "gen_ai.request.model": log.model,
        "gen_ai.request.stream": log.stream,
        "gen_ai.response.model": fallback or (log.finish_reason and log.model),
        "gen_ai.response.finish_reasons": [log.finish_reason] if log.finish_reason else None,
        "gen_ai.response.time_to_first_chunk": first_token - log.started if first_token else None,
        "gen_ai.usage.input_tokens": usage and usage.prompt_tokens,
        "gen_ai.usage.output_tokens": usage and usage.completion_tokens,
        "error.type": log.error and error_code(log.error),
        "http.response.status_code": log.status,
        "gateway.request_id": log.id.encode(errors="replace").decode(),
        "gateway.route": log.route,
        "gateway.key": log.key,
        "gateway.backend": log.generation and log.generation.backend,
        "gateway.fallback": fallback,
        "gateway.cache": log.cache,
        "gateway.retries": own.retries if own else 0,
        "gateway.resumes": own.resumes if own else 0,
        "gateway.queue_wait": own.queued if own else 0.0,
    }
    return {name: value for name, value in attributes.items() if value not in (None, "")}


def _wall_clock(monotonic: float) -> int:
    return time.time_ns() - int((time.monotonic() - monotonic) * 1e9)
