"""The results of a pooling task in the cache."""

import hashlib
from array import array

import orjson

from gateway.cache.model import InputKey, ModelCache
from gateway.core.large_json import digest, dump
from gateway.core.pooling import BOOKKEEPING, PoolingRequest, Result


def result_keys(
    cache: ModelCache, request: PoolingRequest, scope: str, served: str
) -> list[InputKey]:
    """One for each input, or none if the cache is off.

    All the pairs of a request share one key, since some rerankers weigh one against another.
    """
    idle = BOOKKEEPING | {"encoding_format"} if request.task == "embed" else BOOKKEEPING
    options = sorted((name, value) for name, value in request.fields.items() if name not in idle)
    common = digest((request.model, request.task, options)).hex()
    keys = []
    for unit in [_digest_of_pairs(request)] if request.has_pairs else request.inputs:
        if (key := cache.input_key(scope, served, common, unit)) is None:
            return []
        keys.append(key)
    return keys


def _digest_of_pairs(request: PoolingRequest) -> str:
    hashed, previous = hashlib.sha256(), None
    for query, document in request.inputs:
        hashed.update(bytes(dump((None if query == previous else query, document))))
        previous = query
    return hashed.hexdigest()


def pack(results: list[Result]) -> bytes:
    """A line of JSON, and then the vector, which only a result that is stored alone can have."""
    vector = results[0].vector
    head = orjson.dumps([vector and vector.typecode, [(r.fields, r.tokens) for r in results]])
    return b"%b\n%b" % (head, vector.tobytes() if vector else b"")


def unpack(value: bytes) -> list[Result]:
    """The results that `pack` wrote."""
    head, _, raw = value.partition(b"\n")
    typecode, items = orjson.loads(head)
    vector = array(typecode, raw) if typecode else None
    return [Result(fields, vector, tokens) for fields, tokens in items]
