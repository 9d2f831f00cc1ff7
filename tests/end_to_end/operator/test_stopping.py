import os
import signal
import time

import httpx
import psutil
import pytest

from tests.support.asking import chat, content, open_stream, streamed_text
from tests.support.process import wait_for
from tests.support.replicas import HANG, Gate, Vllm


@pytest.fixture
def replica(stage):
    return stage.start(Vllm())


def start(stage, replica, **server):
    return stage.gateway({"server": server, "models": {"m": {"backends": [replica.url]}}})


def is_draining(gateway):
    try:
        return gateway.http.get("/ready").status_code == 503
    except httpx.TransportError:  # The connection was to a worker that had nothing to finish.
        return False


@pytest.mark.parametrize("workers", [1, 2])
def test_sigterm_turns_ready_off_and_lets_a_stream_finish(stage, replica, workers):
    gateway, gate = start(stage, replica, workers=workers), Gate()
    replica.script("before ", gate, "after")
    with open_stream(gateway) as events:
        first = next(events)
        gateway.signal(signal.SIGTERM)
        wait_for(lambda: is_draining(gateway))
        if workers == 1:
            assert gateway.http.get("/health").status_code == 200
            assert content(chat(gateway)) == "Hello world"
        gate.open()
        assert streamed_text([first, *events]) == "before after"
    assert gateway.wait() == 0
    assert gateway.logs(stream=True, status=200)


@pytest.mark.parametrize("workers", [1, 2])
def test_the_port_stays_open_for_the_shutdown_delay(stage, replica, workers):
    gateway = start(stage, replica, workers=workers, shutdown_delay="1h")
    gateway.signal(signal.SIGTERM)
    wait_for(lambda: is_draining(gateway))
    time.sleep(0.5)
    for _ in range(4):
        assert content(chat(gateway, headers={"connection": "close"})) == "Hello world"
    gateway.signal(signal.SIGQUIT)
    assert gateway.wait() == 0


def test_a_stream_that_outlasts_the_grace_ends_with_an_error(stage, replica):
    gateway = start(stage, replica, shutdown_grace=0.2)
    replica.script("before ", HANG)
    with open_stream(gateway) as events:
        next(events)
        gateway.signal(signal.SIGTERM)
        assert "shutting down" in next(events)["error"]["message"]
    assert gateway.wait() == 0


@pytest.mark.parametrize("workers", [1, 2])
def test_the_first_ctrl_c_waits_and_the_second_does_not(stage, replica, workers):
    gateway, gate = start(stage, replica, workers=workers), Gate()
    replica.script("one", gate, "two", HANG)
    with open_stream(gateway) as events:
        next(events)
        os.killpg(gateway.process.pid, signal.SIGINT)
        wait_for(lambda: is_draining(gateway))
        gate.open()
        assert next(events)["choices"][0]["delta"]["content"] == "two"
        os.killpg(gateway.process.pid, signal.SIGINT)
        assert "error" in next(events)
    assert gateway.wait() == 0
    assert "Traceback" not in gateway.output


def test_workers_do_not_outlive_their_supervisor(stage, replica):
    gateway = start(stage, replica, workers=2)
    children = psutil.Process(gateway.process.pid).children()
    gateway.process.kill()

    def has_ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert len(children) >= 2
    wait_for(lambda: all(map(has_ended, children)))
