"""What Triton's three dialects are sent, and how their answers are read."""

import json

import pytest

from tests.end_to_end.translation.models import TRITON, prompt, served_by
from tests.support.answers import ask, user
from tests.support.process import wait_for
from tests.support.replicas import (
    CUT,
    END,
    HANG,
    Fail,
    Finish,
    Response,
    TritonEnsemble,
    TritonVllm,
)

OLD = {
    "without": ["seed", "min_tokens"],
    "inputs": {"random_seed": "UINT64", "min_length": "INT32"},
}
REPORTS = ["return_finish_reason", "return_num_input_tokens", "return_num_output_tokens"]
SEEING = (
    "{% for m in messages %}{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}{% endfor %}"
)
MODELS = TRITON | {
    "old-ensemble": served_by(lambda: TritonEnsemble(**OLD)),
    "old-vllm": served_by(lambda: TritonVllm(without=[*REPORTS, "return_logprobs"])),
    "vllm-25.08": served_by(lambda: TritonVllm(without=["embedding_request"])),
    "echoing": served_by(lambda: TritonEnsemble(without=["exclude_input_in_output"])),
    "deaf": served_by(lambda: TritonEnsemble(heeds_stop=False)),
    "cached": served_by(TritonVllm, cache={"mode": "always"}),
    "uncounted": served_by(TritonEnsemble, tokenizer=None),
    "dropping": served_by(TritonVllm, drop_params=["logit_bias"]),
    "seeing": served_by(TritonVllm, tokenizer={"template": SEEING}),
    "blind": served_by(TritonEnsemble, tokenizer={"template": SEEING}),
    "adapted": served_by(TritonVllm, defaults={"lora_name": "sql"}),
    "failing": served_by(TritonVllm),
}
STREAMING = ["triton-vllm", "ensemble", "bls", "llmapi"]
TENSORRT = ["ensemble", "llmapi"]


@pytest.mark.parametrize("model", TRITON)
def test_whatever_can_stream_does_since_only_then_triton_sees_a_client_leave(
    gateway, replicas, model
):
    ask(gateway, "chat", model, stream=False)
    assert replicas[model].last.path.endswith("_stream") == replicas[model].decoupled


def test_vllms_options_travel_in_one_string_without_nulls(gateway, replicas):
    given = {"stop": ["END", "\n\n"], "seed": None, "top_k": 3, "max_tokens": 9, "user": "u"}
    answer = ask(gateway, "completions", "triton-vllm", made_up=1, **given)

    sent = replicas["triton-vllm"].last.json
    assert json.loads(sent["sampling_parameters"]) == {
        "stop": ["END", "\n\n"],
        "top_k": 3,
        "max_tokens": 9,
    }
    assert sorted(answer.headers["x-gateway-dropped"].replace(" ", "").split(",")) == [
        "made_up",
        "user",
    ]


def test_input_names_come_from_the_metadata(gateway, replicas):
    ask(gateway, "chat", "old-ensemble", seed=-1, min_tokens=2, top_k=-1)
    inputs = replicas["old-ensemble"].last.inputs
    assert (inputs["random_seed"], inputs["min_length"], inputs["top_k"]) == (2**64 - 1, 2, 0)


def test_the_llm_api_model_gets_no_stop_strings_since_they_fail_it(gateway, replicas, stream):
    replicas["llmapi"].script("one E", "ND two")
    assert ask(gateway, "chat", "llmapi", stream, stop="END").outcome == ("one ", "stop")
    assert not [name for name in replicas["llmapi"].last.json if "stop" in name]


def test_vllm_gets_end_tokens_as_ids_alone(gateway, replicas):
    for given, sent in ((None, None), ("END", ["END"])):
        ask(gateway, "chat", "triton-vllm", stop=given)
        options = replicas["triton-vllm"].last.options
        assert (options.get("stop"), options["stop_token_ids"]) == (sent, [258])


@pytest.mark.parametrize(
    ("model", "key"), [("triton-vllm", "structured_outputs"), ("vllm-25.08", "guided_decoding")]
)
@pytest.mark.parametrize(
    ("given", "guide"),
    [
        ({"response_format": {"type": "json_object"}}, {"json_object": True}),
        ({"guided_choice": ["a", "b"]}, {"choice": ["a", "b"]}),
        ({"structured_outputs": {"regex": "a+"}}, {"regex": "a+"}),
    ],
)
def test_each_release_of_vllm_gets_its_own_guided_key(gateway, replicas, model, key, given, guide):
    replicas[model].script("{}" if "response_format" in given else "a")
    assert ask(gateway, "completions", model, **given).status == 200
    assert json.loads(replicas[model].last.options[key]) == guide
    assert ask(gateway, "completions", "old-vllm", **given).param == next(iter(given))


