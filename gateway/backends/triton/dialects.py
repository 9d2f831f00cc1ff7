"""The inputs of Triton's three LLM models.

Triton ignores a misspelt input without complaint, so names are taken from the model's metadata.
"""

import random
from collections.abc import Collection, Mapping

import orjson

from gateway.backends.screening import drop_or_refuse, is_guided, json_schema, refusal
from gateway.core.backend import BackendRequest
from gateway.core.capabilities import Capabilities
from gateway.core.errors import Unsupported
from gateway.core.parameters import KNOWN, Json, is_neutral

_REPORTS = ("return_finish_reason", "return_num_input_tokens", "return_num_output_tokens")
# The gateway enforces these itself if the model has no input for them.
_ENFORCED_HERE = ("stop", "include_stop_str_in_output")


class Dialect:
    """A model that takes each option as an input of its own."""

    stream_switch = "stream"
    echo_switch = "exclude_input_in_output"
    # Our name, and the inputs that have stood for it over the releases.
    names: dict[str, tuple[str, ...]] = {}
    # The inputs to assume when `engine` is set and the metadata cannot be read.
    usual_inputs: tuple[str, ...] = ()
    cumulative = False
    decodes_tokens_alone = False
    handles: frozenset[str] = frozenset()

    def __init__(self, capabilities: Capabilities) -> None:
        self.capabilities = capabilities
        self.present: Collection[str] = capabilities.inputs or self.usual_inputs
        self.can_turn_echo_off = self.echo_switch in self.present
        self._switches = dict.fromkeys(
            (name for name in (self.echo_switch, *_REPORTS) if name in self.present), True
        )
        self._ours = {"text_input", self.stream_switch, "sampling_parameters", *self._switches}

    def screen(self, job: BackendRequest) -> tuple[str, ...]:
        if job.templating and job.templating.images:
            self.screen_images(job.templating.images)
        if is_guided(job.fields):
            name = job.templating.guided_by if job.templating else "response_format"
            if not self.has_guided_decoding():
                raise refusal(name, "this Triton model has no guided decoding")
            json_schema(job.fields["response_format"], name)
        settled = ("prompt", "response_format", "max_tokens", *_ENFORCED_HERE)
        unhonoured = [
            name for name in job.fields if name not in settled and not self.takes(name, job)
        ]
        return drop_or_refuse(job.fields, unhonoured, self.capabilities.engine)

    def inputs(self, job: BackendRequest, stream: bool) -> Json:
        prompt = job.fields["prompt"]
        if job.templating:
            prompt = job.templating.without_bos(prompt, self.capabilities.adds_bos)
        inputs = {"text_input": prompt, **self.options(job), **self._switches}
        if self.stream_switch in self.present:
            inputs[self.stream_switch] = stream
        return inputs

    def screen_images(self, images: list[str]) -> None:
        raise Unsupported("This Triton model cannot take images.", param="messages")

    def has_guided_decoding(self) -> bool:
        return False

    def takes(self, name: str, job: BackendRequest) -> bool:
        return self.input_for(name, job) is not None

    def input_for(self, name: str, job: BackendRequest) -> str | None:
        for candidate in self.names.get(name, ()):
            if candidate in self.present:
                return candidate
        if name in KNOWN or name in self._ours:
            return None
        # A Triton client's scalars go on as request parameters, which some models read.
        is_parameter = job.api == "triton" and isinstance(job.fields[name], str | int | float)
        return name if name in self.present or is_parameter else None

    def options(self, job: BackendRequest) -> Json:
        options: Json = {}
        for name, value in job.fields.items():
            if value not in (None, [], "") and (target := self.input_for(name, job)):
                options[target] = self._fitted(target, value)
        return options

    def _fitted(self, name: str, value: object) -> object:
        tensor = self.capabilities.inputs.get(name)
        if isinstance(value, int) and value < 0 and tensor:
            if name.endswith("top_k"):
                return 0
            if tensor.datatype == "UINT64":
                return value % 2**64
        return value


def _same(*names: str, prefix: str = "") -> dict[str, tuple[str, ...]]:
    return {name: (prefix + name,) for name in names}


_COMMON = ("max_tokens", "temperature", "top_p", "top_k", "presence_penalty", "frequency_penalty")


class _TensorRT(Dialect):
    def options(self, job: BackendRequest) -> Json:
        """It decodes greedily, whatever the temperature, unless it gets `top_k` or `top_p`."""
        options, fields = super().options(job), job.fields
        top_k, top_p = self.input_for("top_k", job), self.input_for("top_p", job)
        if top_k and top_p and fields.get("top_p") == 0:
            del options[top_p]  # Zero is out of its range.
            options[top_k] = 1
        elif top_p and _samples(job):
            options.setdefault(top_p, 1.0)
        return options


def _samples(job: BackendRequest) -> bool:
    """OpenAI's APIs sample by default. A Triton client expects the server's own default."""
    temperature = job.fields.get("temperature")
    return job.api != "triton" if temperature is None else bool(temperature)


