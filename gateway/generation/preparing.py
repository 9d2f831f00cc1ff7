"""Turns a request into what one kind of backend takes, or into a refusal."""

from dataclasses import replace

from gateway.backends.answer_checks import no_prompt_logprobs
from gateway.backends.screening import drop_or_refuse, refusal
from gateway.chat.guiding import GUIDE_FIELDS, demands_of
from gateway.chat.prompting import ChatPrompt
from gateway.chat.repairs import for_unseen_template
from gateway.chat.stops import AnswerStops, StopMatcher
from gateway.chat.template import RenderTooSlow
from gateway.core.backend import Backend, BackendRequest, Templating
from gateway.core.capabilities import Capabilities
from gateway.core.concurrency import LARGE
from gateway.core.errors import InvalidRequest, Unsupported
from gateway.core.events import Event, Logprobs, Stage, Text
from gateway.core.parameters import CONVERSATION, ChatOnly, Json, Prompt
from gateway.core.requests import TextRequest
from gateway.generation.fitting import PreparedRequest, fit_context
from gateway.models.catalog import Target
from gateway.models.files import ModelFiles
from gateway.routing.pool import Replica
from gateway.routing.prefixes import Fingerprint, fingerprint


def for_raw_route(request: TextRequest, files: ModelFiles | None, backend: Backend) -> TextRequest:
    """The request with prompts that this backend takes. Most requests stay as they are."""
    engine, suffix = backend.capabilities.traits, request.fields.get("suffix")
    is_raw = backend.kind == "completion" and engine.raw
    if is_raw and suffix:
        if filled := with_infill(request, files):
            return filled
        if engine.protocol == "triton" or "suffix" in engine.ignores | engine.completions_ignores:
            raise refusal("suffix", "it needs a `tokenizer` that has fill-in-the-middle tokens")
    elif is_raw and suffix == "":
        # Editors send it at the end of a file, and vLLM refuses even that.
        request = request.with_fields({n: v for n, v in request.fields.items() if n != "suffix"})
    if "token_ids" in backend.handles or all(isinstance(p, str) for p in request.prompts):
        return request
    if not is_raw:
        raise Unsupported("This model takes 'prompt' as text, not token ids.", param="prompt")
    return _ids_as_text(request, files, backend)


def _ids_as_text(request: TextRequest, files: ModelFiles | None, backend: Backend) -> TextRequest:
    """The request for a replica that takes only text, if that text gives it the very same ids."""
    if files is None or files.tokenizer is None:
        raise Unsupported(
            "This model takes 'prompt' as text. For token ids it needs a `tokenizer`.",
            param="prompt",
        )
    tokenizer, adds = files.tokenizer, backend.capabilities.adds_bos is not False
    added = tokenizer.encode(tokenizer.prefix()) if adds else []
    texts = []
    for ids in request.prompts:
        assert not isinstance(ids, str)
        has_bos = ids[: len(added)] == added
        texts.append(tokenizer.decode(ids[len(added) :]))
        if not has_bos or tokenizer.encode(texts[-1], adds) != ids:
            cause = "be tokenised otherwise" if has_bos else f"get a {tokenizer.prefix()} before it"
            raise Unsupported(
                f"This model takes text, and the text of these token ids would {cause}. Send "
                "'prompt' as text; in lm-eval, set tokenized_requests=False.",
                param="prompt",
            )
    return request.with_fields(request.fields | {"prompt": texts})


