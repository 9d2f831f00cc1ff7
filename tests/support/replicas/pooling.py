"""Routes for embeddings, classes and scores, and Triton models that have only `infer`.

Every result follows from its input, so a test can tell whose it is.
"""

import base64
import json
import struct

from tests.support.replicas.engines import LlamaCpp, Ollama, SGLang, Vllm
from tests.support.replicas.server import Response, encode
from tests.support.replicas.triton import Triton

_CODES = {"FP16": "e", "FP32": "f", "FP64": "d"}


def size(item):
    """An input's count of tokens: one for each byte of a text."""
    return len(item.encode() if isinstance(item, str) else item)


def vector(item):
    data = item.encode() if isinstance(item, str) else json.dumps(item).encode()
    return [float(len(data)), float(sum(data)), 0.5, -2.0]


def relevance(query, document):
    return len(set(query.split()) & set(str(document).split())) + len(document) / 128


def _inputs(body):
    value = body.get("input", body.get("messages"))
    is_one = isinstance(value, str) or isinstance(value[0], int)
    return [value] if is_one or (isinstance(value[0], dict) and "role" in value[0]) else value


def _usage(tokens):
    return {"prompt_tokens": tokens, "total_tokens": tokens}


class _Pooling:
    heeds_base64 = True
    heeds_dimensions = True

    def serve(self, path, answer):
        async def handler(request):
            await self.obey(request)
            return answer(request.json)

        self.route("POST", path, handler)

    def embed(self, body):
        def written(values):
            values = values[: body.get("dimensions")] if self.heeds_dimensions else values
            if body.get("encoding_format") == "base64" and self.heeds_base64:
                return base64.b64encode(struct.pack(f"<{len(values)}f", *values)).decode()
            return values

        return self.listed(body, lambda i: {"object": "embedding", "embedding": written(vector(i))})

    def classify(self, body):
        def item(text):
            good = "good" in text
            probs = [0.25, 0.75] if good else [0.75, 0.25]
            return {"label": "yes" if good else "no", "probs": probs, "num_classes": 2}

        return self.listed(body, item)

    def listed(self, body, item):
        """Last first, since the order of the items is no promise."""
        inputs = _inputs(body)
        data = [{"index": index, **item(each)} for index, each in enumerate(inputs)]
        usage = _usage(sum(map(size, inputs)))
        return {"object": "list", "model": self.model, "data": data[::-1], "usage": usage}

    def ranked(self, body):
        query = body["query"]
        scored = [(n, relevance(query, text), text) for n, text in enumerate(body["documents"])]
        return sorted(scored, key=lambda entry: -entry[1])[: body.get("top_n") or None]

    def rerank(self, body):
        results = [{"index": n, "relevance_score": score} for n, score, _ in self.ranked(body)]
        tokens = sum(size(body["query"]) + size(text) for text in body["documents"])
        return {"model": self.model, "usage": _usage(tokens), "results": results}


class VllmPooler(_Pooling, Vllm):
    """It has every pooling route, where a real one has those that suit its model."""

    def __init__(self, *arguments, **settings):
        super().__init__(*arguments, **settings)
        self.route("POST", "/v1/(?:chat/)?completions", self.not_found)
        self.serve("/v1/embeddings", self.embed)
        self.serve("/classify", self.classify)
        self.serve("/rerank", self.rerank)
        self.serve("/score", self.score)
        self.serve("/pooling", self.pool)

    def pool(self, body):
        return self.listed(body, lambda item: {"object": "pooling", "data": [vector(item)] * 2})

    def score(self, body):
        queries = body.get("queries", body.get("text_1"))
        documents = body.get("documents", body.get("text_2"))
        queries = [queries] * len(documents) if isinstance(queries, str) else queries
        pairs = list(zip(queries, documents, strict=True))
        data = [
            {"index": n, "object": "score", "score": relevance(*p)} for n, p in enumerate(pairs)
        ]
        return {"data": data, "usage": _usage(sum(size(q) + size(d) for q, d in pairs))}


