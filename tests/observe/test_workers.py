import asyncio
import shutil
import signal
import sys
from pathlib import Path

import pytest

from gateway.observe import Observer
from tests.observe.samples import config, observe, record, scrape, status

WORKER = """
import asyncio, pathlib, sys
from gateway.observe import Observer
from tests.observe.samples import config, observe, record, status

async def main():
    state = status(queued=2, in_flight=1, requests=3, config={"reloads": 4})
    observer = Observer(config(), lambda: state, pathlib.Path(sys.argv[1]))
    await observer.start()
    observe(observer, record(), record(), record())
    observer.started(record())
    print("ready", flush=True)
    await asyncio.Event().wait()

asyncio.run(main())
"""


@pytest.fixture
def folder(tmp_path):
    # Longer than the path of a Unix socket may be.
    folder = tmp_path / ("deep" * 40)
    folder.mkdir()
    return folder


@pytest.fixture
async def join(folder):
    observers = []

    async def join(state=None):
        observers.append(Observer(config(), lambda: state or status(), folder))
        await observers[-1].start()
        return observers[-1]

    yield join
    for observer in observers:
        await observer.close()


@pytest.fixture
async def process(folder):
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-c", WORKER, folder),
        stdout=asyncio.subprocess.PIPE,
        cwd=Path(__file__).parents[2],
    )
    assert await process.stdout.readline() == b"ready\n"
    yield process
    if process.returncode is None:
        process.kill()
    await process.wait()


async def test_a_scrape_sees_what_another_worker_has_just_finished(join):
    first, second = await join(), await join()
    for count in range(1, 6):
        observe(first, record(duration=2))
        observe(second, record(duration=3))
        for metric in await asyncio.gather(scrape(first), scrape(second)):
            assert metric("requests_total") == 2 * count
            assert metric("request_duration_seconds_bucket", le="2.5") == count
            assert metric("request_duration_seconds_sum") == pytest.approx(5 * count)


async def test_load_is_summed_and_bad_news_wins(join):
    redis = {"configured": True, "up": True}
    well = await join(status(queued=1, in_flight=2, config={"reloads": 3}, redis=redis))
    await join(
        status(
            queued=10,
            config={"reloads": 3, "error": "line 3 \ud800", "needs_restart": ["server.port"]},
            redis={"configured": True, "last_error": "refused"},
            in_flight=20,
            healthy=False,
            state="down",
        )
    )
    overview = await well.overview()
    model = overview["models"]["smol"]
    [replica] = model["replicas"]
    assert (overview["workers"], model["queued"], replica["in_flight"]) == (2, 11, 22)
    assert (replica["healthy"], replica["state"]) == (False, "down")
    assert overview["config"]["reloads"] == 3
    assert overview["config"]["error"] == "line 3 \ud800"
    assert overview["config"]["needs_restart"] == ["server.port"]
    assert (overview["redis"]["up"], overview["redis"]["last_error"]) == (False, "refused")
    assert overview["cache"] == {"store": "memory", "entries": 4, "bytes": 200}


async def test_workers_may_differ_in_their_models_during_a_reload(join):
    old, _ = await join(status(model="old")), await join(status(model="new"))
    assert list((await old.overview())["models"]) == ["old"]


async def test_a_killed_workers_counters_stay_and_its_gauges_go(join, process):
    counters = ("requests_total", "replica_requests_total", "config_reloads_total")
    gauges = ("workers", "requests_in_flight", "queue_depth", "replica_in_flight")
    metric = await scrape(await join())
    assert [metric(name) for name in counters] == [3, 3, 4]
    assert [metric(name) for name in gauges] == [2, 1, 2, 1]

    process.kill()
    await process.wait()
    state = status()
    replacement = await join(state)
    metric = await scrape(replacement)
    assert [metric(name) for name in counters] == [3, 3, 4]
    assert [metric(name) for name in gauges] == [2, 0, 0, 0]

    state["config"]["reloads"] += 1
    assert (await scrape(replacement))("config_reloads_total") == 5


async def test_a_stalled_worker_is_reported_as_last_seen(join, process):
    observer = await join()
    process.send_signal(signal.SIGSTOP)
    metric = await scrape(observer)
    assert (metric("workers"), metric("requests_total")) == (2, 3)


async def test_a_worker_that_leaves_hands_over_everything(join):
    leaving, staying = await join(), await join()
    observe(leaving, record())
    await leaving.close()
    metric = await scrape(staying)
    assert (metric("workers"), metric("requests_total")) == (1, 1)


async def test_a_lost_folder_is_logged_once_and_stops_nothing(join, folder, caplog):
    observer = await join()
    shutil.rmtree(folder)
    for count in (1, 2):
        observe(observer, record())
        assert (await scrape(observer))("requests_total") == count
    assert caplog.text.count("old metrics") == 1
