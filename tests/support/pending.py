"""A request that has been sent, whose answer a test reads when it likes, or never."""

import http.client
import json
import uuid

import httpx

from tests.support.answers import Answer, question
from tests.support.process import PATIENCE


def connect(gateway):
    return http.client.HTTPConnection("127.0.0.1", gateway.port, timeout=PATIENCE)


class Pending:
    def __init__(self, connection, path, body, front="chat", headers=None):
        self.id = uuid.uuid4().hex
        self.received = bytearray()
        self._connection, self._front, self._response = connection, front, None
        headers = {"content-type": "application/json", "x-request-id": self.id, **(headers or {})}
        connection.request("POST", path, json.dumps(body).encode(), headers)

    @property
    def response(self):
        """Waits for the status and the headers."""
        self._response = self._response or self._connection.getresponse()
        return self._response

    def read_some(self):
        """False at the end of the body."""
        data = self.response.read1(2**16)
        self.received += data
        return bool(data)

    def read_until(self, marker, times=1):
        while self.received.count(marker.encode()) < times:
            assert self.read_some(), f"no {marker!r} in {self.received}"
        return self

    def read_all(self):
        self.received += self.response.read()
        content = bytes(self.received)
        return httpx.Response(
            self.response.status, headers=self.response.getheaders(), content=content
        )

    def answer(self):
        try:
            return Answer(self.read_all(), self._front)
        finally:
            self.leave()

    def leave(self):
        self._connection.close()


def send(gateway, model, stream=False, prompt="Hi", front="chat", headers=None, **options):
    path, body = question(front, model, stream, prompt, **options)
    return Pending(connect(gateway), path, body, front, headers)