def with_infill(request: TextRequest, files: ModelFiles | None) -> TextRequest | None:
    """The request with its `suffix` inside each prompt. None if the model has no tokens for it."""
    if files is None or files.infill is None or not request.fields.get("suffix"):
        return None
    fields = dict(request.fields)
    suffix, prompts = fields.pop("suffix"), []
    for name in ("echo", "truncate_prompt_tokens", "prompt_embeds"):
        if fields.get(name):
            raise Unsupported(f"'{name}' cannot be used together with 'suffix'.", param=name)
    for prompt in request.prompts:
        if not isinstance(prompt, str):
            if files.tokenizer is None:
                raise refusal("suffix", "with token ids it needs a tokenizer.json")
            prompt = files.tokenizer.decode(prompt, skip_special_tokens=True)
        prompts.append(files.infill.prompt(prompt, suffix))
    return request.with_fields(fields | {"prompt": prompts[0] if len(prompts) == 1 else prompts})


def add_infill_ends(prepared: PreparedRequest, files: ModelFiles) -> None:
    """End the answer where the middle does, which is not always at the model's usual end token."""
    outgoing, infill = prepared.outgoing, files.infill
    if infill is None or outgoing.fields.get("ignore_eos"):
        return
    end_ids = tuple(dict.fromkeys((*files.end_token_ids, *infill.end_token_ids)))
    outgoing.templating = Templating("", files.adds_bos, end_ids, images=[], kept_markers=())
    if prepared.backend.api == "triton":
        # An ensemble takes no ids, and hides special tokens from the gateway.
        outgoing.fields = outgoing.fields | {
            "stop": [*outgoing.fields.get("stop", ()), *infill.end_tokens]
        }


def infill_ends(files: ModelFiles | None) -> tuple[str, ...]:
    """The texts of the tokens that end a middle."""
    return (*files.end_tokens, *files.infill.end_tokens) if files and files.infill else ()


# Seconds of rendering, past which the work moves off the event loop.
_INLINE_RENDER_TIME = 0.005

_NOT_FOR_A_PROMPT = frozenset({*ChatOnly.__annotations__, "echo", "suffix", "prompt_embeds"})
_CONSUMED = CONVERSATION | _NOT_FOR_A_PROMPT | {"logprobs", "top_logprobs", "stop"}
_NOT_FOR_CHAT = frozenset({"suffix", "prompt_embeds", "best_of", "prompt_logprobs", "messages"})
_ANY_GUIDE = {
    "response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "object"}}}
}


