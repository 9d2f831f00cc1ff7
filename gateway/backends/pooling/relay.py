"""The routes for pooling tasks that the servers of OpenAI's family have of their own."""

import base64
import sys
from array import array
from itertools import groupby
from operator import itemgetter
from typing import Any

from gateway.backends.documents import WRONG_SHAPE, integer, wrong_shape
from gateway.backends.failures import engine_failure
from gateway.backends.pooling import numbers
from gateway.backends.screening import (
    TOKEN_IDS_ADVICE,
    screen_options,
    wrong_form,
    wrong_task,
)
from gateway.core.capabilities import Capabilities
from gateway.core.engines import PoolingRoutes
from gateway.core.errors import GatewayError, InvalidRequest, ReplicaError
from gateway.core.http import HttpRequest, HttpResponse
from gateway.core.large_json import dump
from gateway.core.parameters import Json
from gateway.core.pooling import PoolingPlan, PoolingRequest, Result, Results

# Bounds the time that parsing one answer keeps the GIL, and spreads a large request over replicas.
_BATCH_SIZE = 256
_EMBEDDING_ITEM = frozenset({"index", "object", "embedding", "encoding_format"})


class RelayBackend:
    """A server's own route for a task, which gets the text as it is. See `PoolingBackend`."""

    dropped: tuple[str, ...] = ()

    def __init__(
        self,
        request: PoolingRequest,
        capabilities: Capabilities,
        name: str,
        labels: list[str] | None,
    ) -> None:
        server = capabilities.traits.pooling
        if server is None:
            raise wrong_task(request, "its replicas generate text; for others set `api: kserve`")
        by_reranking = request.task == "score" and "score" not in server.paths
        self._task = "rerank" if by_reranking else request.task
        if self._task not in server.paths:
            raise wrong_task(request, f"{capabilities.engine} has no route for that")
        if not _takes(server, request):
            raise wrong_form(request)
        if not server.takes_options:
            screen_options(request.fields, (), capabilities.engine)
        self._request, self._name, self._labels = request, name, labels
        self._capabilities, self._server = capabilities, server
        self._path = capabilities.path(server.paths[self._task])
        other_path = server.other_paths.get(self._task)
        self._other_path = other_path and capabilities.path(other_path)
        self._ranks_labels = server.ranks_labels and request.task == "classify"
        one_id_list = server.one_id_list and (request.task, request.form) == ("classify", "tokens")
        self._singly = one_id_list or server.batch_size == 1
        # Some rerankers read all the documents together.
        usual = sys.maxsize if request.has_pairs else _BATCH_SIZE
        self.batch_size = min(usual, capabilities.max_batch_size or server.batch_size or usual)

    def plan(self, batch: PoolingRequest) -> PoolingPlan:
        parts = self._parts(batch)
        bodies = [{"model": self._name, **inputs, **batch.fields} for inputs, _ in parts]

        def decode(responses: list[HttpResponse]) -> Results:
            read = [self._read(r, count) for r, (_, count) in zip(responses, parts, strict=True)]
            totals = [part.tokens for part in read if part.tokens is not None]
            each = [result for part in read for result in part.each]
            return Results(each, sum(totals) if len(totals) == len(read) else None)

        return PoolingPlan(
            [HttpRequest("POST", self._path, dump(b)) for b in bodies], decode, self._other_path
        )

    def failure(self, status: int, body: bytes) -> GatewayError:
        error = engine_failure(self._capabilities, status, body)
        if self._request.form == "tokens" and type(error) is InvalidRequest:
            error.message += f" {TOKEN_IDS_ADVICE}"
        return error

    def _parts(self, batch: PoolingRequest) -> list[tuple[Json, int]]:
        """For each request: the fields that hold its inputs, and how many they are."""
        inputs = batch.inputs
        if self._ranks_labels:
            # A list of two bare texts would be read as one pair.
            return [({"inputs": [[text] for text in inputs]}, len(inputs))]
        if not batch.has_pairs:
            if batch.bare or self._singly:
                return [({batch.names[0]: item}, 1) for item in inputs]
            return [({batch.names[0]: inputs}, len(inputs))]
        runs = [(query, [pair[1] for pair in run]) for query, run in groupby(inputs, itemgetter(0))]
        if self._task == "rerank":
            documents = self._server.documents
            return [({"query": query, documents: texts}, len(texts)) for query, texts in runs]
        sides = runs[0] if len(runs) == 1 else zip(*inputs, strict=True)
        return [(dict(zip(batch.names, sides, strict=True)), len(inputs))]

    def _read(self, response: HttpResponse, count: int) -> Results:
        answer = numbers.parse_exactly(response.body)
        try:
            if isinstance(answer, list) and self._ranks_labels:
                answer = {"data": [self._classes(ranking) for ranking in answer]}
            elif isinstance(answer, list):  # A bare ranking, as SGLang and TEI give it.
                answer = {"results": answer}
            if answer.get("error") or answer.get("object") == "error":
                raise self.failure(200, bytes(response.body))
            items = answer["results" if self._task == "rerank" else "data"]
            by_index = {item.get("index", place): item for place, item in enumerate(items)}
            if len(items) != count:
                raise ReplicaError(f"The replica gave {len(items)} results for {count} inputs.")
            usage = answer.get("usage") or {}
            total = usage.get("prompt_tokens") or usage.get("total_tokens")
            each = [self._result(by_index[index]) for index in range(count)]
            return Results(each, integer(total) if total else None)
        except WRONG_SHAPE:
            raise wrong_shape(bytes(response.body[:2000])) from None

    def _classes(self, ranking: list[Json]) -> Json:
        scores = {entry["label"]: entry["score"] for entry in ranking}
        probs = [scores[label] for label in self._capabilities.labels]
        return {"label": ranking[0]["label"], "probs": probs, "num_classes": len(probs)}

    def _result(self, item: Json) -> Result:
        if self._task == "embed":
            dimensions = self._request.fields.get("dimensions")
            vector = numbers.shortened(_vector(item["embedding"]), dimensions)
            return Result({n: v for n, v in item.items() if n not in _EMBEDDING_ITEM}, vector)
        if self._task == "rerank":
            score = item["relevance_score" if "relevance_score" in item else "score"]
            numbers.require_finite([score])
            tokens = (item.get("meta_info") or {}).get("prompt_tokens")
            return Result({"score": score}, tokens=integer(tokens) if tokens else None)
        if self._task == "score":
            numbers.require_finite([item["score"]])
        elif self._task == "classify":
            numbers.require_finite(item["probs"])
            if self._labels:
                item["label"] = numbers.best_label(item["probs"], self._labels)
        elif "data" not in item:
            raise KeyError("data")
        item.pop("index", None)
        return Result(item)


def _takes(server: PoolingRoutes, request: PoolingRequest) -> bool:
    if request.form == "tokens":
        return server.takes_ids and not (server.ranks_labels and request.task == "classify")
    if request.form == "text" or server.takes_options:
        return True
    return server.takes_objects and all(isinstance(item, dict) for item in request.inputs)


def _vector(embedding: Any) -> "array[float]":
    """Either encoding is read, since some servers ignore `encoding_format`."""
    if isinstance(embedding, str):
        vector = array("f", base64.b64decode(embedding, validate=True))
        numbers.require_finite(vector)
        return vector
    numbers.require_finite(embedding)
    return numbers.compact(embedding)
