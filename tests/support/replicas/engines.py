"""The OpenAI servers of the table of engines, each with its quirks."""

import asyncio
from urllib.parse import parse_qs

from tests.support.replicas.openai import Generic, chatml, last_assistant_text
from tests.support.replicas.replica import Replica, tokenize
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
        counters=False,
        **rest,
    ):
        super().__init__(model, context=context, **rest)
        self.has_template, self.adapters = has_template, list(adapters)
        self.route("GET", "/version", lambda _: {"version": version})
        self.route("POST", "/tokenize", self._tokenize)
        if counters:
            self.route("GET", "/metrics", self._metrics)

    def prefill(self, body):
        """Its template trims the message, as Llama 3's does."""
        text = last_assistant_text(body) if body.get("continue_final_message") else None
        return text and text.rstrip()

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
        if body.get("continue_final_message") and body.get("add_generation_prompt"):
            return self.refusal(400, "Cannot set both continue_final_message and the other.")
        if body.get("stream_options") and not body.get("stream"):
            return self.refusal(400, "Stream options can only be defined when `stream=True`.")
        if (limit := body.get("max_tokens") or 0) > self.context:
            message = f"max_tokens={limit} cannot be greater than max_model_len={self.context}."
            return self.refusal(400, message)
        return super().objection(request, chat)

    def ending(self, run):
        return super().ending(run) | {"stop_reason": run.matched, "token_ids": None}

    def _metrics(self, request):
        page = f'vllm:generation_tokens_total{{model_name="{self.model}"}} {self.generated}\n'
        return Response(200, page.encode(), "text/plain")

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
        if any("type" not in tool for tool in request.json.get("tools") or ()):
            return self.refusal(500, "Failed to parse tools: Missing tool type")
        return None

    def logprobs(self, pieces, chat):
        return super().logprobs(pieces, chat=True)

    def wants_logprobs(self, body):
        return bool(body.get("logprobs"))

    def prefill(self, body):
        return last_assistant_text(body)

    def repeated(self, request, chat, runs, index):
        """A last assistant message is continued. A stream repeats it only on request."""
        body = request.json
        last = body["messages"][-1] if chat else {}
        repeats = last.get("role") == "assistant" and (body.get("echo") or not body.get("stream"))
        return last["content"] if repeats else ""

    def wants_usage(self, body, chat):
        return not chat or super().wants_usage(body, chat)

    def _tokenize(self, request):
        body = request.json
        return {"tokens": self.as_seen(body.get("content", ""), body.get("add_special", False))}


class LlamaCppRouter(LlamaCpp):
    """It loads whichever model a request names, on any route, unless told `autoload=false`."""

    def __init__(self, *models, **settings):
        super().__init__(models[0], **settings)
        self.models, self.loaded = models, set()

    def listing(self):
        [entry] = super().listing()
        unloaded = {"owned_by": self.owner, "status": {"value": "unloaded"}}
        loaded = entry | {"status": {"value": "loaded"}}
        return [
            (loaded if name in self.loaded else unloaded) | {"id": name} for name in self.models
        ]

    async def handle(self, request):
        query = parse_qs(request.target.partition("?")[2])
        name = request.json.get("model") if request.body else query.get("model", [None])[0]
        if name is None and request.path == "/props":
            return Response(200, {"role": "router"})
        if name is None and request.path not in ("/health", "/v1/models"):
            return self.refusal(400, "model name is missing from the request")
        if name and name not in self.loaded and query.get("autoload") == ["false"]:
            return self.refusal(400, "model is not loaded")
        self.loaded |= {name} - {None}
        return await super().handle(request)


