"""The table of engines: every inference server that the gateway knows, and how it behaves.

A new server is one row of `ENGINES`. The config's `engine` values, probing, request encoding and
`gateway check` all read this table. No other code tests an engine's name: a new difference
between servers is a new column, whose default suits a server that lacks the quirk.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

_EMBED = {"embed": "/v1/embeddings"}


@dataclass(frozen=True, slots=True, kw_only=True)
class PoolingRoutes:
    """An engine's routes for embeddings, classes and scores."""

    # By task. Without a route for scores, the one for reranking gives them.
    paths: Mapping[str, str]
    # Whether it takes vLLM's options, conversations and images.
    takes_options: bool = False
    takes_ids: bool = True
    # Whether it embeds objects, such as {text, image}.
    takes_objects: bool = False
    # Whether it classifies only one list of token ids at a time.
    one_id_list: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class MetricNames:
    """An engine's Prometheus series for each of `EngineMetrics`: `name`, or `name{label="x"}`."""

    pages: tuple[str, ...] = ("/metrics",)  # The first that exists is read.
    waiting: str | None = None
    running: str | None = None
    # Only counters that move while a request runs, not at its end.
    progress: tuple[str, ...] = ()
    cache_tokens: str | None = None
    # If given, the size is the product of these labels of `cache_tokens`, and not its value.
    cache_labels: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class EngineMetrics:
    """What a replica reports of itself, counting all its clients. None where it does not say."""

    waiting: float | None = None  # Requests that it has not begun.
    running: float | None = None
    # Changes whenever the engine generates. It may stand still during a long prefill.
    progress: float | None = None
    cache_tokens: float | None = None  # The size of its KV cache.


@dataclass(frozen=True, slots=True, kw_only=True)
class Engine:
    """One row of the table: what one kind of server takes, and where it departs from its API."""

    # The family of routes that it speaks.
    protocol: Literal["openai", "triton"] = "openai"
    # True only for the row that stands for all unrecognised servers.
    unknown: bool = False

    # Probing. None of these routes may generate text or load a model.

    # Its `owned_by` in `/v1/models`.
    owner: str | None = None
    # The route that tells whether it is well.
    health: str | None = "/health"
    # The route that gives its `version`.
    version_page: str | None = None
    # The route that gives its `chat_template`, `bos_token` and `eos_token`.
    template_page: str | None = None
    # Whether it refuses a model name that it does not list.
    checks_model: bool = False
    # Its own figures of load and progress.
    metrics: MetricNames | None = None

    # Requests for text.

    # See `Backend.handles`.
    handles: frozenset[str] = frozenset()
    # Known fields that it accepts without effect.
    ignores: frozenset[str] = frozenset()
    # Our name for a field, and its own.
    renames: Mapping[str, str] = field(default_factory=dict)
    # From this version on, it ignores the `guided_*` fields and reads `structured_outputs`.
    structured_outputs_since: tuple[int, ...] | None = None

    # Its chat route.

    # Whether it tokenises the rendered template with special tokens added, such as a BOS.
    chat_adds_special_tokens: bool = False

    # Its completions route.

    # False if it wraps the prompt in a chat template of its own.
    raw: bool = True
    # The tokens after which it stops if a request gives no limit.
    default_limit: int | None = None
    # The field that takes a JSON schema.
    guided_by: str | None = None
    # Whether `add_special_tokens: false` is known to stop it adding a BOS.
    bos_switch: bool = False
    # A field that lists special tokens to keep, if it has no `skip_special_tokens`.
    keeps_tokens_by: str | None = None
    # What the operator must do so that it keeps special tokens, if no request can ask for that.
    to_keep_tokens: str | None = None

    # Its other routes.

    # Whose shape its tokenizer routes have. See `backends/tokens.py`.
    token_routes: Literal["vllm", "sglang", "llama.cpp"] | None = None
    pooling: PoolingRoutes | None = None


_VLLM_ONLY = frozenset(
    {
        *("best_of", "use_beam_search", "length_penalty", "bad_words", "allowed_token_ids"),
        *("prompt_logprobs", "prompt_embeds", "add_special_tokens", "truncate_prompt_tokens"),
        *("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"),
    }
)
_VLLM_AND_SGLANG_ONLY = _VLLM_ONLY | {
    *("min_tokens", "stop_token_ids", "include_stop_str_in_output", "priority", "cache_salt"),
    *("skip_special_tokens", "spaces_between_special_tokens", "suffix"),
}
_AS_OPENAI = frozenset({"n", "prompts", "token_ids", "echo"})
_VLLM_PROGRESS = ("vllm:generation_tokens_total", "vllm:prompt_tokens_total")
_VLLM_POOLING = PoolingRoutes(
    paths=_EMBED | {task: f"/{task}" for task in ("classify", "score", "rerank", "pooling")},
    takes_options=True,
)

