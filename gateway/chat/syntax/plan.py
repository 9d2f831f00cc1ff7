"""What a request's tools mean for its prompt, and for the reading of its answer."""

from collections.abc import Sequence
from dataclasses import dataclass

from gateway.chat.syntax.grammar import Grammar
from gateway.chat.syntax.output import Tools
from gateway.chat.syntax.parser import Parser
from gateway.chat.syntax.prompting import History, describe_tools, spelled_as_in
from gateway.chat.syntax.reasoning import REASONING_FORMATS, ReasoningFormat
from gateway.chat.syntax.turn import Turn
from gateway.config.tool_formats import ToolFormatConfig
from gateway.core.errors import InvalidRequest
from gateway.core.events import Stage
from gateway.core.parameters import Json

_NO_TOOLS = Tools({})


@dataclass(slots=True)
class Plan:
    """One request in a model's syntax: what to render, and how to read what follows."""

    fields: Json  # What to render.
    _grammar: Grammar
    _tools: Tools = _NO_TOOLS
    _call_format: ToolFormatConfig | None = None
    _without_calls: Grammar | None = None  # Set if `_grammar` reads calls.

    @property
    def markers(self) -> tuple[str, ...]:
        """What the parser must get to see. A special token may be all of one, or part of one."""
        return self._grammar.markers

    def parser(self, prompt: str, choice: int) -> Stage | None:
        """The stage that reads the answer to `prompt`; None if it is all content."""
        if self._grammar.is_plain:
            return None
        return Parser(self._grammar, self._tools, choice, prompt, self._prefill())

    def turn(self, prompt: str) -> Turn:
        """For an answer whose beginning the gateway writes, to meet the request's demands."""
        grammars = self._grammar, self._without_calls or self._grammar
        return Turn(*grammars, self._call_format, self._tools, prompt, self._prefill())

    def _prefill(self) -> str:
        """The start of the assistant's turn, if the client wrote it."""
        if not self.fields.get("continue_final_message"):
            return ""
        content = self.fields["messages"][-1].get("content") or ""
        if isinstance(content, str):
            return content
        return "\n".join(part.get("text") or "" for part in content)


class Syntax:
    """How one model is told of tools, and how it writes calls and reasoning."""

    def __init__(
        self,
        *,
        reasoning_format: str | None,
        call_format: tuple[str, ToolFormatConfig] | None,
        prints_tools: bool,
        describes_tools: bool = False,
        needs_tools: bool = False,
        history: History | None = None,
        turn_ends: Sequence[str] = (),
        reasoning: ReasoningFormat | None = None,
        unreadable: str | None = None,
        example: str = "",
    ) -> None:
        """`prints_tools` and `needs_tools` are said of the template, `describes_tools` of us.

        `reasoning` describes a `reasoning_format` that is not in the table. `unreadable` says why
        no answer of this model can be read, if so. `example` is a call as the template writes it.
        """
        self.unreadable = unreadable
        # Calls that we cannot read are no obstacle to those that guided decoding forces.
        name, self._config = call_format or (None, ToolFormatConfig())
        self._offers_tools = prints_tools or describes_tools
        self.tool_format = name if self._offers_tools else None
        self._call_format = spelled_as_in(example, self._config) if self.tool_format else None
        self.reasoning_format = reasoning_format
        self._describes_tools = describes_tools
        self._needs_tools = needs_tools
        self._history = history
        reasoning = reasoning or REASONING_FORMATS.get(reasoning_format or "")
        self._without_tools = Grammar(reasoning)
        self._with_tools = Grammar(reasoning, self._config, turn_ends)

    @property
    def markers(self) -> tuple[str, ...]:
        """All that a parser may need to see in this model's output."""
        return (self._with_tools if self.tool_format else self._without_tools).markers

    def plan(self, fields: Json) -> Plan:
        """Raises `InvalidRequest` if the model cannot be offered the request's tools."""
        if self.unreadable:
            raise InvalidRequest(self.unreadable, param="messages")
        choice = fields.get("tool_choice") or "auto"
        if not fields.get("tools"):
            if choice not in ("auto", "none"):
                raise InvalidRequest(
                    "tool_choice asks for a call, but the request has no tools.",
                    param="tool_choice",
                )
            return Plan(self._with_history(fields), self._without_tools)
        if choice == "none":
            # A model that sees tools calls them, and the client would get the markup as text.
            return Plan(self._hiding_tools(self._with_history(fields)), self._without_tools)

        tools = self._tools(fields)
        if self.tool_format is None and choice == "auto":
            raise InvalidRequest(
                "This model's chat template writes tool calls in a format that the gateway does "
                "not know. Name or describe it in the model's `tool_format`, or set "
                "`tool_format: prompt`.",
                param="tools",
            )
        rendered = self._with_history(fields)
        if self._describes_tools:
            messages = describe_tools(rendered["messages"], fields["tools"], self._config)
            rendered = self._hiding_tools({**rendered, "messages": messages})
        return Plan(rendered, self._with_tools, tools, self._call_format, self._without_tools)

    def _tools(self, fields: Json) -> Tools:
        if not self._offers_tools:
            raise InvalidRequest(
                "This model's chat template ignores tools, so the model would never see them. "
                "Set `tool_format: prompt` for it to have them described in the system prompt.",
                param="tools",
            )
        functions = (tool["function"] for tool in fields["tools"])
        parameters = {function["name"]: function.get("parameters") for function in functions}
        earlier_calls = 0
        if self._config.call_id == "indexed":
            earlier_calls = sum(len(each.get("tool_calls") or ()) for each in fields["messages"])
        parallel = fields.get("parallel_tool_calls") is not False
        return Tools(parameters, None, parallel, self._config.call_id, earlier_calls)

    def _with_history(self, fields: Json) -> Json:
        if self._history is None:
            return fields
        return {**fields, "messages": self._history.rewrite(fields["messages"])}

    def _hiding_tools(self, fields: Json) -> Json:
        if self._needs_tools:
            return fields
        return {name: value for name, value in fields.items() if name != "tools"}
