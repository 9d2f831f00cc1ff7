"""Odd but honest input works, or gets a 4xx that names the cause."""

import gzip
import json
import re
import zlib

import pytest

from tests.end_to_end.input.routes import CHAT, COMPLETIONS, GENERATE, MESSAGES, RESPONSES, send
from tests.support.asking import HI, chat, content
from tests.support.replicas import TritonVllm, Vllm

BODY = json.dumps({"model": "m", "messages": HI}).encode()
TOOL = {"type": "function", "function": {"name": "f"}}
ODD_NAME = "org/модель 1:latest"


def with_field(text):
    return BODY[:-1] + b", " + text + b"}"


@pytest.fixture(scope="module")
def replica(module_stage):
    return module_stage.start(Vllm())


@pytest.fixture(scope="module")
def gateway(module_stage, replica):
    triton = module_stage.start(TritonVllm())
    config = {
        "server": {"max_body": "1MB"},
        "limits": {"messages": 50, "tools": 5, "choices": 8, "json_depth": 20},
        "models": {
            "m": {"backends": [replica.url]},
            ODD_NAME: {"backends": [triton.url], "tokenizer": module_stage.tokenizer()},
        },
    }
    gateway = module_stage.gateway(config)
    yield gateway
    assert "Traceback" not in gateway.output


def post(gateway, body, headers=None):
    return gateway.http.post("/v1/chat/completions", content=body, headers=headers)


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        (BODY, {}),
        (BODY, {"content-type": "application/x-www-form-urlencoded"}),
        (b"\xef\xbb\xbf" + BODY + b"\r\n", {}),
        (gzip.compress(BODY), {"content-encoding": "gzip"}),
        (zlib.compress(BODY), {"content-encoding": "Deflate"}),
        (with_field(b'"stop": null, "n": null, "tools": null, "stream": null, "seed": null'), {}),
        (
            with_field(b'"user": "12345678901234567890123 \\"1", "top_p": 0.12345678901234567890'),
            {},
        ),
        (with_field(b'"seed": 9223372036854775807, "x": [18446744073709551615, 1e30]'), {}),
        (with_field(b'"x": "' + b"[{" * 500 + b'"'), {}),
    ],
    ids=range(9),
)
def test_it_works(gateway, replica, body, headers):
    assert content(post(gateway, body, headers)) == "Hello world"
    assert replica.last.json["messages"] == HI


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "empty"),
        (BODY[:-1], "not valid JSON"),
        (b"[]", "JSON object"),
        (BODY.decode().encode("utf-16"), "UTF-8"),
        (BODY.replace(b"hi", b"\xff"), "UTF-8"),
        (BODY.replace(b"hi", b"\\ud83d"), "surrogate"),
        (with_field(b'"temperature": NaN'), "NaN"),
        (with_field(b'"temperature": -Infinity'), "Infinity"),
        (with_field(b'"temperature": 1e999'), "infinity"),
        (with_field(b'"seed": 99999999999999999999999'), "'seed'"),
        (with_field(b'"x": [-9223372036854775809]'), "64 bits"),
        (with_field(b'"max_tokens": 2.5'), "max_tokens"),
        (with_field(b'"seed": 1e17'), "seed"),
        (with_field(b'"temperature": "hot"'), "temperature"),
        (with_field(b'"x": ' + b"[" * 20 + b"]" * 20), "limits.json_depth"),
        (with_field(b'"x": ' + b"[" * 100_000), "JSON"),
        (b'{"messages": []}', "model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_it_is_refused_with_its_cause(gateway, replica, body, cause):
    answer = post(gateway, body)
    assert answer.status_code == 400
    assert cause in answer.json()["error"]["message"]
    assert not replica.requests


@pytest.mark.parametrize(
    ("fields", "setting"),
    [
        ({"messages": HI * 51}, "limits.messages"),
        ({"tools": [TOOL] * 6}, "limits.tools"),
        ({"n": 9}, "limits.choices"),
        ({"stop": list(map(str, range(65)))}, "limits.stop_strings"),
        ({"stop": "x" * 1025}, "limits.stop_length"),
    ],
)
def test_a_limit_is_named(gateway, fields, setting):
    answer = chat(gateway, **fields)
    assert answer.status_code == 400
    assert setting in answer.json()["error"]["message"]


@pytest.mark.parametrize(
    ("body", "encoding", "status"),
    [
        (gzip.compress(b" " * 50_000_000), "gzip", 413),
        (gzip.compress(BODY)[:-9], "gzip", 400),
        (BODY, "gzip", 400),
        (BODY, "br", 415),
        (b" " * 2**20 + BODY, "identity", 413),
    ],
    ids=["swelling", "cut", "mislabelled", "unknown", "large"],
)
def test_a_body_is_limited_as_sent_and_as_inflated(gateway, body, encoding, status):
    assert post(gateway, body, {"content-encoding": encoding}).status_code == status


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        *[(route, {"max_tokens": 20.0, "top_k": 5.0}) for route in (CHAT, COMPLETIONS, MESSAGES)],
        (RESPONSES, {"max_output_tokens": 20.0}),
        (GENERATE, {"parameters": {"max_tokens": 20.0}}),
    ],
)
def test_a_whole_number_may_have_a_point(gateway, replica, route, fields):
    assert send(gateway, route, **fields).status_code == 200
    assert re.search(rb'"max_(completion_)?tokens":20[,}]', replica.last.body)


