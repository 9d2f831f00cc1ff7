"""Settings of logs and traces."""

import re
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator

from gateway.config.values import Section


def _level(value: object) -> object:
    if not isinstance(value, str):
        return value
    return "warning" if value.lower() == "warn" else value.lower()


def _collector_url(text: str) -> str:
    text = text.strip()
    if not text:
        return text
    parts = urlsplit(text if "://" in text else f"http://{text}")
    valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    if not valid or re.search(r"\s", text):
        raise ValueError("expected an http or https URL, such as http://otel:4318")
    if parts.username is not None or parts.query or parts.fragment:
        raise ValueError(
            "expected a URL without credentials or a query; set OTEL_EXPORTER_OTLP_HEADERS"
        )
    return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1/traces')}"


class LogConfig(Section):
    level: Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(_level)] = "info"
    """The least severe messages to write. It does not affect the lines for requests."""
    requests: bool = True
    """Write one line for each request."""


class TracingConfig(Section):
    endpoint: Annotated[str, AfterValidator(_collector_url)] = ""
    """An OTLP/HTTP collector, such as `http://otel:4318`. Needs the `otel` extra."""