def test_values_that_vllm_would_refuse_without_a_reason(gateway, replicas):
    assert ask(gateway, "chat", "triton-vllm", top_p=0).status == 200
    assert replicas["triton-vllm"].last.options["top_k"] == 1
    assert ask(gateway, "chat", "triton-vllm", min_tokens=5, max_tokens=4).param == "min_tokens"


@pytest.mark.parametrize("model", TENSORRT)
@pytest.mark.parametrize(
    ("front", "given", "top_p", "top_k"),
    [
        ("chat", {}, 1, None),
        ("chat", {"temperature": 0.7}, 1, None),
        ("chat", {"temperature": 0.7, "top_p": 0.5}, 0.5, None),
        ("chat", {"temperature": 0}, None, None),
        ("chat", {"temperature": 0, "top_p": 0.9}, 0.9, 1),
        ("chat", {"top_p": 0, "top_k": 40}, None, 1),
        ("triton", {}, None, None),
        ("triton", {"temperature": 0.7}, 1, None),
    ],
)
def test_tensorrt_is_told_when_to_sample(gateway, replicas, model, front, given, top_p, top_k):
    ask(gateway, front, model, **given)
    got = replicas[model].last.options
    assert (got.get("top_p"), got.get("top_k")) == (top_p, top_k)


def test_the_ensemble_gets_a_new_seed_for_each_sample(gateway, replicas):
    ask(gateway, "chat", "ensemble", n=3)
    assert len({request.inputs["seed"] for request in replicas["ensemble"].requests}) == 3


@pytest.mark.parametrize("model", ["triton-vllm", *TENSORRT])
@pytest.mark.parametrize(
    "given", [{"logit_bias": {"5": 1}}, {"suffix": "x"}, {"prompt_embeds": "AA=="}]
)
def test_what_cannot_be_honoured_is_refused_by_name(gateway, replicas, model, given, stream):
    answer = ask(gateway, "completions", model, stream, **given)
    assert (answer.status, answer.param, replicas[model].requests) == (400, *given, [])


@pytest.mark.parametrize("model", TRITON)
def test_neutral_values_and_bookkeeping_are_never_refused(gateway, model, front):
    neutral = {"n": 1, "logit_bias": {}, "best_of": 1, "min_p": 0, "stop": "", "max_tokens": None}
    neutral |= {"user": "u", "store": False, "metadata": {"a": "b"}, "priority": 1, "echo": False}
    assert ask(gateway, front, model, **neutral).text == "Hello world"


def test_drop_params_turns_a_refusal_into_a_header(gateway):
    answer = ask(gateway, "chat", "dropping", logit_bias={"5": 1})
    assert (answer.text, answer.headers["x-gateway-dropped"]) == ("Hello world", "logit_bias")


@pytest.mark.parametrize("model", TRITON)
@pytest.mark.parametrize("text", ["4", "2+2=4"])
def test_the_prompt_is_neither_echoed_nor_blindly_cut_off(gateway, replicas, model, text, stream):
    replicas[model].script(text)
    assert ask(gateway, "completions", model, stream, prompt="2+2=").text == text


def test_an_echo_that_cannot_be_turned_off_is_an_error_that_names_the_setting(gateway, stream):
    answer = ask(gateway, "completions", "echoing", stream, prompt="<s>[INST] hi [/INST]")
    assert answer.status == 502
    assert "exclude_input_in_output" in answer.error


def test_an_echo_is_recognised_though_it_was_decoded_anew(gateway, replicas):
    replicas["ensemble-coupled"].script("<s><s> [INST] hi [/INST] Yo")
    answer = ask(gateway, "completions", "ensemble-coupled", prompt="<s>[INST] hi [/INST]")
    assert "exclude_input_in_output" in answer.error


def test_a_stop_that_the_model_misses_is_enforced_and_ends_its_work(
    gateway, replicas, front, stream
):
    replicas["deaf"].script("one E", "ND two", " three", HANG)
    assert ask(gateway, front, "deaf", stream, stop=["END"]).outcome == ("one ", "stop")
    wait_for(lambda: replicas["deaf"].last.disconnected)


def test_the_beginning_of_a_stop_is_delivered_if_the_text_ends_there(
    gateway, replicas, front, stream
):
    replicas["deaf"].script("one E")
    assert ask(gateway, front, "deaf", stream, stop=["END"]).outcome == ("one E", "stop")


@pytest.mark.parametrize("model", ["triton-vllm", "ensemble", "deaf"])
def test_the_stop_string_is_kept_on_request(gateway, replicas, model, stream):
    replicas[model].script("one E", "ND two")
    answer = ask(gateway, "chat", model, stream, stop="END", include_stop_str_in_output=True)
    assert answer.text == "one END"


