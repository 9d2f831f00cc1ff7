"""Writes the beginning of the model's turn, so that the model goes on with a call or an answer."""

import re
from collections.abc import Sequence

from gateway.chat.syntax.grammar import Grammar
from gateway.chat.syntax.output import Tools
from gateway.chat.syntax.parser import Parser
from gateway.chat.syntax.prompting import as_object, begin_call, write_calls_so_far
from gateway.config.tool_formats import ToolFormatConfig
from gateway.core.events import Stage

# Each a name, and its arguments as JSON text.
Calls = Sequence[tuple[str, str]]

_ANY_NAME = "the_name_of_any_tool"


class Turn:
    """The model's turn after a rendered prompt, for one choice.

    `text` is the turn up to where a call or the answer begins: at first only what closes reasoning
    that the prompt left open, and later the model's own reasoning and content. The methods give
    the markup that follows it, all from the description of the format.
    """

    def __init__(
        self,
        grammar: Grammar,
        without_calls: Grammar,
        call_format: ToolFormatConfig | None,
        tools: Tools,
        prompt: str,
        prefill: str,
    ) -> None:
        """`call_format` is None if unknown. `prefill` is what the client wrote of this turn."""
        self.tools = tools
        self.knows_calls = call_format is not None
        self.call_format = config = call_format or ToolFormatConfig()
        # Whether a JSON schema can describe the arguments, or the whole call, as they are written.
        is_python = "({arguments})" in config.call[0]
        self.has_json_arguments = not (config.argument or config.quote or is_python)
        self.has_json_calls = config.call == ["{object}"] and not config.quote
        self.lists_calls = "[{calls}]" in config.around_all[0]
        self._grammar = grammar
        self._without_calls = without_calls
        self._prompt = prompt
        self._prefill = prefill
        self._has_reasoned = False
        block = grammar.block
        self._is_open = bool(block and block.is_open(prompt, prefill))
        self.text = ""
        if block and self._is_open:
            self.text = f"\n{block.end}\n\n" if prompt.endswith("\n") else block.end

    @property
    def reasoning_end(self) -> str | None:
        """The marker that would end the model's reasoning; None if it cannot reason here."""
        block, channels = self._grammar.block, self._grammar.channels
        if block:
            is_closed = self._prompt.rstrip().endswith((block.end, *filter(None, block.wrappers)))
            return block.end if self._is_open or not (is_closed or self._prefill) else None
        return channels.ends[0] if channels and not self._is_in_body() else None

    def keep(self, raw: str, reasoned: bool, content: str) -> None:
        """Take over the reasoning in the `raw` text of an unguided step, and its `content`."""
        block, channels, end = self._grammar.block, self._grammar.channels, self.reasoning_end
        if channels and end and reasoned:
            self.text = f"{raw.partition(end)[0]}{end}{channels.start}{channels.role}"
        elif block and end and (self._is_open or raw.lstrip().startswith(block.start)):
            reasoning = raw.partition(end)[0]
            # Models that put the marker on a line of its own leave an empty line after it.
            gap = "\n\n" if (self._prompt + reasoning).endswith("\n") else ""
            self.text = reasoning + end + gap
            self._has_reasoned = True
        if content and not (channels or self._grammar.wrappers):
            self.text += f"{content}\n"

    def begin_answer(self) -> str:
        """What stands between `text` and the first word of the answer."""
        block, channels = self._grammar.block, self._grammar.channels
        if channels:
            return "" if self._is_in_body() else channels.answer_header
        if not self._grammar.wrappers or self._is_in_body():
            return ""
        wraps = block is None or block.always_wraps or self._has_reasoned
        return self._grammar.wrappers[0] if wraps else ""

    def begin_call(self, name: str | None, earlier: Calls = ()) -> str:
        """A call up to its arguments. Without a `name`, as much as commits the model to a call."""
        config, channels = self.call_format, self._grammar.channels
        if not self.knows_calls:
            return self.begin_answer()
        if channels:
            earlier = ()  # Each call is a message of its own, and ends the turn.
        markup = begin_call(config, _decoded(earlier), name)
        if name is None and not markup.strip():
            # The format has no marker. Tokenizers join the last sign to the name, so it is left.
            markup = begin_call(config, (), _ANY_NAME).partition(_ANY_NAME)[0].rstrip(" .:=")
        return self._before_calls(name) + markup.rstrip(" ")

    def begin_json_calls(self) -> str:
        """What precedes the JSON of a format that `has_json_calls`."""
        if not self.knows_calls:
            return self.begin_answer()
        markup = begin_call(self.call_format, (), None)
        return self._before_calls(None) + markup.removesuffix("[" if self.lists_calls else " ")

    def after_calls(self, calls: Calls) -> str:
        """Whole calls, after which the model may write another or end its turn."""
        return self._before_calls(None) + write_calls_so_far(self.call_format, _decoded(calls))

    def quotes_arguments(self, raw: str) -> bool:
        """Whether `raw` has a call whose arguments are a string, where the format has an object."""
        if not self.knows_calls or not self.has_json_calls or self.lists_calls:
            return False
        return bool(re.search(rf'"{re.escape(self.call_format.arguments_key)}":\s*"\{{', raw))

    def parser(self, choice: int, prefix: str, *, reads_calls: bool = True) -> Stage | None:
        """A parser for what follows the prompt and `prefix`."""
        grammar = self._grammar if reads_calls else self._without_calls
        if grammar.is_plain:
            return None
        prefill = "" if prefix else self._prefill
        return Parser(grammar, self.tools, choice, self._prompt + prefix, prefill)

    def _before_calls(self, name: str | None) -> str:
        channels = self._grammar.channels
        if channels and self._is_in_body():
            return ""
        if channels and channels.body in self.call_format.call[0]:
            return " "  # The call is the rest of the header.
        if channels:
            return f" {channels.recipient}{name}{channels.body}" if name else channels.answer_header
        opener, closer, *_ = (*self._grammar.wrappers, "", "")
        return closer if opener and self._prompt.endswith(opener) else ""

    def _is_in_body(self) -> bool:
        """Whether the prompt has already begun the answer."""
        channels, wrappers = self._grammar.channels, self._grammar.wrappers
        starts = (channels.body,) if channels else tuple(filter(None, wrappers[:1]))
        return (bool(self._prefill) and not self._is_open) or self._prompt.endswith(starts)


def _decoded(calls: Calls) -> list[tuple[str, dict[str, object]]]:
    return [(name, as_object(arguments)) for name, arguments in calls]
