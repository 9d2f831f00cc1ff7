"""Names cannot break out of where they are written, and secrets and prompts are not shown."""

import json
import re
import subprocess
import sys
from urllib.parse import quote

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.end_to_end.input.routes import BODIES, CHAT, TEXT, Omnivore, send
from tests.support.asking import HI, chat, content
from tests.support.process import ROOT, wait_for
from tests.support.redis import RedisServer
from tests.support.replicas import Fail, Finish, Raw, Response, TritonVllm

NAME = 'a"} 1 \\ *{é}/../?#%41'  # The config refuses control characters in a name.
LINES = "a\r\nx-evil: 1\x1b[2J\u2028"
# Every secret has this in it, and so has any longer piece of one.
MARK = "hush"
API_KEY, TOKEN = "hush-of/the+replica-hush", "hushOfTheProxy"
PROMPT = "Dear diary"
DIARY = [{"role": "user", "content": PROMPT}]


@pytest.fixture(scope="module")
def redis(module_stage):
    return module_stage.start(RedisServer(password="hush-of-redis"))


@pytest.fixture(scope="module")
def replicas(module_stage):
    servers = {"m": Omnivore(), "triton": TritonVllm(), NAME: TritonVllm(NAME)}
    return {name: module_stage.start(server) for name, server in servers.items()}


def with_secrets(replica):
    return {"url": replica.url, "api_key": API_KEY, "headers": {"x-proxy": f"Token {TOKEN}"}}


@pytest.fixture(scope="module")
def gateway(module_stage, redis, replicas):
    tokenizer = module_stage.tokenizer()
    models = {name: {"backends": [with_secrets(replica)]} for name, replica in replicas.items()}
    models["triton"]["tokenizer"] = models[NAME]["tokenizer"] = tokenizer
    models["backed"] = {"backends": [replicas["m"].url], "fallback": [NAME]}
    key = {"name": NAME, "key": "hush-of-client", "admin": True, "requests_per_minute": 10**6}
    config = {"redis": {"url": redis.url}, "log": {"level": "debug"}, "keys": [key]}
    gateway = module_stage.gateway(json.dumps(config | {"models": models}))
    gateway.http.headers["authorization"] = "Bearer hush-of-client"
    return gateway


def shown_to_operators(gateway, last_answer):
    gateway.wait_for_log(request_id=last_answer.headers["x-request-id"])
    pages = [
        gateway.http.get("/admin/status"),
        gateway.http.get("/metrics"),
        gateway.http.post("/admin/explain", json={"model": "m", "messages": HI}),
    ]
    return gateway.output + "".join(page.raise_for_status().text for page in pages)


def test_a_name_in_headers_and_upstream_paths(gateway, replicas):
    replicas["m"].always(Fail())
    answer = chat(gateway, "backed")
    assert content(answer) == "Hello world"
    assert answer.headers["x-gateway-fallback"] == "a%22%7D 1 %5C %2A%7B%C3%A9%7D/../%3F#%2541"
    assert replicas[NAME].last.target == f"/v2/models/{quote(NAME, safe='')}/generate_stream"


def test_a_name_in_logs_and_metrics(gateway, replicas):
    replicas["m"].always("Hi", Finish(LINES))
    chat(gateway)
    gateway.wait_for_log(finish_reason=LINES)
    line = gateway.wait_for_log(request_id=chat(gateway, NAME).headers["x-request-id"])
    assert line["model"] == line["key"] == NAME
    assert all(line.isprintable() and json.loads(line) for line in gateway.output.splitlines())
    chat(gateway, "made-up")
    metrics = gateway.http.get("/metrics").text
    samples = [s for family in text_string_to_metric_families(metrics) for s in family.samples]
    assert NAME in {sample.labels.get("model") for sample in samples}
    assert "made-up" not in metrics and "x-evil" not in metrics


def test_redis_keys_hold_only_digests(stage, gateway, redis):
    store = stage.start(redis.client())
    for model in ("m", NAME):
        content(chat(gateway, model, temperature=0, messages=DIARY, user=LINES))
    wait_for(lambda: len(store.keys("*cache:*")) == 2)
    assert all(re.fullmatch(rb"[a-z]+:(cache|limit):[0-9a-f:]+", k) for k in store.keys("*"))
    gateway.http.delete("/admin/cache", params={"model": NAME}).raise_for_status()
    assert len(store.keys("*cache:*")) == 1


