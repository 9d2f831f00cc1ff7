"""One of a request's answers. It outlives attempts, so that another replica can continue it."""

from gateway.core.events import Arguments, Event, Finish, Reasoning, Stage, Text


class Choice:
    __slots__ = ("finished", "index", "pieces", "seen", "spent", "stages", "stopped", "text")

    def __init__(self, index: int) -> None:
        self.index = index
        self.text = ""  # The raw text from replicas that have failed.
        self.spent = 0  # The tokens in that text.
        self.start([])

    def start(self, stages: list[Stage]) -> None:
        self.stages = stages
        self.pieces: list[str] = []  # The raw text from the current replica.
        self.seen = False
        self.finished = False
        self.stopped = False  # Whether a stop string of ours finished it, ahead of the replica.

    def feed(self, event: Event) -> list[Event]:
        self.seen = True
        if type(event) is Text or type(event) is Reasoning or type(event) is Arguments:
            self.pieces.append(event.text)
        events = [event]
        for stage in self.stages:
            events = stage.feed(events)
        if events and type(events[-1]) is Finish:
            self.finished = True
            self.stopped = type(event) is not Finish
        return events

    def bank(self, tokens: int) -> None:
        """Keep what a failed replica had generated."""
        self.text += "".join(self.pieces)
        self.pieces.clear()
        self.spent += tokens
