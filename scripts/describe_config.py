"""Writes config.schema.json, and the reference at the end of docs/configuration.md.

Usage: .venv/bin/python scripts/describe_config.py
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gateway.config.loading import sections
from gateway.config.schema import Config
from gateway.config.tool_formats import FORMATS

Schema = dict[str, Any]

ROOT = Path(__file__).resolve().parents[1]
SCHEMA = Path("config.schema.json")
MANUAL = Path("docs/configuration.md")
MARKER = "<!-- The rest of this page is written by scripts/describe_config.py. -->\n"

_VARIABLE = {"$ref": "#/$defs/Variable"}
_QUOTED = {"$ref": "#/$defs/QuotedNumber"}
_NULL = {"type": "null"}
_TEXT = {"type": "string"}
_UNITS = {
    "duration": {"h": 3600, "m": 60, "s": 1, "ms": 0.001},
    "size": {"GB": 2**30, "MB": 2**20, "kB": 2**10, "B": 1},
}
_UNIT_PATTERNS = {"duration": "[mM][sS]|[mM][iI][nN]|[smhdSMHD]", "size": "([kmgKMG][iI]?)?[bB]?"}
_WORDS = {"string": "text", "boolean": "`true`, `false`"}


def json_schema() -> Schema:
    """Pydantic's schema, widened to the forms that the loader takes."""
    schema = Config.model_json_schema()
    parts = schema.pop("$defs")
    for section in (schema, *parts.values()):
        del section["title"]
        section.pop("description", None)  # A class's docstring is for developers.
        section["properties"] = {
            name: _setting(field, required=name in section.get("required", []))
            for name, field in section["properties"].items()
        }
    parts["ReplicaConfig"] = {"anyOf": [_TEXT, parts["ReplicaConfig"]]}
    model = parts["ModelConfig"]["properties"]
    model["backends"]["anyOf"].append(_TEXT)
    schema["properties"]["discover"]["anyOf"].append(_TEXT)
    model["tool_format"]["anyOf"][0] = {"enum": ["auto", "prompt", *FORMATS]}
    model["tool_format"]["anyOf"].append(_VARIABLE)
    parts["KeyConfig"]["properties"]["models"]["anyOf"].remove(_NULL)
    parts["Variable"] = _TEXT | {"pattern": r"\$\{.+\}"}
    parts["QuotedNumber"] = _TEXT | {"pattern": r"^[-+]?[0-9]*\.?[0-9]+$"}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "inference-gateway's config.yaml",
        **schema,
        "anyOf": [{"required": ["models"]}, {"required": ["discover"]}],
        "patternProperties": {"^x-": {"description": "Ignored: a place for YAML anchors."}},
        "$defs": parts,
    }


def _setting(field: Schema, required: bool) -> Schema:
    setting = {"description": _description(field)} if "description" in field else {}
    if (default := _default(field)) is not None:
        setting["default"] = default
    forms = [form for kind in _kinds(field) for form in _forms(kind)]
    return setting | {"anyOf": forms if required else [*forms, _NULL]}


def _forms(kind: Schema) -> list[Schema]:
    """The ways to write one kind of value."""
    if "anyOf" in kind:
        return [form for each in kind["anyOf"] for form in _forms(each)]
    if unit := _UNIT_PATTERNS.get(kind.get("x-kind", "")):
        with_unit = _TEXT | {"pattern": rf"^([0-9]+\.?[0-9]*|\.[0-9]+) *({unit})?$"}
        bound = {"minimum" if "minimum" in kind else "exclusiveMinimum": 0}
        return [{"type": "number", **bound}, with_unit, _VARIABLE]
    if "enum" in kind or kind.get("type") == "boolean":
        return [kind, _VARIABLE]
    if kind.get("type") in ("integer", "number"):
        return [kind, _QUOTED, _VARIABLE]
    if kind.get("type") == "string":
        return [{"type": ["string", "number"]}]
    inner = {
        name: {"anyOf": _forms(kind[name])}
        for name in ("items", "additionalProperties")
        if isinstance(kind.get(name), dict)
    }
    return [kind | inner]


def _kinds(field: Schema) -> list[Schema]:
    bare = {name: field[name] for name in field if name not in ("title", "description", "default")}
    return [kind for kind in bare.get("anyOf", [bare]) if kind != _NULL]


def _description(field: Schema) -> str:
    return " ".join(field.get("description", "").split())


def _default(field: Schema) -> Any:
    """As one would write it; None if it is empty, or a whole section."""
    default = field.get("default")
    if isinstance(default, dict) or default in (None, "", []):
        return None
    if default == 0 and field.get("x-kind") == "duration":
        return "0s"
    for unit, size in _UNITS.get(field.get("x-kind", ""), {}).items():
        if (count := round(default / size, 6)).is_integer():
            return f"{count:.0f}{unit}"
    return default


def reference() -> Iterator[str]:
    first: dict[type, str] = {}  # A section that is used twice is described once.
    for place, section in sections(Config):
        first.setdefault(section, place)
    places = {section.__name__: place for section, place in first.items()}
    for section, place in first.items():
        schema = section.model_json_schema()
        yield f"\n### `{place}`\n" if place else "\n### The top level\n"
        yield "| Setting | Value | Meaning |"
        yield "| --- | --- | --- |"
        for name, field in schema["properties"].items():
            if meaning := _description(field):  # A section without one has only its heading.
                need = ", required" if name in schema.get("required", []) else ""
                cells = (f"`{name}`", _value(field, places) + need, meaning)
                yield "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def _value(field: Schema, places: dict[str, str]) -> str:
    """What may be written, with the default in bold. A default alone shows its kind well enough."""
    kinds, default = _kinds(field), _code(_default(field))
    words = " or ".join(_in_words(kind, places) for kind in kinds)
    if not default:
        return words
    if any("enum" in kind for kind in kinds):
        return words.replace(default, f"**{default}**")
    return f"**{default}**" if len(kinds) == 1 else f"{words}; **{default}**"


def _in_words(kind: Schema, places: dict[str, str]) -> str:
    if "anyOf" in kind:
        return " or ".join(_in_words(each, places) for each in kind["anyOf"])
    if "$ref" in kind:
        place = places[kind["$ref"].rpartition("/")[2]]
        return f"[section](#{''.join(filter(lambda c: c.isalnum() or c == '_', place.lower()))})"
    if "x-kind" in kind or kind.get("format") == "path":
        return str(kind.get("x-kind", "path"))
    if kind.get("format") == "date-time":
        return "date or time"
    if "enum" in kind:
        return ", ".join(map(_code, kind["enum"]))
    if "items" in kind:
        return f"list of {_in_words(kind['items'], places)}"
    if kind["type"] == "object":
        values = kind["additionalProperties"]
        return "mapping" if values is True else f"mapping to {_in_words(values, places)}"
    return str(_WORDS.get(kind["type"], kind["type"]))


def _code(value: object) -> str:
    return "" if value is None else f"`{value if isinstance(value, str) else json.dumps(value)}`"


def generated_files() -> dict[Path, str]:
    """What each file should hold, by its path in the project."""
    prose = (ROOT / MANUAL).read_text(encoding="utf-8").partition(MARKER)[0]
    return {
        SCHEMA: json.dumps(json_schema(), indent=2, ensure_ascii=False) + "\n",
        MANUAL: prose + MARKER + "\n".join(reference()) + "\n",
    }


if __name__ == "__main__":
    for path, text in generated_files().items():
        (ROOT / path).write_text(text, encoding="utf-8")
