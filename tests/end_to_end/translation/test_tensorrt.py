"""TensorRT-LLM's stock repository: in token ids where that is safe, and in right text where not."""

import pytest

from tests.end_to_end.translation.models import served_by
from tests.support.answers import ask, question, user
from tests.support.pending import send
from tests.support.process import wait_for
from tests.support.replicas import CUT, HANG, TritonTensorRT, chatml, tokenize
from tests.support.replicas.tensorrt import BLS, CORE, words_in
from tests.support.tokenizer import BOS, CHATML, SPECIAL_IDS, TURN_END, sentencepiece_json

BOS_ID, END_ID = SPECIAL_IDS[BOS], SPECIAL_IDS[TURN_END]
TEXT = "The quick 猫😀 fox"
OFF = {"token_ids": False}
ANY_JSON = {"name": "any", "schema": {}}


def llama(server=None, **settings):
    """A model with Llama 2's kind of tokenizer, whose template prints the BOS."""
    vocabulary = sentencepiece_json()
    files = {"vocabulary": vocabulary, "template": "{{ bos_token }}" + CHATML}
    settings = {"tokenizer": files, "model": "ensemble"} | settings
    return served_by(lambda: TritonTensorRT(vocabulary, **server or {}), **settings)


MODELS = {
    "ensemble": llama(),
    "bls": llama(model=BLS),
    "core": llama(model=CORE),
    "whole": llama({"decoupled": False}),
    "old-core": llama({"decoupled": False, "without": ["exclude_input_in_output"]}),
    "no-bos": llama({"settings": {"add_special_tokens": "false"}}),
    "guided": llama({"settings": {"guided_decoding_backend": "xgrammar"}}),
    "off": llama(triton=OFF),
    "off-no-bos": llama({"settings": {"add_special_tokens": "false"}}, triton=OFF),
    "off-bls": llama({"settings": {"accumulate_tokens": "true"}}, model=BLS, triton=OFF),
    "guarded": llama({"extra_steps": ["guard"]}),
    "censored": llama({"rewrite": lambda text: text.replace("Hi", "**")}),
    "multimodal": llama({"settings": {"multimodal_model_path": "/vision"}}),
    "other-tokenizer": llama(tokenizer={}),
    "no-vocabulary": llama(tokenizer={"with_vocabulary": False}),
    "core-alone": llama(model=CORE, tokenizer=None),
    "bytes": served_by(TritonTensorRT, model="ensemble", triton=OFF, cache={"mode": "always"}),
    "pair": served_by(
        lambda: [TritonTensorRT(sentencepiece_json()) for _ in range(2)],
        tokenizer={"vocabulary": sentencepiece_json()},
        model="ensemble",
    ),
    "stripping-pair": served_by(
        lambda: [
            TritonTensorRT(sentencepiece_json(), {"accumulate_tokens": "true"}) for _ in range(2)
        ],
        model=BLS,
    ),
}
IN_IDS = ["ensemble", "bls", "core", "whole", "old-core", "no-bos"]
IN_TEXT = ["off", "guarded", "censored", "multimodal", "other-tokenizer", "no-vocabulary"]


@pytest.mark.parametrize("model", IN_IDS)
def test_ids_give_right_text_one_bos_and_exact_counts(gateway, replicas, model, stream):
    replicas[model].script(TEXT)
    answer = ask(gateway, "chat", model, stream)

    [request] = replicas[model].requests
    [prompt] = request.prompts
    assert (request.model, prompt[0], prompt.count(BOS_ID)) == (CORE, BOS_ID, 1)
    assert request.inputs["end_id"] == END_ID
    assert answer.summary == (TEXT, "stop", (len(prompt), 11))


def test_ids_are_streamed_as_they_come(gateway, replicas):
    replicas["ensemble"].script("The quick", HANG)
    path, body = question("chat", "ensemble", stream=True)
    with gateway.http.stream("POST", path, json=body) as response:
        assert any(" quick" in line for line in response.iter_lines())
    wait_for(lambda: replicas["ensemble"].last.disconnected)


@pytest.mark.parametrize("model", [*IN_TEXT, "off-bls"])
def test_unknown_steps_are_not_bypassed_and_the_text_is_still_right(
    gateway, replicas, model, stream
):
    replicas[model].script(TEXT)
    assert ask(gateway, "chat", model, stream).outcome == (TEXT, "stop")
    [request] = replicas[model].requests
    assert request.model != CORE


def test_the_bos_stays_in_the_text_where_preprocessing_adds_none(gateway, replicas):
    for model in ("off", "off-no-bos"):
        ask(gateway, "chat", model)
        assert replicas[model].last.prompts[0].count(BOS_ID) == 1


