"""Keys, the list of models, and refusals, as each SDK expects them."""

import anthropic
import openai
import pytest

from tests.end_to_end.apis.models import templated
from tests.support.answers import user
from tests.support.replicas import ChatOnly, Fail, TritonVllm

MODELS = {
    "small": templated(TritonVllm, context_length=100),
    "failing": templated(ChatOnly),
    "private": templated(ChatOnly),
}
CONFIG = {"keys": [{"name": "team", "key": "secret", "models": ["small", "failing"]}]}
# The model, what its replica does, the status, OpenAI's code and Anthropic's type.
REFUSALS = [
    ("absent", None, 404, "model_not_found", "not_found_error"),
    ("small", None, 400, "context_length_exceeded", "invalid_request_error"),
    ("failing", Fail("No.", 400), 400, None, "invalid_request_error"),
    ("failing", Fail("No.", 500), 502, "replica_failed", "api_error"),
    ("failing", Fail("No.", 429), 429, "replica_busy", "rate_limit_error"),
]


@pytest.mark.parametrize(("model", "step", "status", "code", "kind"), REFUSALS)
def test_an_early_failure_is_a_status(respond, message, replicas, model, step, status, code, kind):
    if step:
        replicas[model].always(step)
    with pytest.raises(openai.APIStatusError) as responses:
        respond(model, "long " * 30)
    with pytest.raises(anthropic.APIStatusError) as messages:
        message(model, "long " * 30)

    assert (responses.value.status_code, responses.value.code) == (status, code)
    body = anthropic.types.ErrorResponse.model_validate(messages.value.body)
    assert (messages.value.status_code, body.error.type) == (status, kind)


def test_an_error_names_the_field_that_the_client_sent(respond, message):
    with pytest.raises(openai.BadRequestError) as responses:
        respond("small", "long " * 30)
    with pytest.raises(anthropic.BadRequestError, match=r"messages\[0\]\.role"):
        message("small", [{"role": "robot", "content": "Hi"}])

    assert responses.value.param == "input"
    assert "context_length_exceeded" in str(responses.value)  # All that LangChain looks at.


@pytest.mark.parametrize("header", ["api_key", "auth_token"])
def test_a_key_comes_as_x_api_key_or_as_a_bearer_token(gateway, header):
    question = {"model": "small", "messages": [user("Hi")], "max_tokens": 9}
    with anthropic.Anthropic(base_url=gateway.url, **{header: "secret"}) as client:
        assert client.messages.create(**question).content[0].text == "Hello world"
        with pytest.raises(anthropic.AuthenticationError) as refusal:
            client.with_options(**{header: "wrong"}).messages.create(**question)
    assert refusal.value.body["error"]["type"] == "authentication_error"


def test_a_key_is_kept_from_other_models(message, replicas):
    with pytest.raises(anthropic.APIStatusError) as refusal:
        message("private")
    assert refusal.value.body["error"]["type"] in ("permission_error", "not_found_error")
    assert not replicas["private"].requests


def test_both_sdks_list_the_models(openai_sdk, anthropic_sdk):
    for client in (openai_sdk, anthropic_sdk, anthropic_sdk.beta):
        assert [model.id for model in client.models.list()] == ["small", "failing"]
    assert anthropic_sdk.models.retrieve("small").max_input_tokens == 100


def test_routes_that_both_apis_share_fail_in_the_callers_shape(anthropic_sdk):
    for ask in (lambda: anthropic_sdk.models.retrieve("x"), anthropic_sdk.messages.batches.list):
        with pytest.raises(anthropic.NotFoundError) as refusal:
            ask()
        assert refusal.value.body["error"]["type"] == "not_found_error"


def test_anthropics_sdk_knows_the_requests_id(gateway, anthropic_sdk):
    answer = anthropic_sdk.messages.create(model="small", messages=[user("Hi")], max_tokens=9)
    assert gateway.wait_for_log(request_id=answer._request_id or "none")["route"] == "messages"
