"""The cache of a server with two workers."""

import signal

import psutil
import pytest

from tests.support.answers import question
from tests.support.fleet import Served, status
from tests.support.pending import Pending, connect
from tests.support.process import wait_for
from tests.support.replicas import Gate, Vllm


@pytest.fixture(scope="module")
def replica(module_stage):
    return module_stage.start(Vllm())


@pytest.fixture(scope="module", params=["memory", "redis"])
def gateway(request, module_stage, replica, redis):
    model = {"backends": [replica.url], "model": "smol", "cache": {"mode": "always"}}
    config = {"models": {"one": model, "two": model}}
    if request.param == "redis":
        config["redis"] = {"url": redis.url, "timeout": 20, "prefix": "workers:"}
    gateway = module_stage.gateway(config, "--workers", 2)
    wait_for(lambda: (report := status(gateway))["workers"] == 2 and report["ready"])
    return gateway


@pytest.fixture
def connections(gateway):
    """One to each worker. While a worker is stopped, the other has to accept."""
    children = psutil.Process(gateway.process.pid).children()
    workers = [child for child in children if "spawn_main" in " ".join(child.cmdline())]
    connections = []
    for stopped in workers:
        stopped.send_signal(signal.SIGSTOP)
        try:
            wait_for(lambda stopped=stopped: stopped.status() == psutil.STATUS_STOPPED)
            connections.append(connection := connect(gateway))
            connection.request("GET", "/health")
            connection.getresponse().read()
        finally:
            stopped.send_signal(signal.SIGCONT)
    assert len(connections) == 2
    yield connections
    for connection in connections:
        connection.close()


def send(connection, model, prompt="Hi"):
    return Pending(connection, *question("chat", model, False, prompt))


def text_of(pending):
    return pending.read_all().json()["choices"][0]["message"]["content"]


def test_a_clear_reaches_every_worker(gateway, replica, connections):
    for connection in connections:
        for query, expected in (("?model=one", ["new", "old"]), ("", ["new", "new"])):
            gateway.http.delete("/admin/cache").raise_for_status()
            replica.always("old")
            for name in ("one", "two"):
                assert text_of(send(connection, name)) == "old"
                assert text_of(send(connections[0], name)) == "old"
            replica.always("new")
            connections[0].request("DELETE", f"/admin/cache{query}")
            assert b"cleared" in connections[0].getresponse().read()
            assert [text_of(send(connection, name)) for name in ("one", "two")] == expected


def test_workers_share_a_generation_through_redis(gateway, replica, connections):
    gate, shares = Gate(), "redis" in gateway.config
    replica.always(gate, "once")
    waiting = [send(connection, "one", "Shared") for connection in connections]
    Served(gateway, "one").until_waiting(2)
    wait_for(lambda: gate.arrived == (1 if shares else 2))
    assert [status(gateway)["cache"]["in_flight"] for _ in range(3)] == [gate.arrived] * 3
    gate.open()
    assert [text_of(pending) for pending in waiting] == ["once"] * 2
    assert len(replica.requests) == (1 if shares else 2)
