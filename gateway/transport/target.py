"""An endpoint made ready for the wire, and the requests written to it."""

import re
from urllib.parse import quote, urlsplit

from gateway.config.values import HEADER_NAME, HEADER_VALUE, RESERVED_HEADERS
from gateway.core.errors import InvalidRequest, ReplicaUnreachable
from gateway.core.http import Endpoint, HttpRequest

_METHOD_AND_PATH = re.compile(r'[A-Z]+ (?:/[!"$-~]*)?')


class Target:
    __slots__ = ("_block", "_taken", "endpoint", "headers", "host", "port", "prefix", "tls")

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        try:
            url = urlsplit(endpoint.url)
            self.tls = url.scheme == "https"
            self.host = (url.hostname or "").encode("idna").decode()
            self.port = url.port or (443 if self.tls else 80)
            self.prefix = quote(url.path, safe="/%:@!$&'()*+,;=")
        except ValueError:
            raise ReplicaUnreachable("The replica's URL is not valid.") from None
        self.headers = {
            "host": bracketed(self.host) + (f":{url.port}" if url.port else ""),
            "user-agent": "inference-gateway",
            "accept-encoding": "identity",
        }
        for name, value in endpoint.headers:
            if name.lower() not in RESERVED_HEADERS:
                self.headers[name.lower()] = _checked(name, value)
        self._taken = RESERVED_HEADERS.union(self.headers)
        self._block = "".join(f"{name}: {value}\r\n" for name, value in self.headers.items())

    def own_headers(self, request: HttpRequest) -> list[tuple[str, str]]:
        """What the request adds to `headers`. Refuses whatever could break out of its line."""
        if not _METHOD_AND_PATH.fullmatch(f"{request.method} {request.path}"):
            raise InvalidRequest("The path for the replica holds characters that HTTP forbids.")
        headers = []
        if request.body or request.method != "GET":
            headers.append(("content-type", _checked("content-type", request.content_type)))
            headers.append(("content-length", str(len(request.body))))
        for name, value in request.headers:
            if name.lower() not in self._taken:
                headers.append((name, _checked(name, value)))
        return headers

    def encode(self, request: HttpRequest) -> bytes:
        head = f"{request.method} {self.prefix + request.path or '/'} HTTP/1.1\r\n{self._block}"
        for name, value in self.own_headers(request):
            head += f"{name}: {value}\r\n"
        return b"%b\r\n%b" % (head.encode("latin-1"), request.body)


def bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def _checked(name: str, value: str) -> str:
    if not HEADER_NAME.fullmatch(name):
        raise InvalidRequest("The name of a header holds characters that HTTP forbids.")
    if not HEADER_VALUE.fullmatch(value):
        raise InvalidRequest(f"The header {name} holds characters that HTTP forbids.")
    return value.strip(" \t")
