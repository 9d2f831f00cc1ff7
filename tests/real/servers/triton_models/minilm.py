"""all-MiniLM-L6-v2 on onnxruntime, as a Triton model that takes either token ids or text.

As a program it is the same model without Triton: `minilm.py FOLDER` reads a JSON list of texts and
writes their embeddings.
"""

import json
import os
import sys
from pathlib import Path

import numpy as np
import onnxruntime
from tokenizers import Tokenizer


class MiniLM:
    def __init__(self, folder):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(folder / "onnx/model.onnx", options)
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))

    def hidden_state(self, ids, mask):
        feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        return self.session.run(["last_hidden_state"], feed)[0]

    def mean_vector(self, text):
        encoding = self.tokenizer.encode(text)
        ids = np.array([encoding.ids[: sum(encoding.attention_mask)]], dtype=np.int64)
        return self.hidden_state(ids, np.ones_like(ids))[0].mean(axis=0)


class TritonPythonModel:
    def initialize(self, args):
        self.model = MiniLM(Path(os.environ["MINILM_FOLDER"]))
        self.type = np.float16 if args["model_name"].endswith("_half") else np.float32

    def execute(self, requests):
        import triton_python_backend_utils as triton  # It exists only inside Triton.

        return [triton.InferenceResponse([triton.Tensor(*self.run(one))]) for one in requests]

    def run(self, request):
        inputs = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        if "text" in inputs:
            texts = inputs["text"].reshape(-1)
            vectors = [self.model.mean_vector(text.decode()) for text in texts]
            return "embedding", np.stack(vectors).astype(self.type)
        ids, mask = inputs["input_ids"], inputs["attention_mask"]
        return "last_hidden_state", self.model.hidden_state(ids, mask)


if __name__ == "__main__":
    model = MiniLM(Path(sys.argv[1]))
    vectors = [model.mean_vector(text) for text in json.load(sys.stdin)]
    json.dump([(vector / np.linalg.norm(vector)).tolist() for vector in vectors], sys.stdout)
