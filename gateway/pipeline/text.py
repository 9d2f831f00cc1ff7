"""Requests to generate text."""

from collections.abc import Awaitable
from functools import partial

from gateway.cache import CacheControl
from gateway.chat.repairs import for_unseen_template
from gateway.config.models import ModelConfig
from gateway.config.schema import Limits
from gateway.core.access_log import AccessLog
from gateway.core.concurrency import is_heavy, off_loop_if_heavy
from gateway.core.errors import Unsupported
from gateway.core.events import Sink, Usage
from gateway.core.large_json import digest, dump
from gateway.core.parameters import KNOWN, ChatFields, CompletionFields, Json
from gateway.core.requests import TextRequest, media_parts
from gateway.core.stats import GenerationStats
from gateway.fronts.validation import check_limits
from gateway.generation.generation import Generation
from gateway.models.catalog import Target
from gateway.pipeline.fields import TEXT_FIELDS, apply_settings, estimate_tokens
from gateway.pipeline.lifecycle import Execute, Operation
from gateway.upstream.context import RequestContext

# What an answer is expected to take, if nothing limits it.
_USUAL_ANSWER = 1024
_OTHER_KINDS_FIELDS = {
    "chat": KNOWN - ChatFields.__annotations__.keys(),
    "completion": KNOWN - CompletionFields.__annotations__.keys(),
}
_TOKEN_LIMITS = ("max_tokens", "max_completion_tokens")
_TOOL_OPTIONS = ("tool_choice", "parallel_tool_calls")


class TextOperation(Operation):
    """A chat or a completion, in any front's API. Its answer's events go to `sink`."""

    __slots__ = ("_control", "_generation", "_prompt_tokens", "_request", "_sink", "settled")

    falls_back = True
    guarded = TEXT_FIELDS

    def __init__(
        self, request: TextRequest, limits: Limits, sink: Sink, control: CacheControl
    ) -> None:
        check_limits(request, limits)
        self.model, self.fields = request.model, request.fields
        self._request = self.settled = request
        self._sink = sink
        self._control = control
        self._prompt_tokens = 0  # An estimate, once it has been made.
        self._generation: Generation | None = None

    @property
    def committed(self) -> bool:
        return self._generation is not None and self._generation.committed

    def conversation(self) -> bytes:
        return conversation_start(self._request)

    def expected_tokens(self, config: ModelConfig) -> int:
        request, _ = settle(self._request, config)
        answer = _USUAL_ANSWER if request.max_tokens is None else request.max_tokens
        # Given both spellings of the limit, some servers read only the older one.
        answer = max(answer, request.fields.get("max_tokens") or 0)
        choices = max(request.n, request.fields.get("best_of") or 1) * request.prompt_count
        self._prompt_tokens = _prompt_tokens(request)
        return self._prompt_tokens + answer * choices

    async def apply_settings(self, target: Target) -> tuple[str, ...]:
        self.settled, dropped = settle(self._request, target.model.config)
        return dropped

    async def through_cache(
        self, context: RequestContext, log: AccessLog, execute: Execute
    ) -> None:
        if is_heavy():
            key = await off_loop_if_heavy(partial(self.cache_key, context))
        else:
            key = self.cache_key(context)
        if key is None:
            return await execute(log.start_generation())

        def produce(stats: GenerationStats, sink: Sink) -> Awaitable[None]:
            self._sink = sink
            return execute(stats)

        return await context.target.model.cache.serve(key, log, self._sink, produce, self._control)

    def cache_key(self, context: RequestContext) -> str | None:
        """None if the answer is not cached."""
        target, request = context.target, self.settled
        keys = target.model.cache.keys
        if not keys.covers(request):
            return None
        if request.model != target.name:
            request = request.with_fields(request.fields)
            request.model = target.name  # An alias shares its model's entries.
        served = target.model.served_name()
        for name in target.model.config.fallback:
            if not context.caller.may_fall_back_to(name):
                served += f" not {name}"  # Or it could join a generation that falls back there.
        return keys.for_text(request, context.caller.name, served, _options_matter(request))

    def execute(self, context: RequestContext, stats: GenerationStats) -> Awaitable[None]:
        self._generation = Generation(context, stats, self.settled, self._sink)
        return self._generation.run()

    def used_tokens(self) -> Usage:
        answer = self._generation.estimate_answer() if self._generation else 0
        return Usage(self._prompt_tokens or _prompt_tokens(self.settled), answer)