class Ollama(Generic):
    """A model's namespace is its owner. Any completion that names it loads it."""

    completion_limit = None
    reasoning_field = "reasoning"
    heeds_echo = False
    heeds_n = False

    def __init__(self, model="smol", *, thinks=False, load_time=0, num_ctx=None, **settings):
        super().__init__(model if ":" in model else f"{model}:latest", **settings)
        self.owner = ["library", *model.split("/")][-2]
        self.thinks, self.load_time, self.loaded = thinks, load_time, set()
        self.num_ctx = num_ctx
        self.route("GET", "/health", self.not_found)
        self.route("GET", "/api/version", lambda _: {"version": "0.24.0"})
        self.route("POST", "/api/show", self._show)

    def _show(self, _):
        parameters = f"num_ctx    {self.num_ctx}" if self.num_ctx else ""
        return {"capabilities": ["thinking"] * self.thinks, "parameters": parameters}

    async def handle(self, request):
        if request.path.endswith("/completions") and "model" in request.json and not self.loaded:
            await asyncio.sleep(self.load_time)
            self.loaded.add(self.model)
        return await super().handle(request)

    def limit(self, body, chat):
        return body.get("max_tokens") or None

    def not_found(self, request):
        return Response(404, b"404 page not found", "text/plain")

    def error(self, status, message):
        return {"error": {"message": message, "type": "api_error", "param": None, "code": None}}

    def prompts(self, body, chat):
        """The completions route applies the chat template too. What does not fit is cut off."""
        messages = body["messages"] if chat else [{"role": "user", "content": body["prompt"]}]
        return [tokenize(chatml(messages))[: self.num_ctx]]

    def objection(self, request, chat):
        name = request.json["model"]
        if self.model not in (name, f"{name}:latest"):
            return self.refusal(404, f"model '{name}' not found")
        if not chat and not isinstance(request.json["prompt"], str):
            return self.refusal(400, "json: cannot unmarshal array into a field of type string")
        effort = request.json.get("reasoning_effort", "none")
        if effort not in ("none", "low", "medium", "high", "max"):
            return self.refusal(400, f"invalid reasoning value: '{effort}'")
        if effort != "none" and not self.thinks:
            return self.refusal(400, f'"{self.model}" does not support thinking')
        return None


class SGLang(Generic):
    """It answers for any model name. Each request notes the `adapter` that it got."""

    owner = "sglang"

    def __init__(self, model="smol", *, context=8192, adapters=(), reserved=0, **settings):
        super().__init__(model, context=context, **settings)
        self.adapters, self.reserved = adapters, reserved
        self.route("GET", "/health", self._generate_for_health)
        self.route("GET", "/ready", lambda _: Response(200 if self.healthy else 503))

    def listing(self):
        [entry] = super().listing()
        adapters = (entry | {"id": name, "parent": self.model} for name in self.adapters)
        return [entry | {"max_model_len": self.context}, *adapters]

    def error(self, status, message):
        return {"object": "error", **super().error(status, message)["error"]}

    def objection(self, request, chat):
        body = request.json
        request.adapter = body["model"].partition(":")[2] or body.get("lora_path")
        if any(body.get(name, 0) is None for name in ("max_tokens", "n", "presence_penalty")):
            return self.refusal(400, "Input should be a valid number")
        if body.get("top_k") == 0:
            return self.refusal(400, "top_k must be -1 (disable) or at least 1, got 0.")
        if (
            max(map(len, request.prompts)) + self.reserved + body.get("max_tokens", 0)
            > self.context
        ):
            message = "Requested token count exceeds the model's maximum context length"
            return self.refusal(400, message)
        return None

    def ending(self, run):
        return super().ending(run) | {"matched_stop": run.matched}

    def prefill(self, body):
        return last_assistant_text(body) if body.get("continue_final_message") else None

    def _generate_for_health(self, request):
        self.record(request)
        return Response()


