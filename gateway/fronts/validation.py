"""Parses a client's JSON and checks its shape and size, naming the field that is wrong."""

import codecs
import re
from collections.abc import Callable
from functools import cached_property
from itertools import islice
from typing import Annotated, Any, TypeVar

import orjson
from pydantic import Field, GetCoreSchemaHandler, TypeAdapter, ValidationError
from pydantic_core import CoreSchema, ErrorDetails, SchemaValidator, core_schema
from typing_extensions import TypedDict

from gateway.config.schema import Limits
from gateway.core.concurrency import checkpoint, is_heavy
from gateway.core.errors import InvalidRequest
from gateway.core.large_json import Bounds, Parse, TooManyValues, load_in_slices
from gateway.core.memory import footprint
from gateway.core.parameters import Json
from gateway.core.requests import TextRequest

Name = Annotated[str, Field(min_length=1)]
Count = Annotated[int, Field(ge=0, lt=2**31)]


class Shape:
    """A type that JSON is held to. The value is not rebuilt, so unknown fields and order stay."""

    def __init__(self, annotation: Any) -> None:
        schema = TypeAdapter(annotation).core_schema
        _stop_at_first_fault(schema)
        self._schema = schema
        self._validator = SchemaValidator(schema)

    @cached_property
    def _yielding_validator(self) -> SchemaValidator:
        return SchemaValidator(_with_checkpoints(self._schema))

    def check(self, value: object) -> None:
        """Raise `InvalidRequest` unless the value fits. Makes `20` of `20.0` where it must."""
        validator = self._yielding_validator if is_heavy() else self._validator
        try:
            validator.validate_python(value, strict=True)
        except ValidationError as error:
            faults = error.errors(include_url=False)
            if not [fault for fault in faults if _make_integer(value, fault)]:
                raise _explain(value, faults) from None
            self.check(value)


class Typed(TypedDict):
    """An object of which only the `type` is checked."""

    type: str


class ByType:
    """Annotates an object whose `type` picks its shape; `default` stands in for a missing one.

    An object of another type is held to the annotated type: `Typed` leaves it to the translator.
    """

    def __init__(self, default: str | None = None, /, **shapes: Any) -> None:
        self._default = default
        self._shapes = shapes

    def __get_pydantic_core_schema__(self, other: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        # Numbered, because a tag shows in an error's path, where a name could pass for a field.
        tags = {kind: f"#{number}" for number, kind in enumerate(self._shapes)}
        choices = {tags[kind]: handler.generate_schema(s) for kind, s in self._shapes.items()}
        choices["#"] = handler.generate_schema(other)

        def tag(value: object) -> str:
            kind = (value.get("type") or self._default) if isinstance(value, dict) else None
            return tags.get(kind, "#") if isinstance(kind, str) else "#"

        return core_schema.tagged_union_schema(choices, tag)


def _make_integer(value: Any, fault: ErrorDetails) -> bool:
    """Not within lists, where each item would cost another pass."""
    number, path = fault["input"], _path(value, fault)
    if fault["type"] != "int_type" or type(number) is not float or not number.is_integer():
        return False
    if abs(number) >= 2**53 or not path or int in map(type, path):
        return False
    for step in path[:-1]:
        value = value[step]
    value[path[-1]] = int(number)
    return True


def _stop_at_first_fault(schema: object) -> None:
    """Reports on a list of a million wrong items would take gigabytes."""
    if isinstance(schema, dict):
        if schema.get("type") in ("list", "dict"):
            schema["fail_fast"] = True
        schema = list(schema.values())
    if isinstance(schema, list | tuple):
        for part in schema:
            _stop_at_first_fault(part)


def _with_checkpoints(schema: Any) -> Any:
    """A copy that calls into Python after each item, which lets other threads run.

    It also drops the item that pydantic has built: a million would take long to free.
    """
    if isinstance(schema, list | tuple):
        return type(schema)(map(_with_checkpoints, schema))
    if not isinstance(schema, dict):
        return schema
    copy = {name: _with_checkpoints(part) for name, part in schema.items()}
    for name in ("items_schema", "values_schema"):
        if copy.get("type") in ("list", "dict") and name in copy:
            copy[name] = core_schema.no_info_after_validator_function(_drop, copy[name])
    return copy


def _drop(_item: object) -> None:
    checkpoint()


def _start_of(value: object, depth: int = 3) -> object:
    """As much of a value as a message shows. All of a large one would take long to print."""
    if isinstance(value, dict):
        members = islice(value.items(), 20 if depth else 0)
        return {name[:60]: _start_of(member, depth - 1) for name, member in members}
    if isinstance(value, list):
        return [_start_of(item, depth - 1) for item in value[: 20 if depth else 0]]
    return value[:60] if isinstance(value, str) else value


def refuse_template(body: dict[str, Any]) -> None:
    """Raise `InvalidRequest` if the request brings a chat template, which is a program."""
    if body.get("chat_template") is not None:
        raise InvalidRequest(
            "'chat_template' cannot come from a request. Set it in the gateway's config.",
            param="chat_template",
        )


def _explain(value: object, faults: list[ErrorDetails]) -> InvalidRequest:
    paths = [_path(value, fault) for fault in faults]
    # Of a union's members, the one that got furthest is the one that the client meant.
    path = max((other for other in paths if other[: len(paths[0])] == paths[0]), key=len)
    here = [fault for fault, other in zip(faults, paths, strict=True) if other == path]
    name = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)[1:]
    if here[0]["type"] == "missing":
        return InvalidRequest(f"'{name}' is required.", param=name)
    if here[0]["type"] in ("too_short", "string_too_short"):
        return InvalidRequest(f"'{name}' must not be empty.", param=name)
    wanted = dict.fromkeys(fault["msg"].removeprefix("Input should be ") for fault in here)
    received = repr(_start_of(here[0]["input"]))[:60]
    return InvalidRequest(
        f"Invalid '{name}': expected {' or '.join(wanted)}; got {received}.".replace(
            "a valid dictionary", "an object"
        ),
        param=name,
    )


