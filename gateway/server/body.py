"""Reads a request's body, within the limits."""

import asyncio
import zlib
from collections.abc import Mapping
from functools import partial

from starlette.types import Receive

from gateway.core.concurrency import off_loop_if_heavy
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
    pieces, size = [], 0
    try:
        async with asyncio.timeout(time_allowed):
            while (message := await receive())["type"] == "http.request":
                pieces.append(piece := message.get("body", b""))
                if (size := size + len(piece)) > limit:
                    raise too_large(limit)
                await footprint.add_bytes(len(piece))
                if not message.get("more_body"):
                    break
            else:
                raise ClientLeft
    except TimeoutError:
        raise SlowRequest(
            f"The request's body did not arrive within {time_allowed:g} s (limits.request_time)."
        ) from None
    return await _joined(pieces)


async def decompress(body: bytes, encoding: bytes, footprint: Footprint, limit: int) -> bytes:
    """The body without its `Content-Encoding`. It is inflated in steps, each within the budget."""
    name = encoding.strip().lower().decode("latin-1")
    if name in ("", "identity"):
        return body
    if name not in ("gzip", "x-gzip", "deflate"):
        raise UnknownEncoding(f"Content-Encoding {name[:40]!r} is not supported; gzip is.")
    inflater, pieces, taken, size = zlib.decompressobj(_ANY_ZLIB_HEADER), [], 0, 0
    while not inflater.eof:
        packed = inflater.unconsumed_tail
        if not packed:
            packed = body[taken : taken + _PACKED_STEP]
            taken += len(packed)
        try:
            pieces.append(piece := inflater.decompress(packed, _INFLATED_STEP))
        except zlib.error as error:
            raise InvalidRequest(f"The request's body is not valid {name}: {error}.") from None
        if not (piece or packed):
            break
        if (size := size + len(piece)) > limit:
            raise too_large(limit)
        await footprint.add_bytes(len(piece))
        await footprint.budget.take_turn(len(piece) + 8 * len(packed))
    if not inflater.eof or inflater.unused_data or taken < len(body):
        raise InvalidRequest(f"The request's body is not one whole {name} stream.")
    return await _joined(pieces)


async def _joined(pieces: list[bytes]) -> bytes:
    """CPython lets other threads run while it joins a megabyte or more."""
    return await off_loop_if_heavy(partial(b"".join, pieces))
