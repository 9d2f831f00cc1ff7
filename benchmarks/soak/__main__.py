"""Runs the soak, prints its figures, and exits with 1 if a check failed."""

import argparse
import http.client
import resource
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import soak
from benchmarks.soak.chaos import Chaos
from benchmarks.soak.judging import FAULTS, Verdict, judge
from benchmarks.soak.orders import RELAYED, Order, make_orders
from benchmarks.soak.outsized import OutsizedClient
from benchmarks.soak.site import Site, authorization
from tests.support.fleet import status
from tests.support.pending import Pending, connect
from tests.support.stories import Story

_SABOTAGES = {
    "impostor": "one replica of each pool writes other answers",
    "cut": "answers lose their end on the way to the client",
    "outage": "two pools stay down for longer than a request waits",
    "leak": "a client never leaves",
}
_MARKS = ("retries", "resumes", "fallback", "queued_ms")
_FAULTS_SHOWN = 10
# Allocators keep some of what an outsized body took, which would hide a leak or look like one.
# So those are sent during this share of the requests, and memory should grow no more after it.
_WARM_UP = 0.5
_MAX_GROWTH = 1.05
_TIME_TO_FREE = 5
_SPARE_DESCRIPTORS = 6
# As in real clients, it is below the gateway's, so no request is sent into a closing connection.
_KEEP_ALIVE = 60


class Run:
    def __init__(self, site, options):
        self.site, self.options = site, options
        self.chaos = Chaos(site, options.seed, outage=options.sabotage == "outage")
        self.orders = deque(enumerate(make_orders(options.seed, options.requests)))
        self.results = []  # For each request: its verdict, id and order, and what came back.
        self.outsized = OutsizedClient(site, options.seed)
        self.warm_megabytes = None

    def play(self):
        with ThreadPoolExecutor(self.options.clients + 30) as threads:
            tormentors = self.chaos.run(threads)
            self._outsizing = threads.submit(self.outsized.run)
            try:
                for client in [threads.submit(self._ask_on) for _ in range(self.options.clients)]:
                    client.result()
            finally:
                self.orders.clear()
                self.chaos.stop()
                self.outsized.done.set()
        for tormentor in (*tormentors, self._outsizing):
            tormentor.result()

    def _ask_on(self):
        connections = [connect(gateway) for gateway in self.site.gateways]
        used = [time.monotonic()] * len(connections)
        for number, order in iter(self._next_order, None):
            if number == int(_WARM_UP * self.options.requests):
                self.outsized.done.set()
                self._outsizing.result()
                time.sleep(_TIME_TO_FREE)
                self.warm_megabytes = self.site.megabytes()
            if number and number % 10_000 == 0:
                print(f"{number} requests, {self.site.megabytes():.0f} MB", file=sys.stderr)
            if time.monotonic() - used[order.instance] > _KEEP_ALIVE:
                connections[order.instance].close()
            self._ask(connections[order.instance], order)
            used[order.instance] = time.monotonic()
        for connection in connections:
            connection.close()

    def _next_order(self):
        try:
            return self.orders.popleft()
        except IndexError:
            return None

    def _ask(self, connection, order):
        began = time.monotonic()
        verdict, evidence, request_id = Verdict.LEFT, None, None
        try:
            pending = _send(connection, order)
            request_id = pending.id
            if order.leaves_after is None:
                verdict, evidence = self._hear_out(pending, order, began)
            else:
                time.sleep(order.leaves_after)
                pending.leave()
        except (OSError, http.client.HTTPException) as error:
            verdict, evidence = Verdict.FAILED, repr(error)
            connection.close()
        self.results.append((verdict, request_id, order, evidence if verdict in FAULTS else None))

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


def _send(connection, order):
    return Pending(connection, *order.request(), headers=authorization(order.key))


def report(run, seconds):
    verdicts = Counter(verdict for verdict, *_ in run.results)
    print(f"Seed {run.options.seed}: {len(run.results)} requests in {seconds:.0f} s")
    for verdict in Verdict:
        print(f"{verdicts[verdict]:8} {verdict.value}")
    for harm, count in sorted(run.chaos.summary().items()):
        print(f"{count:8} times: {harm}")
    outsized = Counter(evidence.split()[0] for *_, evidence in run.outsized.results)
    print("Outsized requests, by status:", dict(outsized))
    faults = [result for result in run.results if result[0] in FAULTS]
    faults += [(v, None, kind, seen) for v, kind, seen in run.outsized.results if v in FAULTS]
    logs, marks, cache = dict.fromkeys(fault[1] for fault in faults), Counter(), Counter()
    for gateway in run.site.gateways:
        for line in gateway.each_log(message="request"):
            marks.update(name for name in _MARKS if name in line)
            if "resumes" in line and line["model"] in RELAYED:
                marks["resumes, on a relayed model"] += 1
            cache[line.get("cache")] += 1
            if line["request_id"] in logs:
                logs[line["request_id"]] = line
    for name, count in sorted(marks.items()):
        print(f"{count:8} requests logged with {name}")
    print("Cache:", dict(cache))
    for verdict, request_id, order, evidence in faults[:_FAULTS_SHOWN]:
        print(f"\n{verdict.value}: {order}\n{logs.get(request_id)}\n{evidence}")
    return not faults


def check_rest(run, descriptors):
    site = run.site
    problems = site.unrest(descriptors + _SPARE_DESCRIPTORS)
    megabytes = site.megabytes()
    counted = sum(status(gateway)["totals"]["requests"] for gateway in site.gateways)
    print(f"Descriptors: {descriptors} before, {site.descriptors()} after")
    print(f"CPU: {site.cpu_seconds():.0f} s in gateways, {time.process_time():.0f} s in clients")
    print(f"Memory: {run.warm_megabytes:.0f} MB once warm, {megabytes:.0f} MB after")
    if megabytes > _MAX_GROWTH * run.warm_megabytes:
        problems.append("memory kept growing")
    if counted != len(run.results) + len(run.outsized.results):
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
    parser.add_argument("--clients", type=int, default=384)
    explained = "; ".join(f"{name}: {meaning}" for name, meaning in _SABOTAGES.items())
    parser.add_argument("--sabotage", choices=_SABOTAGES, help=f"must make it fail ({explained})")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the servers are ended.
    # Each thread that waits for the GIL wakes this often, and hundreds of them would swamp a core.
    sys.setswitchinterval(1)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    folder = Path(tempfile.mkdtemp(prefix="soak-"))
    with Site() as site:
        site.start(folder, impostor=options.sabotage == "impostor")
        descriptors, run, began = site.descriptors(), Run(site, options), time.monotonic()
        run.play()
        seconds = time.monotonic() - began
        if options.sabotage == "leak":
            endless = Order("vllm", "chat", Story(pause=10**9), stream=True)
            site.callback(_send(connect(site.gateways[0]), endless).leave)
        passed = [check_rest(run, descriptors), report(run, seconds)]
    if not all(passed):
        sys.exit(f"The soak failed. The gateways' logs are in {folder}.")
    shutil.rmtree(folder)
    print("The soak passed.")


main()
