"""Triton's `infer`, as clients speak it: tensors in JSON, or in binary after a JSON header."""

import math
import re
import struct
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Annotated, Any, NotRequired

import orjson
from pydantic import Field
from typing_extensions import TypedDict

from gateway.config.schema import Limits
from gateway.core.errors import InvalidRequest, ReplicaError, Unsupported
from gateway.core.parameters import Json
from gateway.fronts.validation import Shape, parse_object

# The length of the JSON, in a body that has binary tensors after it.
HEADER_LENGTH = "inference-header-content-length"

_FORMATS = {
    "BOOL": "?",
    "UINT8": "B",
    "UINT16": "H",
    "UINT32": "I",
    "UINT64": "Q",
    "INT8": "b",
    "INT16": "h",
    "INT32": "i",
    "INT64": "q",
    "FP16": "e",
    "FP32": "f",
    "FP64": "d",
}
# The gateway reads only tensors that hold text or options. Others are passed on as they are.
_MAX_READ_ELEMENTS = 65_536
_MODEL_NAME = re.compile(rb'("model_name"\s*:\s*)"(?:[^"\\]|\\.)*"')


class _Output(TypedDict):
    name: str
    parameters: NotRequired[Json | None]


class _Input(_Output):
    datatype: str
    shape: list[Annotated[int, Field(ge=0)]]


class _Header(TypedDict):
    id: NotRequired[str]
    inputs: list[_Input]
    outputs: NotRequired[list[_Output] | None]
    parameters: NotRequired[Json | None]


_HEADER = Shape(_Header)


@dataclass(slots=True)
class InputTensor:
    """One input: its entry in the header, and its data if that is binary."""

    entry: Json
    binary: memoryview | None = None

    @property
    def elements(self) -> int:
        return math.prod(self.entry["shape"])

    def values(self) -> list[Any]:
        """Its elements, flat. Texts are decoded."""
        name, datatype = self.entry["name"], self.entry["datatype"]
        if self.elements > _MAX_READ_ELEMENTS:
            raise InvalidRequest(f"The input '{name}' has too many elements.", param=name)
        try:
            values = _flat(self.entry["data"]) if self.binary is None else self._unpack(self.binary)
        except (KeyError, TypeError, struct.error, UnicodeDecodeError):
            values = None
        if values is None or len(values) != self.elements:
            raise InvalidRequest(
                f"The input '{name}' does not hold {self.elements} values of type {datatype}.",
                param=name,
            )
        return values

    def _unpack(self, data: memoryview) -> list[Any]:
        if self.entry["datatype"] != "BYTES":
            kind = _FORMATS[self.entry["datatype"]]
            numbers = struct.unpack(f"<{self.elements}{kind}", data)
            # In single precision, 0.7 arrives as 0.699999988.
            return [float(f"{n:.7g}") for n in numbers] if kind == "f" else list(numbers)
        texts, start = [], 0
        for _ in range(self.elements):
            [length] = struct.unpack_from("<I", data, start)
            [text] = struct.unpack_from(f"{length}s", data, start + 4)
            texts.append(text.decode())
            start += 4 + length
        if start != len(data):
            raise struct.error
        return texts