class Translation:
    """One request, prepared once for each kind of replica in its model's pool."""

    __slots__ = (
        "_chat",
        "_deadline",
        "_fingerprint",
        "_last",
        "_prepared",
        "adapter",
        "model",
        "refusal",
        "request",
    )

    def __init__(self, target: Target, request: TextRequest) -> None:
        self.model = target.model
        self.adapter = target.adapter
        self.request = request
        self.refusal: InvalidRequest | None = None
        self._prepared: dict[Backend, PreparedRequest | None] = {}
        # Balancing and the attempt ask about one kind of replica in a row.
        self._last: tuple[Capabilities | None, PreparedRequest | None] = (None, None)
        self._chat: ChatPrompt | None = None
        self._deadline: float | None = None
        self._fingerprint: Fingerprint | None = None

    async def prepare(self) -> None:
        """Do the rendering and counting now, so that `prepared_for` is quick while balancing."""
        self._last = None, None
        if self.request.size < LARGE:
            self._deadline = _INLINE_RENDER_TIME
            try:
                for replica in self.model.pool.kinds:
                    self.prepared_for(replica)
                return None
            except RenderTooSlow:
                pass
            finally:
                self._deadline = None
        backends = self.backends()

        def in_thread() -> None:
            for backend in backends - self._prepared.keys():
                self._prepare(backend)
            if self.model.config.balance == "adaptive":
                self.fingerprint()

        return await self.model.render_in_thread(in_thread)

    def fingerprint(self) -> Fingerprint:
        """The hashes of its prompt's blocks, made once for all its choices."""
        if self._fingerprint is None:
            self._fingerprint = fingerprint(self.request, self.adapter)
        return self._fingerprint

    def backends(self) -> set[Backend]:
        return {b for replica in self.model.pool.kinds if (b := self._backend_of(replica))}

    def prepared_for(self, replica: Replica) -> PreparedRequest | None:
        """The request as this replica takes it; None if it cannot."""
        capabilities, (last, prepared) = replica.health.capabilities, self._last
        if capabilities is not last:
            backend = self._backend_of(replica)
            if backend and backend not in self._prepared:
                self._prepare(backend)
            prepared = self._prepared[backend] if backend else None
            self._last = capabilities, prepared
        return prepared

    def may_take_steps(self) -> bool:
        """Whether a choice may need several requests, so that it cannot share them with others."""
        demands = demands_of(self.request, is_relayed=False)
        if demands is None or demands.concerns_calls:
            return demands is not None
        prompter = self.model.prompter
        may_reason = self.request.kind == "chat" and prompter and prompter.syntax.reasoning_format
        return bool(may_reason) and any(each.kind == "completion" for each in self.backends())

    def stages(
        self, prepared: PreparedRequest, choice: int, parser: Stage | None = None
    ) -> list[Stage]:
        """What one choice's events pass through. `parser` replaces the one for a plain answer."""
        stages: list[Stage] = []
        fields, is_plain = self.request.fields, parser is None
        if prepared.backend.kind == "completion" and not prepared.outgoing.fields.get("echo"):
            stops, end_tokens = (
                self._raw_stops(prepared),
                self._end_tokens() if prepared.chat else (),
            )
            if prepared.outgoing.templating and not prepared.chat:
                end_tokens = infill_ends(self.model.files)
            if stops or end_tokens:
                include = bool(fields.get("include_stop_str_in_output"))
                stages.append(StopMatcher(stops, end_tokens, include))
        elif prepared.backend.capabilities.traits.keeps_stop_text and self.request.stop:
            stages.append(StopMatcher(self.request.stop, (), False))
        if prepared.chat:
            if fields.get("logprobs"):
                stages.append(TopLogprobs(fields.get("top_logprobs") or 0))
            parser = parser or prepared.chat.plan.parser(prepared.chat.text, choice)
        if parser:
            stages.append(parser)
        if is_plain and prepared.chat and (last := self.answer_stops(prepared)):
            stages.append(last)
        if prepared.echo:
            stages.append(Echo(choice, prepared.echo))
        return stages

    def answer_stops(self, prepared: PreparedRequest) -> AnswerStops | None:
        """The last stage, if the client has stop strings and the model may reason first."""
        if prepared.chat and (stops := prepared.chat.answer_stops(self.request.stop)):
            return AnswerStops(stops, bool(self.request.fields.get("include_stop_str_in_output")))
        return None

    def chat_prompt(self) -> ChatPrompt:
        if self._chat is None:
            if self.model.prompter is None:
                raise Unsupported(
                    f"The model '{self.model.name}' has no chat template, and its replicas have no "
                    "chat route. Set `tokenizer` or `chat_template` for it in the config.",
                    param="messages",
                )
            self._chat = self.model.prompter.prompt(self.request.fields, self._deadline)
        return self._chat

    def _backend_of(self, replica: Replica) -> Backend | None:
        capabilities = replica.health.capabilities
        if capabilities is None or (self.adapter and self.adapter not in capabilities.adapters):
            return None
        backend = self.model.backend(capabilities, self.request.kind)
        if backend is None:
            self.refusal = self.refusal or Unsupported(
                f"The model '{self.model.name}' does not generate text.", param="model"
            )
        return backend

    def _prepare(self, backend: Backend) -> None:
        try:
            self._prepared[backend] = self._translate(backend)
        except InvalidRequest as error:
            self._prepared[backend], self.refusal = None, error

    def _translate(self, backend: Backend) -> PreparedRequest:
        request, files = self.request, self.model.files
        if request.kind == "completion":
            request = for_raw_route(request, files, backend)
        outgoing = BackendRequest(request.fields, request.api, request.stream, self.adapter)
        outgoing.continuous_usage = request.continuous_usage
        prepared = PreparedRequest(backend, outgoing)
        if outgoing.fields.get("lora_name") is not None:
            self._screen_adapter(prepared)
        if request.kind == "completion":
            self._screen_prompts(request, prepared)
            if files and self.request.fields.get("suffix") and "suffix" not in request.fields:
                add_infill_ends(prepared, files)
        elif backend.kind == "completion":
            self._chat_as_prompt(prepared)
        elif request.options.reshapes_history:
            outgoing.fields = outgoing.fields | {"messages": for_unseen_template(request.messages)}
            if self.model.prompter and (effort := outgoing.fields.get("reasoning_effort")):
                outgoing.fields["reasoning_effort"] = self.model.prompter.thinking.effort(effort)
        fit_context(self.model, request, prepared, self.chat_prompt)
        if request.kind == "completion" and backend.kind == "chat":
            self._prompt_as_chat(prepared)
        if "n" in outgoing.fields and "n" not in backend.handles:
            outgoing.fields = _without(outgoing.fields, "n")
        is_relayed = request.kind == backend.kind == "chat"
        prepared.demands = demands = demands_of(request, is_relayed=is_relayed)
        if demands and demands.must_call and prepared.chat:
            # There will be no text to guide.
            outgoing.fields = _without(outgoing.fields, *GUIDE_FIELDS)
        prepared.dropped += backend.screen(outgoing)
        if demands and demands.concerns_calls:
            self._find_guiding(prepared, demands.must_call)
        return prepared

    def _find_guiding(self, prepared: PreparedRequest, must_call: bool) -> None:
        """Set `can_guide`. Without a guide, only the model's own marker can force a call."""
        outgoing, prompter = prepared.outgoing, self.model.prompter
        guided = replace(outgoing, fields=_without(outgoing.fields, *GUIDE_FIELDS) | _ANY_GUIDE)
        try:
            prepared.backend.screen(guided)
        except Unsupported:
            if must_call and prepared.chat and prompter and not prompter.syntax.tool_format:
                raise Unsupported(
                    "A call cannot be forced: the replica has no guided decoding, and the format "
                    "of this model's tool calls is not known. Set the model's `tool_format`.",
                    param="tool_choice",
                ) from None
        else:
            prepared.can_guide = True

    def _chat_as_prompt(self, prepared: PreparedRequest) -> None:
        given, outgoing = self.request.fields, prepared.outgoing
        if not _NOT_FOR_A_PROMPT.isdisjoint(given):
            unhonoured = (name for name in given if name in _NOT_FOR_A_PROMPT)
            prepared.dropped = drop_or_refuse(given, unhonoured, "a server without a chat route")
        prepared.chat = chat = self.chat_prompt()
        outgoing.templating = chat.templating
        outgoing.fields = fields = {n: value for n, value in given.items() if n not in _CONSUMED}
        fields["prompt"] = chat.text
        for name in chat.consumed:
            del fields[name]
        prepared.dropped += chat.dropped
        raw_stops, is_triton = self._raw_stops(prepared), prepared.backend.api == "triton"
        if stops := [*raw_stops, *self._end_tokens()]:
            fields["stop"] = stops
        if len(raw_stops) < len(self.request.stop) and not is_triton:
            outgoing.stream = True  # So that we can stop the replica. Triton sends a stream anyway.
        if self.request.options.names_stop and raw_stops and is_triton:
            # Triton tells which stop string matched only by leaving it in the text.
            fields["include_stop_str_in_output"] = True
        if given.get("logprobs"):
            # To llama.cpp, zero means none at all. The surplus is cut off again.
            fields["logprobs"] = given.get("top_logprobs") or 1

    def _screen_adapter(self, prepared: PreparedRequest) -> None:
        """OpenAI servers list their adapters as models. Triton lists none, and takes the name."""
        name = prepared.outgoing.fields["lora_name"]
        if name == self.adapter:
            prepared.outgoing.fields = _without(prepared.outgoing.fields, "lora_name")
        elif "lora_name" not in prepared.backend.handles:
            raise Unsupported(
                f"The model '{self.model.name}' has no LoRA adapter '{name}'.", param="lora_name"
            )

    def _screen_prompts(self, request: TextRequest, prepared: PreparedRequest) -> None:
        outgoing, backend = prepared.outgoing, prepared.backend
        prompts = request.prompts
        if len(prompts) > 1 and "prompts" not in backend.handles:
            raise Unsupported("This replica takes one prompt at a time.", param="prompt")
        if request.options.relayed_by != backend.api or "prompts" not in backend.handles:
            outgoing.fields = dict(outgoing.fields)
            if len(prompts) == 1:
                outgoing.fields["prompt"] = prompts[0]
            if "stop" in outgoing.fields:
                outgoing.fields["stop"] = request.stop
        if outgoing.fields.get("echo") and "echo" not in backend.handles:
            if outgoing.fields.get("logprobs") is not None:
                raise no_prompt_logprobs()
            prepared.echo = self._as_text(prompts[0]) if prompts else ""
            outgoing.fields = _without(outgoing.fields, "echo")

    def _prompt_as_chat(self, prepared: PreparedRequest) -> None:
        given = prepared.outgoing.fields
        unhonoured = (name for name in given if name in _NOT_FOR_CHAT)
        prepared.dropped += drop_or_refuse(given, unhonoured, "a server with only a chat route")
        prompt = given["prompt"]
        if not isinstance(prompt, str):
            raise Unsupported("This model takes one 'prompt', as text.", param="prompt")
        fields = _without(given, "prompt", "logprobs", "echo", *_NOT_FOR_CHAT)
        if given.get("logprobs") is not None:
            fields |= {"logprobs": True, "top_logprobs": given["logprobs"]}
        prepared.outgoing.fields = {"messages": [{"role": "user", "content": prompt}], **fields}

    def _as_text(self, prompt: Prompt) -> str:
        if isinstance(prompt, str):
            return prompt
        if self.model.tokenizer is None:
            raise refusal("echo", "there is no `tokenizer` to turn the token ids into text")
        return self.model.tokenizer.decode(prompt)

    def _raw_stops(self, prepared: PreparedRequest) -> list[str]:
        """The client's stop strings that apply to all of the model's text."""
        stops = self.request.stop
        if stops and prepared.chat and (later := prepared.chat.answer_stops(stops)):
            return [stop for stop in stops if stop not in later]
        return stops

    def _end_tokens(self) -> tuple[str, ...]:
        files = self.model.files
        return files.end_tokens if files and not self.request.fields.get("ignore_eos") else ()


class Echo:
    """A stage that puts the prompt before the answer, for a replica that lacks `echo`."""

    def __init__(self, choice: int, prompt: str) -> None:
        self._first: list[Event] = [Text(choice, prompt)]

    def feed(self, events: list[Event]) -> list[Event]:
        if events and self._first:
            events, self._first = self._first + events, []
        return events


class TopLogprobs:
    """A stage that trims the alternatives, to which a completions route adds the chosen token."""

    def __init__(self, count: int) -> None:
        self._count = count

    def feed(self, events: list[Event]) -> list[Event]:
        return [self._trimmed(e) if isinstance(e, Logprobs) else e for e in events]

    def _trimmed(self, event: Logprobs) -> Logprobs:
        tokens = []
        for token in event.tokens:
            top = sorted(token.get("top_logprobs") or (), key=lambda other: -other["logprob"])
            tokens.append(token | {"top_logprobs": top[: self._count]})
        return Logprobs(event.choice, tokens)


def _without(fields: Json, *names: str) -> Json:
    return {name: value for name, value in fields.items() if name not in names}
