"""Plans an answer that has demands to meet, one request to the replica (a step) at a time.

The only guide that every server takes is a JSON schema for the whole output. A turn is more than
that: reasoning, markers, several calls. So the turn is generated in steps. Each step's prompt ends
with the turn so far, and a guide covers only the part that is JSON. The model writes its own
format, and the replica's prefix cache makes a further step cheap.
"""

from collections.abc import Callable, Container, Generator
from dataclasses import dataclass, field, replace

from gateway.chat.guiding.demands import ANY_OBJECT, GUIDE_FIELDS, Demands, UnmetDemand, fault
from gateway.chat.syntax.grammar import Grammar
from gateway.chat.syntax.guided import arguments_schema, calls_schema
from gateway.chat.syntax.output import Tools
from gateway.chat.syntax.parser import Parser
from gateway.chat.syntax.prompting import as_object
from gateway.chat.syntax.turn import Turn
from gateway.config.tool_formats import ToolFormatConfig
from gateway.core.events import Arguments, CallStart, Event, Extra, Finish, Reasoning, Stage, Text
from gateway.core.parameters import Json


@dataclass(slots=True, kw_only=True)
class Step:
    """One request to the replica. It is also the stage that turns the raw text into events."""

    # For the replica.

    # The model's turn so far, which follows a rendered prompt.
    prefix: str = ""
    # Fields in place of the client's own guide. None keeps that guide.
    fields: Json | None = None
    stop: str | None = None
    # Whether the guide covers one call, in a format that could hold more.
    is_one_of_many: bool = False

    # For reading.

    parser: Stage | None = None
    # The end of `prefix` that begins a call. The parser reads it as if the model had written it.
    markup: str = ""
    # The calls in `markup`, which the client already has.
    earlier_calls: int = 0
    raw: list[str] = field(default_factory=list)

    # For sending.

    sends_text: bool = False
    # The tools whose calls go out as they arrive. Other calls wait until they have been checked.
    sends_calls: Container[str] = ()
    # Whether text beside calls is the model's to write. If not, it is left-over markup.
    keeps_text: bool = False
    # Whether an event shows that the rest of the step is of no use.
    ends_at: Callable[[Text | CallStart], bool] | None = None

    @property
    def guides_a_call(self) -> bool:
        """Whether the guide is ours."""
        return bool(self.fields)

    def applied_to(self, fields: Json) -> Json:
        """The fields of a request, with this step's guide."""
        if self.fields is None:
            return fields
        return {name: fields[name] for name in fields if name not in GUIDE_FIELDS} | self.fields

    def feed(self, events: list[Event]) -> list[Event]:
        is_first = not self.raw
        for event in events:
            if type(event) is Text:
                self.raw.append(event.text)
                if is_first and self.markup:
                    events, is_first = [Text(event.choice, self.markup), *events], False
        return self.parser.feed(events) if self.parser else events


@dataclass(slots=True)
class Call:
    """A call that the model wrote."""

    id: str
    name: str
    pieces: list[str] = field(default_factory=list)
    # Its number for the client, once it has begun to go out.
    number: int | None = None

    @property
    def arguments(self) -> str:
        return "".join(self.pieces)

    def repeats(self, other: "Call") -> bool:
        """Whether both ask for the same, however their arguments are spaced."""
        return self.name == other.name and as_object(self.arguments) == as_object(other.arguments)


class Outbox:
    """The events of one choice that are ready for the client, and the calls that it has got."""

    __slots__ = ("_events", "_max_calls", "calls", "choice")

    def __init__(self, choice: int, single_call: bool) -> None:
        self.choice = choice
        self.calls: list[Call] = []
        self._max_calls = 1 if single_call else None
        self._events: list[Event] = []

    @property
    def is_full(self) -> bool:
        """Whether the client takes no further call."""
        return len(self.calls) == self._max_calls

    def add(self, *events: Event) -> None:
        self._events += events

    def add_call(self, call: Call) -> None:
        """Calls are numbered here, because some are left out and some come from later steps."""
        call.number = len(self.calls)
        self.calls.append(call)
        self.add(CallStart(self.choice, call.number, call.id, call.name))
        if call.pieces:
            self.add(Arguments(self.choice, call.number, call.arguments))

    def drain(self) -> list[Event]:
        events, self._events = self._events, []
        return events


