"""`/tokenize`, `/detokenize` and Anthropic's count, by the model's files or by a replica."""

import anthropic
import pytest

from tests.support.replicas import (
    Generic,
    LlamaCpp,
    Ollama,
    SGLang,
    TritonVllm,
    Vllm,
    chatml,
    tokenize,
)
from tests.support.tokenizer import BOS, CHATML, SPECIAL_IDS, TURN_END

HI = [{"role": "user", "content": "hï"}]
BRIEF = [{"role": "system", "content": "Be brief."}, *HI]
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
TOOL = {"name": "look", "description": "Looks.", "input_schema": {"type": "object"}}


def text_of(tokens):
    names = {number: name.encode() for name, number in SPECIAL_IDS.items()}
    return b"".join(names.get(token) or bytes([token]) for token in tokens).decode()


def lending_vllm():
    vllm = Vllm(adapters=["legal"])
    vllm.route("POST", "/detokenize", lambda r: {"prompt": text_of(r.json["tokens"])})
    return vllm


def lending_llama():
    llama = LlamaCpp()
    llama.route("POST", "/apply-template", lambda r: {"prompt": chatml(r.json["messages"])})
    llama.route("POST", "/detokenize", lambda r: {"content": text_of(r.json["tokens"])})
    return llama


def lending_sglang():
    def tokens(request):
        [ids] = sglang.prompts(request.json, "messages" in request.json)
        return {"tokens": ids, "count": len(ids), "max_model_len": 10**9}

    def text(request):
        skips = request.json.get("skip_special_tokens", True)
        return {"text": text_of([t for t in request.json["tokens"] if t < 256 or not skips])}

    sglang = SGLang()
    sglang.route("POST", "/v1/tokenize", tokens)
    sglang.route("POST", "/v1/detokenize", text)
    return sglang


@pytest.fixture(scope="module")
def replicas(module_stage):
    odd = Generic()
    odd.route("POST", "/tokenize", lambda _: {"tokens": []})
    servers = {
        "vllm": lending_vllm(),
        "llama": lending_llama(),
        "sglang": lending_sglang(),
        "bare": Vllm(has_template=False),
        "triton": TritonVllm(adds_bos=True),
        "ollama": Ollama(),
        "generic": Generic(),
        "odd": odd,
    }
    return {name: module_stage.start(server) for name, server in servers.items()}


@pytest.fixture(scope="module")
def gateway(module_stage, replicas):
    models = {name: {"backends": [replica.url]} for name, replica in replicas.items()}
    files = module_stage.tokenizer
    brief = {"system_prompt": "Be brief."}
    greets = "{{ greeting }}" + CHATML
    models |= {
        "local": models["triton"] | {"tokenizer": files(adds_bos=True), "context_length": 4096},
        "prints-bos": models["triton"]
        | {"tokenizer": files(adds_bos=True, template="{{ bos_token }}" + CHATML), **brief}
        | {"tool_format": "prompt"},
        "greeting": models["triton"]
        | {"tokenizer": files(adds_bos=True, template=greets)}
        | {"defaults": {"chat_template_kwargs": {"greeting": "Good day"}}},
        "vllm-local": models["vllm"] | {"tokenizer": files(adds_bos=True)},
        "vllm-brief": models["vllm"] | brief,
        "template-only": models["bare"] | {"tokenizer": files(with_vocabulary=False)},
        "no-vocabulary": models["triton"] | {"tokenizer": files(with_vocabulary=False)},
        "mixed": {"backends": [replicas[name].url for name in ("generic", "ollama", "vllm")]},
    }
    return module_stage.gateway({"models": models})


@pytest.fixture(scope="module")
def claude(gateway):
    with anthropic.Anthropic(base_url=gateway.url, api_key="none", max_retries=0) as client:
        yield client


def post(gateway, path, model, **body):
    return gateway.http.post(path, json={"model": model, **body})


def test_a_prompt_is_tokenised_with_the_models_own_files(gateway):
    assert post(gateway, "/tokenize", "local", prompt="a b", return_token_strs=True).json() == {
        "count": 4,
        "max_model_len": 4096,
        "tokens": tokenize(BOS + "a b"),
        "token_strs": [BOS, "a", "Ġ", "b"],
    }
    plain = post(gateway, "/tokenize", "local", prompt="a", add_special_tokens=False).json()
    assert (plain["tokens"], plain["token_strs"]) == ([97], None)


