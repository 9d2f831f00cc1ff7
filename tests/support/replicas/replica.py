"""What all scripted replicas share: the script, the record, and a model that plays the script."""

import asyncio
import re
from collections import deque
from dataclasses import dataclass, field

from tests.support.replicas.script import CUT, END, HANG, HEAD, Fail, Finish, Gate, Pause, Raw
from tests.support.replicas.server import Response, Server
from tests.support.tokenizer import BOS, SPECIAL_IDS

HELLO = ("Hel", "lo", " wor", "ld")
_SPECIAL = re.compile("(" + "|".join(map(re.escape, SPECIAL_IDS)) + ")")


def tokenize(text):
    """As the tokenizer of `write_tokenizer` does."""
    return [
        token
        for part in _SPECIAL.split(text)
        for token in ([SPECIAL_IDS[part]] if part in SPECIAL_IDS else part.encode())
    ]


def without_special_tokens(text):
    return _SPECIAL.sub("", text)


@dataclass
class Run:
    """The generation of one choice."""

    steps: tuple
    limit: int | None = None
    stops: list = field(default_factory=list)
    keeps_stop: bool = False
    tokens: int = 0
    reason: str = "stop"
    matched: str | None = None


class Interrupted(Exception):
    """The script has ended the answer in a way of its own."""


class Replica(Server):
    def __init__(self, model="smol", *, adds_bos=False, heeds_stop=True, api_key=None, **address):
        super().__init__(**address)
        self.model, self.adds_bos, self.heeds_stop = model, adds_bos, heeds_stop
        self.api_key = api_key
        self.generated = 0  # Tokens, for the metrics page.
        self.reset()

    def reset(self):
        """Forget the script and the record."""
        self.requests = []  # Those that ask for work.
        self.probes = []  # All others.
        self.canaries = []  # The gateway's own requests for one token.
        self.hung = False  # If so, probes are answered, but no token is made until it is unset.
        self.healthy = True  # If not, the health route fails.
        self.frozen = False  # If so, no request at all is answered.
        self._scripts = deque()
        self._always = HELLO

    def script(self, *steps):
        """What to do for one request. Several calls queue up."""
        self._scripts.append(steps)

    def always(self, *steps):
        """What to do when no script waits. One function instead gives the steps for a request."""
        self._always = steps

    @property
    def last(self):
        return self.requests[-1]

    @property
    def in_flight(self):
        return sum(not (r.finished or r.disconnected) for r in self.requests)

    @property
    def disconnects(self):
        return sum(request.disconnected for request in self.requests)

    def error(self, status, message):
        """An error's body in this server's shape."""
        raise NotImplementedError

    async def fail(self, request, failure):
        raise NotImplementedError

    async def handle(self, request):
        self.probes.append(request)
        if self.frozen:
            await asyncio.Future()
        guarded = self.api_key and request.path.startswith(("/v1", "/v2"))
        if guarded and request.headers.get("authorization") != f"Bearer {self.api_key}":
            return Response(401, {"error": "Unauthorized"})
        try:
            return await super().handle(request)
        except Interrupted:
            return None

    def refusal(self, status, message):
        return Response(status, self.error(status, message))

    def record(self, request):
        """Count a request as work. A handler calls this before it awaits anything."""
        if self.probes and self.probes[-1] is request:
            self.probes.pop()
            (self.canaries if _is_canary(request) else self.requests).append(request)

    def next_script(self, request):
        self.record(request)
        if _is_canary(request):
            # It takes no script meant for a test's request, but it meets a lasting fault.
            return (*filter(_is_fault, self._always), *HELLO)
        steps = self._scripts.popleft() if self._scripts else self._always
        if len(steps) == 1 and callable(steps[0]):
            steps = steps[0](request)
        return (steps,) if isinstance(steps, str) else tuple(steps)

    def as_seen(self, prompt, add_special_tokens=True):
        """The tokens that the model gets."""
        if not isinstance(prompt, str):
            return prompt
        return tokenize(BOS + prompt if self.adds_bos and add_special_tokens else prompt)

    async def obey(self, request):
        """For routes that generate no text: record, follow the script, and return its pieces."""
        return [piece async for piece in self.play(request, Run(self.next_script(request)))]

    async def play(self, request, run, streamed=False):
        """Yield the pieces of one choice, up to its limit or a stop string."""
        text, sent = "", 0
        for step in run.steps:
            while self.hung:
                await asyncio.sleep(0.05)
            if await self._direct(request, run, step, streamed):
                continue
            if run.limit is not None and run.tokens >= run.limit:
                run.reason = "length"
                break
            run.tokens += 1
            self.generated += 1
            if not (isinstance(step, str) and run.stops and self.heeds_stop):
                yield step
                continue
            text += step
            if found := [(text.index(stop), stop) for stop in run.stops if stop in text]:
                start, run.matched = min(found)
                text = text[: start + len(run.matched) * run.keeps_stop]
                break
            settled = len(text) - (0 if run.keeps_stop else _open_end(text, run.stops))
            yield text[sent:settled]
            sent = settled
        if text[sent:]:
            yield text[sent:]

    async def _direct(self, request, run, step, streamed):
        """Carry out a step that is no piece of the answer."""
        if isinstance(step, Pause):
            await asyncio.sleep(step.seconds)
        elif isinstance(step, Gate):
            await step.wait()
        elif isinstance(step, Raw):
            await request.write(step.data)
        elif isinstance(step, Finish):
            run.reason = step.reason
        elif step is HANG:
            await asyncio.Future()
        elif step is HEAD:
            if streamed:
                request.begin()
        elif isinstance(step, Fail | Response) or step is CUT or step is END:
            await self._interrupt(request, step)
        else:
            return False
        return True

    async def _interrupt(self, request, step):
        if step is CUT:
            request.cut()
        elif step is END:
            request.end()
        elif isinstance(step, Fail):
            await self.fail(request, step)
        else:
            request.respond(step)
        raise Interrupted


def _is_canary(request):
    return request.headers.get("x-request-id") == "gateway-canary"


def _is_fault(step):
    return isinstance(step, Fail | Response) or step is HANG or step is CUT


def _open_end(text, stops):
    """The length of the longest end of a text that may begin a stop string."""
    sizes = (n for stop in stops for n in range(1, len(stop)) if text.endswith(stop[:n]))
    return max(sizes, default=0)