def test_a_model_name_may_hold_anything(gateway):
    assert content(chat(gateway, ODD_NAME)) == "Hello world"
    for name in (ODD_NAME, ODD_NAME.replace("/", "%2F")):
        assert gateway.http.get(f"/v1/models/{name}").json()["id"] == ODD_NAME
        assert gateway.http.get(f"/v2/models/{name}/versions/1").json()["name"] == ODD_NAME
        assert gateway.http.get(f"/v2/models/{name}/ready").status_code == 200
        answer = gateway.http.post(f"/v2/models/{name}/generate", json={"text_input": "hi"})
        assert answer.json()["text_output"] == "Hello world"


def test_what_a_client_names_stays_text_in_headers(gateway):
    names = ["a\r\nx-evil: 1", "é,", *(f"field_{number}" for number in range(5000))]
    answer = chat(gateway, ODD_NAME, **dict.fromkeys(names, 1))
    assert "x-evil" not in answer.headers
    dropped = answer.headers["x-gateway-dropped"].split(", ")
    assert dropped[:2] == ["a%0D%0Ax-evil%3A%201", "%C3%A9%2C"]
    assert dropped[-1] == "..."


def test_a_request_id_is_kept_if_it_is_fit_for_headers_and_logs(gateway, replica):
    parent = "00-" + "a" * 32 + "-" + "b" * 16 + "-01"
    answer = chat(gateway, headers={"x-request-id": 'my "id"', "traceparent": parent})
    assert answer.headers["x-request-id"] == replica.last.headers["x-request-id"] == 'my "id"'
    assert replica.last.headers["traceparent"] == parent
    assert gateway.wait_for_log(request_id='my "id"')["status"] == 200

    answer = chat(gateway, headers={"x-request-id": b"\xff", "traceparent": "nonsense"})
    assert len(answer.headers["x-request-id"]) == 16
    assert "traceparent" not in replica.last.headers


@pytest.mark.parametrize(
    "path", ["/chat/completions", "/v1//chat/completions", "/v1/v1/chat/completions/"]
)
def test_slips_in_the_base_url_are_forgiven(gateway, path):
    assert content(gateway.http.post(path, content=BODY)) == "Hello world"


def test_a_wrong_route_or_method_is_an_error_in_the_apis_shape(gateway):
    assert gateway.http.get("/v1/nothing").json()["error"]["code"] == "not_found"
    assert gateway.http.get("/").status_code == 404
    assert isinstance(gateway.http.get("/v2/nothing").json()["error"], str)
    wrong = gateway.http.get("/v1/messages")
    assert (wrong.status_code, wrong.json()["type"]) == (405, "error")
    assert wrong.headers["allow"] == "POST"


def test_a_misspelt_request_to_clear_the_cache_clears_nothing(gateway):
    chat(gateway, temperature=0)
    assert gateway.http.delete("/admin/cache?modle=m").status_code == 400
    assert gateway.http.delete("/admin/cache?model=").status_code == 404
    assert chat(gateway, temperature=0).headers["x-gateway-cache"] == "hit"
