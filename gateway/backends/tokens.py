"""The routes by which vLLM, SGLang and llama.cpp lend their tokenizers."""

from collections.abc import Awaitable, Callable
from typing import Protocol

from gateway.backends.documents import integer, string
from gateway.backends.screening import refusal
from gateway.core.capabilities import Capabilities
from gateway.core.parameters import CONVERSATION, Json
from gateway.core.tokens import Tokenized, Tokenizing

# Posts a body to a path of one replica, and gives the answer.
Post = Callable[[str, Json], Awaitable[Json]]


class TokenRoutes(Protocol):
    """One shape of tokenizer routes. An answer of another shape raises a `WRONG_SHAPE`."""

    counts_media: bool  # Whether it knows how many tokens an image or a recording becomes.

    async def tokenize(self, post: Post, request: Tokenizing) -> Tokenized: ...

    async def detokenize(self, post: Post, ids: list[int]) -> str: ...


class _Vllm:
    counts_media = True

    async def tokenize(self, post: Post, request: Tokenizing) -> Tokenized:
        body = _subject(request)
        # The chat route hands these to the template itself, and this route does not.
        variables: Json = {n: body.pop(n) for n in ("documents", "reasoning_effort") if n in body}
        if "reasoning_effort" in variables:
            variables["enable_thinking"] = variables["reasoning_effort"] != "none"
        if variables:
            body["chat_template_kwargs"] = variables | body.get("chat_template_kwargs", {})
        if body.get("continue_final_message"):
            body.setdefault("add_generation_prompt", False)
        if request.with_strings:
            body["return_token_strs"] = True
        answer = await post("/tokenize", body)
        strings = list(map(string, answer["token_strs"])) if request.with_strings else None
        return Tokenized(_counted_ids(answer), strings)

    async def detokenize(self, post: Post, ids: list[int]) -> str:
        return string((await post("/detokenize", {"tokens": ids}))["prompt"])


class _SGLang:
    counts_media = False

    async def tokenize(self, post: Post, request: Tokenizing) -> Tokenized:
        if request.with_strings:
            raise refusal("return_token_strs", "that takes a `tokenizer`, with sglang")
        return Tokenized(_counted_ids(await post("/v1/tokenize", _subject(request))))

    async def detokenize(self, post: Post, ids: list[int]) -> str:
        answer = await post("/v1/detokenize", {"tokens": ids, "skip_special_tokens": False})
        return string(answer["text"])


class _LlamaCpp:
    counts_media = False

    async def tokenize(self, post: Post, request: Tokenizing) -> Tokenized:
        text = request.subject
        if not isinstance(text, str):
            # It comes without the BOS, which `add_special` puts back.
            text = string((await post("/apply-template", _conversation(text)))["prompt"])
        body = {
            "content": text,
            "add_special": request.add_special_tokens is not False,
            "with_pieces": request.with_strings,
        }
        tokens = (await post("/tokenize", body))["tokens"]
        if not request.with_strings:
            return Tokenized(list(map(integer, tokens)))
        return Tokenized([integer(t["id"]) for t in tokens], [_piece(t["piece"]) for t in tokens])

    async def detokenize(self, post: Post, ids: list[int]) -> str:
        return string((await post("/detokenize", {"tokens": ids}))["content"])


_SHAPES: dict[str, TokenRoutes] = {"vllm": _Vllm(), "sglang": _SGLang(), "llama.cpp": _LlamaCpp()}


def token_routes(capabilities: Capabilities) -> TokenRoutes | None:
    """The routes by which a replica lends its tokenizer, if it does."""
    return _SHAPES.get(capabilities.traits.token_routes or "")


def _conversation(fields: Json) -> Json:
    return {n: value for n, value in fields.items() if n in CONVERSATION and value is not None}


def _subject(request: Tokenizing) -> Json:
    subject = request.subject
    body = {"prompt": subject} if isinstance(subject, str) else _conversation(subject)
    if request.add_special_tokens is None:
        return body
    return body | {"add_special_tokens": request.add_special_tokens}


def _counted_ids(answer: Json) -> list[int]:
    """A server with another kind of `/tokenize` may answer an empty list, but gives no count."""
    if len(answer["tokens"]) != answer["count"]:
        raise ValueError(answer["count"])
    return list(map(integer, answer["tokens"]))


def _piece(piece: str | list[int]) -> str:
    """A piece that is only part of a character comes as its bytes."""
    return piece if isinstance(piece, str) else "".join(f"<0x{byte:02X}>" for byte in piece)
