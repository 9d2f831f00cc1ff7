"""What a client sees of common faults, with every setting at its default.

    python -m benchmarks.faults [SITUATION ...]

Each situation gets a new gateway, whose config has only addresses. The replicas are scripted
stand-ins for vLLM, and Redis is real. It takes about six minutes, mostly waiting.
"""

import argparse
import asyncio
import contextlib
import itertools
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil

from tests.support.answers import Answer, question
from tests.support.fleet import Served, status
from tests.support.process import Gateway, wait_for
from tests.support.redis import RedisServer
from tests.support.replicas import CUT, END, Pause, Raw, Vllm
from tests.support.replicas.process import ReplicaProcess
from tests.support.stories import Story
from tests.support.tokenizer import write_tokenizer

_REPEATS = 5
_NUMBERS = itertools.count()


class Scene(contextlib.ExitStack):
    def start(self, *servers):
        return [self.enter_context(server) for server in servers]

    def serve(self, replicas, redis=None, fallback=None):
        config = {"models": {"smol": {"backends": [replica.url for replica in replicas]}}}
        if fallback:
            config["models"]["smol"]["fallback"] = ["spare"]
            config["models"]["spare"] = {"backends": [fallback.url], "model": "smol"}
        if redis:
            config["redis"] = {"url": redis.url}
        folder = self.enter_context(tempfile.TemporaryDirectory())
        return Served(self.enter_context(Gateway(folder, config)), "smol")


def timed(work, *arguments):
    began = time.monotonic()
    result = work(*arguments)
    return time.monotonic() - began, result


def side_by_side(work, cases):
    """For situations that mostly wait."""
    with ThreadPoolExecutor(len(cases)) as threads:
        return list(threads.map(lambda case: work(*case), cases))


def span(values, unit="s"):
    return f"{min(values):.1f} to {max(values):.1f} {unit}"


def hung(scene):
    """One replica of three answers its probes and no request. Target: a burst within 20 s."""

    def sixty(stream, at_once, patience, counters=False):
        replicas = scene.start(*(Vllm(counters=counters) for _ in range(3)))
        gateway = scene.serve(replicas).gateway
        replicas[0].hung = True
        path, body = question("chat", "smol", stream)

        def ask(_):
            try:
                response = gateway.http.post(path, json=body, timeout=patience)
            except httpx.TimeoutException:
                return False
            return Answer(response, "chat").text == "Hello world"

        with ThreadPoolExecutor(at_once) as threads:
            results = list(threads.map(lambda number: timed(ask, number), range(60)))
        waits = [seconds for seconds, answered in results if answered]
        return (
            f"{'streamed' if stream else 'unstreamed'}{', with counters' * counters}, "
            f"{at_once} at a time, given {patience} s: {60 - len(waits)} of 60 lost, "
            f"the slowest answer in {max(waits):.1f} s"
        )

    bursts = itertools.product((False, True), [60], [20], (False, True))
    yield from side_by_side(sixty, [*bursts, (False, 1, 5), (False, 4, 5)])


def hung_alone(scene):
    """The only replica hangs, and the model has a fallback. A request is sent each second."""
    only, spare = scene.start(Vllm(), Vllm())
    model = scene.serve([only], fallback=spare)
    for _ in range(5):
        model.ask()
    only.hung = True

    def ask(number):
        time.sleep(number)
        return timed(model.ask)

    with ThreadPoolExecutor(20) as threads:
        results = list(threads.map(ask, range(20)))
    lost = sum(answer.status != 200 for _, answer in results)
    yield (
        f"{lost} of 20 lost, {len(only.requests) - 5} sent to the hung replica, "
        f"the slowest answer in {max(seconds for seconds, _ in results):.1f} s"
    )


class Serial(Vllm):
    """It does one request at a time, canaries included. If it `blocks`, probes wait as well."""

    def __init__(self, blocks=False, **settings):
        super().__init__(context=10**6, **settings)
        self._blocks, self._turn = blocks, asyncio.Lock()

    async def handle(self, request):
        waits = self._blocks or request.method == "POST"
        async with self._turn if waits else contextlib.nullcontext():
            return await super().handle(request)


