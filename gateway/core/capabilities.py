"""What probing has learned about a replica."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, Protocol

from gateway.core.engines import ENGINES, Engine
from gateway.core.parameters import Json


@dataclass(frozen=True, slots=True)
class Tensor:
    """The type and shape of a Triton model's input or output."""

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

    # Each step's configuration, by its name, to notice when one is loaded anew.
    configs: Mapping[str, Json | None] = field(default_factory=dict, repr=False)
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
    """What one replica speaks and holds."""

    apis: frozenset[str]  # Of chat, completions, triton and kserve. Empty on a pooling server.
    engine: str
    model: str  # The name to send.
    adapters: frozenset[str] = frozenset()  # LoRA adapters of that model.
    context_length: int | None = None
    version: tuple[int, ...] = ()
    adds_bos: bool | None = None  # None where the server doesn't tell.
    template: ServedTemplate | None = None
    # How the model was found in the server's list: by its name, as the only one, or not at all.
    # None if the server has no list.
    match: Literal["name", "only_model", "none"] | None = None
    listed_as: str = ""
    owner: str | None = None  # The `owned_by` of that entry.
    root: str = "/v1"  # The path of OpenAI's routes, after the replica's URL.
    asleep: bool = False  # Whether a POST would first load the model, so that no probe sends one.
    thinks: bool | None = None  # Whether it takes `reasoning_effort`, where the server tells.
    hides_tools: bool = False  # Whether its chat template is known to leave tools out.
    labels: tuple[str, ...] = ()  # A classifier's, where the server tells.
    max_batch_size: int = 0
    # The paths that requests have found to be absent, so that the next tries another first.
    absent: set[str] = field(default_factory=set, compare=False)
    # The rest describes a Triton model.
    inputs: Mapping[str, Tensor] = field(default_factory=dict)
    outputs: Mapping[str, Tensor] = field(default_factory=dict)
    decoupled: bool = True
    # Its settings and those of its steps. A blank that nobody filled in is "".
    parameters: Mapping[str, str] = field(default_factory=dict)
    steps: TensorRTSteps | None = None
    # Those that are loaded, in order. The last answers if a request names none.
    versions: tuple[str, ...] = ("1",)
    # Triton's own pages about it, where the server shows them.
    metadata: Json | None = field(default=None, repr=False)
    config: Json | None = field(default=None, repr=False)

    @property
    def traits(self) -> Engine:
        """Its engine's row in the table of engines."""
        return ENGINES[self.engine]

    def name_for(self, adapter: str | None) -> str:
        """The `model` to send, for the model itself or for one of its adapters."""
        if not adapter:
            return self.model
        return self.traits.adapter_name.format(base=self.listed_as or self.model, adapter=adapter)

    def path(self, route: str) -> str:
        """Where the replica has a route. Those of OpenAI, which begin with `/v1`, may be moved."""
        return self.root + route[3:] if route.startswith("/v1/") else route


def in_order(versions: Iterable[str]) -> list[str]:
    """The versions of a Triton model, which are numbers, from the lowest to the highest."""
    return sorted(versions, key=lambda version: (len(version), version))


class Prober(Protocol):
    """Asks one replica about itself. It never generates or loads a model.

    Both methods raise `ReplicaUnreachable`, `ReplicaTimeout`, `ReplicaBusy` (it is not ready),
    `WrongModel`, or another `ReplicaError` whose message tells the operator what is wrong.
    """

    async def identify(self) -> Capabilities:
        """Several requests: for a replica that is new or has been down."""

    async def check(self, known: Capabilities) -> Capabilities:
        """The periodic probe. Returns `known` itself unless something, such as a LoRA, changed."""
