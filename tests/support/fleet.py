"""Gateways that a module shares, with a fresh model for each test, so that harm doesn't linger."""

import itertools
import signal
from pathlib import Path

from tests.support.answers import ask
from tests.support.pending import send
from tests.support.process import wait_for

HERMES = (Path(__file__).parents[1] / "real" / "hermes.jinja").read_text()
_NUMBERS = itertools.count()
# Each test reloads, and its config is replaced in one step: there is no save to wait out.
_HASTE = {"gateway.config.watching._QUIET_TIME": 0.001}


def status(gateway):
    return gateway.http.get("/admin/status").json()


def is_at_rest(gateway):
    report = status(gateway)
    counts = [report["in_flight"], report["cache"]["in_flight"], report["cache"].get("leases")]
    for model in report["models"].values():
        counts += [model["queued"], *(replica["in_flight"] for replica in model["replicas"])]
    return not any(counts)


class Fleet:
    """One-worker gateways with one config. `serve` adds a model, and starts or reloads them."""

    def __init__(self, stage, config, instances=1, env=None, constants=()):
        self.gateways = []
        self._config, self._models = config, {}
        self._tokenizer = stage.tokenizer(template=HERMES)
        self._start = lambda config: [
            stage.gateway(config, env=env, constants=_HASTE | dict(constants))
            for _ in range(instances)
        ]

    def serve(self, *replicas, **settings):
        """A replica is anything with a `url`, or an entry of `backends`."""
        name = f"model-{next(_NUMBERS)}"
        backends = [getattr(replica, "url", replica) for replica in replicas]
        self._models[name] = {"backends": backends, "tokenizer": self._tokenizer}
        self.edit(name, **settings)
        return Served(self.gateways[0], name)

    def edit(self, name, **settings):
        self._models[name] |= settings
        config = self._config | {"models": self._models}
        for gateway in self.gateways:
            self._reload(gateway, config)
        self.gateways = self.gateways or self._start(config)

    def tidy(self):
        """Whatever a test did, nothing may be left in flight."""
        self._models.clear()
        for gateway in self.gateways:
            wait_for(lambda gateway=gateway: is_at_rest(gateway))
            assert "Traceback" not in gateway.output

    def _reload(self, gateway, config):
        def has_applied():
            report = status(gateway)
            assert not report["config"]["error"]
            states = [r["state"] for m in report["models"].values() for r in m["replicas"]]
            return report["config"]["digest"] != digest and "starting" not in states

        digest = status(gateway)["config"]["digest"]
        gateway.write_config(config)
        gateway.signal(signal.SIGHUP)
        wait_for(has_applied)


class Served:
    """One model on one gateway."""

    def __init__(self, gateway, name):
        self.gateway, self.name = gateway, name

    def on(self, gateway):
        return Served(gateway, self.name)

    def ask(self, stream=False, prompt="Hi", front="chat", **options):
        return ask(self.gateway, front, self.name, stream, prompt, **options)

    def send(self, *arguments, **options):
        return send(self.gateway, self.name, *arguments, **options)

    def log_of(self, request):
        """The log line of a pending request or an answer."""
        request_id = getattr(request, "id", None) or request.headers["x-request-id"]
        return self.gateway.wait_for_log(request_id=request_id)

    def each(self, field):
        """One field of every replica's status."""
        return [replica[field] for replica in self._status()["replicas"]]

    def until(self, field, *values):
        try:
            wait_for(lambda: self.each(field) == list(values))
        except AssertionError as error:
            error.add_note(f"{field} is {self.each(field)}, not {values}")
            raise

    def until_queued(self, count):
        wait_for(lambda: self._status()["queued"] == count)

    def until_waiting(self, count):
        """Until the gateway has that many requests in all."""
        wait_for(lambda: status(self.gateway)["in_flight"] == count)

    def _status(self):
        return status(self.gateway)["models"][self.name]


def preferred(replica):
    """An entry of `backends` that gets every first attempt while it is healthy."""
    return {"url": replica.url, "weight": 10**6}
