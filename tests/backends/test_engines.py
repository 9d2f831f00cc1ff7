"""Each engine's quirks, as a client of the gateway meets them."""

import json

import pytest

from tests.support.answers import ask, user
from tests.support.replicas import (
    END,
    Call,
    Fail,
    Finish,
    Generic,
    LlamaCpp,
    Ollama,
    Raw,
    Response,
    SGLang,
    Tei,
    Tgi,
    TritonOpenAI,
    TrtllmServe,
    Vllm,
)

TOOLS = [{"type": "function", "function": {"name": "find"}}]
SCHEMA = {"type": "object", "required": ["a"]}
THINKING = {"thinking": {"type": "adaptive"}, "output_config": {"effort": "high"}}
both_ways = pytest.mark.parametrize("stream", [False, True])


class Deaf(Generic):
    heeds_echo = False


class Hosted(Generic):
    """It has its routes under `base`, wants a query and a header, and forbids any other path."""

    def __init__(self, base, *, lists=True):
        super().__init__()
        self.base, self.lists = base, lists
        self.route("POST", "/v1/embeddings", lambda _: {"data": [{"embedding": [1.0]}]})

    async def handle(self, request):
        known = ("/chat/completions", "/embeddings", *["/models"] * self.lists)
        is_allowed = request.target.endswith("?code=Hunter2") and "api-key" in request.headers
        if not (is_allowed and request.path in [self.base + route for route in known]):
            return Response(403, {"message": "Missing Authentication Token"})
        request.path = "/v1" + request.path.removeprefix(self.base)
        return await super().handle(request)


BASES = {
    "v3": ("/v3", "/v3", True),
    "v2": ("/v2", "/v2", True),
    "bare": ("", "", True),
    "pasted": ("/v1beta/openai", "/v1beta/openai/chat/completions", False),
    "deployment": ("/openai/deployments/x", "/openai/deployments/x/", False),
    "prefix": ("/v2/team/v1", "/v2/team", True),
}


@pytest.fixture(scope="module")
def replicas(module_stage):
    made = {
        "vllm": Vllm(adapters=["law"]),
        "llama": LlamaCpp(),
        "ollama": Ollama("team/smol"),
        "thinker": Ollama(thinks=True),
        "slow": Ollama(load_time=4),
        "narrow": Ollama(num_ctx=100),
        "sglang": SGLang(adapters=["sql", "art"], context=1000, reserved=4),
        "tgi": Tgi(),
        "trtllm": TrtllmServe(),
        "trtllm-spare": TrtllmServe(),
        "frontend": TritonOpenAI(),
        "tei": Tei(),
        "generic": Deaf(),
        **{name: Hosted(base, lists=lists) for name, (base, _, lists) in BASES.items()},
    }
    return {name: module_stage.start(replica) for name, replica in made.items()}


@pytest.fixture(scope="module")
def gateway(module_stage, replicas):
    tokenizer = {"tokenizer": module_stage.tokenizer()}
    models = {name: {"backends": [replica.url]} for name, replica in replicas.items()}
    models["sglang"] |= tokenizer
    models["painter"] = models["sglang"] | {"model": "art"}
    models["trtllm-pair"] = {"backends": [replicas[n].url for n in ("trtllm", "trtllm-spare")]}
    for name in ("tgi", "trtllm", "frontend", "llama"):
        models[f"{name}-raw"] = models[name] | tokenizer | {"api": "completions"}
    for name, (_, written, _) in BASES.items():
        url = f"{replicas[name].url}{written}?code=Hunter2"
        models[name] = {"backends": [{"url": url, "headers": {"api-key": "secret"}}]}
    return module_stage.gateway({"models": models})


def messages(gateway, model, turns=None, **body):
    body = {"model": model, "max_tokens": 32_000, "messages": turns or [user("Hi")], **body}
    return gateway.http.post("/v1/messages", json=body)


def status(gateway, model):
    return gateway.http.get("/admin/status").json()["models"][model]["replicas"]


@pytest.mark.parametrize("model", BASES)
def test_any_base_url_works_and_its_query_stays_secret(gateway, model):
    answer = ask(gateway, "chat", model)
    assert answer.text == "Hello world"
    assert gateway.http.post("/v1/embeddings", json={"model": model, "input": "a"}).is_success
    assert "Hunter2" not in f"{answer.headers} {status(gateway, model)} {gateway.output}"


