"""Reads a replica's numbers, and does the little arithmetic that they need."""

import math
import operator
from array import array
from collections.abc import Sequence
from typing import Any

import orjson

from gateway.backends.documents import parse_leniently
from gateway.core.errors import ReplicaError, Unsupported


def parse_exactly(document: bytes | bytearray) -> Any:
    """Unlike `documents.parse`, which would turn NaN and Infinity into other values."""
    try:
        return orjson.loads(document)
    except orjson.JSONDecodeError:
        parse_leniently(bytes(document))
        raise _not_finite() from None


def require_finite(values: Sequence[float]) -> None:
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


def normalised(vector: Sequence[float]) -> "array[float]":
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
    return normalised(vector[:dimensions]) if is_unit else vector[:dimensions]


def cosine(first: Sequence[float], second: Sequence[float]) -> float:
    product: float = sum(map(operator.mul, first, second))
    return product / (math.hypot(*first) * math.hypot(*second) or 1.0)


def softmax(logits: Sequence[float]) -> list[float]:
    highest = max(logits)
    powers = [math.exp(logit - highest) for logit in logits]
    total = sum(powers)
    return [power / total for power in powers]


def sigmoid(logits: Sequence[float]) -> list[float]:
    return [softmax((logit, 0.0))[0] for logit in logits]


def best_label(probs: Sequence[float], labels: Sequence[str] | None) -> str:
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
