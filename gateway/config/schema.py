"""The whole of `config.yaml`, with the settings of the server, keys, logs and traces."""

import contextlib
import re
from datetime import UTC, date, datetime, time
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr

from gateway.config.cache import CacheConfig, RedisConfig
from gateway.config.models import ModelConfig, ReplicaConfig
from gateway.config.values import (
    Count,
    Delay,
    Duration,
    RelativePath,
    Section,
    Size,
    collector_url,
    listening_host,
    web_origin,
)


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


def _sha256(text: str) -> str:
    if not re.fullmatch(r"[0-9a-fA-F]{64}", text.strip()):
        raise ValueError("expected the 64 hex digits of a SHA-256 hash")
    return text.strip().lower()


def _moment(value: object) -> datetime:
    """A date stands for the end of that day. Without a time zone, it is UTC."""
    if isinstance(value, str | date):
        text = str(value).strip()
        with contextlib.suppress(ValueError):
            return datetime.combine(date.fromisoformat(text), time.max, UTC)
        with contextlib.suppress(ValueError):
            moment = datetime.fromisoformat(text)
            return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
    raise ValueError("expected a date such as 2027-06-30, or a time such as 2027-06-30T18:00Z")


Sha256 = Annotated[str, AfterValidator(_sha256)]


class KeyConfig(Section):
    """One client's key: its secrets, its rights and its limits."""

    name: str
    """Stands for the key in logs and metrics."""
    key: SecretStr | list[SecretStr] | None = None
    """The secret, usually `${A_VARIABLE}`. In a list, every secret is valid."""
    key_file: RelativePath | list[RelativePath] | None = None
    """A file that holds the secret, in place of `key`. Deleting it revokes the secret."""
    key_sha256: Sha256 | list[Sha256] | None = None
    """The secret's SHA-256 hash in hex, in place of `key`."""
    expires: Annotated[datetime, BeforeValidator(_moment)] | None = None
    """The last day, in UTC, or the last moment at which it is valid. Default: never."""
    models: list[str] | None = None
    """The models and aliases that it may use. Default: all."""
    fallback: Literal["any", "listed"] = "any"
    """`listed` keeps its prompts from fallback models that are not in `models`."""
    requests_per_minute: Count | None = None
    """Default: unlimited."""
    tokens_per_minute: Count | None = None
    """Prompt and completion tokens together. Default: unlimited."""
    tokens_per_day: Count | None = None
    """The same, over the last 24 hours. Default: unlimited."""
    priority: Literal["high", "normal", "low"] = "normal"
    """Its rank in a model's queue. Under `adaptive`, `low` takes only the capacity that is left."""
    max_concurrency: Count | None = None
    """Requests that it may have on replicas at a time. More wait. Default: unlimited."""
    admin: bool = False
    """Whether it may use `/admin`."""


class ServerConfig(Section):
    """How the gateway listens, and how it stops."""

    host: Annotated[str, AfterValidator(listening_host)] = "127.0.0.1"
    """The address to listen on."""
    port: Annotated[int, Field(ge=0, le=65535)] = 4000
    """The port to listen on."""
    workers: Count = 1
    """Processes that serve requests."""
    max_body: Size = 32 * 2**20
    """The largest request body, before and after decompression."""
    heartbeat: Duration = 15
    """A stream that has been silent for this long gets a keep-alive."""
    stream_interval: Delay = 0
    """After its first token, read and write a stream at most this often. It saves CPU."""
    shutdown_delay: Delay = 0
    """After SIGTERM, `/ready` says 503 for this long before the port closes."""
    shutdown_grace: Duration = 120
    """How long answers under way may take to finish after that."""
    cors_origins: list[Annotated[str, AfterValidator(web_origin)]] = []
    """Web origins that may call the gateway from a browser; `*` for any."""


class Limits(Section):
    """Bounds on what clients and replicas may send."""

    connections: Count = 20_000
    """Client connections of each worker. At the limit, idle and slow ones give way first."""
    bytes_in_flight: Size = 512 * 2**20
    """Request bodies and their copies, for each worker."""
    request_time: Duration = 60
    """The time that a client may take to send its request."""
    json_depth: Annotated[int, Field(ge=8, le=200)] = 100
    """How deeply a request's JSON may nest."""
    json_containers: Count = 1_000_000
    """Objects and arrays in a request's JSON."""
    json_values: Count = 2_000_000
    """Values of any kind in a request's JSON."""
    messages: Count = 20_000
    """Messages in a conversation."""
    tools: Count = 1024
    """Tools in a request."""
    choices: Count = 256
    """Answers to one request: `n` or `best_of`, times the number of prompts."""
    inputs: Count = 8192
    """Inputs of an embedding, classification or scoring request."""
    stop_strings: Count = 64
    """Stop strings in a request."""
    stop_length: Count = 1024
    """Characters in a stop string."""
    render_time: Duration = 10
    """The time that a chat template may take."""
    max_prompt: Size = 64 * 2**20
    """The text that a chat template may produce."""
    max_event: Size = 16 * 2**20
    """One event of a replica's stream."""
    max_headers: Size = 64 * 2**10
    """The header block of a replica's answer."""
    max_answer: Size = 256 * 2**20
    """All of a replica's answer, as sent."""


class TlsConfig(Section):
    """Certificates for talking to https replicas."""

    ca_file: RelativePath | None = None
    """Certificates to trust for https replicas, besides the system's."""
    cert_file: RelativePath | None = None
    """A client certificate, with its chain, for https replicas that ask for one."""
    key_file: RelativePath | None = None
    """Its private key, without a passphrase. Default: in `cert_file`."""


class ResponsesConfig(Section):
    """What the Responses API keeps between requests."""

    store: bool = False
    """Keep responses and their prompts, for `previous_response_id` and item references."""
    ttl: Duration = 86_400
    """How long a response is kept."""


def _with_a_share(shares: dict[str, float]) -> dict[str, float]:
    if not any(shares.values()):
        raise ValueError("expected a model with a weight above 0")
    return shares


def _one_model(value: object) -> object:
    return {str(value): 1} if isinstance(value, str | int | float) else value


_Shares = dict[str, Annotated[float, Field(ge=0)]]
Alias = Annotated[
    _Shares,
    AfterValidator(_with_a_share),
    BeforeValidator(_one_model, json_schema_input_type=str | _Shares),
]


class Config(Section):
    """All settings."""

    server: ServerConfig = ServerConfig()
    transport: Literal["native", "httpx"] = "native"
    """The HTTP client for replicas. `httpx` is slower, and honours `HTTPS_PROXY` and its kin."""
    tls: TlsConfig = TlsConfig()
    redis: RedisConfig = RedisConfig()
    cache: CacheConfig = CacheConfig()
    responses: ResponsesConfig = ResponsesConfig()
    limits: Limits = Limits()
    log: LogConfig = LogConfig()
    tracing: TracingConfig = TracingConfig()
    keys: list[KeyConfig] = []
    """The keys that clients may present. With none, no key is asked for."""
    models: dict[str, ModelConfig] = {}
    """The models, by the name that clients use."""
    aliases: dict[str, Alias] = {}
    """Other names, or patterns with `*`: each for a model, or for several with their weights."""
    discover: Annotated[
        list[ReplicaConfig],
        BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
    ] = []
    """Servers all of whose models are served, as they come and go. A configured model wins."""

    @property
    def discovered_settings(self) -> dict[str, Any]:
        """The settings of a discovered model, which only `serve --backend` can give."""
        return {}
