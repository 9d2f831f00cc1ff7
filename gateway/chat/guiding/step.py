"""One step of a steered answer: what the replica is asked, and what becomes of its events."""

from collections.abc import Callable, Container
from dataclasses import dataclass, field

from gateway.chat.guiding.demands import GUIDE_FIELDS
from gateway.chat.syntax.prompting import as_object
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
