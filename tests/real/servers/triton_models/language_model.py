"""A Triton model that says what a test has dictated, in the manner of one of three LLM backends.

Triton runs this file in its own Python. `tests/real/triton.py` is the other end of the two folders:
it puts replies in `replies/`, and reads from `requests/` what arrived.
"""

import json
import os
import re
import signal
import threading
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import triton_python_backend_utils as triton
from tokenizers import Tokenizer

DEFAULT_REPLY = {"tokens": [word.encode().hex() for word in ("Hello", " wor", "ld", " é€😀", "!")]}
SPECIAL_TOKEN = re.compile(rb"<\|\w+\|>")
# The part of vLLM's SamplingParams that JSON can fill.
VLLM_OPTIONS = {
    *("n", "max_tokens", "min_tokens", "seed", "temperature", "top_p", "top_k", "min_p"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias", "bad_words"),
    *("stop", "stop_token_ids", "include_stop_str_in_output", "ignore_eos", "allowed_token_ids"),
    *("skip_special_tokens", "spaces_between_special_tokens", "logprobs", "prompt_logprobs"),
    "lora_name",
}


class Failure(Exception):
    pass


@dataclass
class Options:
    stream: bool
    echo: bool
    max_tokens: int
    stop: list
    keep_stop: bool = False
    keep_special_tokens: bool = False
    cumulative: bool = False


def vllm_options(inputs, parameters, guide_key):
    sampling = parameters
    if "sampling_parameters" in inputs:
        sampling = json.loads(inputs["sampling_parameters"])
    if set(sampling) - {*VLLM_OPTIONS, guide_key} or None in sampling.values():
        raise Failure("'NoneType' object has no attribute 'lora_name'")
    stream = inputs.get("stream", False)
    exclude = inputs.get("exclude_input_in_output", stream)
    if stream and not exclude:
        raise Failure("When streaming, `exclude_input_in_output` = False is not allowed.")
    stop = sampling.get("stop", [])
    return Options(
        stream,
        echo=not exclude,
        max_tokens=sampling.get("max_tokens", 16),
        stop=[stop] if isinstance(stop, str) else stop,
        keep_stop=sampling.get("include_stop_str_in_output", False),
        keep_special_tokens=not sampling.get("skip_special_tokens", True),
    )


def trtllm_options(inputs, parameters):
    stream = inputs.get("stream", False)
    return Options(
        stream,
        echo=not stream and not inputs.get("exclude_input_in_output"),
        max_tokens=inputs["max_tokens"],
        stop=inputs.get("stop_words", []),
        keep_stop=True,
    )


def llmapi_options(inputs, parameters):
    if inputs.get("stop"):
        raise Failure("cancelled by the `stop` input")
    return Options(
        inputs.get("streaming", False),
        echo=not inputs.get("sampling_param_exclude_input_from_output"),
        max_tokens=inputs.get("sampling_param_max_tokens", 32),
        stop=inputs.get("sampling_param_stop", []),
        cumulative=True,
    )


def read_inputs(request):
    inputs = {}
    for tensor in request.inputs():
        values = [
            value.decode() if isinstance(value, bytes) else value
            for value in tensor.as_numpy().reshape(-1).tolist()
        ]
        is_list = tensor.name() in ("stop_words", "bad_words", "sampling_param_stop")
        inputs[tensor.name()] = values if is_list else values[0]
    return inputs


def generate(tokens, options):
    """The text of each token that is produced, and why there are no more."""
    produced = []
    for token in tokens[: options.max_tokens]:
        hidden = SPECIAL_TOKEN.fullmatch(token) and not options.keep_special_tokens
        produced.append(b"" if hidden else token)
        if token in [stop.encode() for stop in options.stop]:
            if not options.keep_stop:
                produced[-1] = b""
            return produced, "stop"
    return produced or [b""], "length" if len(tokens) > options.max_tokens else "stop"


class TritonPythonModel:
    def initialize(self, args):
        config = json.loads(args["model_config"])
        # Release 25.11 renamed the key, and added this input.
        is_recent = any(tensor["name"] == "embedding_request" for tensor in config["input"])
        key = "structured_outputs" if is_recent else "guided_decoding"
        vllm = partial(vllm_options, guide_key=key)
        dialects = {"vllm": vllm, "trtllm": trtllm_options, "llmapi": llmapi_options}
        self.name = args["model_name"]
        self.read_options = dialects[self.name.split("_")[0]]
        self.accumulates = "accumulate_tokens" in config["parameters"]
        self.decoupled = triton.using_decoupled_model_transaction_policy(config)
        self.types = {
            output["name"]: triton.triton_string_to_numpy(output["data_type"])
            for output in config["output"]
        }
        self.folder = Path(os.environ["SCRIPT_FOLDER"])
        self.tokenizer = Tokenizer.from_file(os.environ["TOKENIZER_FILE"])

    def execute(self, requests):
        if not self.decoupled:
            return [next(self.responses(request, request.is_cancelled)) for request in requests]
        for request in requests:
            threading.Thread(target=self.send_responses, args=(request,), daemon=True).start()
        return None

    def send_responses(self, request):
        sender = request.get_response_sender()
        last = None
        for response in self.responses(request, sender.is_cancelled):
            if response.has_error():
                last = response
            else:
                sender.send(response)
        sender.send(last, flags=triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

    def responses(self, request, is_cancelled):
        try:
            yield from self.answer(request, is_cancelled)
        except Exception as error:
            yield triton.InferenceResponse(error=triton.TritonError(str(error)))

    def answer(self, request, is_cancelled):
        inputs, parameters = read_inputs(request), json.loads(request.parameters())
        record = self.folder / "requests" / f"{time.time_ns()}.json"
        seen = {"model": self.name, "inputs": inputs, "parameters": parameters}
        self.write(record, seen)
        options = self.read_options(inputs, parameters)
        if options.stream and not self.decoupled:
            raise Failure("Streaming is only supported in decoupled mode.")
        reply = self.next_reply()
        tokens, reason = generate([bytes.fromhex(token) for token in reply["tokens"]], options)
        prompt_tokens = reply.get("prompt_tokens") or len(
            self.tokenizer.encode(inputs["text_input"])
        )
        respond = partial(self.response, inputs, prompt_tokens)
        # An echo is decoded from tokens, so it need not equal the prompt.
        text = SPECIAL_TOKEN.sub(b"", inputs["text_input"].encode()) if options.echo else b""
        for index, token in enumerate(tokens):
            time.sleep(reply.get("delay", 0))
            if is_cancelled():
                self.write(record, seen | {"cancelled": True})
                raise Failure("cancelled")
            if index == reply.get("fail_after"):
                raise Failure("scripted failure")
            if index == reply.get("die_after"):
                os.kill(os.getpid(), signal.SIGKILL)
            text += token
            if options.stream:
                shown = text if options.cumulative or self.accumulates else token
                yield respond(shown, 1, reason if index == len(tokens) - 1 else None)
        if not options.stream:
            yield respond(text, len(tokens), reason)

    def response(self, inputs, prompt_tokens, text, count, reason):
        optional = {
            "finish_reason": str(reason),
            "stop_reason": "None",
            "num_input_tokens": prompt_tokens,
            "num_output_tokens": count,
        }
        outputs = {"text_output": text} | {
            name: value for name, value in optional.items() if inputs.get(f"return_{name}")
        }
        return triton.InferenceResponse(
            [
                triton.Tensor(name, np.array([value], dtype=self.types[name]))
                for name, value in outputs.items()
            ]
        )

    def next_reply(self):
        for path in sorted(self.folder.glob("replies/*.json")):
            try:
                # Models are separate processes, and only one of them wins the rename.
                return json.loads(path.rename(path.with_suffix(".taken")).read_text())
            except FileNotFoundError:
                continue
        return DEFAULT_REPLY

    def write(self, path, content):
        draft = path.with_suffix(".draft")
        draft.write_text(json.dumps(content))
        draft.rename(path)