@pytest.mark.parametrize(
    ("model", "text"),
    [
        ("local", BOS + chatml(HI)),
        ("prints-bos", BOS + chatml(BRIEF)),
        ("greeting", BOS + "Good day" + chatml(HI)),
        ("vllm-local", chatml(HI)),
        ("vllm", chatml(HI)),
        ("legal", chatml(HI)),
        ("vllm-brief", chatml(BRIEF)),
        ("llama", chatml(HI)),
        ("sglang", chatml(HI)),
        ("template-only", chatml(HI)),
    ],
)
def test_a_conversation_has_the_tokens_that_generating_from_it_takes(gateway, claude, model, text):
    assert post(gateway, "/tokenize", model, messages=HI).json()["tokens"] == tokenize(text)
    counted = claude.messages.count_tokens(model=model, messages=HI).input_tokens
    used = claude.messages.create(model=model, messages=HI, max_tokens=5).usage.input_tokens
    assert counted == used == len(tokenize(text))


def test_tools_and_the_system_prompt_are_counted(claude):
    request = {"model": "prints-bos", "messages": HI, "system": "Be thorough.", "tools": [TOOL]}
    counted = claude.beta.messages.count_tokens(**request).input_tokens
    assert counted == claude.messages.create(**request, max_tokens=5).usage.input_tokens
    assert counted > len(tokenize(chatml(BRIEF))) + len(str(TOOL))


def test_vllm_is_given_what_its_chat_route_would_give_the_template(gateway, replicas):
    post(gateway, "/tokenize", "vllm", messages=HI, reasoning_effort="none")
    [sent] = [probe for probe in replicas["vllm"].probes if probe.path == "/tokenize"]
    variables = {"reasoning_effort": "none", "enable_thinking": False}
    assert sent.json == {"model": "smol", "messages": HI, "chat_template_kwargs": variables}


@pytest.mark.parametrize("model", ["local", "vllm", "llama", "sglang", "mixed"])
def test_text_comes_back_from_its_tokens(gateway, model):
    text = f"hé{TURN_END}"
    for _ in range(3):
        found = post(gateway, "/tokenize", model, prompt=text, add_special_tokens=False).json()
        assert (found["tokens"], found["count"]) == (tokenize(text), 4)
        assert post(gateway, "/detokenize", model, tokens=found["tokens"]).json() == {
            "prompt": text
        }


@pytest.mark.parametrize("model", ["triton", "no-vocabulary", "ollama", "generic", "odd", "bare"])
def test_without_a_tokenizer_no_count_is_invented(claude, model):
    with pytest.raises(anthropic.BadRequestError, match="`tokenizer`") as caught:
        claude.messages.count_tokens(model=model, messages=HI)
    assert caught.value.body["type"] == "error"


def test_only_vllm_counts_images(claude, replicas):
    messages = [{"role": "user", "content": [IMAGE]}]
    for model in ("local", "llama"):
        with pytest.raises(anthropic.BadRequestError, match="images"):
            claude.messages.count_tokens(model=model, messages=messages)
    asked = claude.messages.with_raw_response.count_tokens(model="vllm-local", messages=messages)
    assert "x-gateway-backend" in asked.headers
    [sent] = [probe for probe in replicas["vllm"].probes if probe.path == "/tokenize"]
    assert sent.json["messages"][0]["content"][0]["type"] == "image_url"


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/tokenize", {}, "'prompt' or 'messages'"),
        ("/tokenize", {"prompt": "a", "messages": HI}, "'prompt' or 'messages'"),
        ("/tokenize", {"prompt": ["a"]}, "'prompt'"),
        ("/tokenize", {"messages": []}, "'messages'"),
        ("/tokenize", {"messages": HI, "chat_template": "x"}, "'chat_template'"),
        ("/detokenize", {}, "'tokens' is required"),
        ("/detokenize", {"tokens": [-1]}, "'tokens[0]'"),
        ("/detokenize", {"tokens": [97, 9999]}, "9999 is not in the model's vocabulary"),
    ],
)
def test_a_bad_request_names_its_cause(gateway, path, body, cause):
    response = post(gateway, path, "local", **body)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


def test_the_model_may_be_left_out_where_there_is_one(stage, replicas):
    gateway = stage.gateway({"models": {"only": {"backends": [replicas["vllm"].url]}}})
    assert gateway.http.post("/tokenize", json={"prompt": "hi"}).json()["count"] == 2
