"""The body of `scripts/demo`, which has made the two environments that it runs."""

import contextlib
import json
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import httpx
from huggingface_hub import snapshot_download

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "In one sentence, what does a lighthouse do?"
REQUEST = {
    "model": "smol",
    "messages": [{"role": "user", "content": QUESTION}],
    "temperature": 0,
    "max_tokens": 60,
}
CONFIG = """\
models:
  smol:
    backends: ["http://127.0.0.1:{port}"]
    api: completions  # The gateway renders the chat template, and sends a raw prompt.
    model: {weights}
    tokenizer: {weights}
"""
START_TIME = 180


def download_model() -> Path:
    print(f"Fetching {MODEL} (270 MB the first time)")
    try:
        folder = snapshot_download(MODEL, allow_patterns=["*config.json", "tokenizer*", "model.*"])
    except Exception as error:
        sys.exit(f"error: {MODEL} could not be downloaded: {error}")
    return Path(folder).resolve()


def free_port(usual: int) -> int:
    try:
        listener = socket.create_server(("127.0.0.1", usual))
    except OSError:
        listener = socket.create_server(("127.0.0.1", 0))
    with listener:
        return int(listener.getsockname()[1])


@contextlib.contextmanager
def running(command: list[str], ready_url: str, log: Path) -> Iterator[subprocess.Popen[bytes]]:
    with log.open("wb") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + START_TIME
        while not is_ready(ready_url):
            if process.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"{log.read_text()}\nerror: the {log.stem} did not start")
            time.sleep(0.2)
        yield process
    finally:
        process.terminate()
        try:
            process.wait(5)
        except (subprocess.TimeoutExpired, KeyboardInterrupt):
            process.kill()
            process.wait()


def is_ready(url: str) -> bool:
    try:
        return httpx.get(url, trust_env=False).is_success
    except httpx.TransportError:
        return False


def ask(client: httpx.Client) -> str:
    """Prints the streamed answer, and returns what the cache did."""
    print(f"\n> {QUESTION}")
    started = time.monotonic()
    with client.stream("POST", "/chat/completions", json=REQUEST | {"stream": True}) as response:
        if response.is_error:
            sys.exit(f"error: status {response.status_code}: {response.read().decode()}")
        for line in response.iter_lines():
            if line.startswith("data: {"):
                chunk = json.loads(line.removeprefix("data: "))
                if "error" in chunk:
                    sys.exit(f"\nerror: {chunk['error']['message']}")
                print(chunk["choices"][0]["delta"].get("content") or "", end="", flush=True)
    cache = response.headers["x-gateway-cache"]
    print(f"\n[cache {cache}, {(time.monotonic() - started) * 1000:,.0f} ms]")
    return cache


def print_invitation(url: str, folder: Path) -> None:
    print(f"""
Serving until Ctrl-C.
  Base URL    {url}/v1    (model "smol", any API key)
  Admin page  {url}/admin/
  Config      {folder}/config.yaml    (edits apply live; the logs are beside it)

curl {url}/v1/chat/completions -H 'content-type: application/json' \\
  -d '{{"model": "smol", "messages": [{{"role": "user", "content": "Hello!"}}]}}'
""")


def main(once: bool) -> None:
    weights = download_model()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gateway-demo-")))
        servers = {}

        def start(name: str, usual_port: int, ready_path: str, *command: str) -> int:
            port = free_port(usual_port)
            print(f"Starting the {name} on port {port}")
            log = folder / f"{name.replace(' ', '-')}.log"
            address = ["--host", "127.0.0.1", "--port", str(port)]
            ready_url = f"http://127.0.0.1:{port}{ready_path}"
            servers[log] = stack.enter_context(running([*command, *address], ready_url, log))
            return port

        mlx = (".servers/demo/bin/python", "-m", "mlx_lm", "server", "--model", str(weights))
        model_port = start("model server", 8080, "/health", *mlx)
        config = folder / "config.yaml"
        config.write_text(CONFIG.format(port=model_port, weights=json.dumps(str(weights))))
        port = start("gateway", 4000, "/ready", ".venv/bin/gateway", "serve", f"--config={config}")

        url = f"http://127.0.0.1:{port}"
        with httpx.Client(base_url=f"{url}/v1", timeout=START_TIME, trust_env=False) as client:
            ask(client)
            if ask(client) != "hit":
                sys.exit("error: the second answer should have come from the cache")
        if not once:
            print_invitation(url, folder)
            watch(servers)


def watch(servers: dict[Path, subprocess.Popen[bytes]]) -> None:
    while True:
        time.sleep(0.5)
        for log, process in servers.items():
            if process.poll() is not None:
                sys.exit(f"{log.read_text()[-4000:]}\nerror: the {log.stem} has stopped")


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    for ending in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        main(once="--once" in sys.argv)
