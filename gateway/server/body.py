"""Reads a request's body, within the limits."""

import asyncio
import io
import zlib
from collections.abc import Mapping

from starlette.types import Receive

from gateway.core.errors import InvalidRequest, SlowRequest, TooLarge
from gateway.core.memory import Footprint

_ANY_ZLIB_HEADER = 32 + zlib.MAX_WBITS
# In one step of inflating, which takes about a millisecond.
_PACKED_STEP = 32 * 2**10
_INFLATED_STEP = 256 * 2**10


class ClientLeft(Exception):
    """The client closed its connection before the end of the body."""


class UnknownEncoding(InvalidRequest):
    """The body's `Content-Encoding` is not one that the gateway reads."""

    status = 415
    code = "unsupported_media_type"


def too_large(limit: int) -> TooLarge:
    """The error for a body of more than `limit` bytes."""
    return TooLarge(f"The request's body is larger than {limit} bytes (server.max_body).")


def declared_size(headers: Mapping[bytes, bytes]) -> int | None:
    """The `Content-Length`, if there is one."""
    declared = headers.get(b"content-length", b"").strip()
    return int(declared) if declared.isdigit() else None


async def receive_body(
    receive: Receive, footprint: Footprint, limit: int, time_allowed: float
) -> bytes:
    """The whole body. It takes memory only as it arrives, so a client cannot book any ahead."""
    body = io.BytesIO()  # It gives up its bytes without a copy.
    try:
        async with asyncio.timeout(time_allowed):
            while (message := await receive())["type"] == "http.request":
                size = body.write(message.get("body", b""))
                if body.tell() > limit:
                    raise too_large(limit)
                await footprint.add_bytes(size)
                if not message.get("more_body"):
                    return body.getvalue()
    except TimeoutError:
        raise SlowRequest(
            f"The request's body did not arrive within {time_allowed:g} s (limits.request_time)."
        ) from None
    raise ClientLeft


async def decompress(body: bytes, encoding: bytes, footprint: Footprint, limit: int) -> bytes:
    """The body without its `Content-Encoding`. It is inflated in steps, each within the budget."""
    name = encoding.strip().lower().decode("latin-1")
    if name in ("", "identity"):
        return body
    if name not in ("gzip", "x-gzip", "deflate"):
        raise UnknownEncoding(f"Content-Encoding {name[:40]!r} is not supported; gzip is.")
    inflater, inflated, taken = zlib.decompressobj(_ANY_ZLIB_HEADER), io.BytesIO(), 0
    while not inflater.eof:
        packed = inflater.unconsumed_tail
        if not packed:
            packed = body[taken : taken + _PACKED_STEP]
            taken += len(packed)
        try:
            size = inflated.write(inflater.decompress(packed, _INFLATED_STEP))
        except zlib.error as error:
            raise InvalidRequest(f"The request's body is not valid {name}: {error}.") from None
        if not (size or packed):
            break
        if inflated.tell() > limit:
            raise too_large(limit)
        await footprint.add_bytes(size)
        await footprint.budget.take_turn(size + 8 * len(packed))
    if not inflater.eof or inflater.unused_data or taken < len(body):
        raise InvalidRequest(f"The request's body is not one whole {name} stream.")
    return inflated.getvalue()
