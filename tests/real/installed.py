"""Finds what `tests/real/servers/install` put in `.servers/`, and runs it."""

import contextlib
import os
import signal
import subprocess
import time
from pathlib import Path

import httpx
import pytest

SERVERS = Path(__file__).parents[2] / ".servers"


def installed(name):
    path = SERVERS / name
    if not path.exists():
        pytest.skip(f"{path} is missing; `scripts/test --real` installs it")
    return path


@contextlib.contextmanager
def serving(command, ready_url, log, env=None, cwd=None, patience=150):
    """Runs a server from the moment that `ready_url` answers 200; then ends it and its children."""
    with log.open("wb") as output:
        process = subprocess.Popen(
            [str(word) for word in command],
            stdout=output,
            stderr=output,
            env=env,
            cwd=cwd,
            start_new_session=True,
        )
    try:
        deadline = time.monotonic() + patience
        while not _answers(ready_url):
            if process.poll() is not None or time.monotonic() > deadline:
                pytest.fail(f"{command[0]} did not start:\n{log.read_text(errors='replace')}")
            time.sleep(0.05)
        yield process
    finally:
        # Asked nicely first, since Triton removes its shared memory on the way out.
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(15)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _answers(url):
    try:
        return httpx.get(url, trust_env=False).status_code == 200
    except httpx.TransportError:
        return False
