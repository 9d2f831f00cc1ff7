"""What a backend is given, and what it provides."""

from array import array
from dataclasses import dataclass
from typing import Literal, Protocol

from gateway.core.capabilities import Capabilities
from gateway.core.errors import GatewayError
from gateway.core.events import Event
from gateway.core.http import HttpRequest
from gateway.core.parameters import Json, Prompt


@dataclass(slots=True)
class Templating:
    """What a backend must know about a prompt that the gateway rendered."""

    bos: str  # The BOS text that the prompt begins with, or "".
    tokenizer_adds_bos: bool | None
    end_token_ids: tuple[int, ...]
    images: list[str]
    # Tool and reasoning markers that must not be stripped from the output.
    kept_markers: tuple[str, ...]
    # The prompt's length, if it ends by opening a turn. A longer prompt continues that turn.
    opens_turn_at: int | None = None

    def without_bos(self, prompt: str, server_adds_bos: bool | None) -> str:
        """For a server with no switch. Templates that print a BOS are for models that add one."""
        adds = self.tokenizer_adds_bos if server_adds_bos is None else server_adds_bos
        return prompt if adds is False else prompt.removeprefix(self.bos)


@dataclass(slots=True)
class BackendRequest:
    """A request in the kind that a backend takes: with `messages`, or with a `prompt`."""

    fields: Json
    api: str  # The client's API, which owns the unknown fields.
    stream: bool  # Whether the client streams.
    adapter: str | None = None
    continuous_usage: bool = False
    templating: Templating | None = None
    # Set once streaming has damaged the answer, with the text that the client has had of it.
    never_stream: bool = False
    delivered: str = ""
    # A prompt and its ids, where the backend has had to tokenise it.
    tokenized: "tuple[Prompt, array[int]] | None" = None


class Decoder(Protocol):
    """Reads one answer. Choices are numbered from 0."""

    # Whether a clean end without a finish reason is a cut stream, or the normal end.
    expects_finish: bool
    damaged: bool

    def decode(self, document: bytes) -> list[Event]:
        """Read one event of a stream, or a whole body."""

    def finish(self) -> list[Event]:
        """Give up whatever is held, at the clean end of the body."""


@dataclass(slots=True)
class EncodedRequest:
    """A request in a replica's dialect, with the decoder for its answer."""

    request: HttpRequest
    stream: bool
    decoder: Decoder
    # Stops the work, on a replica that would go on with it after the connection is closed.
    cancel: HttpRequest | None = None


class Backend(Protocol):
    """One API, as one kind of replica speaks it. It does no I/O and keeps no state."""

    api: str
    kind: Literal["chat", "completion"]
    capabilities: Capabilities
    # Of `n`, `prompts` (a list of them), `token_ids`, `echo`, `truncate_prompt_tokens` and
    # `lora_name`: those that the replica handles itself. The others are emulated or refused before
    # a request gets here.
    handles: frozenset[str]

    def screen(self, outgoing: BackendRequest) -> tuple[str, ...]:
        """Name the fields that will be dropped, or raise `Unsupported`."""

    def encode(self, outgoing: BackendRequest) -> EncodedRequest: ...

    def failure(self, status: int, body: bytes) -> GatewayError:
        """Whose fault an error answer is."""
