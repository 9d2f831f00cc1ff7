import json

import pytest

from gateway.config.models import ModelConfig
from gateway.config.schema import Limits
from gateway.core.capabilities import ServedTemplate
from gateway.models.files import ModelFilesError, load_model_files
from tests.chat.templates import TOOL, looping, render, user
from tests.support.tokenizer import (
    BOS,
    CHATML,
    SPECIAL_IDS,
    TURN_END,
    TURN_START,
    tokenizer_json,
    write_tokenizer,
)

SETTINGS = "tokenizer_config.json"
SERVED = ServedTemplate("served {{ bos_token }}", "<served>", "</served>")


def load(folder, files=None, *, served=None, **settings):
    """Writes `files` into `folder` first: text and bytes as they are, anything else as JSON."""
    for name, content in (files or {}).items():
        (folder / name).parent.mkdir(exist_ok=True)
        text = content if isinstance(content, str | bytes) else json.dumps(content)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    settings = {"backends": "127.0.0.1:1", "tokenizer": folder and str(folder), **settings}
    config = ModelConfig.model_validate(settings)
    return load_model_files(config, Limits(), served)


def test_a_whole_folder(tmp_path):
    pooling = {"pooling_mode_mean_tokens": True}
    extra = {"config.json": {"n_positions": 64}, "1_Pooling/config.json": pooling}
    files = load(write_tokenizer(tmp_path, adds_bos=True), extra)
    assert render(files.template) == "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n"
    assert files.tokenizer.count("hi") == 2
    assert (files.bos_token, files.adds_bos) == (BOS, True)
    assert (files.context_length, files.pooling) == (64, pooling)


def test_the_tokenizers_config_is_enough_for_a_template(tmp_path):
    files = load(write_tokenizer(tmp_path, with_vocabulary=False))
    assert (files.tokenizer, files.context_length, files.adds_bos) == (None, None, False)
    assert files.end_tokens == (TURN_END,)
    assert render(files.template, user(TURN_END)).count(TURN_END) == 1


def test_no_template_is_made_up(tmp_path):
    assert load(write_tokenizer(tmp_path, template=None)).template is None
    assert load(None).template is None


def test_each_source_of_a_template_overrides_the_one_before(tmp_path):
    def rendered(files, **settings):
        return render(load(tmp_path, files, served=SERVED, **settings).template)

    assert render(load(None, served=SERVED).template) == "served <served>"
    assert rendered({SETTINGS: {"bos_token": BOS}}) == "served <s>"
    assert rendered({SETTINGS: {"chat_template": "field"}}) == "field"
    assert rendered({"chat_template.json": {"chat_template": "processor"}}) == "processor"
    assert rendered({"chat_template.jinja": b"\xef\xbb\xbffile"}) == "file"
    assert rendered({"own.jinja": "own"}, chat_template=str(tmp_path / "own.jinja")) == "own"


@pytest.mark.parametrize(
    "files",
    [
        {"chat_template.jinja": "plain", "additional_chat_templates/tool_use.jinja": "tools"},
        {SETTINGS: {"chat_template": {"default": "plain", "tool_use": "tools"}}},
        {SETTINGS: {"chat_template": "tools"}, "chat_template.json": {"chat_template": "plain"}},
        {
            SETTINGS: {
                "chat_template": [
                    {"name": "default", "template": "plain"},
                    {"name": "tool_use", "template": "tools"},
                ]
            }
        },
    ],
)
def test_named_templates(tmp_path, files):
    template = load(tmp_path, files).template
    assert [render(template), render(template, tools=[TOOL])] == ["plain", "tools"]


@pytest.mark.parametrize(
    ("settings", "older", "expected"),
    [
        ({"bos_token": "A"}, {}, "A"),
        ({"bos_token": {"content": "A", "lstrip": False}}, {}, "A"),
        ({"bos_token": None}, {}, "undefined"),
        ({"bos_token": "A"}, {"bos_token": "B"}, "B"),
        ({"bos_token": "A", "added_tokens_decoder": {}}, {"bos_token": "B"}, "A"),
        ({"extra_special_tokens": {"image_token": "I"}}, {}, "undefinedI"),
    ],
)
def test_special_tokens_in_every_form(tmp_path, settings, older, expected):
    source = "{{ bos_token | default('undefined') }}{{ image_token }}"
    files = {SETTINGS: settings, "special_tokens_map.json": older, "chat_template.jinja": source}
    assert render(load(tmp_path, files).template) == expected