def test_a_discovered_servers_query_stays_secret_too(stage):
    url = f"{stage.start(Hosted('/v3')).url}/v3?code=Hunter2"
    gateway = stage.gateway({"discover": [{"url": url, "headers": {"api-key": "secret"}}]})
    assert ask(gateway, "chat", "smol").text == "Hello world"
    assert "Hunter2" not in gateway.http.get("/admin/status").text + gateway.output


def test_an_ollama_model_may_take_longer_to_load_than_a_probe_waits(gateway, replicas):
    assert not replicas["slow"].loaded
    assert ask(gateway, "chat", "slow").text == "Hello world"


def test_ollama_gets_the_limit_under_its_own_name(gateway):
    assert ask(gateway, "chat", "ollama", max_completion_tokens=2).outcome == ("Hello", "length")


def test_only_an_ollama_model_that_thinks_is_told_how_hard(gateway, replicas):
    assert (
        "reasoning_effort" in messages(gateway, "ollama", **THINKING).headers["x-gateway-dropped"]
    )
    assert ask(gateway, "chat", "thinker", reasoning_effort="minimal").status == 200
    assert replicas["thinker"].last.json["reasoning_effort"] == "low"
    assert messages(gateway, "thinker", thinking={"type": "disabled"}).is_success
    assert replicas["thinker"].last.json["reasoning_effort"] == "none"


def test_ollama_is_not_shown_tools_that_it_may_not_call(gateway, replicas):
    assert ask(gateway, "chat", "ollama", tools=TOOLS, tool_choice="none").status == 200
    assert "tools" not in replicas["ollama"].last.json


@both_ways
@pytest.mark.parametrize("pieces", [["[", "1]]"], ["1]"]])
def test_llama_cpp_does_not_repeat_a_prefill(gateway, replicas, stream, pieces):
    replicas["llama"].script(*pieces)
    turns = [user("Hi"), {"role": "assistant", "content": "["}]
    assert ask(gateway, "chat", "llama", stream, messages=turns).text == "".join(pieces)


def test_what_llama_cpp_takes_is_refused_only_elsewhere(gateway, replicas):
    assert ask(gateway, "chat", "llama", tools=[{"function": {"name": "find"}}]).status == 200
    for given in ({"max_tokens": -1}, {"logit_bias": {"5": False}}, {"logit_bias": [[5, 1.5]]}):
        for model in ("llama", "llama-raw"):
            assert ask(gateway, "chat", model, **given).outcome == ("Hello world", "stop")
            assert replicas["llama"].last.json.get("logit_bias") == given.get("logit_bias")
        assert [ask(gateway, "chat", "vllm", **given).param] == list(given)


def test_zero_logprobs_give_the_chosen_tokens_on_llama_cpp(gateway):
    [logprobs] = ask(gateway, "completions", "llama", logprobs=0, max_tokens=1).only.logprobs
    assert (logprobs["tokens"], logprobs["top_logprobs"]) == (["Hel"], [{"Hel": -0.5}])


@pytest.mark.parametrize(("model", "replica"), [("llama-raw", "llama"), ("vllm", "vllm")])
def test_a_schema_beside_json_object_is_kept(gateway, replicas, model, replica):
    replicas[replica].script('{"a": 1}')
    ask(gateway, "chat", model, response_format={"type": "json_object", "schema": SCHEMA})
    sent = replicas[replica].last.json
    assert (sent.get("json_schema") or sent["response_format"]["json_schema"]["schema"]) == SCHEMA


def test_an_empty_schema_still_guides_llama_cpp(gateway, replicas):
    replicas["llama"].script("{}")
    guide = {"type": "json_schema", "json_schema": {"name": "any", "schema": {}}}
    assert ask(gateway, "chat", "llama", response_format=guide).text == "{}"
    assert replicas["llama"].last.json["response_format"]["json_schema"]["schema"]


@both_ways
@pytest.mark.parametrize("model", ["llama", "ollama"])
def test_a_limit_of_zero_gives_no_token(gateway, replicas, model, stream):
    for name in ("max_tokens", "max_completion_tokens"):
        answer = ask(gateway, "chat", model, stream, **{name: 0})
        assert (answer.outcome, answer.usage[1]) == (("", "length"), 0)
        assert replicas[model].last.json["max_tokens"] == 1
    assert ask(gateway, "completions", model, stream, "Hi", max_tokens=0, echo=True).text == "Hi"


