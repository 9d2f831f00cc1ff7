"""ms-marco-MiniLM-L6-v2 as a Triton model: BERT in NumPy, since its weights are not in ONNX."""

import json
import math
import os
from pathlib import Path

import numpy as np
import triton_python_backend_utils as triton

erf = np.vectorize(math.erf, otypes=[np.float32])


def read_weights(path):
    content = path.read_bytes()
    size = int.from_bytes(content[:8], "little")
    data = memoryview(content)[8 + size :]
    return {
        name: np.frombuffer(data[slice(*tensor["data_offsets"])], "<f4").reshape(tensor["shape"])
        for name, tensor in json.loads(content[8 : 8 + size]).items()
        if tensor.get("dtype") == "F32"
    }


class TritonPythonModel:
    def initialize(self, args):
        folder = Path(os.environ["RERANKER_FOLDER"])
        self.config = json.loads((folder / "config.json").read_text())
        self.weights = read_weights(folder / "model.safetensors")

    def execute(self, requests):
        inputs = [{t.name(): t.as_numpy() for t in request.inputs()} for request in requests]
        logits = [self.logits(**tensors).astype(np.float32) for tensors in inputs]
        return [triton.InferenceResponse([triton.Tensor("logits", each)]) for each in logits]

    def logits(self, input_ids, attention_mask, token_type_ids):
        positions = np.arange(input_ids.shape[1])
        indices = {"word": input_ids, "token_type": token_type_ids, "position": positions}
        x = sum(
            self.weights[f"bert.embeddings.{n}_embeddings.weight"][i] for n, i in indices.items()
        )
        x = self.norm("bert.embeddings", x)
        for number in range(self.config["num_hidden_layers"]):
            layer = f"bert.encoder.layer.{number}"
            attended = self.attend(f"{layer}.attention.self", x, attention_mask)
            x = self.add(f"{layer}.attention.output", attended, x)
            wide = self.linear(f"{layer}.intermediate.dense", x)
            x = self.add(f"{layer}.output", wide * (1 + erf(wide / math.sqrt(2))) / 2, x)
        return self.linear("classifier", np.tanh(self.linear("bert.pooler.dense", x[:, 0])))

    def attend(self, name, x, mask):
        by_head = (*x.shape[:2], self.config["num_attention_heads"], -1)
        query, key, value = (
            self.linear(f"{name}.{part}", x).reshape(by_head) for part in ("query", "key", "value")
        )
        scores = np.einsum("bqhd,bkhd->bhqk", query, key) / math.sqrt(query.shape[-1])
        scores = np.where(mask[:, None, None, :], scores, -np.inf)
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        shares /= shares.sum(-1, keepdims=True)
        return np.einsum("bhqk,bkhd->bqhd", shares, value).reshape(x.shape)

    def add(self, name, branch, x):
        return self.norm(name, x + self.linear(f"{name}.dense", branch))

    def linear(self, name, x):
        return x @ self.weights[f"{name}.weight"].T + self.weights[f"{name}.bias"]

    def norm(self, name, x):
        spread = np.sqrt(x.var(-1, keepdims=True) + self.config["layer_norm_eps"])
        x = (x - x.mean(-1, keepdims=True)) / spread
        return x * self.weights[f"{name}.LayerNorm.weight"] + self.weights[f"{name}.LayerNorm.bias"]
