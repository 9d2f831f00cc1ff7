"""Triton's API for clients: `infer`, versions, and the routes that describe models."""

import json
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.end_to_end.observe.watching import scrape
from tests.support.process import wait_for
from tests.support.replicas import CUT, Fail, Response, Triton, TritonVllm, Vllm
from tests.support.replicas.server import encode

LENGTH = "inference-header-content-length"
X = {"name": "x", "datatype": "FP32", "shape": [2, 1], "data": [1, 2]}
ALL, BASE, SQL, POOR = (f"a-key-for-the-tests-{name}" for name in ("all", "base", "sql", "poor"))


class Mirror(Triton):
    """Answers `infer` with the binary data that it got, and sets each request's `header`."""

    def __init__(self, versions=("1",)):
        inputs = {"x": "FP32", "lora_task_id": "UINT64"}
        super().__init__("mirror", decoupled=False, inputs=inputs)
        self.versions = list(versions)
        self.route("POST", r"/v2/models/mirror(?:/versions/(\d+))?/infer", self._infer)

    def metadata(self):
        return super().metadata() | {"versions": self.versions}

    async def _infer(self, request, version):
        length = int(request.headers.get(LENGTH, len(request.body)))
        request.header, data = json.loads(request.body[:length] or "{}"), request.body[length:]
        await self.obey(request)
        head = encode({"model_name": "mirror", "model_version": version or self.versions[-1]})
        return Response(200, head + data, headers={LENGTH: len(head)} if data else {})


@pytest.fixture(scope="module")
def replicas(module_stage):
    kinds = {"a": Mirror(), "b": Mirror(["1", "2"]), "lora": Mirror(), "text": TritonVllm()}
    kinds |= {"flaky": Mirror(), "vllm": Vllm()}
    return {name: module_stage.start(replica) for name, replica in kinds.items()}


@pytest.fixture(scope="module")
def gateway(module_stage, replicas):
    def on(*names, **settings):
        return {"backends": [replicas[name].url for name in names], **settings}

    models = {
        "pair": on("a", "b"),
        "org/newer": on("b"),
        "flaky": on("flaky", "a", health={"interval": "0.1s"}),
        "base": on("lora", drop_params=["debug"]),
        "sql": on("lora", defaults={"lora_task_id": 7}),
        "named": on("lora", defaults={"lora_name": "secret"}),
        "text": on("text"),
        "vllm": on("vllm"),
        "down": {"backends": [Mirror().url], "api": "kserve", "queue": {"timeout": "0.1s"}},
    }
    keys = [
        {"name": "all", "key": ALL},
        {"name": "base", "key": BASE, "models": ["base", "text"]},
        {"name": "sql", "key": SQL, "models": ["sql"]},
        {"name": "poor", "key": POOR, "tokens_per_day": 100},
    ]
    gateway = module_stage.gateway({"models": models, "aliases": {"other": "pair"}, "keys": keys})
    gateway.http.headers["authorization"] = f"Bearer {ALL}"
    return gateway


def infer(gateway, model, *inputs, data=b"", key=ALL, **header):
    head = json.dumps({"inputs": inputs or [X], **header}).encode()
    headers = {"authorization": f"Bearer {key}"} | ({LENGTH: str(len(head))} if data else {})
    return gateway.http.post(f"/v2/models/{model}/infer", content=head + data, headers=headers)


def binary(name, datatype, size, shape=(1,)):
    parameters = {"binary_data_size": size}
    return {"name": name, "datatype": datatype, "shape": shape, "parameters": parameters}


def texts(name, *values):
    return {"name": name, "datatype": "BYTES", "shape": [len(values)], "data": values}


def split(response):
    length = int(response.headers.get(LENGTH, len(response.content)))
    return json.loads(response.content[:length]), response.content[length:]


def test_binary_tensors_pass_unchanged_under_the_clients_name(gateway, replicas):
    data = bytes(range(256)) * 2000
    for _ in range(2):
        header, returned = split(infer(gateway, "other", binary("x", "FP32", len(data)), data=data))
        assert (header["model_name"], returned) == ("other", data)
    assert [len(replicas[name].requests) for name in "ab"] == [1, 1]


def test_a_body_without_a_header_is_the_only_input(gateway):
    response = gateway.http.post("/v2/models/pair/infer", content=b"1234", headers={LENGTH: "0"})
    assert split(response)[1] == b"1234"


@pytest.mark.parametrize("failure", [CUT, Fail("CUDA error", 500), Response(200, b"<html>")])
def test_a_failure_moves_to_another_replica(gateway, replicas, failure):
    replicas["flaky"].always(failure)
    assert wait_for(
        lambda: infer(gateway, "flaky").raise_for_status() and replicas["flaky"].requests
    )


