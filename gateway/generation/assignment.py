"""The outcome of translating a request for one backend."""

from dataclasses import dataclass

from gateway.chat.prompting import ChatPrompt
from gateway.core.backend import Backend, BackendRequest


@dataclass(slots=True)
class PreparedRequest:
    backend: Backend
    job: BackendRequest
    dropped: tuple[str, ...] = ()
    chat: ChatPrompt | None = None  # Set where the gateway rendered the prompt.
    echo: str = ""  # A prompt that the gateway puts before the answer.
    prompt_tokens: int | None = None  # If they had to be counted.
