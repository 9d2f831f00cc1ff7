"""The log: a JSON object on each line, written without ever making the caller wait."""

import fcntl
import json
import logging
import os
import select
import stat
import sys
import threading
import time
import traceback
from datetime import UTC, datetime
from functools import cache

import orjson

from gateway.config.schema import LogConfig
from gateway.core.access_log import AccessLog
from gateway.core.parameters import Json
from gateway.core.stats import AttemptStats, GenerationStats
from gateway.observe.metrics import error_code


class LineWriter:
    """A thread does the writing. Lines that it cannot write, or has no room for, are counted."""

    def __init__(self, descriptor: int, max_backlog: int = 8 * 2**20) -> None:
        self._descriptor = descriptor
        self._max_backlog = max_backlog
        mode = os.fstat(descriptor).st_mode
        self._is_stream = stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)
        self.reset()

    def reset(self) -> None:
        """Start empty and without a thread, as a forked child must."""
        self.dropped = 0
        self._changed = threading.Condition()
        self._waiting: list[bytes] = []
        self._backlog = 0  # Bytes waiting or being written.
        self._thread: threading.Thread | None = None

    def write(self, lines: bytes) -> None:
        with self._changed:
            if self._backlog + len(lines) > self._max_backlog:
                self.dropped += lines.count(b"\n")
                return
            self._waiting.append(lines)
            self._backlog += len(lines)
            self._changed.notify_all()
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="log", daemon=True)
                self._thread.start()

    def flush(self, timeout: float = 2) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._backlog, timeout)

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting)
                lines = b"".join(self._waiting)
                self._waiting.clear()
            lost = self._send_whole_lines(lines)
            with self._changed:
                self.dropped += lost
                self._backlog -= len(lines)
                self._changed.notify_all()

    def _send_whole_lines(self, lines: bytes) -> int:
        """A pipe or socket mixes the large writes of several workers, so they take turns."""
        if not self._is_stream:
            return self._send(lines)
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX)
        except OSError:  # Not every system locks pipes, but all keep a short write in one piece.
            return sum(map(self._send, lines.splitlines(keepends=True)))
        try:
            return self._send(lines)
        finally:
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN)

    def _send(self, lines: bytes) -> int:
        """Returns how many were lost."""
        while lines:
            try:
                lines = lines[os.write(self._descriptor, lines) :]
            except BlockingIOError:
                select.select([], [self._descriptor], [])
            except OSError:
                break
        return lines.count(b"\n")


@cache
def standard_output() -> LineWriter:
    """The process's one writer: two would cut into each other's lines."""
    # In a process started without standard output, descriptor 1 may be a client's socket by now.
    closed = sys.__stdout__ is None
    writer = LineWriter(os.open(os.devnull, os.O_WRONLY) if closed else 1)
    os.register_at_fork(after_in_child=writer.reset)
    return writer


_ENCODING = orjson.OPT_APPEND_NEWLINE | orjson.OPT_UTC_Z
MAX_CLIENT_TEXT = 200
_MAX_DROPPED_NAMES = 32
_MAX_ATTEMPTS = 32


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


def request_lines(logs: list[AccessLog], replica_errors: bool = False) -> bytes:
    """The log's lines for these requests."""
    clock_offset = time.time() - time.monotonic()
    return b"".join([_encode(request_fields(log, clock_offset, replica_errors)) for log in logs])


def request_fields(log: AccessLog, clock_offset: float, replica_errors: bool) -> Json:
    """A request's line. With `replica_errors` it has their own text, which may quote a prompt."""
    generation = log.generation
    fields = {
        "time": datetime.fromtimestamp(log.ended + clock_offset, UTC),
        "level": "info",
        "message": "request",
        "request_id": log.id[:MAX_CLIENT_TEXT],
        "route": log.route,
        "model": log.model,
        "key": log.key,
        "status": log.status,
        "stream": log.stream,
        "backend": generation.backend if generation else "",
        "cache": log.cache,
        "duration_ms": _milliseconds(log.ended - log.started),
    }
    if log.stream and log.first_token:
        fields["first_token_ms"] = _milliseconds(log.first_token - log.started)
    if usage := log.usage or log.tokens:
        fields["prompt_tokens"] = usage.prompt_tokens
        fields["completion_tokens"] = usage.completion_tokens
    if log.finish_reason:
        fields["finish_reason"] = log.finish_reason[:MAX_CLIENT_TEXT]
    if generation:
        if log.cache != "coalesced":
            _add_generation(fields, generation)
        if generation.fallback:
            fields["fallback"] = generation.fallback
        # `backend` tells all there is to tell of a single attempt that went well.
        if generation.attempts and (len(generation.attempts) > 1 or generation.attempts[0].error):
            fields["attempts"] = attempt_list(generation, replica_errors)
    if dropped := log.all_dropped:
        fields["dropped"] = [name[:MAX_CLIENT_TEXT] for name in dropped[:_MAX_DROPPED_NAMES]]
    if log.traceparent:
        fields["trace_id"] = log.traceparent[3:35]
    if error := log.error:
        # Not its message, in which a replica or a template may quote the prompt.
        fields["error"] = error_code(error)
        if error.param:
            fields["param"] = error.param[:MAX_CLIENT_TEXT]
        if error.status >= 500:
            fields["level"] = "error"
    return fields


def attempt_list(generation: GenerationStats, replica_errors: bool) -> list[Json]:
    """A generation's attempts, in order. Of a wide fan-out, the failed ones are kept first."""
    attempts = generation.attempts
    if len(attempts) > _MAX_ATTEMPTS:
        attempts = sorted(attempts, key=lambda attempt: not attempt.error)[:_MAX_ATTEMPTS]
        attempts.sort(key=lambda attempt: attempt.started)
    return [_attempt_fields(attempt, generation.model, replica_errors) for attempt in attempts]


def _attempt_fields(attempt: AttemptStats, asked: str, replica_errors: bool) -> Json:
    fields: Json = {
        "replica": attempt.replica,
        "status": attempt.status or None,
        "error": (attempt.detail if replica_errors else attempt.error) or None,
        "duration_ms": _milliseconds((attempt.ended or time.monotonic()) - attempt.started),
    }
    return fields if attempt.model == asked else fields | {"model": attempt.model}


def _add_generation(fields: Json, generation: GenerationStats) -> None:
    if generation.estimated:
        fields["tokens_estimated"] = True
    if generation.queued:
        fields["queued_ms"] = _milliseconds(generation.queued)
    if generation.retries:
        fields["retries"] = generation.retries
    if generation.resumes:
        fields["resumes"] = generation.resumes
    if generation.unstorable:
        fields["unstorable"] = generation.unstorable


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
