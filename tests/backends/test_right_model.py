"""A name is answered by its own model, whatever the replicas come to hold."""

import pytest

from tests.support.answers import ask
from tests.support.process import wait_for
from tests.support.replicas import (
    Gate,
    LlamaCpp,
    Ollama,
    SGLang,
    Tgi,
    TritonEnsemble,
    TritonVllm,
    Vllm,
)

NO_WAIT = {"queue": {"wait_for_replica": 0}}


def holding(kind, name):
    """A replica that answers with the name of the model that it holds at the time."""
    replica = kind(name)
    replica.always(lambda _: [replica.model])
    return replica


def serve(stage, *replicas, **settings):
    urls = [stage.start(replica).url for replica in replicas]
    model = {"backends": urls, "health": {"interval": "100ms", "timeout": "30s"}, **settings}
    return stage.gateway({"models": {"m": model | NO_WAIT}})


def states(gateway):
    replicas = gateway.http.get("/admin/status").json()["models"]["m"]["replicas"]
    return [replica["state"] for replica in replicas]


def answers(gateway, **options):
    return {ask(gateway, "completions", "m", **options).text for _ in range(4)}


@pytest.mark.parametrize("settings", [{}, {"model": "m"}], ids=["implied", "set"])
@pytest.mark.parametrize("kind", [Vllm, SGLang])
def test_a_replica_is_out_for_as_long_as_it_holds_another_model(stage, kind, settings):
    replica = holding(kind, "m")
    gateway = serve(stage, replica, **settings)
    replica.model = "other"
    wait_for(lambda: states(gateway) == ["down"])
    refusal = ask(gateway, "completions", "m")
    assert (refusal.status, replica.requests) == (503, [])
    assert "other" in refusal.error

    replica.model = "m"
    wait_for(lambda: states(gateway) == ["healthy"])
    assert answers(gateway) == {"m"}


def test_a_reload_does_not_forget_that_the_name_matched(stage):
    replica = holding(LlamaCpp, "m")
    gateway = serve(stage, replica)
    replica.model = "other"
    wait_for(lambda: states(gateway) == ["down"])
    gateway.write_config(
        {"models": {name: {"backends": [replica.url], **NO_WAIT} for name in "mn"}}
    )
    wait_for(lambda: ask(gateway, "completions", "n").status == 200)
    assert ask(gateway, "completions", "m").status == 503


@pytest.mark.parametrize("kind", [Vllm, LlamaCpp, TritonVllm])
def test_no_only_model_stands_in_for_a_name_that_another_replica_lists(stage, kind):
    gateway = serve(stage, holding(kind, "other"), holding(Vllm, "m"))
    assert (answers(gateway), states(gateway)) == ({"m"}, ["down", "healthy"])


def test_replicas_that_disagree_from_the_start_do_not_answer(stage):
    second = holding(SGLang, "b")
    gateway = serve(stage, holding(SGLang, "a"), second)
    assert "different models: a, b" in ask(gateway, "completions", "m").error
    second.model = "a"
    wait_for(lambda: states(gateway) == ["healthy"] * 2)
    assert answers(gateway) == {"a"}


def test_names_that_say_nothing_of_the_model_do_not_disagree(stage):
    gateway = serve(stage, Vllm("smol"), Ollama("smol"), TritonEnsemble())
    assert states(gateway) == ["healthy"] * 3


@pytest.mark.parametrize("settings", [{}, {"model": "alias"}], ids=["implied", "set"])
def test_the_only_model_changes_once_all_agree_and_leaves_the_cache_behind(stage, settings):
    first, second = holding(SGLang, "old"), holding(SGLang, "old")
    gateway = serve(stage, first, second, **settings)
    assert answers(gateway, temperature=0) == {"old"}

    first.model = "new"
    wait_for(lambda: states(gateway) == ["down", "healthy"])
    assert answers(gateway) == {"old"}

    second.model = "new"
    wait_for(lambda: states(gateway) == ["healthy"] * 2)
    assert answers(gateway, temperature=0) == {"new"}
    wait_for(lambda: "is now answered by new, no longer by old" in gateway.output)


def test_a_stand_in_that_triton_has_unloaded_is_not_replaced_by_another_model(stage):
    replica = holding(TritonVllm, "first")
    replica.index = lambda: [
        {"name": name, "state": "READY" if name == replica.model else "UNAVAILABLE"}
        for name in ("first", "second")
    ]
    gateway = serve(stage, replica)
    assert answers(gateway) == {"first"}

    replica.model = "second"
    wait_for(lambda: "first is not loaded" in gateway.http.get("/admin/status").text)
    assert ask(gateway, "completions", "m").status == 503
    replica.model = "first"
    wait_for(lambda: states(gateway) == ["healthy"])


def test_a_change_from_a_name_that_says_nothing_is_logged_too(stage):
    replica = holding(TritonVllm, "vllm_model")
    gateway = serve(stage, replica)
    assert answers(gateway, temperature=0) == {"vllm_model"}
    replica.model = "new"
    wait_for(lambda: "with new, no longer with vllm_model" in gateway.output)
    wait_for(lambda: states(gateway) == ["healthy"])
    assert answers(gateway, temperature=0) == {"new"}


def test_an_sglang_that_says_it_is_not_ready_is_draining(stage):
    leaving = SGLang()
    gateway = serve(stage, leaving, SGLang())
    leaving.healthy = False
    wait_for(lambda: states(gateway) == ["draining", "healthy"])
    assert (answers(gateway), leaving.requests) == ({"Hello world"}, [])


def test_a_replica_is_draining_even_while_it_streams(stage):
    replica, gate = Tgi(), Gate()
    gateway = serve(stage, replica)
    replica.script("a", gate, "b")
    body = {"model": "m", "prompt": "Hi", "stream": True}
    with gateway.http.stream("POST", "/v1/completions", json=body) as response:
        replica.healthy = False
        wait_for(lambda: states(gateway) == ["draining"])
        gate.open()
        assert b'"text":"b"' in response.read()


def test_a_long_prompt_goes_on_to_a_replica_whose_context_is_larger(stage):
    small, twin, large = Vllm(context=100), Vllm(context=100), Vllm(context=1000)
    gateway = serve(stage, small, twin, large)
    assert answers(gateway, prompt="x" * 500) == {"Hello world"}
    assert len(small.requests + twin.requests) <= 4  # No request has tried both.
    assert ask(gateway, "completions", "m", prompt="x" * 2000).code == "context_length_exceeded"
    assert states(gateway) == ["healthy"] * 3
