"""The inputs of Triton's three LLM models that take text.

Triton ignores a misspelt input without complaint, so names are taken from the model's metadata.
"""

import re
from collections.abc import Collection, Mapping

import orjson

from gateway.backends.failures import NO_GUIDED_DECODER
from gateway.backends.screening import drop_or_refuse, is_guided, json_schema, refusal
from gateway.backends.triton.decoder import TritonDecoder
from gateway.config.models import TritonConfig
from gateway.core.backend import BackendRequest, Decoder
from gateway.core.capabilities import Capabilities
from gateway.core.errors import InvalidRequest, UnreadableAttachment
from gateway.core.parameters import KNOWN, Json, is_neutral
from gateway.core.tokens import Vocabulary

_REPORTS = ("return_finish_reason", "return_num_input_tokens", "return_num_output_tokens")
# The gateway enforces these itself if the model has no input for them.
_ENFORCED_HERE = ("stop", "include_stop_str_in_output")
# The fields that constrain the output.
_GUIDES = (
    *("response_format", "structured_outputs"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
)
_SETTLED = frozenset({"prompt", "max_tokens", *_GUIDES, *_ENFORCED_HERE})


class Dialect:
    """How one kind of model is asked for text. In this base, each option is an input of its own."""

    stream_switch = "stream"
    echo_switch = "exclude_input_in_output"
    # Our name, and the inputs that have stood for it over the releases.
    names: dict[str, tuple[str, ...]] = {}
    # The inputs that a client cannot set, besides the switches.
    reserved: tuple[str, ...] = ("text_input", "sampling_parameters")
    reports: tuple[str, ...] = _REPORTS
    # The inputs to assume when `engine` is set and the metadata cannot be read.
    usual_inputs: tuple[str, ...] = ()
    # Whether each streamed event holds all the text so far.
    cumulative = False
    decodes_tokens_alone = False
    handles: frozenset[str] = frozenset()

    def __init__(
        self, capabilities: Capabilities, config: TritonConfig, vocabulary: Vocabulary | None
    ) -> None:
        self.capabilities = capabilities
        self.vocabulary = vocabulary
        self.present: Collection[str] = capabilities.inputs or self.usual_inputs
        self.can_turn_echo_off = self.echo_switch in self.present
        if config.text != "auto":
            self.cumulative = config.text == "cumulative"
        self._switches = dict.fromkeys(
            (name for name in (self.echo_switch, *self.reports) if name in self.present), True
        )
        self._ours = {self.stream_switch, *self.reserved, *self._switches}

    def screen(self, outgoing: BackendRequest) -> tuple[str, ...]:
        """Name the fields that will be dropped, or raise `Unsupported`."""
        if outgoing.templating and outgoing.templating.images:
            self.screen_images(outgoing.templating.images)
        if found := _guide(outgoing):
            self.screen_guide(*found)
        unhonoured = [
            n for n in outgoing.fields if n not in _SETTLED and not self.takes(n, outgoing)
        ]
        return drop_or_refuse(outgoing.fields, unhonoured, self.capabilities.engine)

    def screen_images(self, images: list[str]) -> None:
        raise UnreadableAttachment("This Triton model cannot take images.", param="messages")

    def screen_guide(self, name: str, guide: Json) -> None:
        raise refusal(name, "this Triton model has no guided decoding")

    def takes(self, name: str, outgoing: BackendRequest) -> bool:
        return self.input_for(name, outgoing) is not None

    def can_stream(self, outgoing: BackendRequest) -> bool:
        return self.capabilities.decoupled

    def needs_seed(self, outgoing: BackendRequest) -> bool:
        """Whether the gateway has to draw a seed, for the answer to be a fresh sample."""
        return False

    def needs_cancelling(self, stream: bool) -> bool:
        """Whether the work goes on after the connection is closed, until it is stopped by id."""
        return False

    def inputs(self, outgoing: BackendRequest, stream: bool) -> Json:
        """The body of the request."""
        inputs = {**self.prompt(outgoing, stream), **self.options(outgoing), **self._switches}
        if self.stream_switch in self.present:
            inputs[self.stream_switch] = stream
        return inputs

    def prompt(self, outgoing: BackendRequest, stream: bool) -> Json:
        prompt = outgoing.fields["prompt"]
        if outgoing.templating:
            prompt = outgoing.templating.without_bos(prompt, self.capabilities.adds_bos)
        return {"text_input": prompt}

    def options(self, outgoing: BackendRequest) -> Json:
        options: Json = {}
        for name, value in outgoing.fields.items():
            if value not in (None, [], "") and (target := self.input_for(name, outgoing)):
                options[target] = self._fitted(target, value)
        return options

    def decoder(self, outgoing: BackendRequest, stream: bool) -> Decoder:
        return TritonDecoder(
            outgoing,
            streamed=stream,
            cumulative=self.cumulative,
            echo_is_off=self.can_turn_echo_off,
            decodes_tokens_alone=self.decodes_tokens_alone,
        )

    def input_for(self, name: str, outgoing: BackendRequest) -> str | None:
        """The input that takes a field, if there is one."""
        for candidate in self.names.get(name, ()):
            if candidate in self.present:
                return candidate
        if name in KNOWN or name in self._ours:
            return None
        # A Triton client's scalars go on as request parameters, which some models read.
        is_parameter = outgoing.api == "triton" and isinstance(
            outgoing.fields[name], str | int | float
        )
        return name if name in self.present or is_parameter else None

    def _fitted(self, name: str, value: object) -> object:
        tensor = self.capabilities.inputs.get(name)
        if isinstance(value, int) and value < 0 and tensor:
            if name.endswith("top_k"):
                return 0
            if tensor.datatype == "UINT64":
                return value % 2**64
        return value


def _guide(outgoing: BackendRequest) -> tuple[str, Json] | None:
    """The field that constrains the output, and its constraint as vLLM's `structured_outputs`."""
    fields = outgoing.fields
    if fields.keys().isdisjoint(_GUIDES):
        return None
    guides: list[tuple[str, Json]] = []
    if is_guided(fields):
        schema = json_schema(fields["response_format"], "response_format")
        guides.append(("response_format", {"json": schema or {}}))
    for name in _GUIDES[1:]:
        if value := fields.get(name):
            kind = name.removeprefix("guided_")
            guides.append((name, value if kind == name else {kind: value}))
    if len(guides) > 1:
        first, second = guides[0][0], guides[1][0]
        raise InvalidRequest(f"'{first}' and '{second}' cannot be used together.", param=second)
    if not guides:
        return None
    name, guide = guides[0]
    if guide.get("json") == {}:  # Any JSON fits, but engines take an empty schema for none.
        guide = {k: v for k, v in guide.items() if k != "json"} | {"json_object": True}
    return name, guide


def _same(*names: str, prefix: str = "") -> dict[str, tuple[str, ...]]:
    return {name: (prefix + name,) for name in names}


_COMMON = ("max_tokens", "temperature", "top_p", "top_k", "presence_penalty", "frequency_penalty")


class _TensorRT(Dialect):
    """What all of TensorRT-LLM's models have in common."""

    def options(self, outgoing: BackendRequest) -> Json:
        """Its `top_k` and `top_p`, and not the temperature, decide whether it samples."""
        options, fields = super().options(outgoing), outgoing.fields
        top_k, top_p = self.input_for("top_k", outgoing), self.input_for("top_p", outgoing)
        if top_k and top_p and fields.get("top_p") == 0:
            del options[top_p]  # Zero is out of its range.
            options[top_k] = 1
        elif top_p and _samples(outgoing):
            options.setdefault(top_p, 1.0)
        elif top_k and top_p in options and fields.get("temperature") == 0:
            options[top_k] = 1  # With `top_p` alone, it would sample at temperature 1.
        return options


def _samples(outgoing: BackendRequest) -> bool:
    """OpenAI's APIs sample by default. A Triton client expects the server's own default."""
    temperature = outgoing.fields.get("temperature")
    return outgoing.api != "triton" if temperature is None else bool(temperature)


class TensorRTEnsemble(_TensorRT):
    """TensorRT-LLM's `ensemble` and `tensorrt_llm_bls`, and any model with inputs like theirs."""

    names = _same(*_COMMON, "min_p", "repetition_penalty", "length_penalty", "bad_words") | {
        "stop": ("stop_words",),
        "seed": ("seed", "random_seed"),
        "min_tokens": ("min_tokens", "min_length"),
    }
    usual_inputs = (*_COMMON, "stream", "exclude_input_in_output", "stop_words", "bad_words")

    def __init__(
        self, capabilities: Capabilities, config: TritonConfig, vocabulary: Vocabulary | None
    ) -> None:
        self.cumulative = is_on(capabilities.parameters, "accumulate_tokens", default=False)
        super().__init__(capabilities, config, vocabulary)
        self.decodes_tokens_alone = not self.cumulative
        self._streams_well = self.cumulative or config.text != "auto" or self._keeps_spaces()

    def screen_guide(self, name: str, guide: Json) -> None:
        if "guided_decoding_guide_type" not in self.present:
            super().screen_guide(name, guide)
        if self.capabilities.parameters.get("guided_decoding_backend") == "":
            raise refusal(name, NO_GUIDED_DECODER)
        _guide_inputs(name, guide)

    def can_stream(self, outgoing: BackendRequest) -> bool:
        return self.capabilities.decoupled and self._streams_well

    def needs_seed(self, outgoing: BackendRequest) -> bool:
        # Without a seed it takes 0, and would give every request the same sample.
        return (
            outgoing.fields.get("seed") is None
            and _samples(outgoing)
            and self.takes("seed", outgoing)
        )

    def needs_cancelling(self, stream: bool) -> bool:
        # Triton does not tell a step that is already running that the client has left.
        return bool(self.capabilities.steps and self.capabilities.steps.passes_id)

    def options(self, outgoing: BackendRequest) -> Json:
        limit = self.input_for("max_tokens", outgoing) or "max_tokens"
        options = {limit: outgoing.fields["max_tokens"], **super().options(outgoing)}
        return options | _guide_inputs(*found) if (found := _guide(outgoing)) else options

    def _keeps_spaces(self) -> bool:
        """Whether tokens decoded one by one add up to the text. Llama 2's and Mistral's do not."""
        steps = self.capabilities.steps
        if steps and steps.keeps_spaces is not None:
            return steps.keeps_spaces
        if tokenizer := self.vocabulary and self.vocabulary.tokenizer:
            return tokenizer.keeps_spaces()
        return steps is None


def _guide_inputs(name: str, guide: Json) -> Json:
    """A constraint as TensorRT-LLM takes it."""
    given = [(kind, value) for kind, value in guide.items() if value]
    match given:
        case [("json_object", _)]:
            return {"guided_decoding_guide_type": "json"}
        case [("json", schema)]:
            kind = "json_schema"
            text = schema if isinstance(schema, str) else orjson.dumps(schema).decode()
        case [("regex", str(text))]:
            kind = "regex"
        case [("choice", list(choices))]:
            kind = "regex"
            text = "|".join(re.sub(r"[][\\^$.|?*+(){}]", r"\\\g<0>", str(c)) for c in choices)
        case [("grammar", str(text))]:
            kind = "ebnf_grammar"
        case _:
            raise refusal(name, "TensorRT-LLM takes one of json, regex, choice and grammar")
    return {"guided_decoding_guide_type": kind, "guided_decoding_guide": text}


class TensorRTLlmApi(_TensorRT):
    """TensorRT-LLM's LLM API model.

    It gets no stop strings: `sampling_param_stop` fails every request that has it, and a plain
    `stop` cancels one.
    """

    stream_switch = "streaming"
    echo_switch = "sampling_param_exclude_input_from_output"
    names = _same(
        *_COMMON,
        *("seed", "best_of", "min_p", "min_tokens", "repetition_penalty", "ignore_eos"),
        prefix="sampling_param_",
    )
    reserved = ("text_input", "sampling_param_stop")
    usual_inputs = (
        *(f"sampling_param_{name}" for name in (*_COMMON, "seed")),
        *(stream_switch, echo_switch, "return_finish_reason"),
    )
    cumulative = True


class Vllm(Dialect):
    """Triton's vLLM backend. Options travel in one JSON string.

    An unknown key, a null or a bad value there fails the request without a reason.
    """

    usual_inputs = (
        *("stream", "sampling_parameters", "exclude_input_in_output", "embedding_request"),
        *_REPORTS,
    )
    _sampling = frozenset(
        {
            *_COMMON,
            *("min_p", "repetition_penalty", "seed", "min_tokens", "stop", "stop_token_ids"),
            *("ignore_eos", "bad_words", "allowed_token_ids", "include_stop_str_in_output"),
            *("skip_special_tokens", "spaces_between_special_tokens", "lora_name"),
        }
    )
    handles = frozenset({"lora_name"})

    def screen(self, outgoing: BackendRequest) -> tuple[str, ...]:
        least, most = outgoing.fields.get("min_tokens"), outgoing.fields.get("max_tokens")
        if least and most is not None and least > most:
            raise InvalidRequest(
                f"'min_tokens' is {least}, above the limit of {most} tokens.", param="min_tokens"
            )
        return super().screen(outgoing)

    def screen_images(self, images: list[str]) -> None:
        if "image" not in self.present:
            super().screen_images(images)
        if not all(url.startswith("data:") and ";base64," in url[:200] for url in images):
            raise UnreadableAttachment(
                "This model takes images only as base64 data URLs: the gateway fetches no URL.",
                param="messages",
            )

    def screen_guide(self, name: str, guide: Json) -> None:
        # This input came in 24.12, a month before guided decoding.
        if "return_finish_reason" not in self.present:
            raise refusal(name, "Triton's vLLM backend has guided decoding from release 25.01 on")

    def takes(self, name: str, outgoing: BackendRequest) -> bool:
        if name == "logprobs":
            return "return_logprobs" in self.present
        return name in self._sampling or super().takes(name, outgoing)

    def options(self, outgoing: BackendRequest) -> Json:
        fields, templating = outgoing.fields, outgoing.templating
        options = super().options(outgoing)
        sampling = {n: v for n, v in fields.items() if n in self._sampling and v is not None}
        if sampling.get("top_p") == 0:
            sampling |= {"top_p": 1, "top_k": 1}  # Zero is out of its range.
        elif sampling.get("top_k") == 0:
            del sampling["top_k"]  # Older releases want -1.
        if not is_neutral("logprobs", fields.get("logprobs")):
            sampling["logprobs"] = fields["logprobs"]
            options["return_logprobs"] = True
        if found := _guide(outgoing):
            # Release 25.11 renamed the key, and added this input. Each refuses the other name.
            key = "structured_outputs" if "embedding_request" in self.present else "guided_decoding"
            sampling[key] = orjson.dumps(found[1]).decode()
        if templating and templating.end_token_ids:
            self._stop_by_ids(sampling, templating.end_token_ids)
        if templating and templating.kept_markers:
            sampling["skip_special_tokens"] = sampling["spaces_between_special_tokens"] = False
        if templating and templating.images:
            options["image"] = [url.partition(",")[2] for url in templating.images]
        return options | {"sampling_parameters": orjson.dumps(sampling).decode()}

    def input_for(self, name: str, outgoing: BackendRequest) -> str | None:
        # Beside `sampling_parameters`, loose request parameters have no effect.
        return super().input_for(name, outgoing) if name in self.present else None

    def _stop_by_ids(self, sampling: Json, end_ids: tuple[int, ...]) -> None:
        """A stop string delays the whole stream by its length, and an id does not."""
        sampling["stop_token_ids"] = [*sampling.get("stop_token_ids", ()), *end_ids]
        tokenizer = self.vocabulary and self.vocabulary.tokenizer
        stops = sampling.pop("stop", ())
        if stops := [s for s in stops if not (tokenizer and tokenizer.token_id(s) in end_ids)]:
            sampling["stop"] = stops


DIALECTS: dict[str, type[Dialect]] = {
    "triton-vllm": Vllm,
    "triton-trtllm": TensorRTEnsemble,
    "triton-llmapi": TensorRTLlmApi,
}


def recognise(inputs: Collection[str], outputs: Collection[str]) -> str | None:
    """The engine of a model with these tensors; None if it generates no text."""
    if "text_input" not in inputs:
        return "triton-trtllm" if takes_token_ids(inputs) else None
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