@both_ways
def test_a_prompt_that_ollama_has_cut_is_an_error(gateway, stream):
    assert ask(gateway, "chat", "narrow", stream, "Hi").outcome == ("Hello world", "stop")
    answer = ask(gateway, "chat", "narrow", stream, "x" * 200)
    assert "maximum context length is 100" in answer.error
    assert answer.status == (200 if stream else 400)


@pytest.mark.parametrize(
    ("model", "message"),
    [("ollama", "invalid JSON schema in format"), ("llama", "Failed to parse messages: no role")],
)
def test_a_mistake_under_status_500_is_the_clients(gateway, replicas, model, message):
    replicas[model].script(Fail(message, 500))
    assert ask(gateway, "chat", model).status == 400


@pytest.mark.parametrize(("model", "adapter"), [("sql", "sql"), ("painter", "art")])
def test_an_adapter_on_sglang_is_applied(gateway, replicas, model, adapter):
    assert ask(gateway, "chat", model).status == 200
    assert replicas["sglang"].last.adapter == adapter


def test_sglang_gets_no_value_that_it_refuses(gateway):
    assert ask(gateway, "chat", "sglang", top_k=0, n=None, presence_penalty=None).status == 200
    assert messages(gateway, "sglang").is_success  # The limit leaves room for what it reserves.


def test_an_answer_that_sglang_interrupted_is_an_error(gateway, replicas):
    replicas["sglang"].script("par", Finish("server_interrupted"))
    assert ask(gateway, "chat", "sglang").status == 502


def test_an_adapter_that_is_gone_is_no_failure_of_the_replica(gateway, replicas):
    replicas["vllm"].always(Fail("The model `law` does not exist.", 404))
    assert {ask(gateway, "chat", "law").code for _ in range(4)} == {"model_not_found"}
    assert status(gateway, "vllm")[0]["failures"] == 0


@both_ways
@pytest.mark.parametrize("model", ["tgi", "tgi-raw"])
@pytest.mark.parametrize("stop", [" wor", [*"ABCD", " wor"]])
def test_tgi_gets_what_it_takes_and_its_stop_text_is_cut(gateway, model, stream, stop):
    assert ask(gateway, "chat", model, stream, top_p=1, stop=stop).outcome == ("Hello", "stop")


def test_tgi_gets_a_schema_in_its_own_shape(gateway, replicas):
    replicas["tgi"].script('{"a": 1}')
    guide = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
    assert ask(gateway, "chat", "tgi", response_format=guide).status == 200
    assert replicas["tgi"].last.json["response_format"] == {"type": "json", "value": SCHEMA}
    assert ask(gateway, "chat", "tgi", top_k=5).param == "top_k"


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Input validation error: `temperature` must be strictly positive", 400),
        ("Model is overloaded", 429),
        ("Request failed during generation: Server error", 502),
    ],
)
def test_an_error_inside_a_tgi_stream_goes_by_its_message(gateway, replicas, message, expected):
    replicas["tgi"].script(Fail(message))
    assert ask(gateway, "chat", "tgi", stream=True).status == expected


def test_trtllm_serves_own_failure_is_retried_but_not_a_quoted_one(gateway, replicas):
    replicas["trtllm"].always(Fail("CUDA out of memory"))
    assert [ask(gateway, "chat", "trtllm-pair").status for _ in range(2)] == [200, 200]
    replicas["trtllm"].always(Fail("[{'loc': ('body', 'n'), 'input': 'CUDA out of memory'}]"))
    assert ask(gateway, "chat", "trtllm").status == 400


@pytest.mark.parametrize("model", ["trtllm", "trtllm-raw", "frontend", "frontend-raw"])
def test_a_strict_server_gets_no_field_that_it_does_not_know(gateway, model):
    assert messages(gateway, model, thinking={"type": "adaptive"}).is_success
    answer = ask(gateway, "chat", model, True, store=True, parallel_tool_calls=True, min_p=None)
    assert (answer.text, answer.headers["x-gateway-dropped"]) == ("Hello world", "store")


