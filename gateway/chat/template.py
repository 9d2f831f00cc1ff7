"""A model's chat template: from an OpenAI chat body to the prompt."""

import re
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime
from time import monotonic
from typing import Literal

from jinja2 import Template, TemplateSyntaxError, nodes

from gateway.chat import repairs
from gateway.chat.control_tokens import (
    MarkerGuard,
    Vocabulary,
    end_of_turn,
    find_markers,
    turn_frames,
)
from gateway.chat.messages import normalise
from gateway.chat.sandbox import OutOfRoom, OutOfTime, Refusal, Sandbox
from gateway.chat.traits import (
    SAMPLE_TOOL,
    Sampler,
    TemplateTraits,
    fitting_sampler,
    image_placeholder,
    learn_traits,
)
from gateway.config.schema import Limits
from gateway.core.errors import InvalidRequest, UnreadableAttachment, Unsupported
from gateway.core.parameters import Json

SPECIAL_TOKEN_NAMES = tuple(
    f"{kind}_token" for kind in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
)
_DEFAULT_LIMITS = Limits()
_SAMPLE_SECONDS = 1.0
_MAX_MESSAGE = 1000
# Shaped as in transformers, for templates that look at a message's length or its end, but random
# so that no message holds it.
_CONTINUE_HERE = f"CONTINUE_{secrets.token_hex(7).upper()}TAG "


class RenderTooSlow(Exception):
    """The caller's own deadline passed. The render may still succeed with more time."""


class BadTemplate(ValueError):
    """The template does not compile."""


class Unprintable(InvalidRequest):
    """The template refuses the request, or fails on it. A plainer form of the request may do."""


@dataclass(slots=True)
class Rendered:
    """A prompt, and what goes with it."""

    text: str
    images: list[str]  # URLs, in the order of their placeholders.
    dropped: tuple[str, ...] = ()  # What the template left out, for `x-gateway-dropped`.


@dataclass(frozen=True, slots=True)
class _Variant:
    """The template as it behaves for requests with tools, or for those without."""

    compiled: Template
    knows_developer: bool
    sampler: Sampler
    traits: TemplateTraits
    image_placeholder: str | None


