"""What a client asks for, whichever API it speaks."""

from dataclasses import dataclass
from typing import Literal

from gateway.core.parameters import Json, Prompt

_WRITTEN_PARTS = ("text", "input_text", "output_text", "refusal", "thinking")


@dataclass(frozen=True, slots=True)
class FrontOptions:
    """What a front's API means beyond the fields. The middle reads these, not the API's name."""

    # The backend API that is the same as the client's, so that the request can go on unchanged.
    relayed_by: str | None = None
    # Whether the answer has a place for more choices than the client asked for.
    default_n: bool = False
    # Whether an absent limit or temperature means the server's default, and not OpenAI's.
    server_defaults: bool = False
    # Whether the answer tells which stop string ended it.
    names_stop: bool = False
    # Whether instructions in mid-conversation are rewritten for a server's own template.
    reshapes_history: bool = False
    # Whether a conversation's later turns come without the first one's instructions.
    instructions_per_turn: bool = False
    # The client's tools that `allowed_tools` leaves out. They must not be called.
    withheld_tools: tuple[str, ...] = ()


CHAT_OPTIONS = FrontOptions(relayed_by="chat", default_n=True)


@dataclass(slots=True)
class TextRequest:
    """A validated request to generate text.

    `fields` is an OpenAI chat or completions body without its streaming options, in the client's
    order and with the fields we don't know, so that a relay passes it on unchanged.
    """

    model: str
    kind: Literal["chat", "completion"]
    fields: Json
    stream: bool = False
    # The client's API. Fields that we don't know belong to it.
    api: str = "chat"
    # Fields of the client's API that have no counterpart here, for `x-gateway-dropped`.
    dropped: tuple[str, ...] = ()
    # Whether the client wants the running token count with every chunk.
    continuous_usage: bool = False
    # Bytes of the body, to tell cheaply whether the request is large.
    size: int = 0
    options: FrontOptions = CHAT_OPTIONS

    @property
    def messages(self) -> list[Json]:
        messages: list[Json] = self.fields["messages"]
        return messages

    @property
    def prompts(self) -> list[Prompt]:
        prompt = self.fields.get("prompt")
        if prompt is None:
            return []
        return [prompt] if isinstance(prompt, str) or isinstance(prompt[0], int) else prompt

    @property
    def prompt_count(self) -> int:
        """Embedded prompts count too, and an empty text beside them does not."""
        if self.kind == "chat":
            return 1
        embeds = self.fields.get("prompt_embeds")
        if not embeds:
            return len(self.prompts)
        texts = self.prompts if self.fields.get("prompt") else []
        return len(texts) + (1 if isinstance(embeds, str) else len(embeds))

    @property
    def tools(self) -> list[Json]:
        return self.fields.get("tools") or []

    @property
    def max_tokens(self) -> int | None:
        limit: int | None = self.fields.get("max_completion_tokens")
        limit = self.fields.get("max_tokens") if limit is None else limit
        return None if limit == -1 else limit

    @property
    def n(self) -> int:
        return self.fields.get("n") or 1

    @property
    def stop(self) -> list[str]:
        stop = self.fields.get("stop")
        if not stop:
            return []
        return [stop] if isinstance(stop, str) else [text for text in stop if text]

    def with_fields(self, fields: Json) -> "TextRequest":
        return TextRequest(
            self.model,
            self.kind,
            fields,
            self.stream,
            self.api,
            self.dropped,
            self.continuous_usage,
            self.size,
            self.options,
        )


def media_parts(messages: list[Json]) -> list[Json]:
    """The parts of a conversation that are not text: images, recordings and files."""
    return [
        part
        for message in messages
        if isinstance(message.get("content"), list)
        for part in message["content"]
        if part["type"] not in _WRITTEN_PARTS
    ]
