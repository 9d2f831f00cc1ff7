"""Reads the JSON that servers really write."""

import json
import re
from typing import Any

import orjson

from gateway.core.errors import ReplicaError
from gateway.core.events import LOWEST_LOGPROB
from gateway.core.parameters import Json
from gateway.core.redaction import shorten

# What reading a document of the wrong shape raises.
WRONG_SHAPE = (LookupError, TypeError, AttributeError, ValueError)

_CONSTANTS = {"-Infinity": LOWEST_LOGPROB, "Infinity": -LOWEST_LOGPROB, "NaN": None}
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")


def parse(document: bytes) -> Json:
    """A JSON object. Infinities are clamped, NaN is null, and broken UTF-8 is U+FFFD."""
    try:
        parsed = orjson.loads(document)
    except orjson.JSONDecodeError:
        text = json.dumps(parse_leniently(document), ensure_ascii=False)
        parsed = parse_leniently(_LONE_SURROGATE.sub("\ufffd", text).encode())
    if type(parsed) is not dict:
        raise wrong_shape(document)
    return parsed


def parse_leniently(document: bytes) -> Any:
    """Bytes that are not UTF-8 become lone surrogates, from which they can be recovered."""
    try:
        text = document.decode("utf-8-sig", "surrogateescape")
        return json.loads(text, parse_constant=_CONSTANTS.get, strict=False)
    except (ValueError, RecursionError):
        raise ReplicaError("The replica sent invalid JSON", quoting=excerpt(document)) from None


def wrong_shape(document: bytes) -> ReplicaError:
    return ReplicaError("The replica's answer has an unexpected shape", quoting=excerpt(document))


def excerpt(body: bytes) -> str:
    text = shorten(body[:2000].decode(errors="replace"), 1500)
    if text.lstrip().startswith("<"):
        text = re.sub(r"<[^>]*>", " ", text)
    return repr(shorten(" ".join(text.split()), 200))


def string(value: object) -> str:
    if type(value) is not str:
        raise TypeError(value)
    return value


def integer(value: object) -> int:
    if type(value) is not int or not 0 <= value < 2**53:
        raise TypeError(value)
    return value