@both_ways
def test_tritons_frontend_neither_cuts_an_answer_nor_hides_a_cut(gateway, replicas, stream):
    replicas["frontend"].always(*"x" * 40)
    assert ask(gateway, "chat", "frontend", stream).outcome == ("x" * 40, "stop")
    assert ask(gateway, "chat", "frontend", stream, max_tokens=3).outcome == ("xxx", "length")
    assert ask(gateway, "chat", "frontend", response_format={"type": "json_object"}).status == 400


def test_tei_embeds_reranks_and_classifies_in_batches_of_its_size(gateway):
    texts = ["a" * size for size in range(1, 10)]

    def post(path, **body):
        return gateway.http.post(path, json={"model": "tei", **body}).raise_for_status().json()

    vectors = post("/v1/embeddings", input=texts)["data"]
    assert [vector["embedding"][0] for vector in vectors] == list(range(1, 10))
    ranking = post("/rerank", query="q", documents=texts)["results"]
    assert [result["index"] for result in ranking] == list(range(8, -1, -1))
    classes = post("/classify", input=["a", "lengthy"])["data"]
    assert [(each["label"], each["probs"]) for each in classes] == [
        ("short", [0.75, 0.25]),
        ("long", [0.25, 0.75]),
    ]


def test_a_route_under_v1_is_found_once(gateway, replicas):
    replica = replicas["generic"]
    replica.route("POST", "/v1/rerank", lambda _: {"results": [{"relevance_score": 0.5}]})
    for query in "ab":
        body = {"model": "generic", "query": query, "documents": ["d"]}
        assert gateway.http.post("/rerank", json=body).is_success
    assert [asked.path for asked in replica.probes].count("/rerank") == 1


@both_ways
def test_an_unknown_server_cannot_ignore_echo(gateway, stream):
    answer = ask(gateway, "completions", "generic", stream, prompt=["a: ", "b: "], echo=True, n=2)
    assert answer.texts == ["a: Hello world"] * 2 + ["b: Hello world"] * 2
    for model in ("generic", "llama"):
        refusal = ask(gateway, "completions", model, stream, prompt=[1, 2], echo=True, logprobs=1)
        assert refusal.param == "echo"
        assert "drop_params" not in refusal.error


def test_a_prompts_logprobs_pass(gateway, replicas):
    logprobs = {"tokens": ["a", "b"], "token_logprobs": [None, -1.0]}
    choice = {"text": "ab", "logprobs": logprobs, "finish_reason": "length"}
    replicas["generic"].script(Response(200, {"choices": [choice]}))
    answer = ask(gateway, "completions", "generic", prompt="a", echo=True, logprobs=0)
    assert answer.only.logprobs[0]["token_logprobs"] == [None, -1.0]


def test_a_logprob_without_its_token_is_named_by_its_id(gateway, replicas):
    logprobs = {"content": [{"id": 7, "logprob": -1.0}]}
    choice = {"message": {"content": "a"}, "logprobs": logprobs, "finish_reason": "stop"}
    replicas["generic"].script(Response(200, {"choices": [choice]}))
    [given] = ask(gateway, "chat", "generic", logprobs=True).only.logprobs
    assert given["content"][0]["token"] == "token_id:7"


@both_ways
def test_half_a_call_is_never_reported_as_whole(gateway, replicas, stream):
    replicas["vllm"].always(Call("find", '{"text": "fo'))
    assert "not whole" in ask(gateway, "chat", "vllm", stream, tools=TOOLS).error
    assert ask(gateway, "chat", "vllm", stream, tools=TOOLS, max_tokens=1).outcome[1] == "length"


def test_pieces_of_a_call_that_are_counted_as_calls_are_joined(gateway, replicas):
    def chunk(reason=None, **call):
        choice = {"delta": {"tool_calls": [call] if call else []}, "finish_reason": reason}
        return Raw(f"data: {json.dumps({'choices': [choice]})}\n\n".encode())

    replicas["generic"].script(
        chunk(index=0, id="a", function={"name": "find", "arguments": '{"x":'}),
        chunk(index=1, function={"arguments": "1}"}),
        chunk(index=2, id="b", function={"name": "find", "arguments": '{"x":'}),
        chunk(index=3, id="b", function={"arguments": "2}"}),
        chunk("tool_calls"),
        END,
    )
    calls = ask(gateway, "chat", "generic", True, tools=TOOLS).only.calls
    assert [call["arguments"] for call in calls] == ['{"x":1}', '{"x":2}']
