"""Joins a model's template to its tool and reasoning syntax."""

import re
from dataclasses import dataclass

from gateway.chat.files import ModelFiles
from gateway.chat.syntax import Plan, detect_syntax
from gateway.chat.template import ChatTemplate
from gateway.config.tool_format import ToolFormatConfig
from gateway.core.backend import Templating
from gateway.core.parameters import Json

# For a template that spells its BOS out, and comes without the files that would name it.
_USUAL_BOS = ("<s>", "<bos>", "<|begin_of_text|>", "<|startoftext|>", "<｜begin▁of▁sentence｜>")


@dataclass(slots=True)
class ChatPrompt:
    text: str
    templating: Templating
    plan: Plan  # Tells how to constrain the answer, and how to read it.


class Prompter:
    def __init__(
        self, files: ModelFiles, template: ChatTemplate, tool_format: str | ToolFormatConfig
    ) -> None:
        self._files = files
        self._template = template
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
        plan = self.syntax.plan(fields)
        rendered = self._template.render(plan.fields, deadline_seconds=deadline)
        text = rendered.text
        forced_call = plan.json_schema is not None
        text += plan.prompt_suffix(text)
        files = self._files
        templating = Templating(
            bos=self._leading_bos(text),
            tokenizer_adds_bos=files.adds_bos,
            end_token_ids=() if fields.get("ignore_eos") else files.end_token_ids,
            images=rendered.images,
            kept_markers=plan.markers,
            guided_by="tool_choice" if forced_call else "response_format",
        )
        return ChatPrompt(text, templating, plan)

    def _leading_bos(self, text: str) -> str:
        found = self._bos.match(text)
        return found.group() if found else ""
