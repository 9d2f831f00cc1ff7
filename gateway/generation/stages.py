"""Small stages that emulate what a replica lacks."""

from gateway.core.events import Event, Logprobs, Text


class Echo:
    def __init__(self, choice: int, prompt: str) -> None:
        self._first: list[Event] = [Text(choice, prompt)]

    def feed(self, events: list[Event]) -> list[Event]:
        if events and self._first:
            events, self._first = self._first + events, []
        return events


class TopLogprobs:
    """A completions route adds the chosen token to the alternatives; a chat route does not."""

    def __init__(self, count: int) -> None:
        self._count = count

    def feed(self, events: list[Event]) -> list[Event]:
        return [self._trimmed(e) if isinstance(e, Logprobs) else e for e in events]

    def _trimmed(self, event: Logprobs) -> Logprobs:
        tokens = []
        for token in event.tokens:
            top = sorted(token.get("top_logprobs") or (), key=lambda other: -other["logprob"])
            tokens.append(token | {"top_logprobs": top[: self._count]})
        return Logprobs(event.choice, tokens)
