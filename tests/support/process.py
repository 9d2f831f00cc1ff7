"""A real gateway process on a free loopback port."""

import contextlib
import functools
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import httpx
import openai

from tests.support.redis import free_port

ROOT = Path(__file__).parents[2]
PATIENCE = 60


def wait_for(condition, timeout=30):
    """Wait until `condition()` gives something true, and return that."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return result


class Gateway:
    """`with Gateway(folder, config) as gateway:` runs `gateway serve` at `gateway.url`.

    `config` is a dict, YAML text, or None for no file. `arguments` go on the command line.
    """

    def __init__(self, folder, config, *arguments, env=None):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.config_path = self.folder / "config.yaml"
        self.process = None
        self._stdout = self.folder / f"gateway-{self.port}.out"
        self._stderr = self.folder / f"gateway-{self.port}.err"
        self._arguments = ["--port", str(self.port), *map(str, arguments)]
        self._env = {"PYTHONPATH": str(ROOT), "HF_HUB_OFFLINE": "1", **(env or {})}
        if config is not None:
            self.write_config(config)
            self._arguments += ["--config", str(self.config_path)]

    @functools.cached_property
    def http(self):
        return httpx.Client(base_url=self.url, timeout=PATIENCE, trust_env=False)

    @functools.cached_property
    def openai(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    def write_config(self, config):
        """Replace the file by a rename, as editors do. This doesn't wait for the reload."""
        self.config = config
        text = config if isinstance(config, str) else json.dumps(config, indent=2, default=str)
        draft = self.folder / "config.draft"
        draft.write_text(text)
        draft.replace(self.config_path)

    def start(self, wait=True):
        with self._stdout.open("ab") as stdout, self._stderr.open("ab") as stderr:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "gateway", "serve", *self._arguments],
                stdout=stdout,
                stderr=stderr,
                cwd=self.folder,
                env=os.environ | self._env,
                start_new_session=True,
            )
        if wait:
            try:
                wait_for(self._is_ready, PATIENCE)
            except BaseException as error:
                self.kill()
                error.add_note(self.output)
                raise
        return self

    def signal(self, number):
        self.process.send_signal(number)

    def wait(self):
        """Wait for its end, and return the exit status."""
        return self.process.wait(PATIENCE)

    def stop(self):
        self.process.terminate()
        return self.wait()

    def kill(self):
        """End it and its workers at once."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    @property
    def output(self):
        """All that it has written, to stdout and then to stderr."""
        return "".join(path.read_text(errors="replace") for path in (self._stdout, self._stderr))

    def logs(self, **fields):
        """The JSON lines on stdout so far that have these fields."""
        whole_lines = self._stdout.read_bytes().split(b"\n")[:-1]
        lines = [json.loads(line) for line in whole_lines if line.startswith(b"{")]
        return [line for line in lines if fields.items() <= line.items()]

    def wait_for_log(self, **fields):
        return wait_for(lambda: self.logs(**fields))[-1]

    def _is_ready(self):
        assert self.process.poll() is None, f"the gateway exited with {self.process.returncode}"
        try:
            return self.http.get("/ready").status_code == 200
        except httpx.TransportError:
            return False

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        for client in ("http", "openai"):
            if client in vars(self):
                vars(self).pop(client).close()
        self.kill()
