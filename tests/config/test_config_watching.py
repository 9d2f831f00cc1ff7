"""Edits are noticed however they are saved, and only whole, valid ones apply."""

import asyncio
import os
import shutil

import pytest

from gateway.config import watching
from gateway.config.loading import load_config
from gateway.config.watching import ConfigWatcher
from tests.support.cache import until


def version(revision, more=""):
    return f"models:\n  m:\n    backends: [gpu]\n    revision: {revision}\n{more}"


class Watch:
    def __init__(self, path):
        self.applied = []
        self.loads = 0
        self.after_load = None  # Runs once, as if a writer came in at that moment.
        self.failure = None
        self.watcher = ConfigWatcher(path, load_config(path), self._apply, self._load)
        self.state = self.watcher.state
        self.task = asyncio.create_task(self.watcher.run())

    def _load(self, path):
        try:
            return load_config(path)
        finally:
            action, self.after_load = self.after_load, None
            if action:
                action()
            self.loads += 1

    async def _apply(self, config):
        if self.failure:
            raise self.failure
        self.applied.append(config)

    async def revisions(self, count=1):
        await until(lambda: self.state.reloads >= count)
        return [config.models["m"].revision for config in self.applied]

    async def error(self, count=1):
        await until(lambda: self.state.failures >= count)
        return self.state.error


@pytest.fixture
async def watch(file, monkeypatch):
    assert watching._POLL_INTERVAL + 2 * watching._QUIET_TIME < 2
    monkeypatch.setattr(watching, "_POLL_INTERVAL", 0.005)
    monkeypatch.setattr(watching, "_QUIET_TIME", 0.02)
    watches = []

    async def watch(text=None):
        if text:
            file.write_text(text)
        watches.append(started := Watch(file))
        await until(lambda: started.loads)
        return started

    yield watch
    for each in watches:
        assert each.task.cancel(), "the watcher ended by itself"
        await asyncio.wait([each.task])


def in_place(file, text):
    file.write_text(text)


def keeping_size_and_time(file, text):
    before = file.stat()
    with file.open("r+") as opened:
        opened.write(text)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def renamed_over(file, text):
    file.with_suffix(".new").write_text(text)
    file.with_suffix(".new").replace(file)


def moved_away_first(file, text):
    file.replace(file.with_suffix(".old"))
    file.write_text(text)


@pytest.mark.parametrize("save", [in_place, keeping_size_and_time, renamed_over, moved_away_first])
async def test_each_way_to_save_applies_again_and_again(watch, file, save):
    running = await watch(version(0))
    digests = {running.state.digest}
    for number in (1, 2):
        save(file, version(number))
        await running.revisions(number)
        digests.add(running.state.digest)
    assert await running.revisions() == ["1", "2"]
    assert len(digests) == 3


async def test_a_configmap_update(watch, tmp_path):
    def publish(number):
        folder = tmp_path / f"..{number}"
        folder.mkdir()
        (folder / "config.yaml").write_text(version("a", "    chat_template: chat.jinja\n"))
        (folder / "chat.jinja").write_text(f"template {number}")
        if number > 1:
            (folder / "config.yaml").write_text(version("b", "    chat_template: chat.jinja\n"))
        (tmp_path / "..data_tmp").symlink_to(folder.name)
        (tmp_path / "..data_tmp").replace(tmp_path / "..data")
        shutil.rmtree(tmp_path / f"..{number - 1}", ignore_errors=True)

    publish(0)
    for name in ("config.yaml", "chat.jinja"):
        (tmp_path / name).symlink_to(f"..data/{name}")
    running = await watch()
    publish(1)
    assert await running.revisions() == ["a"]
    publish(2)
    assert await running.revisions(2) == ["a", "b"]
    assert running.applied[0].models["m"].chat_template.read_text() == "template 2"


