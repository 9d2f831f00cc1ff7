"""The Grafana dashboard's queries, put to a real Prometheus that scrapes a busy gateway."""

import json
import math
import re
import subprocess

import httpx
import pytest

from tests.end_to_end.observe.watching import bearer, program, until_metric
from tests.real.installed import serving
from tests.support.asking import chat
from tests.support.fleet import preferred
from tests.support.pending import send
from tests.support.ports import free_port
from tests.support.process import ROOT, wait_for
from tests.support.redis import RedisServer
from tests.support.replicas import Fail, Gate, Vllm

pytestmark = pytest.mark.real

DASHBOARD = json.loads((ROOT / "deploy" / "grafana-dashboard.json").read_text())
VARIABLES = {variable["name"]: variable for variable in DASHBOARD["templating"]["list"]}
PANELS = {panel["title"]: panel["targets"] for panel in DASHBOARD["panels"]}
KEY = "scrape-secret"


@pytest.fixture(scope="module")
def replicas(module_stage):
    return [module_stage.start(Vllm()) for _ in range(2)]


@pytest.fixture(scope="module")
def gateway(module_stage, replicas):
    flaky, sound = replicas
    models = {
        "m": {"backends": [sound.url], "max_concurrency": 1, "balance": "adaptive"},
        "flaky": {"backends": [preferred(flaky), sound.url]},
        "gone": {"backends": [Vllm().url]},
    }
    redis = {"url": module_stage.start(RedisServer()).url, "timeout": 20}
    keys = [{"name": "team", "key": KEY}]
    gateway = module_stage.gateway({"redis": redis, "keys": keys, "models": models})
    gateway.http.headers.update(bearer(KEY))
    return gateway


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory, gateway):
    """Set up as the manual says."""
    folder, address = tmp_path_factory.mktemp("prometheus"), f"127.0.0.1:{free_port()}"
    manual = (ROOT / "docs" / "observability.md").read_text()
    scraping = re.search(r"scrape_configs:[^`]*", manual)[0]
    scraping = scraping.replace("gateway:4000", f"127.0.0.1:{gateway.port}")
    scraping = scraping.replace("/run/secrets/gateway_key", str(folder / "key"))
    (folder / "key").write_text(KEY)
    (folder / "prometheus.yml").write_text(f"global: {{scrape_interval: 500ms}}\n{scraping}")
    command = [program("prometheus"), "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    command.append(f"--web.listen-address={address}")
    with (
        serving(command, f"http://{address}/-/ready", folder / "log", cwd=folder),
        httpx.Client(base_url=f"http://{address}/api/v1", timeout=60, trust_env=False) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def query(prometheus, gateway, replicas):
    """After two like rounds of traffic, each of them scraped, so that every rate has a value."""

    def query(expression, model=VARIABLES["model"]["allValue"]):
        values = {"$job": VARIABLES["job"]["allValue"], "$model": model, "$__rate_interval": "10m"}
        for name, value in values.items():
            expression = expression.replace(name, value)
        answer = prometheus.get("/query", params={"query": expression}).json()
        assert answer["status"] == "success", answer
        return [(each["metric"], float(each["value"][1])) for each in answer["data"]["result"]]

    for rounds in (1, 2):
        chat(gateway, stream=True)
        gateway.http.post("/v1/completions", json={"model": "gone", "prompt": "Hi"})
        chat(gateway, temperature=0, seed=rounds)
        chat(gateway, temperature=0, seed=rounds)
        replicas[0].script(Fail())
        chat(gateway, "flaky")
        make_one_queue(gateway, replicas[1])
        scraped = [({}, 7 * rounds)]
        wait_for(lambda want=scraped: query("sum(gateway_requests_total)") == want, 60)
    return query


def make_one_queue(gateway, replica):
    gate = Gate()
    replica.script(gate, "first")
    both = [send(gateway, "m", headers=bearer(KEY)) for _ in range(2)]
    until_metric(gateway, 1, "queue_depth")
    gate.open()
    for pending in both:
        pending.answer()


@pytest.mark.parametrize("title", PANELS)
def test_a_panel_has_data_and_the_labels_of_its_legend(query, title):
    for target in PANELS[title]:
        series = query(target["expr"])
        assert any(math.isfinite(value) for _, value in series), target["expr"]
        legend = set(re.findall(r"{{(\w+)}}", target.get("legendFormat", "")))
        assert all(set(labels) == legend for labels, _ in series)


def test_the_headline_numbers(query):
    def value(title, **variables):
        [(_, number)] = query(PANELS[title][0]["expr"], **variables)
        return number

    assert value("Failed", model="m") == 0
    assert value("Failed", model="gone") == pytest.approx(1)
    assert 0 < value("Failed") < 0.5
    assert 0.2 < value("Cache hits") < 0.8
    assert (value("Replicas down"), value("Replicas down", model="m")) == (1, 0)
    assert [value(title) for title in ("Config", "Settings", "Redis", "In flight")] == [1, 1, 1, 0]


def test_the_variables_find_their_choices(query):
    def choices(name):
        selector, label = re.fullmatch(
            r"label_values\((.*), (\w+)\)", VARIABLES[name]["query"]
        ).groups()
        return {labels[label] for labels, _ in query(selector)}

    assert (choices("job"), choices("model")) == ({"gateway"}, {"m", "flaky", "gone"})


def test_promtool_finds_nothing_to_blame(query, gateway):
    metrics = gateway.http.get("/metrics").text
    command = [program("promtool"), "check", "metrics"]
    check = subprocess.run(command, input=metrics, capture_output=True, text=True)
    assert check.returncode == 0, check.stdout + check.stderr
