"""A model's `defaults`, held to the rules of the request fields that they stand in for."""

from typing import get_type_hints

import orjson
from pydantic import ConfigDict, TypeAdapter, ValidationError

from gateway.config.explaining import explain
from gateway.config.faults import Fault, KeyPath, did_you_mean
from gateway.core.parameters import DELIVERY, KNOWN, ChatFields, CompletionFields, Json

_CLIENTS_OWN = DELIVERY | {"messages", "prompt"}


def settle_defaults(defaults: Json, path: KeyPath) -> list[Fault]:
    """Report what no request could carry, and turn quoted numbers into numbers, in place."""
    faults = []
    for name in defaults:
        here = (*path, name)
        if name in _CLIENTS_OWN:
            faults.append(Fault(here, "only the client can give this field"))
        elif name in KNOWN:
            faults += _settle(defaults, name, here)
        elif advice := near_miss(name):
            faults.append(Fault(here, f"unknown request field{advice}"))
        try:
            orjson.dumps(defaults[name])
        except TypeError:
            faults.append(Fault(here, "expected a value that JSON can hold"))
    return faults


def near_miss(name: str) -> str:
    """A server's own fields are welcome, so only a very near miss counts as a slip."""
    return did_you_mean(name.replace("-", "_"), KNOWN, cutoff=0.88)


def _settle(defaults: Json, name: str, path: KeyPath) -> list[Fault]:
    value = defaults[name]
    faults: list[Fault] = []
    # `logprobs` is a switch in chat and a count in completions.
    order = (CompletionFields, ChatFields) if type(value) is int else (ChatFields, CompletionFields)
    for fields in order:
        annotation = get_type_hints(fields, include_extras=True).get(name)
        if annotation is None:
            continue
        adapter = TypeAdapter(annotation, config=ConfigDict(allow_inf_nan=False))
        try:
            settled = adapter.validate_python(value, strict=isinstance(value, bool))
        except ValidationError as error:
            faults = list(explain(error, value, path))
        else:
            defaults[name] = _with_types_of(settled, value)
            return []
    return faults


def _with_types_of(settled: object, given: object) -> object:
    """Validation drops the nested fields that it doesn't know, so take only its scalars."""
    if isinstance(given, dict) and isinstance(settled, dict):
        return {key: _with_types_of(settled.get(key, item), item) for key, item in given.items()}
    if isinstance(given, list) and isinstance(settled, list):
        return [_with_types_of(*pair) for pair in zip(settled, given, strict=True)]
    return given if type(given) is int and type(settled) is float else settled
