"""The real llama.cpp server with SmolLM2-135M-Instruct."""

import contextlib
import os
from dataclasses import dataclass

from tests.real.installed import installed, serving
from tests.support.ports import free_port

CONTEXT_LENGTH = 512


@dataclass
class LlamaCpp:
    url: str
    tokenizer: str  # The folder with the Hugging Face files of the model that it serves as `smol`.


@contextlib.contextmanager
def run_llama_cpp(folder, model, *flags):
    weights = installed(f"models/{model}/model.gguf")
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    command = [
        installed("llama.cpp/bin/llama-server"),
        *("--model", weights, "--alias", "smol", "--host", "127.0.0.1", "--port", port),
        # One thread and one slot make the arithmetic, and so the text, repeatable.
        *("--threads", 1, "--threads-batch", 1, "--parallel", 1),
        *("--ctx-size", CONTEXT_LENGTH, "--no-webui", *flags),
    ]
    env = os.environ | {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
    with serving(command, f"{url}/health", folder / "llama.log", env):
        yield LlamaCpp(url, str(weights.parent))
