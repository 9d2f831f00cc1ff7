"""A whole TensorRT-LLM repository on Triton: `ensemble`, `tensorrt_llm_bls` and their steps."""

import json
from functools import cache

from tokenizers import Tokenizer

from tests.support.replicas.replica import Run
from tests.support.replicas.server import Response, encode
from tests.support.replicas.triton import MODEL, Rejected, Triton, TritonEnsemble, typed
from tests.support.tokenizer import SPECIAL_IDS, TURN_END, tokenizer_json

CORE, BLS = "tensorrt_llm", "tensorrt_llm_bls"
_CORE_INPUTS = (
    typed("INT32", "input_ids", "input_lengths", "request_output_len", "end_id", "min_tokens")
    | typed("INT32", "stop_words_list", "bad_words_list", "runtime_top_k", "beam_width")
    | typed("FP32", "temperature", "runtime_top_p", "len_penalty", "repetition_penalty")
    | typed("FP32", "presence_penalty", "frequency_penalty")
    | typed("UINT64", "seed")
    | typed("BOOL", "streaming", "stop", "exclude_input_in_output", "return_log_probs")
    | typed("BYTES", "guided_decoding_guide_type", "guided_decoding_guide")
)
_NO_GUIDED_DECODER = (
    "Encountered an error when fetching new request: [TensorRT-LLM][ERROR] Assertion failed: "
    "Request is specified with GuidedDecodingParams, but GuidedDecoder is not setup."
)


@cache
def _compiled(source):
    return Tokenizer.from_str(source).compile()


