"""Reads a request's body, within the limits."""

import asyncio
import zlib
from collections.abc import Mapping

from starlette.types import Receive

from gateway.core.errors import InvalidRequest, SlowRequest, TooLarge

_ANY_ZLIB_HEADER = 32 + zlib.MAX_WBITS
_INLINE_INFLATING = 16 * 2**10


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
