"""A Triton model with two logits for each text: how often it says "bad", and how often "good"."""

import numpy as np
import triton_python_backend_utils as triton


class TritonPythonModel:
    def execute(self, requests):
        return [self.classify(request) for request in requests]

    def classify(self, request):
        texts = triton.get_input_tensor_by_name(request, "text").as_numpy().reshape(-1)
        logits = [[text.count(b"bad"), text.count(b"good")] for text in texts]
        return triton.InferenceResponse([triton.Tensor("logits", np.array(logits, np.float32))])
