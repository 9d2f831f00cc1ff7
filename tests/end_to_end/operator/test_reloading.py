import json
import signal

import psutil
import pytest

from tests.support.asking import chat, content, open_stream, streamed_text
from tests.support.process import wait_for
from tests.support.redis import RedisServer
from tests.support.replicas import CompletionsOnly, Gate, Vllm


def config_for(replica, **settings):
    return {"models": {"m": {"backends": [replica.url], **settings}}}


def state(gateway):
    return gateway.http.get("/admin/status").json()["config"]


def reload(gateway, config):
    before = state(gateway)["reloads"]
    gateway.write_config(config)
    wait_for(lambda: state(gateway)["reloads"] > before)


def in_place(path, text):
    path.write_text(text)


def by_rename(path, text):
    path.with_suffix(".new").write_text(text)
    path.with_suffix(".new").replace(path)


def by_link(path, text):
    path.with_suffix(".real").write_text(text)
    path.with_suffix(".link").symlink_to(path.with_suffix(".real"))
    path.with_suffix(".link").replace(path)


def test_edits_apply_however_they_are_saved_and_a_stream_outlives_them(stage):
    replica, gate = stage.start(Vllm()), Gate()
    gateway = stage.gateway(config_for(replica))
    replica.script("before ", gate, "after")
    with open_stream(gateway) as events:
        first = next(events)
        for save in (in_place, by_rename, by_link):
            name = save.__name__
            save(gateway.config_path, json.dumps({"models": {name: {"backends": [replica.url]}}}))
            wait_for(lambda name=name: chat(gateway, name).status_code == 200)
        assert chat(gateway, "m").status_code == 404

        gateway.write_config("models:\n  m:\n    backend: nowhere\n")
        error = wait_for(lambda: state(gateway)["error"])
        assert "config.yaml:3" in error
        assert "backends" in error
        assert content(chat(gateway, "by_link")) == "Hello world"
        assert "was not applied" in gateway.wait_for_log(level="error")["message"]

        gate.open()
        assert streamed_text([first, *events]) == "before after"


def test_an_edited_template_applies_and_a_broken_one_does_not(stage, tmp_path):
    replica, template = stage.start(CompletionsOnly()), tmp_path / "chat.jinja"
    template.write_text("one {{ messages[-1].content }}")
    gateway = stage.gateway(config_for(replica, chat_template=template))

    def prompt():
        content(chat(gateway, temperature=0))
        return replica.last.json["prompt"]

    assert prompt() == "one hi"
    template.write_text("two {{ messages[-1].content }}")
    wait_for(lambda: prompt() == "two hi")
    template.write_text("three {% if %}")
    assert "chat_template" in wait_for(lambda: state(gateway)["error"])
    assert prompt() == "two hi"


def test_a_setting_that_needs_a_restart_says_so(stage):
    replica = stage.start(Vllm())
    gateway = stage.gateway(config_for(replica))
    reload(gateway, config_for(replica) | {"server": {"workers": 3}})
    assert state(gateway)["needs_restart"] == ["server.workers"]
    assert "server.workers" in gateway.wait_for_log(level="warning")["message"]


def test_the_cache_outlives_a_reload_that_does_not_shape_the_answer(stage):
    replica = stage.start(Vllm())
    gateway = stage.gateway(config_for(replica))

    def cache():
        return chat(gateway, temperature=0).headers["x-gateway-cache"]

    assert cache() == "miss"
    reload(gateway, config_for(replica, balance="least_busy"))
    assert cache() == "hit"
    reload(gateway, config_for(replica, revision="2"))
    assert cache() == "miss"


def test_redis_can_be_added_and_taken_away(stage):
    replica, redis = stage.start(Vllm()), stage.start(RedisServer())
    gateway = stage.gateway(config_for(replica))
    for url in (redis.url, ""):
        reload(gateway, config_for(replica) | {"redis": {"url": url}})
        wait_for(lambda: chat(gateway, temperature=0).headers["x-gateway-cache"] == "hit")
        assert gateway.http.get("/admin/status").json()["redis"]["up"] == bool(url)


def test_no_request_fails_while_edits_are_applied(stage):
    replicas = [stage.start(Vllm()) for _ in range(2)]
    gateway = stage.gateway(config_for(replicas[0]))
    for replica in (replicas[1], replicas[0], replicas[1]):
        gateway.write_config(config_for(replica))

        def has_moved(replica=replica):
            response = chat(gateway)
            assert content(response) == "Hello world"
            return response.headers["x-gateway-backend"] == replica.url

        wait_for(has_moved)


def serving_processes(gateway):
    family = [main := psutil.Process(gateway.process.pid), *main.children()]
    return {member.pid for member in family if "resource_tracker" not in str(member.cmdline())}


@pytest.mark.parametrize("workers", [1, 2])
def test_sighup_reloads_every_worker_and_restarts_none(stage, workers):
    gateway = stage.gateway(config_for(stage.start(Vllm())), "--workers", workers)
    wait_for(lambda: gateway.http.get("/admin/status").json()["workers"] == workers)
    before = serving_processes(gateway)
    gateway.signal(signal.SIGHUP)

    def reloaded():
        return {line["pid"] for line in gateway.logs() if line["message"].startswith("Reloaded")}

    wait_for(lambda: len(reloaded()) == workers)
    assert serving_processes(gateway) == before


def test_a_dead_worker_is_replaced_with_the_last_valid_config(stage):
    replica = stage.start(Vllm())
    gateway = stage.gateway(config_for(replica), "--workers", 2)
    reload(gateway, {"models": {"second": {"backends": [replica.url]}}})
    gateway.write_config("models: [")
    wait_for(lambda: state(gateway)["error"])
    for pid in serving_processes(gateway) - {gateway.process.pid}:
        psutil.Process(pid).kill()
    wait_for(lambda: sum("is replaced" in line["message"] for line in gateway.logs()) == 2)
    assert content(chat(gateway, "second")) == "Hello world"


def test_reloads_leave_no_rendering_threads_behind(stage):
    replica = stage.start(Vllm())
    gateway = stage.gateway(
        config_for(replica), constants={"gateway.config.watching._QUIET_TIME": 0.001}
    )
    process, counts = psutil.Process(gateway.process.pid), []
    for number in range(1, 16):
        reload(gateway, config_for(replica, max_concurrency=number))
        assert content(chat(gateway, user="a" * 20_000)) == "Hello world"
        counts.append(process.num_threads())
    assert max(counts) - counts[0] < 8
