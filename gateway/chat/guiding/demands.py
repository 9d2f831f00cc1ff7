"""What a request demands of its answer, and whether a text meets that."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING

import orjson

from gateway.chat.syntax.guided import arguments_schema
from gateway.core.errors import InvalidRequest, Outcome, ReplicaError
from gateway.core.events import Finish
from gateway.core.large_json import load_nested
from gateway.core.parameters import Json, is_neutral
from gateway.core.requests import TextRequest

if TYPE_CHECKING:
    from jsonschema_rs import Validator

# The fields with which a client constrains the text of an answer.
GUIDE_FIELDS = (
    *("response_format", "structured_outputs"),
    *("guided_json", "guided_choice", "guided_regex", "guided_grammar"),
)
ANY_OBJECT = {"type": "object"}
_DEMANDING_FIELDS = frozenset({*GUIDE_FIELDS, "tools"})
# Compiling takes quadratic time in a chain of references, and it runs on the event loop.
_MAX_SCHEMA_SIZE = 256 * 2**10  # Compiling one stops every thread.
_MAX_REFERENCES = 1000
_MAX_CACHED_SCHEMA = 16 * 1024
_MAX_QUOTED = 300


class UnmetDemand(ReplicaError):
    """An answer lacks a forced call or misses a schema. The replica itself may be quite well."""

    code = "invalid_model_output"
    outcome = Outcome.NEUTRAL


@dataclass(frozen=True, slots=True)
class Demands:
    """The parts of a request that make some answers wrong, whatever the model prefers."""

    tools: Mapping[str, object]  # The schema of each tool that may be called.
    strict: frozenset[str]  # The tools whose arguments must fit their schema.
    must_call: bool
    must_not_call: bool
    withheld: tuple[str, ...]  # The client's tools that `allowed_tools` forbids to call.
    named: str | None
    single_call: bool
    guide: Json  # The client's own `GUIDE_FIELDS`.
    schema: Json | None  # What the answer must fit, if it is JSON.
    choices: list[str] | None  # The texts of which the answer must be one.
    stops: tuple[str | int, ...]  # The client's stop strings and tokens.

    @property
    def field(self) -> str:
        """The field that holds the client's guide, to name in an error."""
        return next(iter(self.guide), "tools")

    @property
    def concerns_calls(self) -> bool:
        """Whether a call may have to be forced or generated again, or leave way to a guide."""
        return self.must_call or bool(self.strict) or bool(self.guide and self.tools)

    def is_cut_short(self, finish: Finish | None) -> bool:
        """Whether the client's own limit or stop ended the text, which may then be incomplete."""
        if finish is None:
            return False
        return finish.reason not in ("stop", "tool_calls") or finish.matched in self.stops

    def answer_fault(self, text: str) -> str | None:
        """Why `text` is not an answer that was asked for; None if it is, or if we cannot tell."""
        if self.choices is not None:
            allowed = text.strip() in map(str.strip, self.choices)
            return None if allowed else "it is none of the choices"
        return None if self.schema is None else fault(text, self.schema)

    def needs_no_guide(self, text: str) -> bool:
        """Whether `text`, written without the guide, is certainly one that the guide allows."""
        if self.choices is not None:
            return text in self.choices
        if self.schema is None or isinstance(_compile(_encoded(self.schema)), str):
            return False
        return fault(text, self.schema or ANY_OBJECT) is None  # JSON mode promises an object.


def demands_of(request: TextRequest, *, is_relayed: bool, always: bool = False) -> Demands | None:
    """What a request demands. None for the usual one, which so pays for no checks.

    With `always`, a request with tools gets its `Demands` even so.

    `is_relayed` says that a chat goes to the replica's own chat route. Otherwise our parser
    reads the calls, and it already keeps to `parallel_tool_calls` and `tool_choice: none`.
    """
    fields = request.fields
    if _DEMANDING_FIELDS.isdisjoint(fields):
        return None
    choice = fields.get("tool_choice") or "auto"
    offered = request.tools if request.kind == "chat" and choice != "none" else ()
    functions = [tool["function"] for tool in offered if "function" in tool]
    named = choice["function"]["name"] if isinstance(choice, dict) and functions else None
    if named:
        functions = [function for function in functions if function["name"] == named]
        if not functions:
            raise InvalidRequest(
                f"tool_choice names {named!r}, which is not one of the request's tools.",
                param="tool_choice",
            )
    must_call = bool(functions) and choice != "auto"
    single_call = bool(named) or (bool(functions) and fields.get("parallel_tool_calls") is False)
    strict = [function for function in functions if function.get("strict") is True]
    guide = {name: fields[name] for name in GUIDE_FIELDS if not is_neutral(name, fields.get(name))}
    must_not_call = is_relayed and choice == "none" and bool(request.tools)
    withheld = request.options.withheld_tools if functions else ()
    is_limited = must_not_call or withheld or (single_call and is_relayed)
    if not (must_call or strict or guide or is_limited or always):
        return None
    for function in strict:
        _require_valid_schema(function)
    # With these, a replica may put text of the client's own before the answer.
    is_prefilled = is_relayed and request.messages[-1]["role"] == "assistant"
    schema, choices = (None, None) if is_prefilled or fields.get("echo") else _expected(guide)
    return Demands(
        tools={function["name"]: function.get("parameters") for function in functions},
        strict=frozenset(function["name"] for function in strict),
        must_call=must_call,
        must_not_call=must_not_call,
        withheld=() if must_call else withheld,  # A forced call is picked from `tools` anyway.
        named=named,
        single_call=single_call,
        guide=guide,
        schema=schema,
        choices=choices,
        stops=(*request.stop, *(fields.get("stop_token_ids") or ())),
    )


