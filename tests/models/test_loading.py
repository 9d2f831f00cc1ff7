"""Models that name the same files share one reading of them, and all that is made from it."""

import asyncio
import gc
import weakref

import pytest

from gateway.config.models import ModelConfig
from gateway.config.schema import Limits
from gateway.models import files
from gateway.models.files import FileLoader, ModelFilesError
from tests.support.tokenizer import CHATML, write_tokenizer
from tests.support.wire import until


@pytest.fixture
def reads(monkeypatch):
    names, read = [], files.read_model_folder
    monkeypatch.setattr(files, "read_model_folder", lambda *a: names.append(a[0]) or read(*a))
    return names


def load(loader, folder, **settings):
    config = ModelConfig(backends="127.0.0.1:1", tokenizer=str(folder), **settings)
    return loader.load(config, None, False)


async def test_loads_at_the_same_time_are_one(tmp_path, reads):
    loader, folder = FileLoader(Limits()), write_tokenizer(tmp_path)
    loaded = await asyncio.gather(*(load(loader, folder, revision=str(n)) for n in range(50)))
    assert len({(id(files), id(prompter)) for files, prompter in loaded}) == len(reads) == 1


async def test_what_is_equal_is_shared_between_folders_and_reloads(tmp_path):
    folders = [tmp_path / name for name in "ab"]
    for folder in folders:
        folder.mkdir()
        write_tokenizer(folder)
    (_, one), (_, other) = await asyncio.gather(*(load(FileLoader(Limits()), f) for f in folders))
    assert one is other


async def test_a_setting_or_an_edit_changes_only_what_depends_on_it(tmp_path):
    loader, folder = FileLoader(Limits()), write_tokenizer(tmp_path)
    first, prompter = await load(loader, folder)
    same, describing = await load(loader, folder, tool_format="prompt")
    assert same is first
    assert (prompter.syntax.tool_format, describing.syntax.tool_format) == (None, "hermes")

    allowing, _ = await load(loader, folder, control_tokens="allow")
    hurried, _ = await load(FileLoader(Limits(render_time=1)), folder)
    edited, _ = await load(FileLoader(Limits()), write_tokenizer(folder, template="New" + CHATML))
    others = (allowing, hurried, edited)
    assert len({each.template for each in (first, *others)}) == 4
    assert {each.tokenizer for each in others} == {first.tokenizer}


async def test_a_tokenizer_goes_with_its_last_user(tmp_path):
    folder = write_tokenizer(tmp_path)
    with (folder / "tokenizer.json").open("a") as file:
        file.write("  ")  # No other test holds this one.
    tokenizer = weakref.ref((await load(FileLoader(Limits()), folder))[0].tokenizer)
    await until(lambda: gc.collect() >= 0 and tokenizer() is None)


async def test_a_failure_is_shared_and_then_tried_again(tmp_path, reads):
    loader, folder = FileLoader(Limits()), write_tokenizer(tmp_path, template="{% if %}")
    errors = await asyncio.gather(*(load(loader, folder) for _ in "abc"), return_exceptions=True)
    assert ([type(error) for error in errors], len(reads)) == ([ModelFilesError] * 3, 1)
    write_tokenizer(folder)
    await asyncio.sleep(0.6)
    assert (await load(loader, folder))[0].template
