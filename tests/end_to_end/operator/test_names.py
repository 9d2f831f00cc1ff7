"""Aliases, canaries and discovered models, as clients and an operator meet them."""

import anthropic
import pytest

from gateway.config.loading import ConfigError, parse_config
from tests.end_to_end.observe.watching import scrape
from tests.support.asking import HI, chat, content
from tests.support.process import wait_for
from tests.support.replicas import LlamaCpp, TritonVllm, Vllm


def saying(stage, text, **settings):
    replica = stage.start(Vllm(**settings))
    replica.always(text)
    return replica


def edit(gateway, config):
    reloads = scrape(gateway)("config_reloads_total")
    gateway.write_config(config)
    wait_for(lambda: scrape(gateway)("config_reloads_total") > reloads)


def answers(gateway, model):
    prompts = ([{"role": "user", "content": f"question {n}"}] for n in range(20))
    return [content(chat(gateway, model, messages=each, temperature=0)) for each in prompts]


def listed(gateway):
    return [model.id for model in gateway.openai.models.list()]


def test_clients_with_a_name_built_in_work_unchanged(stage):
    models = {"qwen": {"backends": [stage.start(Vllm()).url]}}
    gateway = stage.gateway({"models": models, "aliases": {"gpt-4o": "qwen", "claude-*": "qwen"}})
    answer = gateway.openai.chat.completions.create(model="gpt-4o", messages=HI, temperature=0)
    assert (answer.model, answer.choices[0].message.content) == ("gpt-4o", "Hello world")
    claude = anthropic.Anthropic(base_url=gateway.url, api_key="none")
    message = claude.messages.create(model="claude-sonnet-4-5", messages=HI, max_tokens=9)
    assert message.content[0].text == "Hello world"
    assert listed(gateway) == ["qwen", "gpt-4o"]
    assert gateway.openai.models.retrieve("claude-x").parent == "qwen"
    assert chat(gateway, "qwen", temperature=0).headers["x-gateway-cache"] == "hit"
    assert scrape(gateway)("requests_total", model="qwen") == 3


@pytest.mark.parametrize("by", ["alias", "replica"])
def test_nothing_of_a_canary_is_heard_after_its_rollback(stage, by):
    old, new = saying(stage, "old", model="v1"), saying(stage, "new", model="v2")

    def config(weight):
        if by == "replica":
            canary = {"url": new.url, "model": "v2", "weight": weight}
            return {"models": {"chat": {"backends": [old.url, canary], "model": "v1"}}}
        models = {"v1": {"backends": [old.url]}, "v2": {"backends": [new.url]}}
        return {"models": models, "aliases": {"chat": {"v1": 1, "v2": weight}}}

    gateway = stage.gateway(config(1))
    first = answers(gateway, "chat")
    assert set(first) == {"old", "new"} and answers(gateway, "chat") == first
    edit(gateway, config(0))
    assert set(answers(gateway, "chat")) == {"old"}


def test_a_rolled_back_canary_takes_its_template_with_it(stage):
    old, new = (stage.start(LlamaCpp(v, template=v + "{{ messages[0].content }}")) for v in "12")

    def config(weight):
        backends = [
            {"url": new.url, "model": "2", "weight": weight},
            {"url": old.url, "model": "1"},
        ]
        return {"models": {"m": {"api": "completions", "backends": backends}}}

    gateway = stage.gateway(config(1))
    content(chat(gateway))
    edit(gateway, config(0))
    content(chat(gateway))
    assert old.last.json["prompt"] == "1hi"


@pytest.fixture(scope="module")
def split(module_stage):
    replicas = {name: module_stage.start(Vllm(name)) for name in ("v1", "v2")}
    models = {name: {"backends": [replica.url]} for name, replica in replicas.items()}
    aliases = {"chat": {"v1": 1, "v2": 1}, "a": {"v1": 1.001, "v2": 1}, "b": {"v1": 1, "v2": 1.001}}
    return module_stage.gateway(
        {"models": models, "aliases": aliases, "responses": {"store": True}}
    )


def test_a_greeting_that_all_conversations_share_does_not_put_them_on_one_side(split):
    def side(*texts):
        roles = ("system", "assistant", "user", "assistant", "user")
        turns = zip(roles, ("Be brief.", "How can I help?", *texts), strict=False)
        messages = [{"role": role, "content": text} for role, text in turns]
        return chat(split, "chat", messages=messages).headers["x-gateway-backend"]

    first = [side(f"question {n}") for n in range(20)]
    assert len(set(first)) == 2
    assert [side(f"question {n}", "Yes.", "Why?") for n in range(20)] == first


def test_a_stored_conversation_stays_on_its_side_when_its_instructions_change(split):
    def ask(**fields):
        answer = split.http.post("/v1/responses", json={"model": "chat", **fields})
        return answer.json()["id"], answer.headers["x-gateway-backend"]

    first = dict(ask(input=f"question {n}", instructions="Be brief.") for n in range(20))
    assert len(set(first.values())) == 2
    assert {last: ask(input="Why?", previous_response_id=last)[1] for last in first} == first


def test_a_split_is_described_by_its_heaviest_model(split):
    assert [split.openai.models.retrieve(name).parent for name in "ab"] == ["v1", "v2"]


@pytest.mark.parametrize(
    ("aliases", "fault"),
    [
        ({"a": "qwn"}, "no model is called 'qwn'"),
        ({"a": {"qwen": 1, "b": 1}, "b": "qwen"}, "no model is called 'b'"),
        ({"a": {"qwen": 0}}, "a weight above 0"),
    ],
)
def test_an_alias_that_leads_nowhere_is_refused(aliases, fault):
    with pytest.raises(ConfigError, match=fault):
        parse_config({"models": {"qwen": {"backends": ["gpu:1"]}}, "aliases": aliases})


@pytest.mark.parametrize("by", ["config", "flag"])
def test_discovered_models_come_and_go(stage, by):
    one, two = saying(stage, "one", model="a"), saying(stage, "two", model="a")
    if by == "config":
        gateway = stage.gateway({"discover": [one.url, two.url]})
    else:
        gateway = stage.gateway(None, "--backend", one.url, "--backend", two.url)
    assert listed(gateway) == ["a"]
    assert {content(chat(gateway, "a")) for _ in range(4)} == {"one", "two"}
    two.model = "b"
    wait_for(lambda: listed(gateway) == ["a", "b"])
    assert {content(chat(gateway, "a")) for _ in range(4)} == {"one"}
    assert content(chat(gateway, "b")) == "two"
    one.model = "b"
    wait_for(lambda: chat(gateway, "a").status_code == 404)


def test_a_configured_model_wins_and_a_late_server_is_found(stage):
    found, configured = saying(stage, "found", api_key="secret"), saying(stage, "configured")
    late = TritonVllm(model="late")
    gateway = stage.gateway(
        {
            "discover": [{"url": found.url, "api_key": "secret"}, late.url],
            "models": {"smol": {"backends": [configured.url]}},
            "aliases": {"code": "late"},
        }
    )
    assert content(chat(gateway, "smol")) == "configured"
    servers = gateway.http.get("/admin/status").json()["discover"]
    assert [(each["models"], bool(each["error"])) for each in servers] == [
        (["smol"], False),
        ([], True),
    ]
    assert "which no server holds now" in chat(gateway, "code").text
    stage.start(late)
    wait_for(lambda: "late" in listed(gateway))
    assert gateway.openai.completions.create(model="code", prompt="hi").choices[0].text
