"""Parses a client's JSON, within the limits."""

import codecs
import re
from typing import Any

import orjson

from gateway.config.schema import Limits
from gateway.core.errors import InvalidRequest
from gateway.core.parameters import Json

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


def parse_object(body: bytes, limits: Limits) -> Json:
    try:
        parsed = parse_value(body.removeprefix(codecs.BOM_UTF8), limits)
    except orjson.JSONDecodeError as error:
        if "surrogate" in error.msg and (history := _mended_history(body, limits)):
            return history
        raise InvalidRequest(f"The request's body is not valid JSON: {_cause(error)}.") from None
    if type(parsed) is not dict:
        raise InvalidRequest("The request's body must be a JSON object.")
    return parsed


def parse_value(text: bytes, limits: Limits) -> Any:
    """Raises `orjson.JSONDecodeError`, or `InvalidRequest` past a limit."""
    # Counting brackets is far cheaper than a closer look, and nearly always settles the matter.
    brackets = text.count(b"{") + text.count(b"[")
    most, depth = limits.json_containers, limits.json_depth
    # Before parsing, which makes some 70 bytes of each `[]`.
    if brackets > most and _has_containers(text, most + 1):
        raise InvalidRequest(
            f"The request's JSON has more than {most} objects and arrays (limits.json_containers)."
        )
    parsed = orjson.loads(text)
    if brackets > depth and isinstance(parsed, dict | list) and _is_deeper(parsed, depth):
        raise InvalidRequest(
            f"The request's JSON nests deeper than {depth} levels (limits.json_depth)."
        )
    if _LONG_NUMBER in text.translate(_DIGITS_AS_ZEROS):
        _refuse_rounded_integers(text)
    return parsed


def _mended_history(body: bytes, limits: Limits) -> Json | None:
    """A conversation with U+FFFD for each half of a character; None for any other body.

    Agents cut long results in the middle of an emoji, and then send them with every turn.
    """
    mended = _UP_TO_HALF_A_CHARACTER.sub(
        lambda found: found[1] + (rb"\ufffd" if found[2] else b""), body, _MAX_HALF_CHARACTERS
    )
    try:
        parsed = parse_value(mended.removeprefix(codecs.BOM_UTF8), limits)
    except orjson.JSONDecodeError:
        return None
    if type(parsed) is not dict:
        return None
    turns = parsed.get("messages") or parsed.get("input")
    is_history = isinstance(turns, list) and len(turns) > 1 and isinstance(turns[0], dict)
    return parsed if is_history or parsed.get("tools") or "previous_response_id" in parsed else None


def _has_containers(text: bytes, count: int) -> bool:
    """Whether so many brackets open outside strings."""
    return bool(re.match(rb'(?:(?:[^"\[{]++|%b)*+[\[{]){%d}+' % (_STRING, count), text))


def _cause(error: orjson.JSONDecodeError) -> str:
    # Python's own encoder writes these, so they are the likeliest surprise.
    if _NOT_A_NUMBER.match(error.doc, error.pos):
        return f"JSON has no NaN or Infinity (line {error.lineno}, column {error.colno})"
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
