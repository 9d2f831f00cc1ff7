"""Two instances on one Redis: limits that hold over both, and load and prefixes that both see."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.asking import chat, content
from tests.support.process import wait_for
from tests.support.redis import RedisServer
from tests.support.replicas import HANG, Gate, Pause, Vllm

KEYS = [
    {"name": "admin", "key": "admin", "admin": True},
    {"name": "limited", "key": "limited", "max_concurrency": 3},
    {"name": "single", "key": "single", "max_concurrency": 1},
]


class Site:
    def __init__(self, stage):
        self.redis = stage.start(RedisServer())
        self.replicas = [stage.start(Vllm()) for _ in range(2)]
        urls = [replica.url for replica in self.replicas]
        models = {
            "adaptive": {"backends": urls, "balance": "adaptive"},
            "total": {"backends": urls[:1], "max_total_concurrency": 2},
            "plain": {"backends": urls[:1]},
        }
        redis = {"url": self.redis.url, "timeout": "10s"}
        config = {"models": models, "keys": KEYS, "redis": redis}
        self.instances = [stage.gateway(config) for _ in range(2)]

    def count_peak(self):
        """Has the first replica take a moment, and returns the list of its loads."""
        only, loads = self.replicas[0], []
        only.always(lambda request: loads.append(only.in_flight) or [Pause(0.02), "ok"])
        return loads

    def meet(self):
        """Wait until each instance hears of the other's requests."""
        for one, other in itertools.permutations(self.instances):

            def is_heard(one=one, other=other):
                gate = Gate()
                for replica in self.replicas:
                    replica.always(gate, "ok")
                with ThreadPoolExecutor() as threads:
                    threads.submit(ask, one, "adaptive")
                    wait_for(lambda: gate.arrived)
                    heard = any(requests_seen(other) for _ in range(20))
                    gate.open()
                return heard

            wait_for(is_heard)
        wait_for(lambda: not any(map(requests_seen, self.instances)))


@pytest.fixture(scope="module")
def site(module_stage):
    return Site(module_stage)


def ask(gateway, model, key="admin", text="hi"):
    messages = [{"role": "user", "content": text}]
    return chat(gateway, model, {"x-api-key": key}, messages=messages)


def status(gateway, model):
    page = gateway.http.get("/admin/status", headers={"x-api-key": "admin"}).json()
    return page["models"][model]


def requests_seen(gateway):
    return sum(each["load"]["requests"] for each in status(gateway, "adaptive")["replicas"])


@pytest.mark.parametrize(
    ("models", "key", "limit"), [(["total"], "admin", 2), (["plain", "total"], "limited", 3)]
)
def test_a_limit_holds_over_both_instances_and_nothing_is_refused(site, models, key, limit):
    loads = site.count_peak()
    routes = list(itertools.product(site.instances, models)) * 30
    with ThreadPoolExecutor(16) as threads:
        answers = list(threads.map(lambda route: content(ask(*route, key)), routes))
    assert answers == ["ok"] * len(routes)
    assert max(loads) == limit


def test_a_busy_instance_lets_the_other_have_places(site):
    (busy, other), loads = site.instances, site.count_peak()
    with ThreadPoolExecutor(60) as threads:
        backlog = [threads.submit(ask, busy, "total") for _ in range(1000)]
        wait_for(lambda: status(busy, "total")["queued"] > 20)
        assert content(ask(other, "total")) == "ok"
        assert len(loads) < 900
        for request in backlog:
            request.cancel()


def test_a_key_whose_places_are_elsewhere_waits_in_the_queue_beside_others(site):
    (holder, other), only, gate = site.instances, site.replicas[0], Gate()
    only.always(gate, "ok")
    with ThreadPoolExecutor(6) as threads:
        answers = [
            threads.submit(ask, holder, "plain", key) for key in ["limited"] * 3 + ["single"]
        ]
        wait_for(lambda: only.in_flight == 4)
        try:
            for count, key in enumerate(["single", "limited"], start=1):
                answers.append(threads.submit(ask, other, "plain", key))
                wait_for(lambda count=count: status(other, "plain")["queued"] == count)
        finally:
            gate.open()
        assert [content(answer.result()) for answer in answers] == ["ok"] * 6


def test_a_conversation_finds_its_replica_through_either_instance(site):
    site.meet()
    homes = []
    for number in range(4):
        text, went = f"Conversation {number}. " * 40, set()
        for turn, gateway in enumerate(site.instances * 2):
            gate, other = Gate(), site.instances[1 - turn % 2]
            for replica in site.replicas:
                replica.always(gate, "ok")
            with ThreadPoolExecutor() as threads:
                answer = threads.submit(ask, gateway, "adaptive", text=text + "More. " * turn)
                wait_for(lambda other=other: requests_seen(other))
                gate.open()
            went.add(answer.result().headers["x-gateway-backend"])
            wait_for(lambda other=other: not requests_seen(other))
        homes.append(went)
    assert [len(went) for went in homes] == [1] * 4


def test_what_a_dead_instance_held_comes_back_and_a_dead_redis_stops_nothing(stage):
    site = Site(stage)
    site.meet()
    dying, living = site.instances
    for replica in site.replicas:
        replica.always(HANG)
    with ThreadPoolExecutor() as threads:
        for model in ("total", "total", "adaptive"):
            threads.submit(ask, dying, model)
        wait_for(lambda: sum(replica.in_flight for replica in site.replicas) == 3)
        wait_for(lambda: requests_seen(living) == 1)
        loads = site.count_peak()
        waiting = threads.submit(ask, living, "total")
        wait_for(lambda: status(living, "total")["queued"] == 1)
        assert not loads
        dying.kill()
        assert content(waiting.result()) == "ok"
    wait_for(lambda: requests_seen(living) == 0)

    site.redis.kill()
    site.replicas[1].always("ok")
    with ThreadPoolExecutor(8) as threads:
        assert set(threads.map(lambda _: content(ask(living, "total")), range(24))) == {"ok"}
    assert max(loads) == 2
    assert content(ask(living, "adaptive")) == "ok"