class TritonTensorRT(Triton):
    """The script's texts are tokenised, and its numbers are token ids.

    `settings` fills the blanks in the models' parameters. `extra_steps` joins the ensemble, and
    `rewrite` changes what postprocessing gives. `.unloaded` holds names of models, `.stops` the
    ids that were cancelled, and each request has its `model` and `inputs`.
    """

    lists = ("input_ids", "stop_words_list", "bad_words_list", "stop_words", "bad_words")

    def __init__(self, tokenizer=None, settings=None, extra_steps=(), rewrite=str, **others):
        without = others.get("without", ())
        super().__init__("ensemble", **others)
        self.tokenizer = _compiled(json.dumps(tokenizer or tokenizer_json()))
        self.settings, self.rewrite = settings or {}, rewrite
        text_inputs = TritonEnsemble.inputs | typed("BYTES", "embedding_bias_words")
        self.models = {
            "ensemble": (text_inputs, ()),
            BLS: (text_inputs, ("accumulate_tokens", "tensorrt_llm_model_name")),
            "preprocessing": ({"QUERY": "BYTES"}, ("add_special_tokens", "multimodal_model_path")),
            CORE: (
                {name: kind for name, kind in _CORE_INPUTS.items() if name not in without},
                ("guided_decoding_backend", "exclude_input_in_output"),
            ),
            "postprocessing": ({"TOKENS_BATCH": "INT32"}, ("skip_special_tokens",)),
        } | dict.fromkeys(extra_steps, ({"TEXT": "BYTES"}, ()))
        for method, suffix, handler in (
            ("GET", "", self._metadata),
            ("GET", "/config", self._config),
            ("GET", "/ready", lambda *_: Response()),
            ("POST", "/infer", self._infer),
            ("POST", "/generate(?:_stream)?", self._generate),
        ):
            self.route(method, MODEL + suffix, self._if_loaded(handler))

    def reset(self):
        super().reset()
        self.unloaded, self.stops = set(), []

    def index(self):
        return [
            {"name": name, "state": "UNAVAILABLE" if name in self.unloaded else "READY"}
            for name in self.models
        ]

    def _if_loaded(self, handler):
        def answer(request, name):
            if name not in self.models or name in self.unloaded:
                status = 400 if name in self.models or request.path.endswith("/ready") else 404
                return self.refusal(status, f"Request for unknown model: '{name}' is not found")
            return handler(request, name)

        return answer

    def _metadata(self, _, name):
        outputs = {"output_ids": "INT32"} if name == CORE else {"text_output": "BYTES"}
        return self.describe(name, self.models[name][0], outputs)

    def _config(self, _, name):
        values = {key: self.settings.get(key, f"${{{key}}}") for key in self.models[name][1]}
        config = self.config() | {"name": name}
        config["parameters"] = {key: {"string_value": value} for key, value in values.items()}
        if name == "ensemble":
            steps = [
                {"model_name": step, "model_version": -1, "input_map": dict.fromkeys(inputs, "_")}
                for step, (inputs, _) in self.models.items()
                if step not in ("ensemble", BLS)
            ]
            config["ensemble_scheduling"] = {"step": steps}
        return config

    def _infer(self, request, name):
        first = request.json["inputs"][0]
        if name == "preprocessing":
            end = [SPECIAL_IDS[TURN_END]]
            outputs = {"INPUT_ID": self._encode(first["data"][0]), "OUT_END_ID": end}
        else:
            ids, length = first["data"], first["shape"][2]
            beams = [ids[start : start + length] for start in range(0, len(ids), length)]
            outputs = {"OUTPUT": [self._decode(beam) for beam in beams]}
        return {"outputs": [{"name": name, "data": data} for name, data in outputs.items()]}

    def _encode(self, text):
        adds = self.settings.get("add_special_tokens") != "false"
        return self.tokenizer.encode(text, add_special_tokens=adds).ids

    def _decode(self, ids):
        skips = self.settings.get("skip_special_tokens") != "false"
        return self.rewrite(self.tokenizer.decode(ids, skip_special_tokens=skips))

    async def _generate(self, request, name):
        if request.json.get("stop") is True:
            self.stops.append(request.json["id"])
            return {"model_name": name}
        self.record(request)
        try:
            inputs = request.inputs = self.map_inputs(request.json, self.models[name][0])
        except Rejected as rejection:
            return self.refusal(*rejection.args)
        request.model = name
        request.prompts = [inputs.get("input_ids") or self._encode(inputs["text_input"])]
        streams = inputs.get("streaming" if name == CORE else "stream")
        if streams and not self.decoupled:
            return self.refusal(400, "Streaming is only supported in decoupled mode.")
        if "guided_decoding_guide_type" in inputs and not self.settings.get(
            "guided_decoding_backend"
        ):
            return self.refusal(400, _NO_GUIDED_DECODER)
        ids = [] if streams or inputs.get("exclude_input_in_output") else [*request.prompts[0]]
        accumulates = name == BLS and self.settings.get("accumulate_tokens") == "true"
        async for token in self._tokens(request, streams):
            ids.append(token)
            if streams:
                await request.event(self._outputs(name, ids))
                ids = ids if accumulates else []
        if not streams:
            return Response(200, encode(self._outputs(name, ids)))
        await request.event(self._outputs(name, ids))
        return request.end()

    async def _tokens(self, request, streams):
        """The engine leaves `end_id` out, and keeps a stop word."""
        inputs, steps, made = request.inputs, [], []
        for step in self.next_script(request):
            is_text = isinstance(step, str)
            steps += (
                self.tokenizer.encode(step, add_special_tokens=False).ids if is_text else [step]
            )
        stops = words_in(inputs.get("stop_words_list", []))
        limit = inputs.get("request_output_len") or inputs["max_tokens"]
        end_id = inputs.get("end_id", None if request.model == CORE else SPECIAL_IDS[TURN_END])
        async for token in self.play(request, Run(steps, limit), streams):
            if token == end_id:
                return
            made.append(token)
            yield token
            if any(made[-len(word) :] == word for word in stops):
                return

    def _outputs(self, name, ids):
        if name != CORE:
            return {"model_name": name, "sequence_id": 0, "text_output": self._decode(ids)}
        tensor = ids[0] if len(ids) == 1 else ids
        return {"model_name": name, "output_ids": tensor, "sequence_length": len(ids)}


def words_in(word_list):
    """The lists of ids in a `stop_words_list` or `bad_words_list`."""
    half = len(word_list) // 2
    ends = [end for end in word_list[half:] if end != -1]
    return [word_list[start:end] for start, end in zip([0, *ends], ends, strict=False)]
