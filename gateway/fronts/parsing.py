"""Parses a client's JSON, within the limits."""

import codecs
import re
from collections.abc import Callable
from typing import Any, TypeVar

import orjson

from gateway.config.schema import Limits
from gateway.core.concurrency import is_heavy
from gateway.core.errors import InvalidRequest
from gateway.core.large_json import Bounds, Parse, TooManyValues, load_in_slices
from gateway.core.memory import footprint
from gateway.core.parameters import Json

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


def decode_object(body: bytes, limits: Limits, decode: Callable[[Json], T]) -> T:
    """What `decode` makes of a request's body."""
    try:
        parsed = parse_object(body, limits)
    except TooManyValues as excess:
        partial, excess.partial = excess.partial, None
        # A list of millions often holds the wrong things, and that is the more useful news.
        if type(partial) is dict and excess.param:
            try:
                decode(partial)
            except InvalidRequest as mistake:
                if (mistake.param or "").startswith(f"{excess.param}[0]"):
                    raise
        raise
    return decode(parsed)


def parse_object(body: bytes, limits: Limits) -> Json:
    """A request's body as a JSON object, or `InvalidRequest` with the cause."""
    try:
        parsed = parse_value(body, limits)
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
