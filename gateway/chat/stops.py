"""Ends an answer at a stop string, wherever the chunks were cut."""

import re
from functools import lru_cache

from gateway.core.events import CallStart, Event, Finish, Text


@lru_cache(maxsize=256)
def _beginnings(stops: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("[" + "".join({re.escape(stop[0]) for stop in stops}) + "]")


class StopMatcher:
    """A stage for one choice. It holds back only text that may yet become a stop string.

    `stops` are the client's, and are reported; `end_tokens` are the template's, and never shown.
    """

    __slots__ = ("_all", "_beginning", "_held", "_include", "_stops", "stopped")

    def __init__(self, stops: list[str], end_tokens: tuple[str, ...], include: bool) -> None:
        self._stops = stops
        self._all = (*stops, *end_tokens)
        self._beginning = _beginnings(self._all).search
        self._include = include
        self._held = ""
        self.stopped = False

    def feed(self, events: list[Event]) -> list[Event]:
        passed: list[Event] = []
        for event in events:
            if self.stopped:
                break
            if type(event) is Text and (self._held or self._beginning(event.text)):
                self._match(event.choice, self._held + event.text, passed)
            elif type(event) is Finish:
                self._finish(event, passed)
            else:
                passed.append(event)
        return passed

    def _match(self, choice: int, text: str, passed: list[Event]) -> None:
        # The stop that ends first wins, as it would if the text came a character at a time.
        found = [(at + len(stop), at, stop) for stop in self._all if (at := text.find(stop)) >= 0]
        if not found:
            start = self._unfinished_stop(text)
            self._held = text[start:]
            if start:
                passed.append(Text(choice, text[:start]))
            return
        end, start, stop = min(found)
        is_clients = stop in self._stops
        if text := text[: end if is_clients and self._include else start]:
            passed.append(Text(choice, text))
        passed.append(Finish(choice, "stop", stop if is_clients else None))
        self.stopped = True

    def _unfinished_stop(self, text: str) -> int:
        start = max(0, len(text) - max(map(len, self._all)) + 1)
        while candidate := self._beginning(text, start):
            start = candidate.start()
            tail = text[start:]
            if any(stop.startswith(tail) for stop in self._all):
                return start
            start += 1
        return len(text)

    def _finish(self, finish: Finish, passed: list[Event]) -> None:
        if self._held:
            passed.append(Text(finish.choice, self._held))
        if len(self._all) > len(self._stops) and finish.matched not in (None, *self._stops):
            finish = Finish(finish.choice, finish.reason)
        passed.append(finish)


class AnswerStops(StopMatcher):
    """Comes after the parser, so that stop strings end the answer and never the reasoning."""

    __slots__ = ("_called",)

    def __init__(self, stops: list[str], include: bool) -> None:
        super().__init__(stops, (), include)
        self._called = False

    def feed(self, events: list[Event]) -> list[Event]:
        passed: list[Event] = []
        for event in events:
            if type(event) is CallStart and not self.stopped:
                if self._held:
                    passed.append(Text(event.choice, self._held))
                self._held, self._called = "", True
            passed += super().feed([event])
        if self.stopped and self._called and passed and type(last := passed[-1]) is Finish:
            passed[-1] = Finish(last.choice, "tool_calls", last.matched)
        return passed
