"""The configs that ship with the project."""

import json
import os
import re
from pathlib import Path
from unittest import mock
from urllib.parse import urlsplit

import pytest
from ruamel.yaml import YAML

from gateway.config.loading import load_config
from tests.support.answers import ask
from tests.support.replicas import TritonVllm

ROOT = Path(__file__).parents[2]
SERVICES = YAML(typ="safe").load(ROOT / "docker-compose.yml")["services"]


def load(path, **environment):
    with mock.patch.dict(os.environ, environment, clear=True):
        return load_config(path)


def hosts(config):
    replicas = [replica for model in config.models.values() for replica in model.backends]
    return {urlsplit(replica.url).hostname for replica in replicas}


@pytest.fixture
def compose_config():
    given = SERVICES["gateway"]["environment"]
    environment = {name: value or "from-the-host" for name, value in given.items()}
    return load(ROOT / "deploy/config/config.yaml", **environment)


def test_the_example_needs_no_variables_and_stays_on_loopback():
    config = load(ROOT / "config.yaml")
    assert {config.server.host} == hosts(config) == {"127.0.0.1"}


def test_the_examples_commented_settings_are_valid(tmp_path):
    setting = re.compile(r"^( *)# (?=\w+:( |$)|  +[-\w])", re.MULTILINE)
    (tmp_path / "config.yaml").write_text(setting.sub(r"\1", (ROOT / "config.yaml").read_text()))
    config = load(tmp_path / "config.yaml", GATEWAY_ADMIN_KEY="a", TEAM_A_KEY="b", BATCH_KEY="c")
    assert list(config.models) == ["smol", "llama", "minilm"]
    assert config.models["smol"].fallback == ["llama"]


def test_the_compose_config_names_the_compose_services(compose_config):
    redis = urlsplit(compose_config.redis.url.get_secret_value()).hostname
    assert hosts(compose_config) | {redis, "gateway"} == set(SERVICES)


def test_compose_waits_longer_than_the_gateway_drains(compose_config):
    waits = float(SERVICES["gateway"]["stop_grace_period"].removesuffix("s"))
    assert waits > compose_config.server.shutdown_grace


def test_compose_publishes_only_the_gateway_on_loopback_with_an_admin_key(compose_config):
    published = [port for service in SERVICES.values() for port in service.get("ports", [])]
    assert published == [f"127.0.0.1:4000:{compose_config.server.port}"]
    assert [key.admin for key in compose_config.keys] == [True]


def test_composes_triton_does_json_mode_and_forced_calls(stage):
    release = SERVICES["triton"]["image"].partition(":")[2][:5]
    triton = stage.start(TritonVllm(without=["embedding_request"] if release < "25.11" else []))
    triton.always('{"city": "Paris"}')
    model = YAML(typ="safe").load(ROOT / "deploy/config/config.yaml")["models"]["smol-triton"]
    model |= {"backends": [triton.url], "tokenizer": stage.tokenizer()}
    gateway = stage.gateway({"models": {"smol": model}})

    answer = ask(gateway, "chat", "smol", response_format={"type": "json_object"})
    assert json.loads(answer.text) == {"city": "Paris"}
    tool = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}
    [call] = ask(gateway, "chat", "smol", tools=[tool], tool_choice=tool).only.calls
    assert (call["name"], json.loads(call["arguments"])) == ("weather", {"city": "Paris"})


def test_the_kubernetes_example_fits_its_own_config(tmp_path):
    objects = YAML(typ="safe").load_all(ROOT / "deploy/kubernetes/gateway.yaml")
    named = {(each["kind"], each["metadata"]["name"]): each for each in objects}
    pod = named["Deployment", "gateway"]["spec"]["template"]["spec"]
    mounts = {mount["name"]: mount["mountPath"] for mount in pod["containers"][0]["volumeMounts"]}
    text = named["ConfigMap", "gateway"]["data"]["config.yaml"]
    (tmp_path / "admin").write_text("secret")
    (tmp_path / "config.yaml").write_text(text.replace(mounts["keys"], str(tmp_path)))
    config = load(tmp_path / "config.yaml")
    server = config.server
    assert pod["terminationGracePeriodSeconds"] > server.shutdown_delay + server.shutdown_grace
    assert {named["Service", host]["spec"]["clusterIP"] for host in hosts(config)} == {"None"}
    assert ("Service", urlsplit(config.redis.url.get_secret_value()).hostname) in named
