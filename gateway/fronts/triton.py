"""Triton's `generate` and `generate_stream`, as clients speak them."""

from functools import partial
from typing import NotRequired

import orjson
from typing_extensions import TypedDict

from gateway.config.schema import Limits
from gateway.core.errors import GatewayError, InvalidRequest
from gateway.core.events import (
    Event,
    Extra,
    Finish,
    Logprobs,
    Reasoning,
    Reply,
    Text,
    Usage,
    collect,
)
from gateway.core.parameters import CompletionFields, Json
from gateway.core.requests import FrontOptions, TextRequest
from gateway.core.sse import HEARTBEAT, encode_event
from gateway.fronts import Front
from gateway.fronts.validation import Shape, parse_value

_FRONT_OPTIONS = FrontOptions(server_defaults=True)
# TensorRT-LLM's names, old and new, and ours.
_SYNONYMS = {
    "stop_words": "stop",
    "random_seed": "seed",
    "min_length": "min_tokens",
    "num_return_sequences": "n",
    "streaming": "stream",
    "guided_decoding": "structured_outputs",
    "exclude_input_from_output": "exclude_input_in_output",
}
# In `sampling_parameters`, Triton's vLLM backend takes these written as strings.
_QUOTABLE = frozenset(
    {
        *("max_tokens", "min_tokens", "n", "seed", "logprobs", "temperature", "top_p", "top_k"),
        *("min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"),
        *("structured_outputs", "guided_decoding"),
    }
)

# The tensors of a text model, as the gateway describes it.
_INPUTS = {
    **dict.fromkeys(("text_input", "sampling_parameters"), "BYTES"),
    **dict.fromkeys(("stream", "exclude_input_in_output", "return_finish_reason"), "BOOL"),
    **dict.fromkeys(("return_logprobs", "return_num_input_tokens"), "BOOL"),
    "return_num_output_tokens": "BOOL",
}
OUTPUTS = {
    **dict.fromkeys(("text_output", "reasoning_output", "finish_reason", "logprobs"), "BYTES"),
    **dict.fromkeys(("num_input_tokens", "num_output_tokens"), "UINT32"),
}
_CONFIG_TYPES = {"BYTES": "TYPE_STRING", "BOOL": "TYPE_BOOL", "UINT32": "TYPE_UINT32"}
METADATA: Json = {
    "platform": "inference-gateway",
    "inputs": [{"name": n, "datatype": kind, "shape": [1]} for n, kind in _INPUTS.items()],
    "outputs": [{"name": n, "datatype": kind, "shape": [-1]} for n, kind in OUTPUTS.items()],
}
CONFIG: Json = {
    "platform": "inference-gateway",
    "max_batch_size": 0,
    "model_transaction_policy": {"decoupled": True},
    "input": [
        {"name": n, "data_type": _CONFIG_TYPES[kind], "dims": [1], "optional": n != "text_input"}
        for n, kind in _INPUTS.items()
    ],
    "output": [
        {"name": n, "data_type": _CONFIG_TYPES[t], "dims": [-1]} for n, t in OUTPUTS.items()
    ],
}


class _Body(TypedDict):
    text_input: str | list[str]
    parameters: NotRequired[Json | None]


class _Switches(TypedDict, total=False):
    id: str
    stream: bool
    exclude_input_in_output: bool
    return_finish_reason: bool
    return_num_input_tokens: bool
    return_num_output_tokens: bool
    return_logprobs: bool


class _Options(_Switches, CompletionFields, total=False):
    lora_name: str


_BODY = Shape(_Body)
_OPTIONS = Shape(_Options)
_SWITCHES = tuple(_Switches.__annotations__)


def error_body(error: GatewayError) -> Json:
    """An error in Triton's shape."""
    return {"error": error.message}


def front(model: str, version: str, stream_route: bool, limits: Limits) -> Front:
    """Triton names the model in the path, so each path has a front of its own."""
    return Front(partial(decode, model, version, stream_route, limits), error_body)


def decode(
    model: str, version: str, stream_route: bool, limits: Limits, body: Json
) -> tuple[TextRequest, "GenerateEncoder"]:
    """A body of `generate` as a request, and the encoder for its answer."""
    _BODY.check(body)
    prompt = body.pop("text_input")
    if prompt == []:
        raise InvalidRequest("'text_input' must not be empty.", param="text_input")
    options = _gather_options(body, limits)
    _OPTIONS.check(options)
    switches = {name: options.pop(name) for name in _SWITCHES if name in options}
    if switches.get("exclude_input_in_output") is False:
        options["echo"] = True
    if switches.get("return_logprobs"):
        options.setdefault("logprobs", 0)
    request = TextRequest(model, "completion", {"prompt": prompt, **options}, stream_route)
    request.api, request.options = "triton", _FRONT_OPTIONS
    return request, GenerateEncoder(model, version, switches, request.n * request.prompt_count)


