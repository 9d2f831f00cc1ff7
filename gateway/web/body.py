"""Reads a request's body, within the limits, and parses it."""

import asyncio
import codecs
import re
import zlib
from collections.abc import Mapping

import orjson
from starlette.types import Receive

from gateway.core.errors import InvalidRequest, SlowRequest, TooLarge
from gateway.core.parameters import Json

_ANY_ZLIB_HEADER = 32 + zlib.MAX_WBITS
_INLINE_INFLATING = 16 * 2**10
_NOT_A_NUMBER = re.compile(r"-?(NaN|Infinity)")
_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_LONG_NUMBER = b"0" * 19
_STRING_OR_LONG_INTEGER = re.compile(
    rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"|(?<![\d.eE+-])(-?\d{19,}+)(?![.eE])'
)


class ClientLeft(Exception):
    pass


class UnknownEncoding(InvalidRequest):
    status = 415
    code = "unsupported_media_type"


def too_large(limit: int) -> TooLarge:
    return TooLarge(f"The request's body is larger than {limit} bytes (server.max_body).")


async def receive_body(
    receive: Receive, headers: Mapping[bytes, bytes], limit: int, time_allowed: float
) -> bytes:
    declared = headers.get(b"content-length", b"").strip()
    if declared.isdigit() and int(declared) > limit:
        raise too_large(limit)
    body = bytearray()
    try:
        async with asyncio.timeout(time_allowed):
            while (message := await receive())["type"] == "http.request":
                body += message.get("body", b"")
                if len(body) > limit:
                    raise too_large(limit)
                if not message.get("more_body"):
                    return bytes(body)
    except TimeoutError:
        raise SlowRequest(
            f"The request's body did not arrive within {time_allowed:g} s (limits.request_time)."
        ) from None
    raise ClientLeft


async def decompress(body: bytes, encoding: bytes, limit: int) -> bytes:
    name = encoding.strip().lower().decode("latin-1")
    if name in ("", "identity"):
        return body
    if name not in ("gzip", "x-gzip", "deflate"):
        raise UnknownEncoding(f"Content-Encoding {name[:40]!r} is not supported; gzip is.")
    if len(body) < _INLINE_INFLATING:
        return _inflate(body, name, limit)
    return await asyncio.to_thread(_inflate, body, name, limit)


def _inflate(body: bytes, name: str, limit: int) -> bytes:
    inflater = zlib.decompressobj(_ANY_ZLIB_HEADER)
    try:
        inflated = inflater.decompress(body, limit + 1)
    except zlib.error as error:
        raise InvalidRequest(f"The request's body is not valid {name}: {error}.") from None
    if len(inflated) > limit:
        raise too_large(limit)
    if not inflater.eof or inflater.unused_data:
        raise InvalidRequest(f"The request's body is not one whole {name} stream.")
    return inflated


def parse_object(body: bytes, max_depth: int) -> Json:
    try:
        parsed = orjson.loads(body.removeprefix(codecs.BOM_UTF8))
    except orjson.JSONDecodeError as error:
        raise InvalidRequest(f"The request's body is not valid JSON: {_cause(error)}.") from None
    if type(parsed) is not dict:
        raise InvalidRequest("The request's body must be a JSON object.")
    # Counting brackets is far cheaper than walking, and nearly always settles the matter.
    if body.count(b"{") + body.count(b"[") > max_depth and _is_deeper(parsed, max_depth):
        raise InvalidRequest(
            f"The request's JSON nests deeper than {max_depth} levels (limits.json_depth)."
        )
    if _LONG_NUMBER in body.translate(_DIGITS_AS_ZEROS):
        _refuse_rounded_integers(body)
    return parsed


def _cause(error: orjson.JSONDecodeError) -> str:
    # Python's own encoder writes these, so they are the likeliest surprise.
    if _NOT_A_NUMBER.match(error.doc, error.pos):
        return f"JSON has no NaN or Infinity (line {error.lineno}, column {error.colno})"
    return str(error)


def _is_deeper(value: Json, max_depth: int) -> bool:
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