class Tgi(Generic):
    """It owns its model by name, keeps a stop string, and refuses a stream under status 200."""

    completion_limit = None
    heeds_echo = heeds_n = False
    keeps_stop = True

    def __init__(self, model="org/smol", *, context=8192, **settings):
        super().__init__(model, context=context, **settings)
        self.owner = model
        self.route("GET", "/info", lambda _: {"model_id": model, "max_total_tokens": context})

    def prefill(self, body):
        text = last_assistant_text(body)
        return text and text.rstrip()

    def error(self, status, message):
        return {"error": message, "error_type": "validation"}

    async def fail(self, request, failure):
        if not request.json.get("stream"):
            return await super().fail(request, failure)
        await request.event({"error": {"message": failure.message, "http_status_code": 422}})
        return await self._close(request)

    def objection(self, request, chat):
        body = request.json
        stop = body.get("stop") or []
        if isinstance(stop, str) or "value" not in body.get("response_format", {"value": 0}):
            return self.refusal(422, "Failed to deserialize the JSON body into the target type")
        if body.get("top_p") == 1 or len(stop) > 4:
            return self.refusal(422, "Input validation error: `top_p` or `stop`")
        return None


class _Strict(Generic):
    """It refuses a field that it does not know."""

    takes = frozenset(
        {
            *("model", "messages", "prompt", "max_tokens", "n", "stop", "seed", "user", "echo"),
            *("temperature", "top_p", "stream", "stream_options", "tools", "tool_choice"),
        }
    )

    def objection(self, request, chat):
        extra = sorted(request.json.keys() - self.takes)
        return Response(422, {"detail": [{"loc": ["body", *extra]}]}) if extra else None


class TrtllmServe(_Strict):
    """It answers 400 to every exception, its engine's too."""

    owner = "tensorrt_llm"
    completion_limit = None
    heeds_bos_switch = True
    takes = _Strict.takes | {
        *("add_special_tokens", "stop_token_ids", "top_k", "chat_template_kwargs"),
        *("skip_special_tokens", "spaces_between_special_tokens", "response_format"),
    }

    def refusal(self, status, message):
        return Response(400, {"object": "error", "message": message, "code": 400})


class TritonOpenAI(_Strict):
    """NVIDIA's OpenAI frontend: 16 tokens by default on both routes, and any end is a `stop`."""

    owner = "Triton Inference Server"
    heeds_n = False
    takes = _Strict.takes | {"max_completion_tokens"}

    def __init__(self, model="smol", **settings):
        super().__init__(model, **settings)
        self.route("GET", "/health", self.not_found)
        self.route("GET", "/health/ready", lambda _: Response(200 if self.healthy else 503))

    def limit(self, body, chat):
        return super().limit(body, chat) or 16

    def ending(self, run):
        return {"finish_reason": "stop"}


class Tei(Replica):
    """Text Embeddings Inference. It has no model list, and takes four inputs at a time."""

    def __init__(self, model="smol", **settings):
        super().__init__(model, **settings)
        labels = {"classifier": {"id2label": {"1": "long", "0": "short"}}}
        info = {"model_id": model, "model_type": labels, "max_client_batch_size": 4}
        self.route("GET", "/info", lambda _: info)
        self.route("POST", "/v1/embeddings", lambda r: self._batch(r, "input", self._embed))
        self.route("POST", "/rerank", lambda r: self._batch(r, "texts", self._rank))
        self.route("POST", "/predict", lambda r: self._batch(r, "inputs", self._predict))

    def _batch(self, request, name, answer):
        self.record(request)
        if len(request.json.get(name, ())) not in range(1, 5):
            return Response(422, {"error": f"`{name}` is missing or too long"})
        return Response(200, answer(request.json[name]))

    def _embed(self, texts):
        return {"data": [{"index": n, "embedding": [len(t), 0.5]} for n, t in enumerate(texts)]}

    def _rank(self, texts):
        return [{"index": n, "score": len(text) / 100} for n, text in enumerate(texts)][::-1]

    def _predict(self, inputs):
        orders = (("long", "short") if len(text) > 3 else ("short", "long") for [text] in inputs)
        return [[{"label": a, "score": 0.75}, {"label": b, "score": 0.25}] for a, b in orders]
