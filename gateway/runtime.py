"""All that is built from one config. A reload builds another, and swaps."""

import asyncio
from collections.abc import Iterable
from pathlib import Path

from gateway.access import Access, Caller
from gateway.cache import Cache
from gateway.chat.files import ModelFiles
from gateway.config.schema import Config
from gateway.core.errors import Forbidden, ModelNotFound
from gateway.core.parameters import Json
from gateway.generation.model import Model
from gateway.shared.redis import RedisLink
from gateway.transport import create_transport

_MAX_NAMES_SHOWN = 20


class Runtime:
    def __init__(
        self, config: Config, run_folder: Path | None = None, previous: "Runtime | None" = None
    ) -> None:
        """`run_folder` is shared by one server's workers. `previous` hands over its state."""
        self.config = config
        kept = previous.redis if previous and previous.config.redis == config.redis else None
        self.redis: RedisLink = kept or RedisLink(config.redis)
        self._redis_is_new = kept is None
        # These two can fail, so they come before anything is taken from `previous`.
        self.access: Access = Access(config.keys, self.redis, previous.access if previous else None)
        self.transport = create_transport(config)
        self.cache: Cache = Cache(
            config.cache, self.redis, run_folder, previous.cache if previous else None
        )
        earlier = previous.models if previous else {}
        self.models: dict[str, Model] = {
            name: Model(name, model, config.limits, self.transport, self.cache, earlier.get(name))
            for name, model in config.models.items()
        }

    async def start(self, known_files: Iterable[ModelFiles] = ()) -> None:
        """Probing and loading go on in the background."""
        for model in self.models.values():
            model.start(known_files)
        if self._redis_is_new:
            await self.redis.start()

    async def close(self, successor: "Runtime | None" = None) -> None:
        """Requests under way go on."""
        await asyncio.gather(*(model.close() for model in self.models.values()))
        await self.cache.close()
        await self.transport.close()
        if successor is None or successor.redis is not self.redis:
            await self.redis.close()

    @property
    def probed(self) -> bool:
        return all(model.probed.is_set() for model in self.models.values())

    async def until_probed(self) -> None:
        for model in self.models.values():
            await model.probed.wait()

    async def until_loaded(self) -> None:
        for model in self.models.values():
            await model.loaded.wait()

    async def find(self, name: str, caller: Caller) -> tuple[Model, str | None]:
        """The model that serves this name, and the name again if it is one of its adapters."""
        if model := self.models.get(name):
            if not caller.may_use(name):
                raise Forbidden(f"This key may not use the model '{name}'.", param="model")
            return model, None
        await self.until_probed()
        usable = self.names(caller)
        if model := usable.get(name):
            return model, name
        shown = ", ".join(list(usable)[:_MAX_NAMES_SHOWN]) or "none"
        raise ModelNotFound(
            f"The model '{name[:200]}' does not exist. Available: {shown}.", param="model"
        )

    def names(self, caller: Caller) -> dict[str, Model]:
        """All that the caller may ask for. A key that may use a model may use its adapters."""
        names = {name: model for name, model in self.models.items() if caller.may_use(name)}
        for model in self.models.values():
            for adapter in sorted(model.adapters() - self.models.keys()):
                if caller.may_use(model.name) or caller.may_use(adapter):
                    names.setdefault(adapter, model)
        return names

    def status(self) -> Json:
        return {
            "redis": self.redis.status(),
            "cache": self.cache.status(),
            "models": {name: model.status() for name, model in self.models.items()},
        }
