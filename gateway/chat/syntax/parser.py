"""The stage that splits one choice's raw text into reasoning, content and tool calls."""

import re

from gateway.chat.syntax.calls import CallRun
from gateway.chat.syntax.grammar import Grammar, Stretch
from gateway.chat.syntax.literals import Literals
from gateway.chat.syntax.output import Batch, Calls, CallSink, Draft, Prose, Tools
from gateway.chat.syntax.reasoning import Channels
from gateway.chat.syntax.scanner import Found, Reading, Scanner
from gateway.core.events import Event, Finish, Reasoning, Text

_MAX_UNREAD = 256  # Pieces.
_SIGN = re.compile(
    # Backticks that close again on their line are inline code, however many they are.
    r"(?P<fence>`{3,}+(?![^`\n]*+```)|~{3,}+)"
    r"(?:(?P<language>[\w+#.-]+)|[ \t]+[\w+#.-]+(?=\s*?\n)|(?=[ \t\r]*\n))"
    r"|`+|\n"
)


class Code:
    """The code block or inline code that the content so far ends in, if any.

    Most answers never need to know, so content is only collected, and read when a call begins.
    """

    __slots__ = ("_depth", "_unread", "delimiter", "is_empty", "record")

    def __init__(self) -> None:
        self._unread: list[str] = []
        self.record = self._unread.append  # Takes each piece of content.
        self.delimiter = ""  # What opened the code. Empty outside of code.
        self.is_empty = False  # Whether the code has only just begun.
        self._depth = 0  # Of fences. Models put one in another, although Markdown does not.

    @property
    def is_block(self) -> bool:
        return self._depth > 0

    def leave(self) -> None:
        self._unread.clear()
        self.delimiter, self._depth = "", 0

    def encloses(self, call: str) -> bool:
        """Whether a call that comes next, and begins with `call`, stands in code."""
        text = "".join(self._unread) + ("\n" if call.startswith("\n") else "")
        self._unread.clear()
        self._read(text)
        if text.endswith("`") and not self.delimiter:
            self.delimiter = "`"  # After a stray backtick, what seems to end code may begin it.
        return bool(self.delimiter)

    def compact(self) -> None:
        """Read the lines that are whole, so that a long answer is not kept in memory."""
        if len(self._unread) > _MAX_UNREAD and "\n" in self._unread[-1]:
            lines, newline, rest = "".join(self._unread).rpartition("\n")
            self._unread[:] = [rest]
            self._read(lines + newline)

    def _read(self, text: str) -> None:
        if not (self.delimiter or "`" in text or "~" in text):
            return
        # Inline code ends with its line, so of lines without a fence only the last one matters.
        earlier = text.rstrip().rpartition("\n")[0].rstrip()
        if earlier and not (earlier.endswith("`") or "```" in earlier or "~~~" in earlier):
            text = "…" + text[len(earlier) :]
        position = 0
        for sign in _SIGN.finditer(text):
            self.is_empty = self.is_empty and not text[position : sign.start()].strip()
            position = sign.end()
            if sign[0] != "\n":
                self._take(sign["fence"] or sign[0], bool(sign["fence"]), bool(sign["language"]))
            elif not (self._depth or self.is_empty):
                self.delimiter = ""
        self.is_empty = self.is_empty and not text[position:].strip()

    def _take(self, run: str, is_fence: bool, names_language: bool) -> None:
        """Enter or leave code at a `run` of backticks or tildes."""
        self.is_empty = False
        if self._depth and not run.startswith(self.delimiter):
            return
        if self._depth and not names_language:
            self._depth -= 1
            self.delimiter = self.delimiter if self._depth else ""
        elif not self._depth and run == self.delimiter:
            self.delimiter = ""
        elif is_fence or not self.delimiter:
            self._depth += is_fence
            self.delimiter, self.is_empty = run, True


# To read longer texts again and again would take quadratic time.
_MAX_REREAD = 1024
_PLAIN_WORDS = re.compile(r"[A-Za-z\s:]+")