ENGINES: dict[str, Engine] = {
    "vllm": Engine(
        owner="vllm",
        version_page="/version",
        checks_model=True,
        metrics=MetricNames(
            waiting="vllm:num_requests_waiting",
            running="vllm:num_requests_running",
            progress=_VLLM_PROGRESS,
            cache_tokens="vllm:cache_config_info",
            cache_labels=("block_size", "num_gpu_blocks"),
        ),
        handles=_AS_OPENAI | {"truncate_prompt_tokens"},
        structured_outputs_since=(0, 12),
        default_limit=16,
        guided_by="response_format",
        bos_switch=True,
        token_routes="vllm",
        pooling=_VLLM_POOLING,
    ),
    "sglang": Engine(
        owner="sglang",
        health=None,
        metrics=MetricNames(
            waiting="sglang:num_queue_reqs",
            running="sglang:num_running_reqs",
            # Its `generation_tokens_total` moves only when a request ends.
            progress=("sglang:realtime_tokens_total",),
            cache_tokens="sglang:max_total_num_tokens",
        ),
        handles=_AS_OPENAI,
        ignores=_VLLM_ONLY | {"suffix"},
        renames={"include_stop_str_in_output": "no_stop_trim"},
        default_limit=16,
        guided_by="response_format",
        token_routes="sglang",
        pooling=PoolingRoutes(
            # Its /v1/score is something else: the probabilities of given tokens.
            paths=_EMBED | {"classify": "/v1/classify", "rerank": "/v1/rerank"},
            takes_objects=True,
            one_id_list=True,
        ),
    ),
    "llama.cpp": Engine(
        owner="llamacpp",
        template_page="/props",
        metrics=MetricNames(
            pages=("/metrics", "/metrics?model={model}"),  # The second is for its router mode.
            waiting="llamacpp:requests_deferred",
            running="llamacpp:requests_processing",
            progress=("llamacpp:n_decode_total",),
        ),
        # It refuses more choices than it has slots, and counts one prompt of a list.
        handles=frozenset({"token_ids"}),
        ignores=_VLLM_AND_SGLANG_ONLY,
        renames={"repetition_penalty": "repeat_penalty"},
        chat_adds_special_tokens=True,
        guided_by="json_schema",
        keeps_tokens_by="preserved_tokens",
        token_routes="llama.cpp",
        pooling=PoolingRoutes(paths=_EMBED | {"rerank": "/v1/rerank"}),
    ),
    "ollama": Engine(
        owner="library",
        health=None,
        checks_model=True,
        ignores=_VLLM_AND_SGLANG_ONLY - {"suffix"}
        | {"top_k", "min_p", "repetition_penalty", "ignore_eos", "logit_bias"},
        renames={"max_completion_tokens": "max_tokens"},
        raw=False,
        pooling=PoolingRoutes(paths=_EMBED, takes_ids=False),
    ),
    "generic": Engine(
        unknown=True,
        handles=_AS_OPENAI,
        to_keep_tokens="See that the server heeds `skip_special_tokens: false`.",
        token_routes="vllm",
        pooling=_VLLM_POOLING,
    ),
    # A Triton model's inputs are read from its metadata, by the dialect of the row's name.
    "triton-vllm": Engine(protocol="triton", metrics=MetricNames(progress=_VLLM_PROGRESS)),
    "triton-trtllm": Engine(
        protocol="triton",
        metrics=MetricNames(
            waiting='nv_trt_llm_request_metrics{request_type="waiting"}',
            running='nv_trt_llm_request_metrics{request_type="active"}',
            progress=('nv_trt_llm_general_metrics{general_type="iteration_counter"}',),
        ),
        to_keep_tokens="Set skip_special_tokens to false in the postprocessing model.",
    ),
    "triton-llmapi": Engine(protocol="triton"),
    # Any other model on Triton, such as a classifier.
    "triton": Engine(protocol="triton"),
}
