"""Pooling tasks over a plain Triton model's `infer`, with the tensors that its metadata names."""

import math
import re
import struct
from array import array
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gateway.backends.documents import WRONG_SHAPE, wrong_shape
from gateway.backends.failures import triton_failure
from gateway.backends.pooling.numbers import (
    EncoderFiles,
    OutputDecoder,
    Row,
    Tokens,
    cosine,
    parse_exactly,
    plain_name,
)
from gateway.backends.screening import screen_options, wrong_form, wrong_task
from gateway.backends.triton import model_path
from gateway.config.models import ModelConfig
from gateway.core.capabilities import Capabilities, Tensor
from gateway.core.errors import ContextOverflow, GatewayError, InvalidRequest, ReplicaError
from gateway.core.http import HttpRequest, HttpResponse
from gateway.core.large_json import dump
from gateway.core.parameters import Json
from gateway.core.pooling import PoolingPlan, PoolingRequest, Result, Results

# For a model that sets no limit, and for one that answers with a vector for every token.
_MODEST_BATCH = 32
_QUERY = re.compile("quer|question", re.IGNORECASE)
_TEXT = re.compile("text|input|prompt|sentence", re.IGNORECASE)


class KServeBackend:
    """Turns one pooling request into input tensors, and the output tensor into its results."""

    def __init__(
        self,
        request: PoolingRequest,
        capabilities: Capabilities,
        config: ModelConfig,
        encoder: EncoderFiles,
    ) -> None:
        if request.task == "pooling":
            raise wrong_task(request, "only vLLM has that route")
        if request.form != "text":
            raise wrong_form(request)
        self._request, self._capabilities, self._encoder = request, capabilities, encoder
        self._decoder = OutputDecoder(request, capabilities.outputs, config, encoder)
        # An embedding model scores a pair by the cosine of its two vectors.
        self._by_cosine = request.has_pairs and self._decoder.kind == "vectors"
        by_role = {plain_name(name): tensor for name, tensor in capabilities.inputs.items()}
        self._ids = by_role.get("input_ids")
        honoured = {"use_activation", "encoding_format"}
        if request.task == "embed":
            honoured.add("dimensions")
        if self._ids:
            if encoder.tokenize is None:
                raise wrong_task(
                    request, "it takes token ids, so set a `tokenizer` that has a tokenizer.json"
                )
            honoured.add("truncate_prompt_tokens")
            shape = self._ids.shape
            batches = len(shape) > 1 and "attention_mask" in by_role
        else:
            self._texts = self._find_texts()
            shape = next(iter(self._texts.values())).shape
            batches = shape != (2,) and bool(shape)
        # A model with a fixed batch size gets the last row again to fill it.
        self._least_rows = max(shape[0], 1) if shape and (batches or len(shape) > 1) else 1
        self._most_rows = self._find_most_rows(shape[0]) if batches else 1
        self.batch_size = max(self._most_rows - self._by_cosine, 1)
        others = screen_options(request.fields, honoured, "this Triton model")
        self.dropped = tuple(name for name in others if request.fields[name] is not None)

    def plan(self, batch: PoolingRequest) -> PoolingPlan:
        owners: dict[str, int] = {}  # Each text of the pairs, and the first pair that has it.
        for index, pair in enumerate(batch.inputs if self._by_cosine else ()):
            for text in pair:
                owners.setdefault(text, index)
        items: list[Any] = list(owners) or batch.inputs
        lengths: list[int | None] = [None] * len(items)
        if self._ids:
            places = owners.values() or range(len(items))
            items = [
                self._tokens(item, batch.describe(place))
                for item, place in zip(items, places, strict=True)
            ]
            lengths = [len(tokens.ids) for tokens in items]
        step = self._most_rows
        parts = [items[start : start + step] for start in range(0, len(items), step)]

        def decode(responses: list[HttpResponse]) -> Results:
            rows = zip(self._rows(responses, parts), lengths, strict=True)
            results = [self._result(row, length) for row, length in rows]
            if self._by_cosine:
                by_text = dict(zip(owners, results, strict=True))
                results = [_similarity(by_text[query], by_text[d]) for query, d in batch.inputs]
            return Results(results)

        return PoolingPlan([self._infer(part) for part in parts], decode)

    def failure(self, status: int, body: bytes) -> GatewayError:
        return triton_failure(status, body)

    def _find_texts(self) -> dict[str, Tensor]:
        inputs = self._capabilities.inputs
        names = [name for name, tensor in inputs.items() if tensor.datatype == "BYTES"]
        holds_pair = len(names) == 1 and inputs[names[0]].shape[-1:] == (2,)
        if self._request.has_pairs and not self._by_cosine:
            fits = holds_pair or len(names) == 2
            names.sort(key=lambda name: not _QUERY.search(name))
            wanted = "two text inputs, or one whose last dimension is 2"
        else:
            names = names if len(names) == 1 else list(filter(_TEXT.search, names))
            fits = len(names) == 1 and not holds_pair
            wanted = "one text input"
        if not fits:
            listed = ", ".join(inputs) or "none"
            reason = f"that takes `input_ids`, or {wanted}, and its inputs are {listed}"
            raise wrong_task(self._request, reason)
        return {name: inputs[name] for name in names}

    def _find_most_rows(self, first_dimension: int) -> int:
        if first_dimension > 0:
            return first_dimension
        most = self._capabilities.max_batch_size or _MODEST_BATCH
        is_per_token = len(self._capabilities.outputs[self._decoder.output].shape) > 2
        return min(most, _MODEST_BATCH) if is_per_token else most

    def _tokens(self, item: Any, name: str) -> Tokens:
        assert self._ids and self._encoder.tokenize
        limits = [self._encoder.context_length or 0, self._ids.shape[-1]]
        context = min((limit for limit in limits if limit > 0), default=None)
        kept = self._request.fields.get("truncate_prompt_tokens")
        if kept == 0 or (kept == -1 and context is None):
            raise InvalidRequest(
                "'truncate_prompt_tokens' must be positive, or -1 with a known `context_length`.",
                param="truncate_prompt_tokens",
            )
        [tokens] = self._encoder.tokenize([item], context if kept == -1 else kept)
        if not tokens.ids:
            raise InvalidRequest(f"'{name}' has no tokens.", param=name)
        if context and len(tokens.ids) > context:
            raise ContextOverflow(
                f"This model's maximum context length is {context} tokens, and '{name}' makes "
                f'{len(tokens.ids)}. Shorten it, or send "truncate_prompt_tokens": -1.',
                param=name,
            )
        return tokens

    def _infer(self, part: list[Any]) -> HttpRequest:
        rows = part + part[-1:] * (self._least_rows - len(part))
        if self._ids:
            pad_id = self._encoder.config.get("pad_token_id")
            pad_id = pad_id if isinstance(pad_id, int) and pad_id > 0 else 0
            inputs = _token_tensors(self._capabilities.inputs, rows, pad_id)
        else:
            inputs = _text_tensors(self._texts, rows)
        # Binary is a fifth of the size, needs no parsing, and is the only way to get FP16.
        output: Json = {"name": self._decoder.output, "parameters": {"binary_data": True}}
        body = dump({"inputs": inputs, "outputs": [output]})
        return HttpRequest("POST", f"{model_path(self._capabilities.model)}/infer", body)

    def _rows(self, responses: list[HttpResponse], parts: list[list[Any]]) -> Iterator[Row]:
        for response, part in zip(responses, parts, strict=True):
            sent = max(len(part), self._least_rows)
            yield from _read_rows(response, self._decoder.output, sent)[: len(part)]

    def _result(self, row: Row, length: int | None) -> Result:
        if self._decoder.kind == "vectors":
            return Result(vector=self._decoder.vector(row, length), tokens=length)
        probs = self._decoder.probabilities(row)
        if self._request.task == "classify":
            fields = {
                "label": self._decoder.label(probs),
                "probs": probs,
                "num_classes": len(probs),
            }
            return Result(fields, tokens=length)
        if len(probs) != 1:
            raise wrong_task(self._request, f"it gives {len(probs)} classes, and a score is one")
        return Result({"score": probs[0]}, tokens=length)


def _similarity(query: Result, document: Result) -> Result:
    assert query.vector and document.vector
    tokens = query.tokens + document.tokens if query.tokens and document.tokens else None
    return Result({"score": cosine(query.vector, document.vector)}, tokens=tokens)


def _token_tensors(inputs: Mapping[str, Tensor], rows: list[Tokens], pad_id: int) -> list[Json]:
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


def _text_tensors(inputs: Mapping[str, Tensor], items: list[Any]) -> list[Json]:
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


def _read_rows(response: HttpResponse, name: str, count: int) -> list[Row]:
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
