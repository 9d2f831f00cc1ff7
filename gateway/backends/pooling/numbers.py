"""A model's raw numbers: read exactly, and made into an embedding or probabilities."""

import math
import operator
import re
from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import orjson

from gateway.backends.documents import parse_leniently
from gateway.backends.screening import wrong_task
from gateway.config.models import ModelConfig
from gateway.core.capabilities import Tensor
from gateway.core.errors import ReplicaError, Unsupported
from gateway.core.parameters import Json
from gateway.core.pooling import PoolingRequest

Kind = Literal["vectors", "logits"]

_FLOATS = ("FP16", "BF16", "FP32", "FP64")
# In order of preference. BERT's `pooler_output` is no sentence embedding, and is left out.
_POOLED = ("sentence_embedding", "sentence_embeddings", "embedding", "embeddings", "text_embeds")
_PER_TOKEN = ("last_hidden_state", "token_embeddings", "hidden_states")
_LOGITS = ("logits", "probs", "probabilities", "scores", "score")
_POOLING_MODES = {
    "mean": "mean",
    "mean_tokens": "mean",
    "cls": "cls",
    "cls_token": "cls",
    "lasttoken": "last",
}


class Tokens(Protocol):
    """One tokenised input."""

    @property
    def ids(self) -> list[int]: ...

    @property
    def type_ids(self) -> list[int]: ...


@dataclass(frozen=True, slots=True)
class EncoderFiles:
    """What the model's own files tell."""

    # Takes texts or pairs, and the length to cut them to.
    tokenize: Callable[[list[Any], int | None], Sequence[Tokens]] | None
    config: Json
    pooling: Json
    context_length: int | None


@dataclass(slots=True)
class Row:
    """The output for one input, flat. Its shape is without any dimension of size 1."""

    values: Sequence[float]
    shape: tuple[int, ...]


def plain_name(name: str) -> str:
    """Without the position that TorchScript models append."""
    return re.sub(r"__\d+$", "", name).lower()


class OutputDecoder:
    """Finds a Triton model's output tensor, and does the last steps that the model leaves out.

    Raises `Unsupported` if that output is not for the request's task.
    """

    def __init__(
        self,
        request: PoolingRequest,
        outputs: Mapping[str, Tensor],
        config: ModelConfig,
        encoder: EncoderFiles,
    ) -> None:
        self._request, self._config, self._encoder = request, config, encoder
        self.output = self._find_output(outputs)
        self.kind = self._find_kind(outputs[self.output])
        if request.task == ("embed" if self.kind == "logits" else "classify"):
            raise wrong_task(request, f"its output `{self.output}` holds {self.kind}")
        self._activates = request.fields.get("use_activation")

    def vector(self, row: Row, length: int | None) -> "array[float]":
        """`length` is the input's count of tokens, if the gateway made them."""
        values = row.values if len(row.shape) < 2 else self._pooled(row, length)
        require_finite(values)
        normalize = self._config.kserve.normalize if self._activates is None else self._activates
        vector = _normalised(values) if normalize else compact(list(values))
        return shortened(vector, self._request.fields.get("dimensions"))

    def probabilities(self, row: Row) -> list[float]:
        if len(row.shape) > 1:
            raise wrong_task(self._request, f"its output `{self.output}` has values for each token")
        values = list(row.values)
        require_finite(values)
        activation = "none" if self._activates is False else self._activation(values)
        if activation == "none":
            return values
        return _softmax(values) if activation == "softmax" else _sigmoid(values)

    def label(self, probs: list[float]) -> str:
        labels, stated = self._config.labels, self._encoder.config.get("id2label")
        if labels is None and isinstance(stated, dict):
            labels = [str(stated.get(str(n), f"LABEL_{n}")) for n in range(len(stated))]
        return best_label(probs, labels)

    def _find_output(self, outputs: Mapping[str, Tensor]) -> str:
        floats = [name for name, tensor in outputs.items() if tensor.datatype in _FLOATS]
        settings = self._config.kserve
        if settings.output in floats or (settings.output is None and len(floats) == 1):
            return settings.output or floats[0]
        vectors = _POOLED + _PER_TOKEN if settings.pooling == "auto" else _PER_TOKEN + _POOLED
        by_plain_name = {plain_name(name): name for name in floats}
        for name in vectors + _LOGITS if self._request.task == "embed" else _LOGITS + vectors:
            if name in by_plain_name and settings.output is None:
                return by_plain_name[name]
        listed = ", ".join(floats) or "it has none"
        raise wrong_task(
            self._request, f"set `kserve.output` to one of its floating-point outputs ({listed})"
        )

    def _find_kind(self, tensor: Tensor) -> Kind:
        name, task = plain_name(self.output), self._request.task
        if name in _POOLED + _PER_TOKEN:
            return "vectors"
        is_classifier = "Classification" in str(self._encoder.config.get("architectures"))
        if name in _LOGITS or self._config.labels or is_classifier:
            return "logits"
        if self._request.has_pairs:
            return "vectors" if tensor.shape and tensor.shape[-1] > 2 else "logits"
        return "vectors" if task == "embed" else "logits"

    def _pooled(self, row: Row, length: int | None) -> Sequence[float]:
        mode, values, width = self._pooling_mode(), row.values, row.shape[-1]
        if len(row.shape) > 2 or (length or 0) > row.shape[0]:
            raise ReplicaError(
                f"The output `{self.output}` has the shape {list(row.shape)} for one input, "
                "which is neither one vector nor one for each token."
            )
        if mode == "cls":
            return values[:width]
        if length is None:
            raise wrong_task(
                self._request,
                "it takes text and gives a vector for each token, among which padding cannot be "
                "told apart; pool them in the model",
            )
        if mode == "last":
            return values[(length - 1) * width : length * width]
        return [sum(values[column : length * width : width]) / length for column in range(width)]

    def _pooling_mode(self) -> str:
        if self._config.kserve.pooling != "auto":
            return self._config.kserve.pooling
        stated = self._encoder.pooling
        switches = [name for name, on in stated.items() if on and name.startswith("pooling_mode_")]
        modes = stated.get("pooling_mode") or [n.removeprefix("pooling_mode_") for n in switches]
        mode = "+".join(map(str, modes)) if isinstance(modes, list) else str(modes)
        if mode and mode not in _POOLING_MODES:
            raise wrong_task(
                self._request, f"its files ask for the pooling `{mode}`; set `kserve.pooling`"
            )
        return _POOLING_MODES.get(mode, "mean")

    def _activation(self, values: list[float]) -> str:
        if self._config.kserve.activation != "auto":
            return self._config.kserve.activation
        config, name = self._encoder.config, plain_name(self.output)
        problem = config.get("problem_type")
        # Where sentence-transformers, now and formerly, notes a cross-encoder's activation.
        stated = f"{config.get('sentence_transformers')}"
        stated += f"{config.get('sbert_ce_default_activation_function')}"
        is_distribution = len(values) > 1 and min(values) >= 0 and _is_one(sum(values))
        if name.startswith("prob") or (is_distribution and name != "logits"):
            return "none"
        if problem == "regression" or (not problem and "Identity" in stated):
            return "none"
        is_multi_label = problem == "multi_label_classification"
        return "sigmoid" if len(values) == 1 or is_multi_label or "Sigmoid" in stated else "softmax"


