"""The real Triton binary, with models whose text a test dictates."""

import contextlib
import json
import os
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

from tests.real.installed import installed, serving
from tests.real.triton_repository import SOURCES, write_repository
from tests.support.ports import free_port

DEFAULT_TEXT = "Hello world é€😀!"


@dataclass
class Triton:
    url: str
    folder: Path

    def say(self, *tokens, delay=0, fail_after=None, die_after=None, prompt_tokens=None):
        """Queues the answer to one request; a request that finds none gets `DEFAULT_TEXT`.

        Tokens are text or bytes, and those like `<|this|>` are special. A stop string matches a
        whole token. After `fail_after` tokens the model reports an error, and after `die_after`
        its process is killed. It reports `prompt_tokens`, or else the count of SmolLM2's tokenizer.
        """
        reply = {
            "tokens": [(t.encode() if isinstance(t, str) else t).hex() for t in tokens],
            "delay": delay,
            "fail_after": fail_after,
            "die_after": die_after,
            "prompt_tokens": prompt_tokens,
        }
        draft = self.folder / "replies" / f"{time.time_ns()}.draft"
        draft.write_text(json.dumps(reply))
        draft.rename(draft.with_suffix(".json"))

    @property
    def requests(self):
        """What the language models received: `model`, `inputs`, `parameters`, `cancelled`."""
        paths = sorted(self.folder.glob("requests/*.json"))
        return [{"cancelled": False} | json.loads(path.read_text()) for path in paths]

    def forget(self):
        for path in [*self.folder.glob("replies/*.json"), *self.folder.glob("requests/*.json")]:
            path.unlink(missing_ok=True)


@contextlib.contextmanager
def run_triton(folder, models):
    python = installed("python")
    packages = python / "lib/python3.11/site-packages"
    home = packages / "pytriton/tritonserver"
    write_repository(folder / "models", models)
    (folder / "replies").mkdir()
    (folder / "requests").mkdir()
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    command = [
        home / "bin/tritonserver",
        f"--model-repository={folder / 'models'}",
        f"--backend-directory={home / 'backends'}",
        "--http-address=127.0.0.1",
        f"--http-port={port}",
        "--allow-grpc=false",
        "--allow-metrics=false",
        "--exit-timeout-secs=2",
    ]
    env = {
        # The Python backend takes its packages from the first interpreter on PATH.
        "PATH": f"{python / 'bin'}:{os.defpath}",
        "LD_LIBRARY_PATH": f"{python / 'lib'}:{packages / 'nvidia_pytriton.libs'}",
        "PYTHONNOUSERSITE": "1",
        "OMP_NUM_THREADS": "1",
        "SCRIPT_FOLDER": str(folder),
        "TOKENIZER_FILE": str(installed("models/smol/tokenizer.json")),
        "MINILM_FOLDER": str(installed("models/minilm")),
        "RERANKER_FOLDER": str(installed("models/reranker")),
    }
    with serving(command, f"{url}/v2/health/ready", folder / "triton.log", env):
        yield Triton(url, folder)


def embed_directly(texts):
    """MiniLM's mean-pooled unit vectors, from onnxruntime alone and one text at a time."""
    command = [installed("python/bin/python"), SOURCES / "minilm.py", installed("models/minilm")]
    result = subprocess.run(
        command, input=json.dumps(texts), stdout=subprocess.PIPE, text=True, check=True
    )
    return json.loads(result.stdout)
