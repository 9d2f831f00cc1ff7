"""The schemas with which guided decoding makes a model call a tool."""

from collections.abc import Mapping
from typing import Any

from gateway.config.tool_formats import ToolFormatConfig
from gateway.core.parameters import Json

_DEFINITIONS = ("$defs", "definitions")


def arguments_schema(parameters: object) -> Json:
    """A tool's `parameters` as a schema of its arguments, which are always an object."""
    if not isinstance(parameters, dict) or not parameters:
        return {"type": "object", "properties": {}, "additionalProperties": False}
    return {"type": "object", **parameters}


def calls_schema(
    tools: Mapping[str, object], config: ToolFormatConfig, *, as_list: bool, single: bool = False
) -> Json:
    """A call of any of the tools, as an object with the format's own keys, or a list of those."""
    definitions: Json = {}
    calls = [
        {
            "type": "object",
            "properties": {
                config.name_key: {"type": "string", "enum": [name]},
                config.arguments_key: _embed(
                    arguments_schema(parameters), f"tool{index}", definitions
                ),
            },
            "required": [config.name_key, config.arguments_key],
            "additionalProperties": False,
        }
        for index, (name, parameters) in enumerate(tools.items())
    ]
    schema: Json = calls[0] if len(calls) == 1 else {"anyOf": calls}
    if as_list:
        schema = {"type": "array", "minItems": 1, "items": schema}
        if single:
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