class StepOutput:
    """What one step produced. It sends what the step allows at once, and holds the rest."""

    __slots__ = ("_calls", "_held", "_notes", "_outbox", "_text", "finish", "refused", "step")

    def __init__(self, step: Step, outbox: Outbox) -> None:
        self.step = step
        self.finish: Finish | None = None  # It stays None if the step is ended early.
        self.refused = False  # Whether the model declined, in OpenAI's `refusal` field.
        self._outbox = outbox
        self._calls: dict[int, Call] = {}
        self._text: list[str] = []
        self._held: list[Event] = []
        # Log-probabilities and unknown fields. They share the fate of the event that follows.
        self._notes: list[Event] = []

    @property
    def text(self) -> str:
        return "".join(self._text)

    @property
    def calls(self) -> list[Call]:
        return list(self._calls.values())

    def passes(self, event: Event) -> bool:
        """Take a piece of prose that may go out as it is, which most tokens are."""
        if type(event) is Text and self.step.sends_text and not self._notes:
            self._text.append(event.text)
            return True
        return False

    def take(self, event: Event, *, may_end_early: bool) -> bool:
        """Returns whether the step is over."""
        step = self.step
        ends_at = step.ends_at if may_end_early else None
        if type(event) is Text:
            is_first = not self._text and not self._calls
            self._text.append(event.text)
            if is_first and ends_at and ends_at(event):
                return True
            self._route(event, step.sends_text)
        elif type(event) is Reasoning:
            self._route(event, True)
        elif type(event) is CallStart:
            if event.call >= step.earlier_calls:
                if ends_at and ends_at(event):
                    return True
                self._start_call(event)
        elif type(event) is Arguments:
            if call := self._calls.get(event.call):
                call.pieces.append(event.text)
                if call.number is not None:
                    self._route(Arguments(event.choice, call.number, event.text), True)
        elif type(event) is Finish:
            self.finish = event
            return True
        else:
            self.refused |= type(event) is Extra and bool(event.fields.get("refusal"))
            self._notes.append(event)
        return False

    def release(self, with_text: bool) -> None:
        """Send what has been held, apart from calls."""
        held, self._held, self._notes = self._held + self._notes, [], []
        self._outbox.add(*(event for event in held if with_text or type(event) is not Text))

    def _route(self, event: Event, is_sent: bool) -> None:
        if is_sent:
            self._outbox.add(*self._notes, event)
        else:
            self._held += (*self._notes, event)
        self._notes.clear()

    def _start_call(self, event: CallStart) -> None:
        # Calls keep their order, so one that waits makes all later ones wait.
        is_next = all(call.number is not None for call in self._calls.values())
        call = self._calls[event.call] = Call(event.id, event.name)
        if is_next and event.name in self.step.sends_calls and not self._outbox.is_full:
            self.release(self.step.keeps_text)
            self._outbox.add_call(call)


# Yields each step, and is sent what the step produced.
Steps = Generator[Step, StepOutput, None]

_PLAIN_FORMAT = ToolFormatConfig()
_PLAIN_JSON = Grammar(None, _PLAIN_FORMAT)  # Reads a call that is JSON and nothing else.


