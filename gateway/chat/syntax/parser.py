"""The stage that splits one choice's raw text into reasoning, content and tool calls."""

from gateway.chat.syntax.calls import CallRun
from gateway.chat.syntax.grammar import Grammar, Stretch
from gateway.chat.syntax.literals import Literals
from gateway.chat.syntax.markers import Found
from gateway.chat.syntax.output import Batch, Calls, CallSink, Draft, Prose, Tools
from gateway.chat.syntax.reasoning import Channels
from gateway.chat.syntax.scanner import Reading, Scanner
from gateway.core.events import Event, Finish, Reasoning, Text


class Parser:
    __slots__ = (
        "_batch",
        "_calls",
        "_choice",
        "_content",
        "_grammar",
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
        self._content = Prose(self._batch, Text)
        self._reasoning = Prose(self._batch, Reasoning)
        self._calls = Calls(self._batch, tools)
        block = grammar.block
        self._wrapped = bool(block and block.wrappers and block.always_wraps)
        self._overran = False  # Whether a call in reasoning has run past the reasoning's end.
        # The prose that is being read, and the same again while nothing of it is held back.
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
                and not stretch.needs_reading(event.text)
            ):
                return events if prose.kind is Text else [Reasoning(event.choice, event.text)]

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
        rests = within and scanner.drained and within[0].started and not within[0].space
        self._resting = within if rests else None
        return self._batch.drain()

    def _finish(self, finish: Finish) -> Finish:
        scanner, calls = self._scanner, self._grammar.calls
        scanner.ended = True
        # A client may stop at the closing marker, and that cuts nothing off.
        stopped_at = calls.boundary.match(str(finish.matched), 0) if calls else None
        at_closer = stopped_at is not None and stopped_at.kind == "closer"
        scanner.cut_short = finish.reason != "stop" or not (finish.matched is None or at_closer)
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
        recipient = header.get("recipient", "user")
        names_tool = channels.tool_prefix is not None or "body" not in header
        if names_tool and recipient not in ("user", channels.reasoning):
            name = recipient.removeprefix(channels.tool_prefix or "")
            is_tool = name != recipient or name in self._tools.parameters
            yield from scanner.spaces()
            if is_tool and (yield from self._read_arguments(name)):
                return self._content
            prose.write(f"to={recipient} ")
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
        scanner, grammar = self._scanner, self._grammar
        while True:
            if not self._content.started and (yield from self._read_opening()):
                continue
            stretch = grammar.wrapped_answer if self._wrapped else grammar.answer
            found = yield from self._read_prose(self._content, stretch)
            if found is None or found.kind == "end":
                return
            if found.kind == "wrapper":
                scanner.skip(len(found.text))
            elif not (yield from self._read_calls(after_text=True)):
                self._content.write(scanner.skip(1))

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
        return bool(self._grammar.calls) and (yield from self._read_calls(after_text=False))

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
        closing marker or ends the answer.
        """
        scanner = self._scanner
        draft = Draft()
        run = self._new_run(self._calls, draft if after_text else None)
        text, rest = yield from self._read_run(run)
        if draft.started:
            is_last = not rest.strip() and not (yield from scanner.ahead())
            if not (draft.runnable and (run.saw_marker or is_last)):
                self._content.write(text)
                return True
            draft.send(self._calls)
        self._content.trims_start |= run.called
        self._content.write(rest)
        return bool(text)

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
            if following and following.kind == "done":
                draft.send(self._calls)
                return True
        self._reasoning.write(before or scanner.skip(1))
        return False

    def _read_run(self, run: CallRun) -> Reading[tuple[str, str]]:
        """Returns the text that it consumed, and the part of that which belongs to no call."""
        self._scanner.start_recording()
        yield from run.read()
        text = self._scanner.stop_recording()
        return text, run.left_over(text)

    def _new_run(self, sink: CallSink, unmarked_sink: Draft | None = None) -> CallRun:
        grammar = self._grammar.calls
        assert grammar is not None
        return CallRun(self._scanner, self._literals, grammar, self._tools, sink, unmarked_sink)
