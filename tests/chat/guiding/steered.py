"""Steers an answer in-process, with a function or a list of replies in place of the replica."""

from dataclasses import dataclass

from gateway.chat.guiding import Steering, demands_of
from gateway.core.events import Finish, Text, collect
from gateway.core.requests import TextRequest
from tests.chat.syntax.answers import QUESTION, Answer


def demands(is_relayed=False, **fields):
    request = TextRequest("m", "chat", {"messages": QUESTION, **fields})
    return demands_of(request, is_relayed=is_relayed)


def guide_of(step):
    """The schema that the gateway itself sends with a step."""
    return step.fields["response_format"]["json_schema"]["schema"] if step.guides_a_call else None


@dataclass
class Steered:
    steps: list
    events: list  # What the client got, also when the steering raised.

    @property
    def answer(self):
        (choice,) = collect(self.events).choices
        calls = [(call.name, call.arguments) for call in choice.calls.values()]
        return Answer(choice.text, choice.reasoning, calls, choice.finish.reason)

    @property
    def prefixes(self):
        return [step.prefix for step in self.steps]


def steer(syntax, replies, *, prompt="A:", can_guide=True, streams=True, into=None, **fields):
    """Without `syntax`, the replica's own chat route answers.

    A reply is text, which arrives a character at a time, or a list of events.
    """
    turn = syntax.plan({"messages": QUESTION, **fields}).turn(prompt) if syntax else None
    steering = Steering(
        demands(not syntax, **fields), turn, 0, can_guide=can_guide, streams=streams
    )
    steered = into or Steered([], [])
    while not steered.steps or steering.is_between_steps:
        steering.begin_step()
        step = steering.step
        reply = replies(step) if callable(replies) else replies[len(steered.steps)]
        steered.steps.append(step)
        if isinstance(reply, str):
            reply = [Text(0, each) for each in reply.partition(step.stop or "\0")[0]]
        if not (reply and isinstance(reply[-1], Finish)):
            reply = [*reply, Finish(0, "stop")]
        for event in reply:
            steered.events += steering.feed(step.feed([event]))
    assert [type(event) for event in steered.events].index(Finish) == len(steered.events) - 1
    assert callable(replies) or len(steered.steps) == len(replies)
    return steered
