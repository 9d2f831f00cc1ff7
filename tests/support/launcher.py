"""Runs `python -m MODULE` as a fork of a process that has done the imports already.

Importing is most of what a gateway's start costs, and the tests start hundreds. The fork is a
process like any other: it has its own session, folder, environment, output and exit status.
"""

import atexit
import functools
import gc
import importlib
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).parents[2]
# Libraries read these as they are imported, so they are the same for every fork.
ENV = {"PYTHONPATH": str(ROOT), "HF_HUB_OFFLINE": "1"}
_PRELOADED = (
    *("gateway.cli", "httpcore", "httpx", "redis.asyncio", "tokenizers", "uvloop"),
    *("tests.support.replicas", "tests.support.stories"),
)
_lock = threading.Lock()


class Fork:
    """The part of `subprocess.Popen` that the tests use. The three streams are open files.

    `constants` maps dotted names to values that the fork has in their place, to shorten waits.
    """

    def __init__(self, module, *arguments, stdin, stdout, stderr, cwd=ROOT, constants=()):
        self.args = [module, *map(str, arguments)]
        self.returncode = None
        order = {"run": self.args, "cwd": str(cwd), "env": os.environ | ENV}
        order["constants"] = dict(constants)
        with _lock:
            self.pid = _exchange(order, [stream.fileno() for stream in (stdin, stdout, stderr)])

    def poll(self):
        with _lock:
            if self.returncode is None:
                self.returncode = _exchange({"poll": self.pid})
        return self.returncode

    def wait(self, timeout=None):
        began = time.monotonic()
        while self.poll() is None:
            if timeout is not None and time.monotonic() - began > timeout:
                raise subprocess.TimeoutExpired(self.args, timeout)
            time.sleep(0.005)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _exchange(order, descriptors=()):
    channel, answers = _launcher()
    socket.send_fds(channel, [b"."], descriptors)
    channel.sendall(json.dumps(order).encode() + b"\n")
    answer = answers.readline()
    assert answer, "the launcher has ended; does `import gateway.cli` fail?"
    return json.loads(answer)


@functools.cache
def _launcher():
    ours, theirs = socket.socketpair()
    with theirs:
        command = [sys.executable, "-m", __spec__.name]
        process = subprocess.Popen(command, stdin=theirs, cwd=ROOT, env=os.environ | ENV)

    @atexit.register
    def end():
        ours.shutdown(socket.SHUT_WR)
        process.wait()

    return ours, ours.makefile("rb")


def _serve():
    """Take orders until the tests end. Only a fork returns, with the command that it is to run."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for pytest, which then tidies up.
    for module in _PRELOADED:
        importlib.import_module(module)
    gc.freeze()
    with socket.socket(fileno=os.dup(0)) as channel, channel.makefile("rb") as orders:
        while (message := socket.recv_fds(channel, 1, 3))[0]:
            order, descriptors = json.loads(orders.readline()), message[1]
            if "poll" in order:
                ended, status = os.waitpid(order["poll"], os.WNOHANG)
                answer = os.waitstatus_to_exitcode(status) if ended else None
            elif (answer := _fork(order, descriptors)) == 0:
                return order["run"]
            channel.sendall(json.dumps(answer).encode() + b"\n")
    sys.exit()


def _fork(order, descriptors):
    pid = os.fork()
    if pid == 0:
        os.setsid()
        os.chdir(order["cwd"])
        os.environ.clear()
        os.environ.update(order["env"])
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for number, descriptor in enumerate(descriptors):
            os.dup2(descriptor, number)
        for name, value in order["constants"].items():
            mock.patch(name, value).start()
    for descriptor in descriptors:
        os.close(descriptor)
    return pid


if __name__ == "__main__":
    sys.argv = _serve()
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
