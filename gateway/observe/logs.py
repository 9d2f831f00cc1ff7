"""The log: a JSON object on each line, for requests and for `logging` records alike."""

import json
import logging
import time
import traceback
from datetime import UTC, datetime

import orjson

from gateway.config.observe import LogConfig
from gateway.core.parameters import Json
from gateway.core.record import Record
from gateway.observe.metrics import error_code
from gateway.observe.output import LineWriter, standard_output

_ENCODING = orjson.OPT_APPEND_NEWLINE | orjson.OPT_UTC_Z
_MAX_CLIENT_TEXT = 200
_MAX_DROPPED_NAMES = 32


def configure_logging(config: LogConfig) -> None:
    """Send every `logging` record to standard output. May be called again with new settings."""
    level = logging.getLevelNamesMapping()[config.level.upper()]
    root = logging.getLogger()
    if not any(isinstance(handler, _JsonHandler) for handler in root.handlers):
        root.addHandler(_JsonHandler(standard_output()))
    # Below warnings, libraries tell of every connection, and some print its headers.
    root.setLevel(max(level, logging.WARNING))
    logging.getLogger("gateway").setLevel(level)
    for name in ("uvicorn", "uvicorn.error", "uvicorn.access"):
        logger = logging.getLogger(name)
        logger.handlers.clear()
        logger.setLevel(logging.NOTSET)
        logger.propagate = name != "uvicorn.access"
    logging.captureWarnings(True)


class _JsonHandler(logging.Handler):
    def __init__(self, writer: LineWriter) -> None:
        super().__init__()
        self._writer = writer

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._writer.write(_encode(_message_fields(record)))
        except Exception:
            self.handleError(record)

    def flush(self) -> None:
        self._writer.flush()


def _message_fields(record: logging.LogRecord) -> Json:
    fields = {
        "time": datetime.fromtimestamp(record.created, UTC),
        "level": record.levelname.lower(),
        "message": record.getMessage().strip(),
        "logger": record.name,
        "pid": record.process,
    }
    if record.exc_info and record.exc_info[1]:
        fields["exception"] = "".join(traceback.format_exception(record.exc_info[1])).rstrip()
    return fields


def request_lines(records: list[Record]) -> bytes:
    clock_offset = time.time() - time.monotonic()
    return b"".join([_encode(_request_fields(record, clock_offset)) for record in records])


def _request_fields(record: Record, clock_offset: float) -> Json:
    fields = {
        "time": datetime.fromtimestamp(record.ended + clock_offset, UTC),
        "level": "info",
        "message": "request",
        "request_id": record.id[:_MAX_CLIENT_TEXT],
        "route": record.route,
        "model": record.model,
        "key": record.key,
        "status": record.status,
        "stream": record.stream,
        "backend": record.backend,
        "cache": record.cache,
        "duration_ms": _milliseconds(record.ended - record.started),
    }
    if record.stream and record.first_token:
        fields["first_token_ms"] = _milliseconds(record.first_token - record.started)
    if record.queued:
        fields["queued_ms"] = _milliseconds(record.queued)
    if usage := record.usage:
        fields["prompt_tokens"] = usage.prompt_tokens
        fields["completion_tokens"] = usage.completion_tokens
    if record.finish_reason:
        fields["finish_reason"] = record.finish_reason[:_MAX_CLIENT_TEXT]
    if record.retries:
        fields["retries"] = record.retries
    if record.resumes:
        fields["resumes"] = record.resumes
    if record.fallback:
        fields["fallback"] = record.fallback
    if record.unstorable:
        fields["unstorable"] = record.unstorable
    if record.dropped:
        names = record.dropped[:_MAX_DROPPED_NAMES]
        fields["dropped"] = [name[:_MAX_CLIENT_TEXT] for name in names]
    if record.traceparent:
        fields["trace_id"] = record.traceparent[3:35]
    if error := record.error:
        # Not its message, in which a replica or a template may quote the prompt.
        fields["error"] = error_code(error)
        if error.param:
            fields["param"] = error.param[:_MAX_CLIENT_TEXT]
        if error.status >= 500:
            fields["level"] = "error"
    return fields


def _milliseconds(seconds: float) -> float:
    return seconds * 100_000 // 1 / 100  # Several times faster than `round`.


def _encode(fields: Json) -> bytes:
    """Only ASCII comes out, so no reader finds a line break or a terminal command in a value."""
    try:
        line = orjson.dumps(fields, option=_ENCODING)
        if line.isascii():
            return line
    except orjson.JSONEncodeError:  # A lone surrogate or a huge integer.
        pass
    fields["time"] = fields["time"].isoformat().replace("+00:00", "Z")
    return json.dumps(fields, separators=(",", ":")).encode() + b"\n"
