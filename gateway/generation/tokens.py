"""Tokenises with the model's own files, or else asks a replica. Nothing is estimated."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Generic, TypeVar

import orjson

from gateway.backends.documents import WRONG_SHAPE, parse
from gateway.backends.tokens import TOKEN_ROUTES, Post, TokenRoutes
from gateway.chat.prompting import Prompter
from gateway.chat.tokenizer import Tokenizer
from gateway.core.capabilities import Capabilities
from gateway.core.errors import InvalidRequest, NoChatTemplate, Outcome, Unsupported
from gateway.core.http import HttpRequest
from gateway.core.parameters import Json
from gateway.core.record import Record
from gateway.core.tokens import Tokenized, Tokenizing
from gateway.generation.concurrency import off_loop_if_large
from gateway.generation.errand import ByKind, Errand, RouteAbsent
from gateway.generation.model import Model
from gateway.routing.pool import Lease

T = TypeVar("T")
_Question = Callable[[TokenRoutes, Post], Awaitable[T]]

_WRITTEN_PARTS = ("text", "input_text", "output_text", "refusal", "thinking")


class Tokens:
    def __init__(self, model: Model, adapter: str | None, size: int, record: Record) -> None:
        self.model, self.adapter, self.record = model, adapter, record
        self._size = size

    async def tokenize(self, request: Tokenizing) -> Tokenized:
        if isinstance(request.subject, str):
            return await self._tokenize_text(request.subject, request)
        model, fields = self.model, request.subject
        if _has_media(fields):
            reason = (
                f"Only a vLLM replica can count the tokens of images or audio, and the model "
                f"'{model.name}' has none."
            )
            return await self._ask_about_chat(request, Unsupported(reason, param="messages"))
        has_chat_route = any("chat" in known.apis for known in model.capabilities())
        if model.prompter is None or (has_chat_route and model.tokenizer is None):
            return await self._ask_about_chat(request, self._needs("a chat template and "))
        try:
            text, request = await model.render_in_thread(
                partial(self._rendered, model.prompter, fields, request)
            )
        except InvalidRequest as error:
            # A chat route may take what our copy of the template does not.
            return await self._ask_about_chat(request, error)
        return await self._tokenize_text(text, request)

    async def detokenize(self, ids: list[int]) -> str:
        if tokenizer := self.model.tokenizer:
            return await off_loop_if_large(self._size, lambda: tokenizer.decode(ids))
        return await _Asking(
            self, lambda to, post: to.detokenize(post, ids), self._needs()
        ).answer()

    def _rendered(
        self, prompter: Prompter, fields: Json, request: Tokenizing
    ) -> tuple[str, Tokenizing]:
        prompt = prompter.prompt(fields)
        special = request.add_special_tokens
        if special is None:
            # Chat routes other than llama.cpp's add nothing to what the template has written.
            as_written = any(
                "chat" in known.apis and known.engine != "llama.cpp"
                for known in self.model.capabilities()
            )
            special = not (prompt.templating.bos or as_written)
        return prompt.text, replace(request, subject=prompt.text, add_special_tokens=special)

    async def _tokenize_text(self, text: str, request: Tokenizing) -> Tokenized:
        if tokenizer := self.model.tokenizer:
            return await off_loop_if_large(len(text), lambda: _encode(tokenizer, text, request))
        asking = _Asking(self, lambda to, post: to.tokenize(post, request), self._needs())
        return await asking.answer()

    async def _ask_about_chat(self, request: Tokenizing, otherwise: InvalidRequest) -> Tokenized:
        assert isinstance(request.subject, dict)
        has_media = _has_media(request.subject)

        def suits(known: Capabilities, routes: TokenRoutes) -> bool:
            return "chat" in known.apis and (routes.counts_media or not has_media)

        asking = _Asking(self, lambda to, post: to.tokenize(post, request), otherwise, suits)
        return await asking.answer()

    def _needs(self, also: str = "") -> Unsupported:
        return Unsupported(
            f"The model '{self.model.name}' needs {also}a tokenizer for this, and no replica lends "
            "its own. In the config, set its `tokenizer` to a Hugging Face id, or to a folder "
            "with a tokenizer.json.",
            param="model",
        )


class _Asking(Errand[TokenRoutes], Generic[T]):
    """Raises `otherwise` if no replica has such routes."""

    def __init__(
        self,
        tokens: Tokens,
        question: _Question[T],
        otherwise: InvalidRequest,
        suits: Callable[[Capabilities, TokenRoutes], bool] = lambda *_: True,
    ) -> None:
        def routes_of(known: Capabilities) -> TokenRoutes:
            routes = TOKEN_ROUTES.get(known.engine)
            if routes is None or not suits(known, routes):
                raise otherwise
            return routes

        super().__init__(tokens.model, tokens.adapter, tokens.record, ByKind(routes_of))
        self._question, self._otherwise = question, otherwise

    async def answer(self) -> T:
        try:
            await self.perform()
        except (RouteAbsent, NoChatTemplate):
            raise self._otherwise from None
        return self._answer

    async def carry_out(self, lease: Lease, plan: TokenRoutes) -> None:
        known = lease.replica.capabilities
        assert known

        async def post(path: str, body: Json) -> Json:
            data = orjson.dumps({"model": self._adapter or known.model, **body})
            return parse(bytes((await self.ask(lease, HttpRequest("POST", path, data))).body))

        try:
            self._answer = await self._question(plan, post)
        except WRONG_SHAPE:
            raise self.absent("token routes of a known shape") from None
        # A replica that tokenises has not shown that it can generate.
        lease.release(Outcome.NEUTRAL)


def _encode(tokenizer: Tokenizer, text: str, request: Tokenizing) -> Tokenized:
    ids = tokenizer.encode(text, request.add_special_tokens is not False)
    return Tokenized(ids, tokenizer.token_strings(ids) if request.with_strings else None)


def _has_media(fields: Json) -> bool:
    return any(
        part["type"] not in _WRITTEN_PARTS
        for message in fields["messages"]
        if isinstance(message.get("content"), list)
        for part in message["content"]
    )
