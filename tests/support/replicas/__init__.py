"""Scripted inference servers on real loopback sockets. `tests/README.md` shows their use."""

from tests.support.replicas.engines import (
    LlamaCpp,
    LlamaCppRouter,
    Ollama,
    SGLang,
    Tei,
    Tgi,
    TritonOpenAI,
    TrtllmServe,
    Vllm,
)
from tests.support.replicas.openai import ChatOnly, CompletionsOnly, Generic, chatml
from tests.support.replicas.replica import HELLO, Replica, tokenize
from tests.support.replicas.script import (
    CUT,
    END,
    HANG,
    HEAD,
    Call,
    Fail,
    Finish,
    Gate,
    Pause,
    Raw,
    Think,
)
from tests.support.replicas.server import Response, Server
from tests.support.replicas.tensorrt import TritonTensorRT
from tests.support.replicas.triton import Triton, TritonEnsemble, TritonLlmApi, TritonVllm

__all__ = [
    "CUT",
    "END",
    "HANG",
    "HEAD",
    "HELLO",
    "Call",
    "ChatOnly",
    "CompletionsOnly",
    "Fail",
    "Finish",
    "Gate",
    "Generic",
    "LlamaCpp",
    "LlamaCppRouter",
    "Ollama",
    "Pause",
    "Raw",
    "Replica",
    "Response",
    "SGLang",
    "Server",
    "Tei",
    "Tgi",
    "Think",
    "Triton",
    "TritonEnsemble",
    "TritonLlmApi",
    "TritonOpenAI",
    "TritonTensorRT",
    "TritonVllm",
    "TrtllmServe",
    "Vllm",
    "chatml",
    "tokenize",
]
