"""Reads a run of tool calls with the markup around them.

A call begins only once its name is whole and its arguments have begun. Until then it is text, and
is handed back as such. From then on its arguments stream, and nothing closes them but the model.
"""

import json
from dataclasses import dataclass

from gateway.chat.syntax.grammar import CallGrammar
from gateway.chat.syntax.literals import Literals, as_json, escape
from gateway.chat.syntax.output import CallSink, Draft, Tools
from gateway.chat.syntax.scanner import Found, Markers, Pattern, Reading, Scanner, exact, loose
from gateway.chat.syntax.tagged import Schema, TaggedCall, typed

_FENCE = Markers(fence=[exact("```json"), exact("```")])
# Templates write any key as a keyword, also one with spaces.
_BARE_KEYWORD = Pattern((r"""(?P<key>[\w$@][^=(),"'\n<>{}]{0,127})""", "="), closed=True)
_KEYWORD = Markers(keyword=[_BARE_KEYWORD, loose('"{key}" =')], end=[exact(")")])
_BOOKKEEPING = frozenset({"type", "id", "call_id", "tool_call_id", "index"})


@dataclass(slots=True)
class _Envelope:
    """What has been read of a JSON object that should hold a name and arguments."""

    name: str | None = None
    early_arguments: str | None = None  # Those that came before the name.
    other_keys: int = 0
    called: bool = False


