"""Pydantic's errors in the words of the person who edits the file."""

import re
from collections.abc import Iterator
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from gateway.config.faults import Fault, KeyPath, did_you_mean

_MAPPING = "expected a mapping: indented lines of `name: value`"
_EXPECTED = {
    "bool": "expected true or false",
    "dict": _MAPPING,
    "model": _MAPPING,
    "finite": "expected a finite number",
    "float": "expected a number",
    "int": "expected a whole number",
    "list": "expected a list, such as [a, b] or lines that start with `- `",
    "missing": "this setting is required",
    "path": "expected the path of a file",
    "string": "expected text",
}
_BOUNDS = {
    "greater_than": "expected more than {gt:g}",
    "greater_than_equal": "expected at least {ge:g}",
    "less_than": "expected less than {lt:g}",
    "less_than_equal": "expected at most {le:g}",
    "too_short": "expected at least {min_length} item",
    "string_too_short": "expected text that is not empty",
}


def explain(error: ValidationError, data: object, within: KeyPath = ()) -> Iterator[Fault]:
    messages: dict[KeyPath, list[str]] = {}
    for details in error.errors(include_url=False):
        messages.setdefault(_path(details, data), []).append(_message(details))
    # Each member of a union has its own complaint. The one that got furthest is the one meant.
    outer = {path[:length] for path in messages for length in range(len(path))}
    for path, alternatives in messages.items():
        if path not in outer:
            first, *others = dict.fromkeys(alternatives)
            message = ", or ".join([first, *(other.removeprefix("expected ") for other in others)])
            yield Fault(within + path, message)


def _path(details: ErrorDetails, data: Any) -> KeyPath:
    """The error's location, less the steps that are not in the file, such as a union's member."""
    path = []
    for step in details["loc"]:
        in_list = isinstance(data, list) and isinstance(step, int)
        if in_list or (isinstance(data, dict) and step in data):
            data = data[step]
            path.append(step)
    return (*path, details["loc"][-1]) if details["type"] == "missing" else tuple(path)


def _message(details: ErrorDetails) -> str:
    kind, context = details["type"], details.get("ctx", {})
    if kind in _BOUNDS:
        return _BOUNDS[kind].format(**context)
    if kind == "literal_error":
        choices = re.findall(r"'([^']*)'", context["expected"])
        advice = did_you_mean(str(details["input"]), choices, cutoff=0.6)
        return "expected " + str(context["expected"]).replace("'", "") + advice
    if kind == "value_error":
        return str(context["error"])
    if kind == "string_pattern_mismatch":
        return f"expected text that matches {context['pattern']}"
    return _EXPECTED.get(kind.partition("_")[0], details["msg"])