def test_a_raw_prompt_gets_a_bos_as_it_would_from_the_ensemble(gateway, replicas):
    def bos_count(model, **options):
        ask(gateway, "completions", model, **options)
        return replicas[model].last.prompts[0].count(BOS_ID)

    assert (bos_count("ensemble"), bos_count("no-bos")) == (1, 0)
    assert bos_count("ensemble", add_special_tokens=False) == 0


def test_text_that_continues_keeps_its_first_space(gateway, replicas, stream):
    replicas["ensemble"].always("brown fox")
    assert ask(gateway, "completions", "ensemble", stream, "The quick").text == " brown fox"
    prefill = [user("Hi"), {"role": "assistant", "content": "The quick"}]
    options = {"messages": prefill, "continue_final_message": True}
    assert ask(gateway, "chat", "ensemble", stream, **options).text == " brown fox"


def test_the_answer_to_a_truncated_chat_begins_without_a_space(gateway, replicas):
    replicas["ensemble"].script("The fox")
    assert ask(gateway, "chat", "ensemble", truncate_prompt_tokens=12).text == "The fox"
    assert len(replicas["ensemble"].last.prompts[0]) == 12


def test_a_stream_is_resumed_in_the_middle_of_a_character(gateway, pools):
    quick, cat = 261, "猫".encode()

    def steps(request):
        return [*cat, "fox"] if request.prompts[0][-1] == quick else ["The quick", cat[0], CUT]

    for replica in pools["pair"]:
        replica.always(steps)
    assert ask(gateway, "chat", "pair", stream=True).outcome == ("The quick猫 fox", "stop")


def test_a_stream_is_not_resumed_where_a_space_would_be_lost(gateway, pools):
    for replica in pools["stripping-pair"]:
        replica.script("The", CUT)
    answer = ask(gateway, "chat", "stripping-pair", stream=True)
    assert (answer.choices[0].text, bool(answer.error)) == ("The", True)


@pytest.mark.parametrize("model", ["ensemble", "whole"])
def test_limits_and_stops(gateway, replicas, model, front, stream):
    def outcome(*steps, **options):
        replicas[model].script(*steps)
        text, reason = ask(gateway, front, model, stream, **options).outcome
        return text.lstrip(), reason

    assert outcome("The quick brown fox", max_tokens=2) == ("The quick", "length")
    assert outcome("The quick brown fox", stop=["own f"]) == ("The quick br", "stop")
    assert outcome("The", BOS_ID, "fox", stop=[BOS]) == ("The", "stop")
    assert outcome("The", 33, "fox", stop_token_ids=[33]) == ("The", "stop")
    assert outcome("The", END_ID, "fox", ignore_eos=True) == ("The fox", "stop")


@pytest.mark.parametrize(("end_id", "text"), [(-1, "The fox! end"), (33, "The fox")])
def test_a_triton_clients_end_id_replaces_the_models(gateway, replicas, end_id, text):
    replicas["ensemble"].script("The", END_ID, "fox", 33, "end")
    assert ask(gateway, "triton", "ensemble", end_id=end_id).text.lstrip() == text


def test_special_tokens_are_shown_only_on_request(gateway, replicas):
    replicas["ensemble"].always("The", BOS_ID, "fox")
    assert ask(gateway, "chat", "ensemble").text == "The fox"
    assert ask(gateway, "chat", "ensemble", skip_special_tokens=False).text == "The<s> fox"


def test_options_have_the_cores_names(gateway, replicas):
    given = {"top_k": 5, "top_p": 0.5, "length_penalty": 2, "max_tokens": 7, "bad_words": ["fox"]}
    answer = ask(gateway, "chat", "ensemble", input_lengths=1, **given)

    request = replicas["ensemble"].last
    names = ("runtime_top_k", "runtime_top_p", "len_penalty", "request_output_len")
    assert [request.inputs[name] for name in names] == [5, 0.5, 2, 7]
    assert {tuple(ids) for ids in words_in(request.inputs["bad_words_list"])} == {(263,)}
    assert request.inputs["input_lengths"] == len(request.prompts[0])
    assert request.json.keys() == request.inputs.keys(), "Triton ignores a misspelt input"
    assert answer.headers["x-gateway-dropped"] == "input_lengths"


def test_an_input_that_only_preprocessing_reads_goes_to_the_ensemble(gateway, replicas):
    ask(gateway, "triton", "ensemble", embedding_bias_words="fox")
    assert replicas["ensemble"].last.inputs["embedding_bias_words"] == "fox"


def test_a_prompt_of_ids_is_sent_as_it_is_unless_one_is_unknown(gateway, replicas):
    ask(gateway, "completions", "ensemble", prompt=[7, 8, 260])
    assert replicas["ensemble"].last.prompts == [[7, 8, 260]]
    assert "9999" in ask(gateway, "completions", "ensemble", prompt=[7, 9999]).error