def settle(request: TextRequest, config: ModelConfig) -> tuple[TextRequest, tuple[str, ...]]:
    """The request with a model's settings and `system_prompt`, and the fields that it lost."""
    if not (config.defaults or config.drop_params or config.system_prompt):
        return request, ()
    fields, dropped = apply_settings(request.fields, config, partial(_suits, request, config))
    if dropped:
        _refuse_half_a_log_likelihood(request, dropped)
    if config.system_prompt and request.kind == "chat" and not _has_instructions(request.messages):
        system = {"role": "system", "content": config.system_prompt}
        fields["messages"] = [system, *request.messages]
    return request.with_fields(fields), dropped


def conversation_start(request: TextRequest) -> bytes:
    """A digest of the messages before the answer to the first question. Later turns repeat them."""
    if request.kind == "completion":
        return digest(request.fields.get("prompt"))
    opening: list[object] = [request.fields.get("user")]
    has_asked = False
    for message in request.messages:
        if message["role"] == "assistant" and has_asked:
            break
        if message["role"] == "system" and request.options.instructions_per_turn:
            continue
        has_asked |= message["role"] == "user"
        content = message.get("content")
        if isinstance(content, list):
            opening += [part.get(part["type"]) for part in content]
        else:
            opening.append(content)
    return digest(opening)


def _refuse_half_a_log_likelihood(request: TextRequest, dropped: tuple[str, ...]) -> None:
    """Evaluation tools cut the prompt's part out of the answer, and would score it as zero."""
    fields = request.fields
    if request.kind == "completion" and fields.get("echo") and fields.get("logprobs") is not None:
        name = "echo" if "echo" in dropped else "logprobs"
        if name in dropped:
            raise Unsupported(
                "'echo' with 'logprobs' is not supported for this model: its `drop_params` has "
                f"'{name}', so the answer would have no log-probabilities for the prompt.",
                param=name,
            )


def _suits(request: TextRequest, config: ModelConfig, name: str, fields: Json) -> bool:
    if name in _TOKEN_LIMITS:
        return all(fields.get(limit) is None for limit in _TOKEN_LIMITS)
    if name in _TOOL_OPTIONS:
        return bool(fields.get("tools"))
    if name == "n":
        return request.options.default_n
    if name == "logprobs":  # A switch in chat, and a count in completions.
        return isinstance(config.defaults[name], bool) == (request.kind == "chat")
    return name not in _OTHER_KINDS_FIELDS[request.kind]


def _has_instructions(messages: list[Json]) -> bool:
    return any(message["role"] in ("system", "developer") for message in messages)


def _options_matter(request: TextRequest) -> bool:
    """Whether its front's options change what a replica is asked, and so belong in the key."""
    options = request.options
    if options.server_defaults or (options.names_stop and request.stop):
        return True
    return options.reshapes_history and for_unseen_template(request.messages) != request.messages


def _prompt_tokens(request: TextRequest) -> int:
    if request.kind == "chat":
        media = media_parts(request.messages)
        # The body's size would also count a file that was left out, and the escapes in an image.
        size = len(dump(request.fields)) if media or request.dropped else request.size
        return estimate_tokens(size, media)
    prompts = request.prompts
    if prompts and not isinstance(prompts[0], str):
        return sum(map(len, prompts))
    embeds = request.fields.get("prompt_embeds") or []
    return estimate_tokens(request.size, [embeds] if isinstance(embeds, str) else embeds)
