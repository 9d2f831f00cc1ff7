"""A config and Redis entries that the first release wrote still give the same answers.

`first/recorded.json` holds requests, that release's answers, and all that it left in Redis. The
replicas now say something else, so an equal answer can only have come from those entries.
"""

import base64
import json
from pathlib import Path

import pytest

from tests.support.redis import RedisServer
from tests.support.replicas import TritonVllm, Vllm
from tests.support.replicas.pooling import VllmPooler

FIRST = Path(__file__).parent / "first"
RECORDED = json.loads((FIRST / "recorded.json").read_text())
EACH_TIME_ANOTHER = {"id", "created", "created_at", "completed_at"}


def lasting(value):
    if isinstance(value, dict):
        return {name: lasting(v) for name, v in value.items() if name not in EACH_TIME_ANOTHER}
    return list(map(lasting, value)) if isinstance(value, list) else value


@pytest.fixture(scope="module")
def gateway(module_stage):
    redis = module_stage.start(RedisServer())
    with redis.client() as client:
        for key, value in RECORDED["strings"].items():
            client.set(key, base64.b64decode(value))
        for key, fields in RECORDED["hashes"].items():
            client.hset(key, mapping=fields)
    kinds = {"VLLM": Vllm(adapters=["tuned"]), "VLLM_2": Vllm(), "TRITON": TritonVllm()}
    env = {"REDIS_URL": redis.url, "TOKENIZER": str(FIRST / "tokenizer")}
    for name, replica in (kinds | {"POOLER": VllmPooler()}).items():
        env[name] = module_stage.start(replica).url
    return module_stage.gateway((FIRST / "config.yaml").read_text(), env=env)


@pytest.mark.parametrize("name", RECORDED["requests"])
def test_a_stored_answer_opens_whole(gateway, name):
    path, body, then = RECORDED["requests"][name]
    now = gateway.http.post(path, json=body, headers={"x-api-key": "secret"})
    assert (now.status_code, now.headers["x-gateway-cache"]) == (200, "hit")
    assert lasting(then).items() <= lasting(now.json()).items()  # An answer may gain fields.
