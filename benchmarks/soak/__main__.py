"""Runs the soak, prints its figures, and exits with 1 if a check failed."""

import argparse
import http.client
import shutil
import sys
import tempfile
import time
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import soak
from benchmarks.soak.chaos import Chaos
from benchmarks.soak.judging import FAULTS, Verdict, judge
from benchmarks.soak.orders import Order, make_orders
from benchmarks.soak.site import Site
from tests.support.fleet import status
from tests.support.pending import Pending, connect
from tests.support.stories import Story

_SABOTAGES = {
    "impostor": "one replica of each pool writes other answers",
    "cut": "answers lose their end on the way to the client",
    "outage": "every replica of a pool may be out at once",
    "leak": "a client never leaves",
}
_FAULTS_SHOWN = 10
_WARM_UP = 0.25  # The share of the requests after which memory should grow no more.
_MAX_GROWTH = 1.1
_SPARE_DESCRIPTORS = 6


class Run:
    def __init__(self, site, options):
        self.site, self.options = site, options
        self.chaos = Chaos(site, options.seed, ruthless=options.sabotage == "outage")
        self.orders = deque(enumerate(make_orders(options.seed, options.requests)))
        self.results = []  # For each request: its verdict, id and order, and what came back.
        self.warm_megabytes = None

    def play(self):
        with ThreadPoolExecutor(self.options.clients + 20) as threads:
            tormentors = self.chaos.run(threads)
            try:
                for client in [threads.submit(self._ask_on) for _ in range(self.options.clients)]:
                    client.result()
            finally:
                self.orders.clear()
                self.chaos.stop()
        for tormentor in tormentors:
            tormentor.result()

    def _ask_on(self):
        connections = [connect(gateway) for gateway in self.site.gateways]
        for number, order in iter(self._next_order, None):
            if number == int(_WARM_UP * self.options.requests):
                self.warm_megabytes = self.site.megabytes()
            if number and number % 2000 == 0:
                print(f"{number} requests, {self.site.megabytes():.0f} MB", file=sys.stderr)
            self._ask(connections[order.instance], order)
        for connection in connections:
            connection.close()

    def _next_order(self):
        try:
            return self.orders.popleft()
        except IndexError:
            return None

    def _ask(self, connection, order):
        began = time.monotonic()
        pending = Pending(connection, *order.request())
        verdict, evidence = Verdict.LEFT, None
        try:
            if order.leaves_after is None:
                verdict, evidence = self._hear_out(pending, order, began)
            else:
                time.sleep(order.leaves_after)
                pending.leave()
        except (OSError, http.client.HTTPException) as error:
            verdict, evidence = Verdict.FAILED, repr(error)
            pending.leave()
        self.results.append((verdict, pending.id, order, evidence if verdict in FAULTS else None))

    def _hear_out(self, pending, order, began):
        pending.read_some()
        waited = time.monotonic() - began
        response = pending.read_all()
        if self.options.sabotage == "cut" and order.stream:
            response._content = b"\n\n".join([*response.content.split(b"\n\n")[:-4], b""])
        ended = time.monotonic()
        verdict = judge(
            order, response, waited, lambda model: self.chaos.touched(model, began, ended)
        )
        return verdict, f"{response.status_code} {response.text[-700:]}"


def report(run, seconds):
    verdicts = Counter(verdict for verdict, *_ in run.results)
    print(f"Seed {run.options.seed}: {len(run.results)} requests in {seconds:.0f} s")
    for verdict in Verdict:
        print(f"{verdicts[verdict]:8} {verdict.value}")
    for (is_redis, kind), count in sorted(run.chaos.summary().items()):
        print(f"{count:8} times: {kind} {'Redis' if is_redis else 'a replica'}")
    lines = [line for gateway in run.site.gateways for line in gateway.logs(message="request")]
    for name in ("retries", "resumes", "fallback", "queued_ms"):
        print(f"{sum(name in line for line in lines):8} requests logged with {name}")
    print("Cache:", dict(Counter(line["cache"] for line in lines)))
    logs = {line["request_id"]: line for line in lines}
    faults = [result for result in run.results if result[0] in FAULTS]
    for verdict, request_id, order, evidence in faults[:_FAULTS_SHOWN]:
        print(f"\n{verdict.value}: {order}\n{logs.get(request_id)}\n{evidence}")
    return not faults


def check_rest(run, descriptors):
    site = run.site
    problems = site.unrest(descriptors + _SPARE_DESCRIPTORS)
    megabytes = site.megabytes()
    counted = sum(status(gateway)["totals"]["requests"] for gateway in site.gateways)
    print(f"Descriptors: {descriptors} before, {site.descriptors()} after")
    print(f"Memory: {run.warm_megabytes:.0f} MB once warm, {megabytes:.0f} MB after")
    if megabytes > _MAX_GROWTH * run.warm_megabytes:
        problems.append("memory kept growing")
    if counted != len(run.results):
        problems.append(f"the metrics count {counted} requests")
    for problem in problems:
        print("NOT AT REST:", problem)
    return not problems


def main():
    parser = argparse.ArgumentParser(
        "python -m benchmarks.soak", description=soak.__doc__.split("\n")[0]
    )
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--requests", type=int, default=20_000)
    parser.add_argument("--clients", type=int, default=64)
    explained = "; ".join(f"{name}: {meaning}" for name, meaning in _SABOTAGES.items())
    parser.add_argument("--sabotage", choices=_SABOTAGES, help=f"must make it fail ({explained})")
    options = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="soak-"))
    with Site() as site:
        site.start(folder, impostor=options.sabotage == "impostor")
        descriptors, run, began = site.descriptors(), Run(site, options), time.monotonic()
        run.play()
        seconds = time.monotonic() - began
        if options.sabotage == "leak":
            endless = Order("vllm", "chat", Story(pause=10**9), stream=True)
            site.callback(Pending(connect(site.gateways[0]), *endless.request()).leave)
        passed = [check_rest(run, descriptors), report(run, seconds)]
    if not all(passed):
        sys.exit(f"The soak failed. The gateways' logs are in {folder}.")
    shutil.rmtree(folder)
    print("The soak passed.")


main()
