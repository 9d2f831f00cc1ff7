"""Triton's HTTP frontend, with a model in one of the three LLM dialects."""

import json

from tests.support.replicas.replica import Replica, Run, without_special_tokens
from tests.support.replicas.server import Response, encode

MODEL = r"/v2/models/([^/]+)(?:/versions/1)?"
_ACCEPTS = {
    "BYTES": lambda value: isinstance(value, str),
    "BOOL": lambda value: isinstance(value, bool),
    "FP32": lambda value: type(value) in (int, float),
    "INT32": lambda value: type(value) is int,
    "UINT64": lambda value: type(value) is int and value >= 0,
}
_COUNTS = ("return_num_input_tokens", "return_num_output_tokens")


def typed(datatype, *names, prefix=""):
    return {prefix + name: datatype for name in names}


class Triton(Replica):
    """The routes that describe a model. `inputs` and `outputs` map names to types.

    `without` takes inputs away, as in an older release. `parameters` are the model's settings.
    """

    inputs = {}
    outputs = {}
    lists = ()  # The inputs of variable length.

    def __init__(
        self, model="smol", *, decoupled=True, without=(), inputs=None, parameters=None, **settings
    ):
        super().__init__(model, **settings)
        self.decoupled, self.parameters = decoupled, parameters or {}
        every = self.inputs | (inputs or {})
        self.inputs = {name: kind for name, kind in every.items() if name not in without}
        self.route("GET", "/v2", lambda _: {"name": "triton", "version": "2.51.0"})
        self.route("GET", "/v2/health/(?:live|ready)", lambda _: Response())
        self.route("POST", "/v2/repository/index", lambda _: self.index())
        self.model_route("GET", "", lambda _: self.metadata())
        self.model_route("GET", "/config", lambda _: self.config())
        self.route("GET", MODEL + "/ready", self._ready)

    def model_route(self, method, suffix, handler):
        def answer(request, name):
            if name != self.model:
                return self.refusal(404, f"Request for unknown model: '{name}' is not found")
            return handler(request)

        self.route(method, MODEL + suffix, answer)

    def index(self):
        return [{"name": self.model, "version": "1", "state": "READY"}]

    def metadata(self):
        return self.describe(self.model, self.inputs, self.outputs)

    def describe(self, model, inputs, outputs):
        def tensors(types):
            return [
                {"name": name, "datatype": kind, "shape": [-1 if name in self.lists else 1]}
                for name, kind in types.items()
            ]

        return {
            "name": model,
            "versions": ["1"],
            "inputs": tensors(inputs),
            "outputs": tensors(outputs),
        }

    def config(self):
        return {
            "name": self.model,
            "max_batch_size": 0,
            "model_transaction_policy": {"decoupled": self.decoupled},
            "parameters": {name: {"string_value": v} for name, v in self.parameters.items()},
        }

    def map_inputs(self, body, types):
        inputs = {}
        for name, value in [*body.items(), *body.get("parameters", {}).items()]:
            if name in types:
                values = value if isinstance(value, list) else [value]
                if name in inputs or (len(values) != 1 and name not in self.lists):
                    raise Rejected(400, f"unexpected shape for input '{name}'")
                if not all(map(_ACCEPTS[types[name]], values)):
                    raise Rejected(500, "attempt to access JSON non-matching type")
                inputs[name] = values if name in self.lists else values[0]
            elif name != "parameters" and not isinstance(value, str | int | float):
                raise Rejected(400, f"parameter '{name}' has invalid type.")
        return inputs

    def error(self, status, message):
        return {"error": message}

    def not_found(self, request):
        return Response(404, {"error": "Not Found"}, "text/plain")

    async def fail(self, request, failure):
        error, status = {"error": failure.message}, failure.status or 400
        if request.head_sent or request.path.endswith("_stream"):
            request.begin(status)
            await request.event(error)
            request.end()
        else:
            request.respond(Response(status, error))

    def _ready(self, request, name):
        return Response(200 if self.healthy and name == self.model else 400)


