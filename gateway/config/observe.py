"""Settings of logs and traces."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator

from gateway.config.values import Section, collector_url


def _level(value: object) -> object:
    if not isinstance(value, str):
        return value
    return "warning" if value.lower() == "warn" else value.lower()


class LogConfig(Section):
    """What goes to standard output."""

    level: Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(_level)] = "info"
    """The least severe messages to write. It does not affect the lines for requests."""
    requests: bool = True
    """Write one line for each request."""
    replica_errors: bool = False
    """Also write replicas' own error text there. It may quote a prompt."""


class TracingConfig(Section):
    """Where spans go."""

    endpoint: Annotated[str, AfterValidator(collector_url)] = ""
    """An OTLP/HTTP collector, such as `http://otel:4318`. Needs the `otel` extra."""
