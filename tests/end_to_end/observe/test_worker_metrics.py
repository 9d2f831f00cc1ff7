"""Whichever of two workers is asked, it answers for the whole server."""

import signal

import psutil
import pytest

from tests.end_to_end.observe.watching import scrape, until_metric
from tests.observe.samples import Scrape
from tests.support.answers import question
from tests.support.asking import chat, content
from tests.support.fleet import status
from tests.support.pending import Pending, connect
from tests.support.process import wait_for
from tests.support.replicas import Gate, Vllm


@pytest.fixture
def vllm(stage):
    return stage.start(Vllm())


@pytest.fixture
def gateway(stage, vllm):
    gateway = stage.gateway({"models": {"m": {"backends": [vllm.url]}}}, "--workers", 2)
    wait_for(lambda: (report := status(gateway))["workers"] == 2 and report["ready"])
    return gateway


def workers_of(gateway):
    children = psutil.Process(gateway.process.pid).children()
    return [child for child in children if "spawn_main" in " ".join(child.cmdline())]


@pytest.fixture
def connections(gateway, stage):
    """One to each worker: while one is stopped, the other has to accept."""

    def avoiding(worker):
        worker.send_signal(signal.SIGSTOP)
        wait_for(lambda: worker.status() == psutil.STATUS_STOPPED)
        connection = connect(gateway)
        stage.callback(connection.close)
        get(connection, "/health")
        worker.send_signal(signal.SIGCONT)
        return connection

    return [avoiding(worker) for worker in reversed(workers_of(gateway))]


def get(connection, path):
    connection.request("GET", path)
    return connection.getresponse().read().decode()


def send(connection):
    return Pending(connection, *question("chat", "m", False, "Hi"))


def test_counts_add_up_and_outlive_a_worker(gateway, vllm, connections):
    gate = Gate()
    vllm.always(gate, "a", "b")
    waiting = [send(connection) for connection in connections]
    wait_for(lambda: gate.arrived == 2)
    assert until_metric(gateway, 2, "requests_in_flight")("replica_in_flight") == 2
    gate.open()
    for pending in waiting:
        assert content(pending.read_all()) == "ab"
    for _ in range(3):
        assert content(send(connections[0]).read_all()) == "ab"

    def counts(metric):
        names = ("requests_total", "replica_requests_total", "request_duration_seconds_count")
        return [*map(metric, names), metric("tokens_total", type="completion") / 2]

    for connection in connections:
        wait_for(lambda asked=connection: counts(Scrape(get(asked, "/metrics"))) == [5] * 4)

    workers_of(gateway)[0].kill()
    seen = set()

    def is_replaced():
        metric = Scrape(get(connections[1], "/metrics"))
        assert counts(metric) == [5] * 4
        seen.add(metric("workers"))
        return 1 in seen and metric("workers") == 2

    wait_for(is_replaced)
    assert content(send(connections[1]).read_all()) == "ab"
    assert counts(Scrape(get(connections[1], "/metrics"))) == [6] * 4


def test_an_edit_counts_once_even_when_a_worker_is_replaced(gateway):
    def state(metric):
        names = ("valid", "needs_restart", "reloads_total", "reload_failures_total")
        return [metric(f"config_{name}") for name in names]

    def edit(config, level):
        """Until both workers have told of it."""
        before = len(gateway.logs(logger="gateway.config.watching", level=level))
        gateway.write_config(config)
        wait_for(
            lambda: len(gateway.logs(logger="gateway.config.watching", level=level)) == before + 2
        )

    good = gateway.config
    assert state(scrape(gateway)) == [1, 0, 0, 0]
    edit(good | {"modles": {}}, "error")
    assert state(scrape(gateway)) == [0, 0, 0, 1]
    assert "did you mean `models`" in status(gateway)["config"]["error"]
    assert content(chat(gateway)) == "Hello world"

    edit(good | {"cache": {"ttl": 5}}, "info")
    assert state(scrape(gateway)) == [1, 0, 1, 1]

    edit(good | {"modles": {}}, "error")
    gateway.http.headers["connection"] = "close"
    gateway.http.get("/health")
    for _ in range(2):  # Until neither of the workers that saw the edit is left.
        min(workers_of(gateway), key=lambda worker: worker.create_time()).kill()
        until_metric(gateway, 1, "workers")
        until_metric(gateway, 2, "workers")
    assert state(until_metric(gateway, 0, "config_valid")) == [0, 0, 1, 2]

    edit(good | {"server": {"host": "localhost"}}, "info")
    assert state(scrape(gateway)) == [1, 1, 2, 2]
