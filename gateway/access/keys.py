"""Who is let in: the secrets that open each key, and who may use `/admin` without one."""

import errno
import hashlib
import ipaddress
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from urllib.parse import urlsplit

from gateway.config.document import decode
from gateway.config.schema import KeyConfig
from gateway.config.values import as_list
from gateway.core.errors import Forbidden, Unauthorized

_FILE_CHECK_INTERVAL = 0.5


class Secret:
    """One secret of a key. Only its hash is kept, so timing tells nothing of a guess."""

    def __init__(self, key: KeyConfig, digest: bytes, file: Path | None = None) -> None:
        self.digest = digest
        self._expires = key.expires
        self._file = file
        self._next_check = 0.0

    def refusal(self) -> Unauthorized | None:
        """Why it is not valid now, if it has expired or its file no longer holds it."""
        if self._expires and time.time() > self._expires.timestamp():
            return Unauthorized(f"The API key expired on {self._expires:%Y-%m-%d at %H:%M %Z}.")
        # Not left to a reload, which a mistake elsewhere in the config would prevent.
        if self._file and (now := time.monotonic()) >= self._next_check:
            if not _still_holds(self._file, self.digest):
                return Unauthorized("The API key has been revoked.")
            self._next_check = now + _FILE_CHECK_INTERVAL
        return None


def secrets_of(key: KeyConfig) -> Iterator[Secret]:
    """The key's secrets, less those whose file is gone or empty."""
    for secret in as_list(key.key):
        yield Secret(key, digest_of(secret.get_secret_value().strip().encode()))
    for hexadecimal in as_list(key.key_sha256):
        yield Secret(key, bytes.fromhex(hexadecimal))
    for file in as_list(key.key_file):
        if text := _read(file):
            yield Secret(key, digest_of(text.encode()), file)


def digest_of(secret: bytes) -> bytes:
    """The hash by which a secret is looked up."""
    return hashlib.sha256(secret).digest()


def revocations(keys: list[KeyConfig]) -> Iterator[str]:
    """A sentence for each `key_file` that gives no secret."""
    for key in keys:
        files = as_list(key.key_file)
        for number, file in enumerate(files):
            if not _read(file):
                # Without the path, which may be the secret itself, given by mistake.
                setting = "key_file" if len(files) == 1 else f"key_file[{number}]"
                yield (
                    f"The {setting} of {key.name!r} is missing, empty or cannot be read, "
                    "so its secret is revoked."
                )


def _still_holds(file: Path, digest: bytes) -> bool:
    try:
        return file.is_file() and digest_of(decode(file.read_bytes()).strip().encode()) == digest
    except OSError as error:
        return error.errno in (errno.EMFILE, errno.ENFILE)  # A busy worker must not revoke keys.
    except ValueError:
        return False


def _read(file: Path) -> str:
    try:
        return decode(file.read_bytes()).strip() if file.is_file() else ""
    except (OSError, ValueError):
        return ""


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
