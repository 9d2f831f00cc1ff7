"""Server-sent events, read and written."""

from gateway.core.errors import ReplicaError

HEARTBEAT = b": keep-alive\n\n"
_BOM = b"\xef\xbb\xbf"
_CR = ord("\r")  # Bytes are searched several times faster for a number.


def encode_event(data: bytes, name: bytes | None = None) -> bytes:
    """`data` is one line."""
    if name is None:
        return b"data: %b\n\n" % data
    return b"event: %b\ndata: %b\n\n" % (name, data)


def _data_in(line: bytes) -> list[bytes]:
    name, colon, value = line.partition(b":")
    if name == b"data":
        return [value.removeprefix(b" ")]
    if name == b"error" and colon:
        # Not in the standard: llama.cpp wrote its errors so until September 2025.
        return [b'{"error":%b}' % value.removeprefix(b" ")]
    return []


class EventReader:
    """Turns bytes, cut anywhere, into the data of whole events."""

    __slots__ = ("_after_cr", "_between_events", "_data", "_line", "_max_size", "_size", "_started")

    def __init__(self, max_size: int) -> None:
        self._max_size = max_size
        self._line = bytearray()
        self._data: list[bytes] = []
        self._size = 0
        self._after_cr = False
        self._started = False
        self._between_events = False

    def feed(self, chunk: bytes) -> list[bytes]:
        if self._after_cr or _CR in chunk:
            chunk = self._unify_line_ends(chunk)
        if self._between_events:
            # Nearly every read is one whole event.
            line, _, rest = chunk.partition(b"\n")
            if rest == b"\n" and line[:6] == b"data: " and len(line) <= self._max_size:
                return [line[6:]]
        lines = chunk.split(b"\n")
        rest = lines.pop()
        if lines:
            if self._line:
                lines[0] = bytes(self._line) + lines[0]
                self._line.clear()
            if not self._started:
                self._started = True
                lines[0] = lines[0].removeprefix(_BOM)
        events = []
        for line in lines:
            if not line:
                if self._data:
                    events.append(b"\n".join(self._data))
                    self._data.clear()
                    self._size = 0
            elif line[:5] == b"data:" or line == b"data":
                self._data.append(line[6:] if line[5:6] == b" " else line[5:])
                self._size += len(line)
                if self._size > self._max_size:
                    raise self._too_large()
            else:
                self._read_other(line)
        if rest:
            self._line += rest
            if self._size + len(self._line) > self._max_size:
                raise self._too_large()
        self._between_events = self._started and not (self._line or self._data)
        return events

    @property
    def unfinished(self) -> bytes:
        """The data of an event that the stream began and did not end with a blank line."""
        line = bytes(self._line)
        return b"\n".join(self._data + _data_in(line if self._started else line.removeprefix(_BOM)))

    def _read_other(self, line: bytes) -> None:
        if self._size + len(line) > self._max_size:
            raise self._too_large()
        if data := _data_in(line):
            self._data += data
            self._size += len(line)

    def _unify_line_ends(self, chunk: bytes) -> bytes:
        if not chunk:
            return chunk
        if self._after_cr and chunk[:1] == b"\n":
            chunk = chunk[1:]
        self._after_cr = chunk[-1:] == b"\r"
        return chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")

    def _too_large(self) -> ReplicaError:
        return ReplicaError(
            f"The replica sent an event larger than {self._max_size} bytes (limits.max_event)."
        )
