"""Simpler forms of a valid tool definition, for a template that trips over the real one.

Only the prompt shows them. Arguments are still read, and guided, by the client's own schema.
"""

import json
from collections.abc import Iterator

from gateway.core.parameters import Json

_TYPES = ("string", "integer", "number", "boolean", "array", "object")
_MAX_HOPS = 8


def simpler_forms(tool: Json) -> Iterator[Json]:
    """First with every optional member filled in, then with plain types. Neither loses anything."""
    function = tool["function"]
    schema = function.get("parameters") or {}
    properties = _object(schema.get("properties"))
    required = schema.get("required")
    core = {"type": "object", "required": required if isinstance(required, list) else []}
    description = function.get("description") or ""

    def form(description: str, parameters: Json) -> Json:
        members = {"description": description, "parameters": parameters}
        return {"type": "function", "function": function | members}

    filled = {name: {"description": ""} | _object(each) for name, each in properties.items()}
    yield form(description, schema | core | {"properties": filled})

    plain = {name: _plain(_object(each), schema) for name, each in properties.items()}
    rest = {key: value for key, value in schema.items() if key not in (*core, "properties")}
    yield form(_described(description, rest), {"type": "object", "properties": plain} | core)


def _plain(schema: Json, root: Json) -> Json:
    """One type and a description, in which the rest of the schema is written out."""
    kind = _main_type(schema, root)
    rest = {key: value for key, value in schema.items() if (key, value) != ("type", kind)}
    description = rest.pop("description", "")
    plain: Json = {"type": kind, "description": _described(str(description or ""), rest)}
    if kind == "array":
        plain["items"] = {"type": _main_type(_object(schema.get("items")), root)}
    elif kind == "object":
        plain["properties"] = {}
    return plain


def _main_type(schema: Json, root: Json) -> str:
    """The first type other than null, through references and unions."""
    for _ in range(_MAX_HOPS):
        stated = schema.get("type")
        for kind in stated if isinstance(stated, list) else [stated]:
            if kind in _TYPES:
                return str(kind)
        union = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")
        if isinstance(union, list):
            schema = next((s for s in map(_object, union) if s.get("type") != "null"), {})
        elif isinstance(reference := schema.get("$ref"), str):
            schema = root
            for step in reference.split("/")[1:]:
                schema = _object(schema.get(step))
    return "object" if "properties" in schema else "string"


def _described(description: str, schema: Json) -> str:
    if not schema:
        return description
    return f"{description} JSON Schema: {json.dumps(schema, ensure_ascii=False)}".lstrip()


def _object(value: object) -> Json:
    return value if isinstance(value, dict) else {}