def test_a_clients_mistake_is_not_retried(gateway, replicas):
    for name in "ab":
        replicas[name].always(Fail("input byte size mismatch for input 'x'", 400))
    response = infer(gateway, "pair")
    assert (response.status_code, "mismatch" in response.json()["error"]) == (400, True)
    assert sum(len(replicas[name].requests) for name in "ab") == 1


def test_a_sequence_stays_on_one_replica(gateway):
    def homes(sequence):
        answers = (infer(gateway, "pair", parameters={"sequence_id": sequence}) for _ in range(3))
        return frozenset(answer.headers["x-gateway-backend"] for answer in answers)

    seen = {homes(sequence) for sequence in range(1, 25)}
    assert sorted(map(len, seen)) == [1, 1]


def test_a_version_goes_to_the_replicas_that_hold_it(gateway, replicas):
    for _ in range(2):
        assert infer(gateway, "pair/versions/2").json()["model_version"] == "2"
    assert not replicas["a"].requests
    assert gateway.http.get("/v2/models/pair").json()["versions"] == ["1", "2"]


@pytest.mark.parametrize("model", ["pair", "text", "vllm"])
@pytest.mark.parametrize("route", ["", "/config", "/ready", "/infer", "/generate"])
def test_a_version_that_nobody_holds_is_refused(gateway, model, route):
    body = {"/infer": {"inputs": [texts("text_input", "Hi")]}, "/generate": {"text_input": "Hi"}}
    method = "POST" if route in body else "GET"
    path = f"/v2/models/{model}/versions/99{route}"
    response = gateway.http.request(method, path, json=body.get(route))
    assert (response.status_code, "'99'" in response.json()["error"]) == (404, True)


def test_generate_reports_and_takes_the_version_that_answers(stage):
    replica = TritonVllm()
    replica.metadata = lambda own=replica.metadata: own() | {"versions": ["2", "10"]}
    gateway = stage.gateway({"models": {"smol": {"backends": [stage.start(replica).url]}}})

    def generate(version):
        path = f"/v2/models/smol{version}/generate"
        return gateway.http.post(path, json={"text_input": "Hi"}).json().get("model_version")

    assert [*map(generate, ("", "/versions/10", "/versions/2"))] == ["10", "10", None]


def test_pages_are_the_replicas_own_under_the_clients_name(gateway, replicas):
    renamed = {"name": "org/newer"}
    assert gateway.http.get("/v2/models/org/newer").json() == replicas["b"].metadata() | renamed
    config = gateway.http.get("/v2/models/org/newer/config").json()
    assert config == replicas["b"].config() | renamed
    assert gateway.http.get("/v2/models/down/config").status_code == 503


def test_a_text_model_is_described_as_infer_takes_it(gateway):
    metadata, config = (gateway.http.get(f"/v2/models/vllm{p}").json() for p in ("", "/config"))
    assert [t["name"] for t in metadata["inputs"]] == [t["name"] for t in config["input"]]
    assert [t["data_type"] for t in config["input"] if not t["optional"]] == ["TYPE_STRING"]


def test_the_index_has_what_the_key_may_use(gateway):
    def index(key, **body):
        headers = {"authorization": f"Bearer {key}"}
        entries = gateway.http.post("/v2/repository/index", json=body or None, headers=headers)
        return {entry["name"]: entry["state"] for entry in entries.json()}

    assert index(BASE) == {"base": "READY", "text": "READY"}
    assert index(ALL)["down"] == "UNAVAILABLE"
    assert "down" not in index(ALL, ready=True)


@pytest.mark.parametrize("model", ["text", "vllm"])
def test_infer_generates_text_where_the_replica_has_no_infer(gateway, replicas, model):
    inputs = [binary("text_input", "BYTES", 7), binary("temperature", "FP32", 4)]
    inputs.append(texts("sampling_parameters", '{"max_tokens": 2}'))
    outputs = [{"name": "finish_reason"}]
    outputs.append({"name": "text_output", "parameters": {"binary_data": True}})
    data = struct.pack("<I3sf", 3, "猫".encode(), 0.7)
    header, data = split(infer(gateway, model, *inputs, data=data, outputs=outputs, id="r"))

    assert (header["id"], header["outputs"][0]["data"]) == ("r", ["length"])
    assert data == struct.pack("<I5s", 5, b"Hello")
    request = replicas[model].last
    assert getattr(request, "options", request.json)["temperature"] == 0.7
    assert request.prompts == [list("猫".encode())]


def test_infer_waits_for_the_first_replica_of_a_text_model(stage):
    replica = Vllm()
    model = {"backends": [replica.url], "health": {"interval": "0.1s"}}
    gateway = stage.gateway({"models": {"m": model}})
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(infer, gateway, "m", texts("text_input", "Hi"))
        wait_for(lambda: scrape(gateway)("requests_in_flight"))
        stage.start(replica)
        assert answer.result().json()["outputs"][0]["data"] == ["Hello world"]