class Parser:
    """Reads one choice's text from top to bottom, however it is cut into events."""

    __slots__ = (
        "_batch",
        "_calls",
        "_choice",
        "_code",
        "_content",
        "_grammar",
        "_hit_limit",
        "_is_answer",
        "_literals",
        "_overran",
        "_reading",
        "_reasoning",
        "_resting",
        "_scanner",
        "_tools",
        "_within",
        "_wrapped",
    )

    def __init__(
        self, grammar: Grammar, tools: Tools, choice: int, prompt: str = "", prefill: str = ""
    ) -> None:
        """`prefill` is the end of the prompt that the client wrote in the assistant's name."""
        self._grammar = grammar
        self._tools = tools
        self._choice = choice
        self._scanner = Scanner()
        self._literals = Literals(self._scanner, grammar.calls.quote if grammar.calls else None)
        self._batch = Batch(choice)
        self._code = Code()
        self._content = Prose(self._batch, Text)
        if grammar.calls:
            self._content.record = self._code.record
        self._reasoning = Prose(self._batch, Reasoning)
        self._calls = Calls(self._batch, tools)
        block = grammar.block
        self._wrapped = bool(grammar.wrappers) and (block is None or block.always_wraps)
        # Whether this text is marked as the answer to the user.
        self._is_answer = bool(grammar.answer_start) and prompt.endswith(grammar.answer_start)
        self._overran = False  # Whether a call has run past the end of its reasoning or its code.
        self._hit_limit = False  # If so, the end of the text is not the end of the answer.
        # The prose that is being read, and the same again while the scanner holds none of it back.
        self._within: tuple[Prose, Stretch] | None = None
        self._resting: tuple[Prose, Stretch] | None = None

        is_reasoning = bool(block and block.is_open(prompt, prefill))
        self._reasoning.trims_start = not (prefill and is_reasoning)
        self._content.started = bool(prefill) and not is_reasoning
        if grammar.channels:
            in_body = bool(prefill) or prompt.endswith(grammar.channels.body)
            self._reading = self._read_messages(grammar.channels, in_body)
        else:
            self._reading = self._read_turn(is_reasoning)

    def feed(self, events: list[Event]) -> list[Event]:
        # Most batches are one token of prose, which no reader needs to see.
        if self._resting and len(events) == 1:
            event = events[0]
            prose, stretch = self._resting
            if (
                type(event) is Text
                and event.choice == self._choice
                and not stretch.may_have_marker(text := event.text)
            ):
                prose.record(text)
                if prose.space or text[-1:].isspace():
                    self._code.compact()
                    text = prose.release(text)
                    return [prose.kind(event.choice, text)] if text else []
                return events if prose.kind is Text else [Reasoning(event.choice, text)]

        scanner = self._scanner
        for event in events:
            if type(event) is Text and event.choice == self._choice:
                scanner.add(event.text)
                next(self._reading, None)
            elif type(event) is Finish and event.choice == self._choice:
                self._batch.add(self._finish(event))
            else:
                self._batch.add(event)
        within = self._within
        self._resting = within if within and within[0].started and scanner.drained else None
        return self._batch.drain()

    def _finish(self, finish: Finish) -> Finish:
        scanner, calls = self._scanner, self._grammar.calls
        scanner.ended, self._hit_limit = True, finish.reason != "stop"
        # A client may stop at the closing marker, and that cuts nothing off.
        stopped_at = calls.boundary.match(str(finish.matched), 0) if calls else None
        at_closer = stopped_at is not None and stopped_at.kind == "closer"
        scanner.cut_short = self._hit_limit or not (finish.matched is None or at_closer)
        next(self._reading, None)
        self._reasoning.flush()
        if not self._calls.count:
            self._content.flush()
        if finish.reason == "stop" and self._calls.runnable:
            return Finish(finish.choice, "tool_calls", finish.matched)
        return finish

    def _read_turn(self, is_reasoning: bool) -> Reading[None]:
        if is_reasoning:
            gap = yield from self._scanner.spaces()
            edge = yield from self._scanner.peek(self._grammar.edge)
            if edge and edge.kind == "start":  # The model repeats what the prompt ended in.
                self._scanner.skip(len(edge.text))
            self._reasoning.write(gap)
            yield from self._read_reasoning()
        yield from self._read_answer()

    def _read_messages(self, channels: Channels, in_body: bool) -> Reading[None]:
        if in_body:
            yield from self._read_answer()
        while (yield from self._scanner.ahead()):
            if (yield from self._read_header(channels)) is self._reasoning:
                yield from self._read_reasoning()
            else:
                yield from self._read_answer()

    def _read_header(self, channels: Channels) -> Reading[Prose]:
        """Also reads the call, if the header names one. Returns where the body belongs."""
        scanner = self._scanner
        header: dict[str, str] = {}
        while "body" not in header:
            gap = yield from scanner.spaces()
            found = yield from scanner.peek(self._grammar.header)
            if found is None or (found.kind == "content_type" and "recipient" not in header):
                self._content.write(gap)
                break
            scanner.skip(len(found.text))
            header[found.kind] = found.fields.get("name", "")

        is_reasoning = channels.reasoning in (header.get("channel"), header.get("recipient"))
        prose = self._reasoning if is_reasoning else self._content
        if "body" in header and prose.started and not prose.space:
            prose.write("\n")
        recipient = header.get("recipient")
        self._is_answer = channels.answer in (header.get("channel"), recipient)
        names_tool = channels.tool_prefix is not None or "body" not in header
        if (
            names_tool
            and recipient
            and recipient not in ("user", channels.answer, channels.reasoning)
        ):
            name = recipient.removeprefix(channels.tool_prefix or "")
            is_tool = name != recipient or name in self._tools.parameters
            yield from scanner.spaces()
            if is_tool and (yield from self._read_arguments(name)):
                return self._content
            prose.write(f"{channels.recipient}{recipient} ")
        return prose

    def _read_reasoning(self) -> Reading[None]:
        grammar = self._grammar
        while found := (yield from self._read_prose(self._reasoning, grammar.reasoning)):
            if found.kind == "end" or (yield from self._read_calls_in_reasoning()):
                self._reasoning.space = ""
                self._content.trims_start = True
                if grammar.block:
                    yield from self._scanner.take(grammar.edge)
                    self._wrapped = bool(grammar.block.wrappers)
                return

    def _read_answer(self) -> Reading[None]:
        """Read up to the end of the message."""
        scanner, content = self._scanner, self._content
        self._code.leave()
        after_wrapper = False
        while True:
            if (after_wrapper or not content.started) and (yield from self._read_opening()):
                continue
            called = self._calls.count > 0
            stretch = self._grammar.answer(self._wrapped, not self._is_answer, called)
            found = yield from self._read_prose(content, stretch)
            if found is None or found.kind == "end":
                return
            after_wrapper = found.kind == "wrapper" and self._take_wrapper(found.text)
            if found.kind == "turn_end":
                scanner.skip(len(found.text))
            elif found.kind != "wrapper" and not (yield from self._read_calls_in_text(found)):
                content.write(scanner.skip(1))

    def _read_calls_in_text(self, start: Found) -> Reading[bool]:
        """Returns whether any text was consumed."""
        if start.kind == "fence":
            return (yield from self._read_fenced_calls())
        if not self._code.encloses(start.text):
            return (yield from self._read_calls(after_text=True))
        if self._overran or (self._code.is_block and start.kind == "unmarked_call"):
            return False
        return (yield from self._read_calls_in_code())

    def _take_wrapper(self, text: str) -> bool:
        """Returns whether it was one. A plain word, like `Answer:`, is one only at the start."""
        grammar, content = self._grammar, self._content
        self._scanner.skip(len(text))
        if content.started and _PLAIN_WORDS.fullmatch(text):
            content.write(text)
            return False
        self._is_answer = text == grammar.answer_start
        self._code.leave()
        content.trims_start = True
        content.space = content.space if text == grammar.wrappers[0] else ""
        return True

    def _read_opening(self) -> Reading[bool]:
        """Read what can only come before any content. Returns whether there was something."""
        scanner = self._scanner
        self._content.write((yield from scanner.spaces()))
        if edge := (yield from scanner.take(self._grammar.edge)):
            self._content.trims_start = True
            if edge.kind == "start":
                yield from self._read_reasoning()
            return True
        if self._tools.named and not self._calls.count and (yield from scanner.ahead()) == "{":
            return (yield from self._read_arguments(self._tools.named))
        if self._grammar.calls is None or self._is_answer:
            return False
        if (yield from scanner.ahead()) == "`":
            return (yield from self._read_fenced_calls())
        return (yield from self._read_calls(after_text=False))

    def _read_prose(self, prose: Prose, stretch: Stretch) -> Reading[Found | None]:
        self._within = (prose, stretch)
        found = yield from self._scanner.until(stretch.markers, prose.write)
        self._within = None
        return found

    def _read_arguments(self, name: str) -> Reading[bool]:
        """Read a call whose name is not in the text. Returns whether there was one."""
        if self._grammar.calls is None or (yield from self._scanner.ahead()) != "{":
            return False
        self._content.trims_start = True
        return (yield from self._new_run(self._calls).json_arguments(name))

    def _read_calls(self, after_text: bool) -> Reading[bool]:
        """Returns whether any text was consumed.

        After text, a call without an opening marker may be an example. It counts if it has its
        closing marker or ends the answer. So may `f()` at the start, which can begin a sentence.
        """
        draft, grammar = Draft(), self._grammar.calls
        may_be_prose = after_text or bool(grammar and grammar.is_python)
        run = self._new_run(self._calls, draft if may_be_prose else None)
        text, rest = yield from self._read_run(run)
        if draft.started:
            is_last = yield from self._is_last(rest)
            if not (draft.runnable and (run.saw_marker or is_last)):
                self._content.write(text)
                return True
            draft.send(self._calls)
        self._content.trims_start |= run.called
        self._content.write(rest)
        return bool(text)

    def _read_fenced_calls(self) -> Reading[bool]:
        """Some models write a code block in place of their markers, and then end the answer."""
        if self._overran:
            return False
        draft = Draft()
        run = self._new_run(draft)
        text, rest = yield from self._read_run(run, in_fence=True)
        if draft.runnable and not run.saw_marker and (yield from self._is_last(rest)):
            draft.send(self._calls)
            return True
        self._overran = len(text) > _MAX_REREAD and not draft.runnable
        self._scanner.put_back(text)
        return False

    def _read_calls_in_code(self) -> Reading[bool]:
        """They are examples, unless the code is never closed and so may be a slip."""
        scanner, code = self._scanner, self._code
        draft = Draft()
        text, rest = yield from self._read_run(self._new_run(draft))
        end = text.find("\n" * code.is_block + code.delimiter, 1)
        if end > 0 and (code.is_block or not draft.runnable):
            scanner.put_back(text[end:])  # An unclosed quote or tag ran on past the code.
            self._overran = len(text) - end > _MAX_REREAD
            text = text[:end]
        elif draft.runnable and not rest.strip() and not (code.is_block and code.is_empty):
            following = yield from scanner.ahead()
            ends_line = not code.is_block and "\n" in rest and following != "`"
            if ends_line or not (following or scanner.cut_short):
                code.leave()
                draft.send(self._calls)
                return True
        self._content.write(text)
        return bool(text)

    def _is_last(self, rest: str) -> Reading[bool]:
        """Whether the answer ends with a run of calls that left `rest` over."""
        return not (rest.strip() or (yield from self._scanner.ahead()) or self._hit_limit)

    def _read_calls_in_reasoning(self) -> Reading[bool]:
        """Returns whether they ended the reasoning. Those that it goes on from were only plans."""
        scanner, block = self._scanner, self._grammar.block
        assert block is not None
        if self._overran:  # To read the same text again and again would take quadratic time.
            self._reasoning.write(scanner.skip(1))
            return False
        draft = Draft()
        text, rest = yield from self._read_run(self._new_run(draft))
        before, end, after = text.partition(block.end)
        if end:  # An unclosed quote or tag ran on into the answer.
            scanner.put_back(end + after)
            self._overran = True
        elif draft.runnable and not rest.strip():
            following = yield from scanner.peek(self._grammar.after_draft)
            if following and following.kind == "done" and (following.text or not self._hit_limit):
                draft.send(self._calls)
                return True
        self._reasoning.write(before or scanner.skip(1))
        return False

    def _read_run(self, run: CallRun, in_fence: bool = False) -> Reading[tuple[str, str]]:
        """Returns the text that it consumed, and the part of that which belongs to no call."""
        self._scanner.start_recording()
        yield from run.read(in_fence)
        text = self._scanner.stop_recording()
        return text, run.left_over(text)

    def _new_run(self, sink: CallSink, unmarked_sink: Draft | None = None) -> CallRun:
        grammar = self._grammar.calls
        assert grammar is not None
        return CallRun(self._scanner, self._literals, grammar, self._tools, sink, unmarked_sink)
