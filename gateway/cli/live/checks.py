"""The questions of `gateway check --live`, and the verdicts on their answers.

A fault is something that the server or the config gets wrong, and it names the setting that mends
it. An answer that a weak model could have given by itself is only a warning.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import orjson

from gateway.chat.prompting import Prompter
from gateway.cli.live.subject import Answer, Subject
from gateway.cli.report import Finding, special_markers
from gateway.core.errors import GatewayError, InvalidRequest
from gateway.core.parameters import Json
from gateway.core.pooling import Task
from gateway.generation.fitting import count_prompt
from gateway.models.files import ModelFilesError, load_model_files

_SAMPLE = "The quick brown fox: café 🦊 你好"
_REPEAT = f"Repeat this exactly: {_SAMPLE}"
_REPEAT_LIMIT = 24
_SHORT_LIMIT = 2
_LONG_LIMIT = 400
_TOOL = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Get the weather in a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string"}},
            "required": ["city"],
        },
    },
}
# No model writes this by itself, so only a guide can produce it.
_GUIDED = {"k": "zx"}
_SCHEMA = {
    "type": "object",
    "properties": {"k": {"type": "string", "enum": ["zx"]}},
    "required": ["k"],
    "additionalProperties": False,
}
_POOLING_QUESTIONS: dict[Task, Json] = {
    "embed": {"input": ["Hi", _SAMPLE]},
    "rerank": {"query": "fox", "documents": ["Hi", _SAMPLE]},
    "classify": {"input": ["Hi", _SAMPLE]},
}
_TURN_MARKER = re.compile(r"<[|｜][^<>\s]{1,40}[|｜]>|</s>|<\w+_of_turn>|\[/?INST\]|<eos>")
_CALL_MARKUP = re.compile(r"<[^<>\s]*(tool|function|invoke|python)[^<>]*>|\[TOOL_CALLS\]", re.I)
# UTF-8 that was read as Latin-1, or bytes that were left as tokens.
_MISREAD = re.compile(r"Ã©|ðŁ|ð\x9f|ä½|<0x[0-9A-F]{2}>")

_OWN_TOKENIZER = "Set `tokenizer` to the model that the server holds"
_NEEDS_TOKENIZER: Finding = "skipped", "It takes a `tokenizer` to count the prompt."


@dataclass(slots=True)
class _Baseline:
    """The answers to one question, streamed and whole, which most checks build on."""

    streamed: Answer
    whole: Answer


async def examine(subject: Subject) -> dict[str, Finding]:
    """The verdict of each check, by its name."""
    if subject.backend is None:
        return {"answer": await _pooling(subject)}
    try:
        streamed = await subject.ask(_REPEAT, _REPEAT_LIMIT, stream=True)
        baseline = _Baseline(streamed, await subject.ask(_REPEAT, _REPEAT_LIMIT))
    except GatewayError as error:
        return {"answer": _failure(error)}
    rows = {}
    for name, check in CHECKS.items():
        try:
            rows[name] = await check(subject, baseline)
        except GatewayError as error:
            rows[name] = _failure(error)
    return rows


def _failure(error: GatewayError) -> Finding:
    advice = "" if "`" in error.message else " Check `api` and `engine`, and the server's log."
    return "fault", f"{error.message.rstrip('.')}.{advice}"


def _quote(text: str) -> str:
    return repr(text if len(text) <= 60 else f"{text[:57]}...")


async def _pooling(subject: Subject) -> Finding:
    refusals = []
    for task, fields in _POOLING_QUESTIONS.items():
        try:
            await subject.pool(task, fields)
        except InvalidRequest as error:
            refusals.append(error.message)
        except GatewayError as error:
            return _failure(error)
        else:
            return "ok", f"It generates no text, and can {task}."
    return "warning", f"It does not generate, embed, rerank or classify. {refusals[0]}"


# The text.


def _decoding_advice(subject: Subject) -> str:
    if subject.capabilities.traits.protocol == "triton":
        return f"{_OWN_TOKENIZER}, and leave `triton.token_ids` on."
    return "Try the server's other route, with `api: chat` or `api: completions`."


async def _spaces(subject: Subject, baseline: _Baseline) -> Finding:
    streamed, whole = baseline.streamed.written, baseline.whole.written
    for text in (streamed, whole):
        if re.search("quickbrown|brownfox|▁|Ġ", text) or re.fullmatch(r"[A-Za-z.,:!']{30,}", text):
            return "fault", f"Spaces are lost: {_quote(text)}. {_decoding_advice(subject)}"
        growing = re.match(r"(.{2,}?)\1(.+?)\1\2", text, re.DOTALL)
        # A weak model may repeat one word by itself.
        if (
            growing
            and set(growing[2]) - set(growing[1])
            and subject.capabilities.traits.protocol == "triton"
        ):
            return "fault", f"The text repeats: {_quote(text)}. Set `triton.text: cumulative`."
    if streamed.split() != whole.split() and "".join(streamed.split()) == "".join(whole.split()):
        return (
            "fault",
            f"A stream has other spaces: {_quote(streamed)}. {_decoding_advice(subject)}",
        )
    if " " not in streamed.strip():
        return "warning", f"The model wrote no space to judge by: {_quote(streamed)}."
    return "ok", _quote(streamed)


async def _multi_byte(subject: Subject, baseline: _Baseline) -> Finding:
    # The limit may fall inside a character.
    texts = [
        answer.written.rstrip("\ufffd") if answer.finish == "length" else answer.written
        for answer in (baseline.streamed, baseline.whole)
    ]
    for text, other in (texts, texts[::-1]):
        is_lost = "\ufffd" in text and ("\ufffd" not in other or "caf\ufffd" in text)
        if is_lost or re.search("café \ufffd+ \ufffd", text) or _MISREAD.search(text):
            return "fault", f"Characters are broken: {_quote(text)}. {_decoding_advice(subject)}"
    if "\ufffd" in texts[0]:
        return "warning", f"The model may have written bytes that are no text: {_quote(texts[0])}."
    if whole := "".join(character for character in texts[0] if not character.isascii()):
        return "ok", f"{_quote(whole)} came whole."
    return "warning", "The model wrote no such character to judge by."


# The prompt.


def _surplus(subject: Subject, answer: Answer) -> int | None:
    """How many more tokens the replica has counted in the prompt than the gateway."""
    tokenizer, prompter = subject.model.tokenizer, subject.model.prompter
    if tokenizer is None or answer.usage is None or not answer.is_reported:
        return None
    if not subject.chats:
        return answer.usage.prompt_tokens - count_prompt(tokenizer, _REPEAT)
    if prompter is None:
        return None
    prompt = prompter.prompt(subject.fields(_REPEAT))
    if not subject.renders and answer.usage.prompt_tokens == tokenizer.count(prompt.text):
        return 0  # Most chat routes add nothing to what the template writes.
    return answer.usage.prompt_tokens - count_prompt(tokenizer, prompt)


async def _one_bos(subject: Subject, baseline: _Baseline) -> Finding:
    files, prompter = subject.model.files, subject.model.prompter
    if subject.renders and files and files.bos_token and prompter:
        prompt = prompter.prompt(subject.fields(_REPEAT))
        if prompt.templating.bos and prompt.text.lstrip().startswith(files.bos_token * 2):
            return "fault", "The template writes two. Mend `chat_template`."
    surplus = _surplus(subject, baseline.whole)
    if surplus is None:
        if subject.model.tokenizer is None:
            return _NEEDS_TOKENIZER
        if subject.sends_ids:
            return "ok", "The gateway sends the prompt's token ids itself."
        return "skipped", "There are not two counts of the prompt to compare."
    if surplus == 0:
        return "ok", "The server counts the same prompt tokens as the gateway."
    if abs(surplus) > 1:
        return "skipped", "The prompts differ by more than a BOS."
    problem = "adds a token to the prompt" if surplus > 0 else "lacks a token of the prompt"
    if subject.renders:
        advice = f"{_OWN_TOKENIZER}, and `engine` to the server's kind."
        return "fault", f"The server {problem}, most likely a BOS. {advice}"
    finding = f"The server {problem}, most likely a BOS. Use `api: completions`."
    # With a template of its own, the token may be any other.
    return "fault" if files and files.adds_bos else "warning", finding


def _own_prompts(subject: Subject, fields: Json) -> dict[str, str]:
    """The prompt by each template that comes with the model, and whose template it is."""
    model, served = subject.model, subject.capabilities.template
    sources = {}
    if model.config.chat_template and model.config.tokenizer:
        sources["the tokenizer's"] = {"chat_template": None}
    if served:
        sources["the server's"] = {"chat_template": None, "tokenizer": None}
    prompts = {}
    for owner, settings in sources.items():
        config = model.config.model_copy(update=settings)
        try:
            files = load_model_files(config, model.limits, served)
            if files.template:
                prompts[owner] = Prompter(files, files.template, "auto").prompt(fields).text
        except (ModelFilesError, InvalidRequest):
            continue  # That may be why the config names another.
    return prompts


async def _template(subject: Subject, baseline: _Baseline) -> Finding:
    prompter, surplus = subject.model.prompter, _surplus(subject, baseline.whole)
    if not subject.chats:
        return "skipped", "There is none. Set `tokenizer` or `chat_template` for chat."
    if not subject.renders:
        if surplus is None:
            return "skipped", "The server applies its own. A `tokenizer` lets it be compared."
        if abs(surplus) > 1:
            advice = "If the server's is wrong, use `api: completions`"
            advice = advice if subject.capabilities.traits.raw else "Check the server's template"
            difference = f"{surplus:+} tokens"
            return "warning", f"The server's differs from the gateway's ({difference}). {advice}."
        return "ok", "The server's gives a prompt of the same length as the gateway's."
    assert prompter
    fields = subject.fields(_REPEAT)
    ours = prompter.prompt(fields)
    advice = "Remove `chat_template`" if subject.model.config.chat_template else _OWN_TOKENIZER
    own = await asyncio.to_thread(_own_prompts, subject, fields)
    for owner, text in own.items():
        if missing := {m[0] for m in _TURN_MARKER.finditer(text) if m[0] not in ours.text}:
            return "fault", f"It lacks {', '.join(sorted(missing))}, which {owner} has. {advice}."
    if surplus is not None and abs(surplus) > 1:
        advice = f"{_OWN_TOKENIZER}; if the server applies a template too, use `api: chat`."
        return "fault", f"The server counts other prompt tokens ({surplus:+}). {advice}"
    bos = ours.templating.bos
    for owner, text in own.items():
        if text.removeprefix(bos) != ours.text.removeprefix(bos):
            return (
                "warning",
                f"It has the markers of {owner}, but other text. {advice}, if unwanted.",
            )
    if own:
        return "ok", f"It gives the same prompt as {' and '.join(own)}."
    if subject.model.config.chat_template:
        return "skipped", "Neither a `tokenizer` nor the server has one to compare with."
    return "ok", "It is the tokenizer's own."


# The end of an answer.


async def _end_of_turn(subject: Subject, baseline: _Baseline) -> Finding:
    if not subject.chats:
        return "skipped", "A raw prompt has no turns."
    answer = await subject.ask("What is the capital of France? Answer in one word.", 16)
    files = subject.model.files
    for text in (answer.text, baseline.streamed.text):
        leaked = [token for token in (files.end_tokens if files else ()) if token in text]
        if leaked := leaked or _TURN_MARKER.findall(text):
            advice = f"{_OWN_TOKENIZER}{'' if subject.renders else ', with `api: completions`'}."
            return "fault", f"{leaked[0]} is in the answer: {_quote(text)}. {advice}"
        if re.search(r"\n(user|assistant)\n", text):
            advice = f"{_OWN_TOKENIZER}, so that its end tokens are known."
            return "fault", f"The model goes on to the next turn: {_quote(text)}. {advice}"
    if "stop" not in (answer.finish, baseline.streamed.finish):
        return "warning", f"The model had not finished at the limit: {_quote(answer.written)}."
    return "ok", _quote(answer.text if answer.finish == "stop" else baseline.streamed.text)


async def _stops(subject: Subject, baseline: _Baseline) -> Finding:
    text = baseline.streamed.text
    # The end of a word, so that the string need not begin a token.
    found = next((m for m in re.finditer(r"\B\w{2,}", text) if text.find(m[0]) > 2), None)
    if found is None:
        return "warning", f"The model wrote too little to stop in: {_quote(text)}."
    stop = found[0]
    answer = await subject.ask(_REPEAT, _REPEAT_LIMIT, stop=[stop], stream=True)
    if stop in answer.text:
        advice = "Use `api: completions` with a `tokenizer`, so that the gateway enforces them."
        return "fault", f"{stop!r} is in the answer: {_quote(answer.text)}. {advice}"
    if answer.text.rstrip() != text[: text.find(stop)].rstrip():
        return "warning", f"The model answered differently this time: {_quote(answer.text)}."
    if answer.finish != "stop":
        return "fault", f"The finish reason is {answer.finish!r}. Set `engine`."
    return "ok", f"{stop!r} ends it at {_quote(answer.text)}."


async def _limit(subject: Subject, baseline: _Baseline) -> Finding:
    full = baseline.whole
    answer = await subject.ask(_REPEAT, _SHORT_LIMIT)
    tokens = answer.usage.completion_tokens if answer.usage and answer.is_reported else 0
    if tokens > _SHORT_LIMIT + 1 or len(answer.written.split()) > _SHORT_LIMIT + 1:
        advice = "Set `engine`, and see that `drop_params` lacks max_tokens."
        return "fault", f"A limit of {_SHORT_LIMIT} gave {_quote(answer.written)}. {advice}"
    if answer.finish == "length":
        return "ok", f"{_quote(answer.written)}, with the reason 'length'."
    if len(answer.written) < len(full.written.rstrip()) and full.written.startswith(answer.written):
        advice = "Set `tokenizer`, so that tokens can be counted, and `engine`."
        return "fault", f"A cut answer has the finish reason {answer.finish!r}. {advice}"
    return "warning", f"The model finished before the limit: {_quote(answer.written)}."


async def _usage(subject: Subject, baseline: _Baseline) -> Finding:
    streamed, whole = baseline.streamed.usage, baseline.whole.usage
    if streamed is None or whole is None:
        missing = "an answer" if whole is None else "a stream"
        return "warning", f"The server reports none for {missing}. Set `tokenizer` to count it."
    advice = f"{_OWN_TOKENIZER}, and `engine` to the server's kind."
    for answer, usage in ((baseline.streamed, streamed), (baseline.whole, whole)):
        # Counting text again may give a few more tokens than were generated.
        most = _REPEAT_LIMIT + 1 if answer.is_reported else len(answer.written.encode()) + 1
        if not usage.prompt_tokens or not bool(answer.written) <= usage.completion_tokens <= most:
            counts = f"{usage.prompt_tokens} + {usage.completion_tokens} tokens"
            return "fault", f"{counts} cannot be right for {_quote(answer.written)}. {advice}"
    if streamed.prompt_tokens != whole.prompt_tokens:
        counts = f"{streamed.prompt_tokens} tokens in a stream, and else {whole.prompt_tokens}"
        return "fault" if subject.renders else "warning", f"The prompt has {counts}. {advice}"
    counter = "server" if baseline.whole.is_reported else "gateway"
    return "ok", f"{whole.prompt_tokens} + {whole.completion_tokens} tokens, by the {counter}."


# Tools and guides.


async def _tool_call(subject: Subject, baseline: _Baseline) -> Finding:
    if not subject.chats:
        return "skipped", "It takes a chat template."
    try:
        answer = await subject.ask("What is the weather in Paris?", 48, tools=[_TOOL], stream=True)
    except InvalidRequest as error:
        return "warning", f"Tools are refused. {error.message}"
    for call in answer.calls:
        if answer.finish != "length" and isinstance(_json(call.arguments), dict):
            return "ok", f"{call.name}({' '.join(call.arguments.split())})"
    text = answer.text
    is_whole_call = "get_weather" in text and "Paris" in text and answer.finish == "stop"
    if is_whole_call and _CALL_MARKUP.search(text):
        advice = "Turn the server's tool parser on, or use `api: completions` with a `tokenizer`."
        advice = "Set `tool_format`." if subject.renders else advice
        return "fault", f"The call came as text: {_quote(text)}. {advice}"
    remedy = subject.capabilities.traits.to_keep_tokens if subject.renders else None
    if is_whole_call and remedy and (markers := special_markers(subject.model)):
        return "fault", f"The call came without {markers[0]}: {_quote(text)}. {remedy}"
    return "warning", f"The model made no whole call: {_quote(answer.written)}."


async def _guided(subject: Subject, baseline: _Baseline) -> Finding:
    guide = {"type": "json_schema", "json_schema": {"name": "answer", "schema": _SCHEMA}}
    advice = "Turn the server's guided decoding on, or set `engine` to the server's kind."
    try:
        answer = await subject.ask("Answer in JSON.", 20, response_format=guide)
    except InvalidRequest as error:
        return "warning", f"A schema is refused. {error.message}"
    except GatewayError as error:
        return "fault", f"{error.message.rstrip('.')}. {advice}"
    if _json(answer.text) == _GUIDED:
        return "ok", " ".join(answer.text.split())
    begun = "".join(answer.text.split())
    if answer.finish == "length" and orjson.dumps(_GUIDED).decode().startswith(begun):
        return "warning", f"The model had not finished at the limit: {_quote(answer.written)}."
    return "fault", f"The schema was ignored: {_quote(answer.text)}. {advice}"


def _json(text: str) -> object:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        return None


# Cancellation.


async def _leaving(subject: Subject, baseline: _Baseline) -> Finding:
    capabilities = subject.capabilities
    if capabilities.traits.protocol == "triton" and not capabilities.decoupled:
        return "warning", "The model cannot stream, so it runs to the end. Deploy it decoupled."
    if capabilities.steps and not capabilities.steps.passes_id and not subject.sends_ids:
        advice = f"{_decoding_advice(subject).removesuffix('.')}, or use the ensemble."
        return "warning", f"A BLS model that gets text runs to the end. {advice}"
    before = await subject.load()
    limit = min(_LONG_LIMIT, (subject.model.context_length([capabilities]) or 2 * _LONG_LIMIT) // 2)
    if not await subject.leave("Count from 1 to 500: 1, 2, 3,", limit):
        return "warning", "The answer ended before the client could leave."
    advice = "Point `url` at the server itself: a proxy may keep its connection open."
    if before and before.running == 0:
        for _ in range(10):
            after = await subject.load()
            if not (after and after.running):
                return "ok", "The server has stopped the request."
            await asyncio.sleep(0.3)
        return "fault", f"The server was idle before, and still runs a request 3 s later. {advice}"
    usual = baseline.whole
    token_time = usual.seconds / max(usual.usage.completion_tokens if usual.usage else 1, 1)
    if (waited := (await subject.ask(_REPEAT, 1)).seconds) > max(token_time * limit / 4, 2):
        return "warning", f"The next request waited {waited:.0f} s, so it may have run on. {advice}"
    return "ok", "The connection was closed, and the next request did not wait."


CHECKS: dict[str, Callable[[Subject, _Baseline], Awaitable[Finding]]] = {
    "spaces": _spaces,
    "multi-byte text": _multi_byte,
    "one BOS": _one_bos,
    "template": _template,
    "end of turn": _end_of_turn,
    "stop strings": _stops,
    "limit, finish reason": _limit,
    "usage": _usage,
    "tool call": _tool_call,
    "guided output": _guided,
    "client leaves": _leaving,
}
