import json

import pytest

from gateway.backends.completions import CompletionsBackend
from gateway.chat.prompting import Prompter
from gateway.config.models import ModelConfig
from gateway.config.schema import Limits
from gateway.core.backend import BackendRequest
from gateway.core.capabilities import Capabilities
from gateway.core.errors import InvalidRequest
from gateway.models.files import load_model_files
from tests.chat.templates import TOOL, TURN, calling, looping, result, user
from tests.support.tokenizer import (
    BOS,
    CHATML,
    SPECIAL_IDS,
    TURN_END,
    tokenizer_json,
    write_tokenizer,
)

# Of these, only vLLM can be told not to add a BOS.
every_engine = pytest.mark.parametrize("engine", ["vllm", "llama.cpp", "sglang", "generic"])


def chat_prompt(fields=None, **settings):
    config = ModelConfig.model_validate({"backends": "127.0.0.1:1", **settings})
    files = load_model_files(config, Limits())
    prompter = Prompter(files, files.template, config.tool_format)
    return prompter.prompt({"messages": [user("hi")], **(fields or {})})


def seen_by_model(chat, engine, added):
    """The prompt, after a server whose tokenizer begins each text with `added`."""
    job = BackendRequest({"prompt": chat.text}, "chat", False, None)
    job.templating = chat.templating
    backend = CompletionsBackend(Capabilities(frozenset({"completions"}), engine, "m"))
    body = json.loads(backend.encode(job).request.body)
    switched_off = engine == "vllm" and body.get("add_special_tokens") is False
    return body["prompt"] if switched_off else added + body["prompt"]


@every_engine
@pytest.mark.parametrize("with_vocabulary", [True, False])
@pytest.mark.parametrize(
    ("start", "adds_bos"),
    [
        ("{{ bos_token }}", True),
        ("{{ bos_token }}", False),
        ("\n\n{{ bos_token }}", True),
        ("", True),
    ],
)
def test_the_model_sees_one_bos(tmp_path, engine, with_vocabulary, start, adds_bos):
    write_tokenizer(
        tmp_path, template=start + CHATML, adds_bos=adds_bos, with_vocabulary=with_vocabulary
    )
    seen = seen_by_model(chat_prompt(tokenizer=str(tmp_path)), engine, BOS if adds_bos else "")
    assert seen.lstrip().startswith(BOS + "<|im_start|>user\nhi")
    assert seen.count(BOS) == 1


@pytest.mark.parametrize("engine", ["vllm", "llama.cpp", "sglang"])
@pytest.mark.parametrize("start", [BOS, "{{ bos_token }}"])
def test_one_bos_with_nothing_but_a_template_file(tmp_path, engine, start):
    (tmp_path / "chat.jinja").write_text(start + CHATML)
    chat = chat_prompt(chat_template=str(tmp_path / "chat.jinja"))
    assert seen_by_model(chat, engine, BOS).count(BOS) == 1


@every_engine
def test_a_start_of_several_tokens_is_not_doubled(tmp_path, engine):
    source = tokenizer_json(adds_bos=True, special=(*SPECIAL_IDS, "<go>"))
    source["post_processor"]["special_tokens"][BOS] |= {"ids": [256, 259], "tokens": [BOS, "<go>"]}
    (tmp_path / "tokenizer.json").write_text(json.dumps(source))
    (tmp_path / "chat_template.jinja").write_text(BOS + "<go>" + CHATML)
    seen = seen_by_model(chat_prompt(tokenizer=str(tmp_path)), engine, BOS + "<go>")
    assert seen.startswith(BOS + "<go><|im_start|>")


def test_end_tokens_are_asked_for_unless_the_client_ignores_them(tmp_path):
    folder = str(write_tokenizer(tmp_path))
    assert chat_prompt(tokenizer=folder).templating.end_token_ids == (SPECIAL_IDS[TURN_END],)
    assert chat_prompt({"ignore_eos": True}, tokenizer=folder).templating.end_token_ids == ()


@pytest.mark.parametrize("tool_format", ["auto", "prompt"])
@pytest.mark.parametrize("more", [{}, {"tools": [TOOL]}, {"tools": [TOOL], "tool_choice": "none"}])
def test_a_tool_result_is_printed_or_refused(tmp_path, tool_format, more):
    known = "{% if m.role in ['system', 'user', 'assistant'] %}"
    write_tokenizer(tmp_path, template=looping(known + TURN + "{% endif %}"))
    fields = {"messages": [user("q"), calling("1"), result("1", "Sunny")], **more}
    settings = {"tokenizer": str(tmp_path), "tool_format": tool_format}
    if tool_format == "prompt" or more != {"tools": [TOOL]}:
        assert "Sunny" in chat_prompt(fields, **settings).text
    else:
        with pytest.raises(InvalidRequest, match="tool_format: prompt"):
            chat_prompt(fields, **settings)
