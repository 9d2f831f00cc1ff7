"""Settings of a model and its replicas: their health checks, queue and retries too."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    SecretStr,
    ValidationInfo,
    model_validator,
)

from gateway.config.cache import ModelCacheConfig
from gateway.config.tool_formats import ToolFormatConfig
from gateway.config.values import (
    Count,
    Delay,
    Duration,
    RelativePath,
    Section,
    beside,
    config_folder,
    replica_url,
)
from gateway.core.engines import ENGINES


class HealthConfig(Section):
    """How replicas are probed, and when one is taken out."""

    interval: Duration = 2
    """Time between two probes of a replica, and between two lookups of its host name."""
    timeout: Duration = 3
    """How long a probe waits for its answer."""


class QueueConfig(Section):
    """How requests wait for a replica."""

    size: Annotated[int, Field(ge=0)] = 1024
    """Requests that each key may have waiting for a place on a replica. More get a 429."""
    timeout: Duration = 60
    """The longest wait in the queue, after which a request gets a 429."""
    wait_for_replica: Delay = 10
    """How long a request is held while no replica is up and no fallback can answer."""


class RetryConfig(Section):
    """How often a request may go to another replica."""

    budget: Annotated[float, Field(ge=0)] = 0.2
    """Retries allowed, as a share of the requests of the last 10 seconds."""
    floor: Annotated[int, Field(ge=0)] = 10
    """Retries allowed in 10 seconds on top of that share, so that a quiet pool has some."""


Api = Literal["auto", "openai", "chat", "completions", "triton", "kserve"]
Balance = Literal["round_robin", "least_busy", "prefix", "adaptive"]
if TYPE_CHECKING:
    Engine = str
else:
    Engine = Literal[("auto", *ENGINES)]


def _hub_id_or_folder(text: str, info: ValidationInfo) -> str:
    folder = beside(config_folder(info), Path(text)).absolute()
    try:
        return str(folder) if text.startswith((".", "/", "~")) or folder.exists() else text
    except OSError as error:
        raise ValueError(f"cannot look for a folder of this name: {error.strerror}") from None


class ReplicaConfig(Section):
    """One server that holds the model."""

    url: Annotated[str, AfterValidator(replica_url)]
    """The server's address, with or without a scheme or `/v1`."""
    api: Api | None = None
    """Overrides the model's `api`."""
    engine: Engine | None = None
    """Overrides the model's `engine`."""
    model: str | None = None
    """Overrides the model's `model`."""
    weight: Annotated[float, Field(ge=0)] = 1
    """Its share of the requests. 0 drains it."""
    api_key: SecretStr | None = None
    """Sent to the replica as a bearer token."""
    headers: dict[str, SecretStr] = {}
    """Sent to the replica with every request."""
    resolve: bool | None = None
    """Treat each address of the host name as a replica. Default: for plain HTTP, off loopback."""
    metrics_port: Annotated[int, Field(ge=1, le=65535)] | None = None
    """The port of its `/metrics`, if that is not the URL's. Triton's is 8002."""

    @model_validator(mode="before")
    @classmethod
    def _from_url(cls, value: object) -> object:
        return {"url": value} if isinstance(value, str) else value

    def request_headers(self) -> tuple[tuple[str, str], ...]:
        """What goes with every request to it, secrets included."""
        headers = {name.lower(): value.get_secret_value() for name, value in self.headers.items()}
        if self.api_key and (key := self.api_key.get_secret_value()):
            headers.setdefault("authorization", f"Bearer {key}")
        return tuple(headers.items())


class Timeouts(Section):
    """How long a replica may take."""

    connect: Duration = 2
    """To open a connection."""
    first_token: Duration = 120
    """From sending a streamed request to its first token."""
    idle: Duration = 60
    """Between two events of a stream."""
    total: Duration = 3600
    """For one replica's whole answer. An unstreamed request has no other limit."""


class TritonConfig(Section):
    """How to read a Triton model's text."""

    text: Literal["auto", "deltas", "cumulative"] = "auto"
    """Whether each streamed event holds new text or all so far. `auto` goes by the dialect."""
    token_ids: bool = True
    """Send token ids straight to the core model of a stock TensorRT-LLM ensemble or BLS."""


class KServeConfig(Section):
    """The tensors of a model behind Triton's `infer`."""

    output: str | None = None
    """The output tensor to read, where a model has several."""
    pooling: Literal["auto", "mean", "cls", "last"] = "auto"
    """How token vectors become one embedding. `auto` reads the model's own files, else mean."""
    normalize: bool = True
    """Scale embeddings to length 1."""
    activation: Literal["auto", "softmax", "sigmoid", "none"] = "auto"
    """What turns logits into probabilities. `auto` goes by `config.json` and the label count."""


class ModelConfig(Section):
    """One model: its replicas, its files and its settings."""

    backends: Annotated[
        list[ReplicaConfig],
        BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
    ]
    """The replicas: each a URL, or a mapping with one. With none, requests wait for some."""
    api: Api = "auto"
    """What the replicas speak. `openai` means both the chat and the completions route."""
    engine: Engine = "auto"
    """The product behind that API, which decides the quirks to work around."""
    model: str | None = None
    """Its name on the replicas. Default: the name here, or the only model that a replica has."""
    tokenizer: Annotated[str, AfterValidator(_hub_id_or_folder)] | None = None
    """A Hugging Face id or a folder: gives the chat template, special tokens and token counts."""
    tokenizer_revision: Annotated[str, Field(min_length=1)] = "main"
    """The branch, tag or commit of a `tokenizer` on the hub."""
    chat_template: RelativePath | None = None
    """A Jinja file that overrides the tokenizer's template."""
    tool_format: str | ToolFormatConfig = "auto"
    """How the model writes tool calls: `auto`, `prompt`, a format's name, or a description."""
    context_length: Count | None = None
    """Default: asked of the replica, else read from the model's `config.json`."""
    default_max_tokens: Count = 4096
    """The limit sent when neither the client nor the known context gives one."""
    system_prompt: str | None = None
    """Added to conversations that have no system message."""
    control_tokens: Literal["escape", "allow", "reject"] = "escape"
    """What to do with turn markers typed in user and tool messages."""
    balance: Balance = "round_robin"
    """How a replica is chosen. `adaptive` is the best for most pools."""
    max_concurrency: Count | None = None
    """Requests that each worker sends to one replica at a time. Default: unlimited."""
    max_total_concurrency: Count | None = None
    """The same, for all workers and instances on the Redis together. Default: unlimited."""
    timeouts: Timeouts = Timeouts()
    queue: QueueConfig = QueueConfig()
    health: HealthConfig = HealthConfig()
    retry: RetryConfig = RetryConfig()
    cache: ModelCacheConfig = ModelCacheConfig()
    defaults: dict[str, Any] = {}
    """Request fields used where the client gives none. `n` is for chat and completions only."""
    drop_params: list[str] = []
    """Request fields to leave out, and name in `x-gateway-dropped`."""
    fallback: list[str] = []
    """Models to try, in order, when this one's replicas fail."""
    revision: str = ""
    """Change it when the weights change, to leave old cache entries behind."""
    labels: list[str] | None = None
    """A classifier's labels. Default: `id2label` in the model's `config.json`."""
    triton: TritonConfig = TritonConfig()
    kserve: KServeConfig = KServeConfig()