def _gather_options(body: Json, limits: Limits) -> Json:
    """Options may stand at top level, in `parameters` and in `sampling_parameters`."""
    places = [body, body.pop("parameters", None) or {}]
    places += [
        _sampling_parameters(place.pop("sampling_parameters", None), limits) for place in places
    ]
    options: Json = {}
    for place in places:
        for given, value in place.items():
            name = given.removeprefix("sampling_param_")
            name = _SYNONYMS.get(name, name)
            if name in ("prompt", "model", "stream_options"):
                raise InvalidRequest(f"'{given}' is not an input of this route.", param=given)
            if name == "bad_words" and isinstance(value, str | list):
                # TensorRT-LLM's examples send an empty word for none.
                words = [value] if isinstance(value, str) else value
                value = [word for word in words if word != ""] or None
            if value is not None and options.setdefault(name, value) != value:
                raise InvalidRequest(f"'{given}' is given twice, with two values.", param=given)
    return options


def _sampling_parameters(value: object, limits: Limits) -> Json:
    parsed = _unquoted(value or {}, limits)
    if not isinstance(parsed, dict):
        raise InvalidRequest(
            "'sampling_parameters' must be a JSON object, or a string that holds one.",
            param="sampling_parameters",
        )
    return {name: _unquoted(v, limits) if name in _QUOTABLE else v for name, v in parsed.items()}


def _unquoted(value: object, limits: Limits) -> object:
    try:
        return parse_value(value.encode(), limits) if isinstance(value, str) else value
    except orjson.JSONDecodeError:
        return value


def _position(token: Json) -> Json:
    """The candidates at one position, the chosen one first. Text stands in for an unknown id."""
    top = sorted(token.get("top_logprobs") or (), key=lambda other: -other["logprob"])
    ranks = {other["token"]: rank for rank, other in enumerate(top, start=1)}
    return {
        str(other.get("id", other["token"])): {
            "logprob": other["logprob"],
            "rank": other.get("rank") or ranks.get(other["token"]),
            "decoded_token": other["token"],
        }
        for other in (token, *top)
    }


class GenerateEncoder:
    """Writes the outputs of Triton's vLLM backend: scalars, or arrays for several sequences."""

    def __init__(self, model: str, version: str, switches: Json, choices: int) -> None:
        self._switches = switches
        self._choices = choices
        self._identity = {"model_name": model, "model_version": version}
        if "id" in switches:
            self._identity = {"id": switches["id"], **self._identity}
        # As in Triton, `stream: false` on the streaming route gives a single event.
        self._deltas = switches.get("stream", True)
        self._held: list[Event] = []
        self._sent = False

    def set_version(self, version: str) -> None:
        """Which version answers is known only once the model has been found."""
        self._identity["model_version"] = version

    def whole(self, reply: Reply) -> bytes:
        texts, reasonings = [""] * self._choices, [""] * self._choices
        reasons, logprobs = ["None"] * self._choices, ["null"] * self._choices
        for choice in reply.choices:
            texts[choice.index], reasonings[choice.index] = choice.text, choice.reasoning
            if choice.finish:
                reasons[choice.index] = choice.finish.reason
            if choice.logprobs:
                logprobs[choice.index] = orjson.dumps([*map(_position, choice.logprobs)]).decode()
        outputs = {"text_output": texts}
        if any(reasonings):
            outputs["reasoning_output"] = reasonings
        if self._switches.get("return_finish_reason"):
            outputs["finish_reason"] = reasons
        if self._switches.get("return_logprobs"):
            outputs["logprobs"] = logprobs
        document: Json = self._identity | reply.extras.get(("triton", "top", 0), {})
        for name, values in outputs.items():
            document[name] = values if self._choices > 1 else values[0]
        return orjson.dumps(document | self._counts(reply.usage))

    def feed(self, events: list[Event]) -> bytes:
        written = []
        for event in events:
            self._held.append(event)
            if self._deltas and isinstance(event, Text | Reasoning):
                written.append(self._flush(Text, Reasoning, Logprobs, Extra))
        return b"".join(written)

    def heartbeat(self) -> bytes:
        return HEARTBEAT

    def finish(self) -> bytes:
        """Finish reasons and counts go in a last event, if the client asked for them."""
        asked = any(value for name, value in self._switches.items() if name.startswith("return_"))
        if (
            self._sent
            and not asked
            and not any(isinstance(e, Extra) and e.api == "triton" for e in self._held)
        ):
            return b""
        return self._flush(Text, Reasoning, Logprobs, Extra, Finish, Usage)

    def fail(self, error: GatewayError) -> bytes:
        return encode_event(orjson.dumps(error_body(error)))

    def _flush(self, *kinds: type) -> bytes:
        ready = [event for event in self._held if isinstance(event, kinds)]
        self._held = [event for event in self._held if not isinstance(event, kinds)]
        self._sent = True
        return encode_event(self.whole(collect(ready)))

    def _counts(self, usage: Usage | None) -> Json:
        if usage is None:
            return {}
        counts = {
            "num_input_tokens": usage.prompt_tokens,
            "num_output_tokens": usage.completion_tokens,
        }
        return {name: n for name, n in counts.items() if self._switches.get(f"return_{name}")}