def echo(request):
    return f"Saw {request.headers['authorization']}, {request.headers['x-proxy']}, {PROMPT}"


def as_error(status):
    def steps(request):
        said = echo(request)
        return [Response(status, {"error": {"message": said, "code": API_KEY, "param": TOKEN}})]

    return steps


ECHOES = {
    **{str(status): as_error(status) for status in (200, 400, 401, 404, 429, 500, 503)},
    "page": lambda request: [Response(502, f"<p>{echo(request)}</p>".encode(), "text/html")],
    "not JSON": lambda request: [Response(200, echo(request).encode())],
    "escaped": lambda request: [
        Response(500, json.dumps({"seen": echo(request)}).replace("/", "\\/").encode())
    ],
    "cut in a quote": lambda _: [Response(500, b"x " * 95 + API_KEY.encode())],
    "cut in a message": lambda _: [Fail("x " * 995 + API_KEY, 500)],
}


@pytest.mark.parametrize("name", ECHOES)
def test_a_replica_that_echoes_the_request(gateway, replicas, name):
    for replica in replicas.values():
        replica.always(ECHOES[name])
    asked = [(route, "m", False) for route in BODIES if "audio" not in route or name[0] in "45"]
    asked += [(route, model, True) for route in TEXT for model in ("m", "triton")]
    for case in asked:
        answer = send(gateway, *case)
        assert answer.is_error and MARK not in f"{answer.text}{answer.headers}", case
    shown = shown_to_operators(gateway, answer)
    assert MARK not in shown and PROMPT not in shown


@pytest.mark.parametrize("model", ["m", "triton"])
def test_an_echo_in_mid_stream_and_the_ejection_that_follows(gateway, replicas, model):
    for ending in (lambda said: Raw(f"data: {said}\n\n".encode()), Fail):
        replicas[model].always(lambda request, ending=ending: ["Hi", ending(echo(request))])
        for _ in range(3):
            answer = send(gateway, CHAT, model, stream=True)
            assert f"Saw ***, ***, {PROMPT}" in answer.text
    wait_for(lambda: f"of '{model}' is ejected: The replica" in gateway.output)
    shown = shown_to_operators(gateway, answer)
    assert MARK not in shown and PROMPT not in shown


def test_a_replica_that_echoes_its_probes(stage):
    replica = Omnivore()
    replica.route("GET", "/.*", lambda request: Response(500, {"error": echo(request)}))
    model = {"backends": [with_secrets(stage.start(replica))], "queue": {"wait_for_replica": 0}}
    gateway = stage.gateway({"models": {"m": model}})
    answer = chat(gateway)
    assert (answer.status_code, "Saw ***" in answer.text) == (503, True)
    shown = answer.text + gateway.output + gateway.http.get("/admin/status").text
    (gateway.folder / "request.json").write_text(json.dumps({"model": "m", "messages": HI}))
    for command in (["check"], ["explain", gateway.folder / "request.json"]):
        arguments = [sys.executable, "-m", "gateway", *command, "--config", gateway.config_path]
        done = subprocess.run(arguments, capture_output=True, text=True, cwd=ROOT)
        assert "Saw ***" in done.stdout + done.stderr
        shown += done.stdout + done.stderr
    assert MARK not in shown


def test_a_wrong_redis_password_and_a_password_in_a_replicas_url(stage, redis, replicas):
    url = replicas["m"].url
    config = {"redis": {"url": redis.url.replace("of-redis", "wrong")}}
    gateway = stage.gateway(config | {"models": {"m": {"backends": [url]}}})
    assert content(chat(gateway, temperature=0)) == "Hello world"
    wait_for(lambda: gateway.http.get("/admin/status").json()["redis"]["last_error"])
    gateway.write_config(config | {"models": {"m": {"backends": [url.replace("//", "//a:hush@")]}}})
    wait_for(lambda: "without credentials" in gateway.output)
    assert MARK not in gateway.output + gateway.http.get("/admin/status").text
