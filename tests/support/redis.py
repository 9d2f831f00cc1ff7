"""A real redis-server on a free loopback port, to stop, kill and freeze."""

import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.support.ports import free_port, release_port


class RedisServer:
    """`with RedisServer() as server:` runs one at `server.url`.

    `settings` are lines of redis.conf. `tls` is the paths of a certificate, its key and its CA.
    """

    def __init__(self, *settings, password=None, tls=None, sentinel=False):
        self.port = free_port()
        self._settings = settings
        self._password = password
        self._tls = tls
        self._sentinel = sentinel
        self._process = None
        self._folder = Path(tempfile.mkdtemp(prefix="redis-"))

    @property
    def url(self):
        credentials = f":{self._password}@" if self._password else ""
        return f"{'rediss' if self._tls else 'redis'}://{credentials}127.0.0.1:{self.port}"

    def client(self):
        """A synchronous client, to look at what is stored or to damage it."""
        tls = {"ssl_ca_certs": str(self._tls[2])} if self._tls else {}
        return redis.Redis.from_url(self.url, socket_timeout=5, retry=Retry(NoBackoff(), 0), **tls)

    def start(self):
        """Start it empty, always on the same port, and wait until it answers."""
        program = shutil.which("redis-server")
        if program is None:
            raise RuntimeError("These tests need redis-server on the PATH.")
        config, log = self._folder / "redis.conf", self._folder / "log"
        config.write_text("\n".join(self._config()) + "\n")
        command = [program, config, *(["--sentinel"] if self._sentinel else [])]
        with log.open("w") as output:
            self._process = subprocess.Popen(
                command, cwd=self._folder, stdout=output, stderr=subprocess.STDOUT
            )
        deadline = time.monotonic() + 30
        while not self._answers():
            if self._process.poll() is not None or time.monotonic() > deadline:
                self.kill()
                raise RuntimeError(f"redis-server did not start:\n{log.read_text()}")
            time.sleep(0.01)

    def stop(self):
        """Shut it down in good order."""
        self.thaw()
        self._process.terminate()
        self._process.wait()

    def kill(self):
        self._process.kill()
        self._process.wait()

    def restart(self):
        self.kill()
        self.start()

    def freeze(self):
        """Connections stay open and new ones are accepted, but nothing is answered."""
        self._process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
        shutil.rmtree(self._folder, ignore_errors=True)
        release_port(self.port)

    def _config(self):
        yield "bind 127.0.0.1"
        if self._tls:
            certificate, key, authority = self._tls
            yield from ("port 0", f"tls-port {self.port}", "tls-auth-clients no")
            yield f'tls-cert-file "{certificate}"'
            yield f'tls-key-file "{key}"'
            yield f'tls-ca-cert-file "{authority}"'
        else:
            yield f"port {self.port}"
        if self._password:
            yield f'requirepass "{self._password}"'
        if not self._sentinel:
            yield 'save ""'
        yield from self._settings

    def _answers(self):
        try:
            with self.client() as client:
                return client.ping()
        except redis.RedisError:
            return False
