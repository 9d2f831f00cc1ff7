"""Fuzzes the reader of server-sent events against the standard's own steps."""

import re
import sys

import atheris

from fuzz.inputs import cuttings, spell

with atheris.instrument_imports(include=["gateway.core.sse"]):
    from gateway.core.errors import ReplicaError
    from gateway.core.sse import EventReader

BOM = b"\xef\xbb\xbf"
FRAGMENTS = [b"data", b"data:", b"data: ", b"error:", b"event:", b"\n\n", b"\r\n", BOM, b"\xff"]


def reference(stream: bytes) -> tuple[list[bytes], bytes, int]:
    """The events, the unfinished one, and the most that a reader had to hold."""
    *lines, rest = re.split(rb"\r\n|\r|\n", stream.removeprefix(BOM))
    events, data, size, most = [], [], 0, 0
    for number, line in enumerate([*lines, rest]):
        most = max(most, size + len(line))
        name, colon, value = line.partition(b":")
        if name == b"data" or (name == b"error" and colon):
            value = value.removeprefix(b" ")
            data.append(value if name == b"data" else b'{"error":%b}' % value)
            size += len(line)
        elif not line and data and number < len(lines):
            events.append(b"\n".join(data))
            data, size = [], 0
    return events, b"\n".join(data), most


def read_one(data: bytes) -> None:
    """One byte is the limit, and two are cuts. The others spell the stream."""
    if len(data) < 3:
        return
    limit, stream = data[0], spell(data[3:], FRAGMENTS)
    events, unfinished, most = reference(stream)
    for pieces in cuttings(stream, data[1:3]):
        reader = EventReader(limit)
        try:
            read = [event for piece in pieces for event in reader.feed(piece)]
        except ReplicaError:
            assert most + len(BOM) > limit, (limit, pieces)
        else:
            assert most <= limit, (limit, pieces)
            assert (read, reader.unfinished) == (events, unfinished), pieces


if __name__ == "__main__":
    atheris.Setup(sys.argv, read_one)
    atheris.Fuzz()
