"""What probing has learned about a replica."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from gateway.core.engines import ENGINES, Engine


@dataclass(frozen=True, slots=True)
class Tensor:
    datatype: str
    shape: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class ServedTemplate:
    """A chat template that the server itself gave us."""

    source: str
    bos_token: str | None
    eos_token: str | None


@dataclass(frozen=True, slots=True)
class Capabilities:
    apis: frozenset[str]  # Of chat, completions, triton and kserve. Empty on a pooling server.
    engine: str
    model: str  # The name to send.
    adapters: frozenset[str] = frozenset()  # LoRA adapters of that model.
    context_length: int | None = None
    version: tuple[int, ...] = ()
    adds_bos: bool | None = None  # None where the server doesn't tell.
    template: ServedTemplate | None = None
    # The rest describes a Triton model.
    inputs: Mapping[str, Tensor] = field(default_factory=dict)
    outputs: Mapping[str, Tensor] = field(default_factory=dict)
    decoupled: bool = True
    max_batch_size: int = 0
    parameters: Mapping[str, str] = field(default_factory=dict)

    @property
    def traits(self) -> Engine:
        """Its engine's row in the table of engines."""
        return ENGINES[self.engine]


class Prober(Protocol):
    """Asks one replica about itself. It never generates, and sets its own timeouts.

    Both methods raise `ReplicaUnreachable`, `ReplicaTimeout`, `ReplicaBusy` (it is still loading)
    or another `ReplicaError` whose message tells the operator what is wrong.
    """

    async def identify(self) -> Capabilities:
        """Several requests: for a replica that is new or has been down."""

    async def check(self, known: Capabilities) -> Capabilities:
        """The periodic probe. Returns `known` itself unless something, such as a LoRA, changed."""
