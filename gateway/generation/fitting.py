"""Makes a prepared request fit the model's context: truncation, early refusal, and the token limit.

Tokenising is dear, so tokens are counted only when the size in bytes leaves the matter open.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from gateway.backends.screening import refusal
from gateway.chat.guiding import Demands
from gateway.chat.prompting import ChatPrompt
from gateway.core.backend import Backend, BackendRequest
from gateway.core.errors import ContextOverflow, InvalidRequest
from gateway.core.parameters import Prompt
from gateway.core.requests import TextRequest
from gateway.models.model import Model
from gateway.models.tokenizer import Tokenizer

BYTES_A_TOKEN = 3  # A cautious guess, for when there is no tokenizer.


@dataclass(slots=True)
class PreparedRequest:
    """A request as one backend takes it, and what is needed to read its answer."""

    backend: Backend
    outgoing: BackendRequest  # What the backend encodes.
    dropped: tuple[str, ...] = ()
    chat: ChatPrompt | None = None  # Set where the gateway rendered the prompt.
    echo: str = ""  # A prompt that the gateway puts before the answer.
    prompt_tokens: int | None = None  # If they had to be counted.
    demands: Demands | None = None  # Set if the answer must be steered or checked.
    can_guide: bool = False  # Whether the replica takes a JSON schema, if a call may need one.


def fit_context(
    model: Model,
    request: TextRequest,
    prepared: PreparedRequest,
    render: Callable[[], ChatPrompt],
) -> None:
    """Truncate the prompt or set the token limit, or raise `ContextOverflow`."""
    outgoing, backend = prepared.outgoing, prepared.backend
    context = model.context_length((backend.capabilities,))
    relayed = request.options.relayed_by == backend.api
    if request.kind == "completion" and outgoing.fields.get("max_completion_tokens") is not None:
        relayed = False  # Completions routes ignore that name.
    engine = backend.capabilities.traits
    if request.max_tokens is None and (_drop_endless_limit(prepared) or _is_cut_short(backend)):
        relayed = False
    # A small context is left most of its room.
    usable = context and context - min(engine.reserved_tokens, context // 16)
    truncates = outgoing.fields.get("truncate_prompt_tokens") is not None
    if truncates and "truncate_prompt_tokens" not in backend.handles:
        _truncate(model.tokenizer, request, prepared, context)
    elif (
        context and model.tokenizer and _may_overflow(request, prepared, usable or context, relayed)
    ):
        prepared.prompt_tokens = _longest_prompt(model.tokenizer, request, prepared, render)
        if truncates and prepared.prompt_tokens is not None:
            prepared.prompt_tokens = min(prepared.prompt_tokens, _kept_tokens(request, context))
    if context and prepared.prompt_tokens is not None and prepared.prompt_tokens >= context:
        raise ContextOverflow(
            f"This model's maximum context length is {context} tokens, and the prompt has "
            f"{prepared.prompt_tokens} tokens, which leaves no room for an answer.",
            param="messages" if request.kind == "chat" else "prompt",
        )
    if not relayed and (limit := _limit(model, request, prepared, usable)) is not None:
        if outgoing.fields is request.fields:
            outgoing.fields = dict(outgoing.fields)
        outgoing.fields.pop("max_completion_tokens", None)
        outgoing.fields["max_tokens"] = limit


def count_prompt(tokenizer: Tokenizer, prompt: Prompt | ChatPrompt) -> int:
    """The tokens that a replica gets for this prompt."""
    if isinstance(prompt, ChatPrompt):
        return tokenizer.count(prompt.text, add_special_tokens=not prompt.templating.bos)
    return (
        tokenizer.count(prompt, add_special_tokens=True) if isinstance(prompt, str) else len(prompt)
    )


def _drop_endless_limit(prepared: PreparedRequest) -> bool:
    """Take out a limit of -1, or refuse it as the engine would. False if there is none."""
    outgoing, capabilities = prepared.outgoing, prepared.backend.capabilities
    for name in ("max_tokens", "max_completion_tokens"):
        if outgoing.fields.get(name) == -1:
            if not (capabilities.traits.takes_llama_values or capabilities.traits.unknown):
                raise InvalidRequest(f"Invalid '{name}': expected 0 or more; got -1.", param=name)
            outgoing.fields = {
                n: v for n, v in outgoing.fields.items() if n not in ("max_tokens", name)
            }
            return True
    return False


def _is_cut_short(backend: Backend) -> bool:
    """Whether it is a chat route that, unlike OpenAI's, has a short limit by default."""
    return backend.kind == "chat" and backend.capabilities.traits.chat_needs_limit


