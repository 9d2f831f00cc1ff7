"""Starts the proxies on one core, and all that they talk to on another. All listen on loopback."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

from tests.support.ports import free_port

ROOT = Path(__file__).parents[2]
ALL_CORES = sorted(os.sched_getaffinity(0))
PROXY_CORE, LOAD_CORE = ALL_CORES[-1], ALL_CORES[0]
KEY = "sk-benchmark-only-0123456789abcdef"
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
PEERS = ("nginx", "vllm-router", "smg", "litellm")
INTERVAL = "50ms"  # For the row with `server.stream_interval`.

_NO_FETCHING = {
    "HF_HUB_OFFLINE": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_BLOG_POSTS": "True",
    "LITELLM_TELEMETRY": "False",
    "DO_NOT_TRACK": "1",
}
_NGINX = """
daemon off; worker_processes 1; pid nginx.pid; error_log stderr;
events {{ worker_connections 4096; }}
http {{
    access_log access.log;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .;
    scgi_temp_path .; keepalive_requests 1000000;
    upstream backend {{ server 127.0.0.1:{backend}; keepalive 256; keepalive_requests 1000000; }}
    server {{
        listen 127.0.0.1:{port};
        location / {{
            proxy_pass http://backend; proxy_http_version 1.1; proxy_buffering off;
            proxy_set_header Connection "";
        }}
    }}
}}
"""


@dataclass
class Server:
    process: subprocess.Popen[bytes]
    port: int

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def family(self) -> list[psutil.Process]:
        parent = psutil.Process(self.process.pid)
        return [parent, *parent.children(recursive=True)]

    def cpu_seconds(self) -> float:
        """From each process's CPU clock, which is exact where /proc counts in 10 ms ticks."""
        return sum(time.clock_gettime((~member.pid << 3) | 2) for member in self.family())

    def resident_bytes(self) -> int:
        return sum(member.memory_info().rss for member in self.family())

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


class Servers(contextlib.ExitStack):
    """Ends what it has started."""

    def backend(self) -> Server:
        port = free_port()
        command = [sys.executable, "-m", "benchmarks.overhead.backend", port]
        return self._start(command, port, [LOAD_CORE], "/health")

    def redis(self) -> Server:
        port = free_port()
        command = ["redis-server", "--bind", "127.0.0.1", "--port", port, "--save", ""]
        return self._start(command, port, [LOAD_CORE])

    def gateway(
        self, config: dict[str, object], cores: list[int] | None = None, source: Path = ROOT
    ) -> Server:
        port = free_port()
        command = [sys.executable, "-m", "gateway", "serve", "--port", port]
        files = {"config.yaml": json.dumps(config)}
        return self._start(command, port, cores or [PROXY_CORE], "/ready", files, source)

    def checkout(self, commit: str) -> Path:
        """A folder with the package as it was at that commit."""
        folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="bench-")))
        archive = subprocess.check_output(["git", "archive", commit, "gateway"], cwd=ROOT)
        subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
        return folder

    def gateway_on_stock_uvicorn(self, config: dict[str, object]) -> Server:
        port = free_port()
        command = [sys.executable, "-m", "uvicorn", "stock:app", "--port", port, "--no-access-log"]
        program = "import gc, gateway\napp = gateway.create_app('config.yaml')\ngc.freeze()\n"
        files = {"config.yaml": json.dumps(config), "stock.py": program}
        return self._start(command, port, [PROXY_CORE], "/ready", files)

    def peer(self, name: str, backend: Server) -> Server:
        port, files = free_port(), {}
        program = ROOT / ".servers" / name / "bin" / name
        address = ["--host", "127.0.0.1", "--port", port]
        if name == "nginx":
            command = ["nginx", "-p", ".", "-c", "nginx.conf", "-e", "stderr"]
            files["nginx.conf"] = _NGINX.format(backend=backend.port, port=port)
        elif name == "litellm":
            command = [program, "--config", "config.yaml", *address]
            target = {"model": "openai/m", "api_base": f"{backend.url}/v1", "api_key": "none"}
            models = [{"model_name": "m", "litellm_params": target}]
            settings = {"model_list": models, "general_settings": {"master_key": KEY}}
            files["config.yaml"] = json.dumps(settings)
        else:
            command = [program, *(["launch"] if name == "smg" else []), *address]
            command += ["--worker-urls", backend.url, "--policy", "round_robin"]
            command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
            command += ["--disable-tokenizer-autoload"] if name == "smg" else []
        return self._start(command, port, [PROXY_CORE], "/v1/models", files)

    def _start(
        self,
        command: list[object],
        port: int,
        cores: list[int],
        ready_path: str | None = None,
        files: dict[str, str] | None = None,
        source: Path = ROOT,
    ) -> Server:
        folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="bench-")))
        for name, text in (files or {}).items():
            (folder / name).write_text(text)
        with (folder / "output.log").open("wb") as log:
            process = subprocess.Popen(
                ["taskset", "-c", ",".join(map(str, cores)), *map(str, command)],
                cwd=folder,
                env=os.environ | _NO_FETCHING | {"PYTHONPATH": str(source)},
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        server = Server(process, port)
        self.callback(server.kill)
        deadline = time.monotonic() + 180
        while not _is_up(server, ready_path):
            if process.poll() is not None or time.monotonic() > deadline:
                output = (folder / "output.log").read_text(errors="replace")[-2000:]
                raise RuntimeError(f"{command} did not start:\n{output}")
            time.sleep(0.01)
        return server


_client = httpx.Client(headers={"authorization": f"Bearer {KEY}"}, trust_env=False, timeout=5)


def _is_up(server: Server, path: str | None) -> bool:
    try:
        socket.create_connection(("127.0.0.1", server.port)).close()
        return path is None or _client.get(server.url + path).status_code == 200
    except (OSError, httpx.TransportError):
        return False


def gateway_config(backend: Server, **settings: object) -> dict[str, object]:
    """All else is as shipped: the cache, the metrics and the request log are on."""
    raw = {"backends": [backend.url], "model": "m", "tokenizer": TOKENIZER}
    with_tools = raw | {"chat_template": str(ROOT / "tests/real/hermes.jinja")}
    models = {
        "m": {"backends": [backend.url]},
        "completions": raw | {"api": "completions"},
        "completions-tools": with_tools | {"api": "completions"},
        "triton-tools": with_tools | {"api": "triton"},
        "long": with_tools | {"api": "completions", "context_length": 2**20},
    }
    return {"models": models, **settings}
