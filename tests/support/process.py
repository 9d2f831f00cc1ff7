"""A real gateway process on a free loopback port."""

import contextlib
import functools
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx

from tests.support.launcher import ENV, ROOT, Fork
from tests.support.ports import free_port, release_port

__all__ = ["PATIENCE", "ROOT", "Gateway", "run_command", "wait_for"]

PATIENCE = 60


def wait_for(condition, timeout=30):
    """Wait until `condition()` gives something true, and return that."""
    began = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - began
        assert waited < timeout, "the condition never came true"
        time.sleep(min(0.005 + waited / 4, 0.05))  # Asking often takes CPU from what is awaited.
    return result


def run_command(folder, *arguments, env=None):
    """Run `gateway` with these arguments in a folder, and return a `CompletedProcess`."""
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        process = _start(arguments, folder, stdout, stderr, env)
        try:
            status = process.wait(2 * PATIENCE)
        finally:
            process.kill()
        stdout.seek(0)
        stderr.seek(0)
        return subprocess.CompletedProcess(arguments, status, stdout.read(), stderr.read())


def _start(arguments, folder, stdout, stderr, env, constants=()):
    with Path(os.devnull).open() as stdin:
        common = {"stdin": stdin, "stdout": stdout, "stderr": stderr, "cwd": folder}
        if env is None:
            return Fork("gateway", *arguments, **common, constants=constants)
        command = [sys.executable, "-m", "gateway", *map(str, arguments)]
        return subprocess.Popen(
            command, env=os.environ | ENV | env, start_new_session=True, **common
        )


class Gateway:
    """`with Gateway(folder, config) as gateway:` runs `gateway serve` at `gateway.url`.

    `config` is a dict, YAML text, or None for no file. `arguments` go on the command line.
    It is a `Fork`, with that class's `constants`. With `env`, even an empty one, it is a new
    interpreter instead.
    """

    def __init__(self, folder, config, *arguments, env=None, constants=()):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.config_path = self.folder / "config.yaml"
        self.process = None
        self._stdout = self.folder / f"gateway-{self.port}.out"
        self._stderr = self.folder / f"gateway-{self.port}.err"
        self._arguments = ["--port", str(self.port), *map(str, arguments)]
        self._env, self._constants = env, constants
        if config is not None:
            self.write_config(config)
            self._arguments += ["--config", str(self.config_path)]

    @functools.cached_property
    def http(self):
        # There is no TLS to verify, and loading the certificates is slow.
        return httpx.Client(base_url=self.url, timeout=PATIENCE, trust_env=False, verify=False)

    @functools.cached_property
    def openai(self):
        import openai  # It takes a second, which most test files need not pay.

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
            arguments = ["serve", *self._arguments]
            self.process = _start(
                arguments, self.folder, stdout, stderr, self._env, self._constants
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
        self.process.kill()  # A new fork may not lead its group yet.
        self.process.wait()

    @property
    def output(self):
        """All that it has written, to stdout and then to stderr."""
        return "".join(path.read_text(errors="replace") for path in (self._stdout, self._stderr))

    def logs(self, **fields):
        """The JSON lines on stdout so far that have these fields."""
        return list(self.each_log(**fields))

    def each_log(self, **fields):
        with self._stdout.open("rb") as output:
            for text in output:
                if not text.endswith(b"\n"):
                    return  # It is still being written.
                if text.startswith(b"{") and fields.items() <= (line := json.loads(text)).items():
                    yield line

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
        release_port(self.port)