def _path(value: Any, fault: ErrorDetails) -> list[str | int]:
    """Where the fault lies in the request, without the names that pydantic gives union members."""
    path: list[str | int] = []
    for step in fault["loc"]:
        in_object = isinstance(value, dict) and step in value
        if in_object or (isinstance(value, list) and isinstance(step, int)):
            path.append(step)
            value = value[step]
    if fault["type"] == "missing":
        path.append(fault["loc"][-1])
    return path


_COUNTED_FIELDS = frozenset({"tools", "n", "best_of", "stop"})


def check_limits(request: TextRequest, limits: Limits) -> None:
    """Raise `InvalidRequest` if the request has too many of anything."""
    fields = request.fields
    if request.kind == "chat":
        check_limit("messages", len(fields["messages"]), limits.messages, "messages")
        if _COUNTED_FIELDS.isdisjoint(fields):
            return
        if tools := fields.get("tools"):
            check_limit("tools", len(tools), limits.tools, "tools")
    best_of = fields.get("best_of") or 1
    if (choices := max(request.n, best_of) * request.prompt_count) > 1:
        param = "best_of" if best_of > request.n else "n" if request.n > 1 else "prompt"
        check_limit(param, choices, limits.choices, "choices")
        if request.fields.get("echo"):  # Each choice repeats its prompt in the answer.
            check_limit("echo", request.size * request.n, limits.max_prompt, "max_prompt")
    if stop := request.stop:
        check_limit("stop", len(stop), limits.stop_strings, "stop_strings")
        check_limit("stop", max(map(len, stop)), limits.stop_length, "stop_length")


def check_limit(param: str, size: int, limit: int, setting: str) -> None:
    """Refuse a field that is over one limit, and name the `setting` that has it."""
    if size > limit:
        raise InvalidRequest(
            f"'{param}' is too large: {size}, and the limit is {limit} (limits.{setting}).",
            param=param,
        )


T = TypeVar("T")

_NOT_A_NUMBER = re.compile(r"-?(NaN|Infinity)")
_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_LONG_NUMBER = b"0" * 19
_STRING = rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"'
_STRING_OR_LONG_INTEGER = re.compile(_STRING + rb"|(?<![\d.eE+-])(-?\d{19,}+)(?![.eE])")
# All up to the next half of a surrogate pair that stands alone, and then that half.
_UP_TO_HALF_A_CHARACTER = re.compile(
    rb"((?:[^\\]++|\\ud[89ab]..\\ud[c-f]|\\(?!ud[89a-f]).)*+)(\\ud[89a-f][0-9a-f]{2})?",
    re.IGNORECASE | re.DOTALL,
)
_MAX_HALF_CHARACTERS = 1000
_MAX_FIELDS = 10_000


def decode_object(
    body: bytes,
    limits: Limits,
    decode: Callable[[Json], T],
    diagnose: Callable[[Json], object] | None = None,
) -> T:
    """What `decode` makes of a request's body.

    The start of a body with too many values goes to `diagnose`, or else `decode`, for its error.
    """
    try:
        parsed = parse_object(body, limits)
    except TooManyValues as excess:
        partial, excess.partial = excess.partial, None
        # A list of millions often holds the wrong things, and that is the more useful news.
        if type(partial) is dict and excess.param:
            try:
                (diagnose or decode)(partial)
            except InvalidRequest as mistake:
                if (mistake.param or "").startswith(f"{excess.param}[0]"):
                    raise
        raise
    return decode(parsed)


