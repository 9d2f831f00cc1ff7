"""Requests to Triton's `infer`: tensors that are relayed to a replica, and never cached."""

import hashlib
import json
import random
import re
from dataclasses import dataclass
from typing import Any

from gateway.backends.failures import infer_failure
from gateway.backends.triton import model_path
from gateway.config.models import ModelConfig
from gateway.core.capabilities import Capabilities
from gateway.core.concurrency import off_loop_if_large
from gateway.core.errors import InvalidRequest, NotFound, ReplicaError, Unsupported
from gateway.core.events import Usage
from gateway.core.http import HttpRequest
from gateway.core.parameters import ADAPTER_FIELDS, Json
from gateway.core.stats import GenerationStats
from gateway.fronts.infer import HEADER_LENGTH, InferRequest, only_value, renamed
from gateway.models.catalog import Target
from gateway.pipeline.fields import BYTES_A_TOKEN
from gateway.pipeline.lifecycle import Operation
from gateway.routing.pool import Replica
from gateway.upstream.attempt import Attempt
from gateway.upstream.context import RequestContext
from gateway.upstream.planned import PlannedTask, Plans

# Inputs that hold text, as opposed to the bytes of an image.
_TEXT = re.compile("text|prompt|quer|sentence|document|passage", re.IGNORECASE)
_TOKEN_LIMITS = ("max_tokens", "request_output_len", "sampling_param_max_tokens")
# Adapters that come as tensors of numbers, and so have no name.
_UNNAMED_ADAPTERS = ("lora_weights", "lora_config")


