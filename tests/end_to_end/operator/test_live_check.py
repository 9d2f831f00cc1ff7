"""`gateway check --live`, on replicas that each have one fault planted."""

import json
import re

import pytest
import yaml

from tests.support.process import ROOT, run_command
from tests.support.replicas import (
    HANG,
    Call,
    Fail,
    Generic,
    LlamaCpp,
    Response,
    Tei,
    TritonLlmApi,
    TritonTensorRT,
    TritonVllm,
    Vllm,
)

SAMPLE = ("The", " quick", " brown", " fox", ":", " café", " 🦊")
CALL = '{"name": "get_weather", "arguments": {"city": "Paris"}}'


def playing(replica, *, whole=SAMPLE, streamed=None, turn=("Paris",), call=None, guided=None):
    """Makes the replica answer the check's questions as a good model would, but for these."""

    def answer(request):
        ids = request.json.get("input_ids")
        asked = replica.tokenizer.decode(ids) if ids else request.body.decode()
        if "Count from" in asked:
            return ["4", ",", " 5", ",", HANG]
        if "weather" in asked:
            as_text = [f"<tool_call>\n{CALL}\n</tool_call>"]
            parsed = [Call("get_weather", '{"city": "Paris"}')]
            return call or (parsed if "messages" in request.json else as_text)
        if "JSON" in asked:
            return guided or ['{"k": "zx"}']
        if "capital" in asked:
            return turn
        return streamed if streamed and request.json.get("stream") else whole

    replica.always(answer)
    return replica


def reporting_load(replica, running):
    def page(_):
        return Response(200, f"vllm:num_requests_running {running(replica)}\n".encode())

    replica.route("GET", "/metrics", page)
    return replica


def never_stops(replica):
    return int(any(b"Count from" in request.body for request in replica.requests))


class AlwaysStops(Generic):
    def ending(self, run):
        return {"finish_reason": "stop"}


class Limitless(Generic):
    def limit(self, body, chat):
        return None


class TemplatesAgain(Generic):
    def prompts(self, body, chat):
        return super().prompts({"messages": [{"role": "user", "content": body["prompt"]}]}, True)


class CountsNoPrompt(Generic):
    def prompts(self, body, chat):
        return [[]]


RAW = {"api": "completions"}
SOUND = {
    "chat": (reporting_load(playing(Vllm()), lambda replica: replica.in_flight), {}),
    "rendered": (playing(LlamaCpp(template="")), RAW),
    "triton": (playing(TritonVllm()), {}),
}
# By the row that must show it: the replica, the model's settings, and the setting that mends it.
FAULTY = {
    "spaces": (playing(Vllm(), streamed=[p.strip() for p in SAMPLE]), {}, "`api: "),
    "multi-byte text": (playing(Vllm(), streamed=[*SAMPLE[:-1], " \ufffd\ufffd"]), {}, "`api: "),
    "one BOS": (playing(Generic(adds_bos=True)), RAW, "`tokenizer`"),
    "template": (playing(TemplatesAgain()), RAW, "`api: chat`"),
    "template 2": (playing(Vllm()), RAW | {"chat_template": "other.jinja"}, "`chat_template`"),
    "end of turn": (playing(Vllm(), turn=["Paris", "<|eot_id|>", "more"]), RAW, "`tokenizer`"),
    "stop strings": (playing(Generic(heeds_stop=False)), {}, "`api: completions`"),
    "limit, finish reason": (playing(AlwaysStops()), {}, "`engine`"),
    "limit, finish reason 2": (playing(Limitless()), {}, "`engine`"),
    "usage": (playing(CountsNoPrompt()), {}, "`engine`"),
    "tool call": (playing(Vllm(), call=[f"<tool_call>{CALL}</tool_call>"]), {}, "tool parser"),
    "guided output": (playing(Vllm(), guided=["Hello"]), {}, "guided decoding"),
    "client leaves": (reporting_load(playing(Vllm()), never_stops), {}, "`url`"),
    "answer": (playing(Vllm(), whole=[Fail("out of memory")]), {"fallback": ["pool"]}, "`engine`"),
}