def _may_overflow(
    request: TextRequest, prepared: PreparedRequest, context: int, relayed: bool
) -> bool:
    if prepared.chat:
        text = prepared.chat.text
        most_tokens = len(text) * (1 if text.isascii() else 4) + 1
    elif prepared.backend.kind == request.kind == "chat":
        # The replica has the last word on its own chat route: only gross cases are worth a count.
        most_tokens = request.size // 2
    else:
        most_tokens = request.size
    if relayed:
        return most_tokens >= context
    if request.max_tokens is None:
        needs_limit = prepared.backend.kind == "completion" or _is_cut_short(prepared.backend)
        return needs_limit or most_tokens >= context
    return most_tokens + request.max_tokens > context


def _longest_prompt(
    tokenizer: Tokenizer,
    request: TextRequest,
    prepared: PreparedRequest,
    render: Callable[[], ChatPrompt],
) -> int | None:
    if request.kind == "completion":
        return max((count_prompt(tokenizer, prompt) for prompt in request.prompts), default=None)
    try:
        return count_prompt(tokenizer, prepared.chat or render())
    except InvalidRequest:
        return None  # A chat route may take what our copy of the template does not.


def _limit(
    model: Model, request: TextRequest, prepared: PreparedRequest, context: int | None
) -> int | None:
    """Completions routes stop after 16 tokens by default, and some refuse too high a limit."""
    asked, counted = request.max_tokens, prepared.prompt_tokens
    if asked is None and prepared.backend.kind == "chat" and not _is_cut_short(prepared.backend):
        return None
    if context is None:
        return model.config.default_max_tokens if asked is None else asked
    if counted is not None:
        room = max(context - counted, 1)
        return room if asked is None else min(asked, room)
    if asked is not None and asked < context:
        return asked
    size = len(prepared.chat.text.encode()) if prepared.chat else request.size
    guessed_room = max(context - size // BYTES_A_TOKEN, context // 8, 1)
    return min(model.config.default_max_tokens if asked is None else asked, guessed_room)


def _kept_tokens(request: TextRequest, context: int | None) -> int:
    kept: int = request.fields["truncate_prompt_tokens"]
    if kept > 0:
        return kept
    if kept == 0 or context is None:
        raise refusal("truncate_prompt_tokens", "it must be positive, or -1 with a known context")
    return max(context - (request.max_tokens or 1), 1)


def _truncate(
    tokenizer: Tokenizer | None,
    request: TextRequest,
    prepared: PreparedRequest,
    context: int | None,
) -> None:
    """Keep the last tokens, as vLLM does."""
    outgoing = prepared.outgoing
    if tokenizer is None or request.kind == prepared.backend.kind == "chat":
        raise refusal("truncate_prompt_tokens", "it needs a `tokenizer` and a raw prompt")
    kept = _kept_tokens(request, context)
    adds_bos = not (outgoing.templating and outgoing.templating.bos)
    prompts: list[Prompt] = []
    prepared.prompt_tokens = 0
    for prompt in [prepared.chat.text] if prepared.chat else request.prompts:
        ids = tokenizer.encode(prompt, adds_bos) if isinstance(prompt, str) else prompt
        prepared.prompt_tokens = max(prepared.prompt_tokens, min(len(ids), kept))
        if len(ids) <= kept:
            prompts.append(prompt)
        elif "token_ids" in prepared.backend.handles:
            prompts.append(ids[-kept:])
        else:
            # The replica tokenises the text again, and may add a BOS to it.
            room = max(kept - tokenizer.count("", add_special_tokens=True), 1)
            prompts.append(tokenizer.decode(ids[-room:]))
    if len({type(prompt) for prompt in prompts}) > 1:
        prompts = [tokenizer.encode(p, adds_bos) if isinstance(p, str) else p for p in prompts]
    outgoing.fields = {
        n: value for n, value in outgoing.fields.items() if n != "truncate_prompt_tokens"
    }
    outgoing.fields["prompt"] = prompts[0] if len(prompts) == 1 else prompts
    if (chat := prepared.chat) and chat.templating.opens_turn_at == len(chat.text):
        outgoing.templating = replace(chat.templating, opens_turn_at=len(prompts[0]))