def parse_object(body: bytes, limits: Limits) -> Json:
    """A request's body as a JSON object, or `InvalidRequest` with the cause."""
    try:
        parsed = _load(body, limits, _parse_exactly)
    except orjson.JSONDecodeError as error:
        if "surrogate" not in error.msg or not (parsed := _mended_history(body, limits)):
            raise InvalidRequest(
                f"The request's body is not valid JSON: {_cause(error)}."
            ) from None
    if type(parsed) is not dict:
        raise InvalidRequest("The request's body must be a JSON object.")
    if len(parsed) > _MAX_FIELDS:
        raise InvalidRequest(f"The request has more than {_MAX_FIELDS} fields.")
    return parsed


def parse_value(text: bytes, limits: Limits) -> Any:
    """Any JSON value. Raises `orjson.JSONDecodeError`, or `InvalidRequest` past a limit."""
    return _load(text, limits, _parse_exactly)


def _load(text: bytes, limits: Limits, parse: Parse) -> Any:
    text = text.removeprefix(codecs.BOM_UTF8)
    if len(text) <= limits.json_values and not is_heavy():
        # Counting brackets is far cheaper than a closer look, and nearly always settles the matter.
        brackets, depth = text.count(b"{") + text.count(b"["), limits.json_depth
        if brackets <= limits.json_containers:
            parsed = parse(text)
            if brackets > depth and isinstance(parsed, dict | list) and _is_deeper(parsed, depth):
                raise Bounds(depth).too_deep()
            return parsed
    bounds = Bounds(limits.json_depth, limits.json_containers, limits.json_values)
    current = footprint.get()
    return load_in_slices(text, parse, bounds, current.slices if current else [])


def _parse_exactly(text: bytes) -> Any:
    parsed = orjson.loads(text)
    if _LONG_NUMBER in text.translate(_DIGITS_AS_ZEROS):
        _refuse_rounded_integers(text)
    return parsed


def _parse_mended(text: bytes) -> Any:
    mended = _UP_TO_HALF_A_CHARACTER.sub(
        lambda found: found[1] + (rb"\ufffd" if found[2] else b""), text, _MAX_HALF_CHARACTERS
    )
    return _parse_exactly(mended)


def _mended_history(body: bytes, limits: Limits) -> Json | None:
    """A conversation with U+FFFD for each half of a character; None for any other body.

    Agents cut long results in the middle of an emoji, and then send them with every turn.
    """
    try:
        parsed = _load(body, limits, _parse_mended)
    except orjson.JSONDecodeError:
        return None
    if type(parsed) is not dict:
        return None
    turns = parsed.get("messages") or parsed.get("input")
    is_history = isinstance(turns, list) and len(turns) > 1 and isinstance(turns[0], dict)
    return parsed if is_history or parsed.get("tools") or "previous_response_id" in parsed else None


def _cause(error: orjson.JSONDecodeError) -> str:
    # Python's own encoder writes these, so they are the likeliest surprise.
    if _NOT_A_NUMBER.match(error.doc, error.pos):
        place = f"line {error.lineno}, column {error.colno}"
        return f"JSON has no NaN or Infinity ({getattr(error, 'place', place)})"
    return str(error)


def _is_deeper(value: Json | list[object], max_depth: int) -> bool:
    level: list[Json | list[object]] = [value]
    for _ in range(max_depth):
        level = [
            item
            for container in level
            for item in (container.values() if isinstance(container, dict) else container)
            if type(item) is dict or type(item) is list
        ]
        if not level:
            return False
    return True


def _refuse_rounded_integers(body: bytes) -> None:
    """orjson reads an integer beyond 64 bits as a float, which would go upstream changed."""
    for match in _STRING_OR_LONG_INTEGER.finditer(body):
        digits = match[1]
        if digits and (len(digits) > 20 or not -(2**63) <= int(digits) < 2**64):
            field = re.search(
                rb'"([^"]*)"\s*:\s*$', body[max(match.start() - 80, 0) : match.start()]
            )
            param = field[1].decode(errors="replace") if field else None
            raise InvalidRequest(
                f"The integer {digits[:30].decode()} {f'in {param!r} ' if param else ''}"
                "does not fit in 64 bits.",
                param=param,
            )
