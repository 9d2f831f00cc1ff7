"""The schemas with which guided decoding makes a model call a tool."""

from collections.abc import Mapping
from typing import Any

from gateway.core.parameters import Json

_DEFINITIONS = ("$defs", "definitions")


def arguments_schema(parameters: object) -> Json:
    """For a named tool, the whole output is its arguments."""
    if not isinstance(parameters, dict) or not parameters:
        return {"type": "object", "properties": {}, "additionalProperties": False}
    return {"type": "object", **parameters}


def calls_schema(tools: Mapping[str, object], parallel: bool) -> Json:
    """For `required`, the output is a list of `{name, parameters}`."""
    definitions: Json = {}
    calls = [
        {
            "type": "object",
            "properties": {
                "name": {"type": "string", "enum": [name]},
                "parameters": _embed(arguments_schema(parameters), f"tool{index}", definitions),
            },
            "required": ["name", "parameters"],
            "additionalProperties": False,
        }
        for index, (name, parameters) in enumerate(tools.items())
    ]
    schema: Json = {"type": "array", "minItems": 1, "items": {"anyOf": calls}}
    if not parallel:
        schema["maxItems"] = 1
    if definitions:
        schema["$defs"] = definitions
    return schema


def _embed(schema: Json, prefix: str, definitions: Json) -> Json:
    """References start at the root, so a tool's definitions move there, under names of its own."""
    refers_to_itself = False

    def moved(reference: str) -> str:
        nonlocal refers_to_itself
        for section in _DEFINITIONS:
            if reference.startswith(f"#/{section}/"):
                return f"#/$defs/{prefix}_{reference.removeprefix(f'#/{section}/')}"
        refers_to_itself = True
        return f"#/$defs/{prefix}{reference[1:]}"

    def copy(node: Any, key: str = "") -> Any:
        if isinstance(node, dict):
            return {name: copy(value, name) for name, value in node.items()}
        if isinstance(node, list):
            return [copy(value) for value in node]
        is_local = key == "$ref" and isinstance(node, str) and node.startswith("#")
        return moved(node) if is_local else node

    embedded: Json = copy(schema)
    for section in _DEFINITIONS:
        if isinstance(own := embedded.pop(section, None), dict):
            definitions.update({f"{prefix}_{name}": value for name, value in own.items()})
    if refers_to_itself:
        definitions[prefix] = embedded
    return embedded
