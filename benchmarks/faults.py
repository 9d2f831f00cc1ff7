"""What a client sees of common faults, with every setting at its default.

    python -m benchmarks.faults [SITUATION ...]

Each situation gets a new gateway, whose config has only addresses. The replicas are scripted
stand-ins for vLLM, and Redis is real. It takes about five minutes, mostly waiting.
"""

import argparse
import contextlib
import itertools
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx

from tests.support.answers import Answer, question
from tests.support.fleet import Served
from tests.support.process import Gateway, wait_for
from tests.support.redis import RedisServer
from tests.support.replicas import CUT, END, HANG, Pause, Raw, Vllm
from tests.support.replicas.process import ReplicaProcess
from tests.support.stories import Story

_REPEATS = 5
_NUMBERS = itertools.count()


class Scene(contextlib.ExitStack):
    def start(self, *servers):
        return [self.enter_context(server) for server in servers]

    def serve(self, replicas, redis=None):
        config = {"models": {"smol": {"backends": [replica.url for replica in replicas]}}}
        if redis:
            config["redis"] = {"url": redis.url}
        folder = self.enter_context(tempfile.TemporaryDirectory())
        return Served(self.enter_context(Gateway(folder, config)), "smol")


def timed(work, *arguments):
    began = time.monotonic()
    result = work(*arguments)
    return time.monotonic() - began, result


def span(values, unit="s"):
    return f"{min(values):.1f} to {max(values):.1f} {unit}"


def hung(scene):
    """One replica of three answers its probes and no request."""

    def sixty(stream, at_once, patience):
        replicas = scene.start(Vllm(), Vllm(), Vllm())
        gateway = scene.serve(replicas).gateway
        replicas[0].always(HANG)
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
            f"{'streamed' if stream else 'unstreamed'}, {at_once} at a time, given {patience} s: "
            f"{60 - len(waits)} of 60 lost, {len(replicas[0].requests)} sent to the hung replica, "
            f"the slowest answer in {max(waits):.1f} s"
        )

    yield from (sixty(False, 1, 5), sixty(False, 4, 5), sixty(False, 60, 5), sixty(True, 60, 150))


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
            replica.always(lambda request: ["lo"] if b"HiHel" in request.body else ["Hel", "lo"])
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
    situations = {f.__name__: f for f in (hung, restarted, cut, redis, identical, frozen)}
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