def _expected(guide: Json) -> tuple[Json | None, list[str] | None]:
    """The schema or the choices of a guide. Regular expressions and grammars have neither."""
    if response_format := guide.get("response_format"):
        if response_format["type"] not in ("json_object", "json_schema"):
            return None, None
        # llama.cpp's clients put the schema directly beside the type.
        schema = (response_format.get("json_schema") or response_format).get("schema")
        return schema if isinstance(schema, dict) else {}, None
    kinds = guide.get("structured_outputs") or {
        name.removeprefix("guided_"): value for name, value in guide.items()
    }
    schema, choices = kinds.get("json"), kinds.get("choice")
    if isinstance(schema, str):
        try:
            schema = load_nested(schema)
        except orjson.JSONDecodeError:
            return None, None  # The replica refuses it, or reads it in a way of its own.
    if isinstance(schema, dict) or kinds.get("json_object"):
        return schema if isinstance(schema, dict) else {}, None
    if choices and isinstance(choices, list) and all(isinstance(each, str) for each in choices):
        return None, choices
    return None, None


def _require_valid_schema(function: Json) -> None:
    compiled = _compile(_encoded(arguments_schema(function.get("parameters"))))
    if isinstance(compiled, str):
        raise InvalidRequest(
            f"The tool {function['name']!r} is strict, but its `parameters` cannot be enforced: "
            f"{compiled}.",
            param="tools",
        )


def fault(text: str, schema: Json) -> str | None:
    """Why `text` is not JSON that fits `schema`; None if it is.

    Servers take schemas that the standard does not, such as `type: int`. Any JSON fits those.
    """
    try:
        value = json.loads(text, parse_constant=_refuse_constant)
    except (ValueError, RecursionError):
        return "it is not JSON"
    source = _encoded(schema)
    validator = _compile(source)
    try:
        if isinstance(validator, str) or validator.is_valid(value):
            return None
        # To explain a miss visits every branch, which references can make exponential.
        if not (b'"$ref"' in source and (b'"anyOf"' in source or b'"oneOf"' in source)):
            validator.validate(value)
    except ValueError as error:  # Also for a string with half a character in it.
        return _reason(error)
    return "it does not fit the schema"


def _refuse_constant(name: str) -> None:
    raise ValueError(name)


def _encoded(schema: Json) -> bytes:
    try:
        return orjson.dumps(schema)
    except orjson.JSONEncodeError:
        raise InvalidRequest("A schema of the request is nested too deeply.") from None


def _compile(source: bytes) -> "Validator | str":
    """The validator of a schema, or why it can have none. Agents send the same ones every turn."""
    return (_cached_validator if len(source) <= _MAX_CACHED_SCHEMA else _validator)(source)


def _validator(source: bytes) -> "Validator | str":
    import jsonschema_rs  # It takes 10 MB, which a gateway without such requests need not pay.

    if len(source) > _MAX_SCHEMA_SIZE:
        return f"the schema is larger than {_MAX_SCHEMA_SIZE} bytes"
    if source.count(b'"$ref"') > _MAX_REFERENCES:
        return f"the schema has more than {_MAX_REFERENCES} references"
    schema = orjson.loads(source)
    reasons = []
    # Many schemas are written in draft 7 or 4 without saying so.
    drafts = (jsonschema_rs.Draft7Validator, jsonschema_rs.Draft4Validator)
    for build in (jsonschema_rs.validator_for, *drafts):
        try:
            return build(
                schema,
                offline=True,  # A reference to a URL or a file is never followed.
                validate_formats=False,
                pattern_options=jsonschema_rs.FancyRegexOptions(backtrack_limit=100_000),
            )
        except ValueError as error:
            reasons.append(_reason(error))
    return reasons[0]


_cached_validator = lru_cache(maxsize=256)(_validator)


def _reason(error: ValueError) -> str:
    path = "".join(f"/{step}" for step in getattr(error, "instance_path", ()))
    message = getattr(error, "message", None) or str(error)
    return f"{f'at {path}, ' if path else ''}{message}"[:_MAX_QUOTED]