@pytest.mark.parametrize("written", [0, len("models:\n  m:\n    backends: ["), len(version(1))])
async def test_a_half_written_file_is_neither_applied_nor_reported(watch, file, written):
    whole = version(1, "keys: [{name: a, key: b}]\n")
    running = await watch(version(0))
    running.after_load = lambda: file.write_text(whole)
    file.write_text(whole[:written])
    assert await running.revisions() == ["1"]
    assert running.applied[0].keys and running.state.failures == 0


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda file: file.write_text(version(1, "sever: {}")), ":5: sever: unknown setting"),
        (lambda file: file.write_text("models: ["), "invalid YAML"),
        (lambda file: file.write_text(""), "the file is empty"),
        (lambda file: file.unlink(), "cannot read the file"),
    ],
)
async def test_an_invalid_edit_keeps_the_old_config(watch, file, caplog, spoil, message):
    running = await watch(version(0))
    digest = running.state.digest
    spoil(file)
    assert message in await running.error()
    assert message in caplog.text and "Traceback" not in caplog.text
    assert not running.applied and running.state.digest == digest
    file.write_text(version(0))
    assert await running.revisions() == ["0"]
    assert (running.state.error, running.state.failures) == (None, 1)


async def test_a_failure_to_apply_is_reported_and_a_signal_tries_again(watch, file):
    running = await watch(version(0))
    running.failure = RuntimeError("no room")
    file.write_text(version(1))
    assert await running.error() == "RuntimeError: no room"
    running.failure = None
    running.watcher.trigger()
    assert await running.revisions() == ["1"]


@pytest.mark.parametrize(
    ("setting", "name"),
    [
        ("    chat_template: chat.jinja", "chat.jinja"),
        ("keys: [{name: a, key_file: key}]", "key"),
        ("    tokenizer: smol", "smol/tokenizer_config.json"),
    ],
)
async def test_files_that_an_edit_names_are_watched(watch, file, tmp_path, setting, name):
    (tmp_path / "smol").mkdir()
    (tmp_path / name).write_text("one")
    running = await watch(version(0))
    file.write_text(version(1, setting))
    await running.revisions()
    (tmp_path / name).write_text("two")
    assert await running.revisions(2) == ["1", "1"]


async def test_a_missing_file_is_awaited(watch, file, tmp_path):
    running = await watch(version(0))
    file.write_text(version(1, "    chat_template: chat.jinja"))
    assert "it does not exist" in await running.error()
    (tmp_path / "chat.jinja").write_text("here")
    assert await running.revisions() == ["1"]


async def test_nothing_is_loaded_while_nothing_changes(watch, file, monkeypatch):
    running = await watch(version(0))
    looks, fingerprint = [], watching._fingerprint
    monkeypatch.setattr(watching, "_fingerprint", lambda *it: looks.append(it) or fingerprint(*it))
    file.touch()
    file.with_name("other.yaml").write_text("other")
    await until(lambda: len(looks) > 10)
    assert (running.loads, running.applied) == (1, [])


async def test_an_edit_during_the_start_is_not_missed(file):
    file.write_text(version(0))
    first, applied = load_config(file), asyncio.Queue()
    file.write_text(version(1))
    task = asyncio.create_task(ConfigWatcher(file, first, applied.put).run())
    assert (await applied.get()).models["m"].revision == "1"
    task.cancel()
    await asyncio.wait([task])


async def test_a_setting_that_needs_a_restart_says_so_until_it_is_undone(watch, file, caplog):
    running = await watch(version(0))
    for number, port, pending in [(1, 1, ["server.port"]), (2, 1, ["server.port"]), (3, 4000, [])]:
        file.write_text(version(number, f"server: {{port: {port}, heartbeat: {number}}}"))
        await running.revisions(number)
        assert running.state.needs_restart == pending
    assert "Restart the gateway to apply server.port." in caplog.text


async def test_losing_the_last_key_is_a_warning(watch, file, caplog):
    running = await watch(version(0, "keys: [{name: a, key: b}]"))
    file.write_text(version(1))
    await running.revisions()
    assert "every client is let in" in caplog.text
