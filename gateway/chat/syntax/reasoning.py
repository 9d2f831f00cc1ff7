"""The ways in which models set their reasoning apart from their answer."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Block:
    """Reasoning between two markers, before the answer."""

    start: str
    end: str
    # Markers around the answer, which are not part of it. The first opens it, and may be empty.
    wrappers: tuple[str, ...] = ()
    # False where a model wraps only an answer that it has reasoned about.
    always_wraps: bool = True

    @property
    def signs(self) -> tuple[str, ...]:
        """What a template of this format mentions."""
        return (self.end,) if self.always_wraps else (self.end, "".join(self.wrappers))

    @property
    def markers(self) -> tuple[str, ...]:
        return (self.start, self.end, *self.wrappers)

    def is_open(self, prompt: str, prefill: str) -> bool:
        """Whether the model starts out reasoning. Only the assistant's own turn has a say."""
        prefill = prefill.strip()
        tail = prompt[-len(prefill) - 256 :].rstrip()
        if self.end in prefill or not tail.endswith(prefill):
            return False
        before = tail.removesuffix(prefill).rstrip()
        return prefill.startswith(self.start) or before.endswith(self.start)


@dataclass(frozen=True, slots=True)
class Channels:
    """A series of messages, each with a header that names its channel or its recipient."""

    signs: tuple[str, ...]
    ends: tuple[str, ...]
    reasoning: str  # The channel or recipient of reasoning.
    answer_header: str
    # Where the header names the tool and the body is its arguments: what precedes the name.
    tool_prefix: str | None = None
    start: str = "<|start|>"
    channel: str = "<|channel|>"
    constraint: str = "<|constrain|>"
    body: str = "<|message|>"
    role: str = "assistant"
    recipient: str = "to="

    @property
    def answer(self) -> str:
        """The channel or recipient of the answer."""
        named = self.answer_header.removesuffix(self.body).strip()
        return named.removeprefix(self.channel).removeprefix(self.recipient)

    @property
    def wrappers(self) -> tuple[str, ...]:
        return ()

    @property
    def markers(self) -> tuple[str, ...]:
        return (self.start, self.channel, self.constraint, self.body, *self.ends)


@dataclass(frozen=True, slots=True)
class Wrapped:
    """No reasoning, but markers around the answer. They are listed as in a `Block`."""

    wrappers: tuple[str, ...]

    @property
    def markers(self) -> tuple[str, ...]:
        return self.wrappers


ReasoningFormat = Block | Channels | Wrapped

# The first whose signs are all in a template is taken.
REASONING_FORMATS: Mapping[str, Block | Channels] = {
    "harmony": Channels(
        signs=("<|channel|>final", "<|message|>"),
        ends=("<|end|>", "<|call|>", "<|return|>"),
        reasoning="analysis",
        answer_header="<|channel|>final<|message|>",
        tool_prefix="functions.",
    ),
    "muse": Channels(
        signs=("to=self<|message|>",),
        ends=("<|eom|>", "<|eot|>"),
        reasoning="self",
        answer_header=" to=user<|message|>",
    ),
    "kimi_k3": Block(
        "<|open|>think<|sep|>",
        "<|close|>think<|sep|>",
        ("<|open|>response<|sep|>", "<|close|>response<|sep|>", "<|close|>message<|sep|>"),
    ),
    "command": Block(
        "<|START_THINKING|>", "<|END_THINKING|>", ("<|START_RESPONSE|>", "<|END_RESPONSE|>")
    ),
    "gemma4": Block("<|channel>thought", "<channel|>"),
    "mistral": Block("[THINK]", "[/THINK]"),
    "seed": Block("<seed:think>", "</seed:think>"),
    "minimax_m3": Block("<mm:think>", "</mm:think>"),
    "apertus": Block("<|inner_prefix|>", "<|inner_suffix|>"),
    "granite": Block("<think>", "</think>", ("<response>", "</response>"), always_wraps=False),
    "think": Block("<think>", "</think>"),
}
