"""Hosts and URLs, read as people write or paste them."""

import ipaddress
import re
from urllib.parse import SplitResult, urlsplit

# The last label is not all digits, so that a lone port or a cut IPv4 address is no name.
_HOST_NAME = re.compile(r"([\w-]{1,63}\.)*(?!\d+\.?$)[\w-]{1,63}\.?")
# `http:/gpu-1` and `http//gpu-1` would name the host `http`.
_BROKEN_SCHEME = re.compile(r"https?(:/|:?\\|//)", re.IGNORECASE)
_OWN_ROUTE = re.compile(r"(/v1(/chat/completions|/completions|/embeddings|/models)?|/v2)$")


def is_host(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return _HOST_NAME.fullmatch(text) is not None
    return True


def http_url(text: str, example: str, for_credentials: str) -> SplitResult:
    """The parts of a URL, less its final slash. Messages never quote it: it may hold a password."""
    text = text.strip()
    expected = ValueError(f"expected one http or https URL, such as {example}")
    if text.count("://") > 1 or re.search(r"\s", text):
        raise expected
    if "://" not in text and _BROKEN_SCHEME.match(text):
        raise expected
    try:
        parts = urlsplit(text if "://" in text else f"http://{text}")
        if parts.port == 0:
            raise ValueError
    except ValueError:
        raise ValueError("expected a URL with a valid host, and a port from 1 to 65535") from None
    if parts.scheme not in ("http", "https") or not is_host(parts.hostname or ""):
        raise expected
    if parts.username is not None or parts.query or parts.fragment:
        raise ValueError(f"expected a URL without credentials or a query; {for_credentials}")
    return parts._replace(path=parts.path.rstrip("/"))


def replica_url(text: str) -> str:
    parts = http_url(text, "http://gpu-1:8000", "use api_key or headers")
    if re.search(r"/v2/models(/|$)", parts.path):
        raise ValueError("expected the URL to end before /v2; the model's name goes in `model`")
    return parts._replace(path=_OWN_ROUTE.sub("", parts.path)).geturl()


def collector_url(text: str) -> str:
    if not text.strip():
        return ""
    parts = http_url(text, "http://otel:4318", "set OTEL_EXPORTER_OTLP_HEADERS")
    return parts._replace(path=parts.path.removesuffix("/v1/traces")).geturl()


def listening_host(text: str) -> str:
    host = text.strip().removeprefix("[").removesuffix("]")
    if not is_host(host):
        raise ValueError("expected an address such as 127.0.0.1 or ::, with no scheme or port")
    return host


def web_origin(text: str) -> str:
    """As browsers send it in `Origin`, with which it is compared letter by letter."""
    origin = text.strip().lower().removesuffix("/")
    if origin != "*" and not re.fullmatch(r"[a-z][a-z0-9+.-]*://[^\s/?#@*,]+", origin):
        raise ValueError("expected * or a scheme and a host, such as https://chat.example.com")
    return origin.removesuffix(":443" if origin.startswith("https:") else ":80")
