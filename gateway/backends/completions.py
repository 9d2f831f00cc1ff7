"""OpenAI's completions, as servers speak it."""

import re
from typing import Literal

from gateway.backends.answer_checks import AddedEcho, PromptLogprobs
from gateway.backends.documents import integer, string
from gateway.backends.openai import OpenAIBackend, OpenAIDecoder
from gateway.backends.screening import is_guided, json_schema, refusal
from gateway.core.backend import BackendRequest, EncodedRequest, Templating
from gateway.core.capabilities import Capabilities
from gateway.core.errors import UnreadableAttachment, Unsupported
from gateway.core.events import LOWEST_LOGPROB, Event, Text
from gateway.core.parameters import Json

# The parts of a marker that may each be one special token.
_TOKEN_LIKE = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")


class CompletionsBackend(OpenAIBackend):
    """A replica's completions route, which takes the prompt as it is."""

    api = "completions"
    kind: Literal["chat", "completion"] = "completion"

    def __init__(self, capabilities: Capabilities) -> None:
        super().__init__(capabilities, capabilities.traits.completions_ignores)

    def screen(self, outgoing: BackendRequest) -> tuple[str, ...]:
        templating = outgoing.templating
        if templating and not self.engine.raw:
            raise Unsupported(
                f"The completions route of {self.capabilities.engine} applies a chat template of "
                "its own, so it cannot take a rendered prompt. Set `api: chat`.",
                param="messages",
            )
        if templating and templating.images:
            raise UnreadableAttachment("A completions route cannot take images.", param="messages")
        if "response_format" in outgoing.fields and is_guided(outgoing.fields):
            self._screen_guide(outgoing)
        return super().screen(outgoing)

    def _screen_guide(self, outgoing: BackendRequest) -> None:
        name = "response_format"
        relayed_blindly = outgoing.api == self.api and self.engine.unknown
        if not self.engine.guided_by and not relayed_blindly:
            raise refusal(name, "the replica has no guided decoding that we know of (see `engine`)")
        if self.engine.guided_by == "json_schema":
            json_schema(outgoing.fields["response_format"], name)

    def encode(self, outgoing: BackendRequest) -> EncodedRequest:
        body = self.body(outgoing)
        if self.engine.guided_by == "json_schema" and is_guided(body):
            schema = json_schema(body.pop("response_format"), "response_format")
            body["json_schema"] = {"type": "object"} if schema is None else schema
        if outgoing.templating:
            self._keep_template_intact(body, outgoing.templating)
        if self.engine.zero_logprobs_is_none and body.get("logprobs") == 0:
            body["logprobs"] = 1
        decoder = _Decoder(outgoing, self)
        if body.get("echo") and self.engine.unknown and body.get("logprobs") is None:
            given = body.get("prompt") or ""
            prompts = [given] if isinstance(given, str) else given
            if isinstance(prompts[0], str) and not body.get("prompt_embeds"):
                # It may ignore `echo`, and no answer would show that for certain.
                del body["echo"]
                decoder.add_check(AddedEcho(prompts, body.get("n") or 1))
        return EncodedRequest(self.post("/completions", body), outgoing.stream, decoder)

    def _keep_template_intact(self, body: Json, templating: Templating) -> None:
        engine = self.engine
        if templating.bos and isinstance(body["prompt"], str):
            # An unknown server may heed the switch; only a tokenizer that adds a BOS says more.
            if engine.bos_switch or (engine.unknown and not templating.tokenizer_adds_bos):
                body.setdefault("add_special_tokens", False)
            else:
                body["prompt"] = templating.without_bos(body["prompt"], self.capabilities.adds_bos)
        if templating.end_token_ids and "stop_token_ids" not in engine.ignores:
            body["stop_token_ids"] = [
                *(body.get("stop_token_ids") or ()),
                *templating.end_token_ids,
            ]
        if templating.kept_markers and engine.keeps_tokens_by:
            parts = _TOKEN_LIKE.findall(" ".join(templating.kept_markers))
            body[engine.keeps_tokens_by] = sorted({*templating.kept_markers, *parts})
        elif templating.kept_markers and "skip_special_tokens" not in self.ignores:
            body["skip_special_tokens"] = body["spaces_between_special_tokens"] = False


class _Decoder(OpenAIDecoder):
    api = "completions"

    def __init__(self, outgoing: BackendRequest, backend: CompletionsBackend) -> None:
        super().__init__(outgoing, backend)
        logprobs = outgoing.fields.get("logprobs")
        self._drops_alternatives = logprobs == 0 and backend.engine.zero_logprobs_is_none
        if logprobs is not None and outgoing.fields.get("echo"):
            self.add_check(PromptLogprobs())
        self._keep_offsets = outgoing.templating is None

    def read_content(self, index: int, choice: Json, events: list[Event]) -> None:
        text = choice.get("text") if self.expects_finish else choice["text"]
        if text:
            events.append(Text(index, string(text)))

    def read_logprobs(self, logprobs: Json) -> list[Json]:
        tokens = self._tokens(logprobs)
        for token in tokens if self._drops_alternatives else ():
            token["top_logprobs"] = [logprob_entry(token["token"], token["logprob"])]
        return tokens

    def _tokens(self, logprobs: Json) -> list[Json]:
        """llama.cpp writes them in chat's shape, the others as parallel lists."""
        if "content" in logprobs:
            return super().read_logprobs(logprobs)
        tops, offsets = logprobs.get("top_logprobs"), logprobs.get("text_offset")
        tokens = []
        for position, text in enumerate(logprobs.get("tokens") or ()):
            logprob = logprobs["token_logprobs"][position]
            token = logprob_entry(text, logprob)
            top = tops[position] if tops else None if logprob is None else {}
            # An echoed prompt's first token has neither a log-probability nor alternatives.
            if logprob is None and top is None:
                token["logprob"] = None
            token["top_logprobs"] = (
                None if top is None else [logprob_entry(*other) for other in top.items()]
            )
            if offsets and self._keep_offsets and offsets[position] >= 0:
                token["text_offset"] = integer(offsets[position])
            tokens.append(token)
        return tokens


def logprob_entry(text: str, logprob: float | None) -> Json:
    """Null stands for minus infinity, which JSON lacks."""
    clamped = LOWEST_LOGPROB if logprob is None else max(logprob, LOWEST_LOGPROB)
    return {"token": text, "logprob": clamped, "bytes": list(text.encode())}