class CallRun:
    """The reader of one series of calls, and of the markup between them.

    Without a marker before it, a call must name one of the request's tools. Such a call goes to
    `unmarked_sink`, and so do all that follow it in the run.
    """

    def __init__(
        self,
        scanner: Scanner,
        literals: Literals,
        grammar: CallGrammar,
        tools: Tools,
        sink: CallSink,
        unmarked_sink: Draft | None = None,
    ) -> None:
        self._scanner = scanner
        self._literals = literals
        self._grammar = grammar
        self._tools = tools
        self._sink = sink
        self._unmarked_sink = unmarked_sink
        self._marked = False
        self._open: set[str] = set()  # Fences and brackets whose end belongs to the run.
        self.called = False
        self.saw_marker = False
        self._start = self._end = scanner.consumed  # What lies beyond the end is text after all.
        self._strays: list[tuple[int, int]] = []  # So are these parts of a call's object.

    def left_over(self, text: str) -> str:
        """Of the `text` that `read` consumed, what belongs to no call."""
        spans = [span for span in self._strays if span[1] <= self._end]
        spans.append((self._end, self._start + len(text)))
        return "".join(text[start - self._start : end - self._start] for start, end in spans)

    def read(self, in_fence: bool = False) -> Reading[None]:
        """`in_fence` lets the run begin with a code fence, which otherwise needs a marker first."""
        scanner = self._scanner
        may_open_fence = in_fence
        while True:
            yield from scanner.spaces()
            found = yield from scanner.peek(self._grammar.framing)
            if found is None or found.kind in ("head", "marked_head"):
                if not (yield from self._call(found)):
                    return
                self.called = True
                self._end = scanner.consumed
            elif found.kind == "stop" or (
                found.kind == "fence" and not (may_open_fence or "fence" in self._open)
            ):
                return
            else:
                scanner.skip(len(found.text))
                if self._closes(found) and self.called:
                    self._end = scanner.consumed
            may_open_fence = found is not None and found.kind == "opener"

    def _closes(self, found: Found) -> bool:
        """Take note of markup. Returns whether it is the end of something."""
        if found.kind in ("opener", "closer"):
            self.saw_marker = True
            self._marked = found.kind == "opener"
            return found.kind == "closer"
        pair = "fence" if found.kind == "fence" else found.text.replace("]", "[")
        if pair in self._open and found.text != "[":
            self._open.remove(pair)
            return True
        if found.kind == "fence" or found.text == "[":
            self._open.add(pair)
        return found.kind == "turn_end"

    def _call(self, head: Found | None) -> Reading[bool]:
        scanner, grammar, offered = self._scanner, self._grammar, self._tools.parameters
        head = head or (yield from self._irregular_head())
        if head and (head.kind == "marked_head" or grammar.marks_late):
            self._marked = self.saw_marker = True
        in_brackets = grammar.bracket_marks and "[" in self._open
        if self._unmarked_sink and not (self._marked or self.called or in_brackets):
            self._sink = self._unmarked_sink

        if head is None or not (self._marked or head.field("name") in offered):
            return (yield from scanner.ahead()) == "{" and (yield from self._object())
        name = self._take_name(head)
        if head.closes_itself:
            return self._whole_call(name, "{}")
        if grammar.tags:
            call = TaggedCall(
                scanner, self._literals, grammar.tags, Schema(offered.get(name)), self._sink
            )
            called = yield from call.read(name, name in offered)
        elif grammar.is_python:
            return (yield from self._python_arguments(name))
        else:
            called = yield from self.json_arguments(name)
        if called:
            yield from scanner.take(grammar.tail)
        return called

    def _irregular_head(self) -> Reading[Found | None]:
        """The head of a call that begins with its name, or has lost a marker."""
        scanner, grammar, offered = self._scanner, self._grammar, self._tools.parameters
        head = None
        if grammar.name_first and (
            self._marked or grammar.marks_late or (yield from scanner.sees(offered))
        ):
            head = yield from scanner.peek(grammar.name_first)
        if head is None and self._marked:
            damaged = yield from scanner.peek(grammar.damaged_head)
            head = damaged if damaged and damaged.field("name") in offered else None
        return head

    def _take_name(self, head: Found) -> str:
        """Consume `head`. Where the marker before the first key is missing, leave that key."""
        name, offered = head.field("name"), self._tools.parameters
        key = ""
        if self._grammar.tags and name not in offered and head.text.endswith(name):
            rests = ((name[len(tool) :], tool) for tool in offered if name.startswith(tool))
            key = next((rest for rest, tool in rests if Schema(offered[tool]).declares(rest)), "")
        self._scanner.skip(len(head.text) - len(key))
        return name.removesuffix(key)

    def json_arguments(self, name: str) -> Reading[bool]:
        """Read a call whose name is known. Returns whether there was one."""
        scanner = self._scanner
        yield from scanner.spaces()
        if (yield from scanner.take(_FENCE)):
            self._open.add("fence")
            yield from scanner.spaces()
        if (yield from scanner.ahead()) == "{":
            self._sink.start(name)
            if (yield from self._literals.read(self._sink.write)):
                self._sink.complete()
            else:
                # The client gets garbled arguments in full, to see what went wrong.
                yield from scanner.until(self._grammar.boundary, self._sink.write)
            return True
        following = yield from scanner.peek(self._grammar.boundary)
        if following and following.kind == "closer" and name in self._tools.parameters:
            return self._whole_call(name, "{}")
        return self._whole_call(name, _as_arguments((yield from self._literals.collect())))

    def _whole_call(self, name: str, arguments: str | None) -> bool:
        if arguments is None:
            return False
        self._sink.start(name)
        self._sink.write(arguments)
        self._sink.complete()
        return True

    def _object(self) -> Reading[bool]:
        """`{"name": …, "arguments": …}`, in any order, and perhaps within `{"function": …}`."""
        scanner = self._scanner
        envelope = _Envelope()
        scanner.skip(1)
        depth = 1
        while depth:
            yield from scanner.spaces()
            character = yield from scanner.ahead()
            if character in (",", "}"):
                scanner.skip(1)
                depth -= character == "}"
                continue
            start, other_keys = scanner.consumed, envelope.other_keys
            key = yield from self._key()
            if key == "function" and (yield from scanner.ahead()) == "{":
                scanner.skip(1)
                depth += 1
            elif key is None or not (yield from self._member(key, envelope)):
                self._strays.append((start, scanner.consumed))
                break
            elif envelope.other_keys > other_keys:
                self._strays.append((start, scanner.consumed))
        if envelope.called or envelope.name is None:
            return envelope.called
        without_arguments = self._marked and not depth and not envelope.other_keys
        return without_arguments and self._whole_call(envelope.name, "{}")

    def _key(self) -> Reading[str | None]:
        if (yield from self._scanner.ahead()) not in ('"', "'") and not self._marked:
            return None
        pieces: list[str] = []
        if not (yield from self._literals.key(pieces.append)):
            return None
        key: str = json.loads("".join(pieces).rstrip().removesuffix(":"))
        return key

    def _member(self, key: str, envelope: _Envelope) -> Reading[bool]:
        """Returns whether the object can still be a call."""
        grammar = self._grammar
        if key in grammar.arguments_keys and not envelope.called:
            if envelope.name is not None:
                envelope.called = yield from self.json_arguments(envelope.name)
                return envelope.called
            envelope.early_arguments = _as_arguments((yield from self._literals.collect()))
            return envelope.early_arguments is not None
        if key in grammar.name_keys and envelope.name is None:
            literal = yield from self._literals.collect()
            name = json.loads(literal) if literal and literal[0] == '"' else ""
            if not (
                name in self._tools.parameters or (self._marked and name.isprintable() and name)
            ):
                return False
            envelope.name = name
            envelope.called = self._whole_call(name, envelope.early_arguments)
            return True
        if key not in _BOOKKEEPING:
            envelope.other_keys += 1
            if not self._marked:
                return False
        return (yield from self._literals.collect()) is not None

    def _python_arguments(self, name: str) -> Reading[bool]:
        scanner, sink = self._scanner, self._sink
        yield from scanner.spaces()
        found = yield from scanner.take(_KEYWORD)
        if found is None:
            return False
        sink.start(name)
        sink.write("{")
        schema, separator = Schema(self._tools.parameters.get(name)), ""
        while found and found.kind == "keyword":
            key = found.fields["key"].strip()
            sink.write(f'{separator}"{escape(key)}": ')
            separator = ", "
            yield from scanner.spaces()
            if not (yield from self._python_value(schema.member(key).types)):
                return True
            yield from scanner.spaces()
            if (yield from scanner.ahead()) == ",":
                scanner.skip(1)
                yield from scanner.spaces()
            found = yield from scanner.take(_KEYWORD)
        if found:
            sink.write("}")
            sink.complete()
        return True

    def _python_value(self, types: frozenset[str]) -> Reading[bool]:
        """Some templates teach a model to quote every value, so the schema tells its type."""
        if "string" in types or (yield from self._scanner.ahead()) not in ('"', "'"):
            return (yield from self._literals.read(self._sink.write))
        pieces: list[str] = []
        whole = yield from self._literals.read(pieces.append)
        self._sink.write(typed("".join(pieces), types) if whole else "".join(pieces))
        return whole


def _as_arguments(literal: str | None) -> str | None:
    """The object that `literal` is, or holds as a string."""
    if literal in ("null", '""'):
        return "{}"
    if literal and literal[0] == '"':
        literal = as_json(json.loads(literal))
    return literal if literal and literal[0] == "{" else None
