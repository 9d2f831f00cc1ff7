"""The requests of a soak. They follow from the seed alone."""

import random
from dataclasses import dataclass, replace

from tests.support.answers import question, user
from tests.support.stories import TOOL, TOOLS, Story

RELAYED = ("vllm", "llama")  # Their chats go to the replicas' chat routes.
_MODELS = ("triton", "triton", "vllm", "vllm", "llama", "llama", "lone")
_FRONTS = ("chat", "chat", "completions", "triton", "responses", "messages")
_RECENT = 12  # A repeat is of one of the last few requests, so that many meet in flight.


@dataclass(frozen=True)
class Order:
    model: str
    front: str
    story: Story
    stream: bool = False
    temperature: float = 0
    limit: int = 500
    top_k: int | None = None
    n: int = 1
    seed: int | None = None
    stop: str | None = None
    key: str = "team"
    instance: int = 0
    leaves_after: float | None = None  # Seconds.

    @property
    def is_mistake(self):
        return self.temperature < 0

    def request(self):
        """The path and the body."""
        prompt, front = self.story.prompt, self.front
        options = {"temperature": self.temperature, "top_k": self.top_k, "max_tokens": self.limit}
        options |= {"n": self.n if self.n > 1 else None, "seed": self.seed, "stop": self.stop}
        if self.story.call:
            options["tools"] = _TOOLS[front]
        options = {name: value for name, value in options.items() if value is not None}
        if front not in ("responses", "messages"):
            return question(front, self.model, self.stream, prompt, **options)
        body = {"model": self.model, "stream": self.stream, **options}
        if front == "responses":
            body |= {"input": prompt, "max_output_tokens": body.pop("max_tokens")}
        else:
            body["messages"] = [user(prompt)]
        return f"/v1/{front}", body


_TOOLS = {
    "chat": TOOLS,
    "responses": [{"type": "function", **TOOL}],
    "messages": [{"name": TOOL["name"], "input_schema": TOOL["parameters"]}],
}


def make_orders(seed, count):
    chance, orders = random.Random(seed), []
    for number in range(count):
        if orders and chance.random() < 0.4:
            order = _repeat(chance, chance.choice(orders[-chance.choice((_RECENT, 500)) :]))
        else:
            order = _fresh(chance, seed * 10**7 + number)
        leaves_after = chance.uniform(0, 0.6) ** 2 if chance.random() < 0.1 else None
        # The second gateway has half the workers, and a dearer transport.
        stream, instance = chance.random() < 0.65, int(chance.random() < 0.1)
        orders.append(replace(order, stream=stream, instance=instance, leaves_after=leaves_after))
    return orders


def _repeat(chance, order):
    """Some differ in one field, which a wrong cache key would miss."""
    if chance.random() < 0.85 or order.front == "responses":
        return order
    return replace(order, top_k=chance.randint(2, 4))


def _fresh(chance, number):
    model, front = chance.choice(_MODELS), chance.choice(_FRONTS)
    story = Story(number, length=chance.randint(8, 24), pause=chance.choice((0, 10, 40, 80)))
    order = Order(model, front, story, temperature=chance.choice((0, 0, 0.8)))
    order = replace(order, key=chance.choice(("chat", "team", "batch")))
    twists = [{}, {}, {}, {"limit": chance.randint(1, story.length - 1)}]
    if front in _TOOLS and model not in RELAYED:
        twists += [{"story": replace(story, call=1)}]
    if front in ("chat", "completions"):
        stop = story.words(model)[story.length // 2 :][:4]
        twists += [{"n": 2}, {"seed": number}, {"stop": stop}]
    if chance.random() < 0.01:
        twists = [{"temperature": -1}]
    return replace(order, **chance.choice(twists))
