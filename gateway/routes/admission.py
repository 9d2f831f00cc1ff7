"""The first steps of the routes that do not generate text."""

from collections.abc import Callable

from gateway import pipeline
from gateway.core.errors import InvalidRequest
from gateway.core.parameters import Json
from gateway.generation.model import Model
from gateway.routes.call import HttpCall

BYTES_A_TOKEN = 4


def model_name(call: HttpCall, given: object) -> str:
    """vLLM's clients may leave the name out, which is clear enough where there is one model."""
    if given is None and len(call.runtime.models) == 1:
        return next(iter(call.runtime.models))
    if not isinstance(given, str):
        problem = "is required" if given is None else "must be a string"
        raise InvalidRequest(f"'model' {problem}.", param="model")
    return given


async def admit(call: HttpCall, name: str) -> tuple[Model, str | None]:
    """The model, with its files loaded, and the adapter."""
    model, adapter = await pipeline.admit(call.runtime, call.caller, name, call.record)
    if not model.usable:
        await model.until_usable()
    return model, adapter


def settle(call: HttpCall, model: Model, fields: Json, suits: Callable[[str], bool]) -> Json:
    """The fields without the model's `drop_params`, and with those of its `defaults` that suit."""
    config = model.config
    call.record.dropped = tuple(name for name in config.drop_params if fields.get(name) is not None)
    settled = {name: value for name, value in fields.items() if name not in config.drop_params}
    for name, value in config.defaults.items():
        if settled.get(name) is None and suits(name):
            settled[name] = value
    return settled
