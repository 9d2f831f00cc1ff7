"""Compares an answer with what its replica generates for that request."""

import enum

from benchmarks.soak.reading import read
from benchmarks.soak.site import MODELS
from tests.support.answers import user
from tests.support.replicas import chatml, tokenize


class Verdict(enum.Enum):
    RIGHT = "right"
    REFUSED = "a mistake, refused"
    LEFT = "the client left"
    BROKEN = "an error event, where resuming is unsound"
    WRONG = "WRONG"
    CUT = "SILENTLY CUT OR MALFORMED"
    FAILED = "FAILED NEEDLESSLY"


FAULTS = (Verdict.WRONG, Verdict.CUT, Verdict.FAILED)
_HEARTBEAT = 14.9


def judge(order, response, waited, was_harmed):
    """`waited` is the time to the first byte. `was_harmed(model)` is about the request's time."""
    try:
        reading = read(response, order.front)
    except (AssertionError, LookupError, ValueError):
        return Verdict.CUT
    if order.is_mistake:
        return Verdict.REFUSED if response.status_code == 400 else Verdict.WRONG
    # After a heartbeat, it is too late for the header that names a fallback.
    named = response.headers.get("x-gateway-fallback")
    fallbacks = MODELS[order.model][2].get("fallback", []) if waited >= _HEARTBEAT else []
    verdicts = [
        _judge_as(teller, order, reading, was_harmed(teller))
        for teller in (named or order.model, *fallbacks)
    ]
    return min(verdicts, key=list(Verdict).index)


def _judge_as(teller, order, reading, was_harmed):
    written, reason = _expected(teller, order)
    texts = [_written(choice) for choice in reading.choices]
    if not all(written.startswith(text) for text in texts):
        return Verdict.WRONG
    if reading.error is not None:
        had_begun = order.stream and any(texts)
        excused = had_begun and was_harmed and not _can_resume(teller, order)
        return Verdict.BROKEN if excused else Verdict.FAILED
    if texts != [written] * order.n or not all(c.finish_reason for c in reading.choices):
        return Verdict.CUT
    if {choice.finish_reason for choice in reading.choices} != {reason}:
        return Verdict.WRONG
    return Verdict.RIGHT if _usage_is_right(teller, order, reading.usage) else Verdict.WRONG


def _expected(teller, order):
    words = order.story.words(teller, order.top_k)
    if order.story.call:
        return f'note({{"text":"{words}"}}', "tool_calls"
    if order.stop and order.stop in words:
        return words[: words.index(order.stop)], "stop"
    return words[: order.limit], "length" if order.limit < len(words) else "stop"


def _written(choice):
    """The text and the calls as one string, of which a broken answer has a prefix."""
    return choice.text + "".join(f"{c['name']}({_squeezed(c['arguments'])}" for c in choice.calls)


def _squeezed(arguments):
    return arguments.replace('": "', '":"')


def _can_resume(teller, order):
    return order.seed is None and MODELS[teller][1] > 1


def _usage_is_right(teller, order, usage):
    if usage is None:
        return False
    text = order.story.text(teller, order.top_k)
    if order.stop and order.stop in text:
        text = text[: text.index(order.stop) + len(order.stop)]
    prompt = order.story.prompt
    if order.front not in ("completions", "triton"):
        prompt = chatml([user(prompt)])
    # A template writes the tools before the conversation.
    prompt_is_right = (
        usage[0] > len(tokenize(prompt)) if order.story.call else usage[0] == len(tokenize(prompt))
    )
    return prompt_is_right and usage[1] == order.n * min(len(text), order.limit)
