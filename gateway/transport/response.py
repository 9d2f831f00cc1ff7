"""Reads HTTP/1.1 responses from bytes, however they are cut. No I/O."""

import httptools

from gateway.core.errors import ReplicaError
from gateway.transport.exchange import (
    Head,
    compressed,
    headers_too_large,
    not_http,
)


def add_header(headers: dict[bytes, bytes], name: bytes, value: bytes) -> None:
    """Add a header under its name in lower case. Repeated values are joined by commas."""
    name, value = name.lower(), value.strip()
    headers[name] = headers[name] + b", " + value if name in headers else value


def is_compressed(headers: dict[bytes, bytes]) -> bool:
    """Whether the body has any encoding other than chunks."""
    return (
        headers.get(b"content-encoding", b"").lower() not in (b"", b"identity")
        or headers.get(b"transfer-encoding", b"chunked").lower() != b"chunked"
    )


class ResponseReader:
    """A parser of one connection's responses. The `on_` methods are for httptools."""

    def __init__(self, max_headers: int) -> None:
        self._max_headers = max_headers
        self._pieces: list[bytes] = []
        self.on_body = self._pieces.append
        self._parser = httptools.HttpResponseParser(self)
        self.expect_response()

    def expect_response(self) -> None:
        """Get ready for the next response."""
        self.has_head = False
        self.ends_at_close = False
        self.complete = False
        self.reusable = False
        self.error: ReplicaError | None = None
        self._head: Head | None = None
        self._headers: dict[bytes, bytes] = {}
        self._allowance = self._max_headers

    def feed(self, data: bytes) -> tuple[Head | None, bytes]:
        """The head, if these bytes ended it, and their share of the body.

        A fault is left in `error`, so that what came before it is not lost.
        """
        try:
            if self.has_head:
                self._parse_body(data)
            else:
                self._parse_head(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            # Rubbish after a whole response spoils only the connection.
            self.reusable = False
            if not self.complete and self.error is None:
                self.error = not_http()
        head, self._head = self._head, None
        body = b"".join(self._pieces)
        self._pieces.clear()
        return head, body

    def _parse_head(self, data: bytes) -> None:
        allowance = self._allowance
        self._parser.feed_data(data[:allowance])
        if self.has_head:
            self._allowance = self._max_headers
            if len(data) > allowance:
                self._parser.feed_data(data[allowance:])
        else:
            self._spend(len(data))

    def _parse_body(self, data: bytes) -> None:
        self._parser.feed_data(data)
        if self._pieces:
            self._allowance = self._max_headers
        elif not self.complete:
            # Trailers, which the parser would collect without end.
            self._spend(len(data))

    def _spend(self, size: int) -> None:
        self._allowance -= size
        if self._allowance <= 0:
            self.error = headers_too_large(self._max_headers)

    def on_message_begin(self) -> None:
        """Refuse a response that no request has asked for."""
        if self.complete:
            raise ValueError("A response that nobody asked for.")

    def on_header(self, name: bytes, value: bytes) -> None:
        """Take one header. Trailers are ignored."""
        if not self.has_head:
            add_header(self._headers, name, value)

    def on_headers_complete(self) -> None:
        """Check the head. An interim response is skipped."""
        status, headers = self._parser.get_status_code(), self._headers
        if status < 200:
            self._headers = {}
            return
        if is_compressed(headers):
            self.error = compressed()
            raise self.error
        self.has_head = True
        self.ends_at_close = (
            b"content-length" not in headers and b"transfer-encoding" not in headers
        )
        self._head = status, headers

    def on_message_complete(self) -> None:
        """Note the end, and whether the connection can be used again."""
        if self.has_head:
            self.complete = True
            self.reusable = self._parser.should_keep_alive()
