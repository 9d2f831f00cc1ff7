"""Embeddings, classes and scores: what is asked, what comes back, and what a backend provides."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from gateway.core.errors import GatewayError
from gateway.core.http import HttpRequest, HttpResponse
from gateway.core.parameters import Json

Task = Literal["embed", "classify", "score", "rerank", "pooling"]
# `rich` is all that is neither text nor token ids: conversations, and objects with images.
Form = Literal["text", "tokens", "rich"]

# These leave a result as it is.
BOOKKEEPING = frozenset({"user", "request_id", "priority"})


@dataclass(slots=True)
class PoolingRequest:
    """A request to embed, classify, score or rerank some inputs."""

    model: str
    task: Task
    inputs: list[Any]  # To score or rerank: tuples of a query and a document.
    form: Form
    # The client's fields that held the inputs: one, or those of the queries and the documents.
    names: tuple[str, ...]
    fields: Json  # The rest of the body, with the fields that we don't know.
    bare: bool = False  # Whether the one input came without a list around it.
    # Where each input stands in the client's request, if these are only some of them.
    positions: list[int] | None = None

    @property
    def has_pairs(self) -> bool:
        return self.task in ("score", "rerank")

    def describe(self, index: int) -> str:
        """One input, as the client knows it."""
        position = index if self.positions is None else self.positions[index]
        return self.names[-1] if self.bare else f"{self.names[-1]}[{position}]"


@dataclass(slots=True)
class Result:
    """What one input gave."""

    fields: Json = field(default_factory=dict)  # Its item in vLLM's answer, less the index.
    vector: "array[float] | None" = None  # An embedding, which is not among the fields.
    tokens: int | None = None


@dataclass(slots=True)
class Results:
    """The results of a pooling request, in the order of its inputs."""

    each: list[Result]
    tokens: int | None = None  # Of all together, which is all that most servers tell.


@dataclass(slots=True)
class PoolingPlan:
    """Requests to send to one replica in turn, and the way to read their answers."""

    requests: list[HttpRequest]
    decode: Callable[[list[HttpResponse]], Results]
    other_path: str | None = None  # Where the replica may have the route instead.


class PoolingBackend(Protocol):
    """One request's way to one kind of replica. Making it raises `InvalidRequest` if there is none.

    It does no I/O, and may be called from any thread.
    """

    dropped: tuple[str, ...]
    batch_size: int  # How many inputs are best sent together.

    def plan(self, batch: PoolingRequest) -> PoolingPlan:
        """`batch` holds some of the request's inputs, and may exceed `batch_size`."""

    def failure(self, status: int, body: bytes) -> GatewayError: ...
