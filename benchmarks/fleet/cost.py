"""The CPU that choosing a replica takes, measured on a whole gateway with an instant backend."""

import statistics
from dataclasses import dataclass

from benchmarks.overhead.load import Work, measure
from benchmarks.overhead.servers import Server, Servers

POLICIES = ("round_robin", "least_busy", "prefix", "adaptive")
SMALL, LARGE = 8, 1000


@dataclass(frozen=True)
class _LongChat(Work):
    """A request of 100 kB."""

    def body(self, question: str) -> dict[str, object]:
        body = super().body(question)
        body["messages"] += [{"role": "user", "content": "and the sea? " * 380}] * 20
        return body


def measure_costs(rounds: int) -> dict[tuple[str, int | str], list[float]]:
    """Microseconds a request in each round: by policy, and by pool size or `long`."""
    short, long = Work(temperature=1), _LongChat(temperature=1, connections=8)
    costs: dict[tuple[str, int | str], list[float]] = {}
    with Servers() as servers:
        backend = servers.backend()

        def start(policy: str, size: int) -> Server:
            model = {
                "backends": [f"{backend.url}/replica-{n}" for n in range(size)],
                "balance": policy,
            }
            return servers.gateway({"models": {"m": model}})

        small = {policy: start(policy, SMALL) for policy in POLICIES}
        for policy in POLICIES:
            # One at a time, since the probes of a large pool would disturb the others.
            large = start(policy, LARGE)
            cases = {(policy, SMALL): (small[policy], short), (policy, LARGE): (large, short)}
            if policy == "adaptive":
                cases["beside adaptive", SMALL] = small["round_robin"], short
                cases |= {(p, "long"): (small[p], long) for p in ("round_robin", "adaptive")}
            measure(large, backend, short, 4)  # Opens its connections, and wakes its probes.
            for _ in range(rounds):
                for case, (gateway, work) in cases.items():
                    costs.setdefault(case, []).append(measure(gateway, backend, work, 1).cpu)
            large.kill()
    return costs


def ratio(ones: list[float], others: list[float]) -> float:
    return statistics.median(one / other for one, other in zip(ones, others, strict=True))
