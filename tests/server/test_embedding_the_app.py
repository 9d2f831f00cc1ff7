"""`create_app` under a stock ASGI server, mounted in another application."""

import contextlib
import json
import socket
import threading
from types import SimpleNamespace

import httpx
import pytest
import uvicorn
from starlette.applications import Starlette
from starlette.routing import Mount

import gateway as package
from tests.support.asking import chat, content, open_stream, streamed_text
from tests.support.process import wait_for
from tests.support.replicas import HANG, Gate, Vllm


@contextlib.contextmanager
def serving(app, prefix=""):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, loop="asyncio", ws="none"))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            wait_for(lambda: server.started)
            url = f"http://127.0.0.1:{listener.getsockname()[1]}{prefix}"
            with httpx.Client(base_url=url, timeout=60, trust_env=False) as http:
                yield SimpleNamespace(http=http)
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture
def replica(stage):
    return stage.start(Vllm())


@pytest.fixture
def path(tmp_path, replica):
    path = tmp_path / "config.yaml"
    config = {"log": {"requests": False}, "models": {"m": {"backends": [replica.url]}}}
    path.write_text(json.dumps(config))
    return path


def test_the_public_names():
    assert sorted(package.__all__) == ["create_app", "load_config"]


def test_it_answers_streams_and_notices_a_client_leave(path, replica):
    with serving(package.create_app(package.load_config(path))) as gateway:
        assert content(chat(gateway)) == "Hello world"
        assert chat(gateway, "other").status_code == 404

        gate = Gate()
        replica.script("one", gate, *["x" * 1000] * 500)
        with open_stream(gateway) as events:
            first = next(events)
            gate.open()
            assert streamed_text([first, *events]) == "one" + "x" * 500_000

        replica.script("one", HANG)
        with open_stream(gateway) as events:
            next(events)
        wait_for(lambda: not replica.in_flight)


def test_a_path_is_watched(path):
    with serving(package.create_app(path)) as gateway:
        path.write_text(path.read_text().replace('"m"', '"renamed"'))
        wait_for(lambda: chat(gateway, "renamed").status_code == 200)


def test_it_can_be_mounted(path):
    inner = package.create_app(path)
    outer = Starlette(routes=[Mount("/llm", inner)], lifespan=inner.lifespan)
    with serving(outer, "/llm") as gateway:
        assert content(chat(gateway)) == "Hello world"
        assert gateway.http.get("/v1/models/m").json()["id"] == "m"
