"""What is stored, under which key, and how it is replayed."""

import pytest

from tests.fronts.streams import read_message, read_response, without_noise
from tests.support.answers import FRONTS, user
from tests.support.process import wait_for
from tests.support.replicas import CUT, END, Call, Fail, Raw, Think, TritonVllm
from tests.support.tokenizer import CHATML


def served(answer):
    return answer.text, answer.headers["x-gateway-cache"]


def test_every_field_keeps_requests_apart(model):
    variants = [{"top_k": 1}, {"top_k": 50}, {"made_up": 1}, {"cache_salt": "a"}, {}]
    for status in ("miss", "hit"):
        assert [served(model.ask(**v)) for v in variants] == [(n, status) for n in "12345"]


def test_a_new_template_or_revision_misses_and_a_new_weight_hits(fleet, model, replica, tmp_path):
    template = tmp_path / "new.jinja"
    template.write_text("Be brief. " + CHATML)
    fleet.edit(model.name, api="completions")
    assert served(model.ask()) == ("1", "miss")
    fleet.edit(model.name, backends=[{"url": replica.url, "weight": 2}])
    assert served(model.ask()) == ("1", "hit")
    fleet.edit(model.name, chat_template=template)
    wait_for(lambda: served(model.ask()) == ("2", "miss"))
    fleet.edit(model.name, revision="2")
    assert served(model.ask()) == ("3", "miss")


def test_replay_is_lossless(model, replica, stream):
    calls = Call("f", '{"a":1}'), Call("g", '{"b":"é"}')
    replica.script(Think("Let me "), Think("see."), "Two ", "calls.", *calls)
    first, *repeats = (model.ask(s, n=2, logprobs=True) for s in (stream, True, False))

    def essence(answer):
        return answer.usage, [
            (
                c.reasoning,
                c.text,
                c.calls,
                c.finish_reason,
                [t for p in c.logprobs for t in p["content"]],
            )
            for c in answer.choices.values()
        ]

    reasoning, text, made, reason, logprobs = essence(first)[1][1]
    assert (reasoning, text, reason) == ("Let me see.", "Two calls.", "tool_calls")
    assert (len(made), len(logprobs), first.usage[1]) == (2, 2, 12)
    for repeat in repeats:
        assert (essence(repeat), repeat.headers["x-gateway-cache"]) == (essence(first), "hit")
        assert repeat.documents[0]["id"] != first.documents[0]["id"]


@pytest.mark.parametrize("front", FRONTS)
def test_a_stream_is_stored_and_replayed(model, front):
    live, replayed = (model.ask(True, front=front) for _ in range(2))
    assert (served(live), served(replayed)) == (("1", "miss"), ("1", "hit"))
    assert (replayed.outcome, replayed.usage) == (live.outcome, live.usage)


@pytest.mark.parametrize(
    ("path", "body", "read"),
    [
        ("/v1/responses", {"input": "Hi"}, read_response),
        ("/v1/messages", {"messages": [user("Hi")], "max_tokens": 99}, read_message),
    ],
    ids=["responses", "messages"],
)
def test_a_replay_is_a_valid_sequence_of_events(model, replica, path, body, read):
    replica.script(Think("Hm."), *["word " * 50] * 5, Call("f", '{"a":1}'))
    body = body | {"model": model.name, "stream": True}
    live, replayed = (model.gateway.http.post(path, json=body) for _ in range(2))
    assert without_noise(read(replayed.content)) == without_noise(read(live.content))
    assert (len(replica.requests), replayed.headers["x-gateway-cache"]) == (1, "hit")


@pytest.mark.parametrize(
    "end",
    [[CUT], [END], [Raw(b"data: [DONE]\n\n"), END], [Fail()]],
    ids=["cut", "ended", "done", "error"],
)
def test_a_stream_that_died_is_an_error_and_is_not_stored(model, replica, end):
    replica.script("par", *end)
    broken = model.ask(True)
    assert (broken.code, broken.choices[0].finish_reason) == ("replica_failed", None)
    assert served(model.ask(True)) == ("1", "miss")


def test_tritons_error_under_status_200_is_not_stored(fleet, stage, stream):
    triton = stage.start(TritonVllm())
    model = fleet.serve(triton)
    triton.script("par", Fail("x", 200))
    assert model.ask(stream, temperature=0).code == "replica_failed"
    assert served(model.ask(stream, temperature=0)) == ("Hello world", "miss")


@pytest.mark.parametrize(
    ("mode", "options", "status"),
    [
        ("deterministic", {"temperature": 0.7}, "bypass"),
        ("deterministic", {"temperature": 0.7, "seed": 1}, "hit"),
        ("always", {"temperature": 0.7}, "hit"),
        ("off", {"temperature": 0}, "bypass"),
    ],
)
def test_each_model_has_its_mode(fleet, replica, mode, options, status):
    model = fleet.serve(replica, cache={"mode": mode})
    model.ask(**options)
    assert served(model.ask(**options)) == ("1" if status == "hit" else "2", status)


def test_each_model_has_its_ttl(fleet, model, replica):
    brief = fleet.serve(replica, cache={"ttl": 0.2, "mode": "always"})
    assert (model.ask().text, brief.ask().text) == ("1", "2")
    wait_for(lambda: brief.ask().text == "3")
    assert served(model.ask()) == ("1", "hit")


def test_a_large_answer_is_served_and_not_stored(model, replica, stream):
    replica.script(*["x" * 1000] * 30)
    assert model.ask(stream).text == "x" * 30_000
    assert served(model.ask(stream)) == ("1", "miss")


def test_clients_may_refresh_or_avoid_an_entry(model):
    def ask(control):
        return served(model.send(headers={"cache-control": control}).answer())

    answers = [ask(control) for control in ("", "no-cache", "no-store", "")]
    assert answers == [("1", "miss"), ("2", "miss"), ("3", "bypass"), ("2", "hit")]
