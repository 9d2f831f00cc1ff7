"""Stages that mend or reject what a server is known to get wrong under status 200.

Each is used only for the requests and engines that need it, and none reads plain text for long.
"""

import orjson

from gateway.core.errors import BrokenAnswer, ContextOverflow, Unsupported
from gateway.core.events import Arguments, Event, Extra, Finish, Logprobs, Reasoning, Text, Usage

# What orjson says of half a document, and of two in a row.
_NOT_ONE_VALUE = ("unexpected end of data", "unexpected content after document")


class RepeatedStart:
    """Removes a server's repetition of the assistant message that it was asked to continue."""

    def __init__(self, kind: type[Text | Reasoning], start: str) -> None:
        self._kind = kind
        self._start = start
        self._held: str | None = ""  # None once the matter is settled.

    def feed(self, events: list[Event]) -> list[Event]:
        """See `Stage.feed`."""
        passed: list[Event] = []
        for event in events:
            if self._held is not None and isinstance(event, self._kind):
                self._held += event.text
                if len(self._held) >= len(self._start) or not self._start.startswith(self._held):
                    passed += self._settle(self._held.removeprefix(self._start))
                continue
            if self._held and not isinstance(event, Logprobs | Usage):
                passed += self._settle(self._held)
            passed.append(event)
        return passed

    def _settle(self, text: str) -> list[Event]:
        self._held = None
        return [self._kind(0, text)] if text else []


class AddedEcho:
    """Puts its prompt before each choice. Choices are numbered prompt by prompt, `n` for each."""

    def __init__(self, prompts: list[str], n: int) -> None:
        self._waiting = {choice: prompts[choice // n] for choice in range(len(prompts) * n)}

    def feed(self, events: list[Event]) -> list[Event]:
        """See `Stage.feed`."""
        passed: list[Event] = []
        for event in events:
            if isinstance(event, Text | Finish) and (prompt := self._waiting.pop(event.choice, "")):
                passed.append(Text(event.choice, prompt))
            passed.append(event)
        return passed


class ZeroLimit:
    """Withholds the one token that was asked for in place of none."""

    def feed(self, events: list[Event]) -> list[Event]:
        """See `Stage.feed`."""
        passed: list[Event] = []
        for event in events:
            if type(event) is Finish:
                passed.append(Finish(event.choice, "length"))
            elif type(event) is Usage:
                passed.append(Usage(event.prompt_tokens, 0, event.details))
            elif type(event) is Extra:
                passed.append(event)
        return passed


class TruncatedPrompt:
    """Rejects an answer whose prompt fills the whole context, which shows that it was cut."""

    def __init__(self, context_length: int) -> None:
        self._context_length = context_length

    def feed(self, events: list[Event]) -> list[Event]:
        """See `Stage.feed`."""
        if any(type(e) is Usage and e.prompt_tokens >= self._context_length for e in events):
            raise ContextOverflow(
                f"This model's maximum context length is {self._context_length} tokens, and the "
                "prompt leaves no room for an answer."
            )
        return events


class PromptLogprobs:
    """Rejects an answer to `echo` with `logprobs` that describes only the generated tokens.

    Evaluation tools cut the prompt's part out of the list, and would score every choice as zero.
    """

    def __init__(self) -> None:
        self._proved: set[int] = set()

    def feed(self, events: list[Event]) -> list[Event]:
        """See `Stage.feed`."""
        described = sum(len(event.tokens) for event in events if type(event) is Logprobs)
        generated = next((e.completion_tokens for e in events if type(e) is Usage), None)
        for event in events:
            if not isinstance(event, Logprobs | Text) or event.choice in self._proved:
                continue
            # Nothing predicts a prompt's first token, so most servers give it no number.
            has_first = isinstance(event, Logprobs) and event.tokens[0]["logprob"] is None
            if not (has_first or (generated is not None and described > generated)):
                raise no_prompt_logprobs()
            self._proved.add(event.choice)
        return events


def no_prompt_logprobs() -> Unsupported:
    """The refusal of `echo` with `logprobs`. Dropping either would give wrong scores."""
    return Unsupported(
        "'echo' with 'logprobs' is not supported for this model: its server gives no "
        "log-probabilities for a prompt. vLLM and SGLang do.",
        param="echo",
    )


class DoubtfulFinish:
    """Holds back a finish reason that may hide a cut answer, until the token count settles it.

    It is in doubt if a call's arguments are incomplete, or if the engine says `stop` for any end.
    """

    def __init__(self, limit: int | None, always_says_stop: bool) -> None:
        self._limit = limit
        self._always_says_stop = always_says_stop
        self._arguments: dict[tuple[int, int], list[str]] = {}
        self._held: list[Finish] = []

    def feed(self, events: list[Event]) -> list[Event]:
        """See `Stage.feed`."""
        passed: list[Event] = []
        for event in events:
            if type(event) is Arguments:
                self._arguments.setdefault((event.choice, event.call), []).append(event.text)
            elif type(event) is Finish and self._is_in_doubt(event):
                self._held.append(event)
                continue
            elif type(event) is Usage:
                passed += self.release(event.completion_tokens)
            passed.append(event)
        return passed

    def release(self, tokens: int | None = None) -> list[Event]:
        """The finishes that were held. `tokens` is what was generated, if the server has said."""
        held, self._held = self._held, []
        if self._limit is not None and tokens is not None and tokens >= self._limit:
            return [Finish(finish.choice, "length") for finish in held]
        if any(self._has_broken_call(finish.choice) for finish in held):
            raise BrokenAnswer("The replica sent a tool call whose arguments are not whole.")
        return [*held]

    def _is_in_doubt(self, finish: Finish) -> bool:
        if finish.reason not in ("stop", "tool_calls"):
            return False
        may_be_cut = self._always_says_stop and finish.reason == "stop" and self._limit is not None
        return may_be_cut or self._has_broken_call(finish.choice)

    def _has_broken_call(self, choice: int) -> bool:
        for (owner, _), pieces in self._arguments.items():
            try:
                orjson.loads("".join(pieces) if owner == choice else "{}")
            except orjson.JSONDecodeError as error:
                if error.msg.startswith(_NOT_ONE_VALUE):
                    return True
        return False