def test_a_prompt_of_ids_goes_as_text_only_if_that_gives_the_same_ids(gateway, replicas):
    ask(gateway, "completions", "off", prompt=[[BOS_ID, 260, 263]])
    assert replicas["off"].last.prompts == [[BOS_ID, 260, 263]]
    without_bos, spelt_out = [260, 263], [BOS_ID, 259, *b"fox"]
    for ids in (without_bos, spelt_out):
        refused = ask(gateway, "completions", "off", prompt=ids)
        assert (refused.status, refused.param) == (400, "prompt")


def test_the_core_needs_a_tokenizer(gateway):
    assert "`tokenizer`" in ask(gateway, "completions", "core-alone").error


@pytest.mark.parametrize(
    ("given", "kind", "guide"),
    [
        ({"response_format": {"type": "json_object"}}, "json", None),
        ({"response_format": {"type": "json_schema", "json_schema": ANY_JSON}}, "json", None),
        ({"structured_outputs": {"json": {}}}, "json", None),
        ({"guided_json": {"type": "object"}}, "json_schema", '{"type":"object"}'),
        ({"structured_outputs": {"regex": "a+"}}, "regex", "a+"),
        ({"guided_choice": ["a.b", "c"]}, "regex", r"a\.b|c"),
    ],
)
def test_guided_decoding_needs_its_backend(gateway, replicas, given, kind, guide):
    ask(gateway, "chat", "guided", **given)
    inputs = replicas["guided"].last.inputs
    assert (inputs["guided_decoding_guide_type"], inputs.get("guided_decoding_guide")) == (
        kind,
        guide,
    )
    for model in ("ensemble", "off"):
        refused = ask(gateway, "chat", model, **given)
        assert (refused.status, refused.param, replicas[model].requests) == (400, *given, [])
        assert "guided_decoding_backend" in refused.error


def test_a_step_that_is_reloaded_with_other_settings_is_noticed(stage):
    replica = stage.start(TritonTensorRT())
    replica.always("{}")
    model = {"backends": [replica.url], "tokenizer": stage.tokenizer()}
    gateway = stage.gateway({"models": {"ensemble": model | {"health": {"interval": "0.1s"}}}})
    json_mode = {"response_format": {"type": "json_object"}}
    assert ask(gateway, "chat", "ensemble", **json_mode).status == 400

    replica.settings["guided_decoding_backend"] = "xgrammar"
    wait_for(lambda: ask(gateway, "chat", "ensemble", **json_mode).status == 200)


@pytest.mark.parametrize("model", ["off", "whole", "bytes"])
def test_work_that_outlives_its_connection_is_stopped_by_id(gateway, replicas, model):
    replica = replicas[model]
    assert ask(gateway, "chat", model, prompt="One").status == 200
    replica.script(HANG)
    pending = send(gateway, model, stream=True, prompt="Two")
    wait_for(lambda: replica.in_flight)
    pending.leave()
    wait_for(lambda: replica.stops)
    assert replica.stops == [replica.last.json["id"]]


def test_a_stream_that_breaks_a_character_is_finished_from_the_whole_answer(gateway, replicas):
    replica = replicas["bytes"]
    replica.always("a猫b")
    answer = ask(gateway, "chat", "bytes", stream=True, prompt="Cat")

    streamed, whole = replica.requests
    assert answer.summary == ("a猫b", "stop", (len(tokenize(chatml([user("Cat")]))), 5))
    assert (streamed.inputs["stream"], whole.inputs["stream"]) == (True, False)
    assert streamed.inputs["seed"] == whole.inputs["seed"]
    assert ask(gateway, "chat", "bytes", prompt="Cat").headers["x-gateway-cache"] == "hit"


def test_a_whole_answer_that_begins_otherwise_is_not_joined_to_the_stream(gateway, replicas):
    replicas["bytes"].script("a猫b")
    replicas["bytes"].script("x猫y")
    answer = ask(gateway, "chat", "bytes", stream=True, prompt="Differs")
    assert (answer.choices[0].text, bool(answer.error)) == ("a", True)


def test_an_unloaded_ensemble_is_answered_neither_by_its_core_nor_by_another(stage):
    replica = stage.start(TritonTensorRT())
    model = {"backends": [replica.url], "tokenizer": stage.tokenizer()}
    model |= {"health": {"interval": "0.1s"}, "queue": {"timeout": "0.1s"}}
    gateway = stage.gateway({"models": {"ensemble": model}})
    assert ask(gateway, "chat", "ensemble").status == 200

    replica.unloaded = {"ensemble"}
    wait_for(lambda: "not loaded" in gateway.http.get("/admin/status").text)
    assert ask(gateway, "chat", "ensemble").status == 503
    replica.unloaded = set()
    wait_for(lambda: ask(gateway, "chat", "ensemble").status == 200)
