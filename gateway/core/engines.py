"""The table of engines: every inference server that the gateway knows, and how it behaves.

A new server is one row of `ENGINES`. The config's `engine` values, probing, request encoding and
`gateway check` all read this table. No other code tests an engine's name: a new difference
between servers is a new column, whose default suits a server that lacks the quirk.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from gateway.core.parameters import DELIVERY, HINTS, KNOWN

_EMBED = {"embed": "/v1/embeddings"}


@dataclass(frozen=True, slots=True, kw_only=True)
class PoolingRoutes:
    """An engine's routes for embeddings, classes and scores."""

    # By task. Without a route for scores, the one for reranking gives them.
    paths: Mapping[str, str]
    # By task, a second path to try if the first is absent.
    other_paths: Mapping[str, str] = field(default_factory=dict)
    # Whether it takes vLLM's options, conversations and images.
    takes_options: bool = False
    takes_ids: bool = True
    # Whether it embeds objects, such as {text, image}.
    takes_objects: bool = False
    # Whether it classifies only one list of token ids at a time.
    one_id_list: bool = False
    # The inputs that one request may have, if its info page does not say.
    batch_size: int | None = None
    # The field that holds the documents to rerank.
    documents: str = "documents"
    # Whether it classifies as TEI does: `inputs` go in, and labels come out sorted by score.
    ranks_labels: bool = False


@dataclass(frozen=True, slots=True)
class InfoPage:
    """A JSON page on which an engine describes itself, and gives its `version`."""

    path: str
    # With all these keys, the page identifies the engine. Without any, it does not.
    keys: tuple[str, ...] = ()
    # A pattern that all the engine's model ids have, to tell it from servers that imitate the page.
    ids: str = ""
    # The keys that name its model, for an engine without a model list. The first present counts.
    model: tuple[str, ...] = ()
    context_length: str = ""
    # The key that gives the most inputs that one request may have.
    batch_size: str = ""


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
class Continuation:
    """How an engine's chat route continues a last assistant message, to resume a stream."""

    # The fields that ask for it. Without any, the engine does it unasked.
    fields: Mapping[str, bool] = field(default_factory=dict)
    # Whether the message goes through the chat template, which may trim or rearrange it.
    trims: bool = False
    # The reasoning that the message may have: that which has `finished`, or also `open` reasoning.
    reasoning: Literal["finished", "open"] | None = None
    # The route that gives the `prompt` for a chat. Without it, vLLM's token routes do.
    prompt_page: str | None = None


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
    # Whether a 503 from that route, once it has been well, means that it is shutting down.
    drains: bool = False
    info: InfoPage | None = None
    # The route that describes one model, as Ollama's does.
    model_page: str | None = None
    # The text routes that it always has. None if they depend on the model, and must be probed.
    apis: frozenset[str] | None = None
    # The route that gives its `chat_template`, `bos_token` and `eos_token`.
    template_page: str | None = None
    # The route that tokenises a chat, and so shows whether the model has a chat template.
    template_test: str | None = None
    # Whether its model is made of other models on the server, which are probed too.
    has_steps: bool = False
    # If it lists all these, they are the steps of its `ensemble`, and take no requests.
    listed_steps: frozenset[str] = frozenset()
    # Whether it refuses a model name that it does not list.
    checks_model: bool = False
    # Names that it gives to any model, which therefore say nothing of the model.
    placeholder_names: frozenset[str] = frozenset()
    # The `model` that selects a LoRA adapter.
    adapter_name: str = "{adapter}"
    # Its own figures of load and progress.
    metrics: MetricNames | None = None

    # Requests for text.

    # See `Backend.handles`.
    handles: frozenset[str] = frozenset()
    # Known fields that it cannot honour.
    ignores: frozenset[str] = frozenset()
    # Whether it refuses a request with such a field, so that even a harmless one must be left out.
    strict: bool = False
    refuses_nulls: bool = False
    # Our name for a field, and its own.
    renames: Mapping[str, str] = field(default_factory=dict)
    # For a field, the values that it spells in another way. None stands for its default.
    values: Mapping[str, Mapping[object, object]] = field(default_factory=dict)
    # Whether it takes `max_tokens: -1` for no limit, and `false` or pairs in `logit_bias`.
    takes_llama_values: bool = False
    # Whether it generates even for a limit of 0.
    ignores_zero_limit: bool = False
    # Whether it takes the schema `{}` for no constraint, and not for any JSON.
    ignores_empty_schema: bool = False
    # Whether it cuts a prompt down to its context without saying so.
    truncates_silently: bool = False
    # The most stop strings that it takes, as a list. The gateway enforces the others.
    max_stops: int | None = None
    # Whether a stop string stays in the text, so that the gateway must cut it off on chat too.
    keeps_stop_text: bool = False
    # Whether its finish reason is `stop` even when the limit was reached.
    always_says_stop: bool = False
    # Tokens of the context that it may keep for itself, such as for speculative decoding.
    reserved_tokens: int = 0
    # A pattern for the messages of its own failures, if it reports them as the client's (400).
    fails_under_400: str | None = None
    # From this version on, it ignores the `guided_*` fields and reads `structured_outputs`.
    structured_outputs_since: tuple[int, ...] | None = None

    # Whether its streams are known to report usage, and so can stand in for whole answers.
    streams_usage: bool = False

    # Its chat route.

    chat_ignores: frozenset[str] = frozenset()
    # Whether it stops after a few tokens if a request gives no limit.
    chat_needs_limit: bool = False
    # Whether it continues a last assistant message, and repeats that message in the answer.
    repeats_prefill: bool = False
    continuation: Continuation | None = None
    needs_tool_type: bool = False
    # Whether it shows the model its tools even for `tool_choice: none`.
    ignores_choice_none: bool = False
    # Whether it takes a named `tool_choice` for `auto`, although it heeds `required`.
    ignores_named_choice: bool = False
    # Whether it takes a schema only as `response_format: {type: json, value: SCHEMA}`.
    schema_as_value: bool = False
    # Whether it tokenises the rendered template with special tokens added, such as a BOS.
    chat_adds_special_tokens: bool = False

    # Its completions route.

    completions_ignores: frozenset[str] = frozenset()
    # Whether `logprobs: 0` means none, where OpenAI gives those of the chosen tokens.
    zero_logprobs_is_none: bool = False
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
_BEYOND_OPENAI = _VLLM_AND_SGLANG_ONLY - {"suffix"} | {
    *("top_k", "min_p", "ignore_eos", "documents", "chat_template_kwargs"),
}
_TRITON_FRONTEND_TAKES = DELIVERY | {
    *("messages", "prompt", "max_tokens", "max_completion_tokens", "min_tokens", "n", "stop"),
    *("temperature", "top_p", "seed", "frequency_penalty", "presence_penalty", "ignore_eos"),
    *("logprobs", "top_logprobs", "echo", "tools", "tool_choice", "user"),
}
_USE_CHAT = "No request can prevent that on its completions route. Use `api: chat`."
_BOTH_ROUTES = frozenset({"chat", "completions"})
_TRITON_NAMES = frozenset({"ensemble", "tensorrt_llm", "tensorrt_llm_bls", "vllm_model"})
_AS_OPENAI = frozenset({"n", "prompts", "token_ids", "echo"})
_VLLM_PROGRESS = ("vllm:generation_tokens_total", "vllm:prompt_tokens_total")
_VLLM_TASKS = ("classify", "score", "rerank", "pooling")
_VLLM_POOLING = PoolingRoutes(
    paths=_EMBED | {task: f"/{task}" for task in _VLLM_TASKS},
    takes_options=True,
)