def slow(scene):
    """Sound replicas at slow work, unstreamed. Target: none taken out, and no work repeated."""
    long, short = ["x", Pause(0.5)] * 50, ["x"]
    works = {
        "answers of 25 s among short ones": (Vllm, "Hi", [Pause(25), "x"], 4),
        "prefills of 25 s in a single slot": (Serial, "word " * 60_000, [Pause(25), "x"], 2),
        "a queue of 25 s answers": (Serial, "Hi", long, 4),
        "the same, with counters": (lambda: Serial(counters=True), "Hi", long, 4),
        "probes blocked during 25 s answers": (lambda: Serial(blocks=True), "Hi", long, 2),
    }

    def watch(name):
        make, prompt, steps, count = works[name]
        replicas = scene.start(*(make() for _ in range(3)))
        model, states = scene.serve(replicas), Counter()
        for replica in replicas:
            replica.always(lambda request: steps if "user" in request.json else short)
        for _ in range(6):
            model.ask()
        with ThreadPoolExecutor(200) as threads:
            slow_ones = [threads.submit(model.ask, False, prompt, user="u") for _ in range(count)]
            others = []
            while not all(each.done() for each in slow_ones):
                others.append(threads.submit(model.ask))
                states.update(model.each("state"))
                time.sleep(0.5)
        lost = sum(each.result().status != 200 for each in slow_ones + others)
        sent = sum(len(replica.requests) for replica in replicas)
        return (
            f"{name}: {lost} lost, {sent - 6 - count - len(others)} repeated, "
            f"out {1 - states['healthy'] / states.total():.0%} of the time, "
            f"{sum(len(replica.canaries) for replica in replicas)} canaries"
        )

    yield from side_by_side(watch, [[name] for name in works])


def idle(scene):
    """500 models on 1,000 replicas. Target: under 5% of a core, and no gap at a reload."""
    [server] = scene.start(UnderAnyPath())
    folder = Path(scene.enter_context(tempfile.TemporaryDirectory()))
    shared = {"model": "smol", "tokenizer": write_tokenizer(folder / "tokenizer")}
    models = {
        f"m{number}": {"backends": [f"{server.url}/r{number}{end}" for end in "ab"], **shared}
        for number in range(500)
    }
    server.always(*["x", Pause(0.02)] * 500)
    for workers in (1, 4):
        config = {"server": {"workers": workers}, "models": models}
        with Gateway(folder, config, env={}) as gateway:
            wait_for(lambda count=workers: status(gateway)["workers"] == count, 120)
            time.sleep(10)
            before = cpu_seconds(gateway)
            time.sleep(20)
            share = (cpu_seconds(gateway) - before) / 20
            gateway.write_config(config | {"log": {"level": "debug"}})
            gaps = []
            while not gateway.logs(message=f"Reloaded {gateway.config_path}.")[workers - 1 :]:
                stream = Served(gateway, "m0").send(True).read_until("x")
                while (read := timed(stream.read_some))[1]:
                    gaps.append(read[0])
        yield (
            f"{workers} workers: {share:.1%} of a core; during a reload, tokens that are "
            f"20 ms apart are at most {1000 * max(gaps):.0f} ms apart"
        )


class UnderAnyPath(Vllm):
    """Stands for many replicas, whose URLs differ in their first segment."""

    async def handle(self, request):
        request.path = "/" + request.path.split("/", 2)[2]
        return await super().handle(request)


def cpu_seconds(gateway):
    main = psutil.Process(gateway.process.pid)
    return sum(sum(process.cpu_times()[:2]) for process in (main, *main.children()))


def restarted(scene):
    """From a killed replica's listening again to its first answer, at 20 requests a second."""
    replicas = scene.start(*(ReplicaProcess(Vllm) for _ in range(3)))
    model, story, victim = scene.serve(replicas), Story(), replicas[0]
    answers, waits = [], []

    def victim_answers():
        time.sleep(0.05)
        answers.append(model.ask(prompt=story.prompt))
        return answers[-1].headers.get("x-gateway-backend") == victim.url

    for downtime in (0, 1.3, 2.6, 5.2, 20.9):
        victim.kill()
        until = time.monotonic() + downtime
        while time.monotonic() < until:
            victim_answers()
        victim.start()
        waits.append(timed(wait_for, victim_answers)[0])
    lost = sum(answer.status != 200 or answer.text != story.words() for answer in answers)
    yield f"traffic after {span(waits)}; {lost} of {len(answers)} requests lost"


