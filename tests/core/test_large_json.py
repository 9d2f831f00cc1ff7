"""JSON in slices gives what the library gives for the whole, wherever the slices end."""

import asyncio
import json
import threading
from unittest import mock

import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.core import large_json
from gateway.core.concurrency import Abandoned, checkpoint, off_loop, off_loop_if_heavy
from gateway.core.errors import InvalidRequest
from gateway.core.large_json import Bounds, dump, load_in_slices
from gateway.core.memory import HEAVY, Footprint, MemoryBudget, footprint

texts = st.text('ad8u"\\/\n ,]}é語😀', max_size=30)
values = st.recursive(
    st.none() | st.booleans() | st.integers(-999, 999) | st.just(1.5) | texts,
    lambda inner: st.lists(inner, max_size=6) | st.dictionaries(texts, inner, max_size=6),
)
sizes = st.integers(7, 60)


def sliced(size):
    return mock.patch.multiple(large_json, _SLICE=size, _ITEMS_AT_ONCE=2)


def load(data, **bounds):
    return load_in_slices(data, orjson.loads, Bounds(**bounds), [])


def outcome(parse, data):
    try:
        return repr(parse(data))
    except orjson.JSONDecodeError:
        return "invalid"


@settings(max_examples=100)
@given(values, st.booleans(), st.sampled_from([None, 1]), sizes, st.data())
def test_reading_agrees_with_the_library(value, escaped, indent, size, data):
    text = json.dumps(value, ensure_ascii=escaped, indent=indent).encode()
    at = data.draw(st.integers(0, len(text)))
    stray = data.draw(st.sampled_from([bytes([byte]) for byte in b',:"[]{}\\ 1\xff']))
    with sliced(size):
        assert repr(load(text)) == repr(value)
        for damaged in (text[:at], text[:at] + stray + text[at:], text[:at] + text[at + 1 :]):
            assert outcome(load, damaged) == outcome(orjson.loads, damaged), damaged


@pytest.mark.parametrize(
    ("opener", "core", "closer"),
    [("[", "1", "]"), ('[1,"]\\"[",', "2", ",3]"), ('{"a":', f'"{"x" * 2000}\\\\"', "}")],
    ids=["lists", "lists with brackets in strings", "objects around a long text"],
)
def test_deep_items_are_read_many_at_a_time(opener, core, closer):
    text = f"[{','.join([opener * 90 + core + closer * 90] * 2000)}]".encode()
    parse = mock.Mock(side_effect=orjson.loads)
    assert load_in_slices(text, parse, Bounds(), []) == orjson.loads(text)
    assert parse.call_count < len(text) / 200


@pytest.mark.parametrize("text", [b"[" * 300 + b"]" * 300, b"[" * 20 + b"]" * 40])
def test_nesting_that_is_out_of_all_bounds_is_refused(text):
    with pytest.raises((InvalidRequest, orjson.JSONDecodeError), match=r"deeper|after document"):
        load(text)


@pytest.mark.parametrize("size", [7, 20, 1000])
@pytest.mark.parametrize(("name", "needed"), [("depth", 4), ("containers", 5), ("values", 11)])
def test_bounds_are_exact(size, name, needed):
    text = b'{"a": [1, 2, {"b": []}, "x,[{"], "c": [null, "[1]"]}'
    with sliced(size):
        assert load(text, **{name: needed}) == orjson.loads(text)
        with pytest.raises(InvalidRequest, match=f"limits.json_{name}"):
            load(text, **{name: needed - 1})


def heavy():
    footprint.set(current := Footprint(MemoryBudget(), 2**30))
    current.add_weight(HEAVY + 1)
    return current


@given(values, sizes)
def test_writing_agrees_with_the_library(value, size):
    async def written():
        heavy()
        return await off_loop(lambda: dump((value, ())))

    with sliced(size):
        assert b"".join(asyncio.run(written()).portions()) == orjson.dumps((value, ()))


@pytest.mark.parametrize("prompt", ["word " * 100_000, list(range(100_000))], ids=["text", "ids"])
async def test_the_bodies_of_a_fan_out_share_their_prompt(prompt):
    await heavy().fan_out(20)
    bodies = await off_loop(lambda: [dump({"seed": 7**n, "prompt": prompt}) for n in range(20)])
    assert orjson.loads(bytes(bodies[3])) == {"seed": 343, "prompt": prompt}
    distinct = {id(piece): len(piece) for body in bodies for piece in body.pieces}
    assert sum(distinct.values()) < 1.01 * len(bodies[0])


async def test_work_in_a_thread_stops_when_nobody_waits_for_it():
    began, stopped = threading.Event(), threading.Event()

    def endless():
        began.set()
        try:
            while True:
                checkpoint()
        except Abandoned:
            stopped.set()

    task = asyncio.create_task(off_loop(endless))
    await asyncio.to_thread(began.wait)
    task.cancel()
    assert await asyncio.to_thread(stopped.wait, 30)


async def test_long_heavy_work_does_not_keep_another_request_waiting():
    began, other_ran = threading.Event(), threading.Event()

    def until_the_other_has_run():
        began.set()
        while not other_ran.is_set():
            checkpoint()

    heavy()
    long = asyncio.create_task(off_loop_if_heavy(until_the_other_has_run))
    await asyncio.to_thread(began.wait)
    await asyncio.wait_for(off_loop_if_heavy(other_ran.set), 30)
    await long
