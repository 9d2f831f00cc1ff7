"""A server with OpenAI's chat and completions routes, and no quirks."""

import itertools

from tests.support.replicas.replica import Replica, Run, tokenize
from tests.support.replicas.script import Call, Think
from tests.support.replicas.server import Response


def chatml(messages):
    """What a replica's own chat route makes of a conversation."""
    turns = (f"<|im_start|>{m['role']}\n{m.get('content') or ''}<|im_end|>\n" for m in messages)
    return "".join(turns) + "<|im_start|>assistant\n"


def last_assistant_text(body):
    last = body["messages"][-1] if body["messages"] else {}
    is_text = last.get("role") == "assistant" and isinstance(last.get("content"), str)
    return last["content"] if is_text else None


class Generic(Replica):
    """`routes` says which of the two it has."""

    owner = "someone"
    completion_limit = 16
    reasoning_field = "reasoning_content"
    heeds_bos_switch = False
    heeds_echo = True
    heeds_n = True
    keeps_stop = False

    def __init__(self, model="smol", *, routes=("chat", "completions"), context=None, **settings):
        super().__init__(model, **settings)
        self.context = context
        self._ids = itertools.count(1)
        self.route("GET", "/v1/models", lambda _: {"object": "list", "data": self.listing()})
        self.route("GET", "/health", lambda _: Response(200 if self.healthy else 503))
        if "chat" in routes:
            self.route("POST", "/v1/chat/completions", lambda r: self._generate(r, chat=True))
        if "completions" in routes:
            self.route("POST", "/v1/completions", lambda r: self._generate(r, chat=False))

    def listing(self):
        return [{"id": self.model, "object": "model", "created": 1, "owned_by": self.owner}]

    def error(self, status, message):
        kind = "BadRequestError" if status < 500 else "InternalServerError"
        return {"error": {"message": message, "type": kind, "param": None, "code": status}}

    async def fail(self, request, failure):
        status = failure.status or 500
        if request.head_sent:
            await request.event({"error": Generic.error(self, status, failure.message)["error"]})
            await self._close(request)
        else:
            request.respond(self.refusal(status, failure.message))

    def objection(self, request, chat):
        """The response with which the server turns a request down, if it does."""
        if self.context and max(map(len, request.prompts)) >= self.context:
            return self.refusal(
                400, f"This model's maximum context length is {self.context} tokens."
            )
        return None

    def prefill(self, body):
        """The text of a last assistant message that the server continues, if it does."""

    def prompts(self, body, chat):
        if chat and (prefill := self.prefill(body)) is not None:
            return [tokenize(chatml(body["messages"][:-1]) + prefill)]
        if chat:
            return [tokenize(chatml(body["messages"]))]
        prompt = body.get("prompt") or [[0]]  # It may have come as embeddings.
        is_one = isinstance(prompt, str) or isinstance(prompt[0], int)
        add = body.get("add_special_tokens", True) or not self.heeds_bos_switch
        return [self.as_seen(one, add) for one in ([prompt] if is_one else prompt)]

    def logprobs(self, pieces, chat):
        if chat:
            entries = [{"token": p, "logprob": -0.5, "bytes": list(p.encode())} for p in pieces]
            return {"content": [entry | {"top_logprobs": [entry]} for entry in entries]}
        return {
            "tokens": pieces,
            "token_logprobs": [-0.5] * len(pieces),
            "top_logprobs": [{piece: -0.5} for piece in pieces],
        }

    def ending(self, run):
        return {"finish_reason": run.reason}

    def wants_usage(self, body, chat):
        return (body.get("stream_options") or {}).get("include_usage")

    async def _generate(self, request, chat):
        body, needed = request.json, "messages" if chat else "prompt"
        if needed not in body and "prompt_embeds" not in body:
            return self.refusal(400, f"'{needed}' is required")
        self.record(request)
        request.prompts = self.prompts(body, chat)
        request.prefill = self.prefill(body) if chat else None
        if objection := self.objection(request, chat):
            return objection
        steps = self.next_script(request)
        n = (self.heeds_n and body.get("n")) or 1
        runs = [self._run(steps, body, chat, p) for p in request.prompts for _ in range(n)]
        kind = "chat.completion" if chat else "text_completion"
        envelope = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{next(self._ids)}",
            "object": f"{kind}.chunk" if chat and body.get("stream") else kind,
            "created": 1_700_000_000,
            "model": body.get("model"),
        }
        if body.get("stream"):
            return await self._stream(request, chat, runs, envelope)
        choices = [await self._whole(request, chat, runs, index) for index in range(len(runs))]
        return envelope | {"choices": choices, "usage": _usage(request, runs)}

    def limit(self, body, chat):
        limit = (chat and body.get("max_completion_tokens")) or body.get("max_tokens")
        return limit or (None if chat else self.completion_limit)

    def wants_logprobs(self, body):
        return body.get("logprobs") is not None and body["logprobs"] is not False

    def _run(self, steps, body, chat, prompt):
        limit = self.limit(body, chat)
        if self.context:
            limit = min(limit or self.context, self.context - len(prompt))
        stop = body.get("stop") or []
        stops = [stop] if isinstance(stop, str) else stop
        keeps_stop = self.keeps_stop or bool(body.get("include_stop_str_in_output"))
        return Run(steps, limit, stops, keeps_stop)

    def repeated(self, request, chat, runs, index):
        """What the answer repeats of the request."""
        if chat or not (self.heeds_echo and request.json.get("echo")):
            return ""
        prompt = request.json["prompt"]
        return prompt if isinstance(prompt, str) else prompt[index * len(prompt) // len(runs)]

    def _logprobs_if_asked(self, request, pieces, chat):
        return self.logprobs(pieces, chat) if self.wants_logprobs(request.json) else None

    async def _whole(self, request, chat, runs, index):
        run = runs[index]
        pieces = [piece async for piece in self.play(request, run)]
        texts = [piece for piece in pieces if isinstance(piece, str)]
        choice = {"index": index, "logprobs": self._logprobs_if_asked(request, texts, chat)}
        text = self.repeated(request, chat, runs, index) + "".join(texts)
        if not chat:
            return choice | {"text": text} | self.ending(run)
        message = {"role": "assistant", "content": text}
        if thoughts := [piece.text for piece in pieces if isinstance(piece, Think)]:
            message[self.reasoning_field] = "".join(thoughts)
        if calls := [piece for piece in pieces if isinstance(piece, Call)]:
            message["content"] = message["content"] or None
            message["tool_calls"] = [_call(c, n, c.arguments) for n, c in enumerate(calls)]
            run.reason = "tool_calls" if run.reason == "stop" else run.reason
        return choice | {"message": message} | self.ending(run)

    async def _stream(self, request, chat, runs, envelope):
        continuous = (request.json.get("stream_options") or {}).get("continuous_usage_stats")
        for index, run in enumerate(runs):
            async for part in self._parts(
                request, chat, run, self.repeated(request, chat, runs, index)
            ):
                choice = {"index": index, "logprobs": None, "finish_reason": None, **part}
                usage = {"usage": _usage(request, runs)} if continuous else {}
                await request.event(envelope | {"choices": [choice]} | usage)
        if self.wants_usage(request.json, chat):
            await request.event(envelope | {"choices": [], "usage": _usage(request, runs)})
        await self._close(request)

    async def _parts(self, request, chat, run, echo):
        calls, opened = 0, not chat
        if echo:
            yield {"delta": {"content": echo}} if chat else {"text": echo}
        async for piece in self.play(request, run, streamed=True):
            if not opened:
                opened = True
                yield {"delta": {"role": "assistant", "content": ""}}
            if isinstance(piece, Think):
                yield {"delta": {self.reasoning_field: piece.text}}
            elif isinstance(piece, Call):
                yield {"delta": {"tool_calls": [{"index": calls, **_call(piece, calls, "")}]}}
                for fragment in (piece.arguments[:3], piece.arguments[3:]):
                    delta = {"index": calls, "function": {"arguments": fragment}}
                    yield {"delta": {"tool_calls": [delta]}}
                calls += 1
            else:
                content = {"delta": {"content": piece}} if chat else {"text": piece}
                yield content | {"logprobs": self._logprobs_if_asked(request, [piece], chat)}
        run.reason = "tool_calls" if calls and run.reason == "stop" else run.reason
        yield ({"delta": {}} if chat else {"text": ""}) | self.ending(run)

    async def _close(self, request):
        await request.event(b"[DONE]")
        request.end()


def _call(call, number, arguments):
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id or f"call_{number}", "type": "function", "function": function}


def _usage(request, runs):
    prompt, completion = sum(map(len, request.prompts)), sum(run.tokens for run in runs)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
    }


class ChatOnly(Generic):
    def __init__(self, model="smol", **settings):
        super().__init__(model, routes=("chat",), **settings)


class CompletionsOnly(Generic):
    def __init__(self, model="smol", **settings):
        super().__init__(model, routes=("completions",), **settings)
