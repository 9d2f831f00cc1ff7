"""Triton's `generate` and `generate_stream`, as servers speak them."""

import random
import secrets
from dataclasses import replace
from typing import Literal
from urllib.parse import quote

import orjson

from gateway.backends.failures import triton_failure
from gateway.backends.triton.dialects import DIALECTS, Dialect, takes_token_ids
from gateway.backends.triton.token_ids import TensorRTCore, core_behind
from gateway.config.models import TritonConfig
from gateway.core.backend import BackendRequest, EncodedRequest
from gateway.core.capabilities import Capabilities
from gateway.core.errors import GatewayError
from gateway.core.http import HttpRequest
from gateway.core.large_json import dump
from gateway.core.tokens import Vocabulary

_STOP = {"stop": True, "input_ids": [0], "input_lengths": 1, "request_output_len": 1}


def model_path(model: str, version: str = "") -> str:
    """The path under which Triton serves a model, or one version of it."""
    path = f"/v2/models/{quote(model, safe='')}"
    return f"{path}/versions/{quote(version, safe='')}" if version else path


class TritonBackend:
    """A Triton model that generates text. Its dialect writes the inputs and reads the outputs.

    A stock TensorRT-LLM ensemble has two dialects: its own, and that of the core model behind it.
    """

    api = "triton"
    kind: Literal["chat", "completion"] = "completion"

    def __init__(
        self, capabilities: Capabilities, config: TritonConfig, vocabulary: Vocabulary | None
    ) -> None:
        self.capabilities = capabilities
        steps = capabilities.steps
        is_core = takes_token_ids(capabilities.inputs)
        dialect = TensorRTCore if is_core else DIALECTS[capabilities.engine]
        self._own = dialect(capabilities, config, vocabulary)
        self._core = core_behind(capabilities, config, vocabulary)
        self.handles = (self._core or self._own).handles
        self._path = self._core_path = model_path(capabilities.model)
        self._can_cancel = is_core and "stop" in capabilities.inputs
        if steps and steps.core:
            self._core_path = model_path(steps.core.model, steps.core_version)
            self._can_cancel = "stop" in steps.core.inputs

    def screen(self, outgoing: BackendRequest) -> tuple[str, ...]:
        return self._dialect_for(outgoing).screen(outgoing)

    def encode(self, outgoing: BackendRequest) -> EncodedRequest:
        dialect = self._dialect_for(outgoing)
        if dialect.needs_seed(outgoing):
            outgoing = replace(outgoing, fields=outgoing.fields | {"seed": random.getrandbits(63)})
        # Triton notices a departed client only when it writes, so whatever can stream does.
        stream = not outgoing.never_stream and dialect.can_stream(outgoing)
        inputs, cancel = dialect.inputs(outgoing, stream), None
        if self._can_cancel and dialect.needs_cancelling(stream):
            inputs["id"] = secrets.token_hex(16)
            stop = orjson.dumps({"id": inputs["id"], **_STOP})
            cancel = HttpRequest("POST", f"{self._core_path}/generate_stream", stop)
        path = self._core_path if dialect is self._core else self._path
        route = "/generate_stream" if stream else "/generate"
        request = HttpRequest("POST", path + route, dump(inputs))
        return EncodedRequest(request, stream, dialect.decoder(outgoing, stream), cancel)

    def failure(self, status: int, body: bytes) -> GatewayError:
        return triton_failure(status, body)

    def _dialect_for(self, outgoing: BackendRequest) -> Dialect:
        """The core's, unless the request has an input that only the ensemble's steps can read."""
        core, own = self._core, self._own
        if core is None:
            return own
        needs_steps = any(name in own.present and not core.knows(name) for name in outgoing.fields)
        return own if needs_steps and isinstance(outgoing.fields["prompt"], str) else core