@pytest.mark.parametrize("model", STREAMING)
def test_a_character_split_between_events_is_joined(gateway, replicas, front, model, stream):
    replicas[model].script(*(bytes([byte]) for byte in "x猫😀y".encode()))
    assert ask(gateway, front, model, stream).text == "x猫😀y"


def test_text_that_the_model_damaged_is_relayed_but_never_given_to_others(gateway, replicas):
    replicas["cached"].script("x", "\ufffd", "y")
    assert ask(gateway, "chat", "cached", stream=True).text == "x\ufffdy"
    assert ask(gateway, "chat", "cached", stream=False).text == "Hello world"
    counted = 'damaged_streams_total{model="cached"} 1'
    wait_for(lambda: counted in gateway.http.get("/metrics").text)


def test_a_backend_too_old_to_report_is_counted_here(gateway, replicas, stream):
    replicas["old-vllm"].script(*"abcdef")
    answer = ask(gateway, "completions", "old-vllm", stream, max_tokens=4)
    assert (answer.outcome, answer.usage) == (("abcd", "length"), (2, 4))
    assert ask(gateway, "completions", "old-vllm", logprobs=1).param == "logprobs"


def test_usage_is_left_out_where_nobody_counts(gateway, replicas, stream):
    replicas["uncounted"].script(*"abcdef")
    answer = ask(gateway, "completions", "uncounted", stream, max_tokens=4)
    assert (answer.outcome, answer.usage) == (("abcd", "length"), None)


def test_a_schema_becomes_each_dialects_own_guide(gateway, replicas):
    schema = {"type": "object", "required": ["a"]}
    wanted = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    models = ("triton-vllm", "ensemble", "llmapi")
    *_, refused = (ask(gateway, "chat", model, response_format=wanted) for model in models)

    assert json.loads(replicas["triton-vllm"].last.options["structured_outputs"]) == {
        "json": schema
    }
    assert json.loads(replicas["ensemble"].last.inputs["guided_decoding_guide"]) == schema
    assert (refused.status, refused.param) == (400, "response_format")


def test_images_go_only_as_data_and_only_to_vllm(gateway, replicas):
    def look(model, url):
        parts = [{"type": "text", "text": "See"}, {"type": "image_url", "image_url": {"url": url}}]
        return ask(gateway, "chat", model, messages=[user(parts)])

    assert look("blind", "data:image/png;base64,AAAA").status == 400
    assert look("seeing", f"{replicas['seeing'].url}/cat.png").status == 400
    assert look("seeing", "data:image/png;base64,AAAA").text == "Hello world"
    [request] = replicas["seeing"].requests
    assert (prompt(request), request.inputs["image"]) == ("See<image>", ["AAAA"])


def test_a_models_defaults_can_choose_an_adapter(gateway, replicas, front):
    ask(gateway, front, "adapted")
    assert replicas["adapted"].last.options["lora_name"] == "sql"


def test_the_prompt_is_sent_as_it_is(gateway, replicas):
    text = ' \x00"é"\n😀 '
    ask(gateway, "triton", "ensemble", prompt=text)
    assert prompt(replicas["ensemble"].last) == text


@pytest.mark.parametrize(
    ("steps", "status"),
    [
        ([Fail("CUDA out of memory")], 502),
        ([Fail("CUDA out of memory", 200)], 502),
        ([Response(200, {"error": "exactly 1 response"})], 502),
        ([END], 502),
        ([CUT, "unused"], 502),
        ([Finish("abort")], 502),
        ([Fail("temperature must be non-negative")], 400),
        ([Fail("Unable to parse 'data'", 500)], 400),
        ([Fail("Prompt length (9) exceeds maximum input length (8)")], 400),
        ([Fail("Exceeds maximum queue size")], 429),
    ],
)
def test_a_failure_before_the_first_token_is_a_status(gateway, replicas, steps, status, stream):
    replicas["failing"].always(*steps)
    assert ask(gateway, "chat", "failing", stream).status == status
    replicas["failing"].reset()
    wait_for(lambda: ask(gateway, "chat", "failing").status == 200)


@pytest.mark.parametrize("ending", [Fail("CUDA error"), CUT], ids=["error event", "cut"])
def test_a_failure_later_is_never_taken_for_the_end(gateway, replicas, front, ending, stream):
    replicas["failing"].script("par", ending)
    answer = ask(gateway, front, "failing", stream)

    assert answer.status == (200 if stream else 502)
    assert answer.error
    assert [(c.text, c.finish_reason) for c in answer.choices.values()] == [("par", None)] * stream
    wait_for(lambda: ask(gateway, "chat", "failing").status == 200)
