"""One module for each API that servers speak, and the probing that tells which they do."""

from collections.abc import Callable

from gateway.backends.chat import ChatBackend
from gateway.backends.completions import CompletionsBackend
from gateway.backends.triton import TritonBackend
from gateway.config.models import ModelConfig
from gateway.core.backend import Backend
from gateway.core.capabilities import Capabilities
from gateway.core.tokens import Vocabulary

BACKENDS: dict[str, Callable[[Capabilities, ModelConfig, Vocabulary | None], Backend]] = {
    "chat": lambda capabilities, *_: ChatBackend(capabilities),
    "completions": lambda capabilities, *_: CompletionsBackend(capabilities),
    "triton": lambda known, model, vocabulary: TritonBackend(known, model.triton, vocabulary),
}
