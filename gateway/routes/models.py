"""The routes that describe models, in OpenAI's and Anthropic's shapes."""

from datetime import UTC, datetime

from gateway.core.errors import InvalidRequest
from gateway.core.parameters import Json
from gateway.models.model import Model
from gateway.routes.route import GET, HttpCall, Route, with_and_without_v1


async def _list(call: HttpCall) -> None:
    await call.runtime.until_probed()
    names = call.runtime.catalog.names(call.caller)
    listing: Json = {"object": "list", "data": [_entry(call, *item) for item in names.items()]}
    if call.speaks_anthropic:
        first, last = next(iter(names), None), next(reversed(names), None)
        listing |= {"has_more": False, "first_id": first, "last_id": last}
    call.respond_json(listing)


async def _retrieve(call: HttpCall) -> None:
    call.respond_json(_entry(call, *await named_in_path(call)))


def _entry(call: HttpCall, name: str, model: Model) -> Json:
    created = int(call.service.started_at)
    entry = {
        "id": name,
        "object": "model",
        "created": created,
        "owned_by": "inference-gateway",
        "parent": None if name == model.name else model.name,
        "max_model_len": model.context_length(model.capabilities()),
    }
    if not call.speaks_anthropic:
        return entry
    created_at = datetime.fromtimestamp(created, UTC).isoformat()
    return entry | {
        "type": "model",
        "display_name": name,
        "created_at": created_at,
        "lifecycle": "active",
        "max_input_tokens": entry["max_model_len"],
    }


async def named_in_path(call: HttpCall) -> tuple[str, Model]:
    """The name in the path and its model, once that has been probed. The key must allow it."""
    name = call.path_parameter("model")
    model = (await call.runtime.catalog.find(name, call.caller)).model
    await model.probed.wait()
    return name, model


def for_one_model(path: str) -> tuple[str, str]:
    """A path under the base URL of one model, for clients that do not always name theirs."""
    return f"/models/{{model:path}}/v1{path}", f"/models/{{model:path}}{path}"


def implied_name(call: HttpCall, given: object) -> str:
    """The model's name. If none is given: that in the base URL, or the key's only model."""
    if in_path := call.scope.get("path_params", {}).get("model"):
        if given not in (None, in_path):
            raise InvalidRequest(
                f"'model' must be '{in_path[:200]}', as in the URL.", param="model"
            )
        given = in_path
    if given is None and len(usable := [*filter(call.caller.may_use, call.runtime.models)]) == 1:
        given = usable[0]
    return call.model_name(given)


ROUTES = (
    Route("models", with_and_without_v1("/models"), _list, GET, observed=False),
    Route("models", with_and_without_v1("/models/{model:path}"), _retrieve, GET, observed=False),
)
