"""Settings of logs and traces."""

from typing import Literal

from gateway.config.values import Section


class LogConfig(Section):
    level: Literal["debug", "info", "warning", "error"] = "info"
    """The least severe messages to write."""
    requests: bool = True
    """Write one line for each request."""


class TracingConfig(Section):
    endpoint: str = ""
    """An OTLP/HTTP collector, such as `http://otel:4318`. Needs the `otel` extra."""
