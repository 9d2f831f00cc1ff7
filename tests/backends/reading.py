"""Reads a replica's bytes as the gateway does, without the sockets."""

from gateway.backends import BACKENDS
from gateway.config.models import ModelConfig
from gateway.core.backend import BackendRequest
from gateway.core.capabilities import Capabilities
from gateway.core.events import collect
from gateway.core.sse import EventReader

CONFIG = ModelConfig(backends=["http://127.0.0.1:1"])


def backend_for(api, engine, **known):
    return BACKENDS[api](Capabilities(frozenset({api}), engine, "smol", **known), CONFIG, None)


def decoder_for(api, engine, stream, client="completions", **known):
    backend = backend_for(api, engine, decoupled=stream, **known)
    return backend.encode(
        BackendRequest({"prompt": "Say hi: ", "max_tokens": 99}, client, stream)
    ).decoder


def read_stream(decoder, pieces):
    reader = EventReader(2**20)
    events = [e for piece in pieces for data in reader.feed(piece) for e in decoder.decode(data)]
    return collect(events + decoder.finish())


def read_whole(decoder, body):
    return collect(decoder.decode(body) + decoder.finish())