class InferOperation(Operation):
    """An `infer` request for one `version` of a model, or for its default one."""

    answer: tuple[bytes, int | None]  # The body, and the length of its header if it is binary.

    def __init__(self, model: str, version: str, request: InferRequest, size: int) -> None:
        self._sampling = _sampling_options(request)
        super().__init__(model, _fields(request, self._sampling))
        self.version, self.request, self.size = version, request, size
        self.sequence = request.parameters.get("sequence_id") or None
        self.left_out: tuple[str, ...] = ()  # The fields that a replica does not get.
        self._default_limit = 0
        self._answer_size = 0

    def conversation(self) -> bytes:
        return repr(self.sequence).encode() if self.sequence else random.randbytes(16)

    def screen(self, config: ModelConfig) -> tuple[str, ...]:
        return ()  # Triton matches names exactly, and only the path names the model.

    def expected_tokens(self, config: ModelConfig) -> int:
        return self._prompt_tokens() + (self._token_limit() or _default_limit(config))

    async def apply_settings(self, target: Target) -> tuple[str, ...]:
        listed = target.model.config.drop_params
        if inside := [name for name in listed if any(name in s for s in self._sampling)]:
            raise Unsupported(f"This model does not take '{inside[0]}'.", param=inside[0])
        dropped = tuple(name for name in listed if name in self.fields)
        # Only an input with a value is sure to select an adapter, so nothing else displaces one.
        filled = [name for name, tensor in self.request.inputs.items() if tensor.elements]
        self.left_out = (*dropped, *(n for n in target.model.default_adapter if n not in filled))
        self._default_limit = _default_limit(target.model.config)
        return dropped

    async def execute(self, context: RequestContext, stats: GenerationStats) -> None:
        await _Relay(self, context, stats).perform()
        self._answer_size = len(self.answer[0])

    def used_tokens(self) -> Usage | None:
        """Only text costs tokens. Nobody counts them here, so they go by its size."""
        answer = min(self._token_limit() or self._default_limit, self._answer_size // BYTES_A_TOKEN)
        prompt = self._prompt_tokens()
        return Usage(prompt, answer) if prompt or answer else None

    def _prompt_tokens(self) -> int:
        tokens = 0
        for name, tensor in self.request.inputs.items():
            if name.lower().startswith("input_ids"):
                tokens += min(tensor.elements, self.size)
            elif tensor.entry["datatype"] == "BYTES" and _TEXT.search(name):
                data = tensor.binary or str(tensor.entry.get("data"))
                tokens += len(data) // BYTES_A_TOKEN
        return tokens

    def _token_limit(self) -> int:
        inputs = self.request.inputs
        limits = [n for name in _TOKEN_LIMITS if name in inputs for n in inputs[name].values()]
        limits += [options.get("max_tokens") for options in self._sampling]
        return sum(limit for limit in limits if type(limit) is int and limit > 0)


def can_relay(capabilities: Capabilities) -> bool:
    """Whether a replica answers `infer` itself. Triton does not for a model that streams."""
    return "kserve" in capabilities.apis or (
        "triton" in capabilities.apis and not capabilities.decoupled
    )


@dataclass(slots=True)
class _Plan:
    """How one kind of replica is asked."""

    path: str
    defaults: list[Json]  # The model's `defaults` that the request lacks, as tensors.


class _Relay(PlannedTask[_Plan]):
    """Sends the request to a replica. All requests of one sequence go to the same one."""

    def __init__(
        self, operation: InferOperation, context: RequestContext, stats: GenerationStats
    ) -> None:
        super().__init__(context, stats, Plans(self._plan))
        self._operation = operation
        self._home: Replica | None = None
        if operation.sequence:
            # Rendezvous hashing, so that every worker and instance picks alike.
            replicas = context.target.model.pool.replicas
            usable = [r for r in replicas if r.config.weight and r.health.healthy]
            self._home = max(filter(super().accepts, usable), key=self._rank, default=None)

    def accepts(self, replica: Replica) -> bool:
        return self._home in (None, replica) and super().accepts(replica)

    async def recover(self, error: ReplicaError) -> bool:
        """A sequence's state is on the replica that failed, and may already hold this step."""
        return not self._operation.sequence

    async def carry_out(self, attempt: Attempt, plan: _Plan) -> None:
        operation = self._operation
        body, length = await off_loop_if_large(
            operation.size, lambda: operation.request.written(operation.left_out, plan.defaults)
        )
        request = HttpRequest("POST", plan.path, body)
        if length is not None:
            request.content_type = "application/octet-stream"
            request.headers = ((HEADER_LENGTH, str(length)),)
        response = await self.ask(attempt, request, infer_failure)
        header_length = response.headers.get(HEADER_LENGTH.encode())
        operation.answer = renamed(response.body, header_length, operation.model)

    def _rank(self, replica: Replica) -> bytes:
        return hashlib.blake2b(f"{self._operation.sequence!r} {replica.name}".encode()).digest()

    def _plan(self, capabilities: Capabilities) -> _Plan:
        operation, model = self._operation, self.context.target.model
        if not can_relay(capabilities):
            raise Unsupported(f"The model '{model.name}' takes no tensors.", param="model")
        if operation.version and operation.version not in capabilities.versions:
            raise NotFound(f"The model '{model.name}' has no version '{operation.version[:20]}'.")
        missing = {
            name: value
            for name, value in model.config.defaults.items()
            if name not in operation.fields or name in operation.left_out
        }
        if adapter := [n for n in missing if n in ADAPTER_FIELDS and n not in capabilities.inputs]:
            raise Unsupported(
                f"The model '{model.name}' is an adapter, and has no input '{adapter[0]}' by which "
                "`infer` could select it. Use `generate`.",
                param="model",
            )
        defaults = [
            self._tensor(capabilities, n, v) for n, v in missing.items() if n in capabilities.inputs
        ]
        return _Plan(f"{model_path(capabilities.model, operation.version)}/infer", defaults)

    def _tensor(self, capabilities: Capabilities, name: str, value: Any) -> Json:
        """A default value as an input, repeated for each row of the request's batch."""
        tensor, values = capabilities.inputs[name], value if isinstance(value, list) else [value]
        shape = [*[1] * (len(tensor.shape) - 1), len(values)]
        if capabilities.max_batch_size:
            shapes = (given.entry["shape"] for given in self._operation.request.inputs.values())
            shape[0] = min(
                next((given[0] for given in shapes if given), 1), capabilities.max_batch_size
            )
            values = values * shape[0]
        return {"name": name, "datatype": tensor.datatype, "shape": shape, "data": values}


def _default_limit(config: ModelConfig) -> int:
    limits = map(config.defaults.get, _TOKEN_LIMITS)
    return next((limit for limit in limits if type(limit) is int and limit > 0), 0)


def _sampling_options(request: InferRequest) -> list[Json]:
    """The objects in `sampling_parameters`, where Triton's vLLM backend finds its adapter."""
    tensor = request.inputs.get("sampling_parameters")
    texts = [*(tensor.values() if tensor else ()), request.parameters.get("sampling_parameters")]
    try:
        # With the parser that the model uses, so that both read the same.
        return [dict(json.loads(text)) for text in texts if text]
    except (TypeError, ValueError, RecursionError):
        raise InvalidRequest(
            "'sampling_parameters' must hold a JSON object.", param="sampling_parameters"
        ) from None


def _fields(request: InferRequest, sampling: list[Json]) -> Json:
    """The names of a request's inputs and parameters, with the value of each that is an adapter."""
    fields: Json = dict.fromkeys([*request.inputs, *request.parameters], True)
    for name in ADAPTER_FIELDS:
        values = [place[name] for place in (request.parameters, *sampling) if name in place]
        if tensor := request.inputs.get(name):
            values += [name] if name in _UNNAMED_ADAPTERS else tensor.values()
        if values or name in fields:
            fields[name] = only_value(name, values)
    return fields
