"""Triton's `generate` and `generate_stream`, as servers speak them."""

from typing import Literal
from urllib.parse import quote

import orjson

from gateway.backends.failures import triton_failure
from gateway.backends.triton.decoder import TritonDecoder
from gateway.backends.triton.dialects import DIALECTS
from gateway.config.models import TritonConfig
from gateway.core.backend import BackendRequest, EncodedRequest
from gateway.core.capabilities import Capabilities
from gateway.core.errors import GatewayError
from gateway.core.http import HttpRequest


def model_path(model: str, version: str = "") -> str:
    """The path under which Triton serves a model, or one version of it."""
    path = f"/v2/models/{quote(model, safe='')}"
    return f"{path}/versions/{quote(version, safe='')}" if version else path


class TritonBackend:
    api = "triton"
    kind: Literal["chat", "completion"] = "completion"

    def __init__(self, capabilities: Capabilities, config: TritonConfig) -> None:
        self.capabilities = capabilities
        self._dialect = DIALECTS[capabilities.engine](capabilities)
        self.handles = self._dialect.handles
        self._path = model_path(capabilities.model)
        self._cumulative = (
            self._dialect.cumulative if config.text == "auto" else config.text == "cumulative"
        )

    def screen(self, job: BackendRequest) -> tuple[str, ...]:
        return self._dialect.screen(job)

    def encode(self, job: BackendRequest) -> EncodedRequest:
        # Triton notices a departed client only when it writes, so whatever can stream does.
        stream = self.capabilities.decoupled and not job.never_stream
        body = orjson.dumps(self._dialect.inputs(job, stream))
        path = self._path + ("/generate_stream" if stream else "/generate")
        decoder = TritonDecoder(
            job,
            streamed=stream,
            cumulative=self._cumulative,
            echo_is_off=self._dialect.can_turn_echo_off,
            decodes_tokens_alone=self._dialect.decodes_tokens_alone,
        )
        return EncodedRequest(HttpRequest("POST", path, body), stream, decoder)

    def failure(self, status: int, body: bytes) -> GatewayError:
        return triton_failure(status, body)
