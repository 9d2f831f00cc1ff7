"""A replica that tells stories in a process of its own, to kill, freeze and hang."""

import json
import signal
import socket
import sys

import tests.support.replicas as replicas
from tests.support.launcher import Fork
from tests.support.stories import storyteller


class ReplicaProcess:
    """`with ReplicaProcess(Vllm) as replica:`. Its port stays the same over restarts."""

    def __init__(self, kind, teller="smol", snags=False, **settings):
        self._address = replicas.Server()
        self.url = self._address.url
        self._arguments = [kind.__name__, str(self._address.port), teller, "snags" * snags]
        self._arguments.append(json.dumps(settings))
        self._process = None

    def start(self):
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self._channel = ours.makefile("rwb")
            streams = {"stdin": theirs, "stdout": theirs, "stderr": sys.__stderr__}
            self._process = Fork(__spec__.name, *self._arguments, **streams)
        assert self._channel.readline(), "the replica did not start"
        return self

    @property
    def in_flight(self):
        return self._order("count")

    def hang(self):
        """It goes on answering probes, but makes no token."""
        self._order("hang")

    def unhang(self):
        self._order("unhang")

    def kill(self):
        self._process.kill()
        self._process.wait()
        self._channel.close()

    def crash(self):
        """Kill it without waiting, so that several can die at once. `restart` must follow."""
        self._process.kill()

    def restart(self):
        self.kill()
        self.start()

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)

    def _order(self, word):
        self._channel.write(f"{word}\n".encode())
        self._channel.flush()
        return int(self._channel.readline())

    def __enter__(self):
        return self.start()

    def __exit__(self, *error):
        self.kill()
        self._address.__exit__(*error)


def _serve(kind, port, teller, snags, settings):
    """It ends with its standard input, so it never outlives its parent."""
    replica = getattr(replicas, kind)(port=int(port), **json.loads(settings))
    replica.always(storyteller(teller, bool(snags)))  # First: a request may come at once.
    with replica:
        print("listening", flush=True)
        for line in sys.stdin:
            replica.hung = {"hang": True, "unhang": False}.get(line.strip(), replica.hung)
            print(replica.in_flight, flush=True)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
