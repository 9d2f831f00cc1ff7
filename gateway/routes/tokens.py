"""The routes that tokenise: vLLM's two, and Anthropic's count."""

from gateway.chat.repairs import for_unseen_template
from gateway.core.requests import TextRequest
from gateway.core.tokens import Tokenized, Tokenizing
from gateway.fronts import messages, tokens
from gateway.fronts.limits import check_limits
from gateway.generation.settings import apply_settings
from gateway.generation.tokens import Tokens
from gateway.routes.admission import admit, model_name
from gateway.routes.call import HttpCall
from gateway.routes.route import Route, with_and_without_v1


async def _tokenize_request(call: HttpCall, request: TextRequest) -> tuple[Tokenized, int | None]:
    """The tokens that the model would get for this request, and its context length."""
    check_limits(request, call.runtime.config.limits)
    model, adapter = await admit(call, request.model)
    settled = apply_settings(request, model.config)
    call.record.dropped = settled.dropped
    fields = settled.fields
    if request.api == "messages" and any("chat" in known.apis for known in model.capabilities()):
        fields = fields | {"messages": for_unseen_template(settled.messages)}
    tokenizing = Tokenizing(
        fields if request.kind == "chat" else fields["prompt"],
        fields.get("add_special_tokens"),
        bool(fields.get("return_token_strs")),
    )
    result = await Tokens(model, adapter, call.size, call.record).tokenize(tokenizing)
    return result, model.context_length(model.capabilities())


async def _tokenize(call: HttpCall) -> None:
    body = await call.json()
    name = model_name(call, body.pop("model", None))
    others = tokens.check_tokenize(body)
    fields = {field: value for field, value in body.items() if field not in others}
    request = TextRequest(name, "chat" if "messages" in body else "completion", fields)
    request.dropped = others
    call.respond_json(tokens.tokenize_answer(*await _tokenize_request(call, request)))


async def _detokenize(call: HttpCall) -> None:
    body = await call.json()
    name = model_name(call, body.pop("model", None))
    call.record.dropped = tokens.check_detokenize(body)
    model, adapter = await admit(call, name)
    text = await Tokens(model, adapter, call.size, call.record).detokenize(body["tokens"])
    call.respond_json({"prompt": text})


async def _count(call: HttpCall) -> None:
    result, _ = await _tokenize_request(call, messages.decode_count(await call.json()))
    call.respond_json({"input_tokens": len(result.ids)})


ROUTES = (
    Route("tokenize", with_and_without_v1("/tokenize"), _tokenize),
    Route("detokenize", with_and_without_v1("/detokenize"), _detokenize),
    Route(
        "count_tokens",
        with_and_without_v1("/messages/count_tokens"),
        _count,
        error_body=messages.FRONT.error_body,
    ),
)