def task_id(*ids):
    return {"name": "lora_task_id", "datatype": "UINT64", "shape": [len(ids), 1], "data": ids}


@pytest.mark.parametrize(
    ("model", "inputs", "others"),
    [
        ("pair", [], {}),
        ("other", [], {}),
        ("sql/versions/1", [], {}),
        ("base", [task_id(7)], {}),
        ("base", [binary("lora_task_id", "UINT64", 8)], {"data": struct.pack("<Q", 7)}),
        ("base", [binary("lora_weights", "FP16", 2)], {"data": b"00"}),
        ("base", [], {"parameters": {"lora_name": "secret"}}),
        ("base", [], {"parameters": {"sampling_parameters": '{"lora_name": "secret"}'}}),
        ("base", [texts("sampling_parameters", '{"a": NaN, "lora_name": "secret"}')], {}),
        ("text", [texts("text_input", "Hi"), texts("lora_name", "secret")], {}),
    ],
)
def test_rights_are_checked_on_every_way_to_name_a_model(gateway, replicas, model, inputs, others):
    assert infer(gateway, model, *inputs, key=BASE, **others).status_code == 403
    assert not any(replica.requests for replica in replicas.values())


def test_a_replica_reads_only_what_was_checked(gateway, replicas):
    twice = f'{{"inputs": [{json.dumps(task_id(7))}], "inputs": [{json.dumps(X)}]}}'
    gateway.http.post("/v2/models/base/infer", content=twice).raise_for_status()
    assert b"lora" not in replicas["lora"].last.body
    assert infer(gateway, "base", task_id(1, 7), key=BASE).status_code == 400


def test_the_models_settings_apply(gateway, replicas):
    infer(gateway, "sql", key=SQL).raise_for_status()
    assert replicas["lora"].last.header["inputs"][1]["data"] == [7]
    assert "`generate`" in infer(gateway, "named").json()["error"]

    inputs = binary("debug", "UINT8", 1), binary("x", "FP32", 4)
    response = infer(gateway, "base", *inputs, data=b"-1234")
    assert (split(response)[1], response.headers["x-gateway-dropped"]) == (b"1234", "debug")


@pytest.mark.parametrize(
    ("inputs", "parameters"),
    [
        ([X], {"lora_task_id": 7}),
        ([X], {"lora_task_id": None}),
        ([X], {"sampling_parameters": '{"lora_task_id": null}'}),
        ([X, task_id()], {}),
    ],
)
def test_a_key_cannot_leave_the_adapter_that_its_model_is(gateway, replicas, inputs, parameters):
    infer(gateway, "sql", *inputs, key=SQL, parameters=parameters).raise_for_status()
    assert [tensor["data"] for tensor in replicas["lora"].last.header["inputs"][1:]] == [[7]]


def test_a_default_token_limit_is_charged_like_the_clients_own(stage):
    model = {"backends": [stage.start(Mirror()).url], "defaults": {"max_tokens": 5}}
    gateway = stage.gateway({"models": {"mirror": model}})
    infer(gateway, "mirror", texts("text_input", "Hi")).raise_for_status()
    gateway.wait_for_log(route="infer", completion_tokens=5)


def test_text_counts_against_a_token_limit(gateway):
    long = texts("text_input", "word " * 60)
    statuses = [infer(gateway, "pair", long, key=POOR).status_code for _ in range(3)]
    assert (statuses[0], statuses[-1]) == (200, 429)


@pytest.mark.parametrize(
    ("model", "inputs", "data", "cause"),
    [
        ("pair", [X, X], b"", "twice"),
        ("pair", [binary("x", "FP32", 8)], b"1234", "binary_data_size"),
        ("pair", [binary("x", "FP32", 2)], b"1234", "belong to no input"),
        ("pair", [{"name": "x"}], b"", "datatype"),
        ("pair", [X | {"parameters": {"shared_memory_region": "r"}}], b"", "Shared memory"),
        ("text", [binary("text_input", "BYTES", 4)], b"\xff\xff\xff\xff", "does not hold"),
        ("text", [X], b"", "one value"),
    ],
)
def test_a_bad_request_names_its_fault(gateway, model, inputs, data, cause):
    response = infer(gateway, model, *inputs, data=data)
    assert (response.status_code, cause in response.json()["error"]) == (400, True)


def test_a_key_with_one_model_need_not_name_it_and_can_name_no_other(gateway):
    def status(path):
        return gateway.http.get(path, headers={"authorization": f"Bearer {SQL}"}).status_code

    assert (status("/tokenizer_info"), status("/models/text/tokenizer_info")) == (200, 403)
