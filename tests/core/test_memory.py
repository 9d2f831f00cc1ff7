import asyncio
import gc
from itertools import pairwise

import pytest

from gateway.core import memory
from gateway.core.memory import HEAVY, Footprint, MemoryBudget, Overloaded


@pytest.fixture
def budget():
    return MemoryBudget()


def fill(budget, size, key=""):
    """As many requests of this size as fit."""
    held = []
    while (footprint := Footprint(budget, 8000, key)).try_to_hold(size):
        held.append(footprint)
    return held


def test_a_request_larger_than_the_limit_runs_alone_among_small_ones(budget):
    assert Footprint(budget, 8000).try_to_hold(10)
    assert len(fill(budget, 10**9)) == 1
    assert len(fill(budget, 100)) > 30
    assert budget.used <= 8000


@pytest.mark.parametrize("size", [100, 999, 1000, 2000])
def test_large_requests_leave_room_for_smaller_ones(budget, size):
    assert fill(budget, size) and fill(budget, size // 2)


def test_one_key_leaves_room_for_the_others(budget):
    held = [each for size in (1000, 100, 10, 1) for each in fill(budget, size, "greedy")]
    held += (others := fill(budget, 100, "other"))
    assert len(others) >= 19
    for each in held:
        each.release()
    assert (budget.used, budget.by_key.total()) == (0, 0)


async def test_a_request_waits_briefly_for_room(budget, monkeypatch):
    held = fill(budget, 1000)
    monkeypatch.setattr(memory, "_PATIENCE", 0.01)
    with pytest.raises(Overloaded, match=r"limits\.bytes_in_flight"):
        await Footprint(budget, 8000).hold(1000)
    monkeypatch.setattr(memory, "_PATIENCE", 60)
    waiting = asyncio.create_task(Footprint(budget, 8000).hold(1000))
    await asyncio.sleep(0)
    assert not waiting.done()
    held[0].release()
    await waiting


async def test_requests_do_not_wait_for_one_another(budget, monkeypatch):
    async def grow(footprint):
        try:
            await footprint.hold(1000)
        finally:
            footprint.release()

    monkeypatch.setattr(memory, "_PATIENCE", 3600)
    outcomes = await asyncio.gather(*map(grow, fill(budget, 1000)), return_exceptions=True)
    assert {type(outcome) for outcome in outcomes} == {Overloaded, type(None)}


async def test_all_is_given_back_in_the_end(budget):
    thresholds, footprint = gc.get_threshold(), Footprint(budget, 2**30)
    await footprint.add_values(10**6)
    footprint.slices += [[]] * 100
    assert gc.get_threshold() != thresholds
    footprint.release()
    await footprint.fan_out(8)
    await budget.until_freed(30)
    assert (budget.used, footprint.slices, gc.get_threshold()) == (0, [], thresholds)


async def test_bodies_that_arrive_together_take_turns(budget):
    tasks = [asyncio.create_task(budget.take_turn(HEAVY // 2)) for _ in range(20)]
    done = [0]
    while done[-1] < 20:
        await asyncio.sleep(0)
        done.append(sum(task.done() for task in tasks))
    assert max(after - before for before, after in pairwise(done)) == 2
