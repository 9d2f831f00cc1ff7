"""Kinds of value that settings share, read as people write them: sizes, times, paths, URLs."""

import ipaddress
import re
from pathlib import Path
from typing import Annotated, Any, TypeVar
from urllib.parse import SplitResult, urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    WithJsonSchema,
)

T = TypeVar("T")

_QUANTITY = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*([a-z]*)")
_SECONDS = {"": 1, "ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_MAX_DAYS = 36500  # Redis refuses expiry times that overflow.
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: 1024**power
    for power, prefix in enumerate("kmg", start=1)
    for suffix in ("", "b", "ib")
}

# The last label is not all digits, so that a lone port or a cut IPv4 address is no name.
_HOST_NAME = re.compile(r"([\w-]{1,63}\.)*(?!\d+\.?$)[\w-]{1,63}\.?")
# `http:/gpu-1` and `http//gpu-1` would name the host `http`.
_BROKEN_SCHEME = re.compile(r"https?(:/|:?\\|//)", re.IGNORECASE)
_OWN_ROUTE = re.compile(
    r"((/v1|/v2)?(/chat/completions|/completions|/embeddings)|/v1(/models)?|/v2)$"
)

# What may stand in a header that goes to a replica.
HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
HEADER_VALUE = re.compile(r"[\t\x20-\x7e\x80-\xff]*")

# These say how a message is framed and encoded, which only the transport knows.
RESERVED_HEADERS = frozenset(
    {
        "accept-encoding",
        "connection",
        "content-length",
        "content-type",
        "transfer-encoding",
        "upgrade",
    }
)


class Section(BaseModel):
    """A group of settings. A field's docstring is its entry in the reference and the schema."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        use_attribute_docstrings=True,
        validate_default=True,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
        hide_input_in_errors=True,
    )


def _quantity(value: object, units: dict[str, Any], expected: str) -> float:
    if isinstance(value, int | float) and not isinstance(value, bool):
        return value
    found = _QUANTITY.fullmatch(value.strip().lower()) if isinstance(value, str) else None
    if not found or found[2] not in units:
        raise ValueError(f"expected {expected}")
    return float(float(found[1]) * units[found[2]])


def _seconds(value: object) -> float:
    seconds = _quantity(value, _SECONDS, "a duration such as 500ms, 30s, 5m, 1h or 30")
    if seconds > _MAX_DAYS * _SECONDS["d"]:
        raise ValueError(f"expected at most {_MAX_DAYS}d")
    return seconds


def _bytes(value: object) -> float:
    return _quantity(value, _BYTES, "a size such as 512kB, 32MB or 1GB") // 1


def as_list(setting: T | list[T] | None) -> list[T]:
    """The values of a setting that takes one or a list."""
    if isinstance(setting, list):
        return setting
    return [] if setting is None else [setting]


def config_folder(info: ValidationInfo) -> Path:
    """The config file's folder, where relative paths start. The loader gives it as `folder`."""
    return Path((info.context or {}).get("folder", "."))


def beside(folder: Path, path: Path) -> Path:
    """The path with `~` expanded, taken from `folder` if it is relative."""
    try:
        return folder / path.expanduser()
    except (RuntimeError, ValueError):  # `~name`, where there is no such user.
        return folder / path


def _beside_config(path: Path, info: ValidationInfo) -> Path:
    return beside(config_folder(info), path)


def _described_as(kind: str, minimum: int | None = None) -> WithJsonSchema:
    bound = {} if minimum is None else {"minimum": minimum}
    return WithJsonSchema({"type": ["number", "string"], "x-kind": kind, **bound})


Duration = Annotated[float, Field(gt=0), BeforeValidator(_seconds), _described_as("duration")]
Delay = Annotated[float, Field(ge=0), BeforeValidator(_seconds), _described_as("duration", 0)]
Size = Annotated[int, Field(gt=0), BeforeValidator(_bytes), _described_as("size")]
Count = Annotated[int, Field(ge=1)]
RelativePath = Annotated[Path, AfterValidator(_beside_config)]


def is_host(text: str) -> bool:
    """Whether the text is a host name or an IP address."""
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return _HOST_NAME.fullmatch(text) is not None
    return True


def http_url(text: str, example: str, for_credentials: str, query: bool = False) -> SplitResult:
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
    if parts.username is not None or parts.fragment or (parts.query and not query):
        unwanted = "a fragment" if query else "a query"
        raise ValueError(f"expected a URL without credentials or {unwanted}; {for_credentials}")
    return parts._replace(path=parts.path.rstrip("/"))


def replica_url(text: str) -> str:
    """A replica's base URL, less a route such as `/v1` that was pasted with it."""
    parts = http_url(text, "http://gpu-1:8000", "use api_key or headers", query=True)
    if re.search(r"/v2/models(/|$)", parts.path):
        raise ValueError("expected the URL to end before /v2; the model's name goes in `model`")
    return parts._replace(path=_OWN_ROUTE.sub("", parts.path)).geturl()


def collector_url(text: str) -> str:
    """The base URL of an OpenTelemetry collector; empty for none."""
    if not text.strip():
        return ""
    parts = http_url(text, "http://otel:4318", "set OTEL_EXPORTER_OTLP_HEADERS")
    return parts._replace(path=parts.path.removesuffix("/v1/traces")).geturl()


def listening_host(text: str) -> str:
    """An address to listen on, without the brackets of IPv6."""
    host = text.strip().removeprefix("[").removesuffix("]")
    if not is_host(host):
        raise ValueError("expected an address such as 127.0.0.1 or ::, with no scheme or port")
    return host


def web_origin(text: str) -> str:
    """A web origin as browsers send it in `Origin`, with which it is compared letter by letter."""
    origin = text.strip().lower().removesuffix("/")
    if origin != "*" and not re.fullmatch(r"[a-z][a-z0-9+.-]*://[^\s/?#@*,]+", origin):
        raise ValueError("expected * or a scheme and a host, such as https://chat.example.com")
    return origin.removesuffix(":443" if origin.startswith("https:") else ":80")
