"""The routes that describe models, in OpenAI's, Anthropic's and Triton's shapes."""

from datetime import UTC, datetime

from gateway.core.errors import Unavailable
from gateway.core.parameters import Json
from gateway.fronts import triton
from gateway.models.model import Model
from gateway.routes.call import HttpCall
from gateway.routes.route import GET, Route, with_and_without_v1


async def _list(call: HttpCall) -> None:
    await call.runtime.until_probed()
    names = call.runtime.catalog.names(call.caller)
    listing: Json = {"object": "list", "data": [_entry(call, *item) for item in names.items()]}
    if call.speaks_anthropic:
        first, last = next(iter(names), None), next(reversed(names), None)
        listing |= {"has_more": False, "first_id": first, "last_id": last}
    call.respond_json(listing)


async def _retrieve(call: HttpCall) -> None:
    call.respond_json(_entry(call, *await _named_in_path(call)))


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


async def _triton_metadata(call: HttpCall) -> None:
    name, _ = await _named_in_path(call)
    inputs = {
        "text_input": "BYTES",
        "stream": "BOOL",
        "sampling_parameters": "BYTES",
        "exclude_input_in_output": "BOOL",
        "return_finish_reason": "BOOL",
        "return_logprobs": "BOOL",
        "return_num_input_tokens": "BOOL",
        "return_num_output_tokens": "BOOL",
    }
    call.respond_json(
        {
            "name": name,
            "versions": ["1"],
            "platform": "inference-gateway",
            "inputs": [{"name": n, "datatype": kind, "shape": [1]} for n, kind in inputs.items()],
            "outputs": [{"name": "text_output", "datatype": "BYTES", "shape": [-1]}],
        }
    )


async def _triton_ready(call: HttpCall) -> None:
    name, model = await _named_in_path(call)
    replicas = [replica for replica in model.pool.replicas if replica.config.weight]
    if model.error or not any(replica.status()["healthy"] for replica in replicas):
        raise Unavailable(f"The model '{name}' is not ready.")
    call.respond(b"")


async def _named_in_path(call: HttpCall) -> tuple[str, Model]:
    name = call.path_parameter("model")
    model = (await call.runtime.catalog.find(name, call.caller)).model
    await model.probed.wait()
    return name, model


def _triton_paths(tail: str) -> tuple[str, str]:
    model = "/v2/models/{model:path}"
    return f"{model}/versions/{{version}}{tail}", model + tail


ROUTES = (
    Route("models", with_and_without_v1("/models"), _list, GET, observed=False),
    Route("models", with_and_without_v1("/models/{model:path}"), _retrieve, GET, observed=False),
    Route("models", _triton_paths("/ready"), _triton_ready, GET, triton.error_body, observed=False),
    Route("models", _triton_paths(""), _triton_metadata, GET, triton.error_body, observed=False),
)