class Rejected(Exception):
    pass


class _LanguageModel(Triton):
    """Sets `request.inputs`, and `request.options`: the sampling options that took effect."""

    stream_switch = "stream"
    echo_switch = "exclude_input_in_output"
    echoes_in_streams = True
    keeps_stop = False
    cumulative = False

    def __init__(self, model="smol", **settings):
        super().__init__(model, **settings)
        self.model_route("POST", "/generate(?:_stream)?", self._generate)

    def options(self, inputs):
        raise NotImplementedError

    def reports(self, inputs, run, new_tokens, done):
        reason = run.reason if done else "None"
        return {"finish_reason": reason} if inputs.get("return_finish_reason") else {}

    def echo(self, prompt):
        return prompt

    async def _generate(self, request):
        self.record(request)
        try:
            inputs = request.inputs = self.map_inputs(request.json, self.inputs)
            options = request.options = self.options(inputs)
        except Rejected as rejection:
            return self.refusal(*rejection.args)
        tokenwise, route_streams = inputs.get(self.stream_switch), request.path.endswith("_stream")
        if tokenwise and not self.decoupled:
            return self.refusal(400, "Streaming is only supported in decoupled mode.")
        if tokenwise and not route_streams:
            return self.refusal(200, "generate expects model to produce exactly 1 response")
        request.prompts = [self.as_seen(inputs["text_input"])]
        stop = options.get("stop") or []
        stops = [stop] if isinstance(stop, str) else stop
        keeps_stop = self.keeps_stop or options.get("include_stop_str_in_output", False)
        run = Run(self.next_script(request), options.get("max_tokens", 16), stops, keeps_stop)
        async for outputs in self._responses(request, run, tokenwise):
            document = {"model_name": self.model, "model_version": "1", **outputs}
            if not route_streams:
                return Response(200, encode(document))
            await request.event(document)
        return request.end()

    async def _responses(self, request, run, tokenwise):
        inputs, counted, text = request.inputs, 0, b""
        if not inputs.get(self.echo_switch) and (self.echoes_in_streams or not tokenwise):
            text = self.echo(inputs["text_input"]).encode()
        async for piece in self.play(request, run, streamed=tokenwise):
            text += piece if isinstance(piece, bytes) else piece.encode()
            if tokenwise:
                yield _text(text) | self.reports(inputs, run, run.tokens - counted, done=False)
                counted, text = run.tokens, text if self.cumulative else b""
        reports = self.reports(inputs, run, run.tokens - counted, done=True)
        if not tokenwise or not counted or "finish_reason" in reports:
            yield _text(text) | reports

    def _counts(self, inputs, new_tokens):
        counts = {}
        if inputs.get("return_num_input_tokens"):
            counts["num_input_tokens"] = len(self.as_seen(inputs["text_input"]))
        if inputs.get("return_num_output_tokens"):
            counts["num_output_tokens"] = new_tokens
        return counts


def _text(data):
    """Triton copies a model's bytes into its JSON, UTF-8 or not."""
    return {"text_output": data.decode("utf-8", "surrogateescape")}


