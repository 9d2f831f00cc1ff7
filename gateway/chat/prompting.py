"""Joins a model's template to its tool and reasoning syntax."""

import re
from dataclasses import dataclass
from typing import Protocol

from gateway.chat.fitting import Fitter
from gateway.chat.syntax import Plan, detect_syntax
from gateway.chat.template import ChatTemplate
from gateway.chat.thinking import ThinkingControls, read_thinking
from gateway.config.tool_formats import ToolFormatConfig
from gateway.core.backend import Templating
from gateway.core.parameters import Json

# For a template that spells its BOS out, and comes without the files that would name it.
_USUAL_BOS = ("<s>", "<bos>", "<|begin_of_text|>", "<|startoftext|>", "<｜begin▁of▁sentence｜>")


class ModelTokens(Protocol):
    """The tokens that begin a model's text and end it, as its files name them."""

    @property
    def bos_token(self) -> str | None: ...

    @property
    def adds_bos(self) -> bool | None: ...

    @property
    def end_tokens(self) -> tuple[str, ...]: ...

    @property
    def end_token_ids(self) -> tuple[int, ...]: ...


@dataclass(slots=True)
class ChatPrompt:
    """A chat request as the text that the model continues, and how to read its answer."""

    text: str
    templating: Templating
    plan: Plan  # Tells how to begin the answer, and how to read it.
    may_reason: bool = False
    consumed: tuple[str, ...] = ()  # Fields of other APIs that the prompt has honoured.
    dropped: tuple[str, ...] = ()  # What it could not honour, for `x-gateway-dropped`.

    def answer_stops(self, stops: list[str]) -> list[str]:
        """Those of a client's stop strings that must wait until the reasoning is over.

        One that is a marker, such as `</think>`, is meant for the raw text.
        """
        if not (stops and self.may_reason):
            return []
        markers = [marker for marker in self.plan.markers if len(marker.strip()) > 2]
        return [stop for stop in stops if not any(marker in stop for marker in markers)]


class Prompter:
    """Makes the prompts of one model. Immutable, so threads and models share it."""

    def __init__(
        self, files: ModelTokens, template: ChatTemplate, tool_format: str | ToolFormatConfig
    ) -> None:
        self._files = files
        self._template = template
        self._fitter = Fitter(template)
        self.thinking = ThinkingControls(template)
        spellings = (files.bos_token,) if files.bos_token else _USUAL_BOS
        # Some templates let blank lines slip out before it.
        self._bos = re.compile(rf"\s*(?:{'|'.join(map(re.escape, spellings))})")
        self.syntax = detect_syntax(
            lambda fields: template.render(fields).text,
            template.source,
            tool_format,
            files.end_tokens,
        )

    def prompt(self, fields: Json, deadline: float | None = None) -> ChatPrompt:
        """Raises `RenderTooSlow` after `deadline` seconds, so that a thread can take over."""
        plan = self.syntax.plan(self._template.escape_definitions(fields))
        asked = read_thinking(fields)
        to_render = self.thinking.apply(plan.fields, asked) if asked else plan.fields
        rendered = self._fitter.render(to_render, deadline)
        text = rendered.text
        files = self._files
        templating = Templating(
            bos=self._leading_bos(text),
            tokenizer_adds_bos=files.adds_bos,
            end_token_ids=() if fields.get("ignore_eos") else files.end_token_ids,
            images=rendered.images,
            kept_markers=plan.markers,
            opens_turn_at=None if fields.get("continue_final_message") else len(rendered.text),
        )
        may_reason = self.syntax.reasoning_format is not None
        prompt = ChatPrompt(text, templating, plan, may_reason, dropped=rendered.dropped)
        if asked:
            prompt.consumed = asked.fields
            if not asked.enabled and self.thinking.can_switch_off:
                prompt.may_reason = False
            elif not asked.enabled and may_reason:
                prompt.dropped += (asked.switched_by,)
        return prompt

    def _leading_bos(self, text: str) -> str:
        found = self._bos.match(text)
        return found.group() if found else ""
