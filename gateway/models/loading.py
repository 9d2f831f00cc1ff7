"""Loads the files of one config's models, once for all the models that name the same."""

import asyncio
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, TypeVar

from gateway.chat.prompting import Prompter
from gateway.config.models import ModelConfig
from gateway.config.schema import Limits
from gateway.core.capabilities import ServedTemplate
from gateway.models.files import Interned, ModelFiles, ModelFolder, load_model_files

T = TypeVar("T")

# Models retry at about the same time, and all that come within these seconds share one failure.
_FAILURE_LIFE = 0.5
_PROMPTERS: Interned[Prompter] = Interned()


class FileLoader:
    """Each load is one task, so that models that wait for the same download hold no thread."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._loads: dict[Hashable, asyncio.Task[Any]] = {}

    async def load(
        self, config: ModelConfig, served: ServedTemplate | None, offline: bool
    ) -> tuple[ModelFiles, Prompter | None]:
        """Raises `ModelFilesError`."""
        origin = (config.tokenizer, config.tokenizer_revision, offline)
        folder = await self._once([origin], partial(ModelFolder, *origin))
        use = (
            origin,
            config.chat_template,
            config.control_tokens,
            repr(config.tool_format),
            served,
        )
        # After a failure the folder is read again too, since it may have been mended.
        return await self._once([use, origin], partial(self._build, config, served, folder))

    def _build(
        self, config: ModelConfig, served: ServedTemplate | None, folder: ModelFolder
    ) -> tuple[ModelFiles, Prompter | None]:
        files = load_model_files(config, self._limits, served, folder)
        if files.template is None:
            return files, None
        make = partial(Prompter, files, files.template, config.tool_format)
        # A prompter keeps its files alive, so no others can have their id meanwhile.
        return files, _PROMPTERS.get((id(files), repr(config.tool_format)), make)

    async def _once(self, keys: list[Hashable], work: Callable[[], T]) -> T:
        """The result is kept under the first key. A failure forgets them all."""

        def forget() -> None:
            for key in keys:
                self._loads.pop(key, None)

        def done(task: asyncio.Task[T]) -> None:
            if task.cancelled() or task.exception():
                task.get_loop().call_later(_FAILURE_LIFE, forget)

        if keys[0] not in self._loads:
            self._loads[keys[0]] = asyncio.create_task(asyncio.to_thread(work))
            self._loads[keys[0]].add_done_callback(done)
        result: T = await asyncio.shield(self._loads[keys[0]])
        return result
