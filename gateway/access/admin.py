"""Who may use `/admin` where there are no keys: only someone at this machine."""

import ipaddress
from collections.abc import Mapping
from urllib.parse import urlsplit

from gateway.core.errors import Forbidden

_PROXY_HEADERS = (
    b"forwarded",
    b"via",
    b"x-forwarded-for",
    b"x-forwarded-host",
    b"x-forwarded-proto",
    b"x-real-ip",
)


def require_local(headers: Mapping[bytes, bytes], client_host: str | None) -> None:
    """Raise `Forbidden` unless the request comes straight from a program on this machine."""
    host = headers.get(b"host", b"localhost").decode("latin-1").lower()
    client = _address(client_host or "")
    if client is None or not client.is_loopback:
        fault = "came from another address"
    elif any(name in headers for name in _PROXY_HEADERS):
        fault = "came through a proxy"
    elif not _is_beyond_dns(host):
        fault = "names a host other than localhost"
    elif _is_from_another_site(headers, host):
        fault = "came from a web page of another origin"
    else:
        return
    raise Forbidden(
        f"Without keys, /admin is open only to a loopback client, and this request {fault}. "
        "Add a key with 'admin: true' to the config."
    )


def _address(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def _is_beyond_dns(host: str) -> bool:
    """A web site can point its own name at 127.0.0.1, but cannot take one of these."""
    try:
        name = (urlsplit(f"//{host}").hostname or "").removesuffix(".")
    except ValueError:
        return False
    return name == "localhost" or name.endswith(".localhost") or _address(name) is not None


def _is_from_another_site(headers: Mapping[bytes, bytes], host: str) -> bool:
    origin = headers.get(b"origin")
    if origin is not None and origin.decode("latin-1").lower().partition("://")[2] != host:
        return True
    return headers.get(b"sec-fetch-site", b"none") not in (b"none", b"same-origin")
