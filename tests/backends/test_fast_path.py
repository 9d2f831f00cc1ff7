"""A stream reads the same with its stencil as with every chunk parsed."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.backends import openai
from gateway.backends.chat import ChatBackend
from gateway.backends.completions import CompletionsBackend
from gateway.core.backend import BackendRequest
from gateway.core.capabilities import Capabilities
from gateway.core.errors import ReplicaError

# `@` stands for the text's JSON.
SHAPES = [
    '{"id":"a","choices":[{"index":0,"delta":{"content":@},"text":"x"}]}',
    '{"id":"a","choices":[{"index":1,"text":@,"delta":{"content":"x"}}]}',
    '{"id": "a", "choices": [{"delta": {"content": @}, "text": @, "finish_reason": null}]}',
    '{"model":{"content":@},"choices":[{"delta":{"content":"x"},"text":"x"}]}',
    '{"choices":[{"delta":{"content":@,"content":"x"},"text":@,"text":"x"}]}',
    '{"choices":[{"delta":{"content":@,"tool_calls":[{"function":{"arguments":"1"}}]}}]}',
    '{"choices":[{"delta":{"content":@,"tool_calls":[{"id":"c","function":{"name":"f"}}]}}]}',
    '{"choices":[{"delta":{"content":@},"text":@,"finish_reason":"stop"}]}',
]
GAPS = st.text(max_size=3).map(json.dumps) | st.sampled_from(
    ['"x"', '"\\u0000probe"', '"é"', '"\\ud83d"', "null", "7", "", '"a","reasoning":"b"', ' "a" ']
)


def decoder(backend):
    capabilities = Capabilities(frozenset(), "generic", "m")
    return backend(capabilities).encode(BackendRequest({"prompt": ""}, "chat", stream=True)).decoder


def outcome(read, document):
    try:
        return read(document)
    except ReplicaError as error:
        return error.message


@pytest.mark.parametrize("backend", [ChatBackend, CompletionsBackend])
@given(runs=st.lists(st.tuples(st.sampled_from(SHAPES), st.lists(GAPS, max_size=20)), max_size=4))
def test_a_stencil_changes_nothing(backend, runs):
    quick, thorough = decoder(backend), decoder(backend)
    thorough._stencil = None
    for shape, gaps in runs:
        for gap in gaps:
            document = shape.replace("@", gap).encode()
            assert outcome(quick.decode, document) == outcome(thorough.decode, document)


def test_alike_chunks_are_not_parsed(monkeypatch):
    parsed, parse = [], openai.parse
    monkeypatch.setattr(openai, "parse", lambda document: parsed.append(1) or parse(document))
    read = decoder(ChatBackend).decode
    texts = [read(SHAPES[0].replace("@", f'"{n}"').encode())[-1].text for n in range(100)]
    assert texts == [str(n) for n in range(100)]
    assert len(parsed) < 5