class Steering:
    """The last stage of a choice whose request has `Demands`.

    It is fed the events of `step`, and lets through those that meet the demands. If the step ends
    and the answer needs another, there is no `Finish`: `step` is replaced, and `is_between_steps`
    holds until `begin_step`. It raises `UnmetDemand` if no further step can help.
    """

    def __init__(
        self, demands: Demands, turn: Turn | None, choice: int, *, can_guide: bool, streams: bool
    ) -> None:
        """`turn` is None unless the gateway rendered the prompt. `streams`: the client does."""
        self._demands = demands
        self._turn = turn
        self._can_guide = can_guide
        self._streams = streams
        self._outbox = Outbox(choice, demands.single_call)
        # Where we can guide a forced call, it fits its schema even if the tool is not strict.
        guides_calls = demands.must_call and can_guide and turn is not None
        self._enforced = frozenset(demands.tools) if guides_calls else demands.strict
        self._has_reasoned = False
        self._finish = Finish(choice, "stop")
        self._steps = self._plan()
        self.step = next(self._steps)
        self._output = StepOutput(self.step, self._outbox)
        self.is_between_steps = False
        self._is_over = False

    def begin_step(self) -> None:
        """Say that the events from now on are those of the new `step`."""
        self.is_between_steps = False

    def feed(self, events: list[Event]) -> list[Event]:
        if self.is_between_steps or self._is_over or not events:
            return []
        if len(events) == 1 and self._output.passes(events[0]):
            return events
        is_last_batch = type(events[-1]) is Finish
        for event in events:
            self._has_reasoned |= type(event) is Reasoning
            if type(event) is CallStart:
                self._require_allowed(event.name)
            if self._output.take(event, may_end_early=not is_last_batch):
                self._advance()
                break
        return self._outbox.drain()

    def _require_allowed(self, name: str) -> None:
        if self._demands.must_not_call:
            raise _unmet("The replica ignored 'tool_choice: none', and called a tool")
        if name in self._demands.withheld:
            raise _unmet("The model called a tool that `allowed_tools` leaves out", name)

    def _advance(self) -> None:
        try:
            self.step = self._steps.send(self._output)
        except StopIteration:
            self._is_over = True
            self._outbox.add(self._finish)
        else:
            self._output = StepOutput(self.step, self._outbox)
            self.is_between_steps = True

    # The plan.

    def _plan(self) -> Steps:
        demands, turn = self._demands, self._turn
        is_guided_at_once = demands.must_call or (demands.guide and not demands.tools)
        if turn and turn.reasoning_end and is_guided_at_once:
            output = yield self._reasoning_step(turn)
            turn.keep("".join(output.step.raw), self._has_reasoned, "")
            # It may have gone on past its reasoning by itself, or have reached the limit in it.
            went_on = self._allowed_calls(output) if demands.must_call else output.text
            if output.finish and (went_on or (self._was_cut_short(output) and not output.text)):
                return (yield from self._settle(output))
        if turn and demands.must_call:
            output = yield self._forcing_step(turn)
        elif is_guided_at_once:
            output = yield self._answer_step()
        else:
            output = yield self._free_step()
            if turn:
                content = output.text if output.step.sends_text else ""
                turn.keep("".join(output.step.raw), self._has_reasoned, content)
        yield from self._settle(output)

    def _settle(self, output: StepOutput, calls: list[Call] | None = None) -> Steps:
        """Send what a step produced, or only its `calls`, or ask for better if it misses."""
        demands = self._demands
        self._finish = output.finish or Finish(self._outbox.choice, "stop")
        must_call = demands.must_call or output.step.guides_a_call
        if calls := calls or (self._allowed_calls(output) if must_call else output.calls):
            output.release(output.step.keeps_text)
            yield from self._settle_calls(output, calls)
        elif output.refused:
            output.release(with_text=True)
        elif must_call:
            yield from self._settle_missing_call(output)
        else:
            yield from self._settle_answer(output)

    def _settle_calls(self, output: StepOutput, calls: list[Call]) -> Steps:
        outbox, is_whole = self._outbox, self._finish.reason == "tool_calls"
        for call in calls:
            if call.number is None and outbox.is_full:
                continue
            reason = self._call_fault(call)
            # A client may stop at the closing marker, and that cuts nothing off.
            if reason and self._was_cut_short(output) and not is_whole:
                # The client may see how far a call got, but never a whole one that is wrong.
                if call.number is None and fault(call.arguments, ANY_OBJECT):
                    outbox.add_call(call)
                return
            if reason and (call.number is not None or not self._may_guide_a_call_after(output)):
                raise _unmet("The model's arguments do not fit the tool's schema", reason)
            if reason:
                again = yield self._arguments_step(call.name)
                for each in again.calls:
                    each.id = call.id
                yield from self._settle(again)
            elif call.number is None:
                call.pieces = call.pieces or ["{}"]
                outbox.add_call(call)
        if self._finish.reason == "tool_calls" and not is_whole and self._sent_a_broken_call():
            self._finish = Finish(outbox.choice, "stop")
        if self._turn and self._may_call_more(self._turn, output):
            yield from self._more_calls(self._turn, output.step.is_one_of_many)

    def _more_calls(self, turn: Turn, may_repeat: bool) -> Steps:
        """Show the model its calls in its own format, and ask whether it has another."""
        outbox = self._outbox
        markup = turn.after_calls([(call.name, call.arguments) for call in outbox.calls])
        step = self._continuing(turn, markup, earlier_calls=len(outbox.calls))
        output = yield step
        marker = turn.call_format.around_each[0].partition("{call}")[0].strip()
        has_begun = marker in "".join(step.raw)
        calls = self._allowed_calls(output) if has_begun else []
        if not may_repeat:  # A model that had ended its turn must not be led to do a thing twice.
            calls = [call for call in calls if not any(map(call.repeats, outbox.calls))]
        if calls:
            yield from self._settle(output, calls)
        elif marker and has_begun and output.finish and output.finish.reason == "length":
            self._finish = output.finish  # The client must know that a call is missing.

    def _settle_missing_call(self, output: StepOutput) -> Steps:
        can_try_again = self._may_guide_a_call_after(output)
        # Where we began the call, text is that beginning, which the limit has cut off.
        if self._was_cut_short(output) and (output.step.markup or not output.text):
            return
        if not can_try_again:
            raise _unmet("The model did not write the tool call that was demanded")
        name = self._only_tool()
        yield from self._settle((yield self._arguments_step(name) if name else self._call_step()))

    def _settle_answer(self, output: StepOutput) -> Steps:
        demands = self._demands
        was_cut_short = self._was_cut_short(output)
        if demands.guide and output.step.fields is not None:  # It was written without the guide.
            if not demands.needs_no_guide(output.text) and (output.text or not was_cut_short):
                return (yield from self._settle((yield self._answer_step())))
        elif not was_cut_short and (reason := demands.answer_fault(output.text)):
            raise _unmet(f"The model's answer does not fit '{demands.field}'", reason)
        output.release(with_text=True)

    def _was_cut_short(self, output: StepOutput) -> bool:
        return self._demands.is_cut_short(output.finish)

    def _sent_a_broken_call(self) -> bool:
        return any(fault(call.arguments, ANY_OBJECT) for call in self._outbox.calls)

    def _allowed_calls(self, output: StepOutput) -> list[Call]:
        return [call for call in output.calls if call.name in self._demands.tools]

    def _call_fault(self, call: Call) -> str | None:
        arguments = call.arguments or "{}"
        if call.name in self._enforced:
            return fault(arguments, arguments_schema(self._demands.tools[call.name]))
        return fault(arguments, ANY_OBJECT) if self._demands.must_call else None

    def _may_guide_a_call_after(self, output: StepOutput) -> bool:
        """A chat route starts its turn afresh, so it could only write the first call again."""
        was_guided = output.step.guides_a_call
        return self._can_guide and not was_guided and bool(self._turn or not self._outbox.calls)

    def _may_call_more(self, turn: Turn, output: StepOutput) -> bool:
        step, raw = output.step, "".join(output.step.raw)
        if self._was_cut_short(output) or self._outbox.is_full or step.earlier_calls:
            return False
        if step.is_one_of_many:
            # The guide ended the output. More than JSON shows that the model ended it.
            return fault(raw, ANY_OBJECT) is None
        # Some models have learned a second style, with quoted arguments and only one call a turn.
        is_whole = self._finish.reason == "tool_calls" and not step.guides_a_call
        return is_whole and turn.quotes_arguments(raw)

    def _only_tool(self) -> str | None:
        tools = self._demands.tools
        return next(iter(tools)) if len(tools) == 1 else None

    # The steps.

    def _reasoning_step(self, turn: Turn) -> Step:
        """Unguided, up to the end of the reasoning, or until it is clear that there is none."""

        def ends_at(event: Text | CallStart) -> bool:
            # A client that waits for the whole answer loses nothing if a good one is left to run.
            is_promising = type(event) is CallStart or (
                type(event) is Text and event.text.lstrip().startswith(("{", "["))
            )
            return self._streams or not is_promising

        parser = turn.parser(self._outbox.choice, "")
        return Step(fields={}, stop=turn.reasoning_end, parser=parser, ends_at=ends_at)

    def _free_step(self) -> Step:
        """The model decides between calls and text. A guide would leave it no way to call."""
        demands, turn = self._demands, self._turn
        return Step(
            fields={} if demands.guide else None,
            parser=turn.parser(self._outbox.choice, "") if turn else None,
            sends_text=not demands.guide,
            keeps_text=not demands.guide,
            sends_calls=_AllBut(demands.strict),
        )

    def _answer_step(self) -> Step:
        """The request as the client made it, with its own guide or `tool_choice`."""
        demands, turn = self._demands, self._turn
        prefix = turn.text + turn.begin_answer() if turn else ""
        # What looks like a call within a JSON answer is a part of it.
        reads_calls = demands.schema is None and demands.choices is None
        return Step(
            prefix=prefix,
            parser=turn.parser(self._outbox.choice, prefix, reads_calls=reads_calls)
            if turn
            else None,
            sends_text=not demands.must_call,
            keeps_text=True,
            sends_calls=demands.tools.keys() - demands.strict,
        )

    def _forcing_step(self, turn: Turn) -> Step:
        """Begins with the model's own marker, and guides what is JSON in its own format."""
        demands = self._demands
        if self._can_guide and demands.named and turn.has_json_arguments:
            return replace(self._arguments_step(demands.named), sends_calls=demands.tools)
        if self._can_guide and turn.has_json_calls:
            as_list = turn.lists_calls or not turn.knows_calls
            schema = calls_schema(
                demands.tools, turn.call_format, as_list=as_list, single=demands.single_call
            )
            step = self._continuing(turn, turn.begin_json_calls())
            return replace(
                step, fields=_guide(schema), sends_calls=demands.tools, is_one_of_many=not as_list
            )
        step = self._continuing(turn, turn.begin_call(self._only_tool()))
        return replace(step, sends_calls=demands.tools.keys() - self._enforced)

    def _arguments_step(self, name: str) -> Step:
        """The arguments of one call, under the tool's schema."""
        earlier = [(call.name, call.arguments) for call in self._outbox.calls]
        markup = self._turn.begin_call(name, earlier) if self._turn else ""
        return self._json_step(markup, arguments_schema(self._demands.tools[name]), name)

    def _call_step(self) -> Step:
        """The last resort for a call of any tool: name and arguments as plain JSON."""
        schema = calls_schema(self._demands.tools, _PLAIN_FORMAT, as_list=False)
        return self._json_step(self._turn.begin_answer() if self._turn else "", schema, None)

    def _json_step(self, markup: str, schema: Json, name: str | None) -> Step:
        turn = self._turn
        tools = replace(turn.tools if turn else Tools(self._demands.tools), named=name)
        return Step(
            prefix=turn.text + markup if turn else "",
            # A chat route would use the guide of its own `tool_choice`, and not ours.
            fields=_guide(schema) | ({} if turn else {"tool_choice": "none"}),
            parser=Parser(_PLAIN_JSON, tools, self._outbox.choice),
            ends_at=_is_text,
        )

    def _continuing(self, turn: Turn, markup: str, earlier_calls: int = 0) -> Step:
        """An unguided step that goes on from `markup`. Text in place of a call ends it."""
        return Step(
            prefix=turn.text + markup,
            fields={},
            parser=turn.parser(self._outbox.choice, turn.text),
            markup=markup,
            earlier_calls=earlier_calls,
            ends_at=_is_text,
        )


class _AllBut:
    """Every name but some. The client is told even of a call of a tool that it lacks."""

    def __init__(self, names: frozenset[str]) -> None:
        self._names = names

    def __contains__(self, name: object) -> bool:
        return name not in self._names


def _is_text(event: Text | CallStart) -> bool:
    return type(event) is Text


def _guide(schema: Json) -> Json:
    named = {"name": "tool_call", "schema": schema}
    return {"response_format": {"type": "json_schema", "json_schema": named}}


def _unmet(what: str, reason: str = "") -> UnmetDemand:
    return UnmetDemand(what if reason else f"{what}.", quoting=reason)
