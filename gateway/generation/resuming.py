"""How another replica continues an answer whose replica has failed, and when that is sound.

A completions route gets the prompt plus the text so far. A chat route gets the text so far as a
last assistant message, on the engines that can continue one.
"""

import contextlib
import re
from dataclasses import dataclass

import orjson

from gateway.chat.traits import shared_length
from gateway.core.engines import Continuation
from gateway.core.errors import Outcome, ReplicaError
from gateway.core.events import Event, Reasoning, Text
from gateway.core.http import HttpRequest
from gateway.core.parameters import Json, is_neutral
from gateway.generation.fitting import PreparedRequest
from gateway.upstream.attempt import Attempt

# With these, the prompt plus the text so far would not lead to the same answer.
_UNSOUND = (
    *("response_format", "structured_outputs", "guided_json", "guided_regex", "guided_choice"),
    *("guided_grammar", "logprobs", "prompt_logprobs", "seed", "presence_penalty"),
    *("frequency_penalty", "use_beam_search", "best_of", "suffix", "prompt_embeds", "echo"),
    *("truncate_prompt_tokens", "json_schema", "grammar", "regex", "n_predict"),
)
_LIMITS = ("max_tokens", "max_completion_tokens", "min_tokens")
# Many templates cut reasoning out of an assistant's text, or put a block of their own before it.
_INLINE_REASONING = re.compile(r"[<\[◁]/?[\w:]*think\w*[>\]▷]", re.IGNORECASE)


class NotContinued(ReplicaError):
    """The next replica would not continue the answer as it stands. That is no fault of its own."""

    outcome = Outcome.NEUTRAL

    def __init__(self, reason: str, quoting: str = "") -> None:
        message = f"The replica failed in mid-answer, and the next one {reason}"
        super().__init__(message if quoting else f"{message}.", quoting=quoting)


@dataclass(slots=True)
class Partial:
    """What the client has had of one choice, as the replicas wrote it."""

    text: str = ""
    reasoning: str = ""  # Only a chat route gives it apart from the text.
    # Whether it has a part that no message could continue, such as half a tool call.
    opaque: bool = False


def can_resume(prepared: PreparedRequest, partial: Partial) -> bool:
    """Whether a replica that takes the request in this form could continue the answer."""
    fields, engine = prepared.outgoing.fields, prepared.backend.capabilities.traits
    if prepared.demands and partial == Partial():
        return True  # A later step of the answer has not begun, so it starts afresh.
    if not all(is_neutral(name, fields.get(name)) for name in _UNSOUND):
        return False
    if prepared.backend.kind == "chat":
        continuation = engine.continuation
        return continuation is not None and _can_continue(continuation, fields, partial)
    prompt = fields.get("prompt")
    is_text = isinstance(prompt, str) or (isinstance(prompt, list) and isinstance(prompt[0], str))
    return engine.raw and is_text


def _can_continue(continuation: Continuation, fields: Json, partial: Partial) -> bool:
    if partial.opaque or fields.get("tool_choice") not in (None, "auto", "none"):
        return False
    if fields.get("include_stop_str_in_output") and fields.get("stop"):
        return False  # The replica holds nothing back, so a stop string may span the break.
    if partial.reasoning and continuation.reasoning not in (
        "open",
        "finished" if partial.text else "open",
    ):
        return False
    if continuation.trims and _INLINE_REASONING.search(partial.text):
        return False
    last = fields["messages"][-1]
    if last.get("role") != "assistant":
        return fields.get("add_generation_prompt") is not False
    # The client's own prefill grows, if that is what the first replica took it for.
    is_prefill = bool(fields.get("continue_final_message")) or not continuation.fields
    is_plain = isinstance(last.get("content"), str) and not last.get("tool_calls")
    return is_prefill and is_plain and not partial.reasoning


