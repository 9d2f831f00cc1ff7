"""An agent's loop through the `openai` SDK, on a model that Triton serves as raw text."""

import json
from pathlib import Path

import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

pytestmark = pytest.mark.real

MODELS = ["vllm", "ensemble", "ensemble_unary", "llmapi"]
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Today's weather in a city.",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
    },
}
CALLS = (
    "Let me look.\n"
    '<tool_call>\n{"name": "weather", "arguments": {"city": "Zürich"}}\n</tool_call>\n'
    '<tool_call>\n{"name": "weather", "arguments": {"city": "東京"}}\n</tool_call>'
)
FORECASTS = {"Zürich": "rain", "東京": "sun"}


@pytest.fixture(scope="module")
def client(module_stage, triton_server, smol_tokenizer):
    model = {
        "backends": [triton_server.url],
        "tokenizer": smol_tokenizer,
        "chat_template": str(Path(__file__).with_name("hermes.jinja")),
    }
    url = module_stage.gateway({"models": dict.fromkeys(MODELS, model)}).url
    with openai.OpenAI(
        base_url=f"{url}/v1", api_key="none", max_retries=0, _strict_response_validation=True
    ) as client:
        yield client


def in_threes(text):
    """Tokens that cut through the markers and through characters."""
    data = text.encode()
    return [data[start : start + 3] for start in range(0, len(data), 3)]


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("model", MODELS)
def test_the_model_calls_two_tools_and_reads_their_results(client, triton, model, stream):
    messages = [{"role": "user", "content": "Where is it dry?"}]

    def take_turn():
        request = {"model": model, "messages": messages, "tools": [WEATHER]}
        if not stream:
            return client.chat.completions.create(**request)
        state = ChatCompletionStreamState()
        for chunk in client.chat.completions.create(**request, stream=True):
            state.handle_chunk(chunk)
        return state.get_final_completion()

    triton.say(*in_threes(CALLS))
    (first,) = take_turn().choices
    assert (first.finish_reason, first.message.content) == ("tool_calls", "Let me look.")
    assert len({call.id for call in first.message.tool_calls}) == 2

    messages.append(first.message)
    for call in first.message.tool_calls:
        assert call.function.name == "weather"
        forecast = FORECASTS[json.loads(call.function.arguments)["city"]]
        messages.append({"role": "tool", "tool_call_id": call.id, "content": forecast})
    triton.say(*in_threes("In 東京."))
    (second,) = take_turn().choices
    assert (second.finish_reason, second.message.content) == ("stop", "In 東京.")
    assert not second.message.tool_calls

    opening, continued = (request["inputs"]["text_input"] for request in triton.requests)
    assert f"<tools>\n{json.dumps(WEATHER)}\n</tools>" in opening
    # The model sees its own turn exactly as it wrote it, which keeps a prefix cache warm.
    assert continued == (
        f"{opening}{CALLS}<|im_end|>\n"
        "<|im_start|>tool\n<tool_response>\nrain\n</tool_response><|im_end|>\n"
        "<|im_start|>tool\n<tool_response>\nsun\n</tool_response><|im_end|>\n"
        "<|im_start|>assistant\n"
    )


def test_calls_are_required_of_a_model_without_guided_decoding(client, triton):
    triton.say(*in_threes(CALLS.partition("<tool_call>\n")[2]))
    other = {"type": "function", "function": {"name": "other"}}
    (choice,) = client.chat.completions.create(
        model="llmapi",
        messages=[{"role": "user", "content": "Where is it dry?"}],
        tools=[WEATHER, other],
        tool_choice="required",
    ).choices

    cities = [json.loads(call.function.arguments)["city"] for call in choice.message.tool_calls]
    assert (cities, choice.finish_reason) == (["Zürich", "東京"], "tool_calls")
    assert triton.requests[0]["inputs"]["text_input"].endswith("assistant\n<tool_call>\n")
