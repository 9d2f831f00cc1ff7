"""What the gateway reads of a replica's transcript or speech."""

import orjson

from gateway.backends.documents import WRONG_SHAPE, integer
from gateway.core.events import Usage

_BLANK_LINES = (b"\n\n", b"\n\r\n", b"\r\r")
_TOKEN_NAMES = (("input_tokens", "output_tokens"), ("prompt_tokens", "completion_tokens"))


def reported_usage(document: bytes | bytearray) -> Usage | None:
    """The tokens in a JSON answer or event. Many servers report seconds, or nothing."""
    if b'"usage"' not in document:
        return None
    for taken, given in _TOKEN_NAMES:
        try:
            usage = orjson.loads(document)["usage"]
            return Usage(integer(usage[taken]), integer(usage.get(given) or 0))
        except WRONG_SHAPE:
            continue
    return None


def whole_events(received: bytearray) -> bytes:
    """Take the server-sent events that are complete out of `received`."""
    ends = (received.rfind(gap) + len(gap) for gap in _BLANK_LINES if gap in received)
    end = max(ends, default=0)
    events = bytes(received[:end])
    del received[:end]
    return events
