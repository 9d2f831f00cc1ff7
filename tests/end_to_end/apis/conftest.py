"""One gateway for each module, with its `MODELS` and `CONFIG`, and SDKs that check every answer."""

import anthropic
import openai
import pytest

from tests.end_to_end.translation.conftest import fleet, pools, replicas, stream

__all__ = ["fleet", "pools", "replicas", "stream"]

_STRICT = {"api_key": "secret", "max_retries": 0, "_strict_response_validation": True}


@pytest.fixture(scope="module")
def gateway(request, module_stage, fleet):
    models = {name: settings for name, (_, settings) in fleet.items()}
    gateway = module_stage.gateway({"models": models, **getattr(request.module, "CONFIG", {})})
    yield gateway
    assert "Traceback" not in gateway.output


@pytest.fixture(scope="module")
def openai_sdk(gateway):
    with openai.OpenAI(base_url=f"{gateway.url}/v1", **_STRICT) as client:
        yield client


@pytest.fixture(scope="module")
def anthropic_sdk(gateway):
    with anthropic.Anthropic(base_url=gateway.url, **_STRICT) as client:
        yield client


@pytest.fixture
def respond(openai_sdk, stream):
    """Asks for a response: whole, and then through the SDK's stream helper."""

    def respond(model, given="Hi", **options):
        if not stream:
            return openai_sdk.responses.parse(model=model, input=given, **options)
        with openai_sdk.responses.stream(model=model, input=given, **options) as events:
            *_, last = events
            return last.response

    return respond


@pytest.fixture
def message(anthropic_sdk, stream):
    """Asks for a message: whole, and then through the SDK's stream helper."""

    def message(model, given="Hi", **options):
        messages = [{"role": "user", "content": given}] if isinstance(given, str) else given
        options = {"model": model, "messages": messages, "max_tokens": 1000, **options}
        if not stream:
            return anthropic_sdk.messages.parse(**options)
        with anthropic_sdk.messages.stream(**options) as events:
            return events.get_final_message()

    return message
