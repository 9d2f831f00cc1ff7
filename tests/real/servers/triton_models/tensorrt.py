"""The three steps of a TensorRT-LLM ensemble, by the model's name. The core repeats its prompt."""

import os

import numpy as np
import triton_python_backend_utils as triton
from tokenizers import Tokenizer


def response(**outputs):
    tensors = []
    for name, value in outputs.items():
        dtype = object if name == "OUTPUT" else np.int32
        tensors.append(triton.Tensor(name, np.array([value], dtype=dtype)))
    return triton.InferenceResponse(tensors)


def words_in(word_list):
    ids, ends = word_list
    ends = [end for end in ends if end != -1]
    return [ids[start:end] for start, end in zip([0, *ends], ends, strict=False)]


class TritonPythonModel:
    def initialize(self, args):
        self.step = getattr(self, args["model_name"])
        self.tokenizer = Tokenizer.from_file(os.environ["TOKENIZER_FILE"])

    def execute(self, requests):
        responses = []
        for request in requests:
            inputs = {each.name(): each.as_numpy()[0].tolist() for each in request.inputs()}
            responses.append(self.step(request, inputs))
        return responses if all(responses) else None

    def preprocessing(self, _, inputs):
        ids = self.tokenizer.encode(inputs["QUERY"][0].decode()).ids
        limit = inputs["REQUEST_OUTPUT_LEN"]
        return response(INPUT_ID=ids, REQUEST_INPUT_LEN=[len(ids)], REQUEST_OUTPUT_LEN=limit)

    def tensorrt_llm(self, request, inputs):
        sender, made = request.get_response_sender(), []
        banned = words_in(inputs.get("bad_words_list", ([], [])))
        allowed = [token for token in inputs["input_ids"] if [token] not in banned]
        streams = inputs.get("streaming") == [True]
        for token in allowed[: inputs["request_output_len"][0]]:
            made.append(token)
            if streams:
                sender.send(response(output_ids=[[token]], sequence_length=[1]))
        rest = [] if streams else made
        last = response(output_ids=[rest], sequence_length=[len(rest)])
        sender.send(last, flags=triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

    def postprocessing(self, _, inputs):
        texts = [self.tokenizer.decode(beam).encode() for beam in inputs["TOKENS_BATCH"]]
        return response(OUTPUT=texts)
