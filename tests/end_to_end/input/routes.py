"""A small valid request for each route, a replica that serves them, and a capped gateway."""

import resource

from tests.support.asking import HI
from tests.support.replicas import Vllm
from tests.support.replicas.pooling import vector

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES, COUNT = "/v1/responses", "/v1/messages", "/v1/messages/count_tokens"
GENERATE, SPEECH = "/v2/models/{model}/generate", "/v1/audio/speech"

TEXT = {
    CHAT: {"messages": HI},
    COMPLETIONS: {"prompt": "hi"},
    RESPONSES: {"input": "hi"},
    MESSAGES: {"messages": HI, "max_tokens": 9},
    GENERATE: {"text_input": "hi"},
}
BODIES = TEXT | {
    "/v1/embeddings": {"input": "hi"},
    "/classify": {"input": "hi"},
    "/pooling": {"input": "hi"},
    "/score": {"text_1": "hi", "text_2": "ho"},
    "/rerank": {"query": "hi", "documents": ["ho"]},
    "/tokenize": {"messages": HI},
    "/detokenize": {"tokens": [104]},
    COUNT: {"messages": HI},
    SPEECH: {"input": "hi", "voice": "a"},
}


def request(route, model="m", stream=False, **fields):
    """The path and the body."""
    if route == GENERATE:
        return route.format(model=model) + "_stream" * stream, BODIES[route] | fields
    streaming = {"stream": True} if stream else {}
    return route, {"model": model, **BODIES[route], **streaming, **fields}


def send(gateway, route, model="m", stream=False, headers=None, **fields):
    path, body = request(route, model, stream, **fields)
    return gateway.http.post(path, json=body, headers=headers)


def message(response):
    error = response.json()["error"]
    return error if isinstance(error, str) else error["message"]


class Omnivore(Vllm):
    """Every route follows the script. Only text, embeddings and speech have answers of its own."""

    def __init__(self, **settings):
        super().__init__(**settings)
        self.route("POST", "/(?:classify|pooling|score|rerank|(?:de)?tokenize)", self._obey)
        self.route("POST", "/v1/(?:embeddings|audio/speech)", self._obey)

    async def _obey(self, request):
        await self.obey(request)
        if request.head_sent:
            return request.end()
        return {"data": [{"index": 0, "embedding": vector("hi")}]}


def capped(gateway):
    """Running away with memory or processor time ends in an error or a death, on Linux."""
    if hasattr(resource, "prlimit"):
        resource.prlimit(gateway.process.pid, resource.RLIMIT_DATA, (2**30, 2**30))
        resource.prlimit(gateway.process.pid, resource.RLIMIT_CPU, (60, 60))
    yield gateway
    assert gateway.http.get("/ready").status_code == 200
    assert "Traceback" not in gateway.output