def check(stage, folder, models):
    """The exit status, and each live table as `{row: (level, text)}`, by its model."""
    tokenizer = stage.tokenizer(template=(ROOT / "tests/real/hermes.jinja").read_text())
    (folder / "other.jinja").write_text("{% for m in messages %}[INST]{{ m.content }}{% endfor %}")
    config = {}
    for name, (replicas, settings) in models.items():
        urls = [stage.start(replica).url for replica in replicas]
        config[name] = {"backends": urls, "tokenizer": tokenizer, **settings}
    (folder / "config.yaml").write_text(yaml.safe_dump(json.loads(json.dumps({"models": config}))))
    result = run_command(folder, "check", "--live")
    tables = {}
    for name, rows in re.findall(r"^Live: (.+) on .+\n((?:  .+\n)+)", result.stdout, re.MULTILINE):
        cells = (re.split(r" {2,}", row.strip(), maxsplit=2) for row in rows.splitlines())
        tables.setdefault(name, []).append({row: (level, text) for level, row, text in cells})
    assert tables, result.stdout + result.stderr
    return result.returncode, tables


def levels(table):
    return {level for level, _ in table.values()}


def test_sound_replicas_pass_and_a_weak_model_gets_only_warnings(stage, tmp_path):
    models = {name: ([replica], settings) for name, (replica, settings) in SOUND.items()}
    weak = playing(Vllm(), whole=["Hi"], turn=["and"] * 99, call=["It is sunny."])
    unguided = playing(TritonLlmApi())
    models |= {"weak": ([weak], {}), "unguided": ([unguided], {}), "tei": ([Tei()], {})}
    status, tables = check(stage, tmp_path, models)

    for name in ("rendered", "triton", "tei"):
        assert levels(tables[name][0]) == {"ok"}, tables[name]
    assert len(tables["rendered"][0]) == 11
    assert tables["chat"][0]["client leaves"] == ("ok", "The server has stopped the request.")
    assert {"warning"} <= levels(tables["weak"][0]) <= {"ok", "warning", "skipped"}
    assert tables["unguided"][0]["guided output"][0] == "warning"
    assert status == 0, tables


def test_tensorrt_passes_in_token_ids_and_bls_in_text_is_known_to_run_on(stage, tmp_path):
    settings = {"guided_decoding_backend": "xgrammar", "accumulate_tokens": "true"}
    replica = playing(TritonTensorRT(settings=settings), call=[f"<tool_call>{CALL}</tool_call>"])
    other = playing(TritonTensorRT(settings=settings))
    bls = {"model": "tensorrt_llm_bls"}
    models = {"ids": ([replica], bls), "text": ([other], bls | {"triton": {"token_ids": False}})}
    status, tables = check(stage, tmp_path, models)

    assert (status, tables["ids"][0]["client leaves"][0]) == (0, "ok"), tables
    level, text = tables["text"][0]["client leaves"]
    assert (level, "`triton.token_ids`" in text) == ("warning", True)


@pytest.fixture(scope="module")
def faulty(module_stage, tmp_path_factory):
    models = {name: ([replica], settings) for name, (replica, settings, _) in FAULTY.items()}
    models["pool"] = [playing(Vllm()), playing(Vllm(), whole=[Fail("no")])], {}
    return check(module_stage, tmp_path_factory.mktemp("live"), models)


@pytest.mark.parametrize("name", FAULTY)
def test_a_fault_is_found_and_names_its_remedy(faulty, name):
    status, tables = faulty
    level, text = tables[name][0][name.removesuffix(" 2")]
    assert (status, level) == (1, "fault"), text
    assert FAULTY[name][2] in text


def test_each_replica_of_a_pool_answers_for_itself(faulty):
    assert ["fault" in levels(table) for table in faulty[1]["pool"]] == [False, True]