class ChatTemplate:
    """A compiled template, and what was learned of it. Immutable, so threads and models share it.

    `added_tokens` are those that `tokenizer_config.json` lists, with whether each is special; a
    `tokenizer` knows better. Without `repair`, the template gets the conversation as it is.
    """

    def __init__(
        self,
        source: str | Mapping[str, str],
        special_tokens: Mapping[str, str] | None = None,
        *,
        limits: Limits = _DEFAULT_LIMITS,
        control_tokens: Literal["escape", "allow", "reject"] = "escape",
        tokenizer: Vocabulary | None = None,
        added_tokens: Mapping[str, bool] | None = None,
        clock: Callable[[], datetime] = datetime.now,
        repair: bool = True,
    ) -> None:
        named = {"default": source} if isinstance(source, str) else source
        if not named.keys() & {"default", "tool_use"}:
            raise BadTemplate(f"none of its templates ({', '.join(named)}) is named default")
        self.source = "\n".join(named.values())
        self.special_tokens = dict(special_tokens or {})
        self.prints_date = "strftime_now" in self.source
        self.render_time = limits.render_time
        self._limits = limits
        self._repair = repair
        self._sandbox = Sandbox(limits.max_prompt, clock)
        self._reserved = frozenset(
            {"messages", "tools", "chat_template", *SPECIAL_TOKEN_NAMES}
            | self.special_tokens.keys()
            | self._sandbox.globals.keys()
        )

        plain = named.get("default")
        for_tools = named.get("tool_use", plain or "")
        self.variables: frozenset[str] = frozenset()  # The names that it reads.
        self.strings: frozenset[str] = frozenset()  # Its constants, and the text between its tags.
        compiled = {text: self._compile(text) for text in {plain, for_tools} if text is not None}
        self._plain = None if plain is None else self._study(compiled[plain], plain, None)
        self._with_tools = self._study(compiled[for_tools], for_tools, [SAMPLE_TOOL])
        variants = [variant for variant in (self._plain, self._with_tools) if variant]

        self.markers = self._find_markers(variants, tokenizer, added_tokens or {})
        ends = (end_of_turn(variant.sampler, self.markers) for variant in variants)
        self.end_of_turn = next(filter(None, ends), None)
        self._guard = None
        if control_tokens != "allow" and self.markers:
            self._guard = MarkerGuard(self.markers, control_tokens == "reject", tokenizer)

    def render(self, fields: Json, deadline_seconds: float | None = None) -> Rendered:
        """What the template makes of a request. `Fitter` also checks that nothing is missing.

        Raises `InvalidRequest`, or `RenderTooSlow` once `deadline_seconds` have passed.
        """
        seconds = self._limits.render_time
        hurried = False
        if deadline_seconds is not None and deadline_seconds < seconds:
            seconds, hurried = deadline_seconds, True
        deadline = monotonic() + seconds

        variables = self._variables(fields)
        variant = self._with_tools if variables["tools"] else self._plain
        if variant is None:
            raise Unsupported(
                "The model's only chat template is for requests with tools. "
                "Set chat_template to one for those without.",
                param="tools",
            )
        images: list[str] = []
        messages = normalise(fields["messages"], images)
        if images and variant.image_placeholder is None:
            raise UnreadableAttachment(
                "The model's chat template has no place for images.", param="messages"
            )
        if self._guard:
            self._guard.apply(messages)
        variables["messages"] = messages = self._fit(messages, variant)

        continuing = variables.pop("continue_final_message", False)
        if continuing:
            _mark_end(messages[-1])
        text = self._run(variant.compiled, variables, deadline, hurried)
        if continuing:
            text = _cut_at_mark(text)
        if images and (printed := text.count(variant.image_placeholder or "")) != len(images):
            raise UnreadableAttachment(
                f"The conversation has {len(images)} images, and the prompt has {printed} "
                "placeholders. The model's chat template may take images in user messages only.",
                param="messages",
            )
        return Rendered(text, images)

    def escape_definitions(self, fields: Json) -> Json:
        """`fields`, with no control token left in `tools` or `documents`."""
        if self._guard is None:
            return fields
        for name in ("tools", "documents"):
            if fields.get(name):
                fields = fields | {name: self._guard.definitions(fields[name], name)}
        options = fields.get("chat_template_kwargs")
        if options and "documents" in options:
            documents = self._guard.definitions(options["documents"], "documents")
            fields = fields | {"chat_template_kwargs": options | {"documents": documents}}
        return fields

    def too_slow(self) -> InvalidRequest:
        """The refusal of a request that used up `limits.render_time`."""
        return InvalidRequest(
            f"The model's chat template took longer than {self.render_time:g} s "
            "(limits.render_time).",
            param="messages",
        )

    def _variables(self, fields: Json) -> Json:
        variables: Json = {"documents": None, **self.special_tokens}
        options = fields.get("chat_template_kwargs")
        if options:
            if forbidden := self._reserved.intersection(options):
                raise InvalidRequest(
                    f"chat_template_kwargs cannot set {', '.join(sorted(forbidden))}.",
                    param="chat_template_kwargs",
                )
            variables.update(options)
        variables["tools"] = fields.get("tools") or None
        for name in ("documents", "add_generation_prompt", "continue_final_message"):
            if fields.get(name) is not None:
                variables[name] = fields[name]
        if (effort := fields.get("reasoning_effort")) is not None:
            variables["reasoning_effort"] = effort
            variables.setdefault("enable_thinking", effort != "none")
        continuing = variables.get("continue_final_message")
        if variables.setdefault("add_generation_prompt", not continuing) and continuing:
            raise InvalidRequest(
                "continue_final_message and add_generation_prompt cannot both be true.",
                param="continue_final_message",
            )
        return variables

    def _fit(self, messages: list[Json], variant: _Variant) -> list[Json]:
        traits = variant.traits
        for message in messages:
            if message["role"] == "developer":
                messages = repairs.rename_developer(messages, traits, variant.knows_developer)
                break
        return repairs.repair(messages, traits)

    def _run(self, compiled: Template, variables: Json, deadline: float, hurried: bool) -> str:
        try:
            return self._sandbox.run(compiled, variables, deadline)
        except OutOfTime:
            raise (RenderTooSlow() if hurried else self.too_slow()) from None
        except (OutOfRoom, MemoryError):
            raise InvalidRequest(
                f"The model's chat template made more than {self._limits.max_prompt} characters "
                "(limits.max_prompt).",
                param="messages",
            ) from None
        except RecursionError:
            reason = "recursed too deeply."
        except Refusal as refusal:
            reason = f"refused the conversation: {refusal}"
        except Exception as error:
            reason = f"failed on this request: {error}"
        raise Unprintable(f"The model's chat template {reason[:_MAX_MESSAGE]}", param="messages")

    def _compile(self, source: str) -> Template:
        try:
            tree = self._sandbox.parse(source)
            self.variables |= {node.name for node in tree.find_all(nodes.Name)}
            self.strings |= {node.data for node in tree.find_all(nodes.TemplateData)}
            self.strings |= {str(node.value) for node in tree.find_all(nodes.Const)}
            return self._sandbox.load(tree)
        except TemplateSyntaxError as error:
            raise BadTemplate(f"line {error.lineno}: {error.message}") from None
        except (SyntaxError, RecursionError) as error:
            raise BadTemplate(str(error)) from None

    def _study(self, compiled: Template, source: str, tools: list[Json] | None) -> _Variant:
        endless = False

        def render(messages: list[Json], generation_prompt: bool) -> str:
            nonlocal endless
            if endless:
                return ""
            fields = {"tools": tools, "add_generation_prompt": generation_prompt}
            variables = self._variables(fields) | {"messages": messages}
            seconds = min(_SAMPLE_SECONDS, self._limits.render_time)
            try:
                return self._sandbox.run(compiled, variables, monotonic() + seconds)
            except OutOfTime:
                endless = True
            except Exception:
                pass  # A failure is what there is to learn.
            return ""

        sampler = fitting_sampler(render)
        traits = learn_traits(sampler, source)
        return _Variant(
            compiled,
            knows_developer=bool(re.search(r"""["']developer["']""", source)),
            sampler=sampler,
            traits=traits if self._repair and not endless else TemplateTraits(),
            image_placeholder=image_placeholder(render),
        )

    def _find_markers(
        self,
        variants: list[_Variant],
        tokenizer: Vocabulary | None,
        added_tokens: Mapping[str, bool],
    ) -> frozenset[str]:
        texts = [text for name, text in self.special_tokens.items() if name in self.source]
        texts += self.strings
        frames = []
        for variant in variants:
            # Some markers are put together from the role's name.
            texts += map(variant.sampler.prompt, ("su", "du", "uct"))
            frames += [*turn_frames(variant.sampler), variant.image_placeholder or ""]
        tokens = {**added_tokens, **(tokenizer.added_tokens if tokenizer else {})}
        tokens |= dict.fromkeys(self.special_tokens.values(), True)
        return find_markers(texts, frames, tokens, complete=tokenizer is not None)


def _mark_end(message: Json) -> None:
    content = message["content"]
    if isinstance(content, str):
        message["content"] += _CONTINUE_HERE
    elif content and "text" in content[-1]:
        content[-1]["text"] += _CONTINUE_HERE
    else:
        content.append({"type": "text", "text": _CONTINUE_HERE})


def _cut_at_mark(text: str) -> str:
    start = text.rfind(_CONTINUE_HERE.strip())
    if start < 0:
        raise InvalidRequest(
            "The final message cannot be continued: the model's chat template does not print it.",
            param="continue_final_message",
        )
    # A template that trimmed the mark's space would have trimmed the message's too.
    return text[:start] if text.startswith(_CONTINUE_HERE, start) else text[:start].rstrip()
