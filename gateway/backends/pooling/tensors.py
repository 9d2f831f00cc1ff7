"""Texts as a Triton model's input tensors, and its output tensor as one row for each."""

import math
import re
import struct
from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from gateway.backends.documents import WRONG_SHAPE, wrong_shape
from gateway.backends.pooling.numbers import parse_exactly
from gateway.core.capabilities import Tensor
from gateway.core.errors import ReplicaError
from gateway.core.http import HttpResponse
from gateway.core.parameters import Json

FLOATS = ("FP16", "BF16", "FP32", "FP64")


class Tokens(Protocol):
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


def token_tensors(inputs: Mapping[str, Tensor], rows: list[Tokens], pad_id: int) -> list[Json]:
    """Rows are padded on the right, to the longest of them or to the model's fixed length."""
    tensors = []
    for name, tensor in inputs.items():
        role = plain_name(name)
        if role not in ("input_ids", "attention_mask", "token_type_ids", "position_ids"):
            continue
        width = max(tensor.shape[-1], *(len(row.ids) for row in rows))
        data: list[int] = []
        for row in rows:
            data += _token_values(role, row)
            data += [pad_id if role == "input_ids" else 0] * (width - len(row.ids))
        shape = [len(rows), width] if len(tensor.shape) > 1 else [width]
        values = list(map(bool, data)) if tensor.datatype == "BOOL" else data
        tensors.append({"name": name, "shape": shape, "datatype": tensor.datatype, "data": values})
    return tensors


def _token_values(role: str, row: Tokens) -> Sequence[int]:
    if role == "attention_mask":
        return [1] * len(row.ids)
    if role == "position_ids":
        return range(len(row.ids))
    return row.ids if role == "input_ids" else row.type_ids


def text_tensors(inputs: Mapping[str, Tensor], items: list[Any]) -> list[Json]:
    """Pairs go into two tensors, the query's first, or into one whose last dimension is 2."""
    is_pair = not isinstance(items[0], str)
    if is_pair and len(inputs) == 1:
        [(name, tensor)] = inputs.items()
        shape = [len(items), *[1] * (len(tensor.shape) - 2), 2][-len(tensor.shape) :]
        return [_texts(name, shape, [text for pair in items for text in pair])]
    columns = zip(*items, strict=True) if is_pair else [items]
    return [
        _texts(name, [len(items), *[1] * (len(tensor.shape) - 1)], column)
        for (name, tensor), column in zip(inputs.items(), columns, strict=True)
    ]


def _texts(name: str, shape: list[int], texts: Sequence[str]) -> Json:
    return {"name": name, "shape": shape, "datatype": "BYTES", "data": texts}


def read_rows(response: HttpResponse, name: str, count: int) -> list[Row]:
    """The tensor may be in the JSON, or after it, as Triton's binary extension has it."""
    try:
        json_size = int(
            response.headers.get(b"inference-header-content-length", len(response.body))
        )
        start = json_size
        for output in parse_exactly(response.body[:json_size])["outputs"]:
            size = (output.get("parameters") or {}).get("binary_data_size", 0)
            if output["name"] == name:
                raw = memoryview(response.body)[start : start + size]
                values = _unpacked(raw, output["datatype"]) if size else _flat(output["data"])
                return _split(values, tuple(output["shape"]), count)
            start += size
        raise KeyError(name)
    except (*WRONG_SHAPE, struct.error):
        raise wrong_shape(bytes(response.body[:2000])) from None


def _unpacked(raw: memoryview, datatype: str) -> Sequence[float]:
    if datatype == "FP16":
        values = array("f")
        for start in range(0, len(raw), 2**16):
            part = raw[start : start + 2**16]
            values.fromlist(list(struct.unpack(f"<{len(part) // 2}e", part)))
        return values
    values = array({"BF16": "f", "FP32": "f", "FP64": "d"}[datatype])
    if datatype == "BF16":  # The upper half of a single-precision number.
        widened = bytearray(2 * len(raw))
        widened[2::4], widened[3::4] = raw[0::2], raw[1::2]
        raw = memoryview(widened)
    values.frombytes(raw)
    return values


def _flat(data: list[Any]) -> Sequence[float]:
    while data and isinstance(data[0], list):
        data = [value for row in data for value in row]
    return array("d", data)


def _split(values: Sequence[float], shape: tuple[int, ...], count: int) -> list[Row]:
    if math.prod(shape) != len(values) or (count > 1 and shape[:1] != (count,)):
        raise ReplicaError(
            f"The replica gave {len(values)} numbers in the shape {list(shape)} for {count} inputs."
        )
    row_shape = tuple(size for size in (shape[1:] if count > 1 else shape) if size != 1)
    size = len(values) // count
    return [Row(values[n * size : (n + 1) * size], row_shape) for n in range(count)]
