"""What probing has learned about a replica."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from gateway.core.engines import ENGINES, Engine
from gateway.core.parameters import Json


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
class TensorRTSteps:
    """The steps of a TensorRT-LLM ensemble or BLS model, which turn text into ids and back."""

    # The model that generates, in token ids, and the version of it that the ensemble names.
    core: "Capabilities | None" = None
    core_version: str = ""
    # Whether the core sees the id of the request, by which it can be cancelled.
    passes_id: bool = False
    # Whether there are only NVIDIA's three steps, so that nothing is lost by going round them.
    stock: bool = False
    # What the steps made of a sample text, to compare with the gateway's tokenizer.
    sample: str = ""
    sample_ids: tuple[int, ...] | None = None
    sample_decoded: str | None = None
    # Whether tokens that are decoded one by one keep their spaces.
    keeps_spaces: bool | None = None
    # The token that ends an answer, unless the request names another.
    end_id: int | None = None
    # Whether a step was too busy to answer, and is to be asked again.
    incomplete: bool = False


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
    # Its settings and those of its steps. A blank that nobody filled in is "".
    parameters: Mapping[str, str] = field(default_factory=dict)
    steps: TensorRTSteps | None = None
    # Triton's own pages about it, where the server shows them.
    metadata: Json | None = field(default=None, repr=False)
    config: Json | None = field(default=None, repr=False)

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
