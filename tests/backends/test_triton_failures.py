"""Whose fault an error of Triton's LLM models is, and what of it a client may see."""

import orjson
import pytest

from gateway.backends.failures import triton_failure
from gateway.core.errors import (
    ContextOverflow,
    InvalidRequest,
    ReplicaError,
    UnreadableAttachment,
    Unsupported,
)

TRACEBACK = (
    "Traceback (most recent call last):\n"
    '  File "/models/bls/1/model.py", line 9, in execute\n    for res in res_gen:\n    ^^^\n'
)


def failure(message):
    return triton_failure(400, b"data: " + orjson.dumps({"error": message}))


@pytest.mark.parametrize(
    ("message", "kind"),
    [
        ("Grammar error: Invalid type: nonsense", InvalidRequest),
        ("Requested sample logprobs of 30, which is greater than max allowed: 20", InvalidRequest),
        ("Cannot request more than 5 logprobs.", InvalidRequest),
        ("allowed_token_ids contains out-of-vocab token id", InvalidRequest),
        ("cannot identify image file <_io.BytesIO object>", InvalidRequest),
        ("qwen is not a multimodal model", UnreadableAttachment),
        ("'NoneType' object has no attribute 'lora_name'", InvalidRequest),
        (
            "Request is specified with GuidedDecodingParams, but GuidedDecoder is not setup.",
            Unsupported,
        ),
        ("EngineCore encountered an issue. See stack trace (above).", ReplicaError),
        ("[TensorRT-LLM][ERROR] Assertion failed: mMaxNewTokens > 0", InvalidRequest),
        ("Assertion failed: repetitionPenalty.value() > 0.f", InvalidRequest),
        ("Assertion failed: mNumFreeBlocks > 0", ReplicaError),
        ("Engine loop is not running.", ReplicaError),
    ],
)
def test_the_message_tells_whose_fault_it_is(message, kind):
    assert type(failure(f"Error generating stream: {message}")) is kind


@pytest.mark.parametrize(
    "wrapped",
    [
        TRACEBACK + "Error: {}\n",
        TRACEBACK * 40 + "KeyError: 1\n\nDuring handling:\n\n" + TRACEBACK + "Error: {}",
        "Failed to process it, message: {}\n\nAt:\n  /models/a/1/model.py(3): execute\n",
        "[TensorRT-LLM][ERROR] {} (/models/cpp/llmRequest.cpp:249)\n1 0x7f /models/lib.so",
    ],
    ids=["bls", "chained", "python backend", "c++"],
)
@pytest.mark.parametrize(
    ("cause", "kind"),
    [
        ("Prompt length (9) exceeds maximum input length (8).", ContextOverflow),
        ("out of memory", ReplicaError),
    ],
)
def test_only_the_cause_of_a_traceback_is_passed_on(wrapped, cause, kind):
    error = failure(wrapped.format(cause))
    assert type(error) is kind
    assert error.message.endswith(cause)
    assert "/models" not in error.message
