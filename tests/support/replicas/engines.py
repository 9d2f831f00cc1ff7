"""vLLM, llama.cpp, Ollama and SGLang, each with its quirks."""

from tests.support.replicas.openai import Generic, chatml
from tests.support.replicas.replica import tokenize
from tests.support.replicas.server import Response
from tests.support.tokenizer import BOS, CHATML, TURN_END

_NO_TEMPLATE = (
    "As of transformers v4.44, default chat template is no longer allowed, so you must provide "
    "a chat template if the tokenizer does not define one."
)


class Vllm(Generic):
    owner = "vllm"
    reasoning_field = "reasoning"
    heeds_bos_switch = True

    def __init__(
        self,
        model="smol",
        *,
        has_template=True,
        adapters=(),
        version="0.33.0",
        context=8192,
        **rest,
    ):
        super().__init__(model, context=context, **rest)
        self.has_template, self.adapters = has_template, list(adapters)
        self.route("GET", "/version", lambda _: {"version": version})
        self.route("POST", "/tokenize", self._tokenize)

    def listing(self):
        [entry] = super().listing()
        base = entry | {"root": self.model, "parent": None, "max_model_len": self.context}
        adapter = entry | {"parent": self.model, "max_model_len": None}
        return [base, *(adapter | {"id": name, "root": f"/lora/{name}"} for name in self.adapters)]

    def objection(self, request, chat):
        body = request.json
        if body.get("model", self.model) not in (self.model, *self.adapters):
            return self.refusal(404, f"The model `{body['model']}` does not exist.")
        if chat and not self.has_template:
            return self.refusal(400, _NO_TEMPLATE)
        if body.get("stream_options") and not body.get("stream"):
            return self.refusal(400, "Stream options can only be defined when `stream=True`.")
        if (limit := body.get("max_tokens") or 0) > self.context:
            message = f"max_tokens={limit} cannot be greater than max_model_len={self.context}."
            return self.refusal(400, message)
        return super().objection(request, chat)

    def ending(self, run):
        return super().ending(run) | {"stop_reason": run.matched, "token_ids": None}

    def _tokenize(self, request):
        chat = "messages" in request.json
        if chat and not self.has_template:
            return self.refusal(400, _NO_TEMPLATE)
        [tokens] = self.prompts(request.json, chat)
        return {"count": len(tokens), "max_model_len": self.context, "tokens": tokens}


class LlamaCpp(Generic):
    owner = "llamacpp"
    completion_limit = None
    heeds_echo = False

    def __init__(self, model="smol", *, template=CHATML, context=8192, **settings):
        super().__init__(model, context=context, **settings)
        props = {"chat_template": template, "bos_token": BOS, "eos_token": TURN_END}
        self.route("GET", "/props", lambda _: props | {"total_slots": 1})
        self.route("POST", "/tokenize", self._tokenize)

    def listing(self):
        return [entry | {"meta": {"n_ctx": self.context}} for entry in super().listing()]

    def error(self, status, message):
        kind = "invalid_request_error" if status < 500 else "server_error"
        return {"error": {"code": status, "message": message, "type": kind}}

    def not_found(self, request):
        return self.refusal(404, "File Not Found")

    def objection(self, request, chat):
        if (request.json.get("n") or 1) > 1:
            return self.refusal(400, "n_cmpl cannot be greater than the number of slots")
        if (size := max(map(len, request.prompts))) >= self.context:
            message = f"request ({size} tokens) exceeds the available context size"
            return self.refusal(400, message)
        return None

    def logprobs(self, pieces, chat):
        return super().logprobs(pieces, chat=True)

    def wants_usage(self, body, chat):
        return not chat or super().wants_usage(body, chat)

    def _tokenize(self, request):
        body = request.json
        return {"tokens": self.as_seen(body.get("content", ""), body.get("add_special", False))}


class Ollama(Generic):
    owner = "library"
    completion_limit = None
    reasoning_field = "reasoning"
    heeds_echo = False
    heeds_n = False

    def __init__(self, model="smol", **settings):
        super().__init__(f"{model}:latest", **settings)
        self.route("GET", "/health", self.not_found)

    def not_found(self, request):
        return Response(404, b"404 page not found", "text/plain")

    def error(self, status, message):
        return {"error": {"message": message, "type": "api_error", "param": None, "code": None}}

    def prompts(self, body, chat):
        """The completions route applies the chat template too."""
        messages = body["messages"] if chat else [{"role": "user", "content": body["prompt"]}]
        return [tokenize(chatml(messages))]

    def objection(self, request, chat):
        name = request.json["model"]
        if self.model not in (name, f"{name}:latest"):
            return self.refusal(404, f"model '{name}' not found")
        if not chat and not isinstance(request.json["prompt"], str):
            return self.refusal(400, "json: cannot unmarshal array into a field of type string")
        return None


class SGLang(Generic):
    owner = "sglang"

    def __init__(self, model="smol", *, context=8192, **settings):
        super().__init__(model, context=context, **settings)
        self.route("GET", "/health", self._generate_for_health)

    def listing(self):
        return [entry | {"max_model_len": self.context} for entry in super().listing()]

    def error(self, status, message):
        return {"object": "error", **super().error(status, message)["error"]}

    def objection(self, request, chat):
        limit = request.json.get("max_tokens", 0)
        if limit is None and not chat:
            return self.refusal(400, "max_tokens: Input should be a valid integer")
        if max(map(len, request.prompts)) + (limit or 0) > self.context:
            message = "Requested token count exceeds the model's maximum context length"
            return self.refusal(400, message)
        return None

    def ending(self, run):
        return super().ending(run) | {"matched_stop": run.matched}

    def _generate_for_health(self, request):
        self.record(request)
        return Response()