def _is_one(total: float) -> bool:
    return math.isclose(total, 1, abs_tol=1e-5)


def parse_exactly(document: bytes | bytearray) -> Any:
    """Unlike `documents.parse`, which would turn NaN and Infinity into other values."""
    try:
        return orjson.loads(document)
    except orjson.JSONDecodeError:
        parse_leniently(bytes(document))
        raise _not_finite() from None


def require_finite(values: Sequence[float]) -> None:
    """Raise `ReplicaError` for a result that is empty, or holds NaN or an infinity."""
    # Some servers write NaN as null.
    if (isinstance(values, list) and None in values) or not math.isfinite(sum(values)):
        raise _not_finite()
    if not values:
        raise ReplicaError("The replica's result is empty.")


def _not_finite() -> ReplicaError:
    return ReplicaError("The replica's result holds NaN or an infinity.")


def compact(values: list[float]) -> "array[float]":
    """In single precision, unless that would change them."""
    single = array("f", values)
    return single if single.tolist() == values else array("d", values)


def _normalised(vector: Sequence[float]) -> "array[float]":
    length = math.hypot(*vector) or 1.0
    return array("f", [value / length for value in vector])


def shortened(vector: "array[float]", dimensions: int | None) -> "array[float]":
    """The first dimensions, as a Matryoshka model is meant to be cut. A unit vector stays one."""
    if dimensions is None or dimensions == len(vector):
        return vector
    if dimensions > len(vector):
        raise Unsupported(
            f"'dimensions' is {dimensions}, and this model's embeddings have {len(vector)}.",
            param="dimensions",
        )
    is_unit = math.isclose(math.hypot(*vector), 1, abs_tol=0.01)
    return _normalised(vector[:dimensions]) if is_unit else vector[:dimensions]


def cosine(first: Sequence[float], second: Sequence[float]) -> float:
    """The cosine similarity of two vectors."""
    product: float = sum(map(operator.mul, first, second))
    return product / (math.hypot(*first) * math.hypot(*second) or 1.0)


def _softmax(logits: Sequence[float]) -> list[float]:
    highest = max(logits)
    powers = [math.exp(logit - highest) for logit in logits]
    total = sum(powers)
    return [power / total for power in powers]


def _sigmoid(logits: Sequence[float]) -> list[float]:
    return [_softmax((logit, 0.0))[0] for logit in logits]


def best_label(probs: Sequence[float], labels: Sequence[str] | None) -> str:
    """The name of the likeliest class."""
    best = max(range(len(probs)), key=probs.__getitem__)
    if labels is None:
        return f"LABEL_{best}"
    if len(labels) != len(probs):
        raise Unsupported(
            f"The model gives {len(probs)} classes, and has {len(labels)} labels. "
            "Check its `labels`, or `id2label` in its config.json.",
            param="model",
        )
    return labels[best]
