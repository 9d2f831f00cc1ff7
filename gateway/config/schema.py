"""The whole of `config.yaml`."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from gateway.config.cache import CacheConfig, RedisConfig
from gateway.config.keys import KeyConfig
from gateway.config.models import ModelConfig, ReplicaConfig
from gateway.config.observe import LogConfig, TracingConfig
from gateway.config.values import (
    Count,
    Delay,
    Duration,
    RelativePath,
    Section,
    Size,
    listening_host,
    web_origin,
)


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
