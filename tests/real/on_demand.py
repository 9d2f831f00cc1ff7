"""Real servers that load a model when a request names it: Ollama, and llama.cpp's router."""

import contextlib
import os
import subprocess
from dataclasses import dataclass

import httpx

from tests.real.installed import installed, serving
from tests.real.llama_cpp import CONTEXT_LENGTH
from tests.support.ports import free_port


@dataclass
class OnDemand:
    url: str
    models: tuple  # As the server lists them.
    page: str  # The one that tells which are in memory.

    def loaded(self):
        page = httpx.get(self.url + self.page, trust_env=False).json()
        if "data" in page:
            return {each["id"] for each in page["data"] if each["status"]["value"] != "unloaded"}
        return {each["name"] for each in page["models"]}


@contextlib.contextmanager
def run_ollama(folder):
    """SmolLM2 under two names, neither of them in Ollama's own namespace."""
    program, address = installed("ollama/bin/ollama"), f"127.0.0.1:{free_port()}"
    env = os.environ | {"HOME": str(folder), "OLLAMA_HOST": address, "OLLAMA_NO_CLOUD": "1"}
    env["OLLAMA_MODELS"] = str(folder / "models")
    (folder / "Modelfile").write_text(
        f"FROM {installed('models/smol/model.gguf').resolve()}\n"
        f"PARAMETER num_thread 1\nPARAMETER num_ctx {CONTEXT_LENGTH}\n"
    )
    with serving([program, "serve"], f"http://{address}", folder / "ollama.log", env):
        for command in (("create", "team/smol"), ("cp", "team/smol", "team/other")):
            subprocess.run(
                [program, *command], env=env, cwd=folder, check=True, capture_output=True
            )
        yield OnDemand(f"http://{address}", ("team/smol:latest", "team/other:latest"), "/api/ps")


@contextlib.contextmanager
def run_router(folder):
    models, port = folder / "models", free_port()
    models.mkdir()
    for name in ("smol", "smol-bos"):
        (models / f"{name}.gguf").symlink_to(installed(f"models/{name}/model.gguf"))
    command = [
        installed("llama.cpp/bin/llama-server"),
        *("--models-dir", models, "--host", "127.0.0.1", "--port", port, "--metrics"),
        *("--threads", 1, "--parallel", 1, "--ctx-size", CONTEXT_LENGTH, "--no-webui"),
    ]
    env = os.environ | {"LLAMA_CACHE": str(folder / "cache"), "HOME": str(folder)}
    url = f"http://127.0.0.1:{port}"
    with serving(command, f"{url}/health", folder / "router.log", env | {"OMP_NUM_THREADS": "1"}):
        yield OnDemand(url, ("smol", "smol-bos"), "/v1/models")