class TensorRTEnsemble(_TensorRT):
    names = _same(*_COMMON, "min_p", "repetition_penalty", "length_penalty", "bad_words") | {
        "stop": ("stop_words",),
        "seed": ("seed", "random_seed"),
        "min_tokens": ("min_tokens", "min_length"),
    }
    usual_inputs = (*_COMMON, "stream", "exclude_input_in_output", "stop_words", "bad_words")

    def __init__(self, capabilities: Capabilities) -> None:
        super().__init__(capabilities)
        accumulates = capabilities.parameters.get("accumulate_tokens", "").lower()
        self.cumulative = accumulates in ("true", "yes", "1", "t")
        self.decodes_tokens_alone = not self.cumulative

    def has_guided_decoding(self) -> bool:
        return "guided_decoding_guide_type" in self.present

    def options(self, job: BackendRequest) -> Json:
        options = {"max_tokens": job.fields["max_tokens"], **super().options(job)}
        if _samples(job) and (seed := self.input_for("seed", job)):
            # Without a seed it takes 0, and would give every request the same sample.
            options.setdefault(seed, random.getrandbits(63))
        if is_guided(job.fields):
            schema = json_schema(job.fields["response_format"], "response_format")
            options["guided_decoding_guide_type"] = "json" if schema is None else "json_schema"
            if schema is not None:
                options["guided_decoding_guide"] = orjson.dumps(schema).decode()
        return options


class TensorRTLlmApi(_TensorRT):
    """A plain `stop` cancels a request here; the stop strings are `sampling_param_stop`."""

    stream_switch = "streaming"
    echo_switch = "sampling_param_exclude_input_from_output"
    names = _same(
        *_COMMON,
        *("stop", "seed", "best_of", "min_p", "min_tokens", "repetition_penalty", "ignore_eos"),
        prefix="sampling_param_",
    )
    usual_inputs = (
        *(f"sampling_param_{name}" for name in (*_COMMON, "stop", "seed")),
        *(stream_switch, echo_switch, "return_finish_reason"),
    )
    cumulative = True


class Vllm(Dialect):
    """Options travel in one JSON string, where an unknown key or a null fails the request."""

    usual_inputs = ("stream", "sampling_parameters", "exclude_input_in_output", *_REPORTS)
    _sampling = frozenset(
        {
            *_COMMON,
            *("min_p", "repetition_penalty", "seed", "min_tokens", "stop", "stop_token_ids"),
            *("ignore_eos", "bad_words", "allowed_token_ids", "include_stop_str_in_output"),
            *("skip_special_tokens", "spaces_between_special_tokens", "lora_name"),
        }
    )
    handles = frozenset({"lora_name"})

    def screen_images(self, images: list[str]) -> None:
        if "image" not in self.present:
            super().screen_images(images)
        if not all(url.startswith("data:") and ";base64," in url[:200] for url in images):
            raise Unsupported(
                "This model takes images only as base64 data URLs: the gateway fetches no URL.",
                param="messages",
            )

    def has_guided_decoding(self) -> bool:
        return True

    def takes(self, name: str, job: BackendRequest) -> bool:
        if name == "logprobs":
            return "return_logprobs" in self.present
        return name in self._sampling or name == "structured_outputs" or super().takes(name, job)

    def options(self, job: BackendRequest) -> Json:
        fields, templating = job.fields, job.templating
        options = super().options(job)
        sampling = {n: v for n, v in fields.items() if n in self._sampling and v is not None}
        if not is_neutral("logprobs", fields.get("logprobs")):
            sampling["logprobs"] = fields["logprobs"]
            options["return_logprobs"] = True
        if structure := self._structure(fields):
            sampling["structured_outputs"] = orjson.dumps(structure).decode()
        if templating and templating.end_token_ids:
            given = sampling.get("stop_token_ids", ())
            sampling["stop_token_ids"] = [*given, *templating.end_token_ids]
        if templating and templating.kept_markers:
            sampling["skip_special_tokens"] = sampling["spaces_between_special_tokens"] = False
        if templating and templating.images:
            options["image"] = [url.partition(",")[2] for url in templating.images]
        return options | {"sampling_parameters": orjson.dumps(sampling).decode()}

    def input_for(self, name: str, job: BackendRequest) -> str | None:
        # Beside `sampling_parameters`, loose request parameters have no effect.
        return super().input_for(name, job) if name in self.present else None

    def _structure(self, fields: Json) -> Json | None:
        if not is_guided(fields):
            return fields.get("structured_outputs")
        schema = json_schema(fields["response_format"], "response_format")
        return {"json_object": True} if schema is None else {"json": schema}


DIALECTS: dict[str, type[Dialect]] = {
    "triton-vllm": Vllm,
    "triton-trtllm": TensorRTEnsemble,
    "triton-llmapi": TensorRTLlmApi,
}


def recognise(inputs: Collection[str], outputs: Collection[str]) -> str | None:
    """The dialect of a model with these tensors; None if it generates no text."""
    if "text_input" not in inputs:
        return None
    if "sampling_parameters" in inputs:
        return "triton-vllm"
    if any(name.startswith("sampling_param_") for name in inputs):
        return "triton-llmapi"
    return "triton-trtllm" if "max_tokens" in inputs or "text_output" in outputs else None


def takes_token_ids(inputs: Collection[str]) -> bool:
    """Whether these are the inputs of TensorRT-LLM's core model."""
    return "input_ids" in inputs and "request_output_len" in inputs


def is_on(parameters: Mapping[str, str], name: str, *, default: bool) -> bool:
    """A switch among a model's settings, as NVIDIA's code reads it."""
    text = parameters.get(name, "").lower()
    if text in ("true", "t", "yes", "y", "1"):
        return True
    return default and text not in ("false", "f", "no", "n", "0")
