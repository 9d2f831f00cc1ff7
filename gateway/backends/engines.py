"""How the servers that speak OpenAI's APIs differ."""

from dataclasses import dataclass, field

_VLLM_ONLY = frozenset(
    {
        "best_of",
        "use_beam_search",
        "length_penalty",
        "bad_words",
        "allowed_token_ids",
        "prompt_logprobs",
        "prompt_embeds",
        "structured_outputs",
        "guided_json",
        "guided_regex",
        "guided_choice",
        "guided_grammar",
        "add_special_tokens",
        "truncate_prompt_tokens",
    }
)
_VLLM_AND_SGLANG_ONLY = _VLLM_ONLY | {
    "min_tokens",
    "stop_token_ids",
    "include_stop_str_in_output",
    "skip_special_tokens",
    "spaces_between_special_tokens",
    "priority",
    "cache_salt",
    "suffix",
}


@dataclass(frozen=True, slots=True)
class Engine:
    owner: str | None  # Its `owned_by` in `/v1/models`.
    handles: frozenset[str]  # See `Backend.handles`.
    # Known fields that it accepts without effect.
    ignores: frozenset[str] = frozenset()
    renames: dict[str, str] = field(default_factory=dict)
    # A route that tells whether it is well, without generating.
    health: str | None = "/health"
    # Whether it refuses a model name that it doesn't list.
    checks_model: bool = False
    # The rest concerns its completions route.
    raw: bool = True
    # The tokens after which it stops if a request gives no limit.
    default_limit: int | None = None
    # The field that takes a JSON schema there.
    guided_by: str | None = None
    # Whether `add_special_tokens: false` is known to stop it adding a BOS.
    bos_switch: bool = False
    # A field that lists special tokens to keep, if it has no `skip_special_tokens`.
    keeps_tokens_by: str | None = None


_EVERYTHING = frozenset({"n", "prompts", "token_ids", "echo", "truncate_prompt_tokens"})

ENGINES = {
    "vllm": Engine(
        "vllm",
        _EVERYTHING,
        checks_model=True,
        default_limit=16,
        guided_by="response_format",
        bos_switch=True,
    ),
    "sglang": Engine(
        "sglang",
        _EVERYTHING - {"truncate_prompt_tokens"},
        ignores=_VLLM_ONLY | {"suffix"},
        renames={"include_stop_str_in_output": "no_stop_trim"},
        health=None,
        default_limit=16,
        guided_by="response_format",
    ),
    # It refuses more choices than it has slots, and counts one prompt of a list.
    "llama.cpp": Engine(
        "llamacpp",
        frozenset({"token_ids"}),
        ignores=_VLLM_AND_SGLANG_ONLY,
        renames={"repetition_penalty": "repeat_penalty"},
        guided_by="json_schema",
        keeps_tokens_by="preserved_tokens",
    ),
    "ollama": Engine(
        "library",
        frozenset(),
        ignores=_VLLM_AND_SGLANG_ONLY - {"suffix"}
        | {"top_k", "min_p", "repetition_penalty", "ignore_eos", "logit_bias"},
        renames={"max_completion_tokens": "max_tokens"},
        health=None,
        checks_model=True,
        raw=False,
    ),
    "generic": Engine(None, _EVERYTHING - {"truncate_prompt_tokens"}),
}
