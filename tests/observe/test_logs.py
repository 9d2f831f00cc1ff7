import json
import os
import subprocess
import sys
import textwrap
from datetime import UTC, datetime
from pathlib import Path

import pytest

from gateway.config.schema import LogConfig
from gateway.core.errors import InvalidRequest, ReplicaError
from gateway.core.events import Usage
from gateway.observe import Observer
from gateway.observe.logs import LineWriter, request_lines
from tests.observe.samples import config, eventually, observe, record, status

PRELUDE = """
import asyncio, logging, os, sys
from gateway.config.schema import LogConfig
from gateway.observe import Observer, configure_logging
from tests.observe.samples import *

async def serve(count, **fields):
    observer = Observer(config(log={}), status, None)
    observe(observer, *(record(**fields) for _ in range(count)))
    await observer.close()
    return await scrape(observer)
"""


def start(script, stdout=subprocess.PIPE, **options):
    return subprocess.Popen(
        [sys.executable, "-c", PRELUDE + textwrap.dedent(script)],
        stdout=stdout,
        stderr=subprocess.PIPE,
        cwd=Path(__file__).parents[2],
        **options,
    )


def log_of(script):
    output, errors = start(script).communicate(timeout=60)
    assert errors == b""
    return [json.loads(line) for line in output.splitlines()]


def line_of(request):
    [line] = request_lines([request]).decode("ascii").splitlines()
    return json.loads(line)


def test_a_requests_line():
    line = line_of(
        record(
            duration=0.5,
            first_token_after=0.125,
            key="team-a",
            backend="gpu-1:8000",
            cache="miss",
            usage=Usage(12, 34),
            finish_reason="stop",
            retries=1,
            dropped=("top_k",),
            traceparent=f"00-{'a' * 32}-{'b' * 16}-01",
        )
    )
    age = datetime.now(UTC) - datetime.fromisoformat(line.pop("time"))
    assert abs(age.total_seconds()) < 60
    assert line == {
        "level": "info",
        "message": "request",
        "request_id": "r1",
        "route": "chat",
        "model": "smol",
        "key": "team-a",
        "status": 200,
        "stream": True,
        "backend": "gpu-1:8000",
        "cache": "miss",
        "duration_ms": pytest.approx(500, abs=0.02),
        "first_token_ms": pytest.approx(125, abs=0.02),
        "prompt_tokens": 12,
        "completion_tokens": 34,
        "finish_reason": "stop",
        "retries": 1,
        "dropped": ["top_k"],
        "trace_id": "a" * 32,
    }


@pytest.mark.parametrize(
    ("error", "level", "code"),
    [(InvalidRequest, "info", "invalid_request_error"), (ReplicaError, "error", "replica_failed")],
)
def test_an_error_is_named_and_not_quoted(error, level, code):
    failure = error("cannot read 'my diary'")
    failure.param = "messages"
    line = line_of(record(error=failure))
    assert (line["level"], line["error"], line["param"]) == (level, code, "messages")
    assert "diary" not in str(line)


@pytest.mark.parametrize("text", ['"}\n{"a', "\r\x1b[2J", "\x85\u2028\x9b", "模型🙂", "\ud800"])
def test_text_stays_text(text):
    line = line_of(record(id=text, dropped=(text,)))
    assert (line["request_id"], line["dropped"]) == (text, [text])
    assert line["time"].endswith("Z")


def test_a_client_cannot_make_a_line_huge():
    huge = "x" * 100_000
    request = record(id=huge, dropped=(huge,) * 1000, error=InvalidRequest("no", param=huge))
    assert len(request_lines([request])) < 10_000


async def test_lines_come_unasked_and_follow_a_reload(capfd):
    observer = Observer(config(log={"requests": False}), status, None)
    observe(observer, record(id="unlogged"))
    observer.configure(config(log={"requests": True}))
    observe(observer, record(id="logged"))
    assert json.loads(await eventually(lambda: capfd.readouterr().out))["request_id"] == "logged"


def test_logging_records_become_json_without_the_chatter_of_libraries():
    lines = log_of("""
        import uvicorn
        uvicorn.Config("app")
        configure_logging(LogConfig(level="debug"))
        for name in ("httpx", "httpcore.http11", "uvicorn.error", "uvicorn.access"):
            logging.getLogger(name).info("chatter")
        logging.getLogger("gateway.app").debug("two\\n%s", "lines")
        configure_logging(LogConfig(level="warning"))
        logging.getLogger("gateway.app").info("hidden")
        logging.getLogger("uvicorn.error").error("broke", exc_info=KeyError("why"))
    """)
    assert [(line["level"], line["logger"], line["message"]) for line in lines] == [
        ("debug", "gateway.app", "two\nlines"),
        ("error", "uvicorn.error", "broke"),
    ]
    assert lines[1]["exception"] == "KeyError: 'why'"


def test_a_forked_worker_logs():
    lines = log_of("""
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        configure_logging(LogConfig())
        logging.getLogger("gateway").info("parent")
        if os.fork():
            os.wait()
        else:
            logging.getLogger("gateway").info("child")
    """)
    assert sorted(line["message"] for line in lines) == ["child", "parent"]


def test_workers_that_share_a_pipe_write_whole_lines():
    reading, writing = os.pipe()
    script = "print(file=sys.stderr, flush=True); input(); asyncio.run(serve(10_000, id={!r}))"
    workers = [start(script.format(name), writing, stdin=subprocess.PIPE) for name in "abc"]
    os.close(writing)
    for worker in workers:
        worker.stderr.readline()
    for worker in workers:
        os.write(worker.stdin.fileno(), b"\n")
    with os.fdopen(reading, "rb") as pipe:
        lines = pipe.readlines()
    assert [worker.communicate()[1] for worker in workers] == [b""] * 3
    assert sorted(json.loads(line)["request_id"] for line in lines) == sorted("abc" * 10_000)


@pytest.mark.parametrize("reader", ["stuck", "gone"])
def test_output_that_takes_nothing_costs_only_lines(reader):
    reading, writing = os.pipe()
    if reader == "gone":
        os.close(reading)
    worker = start(
        """
        metric = asyncio.run(serve(50_000))
        print(metric("requests_total"), metric("log_lines_dropped_total") > 0, file=sys.stderr)
        """,
        writing,
    )
    _, errors = worker.communicate(timeout=60)
    os.close(writing)
    if reader == "stuck":
        os.close(reading)
    assert (worker.returncode, errors) == (0, b"50000.0 True\n")


def test_without_standard_output_no_line_goes_to_what_took_its_place(tmp_path):
    other = tmp_path / "other"
    script = f"os.dup2(os.open({str(other)!r}, os.O_CREAT | os.O_WRONLY), 1); asyncio.run(serve(1))"
    worker = start(script, preexec_fn=lambda: os.close(1))
    assert worker.communicate(timeout=60)[1] == b""
    assert other.read_bytes() == b""


def test_a_slow_reader_of_a_non_blocking_pipe_gets_everything():
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    lines = b"a line\n" * 100_000
    writer = LineWriter(writing)
    writer.write(lines)
    with os.fdopen(reading, "rb") as pipe:
        assert pipe.read(len(lines)) == lines
    writer.flush(30)
    os.close(writing)


@pytest.mark.parametrize(("written", "level"), [("INFO", "info"), ("warn", "warning")])
def test_levels_as_people_write_them(written, level):
    assert LogConfig(level=written).level == level