def cut(scene):
    """A cacheable stream ends after its first token, and is then asked for again."""
    endings = {"dropped": [CUT], "ended": [END], "[DONE]": [Raw(b"data: [DONE]\n\n"), END]}
    for (name, ending), front in itertools.product(endings.items(), ("chat", "completions")):
        first, second, redis = scene.start(Vllm(), Vllm(), RedisServer())
        model = scene.serve([first, second], redis)
        for replica in (first, second):
            replica.always(lambda request: ["lo"] if b'Hel"' in request.body else ["Hel", "lo"])
        first.script("Hel", *ending)
        broken, again = (model.ask(True, front=front, temperature=0) for _ in range(2))
        yield (
            f"{name}, {front}: {broken.choices[0].text!r} and "
            f"{broken.code or broken.choices[0].finish_reason}; "
            f"the repeat is a {again.headers['x-gateway-cache']} with {again.text!r}"
        )


def redis(scene):
    """Redis is stopped with SIGSTOP for 100 cacheable requests, one after another."""
    replica, server = scene.start(Vllm(), RedisServer())
    model = scene.serve([replica], server)

    def ask(prompt=None):
        return model.ask(prompt=prompt or f"{next(_NUMBERS)}?", temperature=0)

    def repeat_hits():
        prompt = f"{next(_NUMBERS)}?"
        return [ask(prompt).headers["x-gateway-cache"] for _ in range(2)] == ["miss", "hit"]

    wait_for(repeat_hits)
    usual = sorted(timed(ask)[0] for _ in range(100))[50]
    slowest, next_slowest, lost, waits = [], [], 0, []
    for _ in range(_REPEATS):
        server.freeze()
        results = [timed(ask) for _ in range(100)]
        time.sleep(3)
        server.thaw()
        waits.append(timed(wait_for, repeat_hits)[0])
        lost += sum(answer.status != 200 for _, answer in results)
        added = sorted(1000 * (seconds - usual) for seconds, _ in results)
        slowest.append(added[-1])
        next_slowest.append(added[-2])
    yield f"{lost} lost; added to the slowest {span(slowest, 'ms')}"
    yield f"added to the next {span(next_slowest, 'ms')}; hits {span(waits)} after the thaw"


def identical(scene):
    """50 identical requests at temperature 0, half of them streamed. A generation takes 1 s."""
    for instances in (1, 2):
        [replica] = scene.start(Vllm())
        server = scene.enter_context(RedisServer()) if instances > 1 else None
        models = [scene.serve([replica], server) for _ in range(instances)]
        replica.always("Hel", Pause(1), "lo")
        waiting = [models[n % instances].send(n < 25, temperature=0) for n in range(50)]
        texts = Counter(pending.answer().text for pending in waiting)
        yield f"instances {instances}, generations {len(replica.requests)}, answers {dict(texts)}"


def frozen(scene):
    """From SIGSTOP of one replica of three to the end of the requests that it held."""
    replicas = scene.start(ReplicaProcess(Vllm, snags=True), *(ReplicaProcess(Vllm) for _ in "ab"))
    model, victim, story = scene.serve(replicas), replicas[0], Story(snag=10)
    waits, lost = [], 0

    def victim_is_back():
        backend = model.ask(prompt=Story().prompt).headers["x-gateway-backend"]
        return backend == victim.url and not victim.in_flight

    for number in range(_REPEATS):
        waiting = [
            model.send(n % 2 == 0, story.prompt, "completions", max_tokens=99) for n in range(12)
        ]
        wait_for(lambda: victim.in_flight == 4)
        time.sleep(0.45 * number)  # Freeze it at different times between two probes.
        victim.freeze()
        began = time.monotonic()
        answers = [pending.answer() for pending in waiting]
        waits.append(time.monotonic() - began)
        lost += sum(bool(answer.error) or answer.text != story.words() for answer in answers)
        victim.thaw()
        wait_for(victim_is_back)
    yield f"moved and finished after {span(waits)}; {lost} of {4 * _REPEATS} lost"


def main():
    listed = (hung, hung_alone, slow, restarted, cut, redis, identical, frozen, idle)
    situations = {situation.__name__: situation for situation in listed}
    parser = argparse.ArgumentParser(
        "python -m benchmarks.faults", description=__doc__.split("\n")[0]
    )
    parser.add_argument("situation", nargs="*", help=f"{', '.join(situations)}; all by default")
    names = parser.parse_args().situation or situations
    if unknown := set(names) - situations.keys():
        parser.error(f"no such situation: {', '.join(sorted(unknown))}")
    for name in names:
        print(f"{name}: {situations[name].__doc__}", flush=True)
        with Scene() as scene:
            for line in situations[name](scene):
                print(f"    {line}", flush=True)


if __name__ == "__main__":
    main()
