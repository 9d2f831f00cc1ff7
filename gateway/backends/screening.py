"""What happens to a field that a replica cannot honour."""

from collections.abc import Iterable

from gateway.core.errors import Unsupported
from gateway.core.parameters import HINTS, KNOWN, PREFERENCES, Json, is_neutral

_DISPENSABLE = HINTS | PREFERENCES
_IDLE_WHEN_GREEDY = frozenset({"seed", "top_p", "top_k", "min_p"})


def drop_or_refuse(fields: Json, unhonoured: Iterable[str], engine: str) -> tuple[str, ...]:
    """Name those that may be dropped, and refuse the first that would change the answer."""
    dropped = []
    for name in unhonoured:
        value = fields[name]
        if value is None or (name in KNOWN and is_neutral(name, value)):
            continue
        idle = name in _IDLE_WHEN_GREEDY and fields.get("temperature") == 0
        if name in KNOWN and name not in _DISPENSABLE and not idle:
            raise refusal(name, f"{engine} cannot honour it")
        dropped.append(name)
    return tuple(dropped)


def refusal(name: str, reason: str) -> Unsupported:
    return Unsupported(
        f"'{name}' is not supported for this model: {reason}. "
        "Leave it out, or list it in the model's `drop_params`.",
        param=name,
    )


def json_schema(response_format: Json, name: str) -> Json | None:
    """The schema that a `response_format` asks for; None for any JSON object."""
    if response_format["type"] == "json_object":
        # llama.cpp lets a schema stand beside this type.
        schema = response_format.get("schema")
        return schema if schema and isinstance(schema, dict) else None
    schema = (response_format.get("json_schema") or {}).get("schema")
    if response_format["type"] != "json_schema" or not isinstance(schema, dict):
        raise Unsupported(
            f"'{name}' must have the type json_object, or json_schema with a "
            "`json_schema.schema` object.",
            param=name,
        )
    return schema


def is_guided(fields: Json) -> bool:
    return not is_neutral("response_format", fields.get("response_format"))