class TritonVllm(_LanguageModel):
    inputs = typed(
        "BYTES", "text_input", "sampling_parameters", "image", "embedding_request"
    ) | typed(
        "BOOL",
        "stream",
        "exclude_input_in_output",
        "return_finish_reason",
        "return_logprobs",
        *_COUNTS,
    )
    outputs = typed("BYTES", "text_output", "finish_reason", "logprobs")
    lists = ("image",)
    echoes_in_streams = False
    _SAMPLING = {
        *("max_tokens", "min_tokens", "temperature", "top_p", "top_k", "min_p", "seed", "n"),
        *("presence_penalty", "frequency_penalty", "repetition_penalty", "logprobs", "bad_words"),
        *("stop", "stop_token_ids", "include_stop_str_in_output", "ignore_eos", "lora_name"),
        *("skip_special_tokens", "spaces_between_special_tokens", "allowed_token_ids"),
    }

    def options(self, inputs):
        """Without the input `embedding_request`, it is a release before 25.11."""
        options = json.loads(inputs.get("sampling_parameters", "{}"))
        guide = "structured_outputs" if "embedding_request" in self.inputs else "guided_decoding"
        is_bad = options.get("top_p") == 0 or None in options.values()
        if is_bad or not options.keys() <= {*self._SAMPLING, guide}:
            raise Rejected(400, "'NoneType' object has no attribute 'lora_name'")
        return options

    def reports(self, inputs, run, new_tokens, done):
        reports = super().reports(inputs, run, new_tokens, done) | self._counts(inputs, new_tokens)
        if inputs.get("return_logprobs"):
            pieces = [step for step in run.steps if isinstance(step, str)]
            pieces = pieces[run.tokens - new_tokens : run.tokens]
            reports["logprobs"] = json.dumps(
                [{"7": {"logprob": -0.5, "rank": 1, "decoded_token": piece}} for piece in pieces]
            )
        return reports


class TritonEnsemble(_LanguageModel):
    """TensorRT-LLM. `counts` adds the token counts of recent releases."""

    inputs = (
        typed("BYTES", "text_input", "stop_words", "bad_words")
        | typed("BYTES", "guided_decoding_guide_type", "guided_decoding_guide")
        | typed("INT32", "max_tokens", "top_k", "min_tokens", "end_id")
        | typed("FP32", "temperature", "top_p", "length_penalty")
        | typed("FP32", "repetition_penalty", "presence_penalty", "frequency_penalty")
        | typed("UINT64", "seed")
        | typed("BOOL", "stream", "exclude_input_in_output", "return_log_probs")
    )
    outputs = typed("BYTES", "text_output")
    lists = ("stop_words", "bad_words")
    keeps_stop = True

    def __init__(self, model="ensemble", *, counts=False, **settings):
        super().__init__(model, **settings)
        self.cumulative = self.parameters.get("accumulate_tokens") == "true"
        if counts:
            self.inputs |= typed("BOOL", *_COUNTS)

    def options(self, inputs):
        if "max_tokens" not in inputs:
            raise Rejected(400, "expected number of inputs between 2 and 20 but got 1 inputs")
        return inputs | {"stop": inputs.get("stop_words")}

    def echo(self, prompt):
        return without_special_tokens(prompt)

    def reports(self, inputs, run, new_tokens, done):
        sequence = {"sequence_id": 0, "sequence_start": False, "sequence_end": False}
        return sequence | self._counts(inputs, run.tokens if self.cumulative else new_tokens)


class TritonLlmApi(_LanguageModel):
    _PREFIX = "sampling_param_"
    inputs = (
        typed("BYTES", "text_input", "sampling_param_stop")
        | typed("INT32", "max_tokens", "top_k", "best_of", "seed", prefix=_PREFIX)
        | typed("FP32", "temperature", "top_p", prefix=_PREFIX)
        | typed("FP32", "presence_penalty", "frequency_penalty", prefix=_PREFIX)
        | typed("BOOL", "streaming", "stop", "return_finish_reason", "return_stop_reason")
        | typed("BOOL", "exclude_input_from_output", prefix=_PREFIX)
    )
    outputs = typed("BYTES", "text_output", "finish_reason", "stop_reason")
    lists = ("sampling_param_stop",)
    stream_switch = "streaming"
    echo_switch = "sampling_param_exclude_input_from_output"
    cumulative = True

    def __init__(self, model="tensorrt_llm", **settings):
        super().__init__(model, **settings)

    def options(self, inputs):
        if "sampling_param_stop" in inputs:
            raise Rejected(400, "Error generating request: TextEncodeInput must be Union[...]")
        named = {name: value for name, value in inputs.items() if name.startswith(self._PREFIX)}
        return {name.removeprefix(self._PREFIX): value for name, value in named.items()}