def test_end_tokens_come_from_both_configs_and_the_template(tmp_path):
    files = {
        "tokenizer.json": tokenizer_json(),
        SETTINGS: {"eos_token": BOS, "chat_template": CHATML},
        "generation_config.json": {"eos_token_id": [SPECIAL_IDS[TURN_START], SPECIAL_IDS[BOS]]},
        "config.json": {"eos_token_id": 10},
    }
    loaded = load(tmp_path, files)
    assert loaded.end_tokens == (BOS, TURN_END, TURN_START)
    assert loaded.end_token_ids == tuple(SPECIAL_IDS[token] for token in loaded.end_tokens)


def test_end_tokens_without_a_vocabulary_or_a_generation_config(tmp_path):
    listed = {"7": {"content": "<|end|>", "special": True}, "8": {"content": "<|eom|>"}}
    files = {
        SETTINGS: {"added_tokens_decoder": listed, "chat_template": looping()},
        "config.json": {"text_config": {"eos_token_id": [8, 9, -1, None]}},
    }
    loaded = load(tmp_path, files)
    assert (loaded.end_tokens, loaded.end_token_ids) == (("<|end|>", "<|eom|>"), (7, 8, 9))


def positions(**more):
    return {"max_position_embeddings": 1000, **more}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (positions(seq_length=500), 500),
        (positions(model_max_length=2000), 2000),
        ({"text_config": positions()}, 1000),
        (positions(rope_scaling={"type": "linear", "factor": 4}), 4000),
        (positions(rope_scaling={"rope_type": "llama3", "factor": 8}), 1000),
        (positions(rope_parameters={"full": {"rope_type": "linear", "factor": 2}}), 2000),
        (positions(position_embedding_type="absolute"), 998),
        ({"max_position_embeddings": "long"}, None),
    ],
)
def test_the_context_length(tmp_path, config, expected):
    files = {"config.json": config, SETTINGS: {"model_max_length": 998}}
    assert load(tmp_path, files).context_length == expected


def test_the_digest_follows_whatever_shapes_a_prompt(tmp_path):
    write_tokenizer(tmp_path)
    own = {"chat_template": str(tmp_path / "own.jinja")}
    assert load(tmp_path).digest == load(tmp_path, {"README.md": "Unread."}).digest
    variants = [
        load(tmp_path),
        load(tmp_path, control_tokens="allow"),
        load(tmp_path, {"own.jinja": "one"}, **own),
        load(tmp_path, {"own.jinja": "two"}, **own),
        load(tmp_path, {"generation_config.json": {"eos_token_id": 1}}),
    ]
    assert len({files.digest for files in variants}) == len(variants)


def test_a_reload_keeps_the_tokenizer_until_its_file_changes(tmp_path):
    first = load(write_tokenizer(tmp_path))
    assert load(tmp_path, {"config.json": {}}).tokenizer is first.tokenizer
    assert load(write_tokenizer(tmp_path, adds_bos=True)).adds_bos


@pytest.mark.parametrize(
    ("files", "problem"),
    [
        ({}, "has no tokenizer.json"),
        ({SETTINGS: "{"}, "tokenizer_config.json of .* is not valid JSON"),
        ({"config.json": []}, "config.json of .* is not a JSON object"),
        ({"tokenizer.json": {}}, "tokenizer.json of .* cannot be loaded"),
        ({"tokenizer.json": b"\xff"}, "tokenizer.json of .* cannot be loaded"),
        ({"chat_template.jinja": b"\xff"}, "is not UTF-8"),
        ({"chat_template.jinja": "a\n{% if %}"}, "not a usable chat template: line 2"),
        ({"chat_template.jinja": "{{ 1 | unheard_of }}"}, "No filter named 'unheard_of'"),
        ({SETTINGS: {"chat_template": 1}}, "must be a string or a list"),
        ({SETTINGS: {"chat_template": [{"name": "default"}]}}, "must be a string or a list"),
    ],
)
def test_a_bad_file_is_named(tmp_path, files, problem):
    with pytest.raises(ModelFilesError, match=f"^tokenizer: .*{problem}"):
        load(tmp_path, files)


def test_a_bad_path_names_its_setting(tmp_path):
    with pytest.raises(ModelFilesError, match=r"^tokenizer: .* is not a folder"):
        load(tmp_path / "missing")
    own = tmp_path / "own.jinja"
    with pytest.raises(ModelFilesError, match=r"^chat_template: .* cannot be read"):
        load(None, chat_template=str(own))
    own.write_text("\n")
    with pytest.raises(ModelFilesError, match=r"^chat_template: .* is empty"):
        load(None, chat_template=str(own))