class SGLangPooler(_Pooling, SGLang):
    heeds_base64 = False

    def __init__(self, *arguments, **settings):
        super().__init__(*arguments, **settings)
        self.serve("/v1/embeddings", self.embed)
        self.serve("/v1/classify", self.classify)
        self.serve("/v1/rerank", self.rerank)

    def rerank(self, body):
        return [
            {
                "score": score,
                "document": text,
                "index": index,
                "meta_info": {"prompt_tokens": size(body["query"]) + size(text)},
            }
            for index, score, text in self.ranked(body)
        ]


class LlamaCppPooler(_Pooling, LlamaCpp):
    heeds_dimensions = False

    def __init__(self, *arguments, **settings):
        super().__init__(*arguments, **settings)
        self.serve("/v1/embeddings", self.embed)
        self.serve("/v1/rerank", self.rerank)


class OllamaPooler(_Pooling, Ollama):
    heeds_base64 = False

    def __init__(self, *arguments, **settings):
        super().__init__(*arguments, **settings)
        self.serve("/v1/embeddings", self.embed)


def _flat(values):
    return [x for row in values for x in _flat(row)] if isinstance(values, list) else [values]


def _shape(values):
    return [len(values), *_shape(values[0])] if isinstance(values, list) else []


def _nested(data, shape):
    if len(shape) < 2:
        return data
    step = len(data) // shape[0]
    return [_nested(data[n * step : (n + 1) * step], shape[1:]) for n in range(shape[0])]


def _packed(datatype, data):
    if datatype == "BF16":
        return b"".join(struct.pack("<f", value)[2:] for value in data)
    return struct.pack(f"<{len(data)}{_CODES[datatype]}", *data)


class TritonInfer(Triton):
    """`inputs` and `outputs` map names to a type and a shape, as the metadata gives them.

    `compute` takes the inputs as nested lists, and returns the output that was asked for.
    Without `binary`, it answers in JSON whatever is asked, as other KServe servers do.
    """

    def __init__(self, inputs, outputs, compute, *, max_batch_size=4, binary=True):
        super().__init__("encoder", decoupled=False, inputs=inputs)
        self.outputs, self.compute = outputs, compute
        self.max_batch_size, self.binary = max_batch_size, binary
        self.model_route("POST", "/infer", self._infer)

    def metadata(self):
        def tensors(group):
            return [{"name": n, "datatype": t, "shape": shape} for n, (t, shape) in group.items()]

        return {
            "name": self.model,
            "inputs": tensors(self.inputs),
            "outputs": tensors(self.outputs),
        }

    def config(self):
        return super().config() | {"max_batch_size": self.max_batch_size}

    def _objection(self, given):
        if given.keys() != self.inputs.keys():
            return f"expected number of inputs between {len(self.inputs)} but got {len(given)}"
        for name, tensor in given.items():
            datatype, wanted = self.inputs[name]
            shape = tensor["shape"]
            fits = len(shape) == len(wanted) and all(map(lambda w, s: w in (-1, s), wanted, shape))
            if not fits or tensor["datatype"] != datatype:
                return f"unexpected shape for input '{name}'"
            if 0 < self.max_batch_size < shape[0]:
                return f"inference request batch-size must be <= {self.max_batch_size}"
        return None

    async def _infer(self, request):
        given = {tensor["name"]: tensor for tensor in request.json["inputs"]}
        request.tensors = {name: _nested(t["data"], t["shape"]) for name, t in given.items()}
        await self.obey(request)
        if objection := self._objection(given):
            return self.refusal(400, objection)
        [asked] = request.json["outputs"]
        values, datatype = self.compute(**request.tensors), self.outputs[asked["name"]][0]
        output = {"name": asked["name"], "datatype": datatype, "shape": _shape(values)}
        if not (self.binary and asked.get("parameters", {}).get("binary_data")):
            return {"outputs": [output | {"data": _flat(values)}]}
        raw = _packed(datatype, _flat(values))
        head = encode({"outputs": [output | {"parameters": {"binary_data_size": len(raw)}}]})
        headers = {"Inference-Header-Content-Length": len(head)}
        return Response(200, head + raw, "application/octet-stream", headers)
