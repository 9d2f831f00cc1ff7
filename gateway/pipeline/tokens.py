"""Requests to tokenise: with the model's own files, or else by a replica. Nothing is estimated."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Generic, TypeVar

from gateway.backends.documents import WRONG_SHAPE, parse
from gateway.backends.tokens import Post, TokenRoutes, token_routes
from gateway.chat.prompting import Prompter
from gateway.chat.repairs import for_unseen_template
from gateway.config.models import ModelConfig
from gateway.config.schema import Limits
from gateway.core.capabilities import Capabilities
from gateway.core.concurrency import (
    off_loop_if_heavy,
    off_loop_if_large,
)
from gateway.core.errors import InvalidRequest, NoChatTemplate, Outcome, Unsupported
from gateway.core.http import HttpRequest
from gateway.core.large_json import dump
from gateway.core.parameters import Json
from gateway.core.requests import TextRequest, media_parts
from gateway.core.stats import GenerationStats
from gateway.core.tokens import Tokenized, Tokenizing
from gateway.fronts.validation import check_limits
from gateway.models.catalog import Target
from gateway.models.model import Model
from gateway.models.tokenizer import Tokenizer
from gateway.pipeline.lifecycle import Operation
from gateway.pipeline.text import settle
from gateway.upstream.attempt import Attempt
from gateway.upstream.context import RequestContext
from gateway.upstream.planned import PlannedTask, Plans, RouteAbsent

T = TypeVar("T")
_Question = Callable[[TokenRoutes, Post], Awaitable[T]]


class _TokenOperation(Operation):
    """Nothing is generated, so it costs no tokens."""

    def expected_tokens(self, config: ModelConfig) -> int:
        return 0

    async def apply_settings(self, target: Target) -> tuple[str, ...]:
        return ()

    def used_tokens(self) -> None:
        return None


class TokenizeOperation(_TokenOperation):
    """Finds the `tokens` that the model would get for a text request."""

    tokens: Tokenized
    context_length: int | None

    def __init__(self, request: TextRequest, limits: Limits) -> None:
        check_limits(request, limits)
        super().__init__(request.model, request.fields)
        self._request = request

    async def apply_settings(self, target: Target) -> tuple[str, ...]:
        self._request, dropped = settle(self._request, target.model.config)
        return dropped

    async def execute(self, context: RequestContext, stats: GenerationStats) -> None:
        request, fields, model = self._request, self._request.fields, context.target.model
        if request.options.reshapes_history and _has_chat_route(model):
            messages = await off_loop_if_heavy(partial(for_unseen_template, request.messages))
            fields = fields | {"messages": messages}
        tokenizing = Tokenizing(
            fields if request.kind == "chat" else fields["prompt"],
            fields.get("add_special_tokens"),
            bool(fields.get("return_token_strs")),
        )
        self.tokens = await _Tokens(context, stats).tokenize(tokenizing)
        self.context_length = model.context_length(model.capabilities())


class DetokenizeOperation(_TokenOperation):
    """Finds the `text` of some token ids."""

    text: str

    def __init__(self, model: str, ids: list[int]) -> None:
        super().__init__(model, {})
        self._ids = ids

    async def execute(self, context: RequestContext, stats: GenerationStats) -> None:
        self.text = await _Tokens(context, stats).detokenize(self._ids)


class _Tokens:
    """The model's tokenizer: its own if it has one, else a replica's."""

    def __init__(self, context: RequestContext, stats: GenerationStats) -> None:
        self.context, self.stats, self.model = context, stats, context.target.model

    async def tokenize(self, request: Tokenizing) -> Tokenized:
        if isinstance(request.subject, str):
            return await self._tokenize_text(request.subject, request)
        model, fields = self.model, request.subject
        if await off_loop_if_heavy(partial(media_parts, fields["messages"])):
            reason = (
                f"Only a vLLM replica can count the tokens of images or audio, and the model "
                f"'{model.name}' has none."
            )
            return await self._ask_about_chat(request, Unsupported(reason, param="messages"))
        if model.prompter is None or (_has_chat_route(model) and model.tokenizer is None):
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
            return await off_loop_if_large(4 * len(ids), lambda: tokenizer.decode(ids))
        return await _Asking(
            self, lambda to, post: to.detokenize(post, ids), self._needs()
        ).answer()

    def _rendered(
        self, prompter: Prompter, fields: Json, request: Tokenizing
    ) -> tuple[str, Tokenizing]:
        prompt = prompter.prompt(fields)
        special = request.add_special_tokens
        if special is None:
            # Most chat routes add nothing to what the template has written.
            as_written = any(
                "chat" in capabilities.apis and not capabilities.traits.chat_adds_special_tokens
                for capabilities in self.model.capabilities()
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
        has_media = bool(await off_loop_if_heavy(partial(media_parts, request.subject["messages"])))

        def suits(capabilities: Capabilities, routes: TokenRoutes) -> bool:
            return "chat" in capabilities.apis and (routes.counts_media or not has_media)

        asking = _Asking(self, lambda to, post: to.tokenize(post, request), otherwise, suits)
        return await asking.answer()

    def _needs(self, also: str = "") -> Unsupported:
        return Unsupported(
            f"The model '{self.model.name}' needs {also}a tokenizer for this, and no replica lends "
            "its own. In the config, set its `tokenizer` to a Hugging Face id, or to a folder "
            "with a tokenizer.json.",
            param="model",
        )


class _Asking(PlannedTask[TokenRoutes], Generic[T]):
    """A question for a replica's tokenizer. Raises `otherwise` if no replica lends one."""

    def __init__(
        self,
        tokens: _Tokens,
        question: _Question[T],
        otherwise: InvalidRequest,
        suits: Callable[[Capabilities, TokenRoutes], bool] = lambda *_: True,
    ) -> None:
        def routes_of(capabilities: Capabilities) -> TokenRoutes:
            routes = token_routes(capabilities)
            if routes is None or not suits(capabilities, routes):
                raise otherwise
            return routes

        super().__init__(tokens.context, tokens.stats, Plans(routes_of))
        self._question, self._otherwise = question, otherwise

    async def answer(self) -> T:
        try:
            await self.perform()
        except (RouteAbsent, NoChatTemplate):
            raise self._otherwise from None
        return self._answer

    async def carry_out(self, attempt: Attempt, plan: TokenRoutes) -> None:
        capabilities = attempt.lease.replica.capabilities
        assert capabilities

        async def post(path: str, body: Json) -> Json:
            named = {"model": capabilities.name_for(self.context.target.adapter), **body}
            data = await off_loop_if_heavy(partial(dump, named))
            return parse(bytes((await self.ask(attempt, HttpRequest("POST", path, data))).body))

        try:
            self._answer = await self._question(plan, post)
        except WRONG_SHAPE:
            raise self.absent("token routes of a known shape") from None
        # A replica that tokenises has not shown that it can generate.
        attempt.lease.release(Outcome.NEUTRAL)


def _encode(tokenizer: Tokenizer, text: str, request: Tokenizing) -> Tokenized:
    ids = tokenizer.encode(text, request.add_special_tokens is not False)
    return Tokenized(ids, tokenizer.token_strings(ids) if request.with_strings else None)


def _has_chat_route(model: Model) -> bool:
    return any("chat" in capabilities.apis for capabilities in model.capabilities())