ENGINES: dict[str, Engine] = {
    "vllm": Engine(
        owner="vllm",
        template_test="/tokenize",
        streams_usage=True,
        info=InfoPage("/version"),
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
        continuation=Continuation(
            fields={"continue_final_message": True, "add_generation_prompt": False},
            trims=True,
            reasoning="finished",
        ),
        default_limit=16,
        guided_by="response_format",
        bos_switch=True,
        token_routes="vllm",
        pooling=_VLLM_POOLING,
    ),
    "sglang": Engine(
        owner="sglang",
        streams_usage=True,
        health="/ready",  # Its /health generates a token.
        drains=True,
        adapter_name="{base}:{adapter}",
        metrics=MetricNames(
            waiting="sglang:num_queue_reqs",
            running="sglang:num_running_reqs",
            # Its `generation_tokens_total` moves only when a request ends.
            progress=("sglang:realtime_tokens_total",),
            cache_tokens="sglang:max_total_num_tokens",
        ),
        handles=_AS_OPENAI,
        ignores=_VLLM_ONLY | {"suffix"},
        refuses_nulls=True,
        renames={"include_stop_str_in_output": "no_stop_trim"},
        values={"top_k": {0: -1}},
        reserved_tokens=64,
        continuation=Continuation(fields={"continue_final_message": True}),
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
        streams_usage=True,
        template_page="/props",
        metrics=MetricNames(
            # The second is for its router mode.
            pages=("/metrics", "/metrics?model={model}&autoload=false"),
            waiting="llamacpp:requests_deferred",
            running="llamacpp:requests_processing",
            progress=("llamacpp:n_decode_total",),
        ),
        # It refuses more choices than it has slots, and counts one prompt of a list.
        handles=frozenset({"token_ids"}),
        ignores=_VLLM_AND_SGLANG_ONLY,
        renames={"repetition_penalty": "repeat_penalty"},
        takes_llama_values=True,
        ignores_zero_limit=True,
        ignores_empty_schema=True,
        repeats_prefill=True,
        continuation=Continuation(reasoning="open", prompt_page="/apply-template"),
        needs_tool_type=True,
        ignores_named_choice=True,
        chat_adds_special_tokens=True,
        zero_logprobs_is_none=True,
        guided_by="json_schema",
        keeps_tokens_by="preserved_tokens",
        token_routes="llama.cpp",
        pooling=PoolingRoutes(paths=_EMBED | {"rerank": "/v1/rerank"}),
    ),
    "ollama": Engine(
        owner="library",
        streams_usage=True,
        health=None,
        info=InfoPage("/api/version", ("version",), ids=":"),
        model_page="/api/show",
        apis=_BOTH_ROUTES,
        checks_model=True,
        ignores=_BEYOND_OPENAI | {"repetition_penalty", "logit_bias", "parallel_tool_calls"},
        renames={"max_completion_tokens": "max_tokens"},
        values={"reasoning_effort": {"minimal": "low", "xhigh": "high", "max": "high"}},
        takes_llama_values=True,
        ignores_zero_limit=True,
        truncates_silently=True,
        ignores_choice_none=True,
        completions_ignores=frozenset({"logprobs"}),
        raw=False,
        pooling=PoolingRoutes(paths=_EMBED, takes_ids=False),
    ),
    "tgi": Engine(
        info=InfoPage("/info", ("model_id", "max_total_tokens"), context_length="max_total_tokens"),
        apis=_BOTH_ROUTES,
        ignores=_BEYOND_OPENAI | {"logit_bias", "reasoning_effort", "parallel_tool_calls"},
        refuses_nulls=True,
        renames={"max_completion_tokens": "max_tokens"},
        # It makes a repetition penalty of 2 out of a presence penalty of 0.
        values={"top_p": {1: None}, "presence_penalty": {0: None}},
        max_stops=4,
        keeps_stop_text=True,
        chat_ignores=frozenset({"repetition_penalty"}),
        continuation=Continuation(trims=True),
        schema_as_value=True,
        completions_ignores=frozenset({"logprobs", "presence_penalty", "suffix"}),
        to_keep_tokens=_USE_CHAT,
    ),
    "trtllm-serve": Engine(
        owner="tensorrt_llm",
        info=InfoPage("/version"),
        handles=_AS_OPENAI - {"echo"},
        # Fields that only some releases take are left to the server, which names what it refuses.
        ignores=HINTS - {"user", "cache_salt"}
        | {name for name in _VLLM_ONLY if name.startswith(("guided_", "structured_"))}
        | {"allowed_token_ids", "prompt_embeds", "parallel_tool_calls"},
        strict=True,
        refuses_nulls=True,
        renames={"max_completion_tokens": "max_tokens"},
        values={"top_k": {-1: 0}, "reasoning_effort": {"minimal": "low", "xhigh": "high"}},
        fails_under_400=r"cuda|out of memory|nccl|generation failed|executor|event loop|shut ?down",
        guided_by="response_format",
        bos_switch=True,
    ),
    # NVIDIA's OpenAI frontend for Triton, which is a server of its own.
    "triton-openai": Engine(
        owner="Triton Inference Server",
        health="/health/ready",
        apis=_BOTH_ROUTES,
        listed_steps=frozenset({"preprocessing", "tensorrt_llm", "postprocessing"}),
        checks_model=True,
        placeholder_names=_TRITON_NAMES,
        ignores=KNOWN - _TRITON_FRONTEND_TAKES,
        strict=True,
        keeps_stop_text=True,
        always_says_stop=True,
        chat_ignores=frozenset({"echo"}),
        chat_needs_limit=True,
        zero_logprobs_is_none=True,
        default_limit=16,
        to_keep_tokens=_USE_CHAT,
        pooling=PoolingRoutes(paths=_EMBED, batch_size=1),
    ),
    # Text Embeddings Inference.
    "tei": Engine(
        info=InfoPage(
            "/info",
            ("model_id", "model_type"),
            model=("served_model_name", "model_id"),
            context_length="max_input_length",
            batch_size="max_client_batch_size",
        ),
        apis=frozenset(),
        pooling=PoolingRoutes(
            paths=_EMBED | {"rerank": "/rerank", "classify": "/predict"},
            batch_size=32,
            documents="texts",
            ranks_labels=True,
        ),
    ),
    "generic": Engine(
        unknown=True,
        handles=_AS_OPENAI,
        to_keep_tokens="See that the server heeds `skip_special_tokens: false`.",
        token_routes="vllm",
        pooling=replace(_VLLM_POOLING, other_paths={task: f"/v1/{task}" for task in _VLLM_TASKS}),
    ),
    # A Triton model's inputs are read from its metadata, by the dialect of the row's name.
    "triton-vllm": Engine(
        protocol="triton",
        placeholder_names=_TRITON_NAMES,
        metrics=MetricNames(progress=_VLLM_PROGRESS),
    ),
    "triton-trtllm": Engine(
        protocol="triton",
        has_steps=True,
        placeholder_names=_TRITON_NAMES,
        metrics=MetricNames(
            waiting='nv_trt_llm_request_metrics{request_type="waiting"}',
            running='nv_trt_llm_request_metrics{request_type="active"}',
            progress=('nv_trt_llm_general_metrics{general_type="iteration_counter"}',),
        ),
        to_keep_tokens="Set skip_special_tokens to false in the postprocessing model.",
    ),
    "triton-llmapi": Engine(protocol="triton", placeholder_names=_TRITON_NAMES),
    # Any other model on Triton, such as a classifier.
    "triton": Engine(protocol="triton", placeholder_names=_TRITON_NAMES),
}
UNKNOWN_ENGINE = next(name for name, engine in ENGINES.items() if engine.unknown)
