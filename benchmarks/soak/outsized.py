"""One client whose bodies are outsized. It may be refused, but nobody else may suffer for it."""

import contextlib
import gzip
import http.client
import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor

from benchmarks.soak.judging import Verdict
from benchmarks.soak.site import authorization
from tests.support.answers import user
from tests.support.pending import connect

_PAUSE = (5, 35)
_REFUSALS = (400, 413, 429, 503)
_WORDS = "word " * 6_000_000


def _bodies():
    """For each kind: its path, its body, whether that is compressed, and how many go at once."""

    def encode(**body):
        return json.dumps(body, separators=(",", ":")).encode()

    fields = {f"k{number}": 1 for number in range(900_000)}
    # None fits a replica's context, so each is refused in the end.
    long = {"model": "triton", "messages": [user(_WORDS[:100_000])], "max_tokens": 5}
    return {
        "30 MB for 256 choices": (
            "/v1/completions",
            encode(model="triton", prompt=_WORDS, n=256),
            False,
            1,
        ),
        "200 small bodies that swell to 30 MB": (
            "/v1/chat/completions",
            gzip.compress(encode(model="vllm", messages=[user(_WORDS)])),
            True,
            200,
        ),
        "900,000 messages": (
            "/v1/chat/completions",
            gzip.compress(encode(model="vllm", messages=[user("hi")] * 900_000)),
            True,
            4,
        ),
        "900,000 fields": ("/v1/messages", encode(**long, **fields), False, 1),
    }


class OutsizedClient:
    def __init__(self, site, seed):
        self.results = []  # For each request: its verdict, its kind, and what came back.
        self.done = threading.Event()
        self._site, self._chance = site, random.Random(f"{seed} outsized")
        self._bodies = _bodies()

    def run(self):
        """Send each kind in turn, until `done` is set."""
        turn = 0
        # The first goes at once, or a short run might send none.
        while not self.done.wait(self._chance.uniform(*_PAUSE) if turn else 0):
            kind = list(self._bodies)[turn % len(self._bodies)]
            gateway, count = self._chance.choice(self._site.gateways), self._bodies[kind][-1]
            with ThreadPoolExecutor(count) as threads:
                self.results += threads.map(self._send, [gateway] * count, [kind] * count)
            turn += 1

    def _send(self, gateway, kind):
        path, body, is_compressed, _ = self._bodies[kind]
        headers = authorization("outsized") | (
            {"content-encoding": "gzip"} if is_compressed else {}
        )
        connection = connect(gateway)
        try:
            with contextlib.suppress(ConnectionError):  # It may be refused while it still sends.
                connection.request("POST", path, body, headers)
            response = connection.getresponse()
            verdict = Verdict.REFUSED if response.status in _REFUSALS else Verdict.WRONG
            return verdict, kind, f"{response.status} {response.read()[:300]}"
        except (OSError, http.client.HTTPException) as error:
            return Verdict.FAILED, kind, repr(error)
        finally:
            connection.close()
