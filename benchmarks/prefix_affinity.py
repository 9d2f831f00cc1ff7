"""Prefix-cache hits and balance of each policy, on simulated conversations.

    python benchmarks/prefix_affinity.py [--seed N] [--replicas N] [--conversations N] [--cache N]

The pool, its policies and the affinity key are the gateway's own. Replicas and time are simulated,
so the figures depend on the seed and not on the machine.
"""

import argparse
import asyncio
import heapq
import random
from collections import Counter, OrderedDict
from dataclasses import dataclass, field

from gateway.config.models import ModelConfig
from gateway.core.capabilities import Capabilities
from gateway.core.errors import Outcome
from gateway.core.requests import TextRequest
from gateway.routing.affinity import affinity_key
from gateway.routing.policies import POLICIES
from gateway.routing.pool import Lease, Pool, Replica
from gateway.routing.state import PoolState

SYSTEM_PROMPTS = 4
SYSTEM_TOKENS = 1000
ARRIVALS = 0.5  # Conversations a second, for each replica.
PREFILL_RATE = 10_000  # Tokens a second.
DECODE_RATE = 50


@dataclass
class Turn:
    question: int  # Tokens.
    answer: int
    pause: float  # Seconds until the next turn.


@dataclass
class Conversation:
    number: int
    system: int
    start: float
    turns: list[Turn]

    def request(self, turn: int) -> TextRequest:
        messages = [{"role": "system", "content": f"System prompt {self.system}"}]
        for index in range(turn + 1):
            messages.append({"role": "user", "content": f"Question {self.number}.{index}"})
            messages.append({"role": "assistant", "content": f"Answer {self.number}.{index}"})
        return TextRequest("model", "chat", {"messages": messages[:-1]})

    def blocks(self, turn: int) -> list[tuple[object, int]]:
        """The prompt and the answer of a turn, as named blocks with their tokens."""
        blocks: list[tuple[object, int]] = [(self.system, SYSTEM_TOKENS)]
        for index, past in enumerate(self.turns[: turn + 1]):
            blocks.append(((self.number, index, "question"), past.question))
            blocks.append(((self.number, index, "answer"), past.answer))
        return blocks


@dataclass
class PrefixCache:
    """Evicts the least recently used blocks, the ends of prompts before their beginnings."""

    capacity: int
    blocks: OrderedDict[object, int] = field(default_factory=OrderedDict)
    size: int = 0

    def held(self, prompt: list[tuple[object, int]]) -> int:
        held = 0
        for name, tokens in prompt:
            if name not in self.blocks:
                break
            held += tokens
        return held

    def store(self, blocks: list[tuple[object, int]]) -> None:
        for name, tokens in reversed(blocks):
            self.size += tokens - self.blocks.pop(name, 0)
            self.blocks[name] = tokens
        while self.size > self.capacity:
            self.size -= self.blocks.popitem(last=False)[1]


@dataclass
class Wish:
    request: TextRequest
    tried: tuple[Replica, ...] = ()

    def accepts(self, replica: Replica) -> bool:
        return True

    def affinity(self) -> bytes:
        return affinity_key(self.request)


class Prober:
    async def identify(self) -> Capabilities:
        return Capabilities(frozenset({"chat"}), "vllm", "model")

    async def check(self, known: Capabilities) -> Capabilities:
        return known


def workload(seed: int, count: int, replicas: int) -> list[Conversation]:
    chance = random.Random(seed)
    conversations, start = [], 0.0
    for number in range(count):
        start += chance.expovariate(ARRIVALS * replicas)
        turns = [
            Turn(chance.randint(20, 600), chance.randint(50, 500), chance.expovariate(1 / 15))
            for _ in range(chance.randint(1, 15))
        ]
        conversations.append(Conversation(number, chance.randrange(SYSTEM_PROMPTS), start, turns))
    return conversations


async def simulate(
    balance: str, conversations: list[Conversation], replicas: int, cache: int
) -> str:
    now = 0.0
    backends = [f"http://127.0.0.1:{8000 + number}" for number in range(replicas)]
    config = ModelConfig.model_validate({"backends": backends, "balance": balance})
    pool = Pool(PoolState("model", lambda: now), config, lambda *_: Prober())
    await pool.start()
    caches = {replica: PrefixCache(cache) for replica in pool.replicas}
    requests: Counter[Replica] = Counter()
    leases: dict[int, Lease] = {}
    last: dict[int, Replica] = {}
    hit = asked = stayed = peak_load = total_load = 0

    events = [(conversation.start, conversation.number, 0) for conversation in conversations]
    while events:
        now, number, index = heapq.heappop(events)
        conversation = conversations[number]
        turn = conversation.turns[index]
        if number in leases:
            leases.pop(number).release(Outcome.ANSWERED)
            if index + 1 < len(conversation.turns):
                heapq.heappush(events, (now + turn.pause, number, index + 1))
            continue

        lease = leases[number] = await pool.acquire(Wish(conversation.request(index)))
        lease.produced()
        blocks = conversation.blocks(index)
        prompt = sum(tokens for _, tokens in blocks[:-1])
        held = caches[lease.replica].held(blocks[:-1])
        caches[lease.replica].store(blocks)
        takes = (prompt - held) / PREFILL_RATE + turn.answer / DECODE_RATE
        heapq.heappush(events, (now + takes, number, index))

        hit, asked = hit + held, asked + prompt
        stayed += last.get(number) is lease.replica
        last[number] = lease.replica
        requests[lease.replica] += 1
        peak_load += max(replica.in_flight for replica in pool.replicas)
        total_load += len(leases)
    await pool.close()

    return (
        f"| `{balance}` | {hit / asked:.1%} "
        f"| {stayed / (requests.total() - len(conversations)):.1%} "
        f"| {max(requests.values()) * replicas / requests.total():.2f} "
        f"| {peak_load * replicas / total_load:.2f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--replicas", type=int, default=4)
    parser.add_argument("--conversations", type=int, default=3000)
    parser.add_argument("--cache", type=int, default=400_000, help="tokens on each replica")
    options = parser.parse_args()
    if min(options.replicas, options.cache) < 1 or options.conversations < 10:
        parser.error("expected at least 1 replica, 1 token of cache and 10 conversations")
    conversations = workload(options.seed, options.conversations, options.replicas)
    print(f"{sum(len(conversation.turns) for conversation in conversations)} requests\n")
    print("| Policy | Prompt tokens cached | Turns that stay | Most requests | Most in flight |")
    print("| --- | --- | --- | --- | --- |")
    for balance in POLICIES:
        print(asyncio.run(simulate(balance, conversations, options.replicas, options.cache)))


if __name__ == "__main__":
    main()