def continue_request(prepared: PreparedRequest, fields: Json, partial: Partial, spent: int) -> None:
    """Change `fields` to ask for the rest of an answer that has `spent` tokens so far."""
    engine = prepared.backend.capabilities.traits
    if prepared.backend.kind == "completion":
        prompt = fields["prompt"]
        fields["prompt"] = (prompt if isinstance(prompt, str) else prompt[0]) + partial.text
        if fields.get("max_tokens") is None and engine.default_limit:
            fields["max_tokens"] = engine.default_limit
    elif engine.continuation and (partial.text or partial.reasoning):
        *earlier, last = fields["messages"]
        if last.get("role") != "assistant":
            earlier, last = fields["messages"], {"role": "assistant", "content": ""}
        last = last | {"content": last["content"] + partial.text}
        if partial.reasoning:
            # A template ends finished reasoning with a line break of its own.
            thought = partial.reasoning.removesuffix("\n" if partial.text else "")
            last |= {"reasoning_content": thought, "reasoning": thought}
        fields.update(engine.continuation.fields, messages=[*earlier, last])
    for limit in _LIMITS:
        if (fields.get(limit) or 0) > 0:
            fields[limit] = max(fields[limit] - spent, 0)


def is_at_limit(fields: Json) -> bool:
    """Whether the failed replica had reached the token limit, and only its finish was lost."""
    return 0 in (fields.get("max_tokens"), fields.get("max_completion_tokens"))


class Seam:
    """The stage that joins a chat route's continuation to what the client has had.

    A template may trim the white space at a message's end. So that is left out of the message, and
    when the model writes it again, it is not sent twice.
    """

    def __init__(self, space: str, has_text: bool) -> None:
        self.space = space  # What the client has had, and the replica has yet to write.
        self._has_text = has_text

    def feed(self, events: list[Event]) -> list[Event]:
        """See `Stage.feed`."""
        passed: list[Event] = []
        for event in events:
            if type(event) is Reasoning and self._has_text:
                if event.text.strip():
                    raise NotContinued("took the rest of the text for reasoning")
            elif type(event) is Text and self.space:
                if text := self._without_space(event.text):
                    passed.append(Text(event.choice, text))
            else:
                passed.append(event)
        return passed

    def _without_space(self, text: str) -> str:
        repeated = shared_length(self.space, text)
        self.space, text = self.space[repeated:], text[repeated:]
        if text and self.space:
            # The model went on in another way. The client has a gap already.
            self.space, text = "", text.removeprefix(" ")
        return text


async def confirm_prompt(attempt: Attempt, prepared: PreparedRequest, fields: Json) -> None:
    """Raise `NotContinued` unless the replica's own template keeps what is to be continued.

    Templates differ in whether they print reasoning, and llama.cpp can be told to continue nothing.
    """
    capabilities, last = prepared.backend.capabilities, fields["messages"][-1]
    continuation, thought = (
        capabilities.traits.continuation,
        last.get("reasoning_content", "").strip(),
    )
    if (
        not continuation
        or last.get("role") != "assistant"
        or not (thought or continuation.prompt_page)
    ):
        return
    names = ("messages", "tools", "chat_template_kwargs", *continuation.fields)
    body: Json = {"model": capabilities.name_for(prepared.outgoing.adapter)}
    body |= {name: fields[name] for name in names if name in fields}
    if continuation.prompt_page:
        prompt = await _ask(attempt, continuation.prompt_page, body, "prompt")
    else:
        body = {"model": body["model"], "tokens": await _ask(attempt, "/tokenize", body, "tokens")}
        prompt = body["tokens"] and await _ask(attempt, "/detokenize", body, "prompt")
    if not isinstance(prompt, str):
        if thought:
            raise NotContinued("cannot show that its chat template keeps the reasoning")
    elif thought not in prompt or not prompt.rstrip().endswith(last["content"].strip() or thought):
        raise NotContinued("would not see the answer so far in its prompt")


async def _ask(attempt: Attempt, path: str, body: Json, name: str) -> object:
    """One field of the replica's answer, or None if it has no such route or field."""
    response = await attempt.fetch(HttpRequest("POST", path, orjson.dumps(body)))
    with contextlib.suppress(orjson.JSONDecodeError):
        if response.status == 200 and isinstance(document := orjson.loads(response.body), dict):
            return document.get(name)
    return None
