"""Makes a job fit the model's context: truncation, early refusal, and the token limit.

Tokenising is dear, so tokens are counted only when the size in bytes leaves the matter open.
"""

from collections.abc import Callable

from gateway.backends.screening import refusal
from gateway.chat.prompting import ChatPrompt
from gateway.chat.tokenizer import Tokenizer
from gateway.core.errors import ContextOverflow, InvalidRequest
from gateway.core.parameters import Prompt
from gateway.core.requests import TextRequest
from gateway.generation.assignment import PreparedRequest
from gateway.generation.model import Model

_BYTES_A_TOKEN = 3  # A cautious guess, for when there is no tokenizer.


def fit_context(
    model: Model,
    request: TextRequest,
    assignment: PreparedRequest,
    render: Callable[[], ChatPrompt],
) -> None:
    job, backend = assignment.job, assignment.backend
    context = model.context_length((backend.capabilities,))
    relayed = request.api == backend.api != "triton"
    if request.kind == "completion" and job.fields.get("max_completion_tokens") is not None:
        relayed = False  # Completions routes ignore that name.
    truncates = job.fields.get("truncate_prompt_tokens") is not None
    if truncates and "truncate_prompt_tokens" not in backend.handles:
        _truncate(model.tokenizer, request, assignment, context)
    elif context and model.tokenizer and _may_overflow(request, assignment, context, relayed):
        assignment.prompt_tokens = _longest_prompt(model.tokenizer, request, assignment, render)
        if truncates and assignment.prompt_tokens is not None:
            assignment.prompt_tokens = min(assignment.prompt_tokens, _kept_tokens(request, context))
    if context and assignment.prompt_tokens is not None and assignment.prompt_tokens >= context:
        raise ContextOverflow(
            f"This model's maximum context length is {context} tokens, and the prompt has "
            f"{assignment.prompt_tokens} tokens, which leaves no room for an answer.",
            param="messages" if request.kind == "chat" else "prompt",
        )
    if not relayed and (limit := _limit(model, request, assignment, context)) is not None:
        if job.fields is request.fields:
            job.fields = dict(job.fields)
        job.fields.pop("max_completion_tokens", None)
        job.fields["max_tokens"] = limit


def count_prompt(tokenizer: Tokenizer, prompt: Prompt | ChatPrompt) -> int:
    if isinstance(prompt, ChatPrompt):
        return tokenizer.count(prompt.text, add_special_tokens=not prompt.templating.bos)
    return (
        tokenizer.count(prompt, add_special_tokens=True) if isinstance(prompt, str) else len(prompt)
    )


def _may_overflow(
    request: TextRequest, assignment: PreparedRequest, context: int, relayed: bool
) -> bool:
    if assignment.chat:
        text = assignment.chat.text
        most_tokens = len(text) * (1 if text.isascii() else 4) + 1
    elif assignment.backend.kind == request.kind == "chat":
        # The replica has the last word on its own chat route: only gross cases are worth a count.
        most_tokens = request.size // 2
    else:
        most_tokens = request.size
    if relayed:
        return most_tokens >= context
    if request.max_tokens is None:
        return assignment.backend.kind == "completion" or most_tokens >= context
    return most_tokens + request.max_tokens > context


def _longest_prompt(
    tokenizer: Tokenizer,
    request: TextRequest,
    assignment: PreparedRequest,
    render: Callable[[], ChatPrompt],
) -> int | None:
    if request.kind == "completion":
        return max((count_prompt(tokenizer, prompt) for prompt in request.prompts), default=None)
    try:
        return count_prompt(tokenizer, assignment.chat or render())
    except InvalidRequest:
        return None  # A chat route may take what our copy of the template does not.


def _limit(
    model: Model, request: TextRequest, assignment: PreparedRequest, context: int | None
) -> int | None:
    """Completions routes stop after 16 tokens by default, and some refuse too high a limit."""
    asked, counted = request.max_tokens, assignment.prompt_tokens
    if asked is None and assignment.backend.kind == "chat":
        return None
    if context is None:
        return model.config.default_max_tokens if asked is None else asked
    if counted is not None:
        return context - counted if asked is None else min(asked, context - counted)
    if asked is not None and asked < context:
        return asked
    size = len(assignment.chat.text.encode()) if assignment.chat else request.size
    guessed_room = max(context - size // _BYTES_A_TOKEN, context // 8, 1)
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
    assignment: PreparedRequest,
    context: int | None,
) -> None:
    """Keep the last tokens, as vLLM does."""
    job = assignment.job
    if tokenizer is None or request.kind == assignment.backend.kind == "chat":
        raise refusal("truncate_prompt_tokens", "it needs a `tokenizer` and a raw prompt")
    kept = _kept_tokens(request, context)
    adds_bos = not (job.templating and job.templating.bos)
    prompts: list[Prompt] = []
    assignment.prompt_tokens = 0
    for prompt in [assignment.chat.text] if assignment.chat else request.prompts:
        ids = tokenizer.encode(prompt, adds_bos) if isinstance(prompt, str) else prompt
        assignment.prompt_tokens = max(assignment.prompt_tokens, min(len(ids), kept))
        if len(ids) <= kept:
            prompts.append(prompt)
        elif "token_ids" in assignment.backend.handles:
            prompts.append(ids[-kept:])
        else:
            # The replica tokenises the text again, and may add a BOS to it.
            room = max(kept - tokenizer.count("", add_special_tokens=True), 1)
            prompts.append(tokenizer.decode(ids[-room:]))
    if len({type(prompt) for prompt in prompts}) > 1:
        prompts = [tokenizer.encode(p, adds_bos) if isinstance(p, str) else p for p in prompts]
    job.fields = {n: value for n, value in job.fields.items() if n != "truncate_prompt_tokens"}
    job.fields["prompt"] = prompts[0] if len(prompts) == 1 else prompts