class InferRequest:
    """A checked `infer` request. It is written anew, so a replica reads just what was checked."""

    def __init__(self, body: bytes, header_length: bytes | None, limits: Limits) -> None:
        length = len(body) if header_length is None else _length(header_length, len(body))
        # With no header at all, the body is the model's only input.
        self._raw = body if header_length is not None and length == 0 else None
        self.header: Json = (
            {"inputs": []} if self._raw is not None else _parse(body[:length], limits)
        )
        self.parameters: Json = self.header.get("parameters") or {}
        self.inputs = _input_tensors(self.header["inputs"], memoryview(body)[length:], self._raw)

    def written(self, without: Collection[str], added: list[Json]) -> tuple[bytes, int | None]:
        """The body for a replica, and the length of its header if binary tensors follow."""
        if self._raw is not None:
            return self._raw, 0
        inputs = [tensor for name, tensor in self.inputs.items() if name not in without]
        header = self.header | {"inputs": [*(tensor.entry for tensor in inputs), *added]}
        if self.parameters:
            header["parameters"] = {n: v for n, v in self.parameters.items() if n not in without}
        written = orjson.dumps(header)
        binary = [tensor.binary for tensor in inputs if tensor.binary is not None]
        return b"".join([written, *binary]), len(written) if binary else None

    def as_generate(self, outputs: Collection[str]) -> Json:
        """The same request as a body for `generate`, to a model that has these outputs."""
        parameters = {n: v for n, v in self.parameters.items() if n != "binary_data_output"}
        body: Json = {"parameters": parameters}
        for name, tensor in self.inputs.items():
            values = tensor.values()
            if name == "text_input" or name.endswith(("_words", "_ids", "_stop")):
                body[name] = values
            else:
                body[name] = only_value(name, values)
        for output in self.header.get("outputs") or ():
            if (name := output["name"]) not in outputs:
                raise InvalidRequest(f"This model has no output '{name[:100]}'.", param="outputs")
            if name != "text_output":
                body[f"return_{name}"] = True
        return body | ({"id": self.header["id"]} if "id" in self.header else {})

    def answer(self, document: Json, types: dict[str, str]) -> tuple[bytes, int | None]:
        """An answer of `generate` as tensors, in the form that this request asks for."""
        names = ("id", "model_name", "model_version")
        header: Json = {name: document[name] for name in names if name in document}
        header["outputs"], binary = [], []
        wanted = self.header.get("outputs") or [{"name": n} for n in types if n in document]
        for output in wanted:
            name, settings = output["name"], output.get("parameters") or {}
            if name not in document:
                raise Unsupported(f"Nobody counted '{name}': set a `tokenizer`.", param="outputs")
            values = document[name] if isinstance(document[name], list) else [document[name]]
            entry = {"name": name, "datatype": types[name], "shape": [len(values)]}
            if settings.get("binary_data", self.parameters.get("binary_data_output")):
                binary.append(_packed(values, types[name]))
                entry["parameters"] = {"binary_data_size": len(binary[-1])}
            else:
                entry["data"] = values
            header["outputs"].append(entry)
        written = orjson.dumps(header)
        return b"".join([written, *binary]), len(written) if binary else None


def only_value(name: str, values: list[Any]) -> Any:
    """The value of an option, which a batch repeats for each of its rows."""
    if any(value != values[0] for value in values):
        raise InvalidRequest(f"'{name}' must have one value for the whole request.", param=name)
    return values[0] if values else None


def renamed(body: bytearray, header_length: bytes | None, model: str) -> tuple[bytes, int | None]:
    """A replica's answer under the name that the client used. Its numbers are not touched."""
    length = int(header_length) if header_length and header_length.isdigit() else len(body)
    if length > len(body) or not body[:100].lstrip().startswith(b"{"):
        raise ReplicaError("The replica's answer is not one of `infer`.")
    view, name = memoryview(body), orjson.dumps(model)
    header = _MODEL_NAME.sub(lambda found: found[1] + name, view[:length], count=1)
    return b"".join([header, view[length:]]), None if header_length is None else len(header)


def _length(text: bytes, size: int) -> int:
    if not (text.isdigit() and len(text) < 20 and int(text) <= size):
        raise InvalidRequest(
            f"Inference-Header-Content-Length must be a number up to the body's {size} bytes."
        )
    return int(text)


def _parse(text: bytes, limits: Limits) -> Json:
    header = parse_object(text, limits)
    _HEADER.check(header)
    for entry in (*header["inputs"], *(header.get("outputs") or ())):
        if "shared_memory_region" in (entry.get("parameters") or ()):
            raise Unsupported(
                "Shared memory does not reach through a gateway: send the tensor in the request.",
                param=entry["name"],
            )
    return header


def _input_tensors(
    entries: list[Json], binary: memoryview, raw: bytes | None
) -> dict[str, InputTensor]:
    tensors: dict[str, InputTensor] = {}
    for entry in entries:
        name, size = entry["name"], (entry.get("parameters") or {}).get("binary_data_size")
        if name in tensors:
            raise InvalidRequest(f"The input '{name[:100]}' is given twice.", param="inputs")
        tensors[name] = InputTensor(entry)
        if size is None:
            continue
        if type(size) is not int or not 0 <= size <= len(binary) or "data" in entry:
            raise InvalidRequest(
                f"The input '{name[:100]}' must have either `data`, or a `binary_data_size` "
                f"within the {len(binary)} bytes that are left of the body.",
                param="inputs",
            )
        tensors[name].binary, binary = binary[:size], binary[size:]
    if binary and raw is None:
        raise InvalidRequest(f"The body ends in {len(binary)} bytes that belong to no input.")
    return tensors


def _flat(data: list[Any]) -> list[Any]:
    def elements(items: list[Any]) -> Iterator[Any]:
        for item in items:
            yield from elements(item) if isinstance(item, list) else (item,)

    return list(elements([data]))


def _packed(values: list[Any], datatype: str) -> bytes:
    if datatype != "BYTES":
        return struct.pack(f"<{len(values)}{_FORMATS[datatype]}", *values)
    return b"".join(struct.pack("<I", len(text)) + text for text in map(str.encode, values))
