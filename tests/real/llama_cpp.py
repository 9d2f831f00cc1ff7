"""The real llama.cpp server with SmolLM2-135M-Instruct, or with Granite 4.0 350M for tools."""

import contextlib
import os
from dataclasses import dataclass

from tests.real.installed import installed, serving
from tests.support.ports import free_port

CONTEXT_LENGTH = 512


@dataclass
class LlamaCpp:
    url: str
    tokenizer: str  # The folder with the Hugging Face files of the model that it serves.


@contextlib.contextmanager
def run_llama_cpp(folder, model, *flags, alias="smol", context=CONTEXT_LENGTH):
    weights = installed(f"models/{model}/model.gguf")
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    command = [
        installed("llama.cpp/bin/llama-server"),
        *("--model", weights, "--alias", alias, "--host", "127.0.0.1", "--port", port),
        # One thread and one slot make the arithmetic, and so the text, repeatable.
        *("--threads", 1, "--threads-batch", 1, "--parallel", 1),
        *("--ctx-size", context, "--no-webui", *flags),
    ]
    env = os.environ | {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
    with serving(command, f"{url}/health", folder / "llama.log", env):
        yield LlamaCpp(url, str(weights.parent))


def run_granite(folder):
    return run_llama_cpp(folder, "granite", "--jinja", alias="granite", context=4096)
