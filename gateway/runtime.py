"""All that is built from one config."""

import asyncio

from gateway.access import Access
from gateway.config.schema import Config
from gateway.core.parameters import Json
from gateway.models.catalog import Catalog
from gateway.models.files import FileLoader
from gateway.models.model import Model
from gateway.state import State
from gateway.transport import create_transport


class Runtime:
    """The keys, models and transport of one config. A request keeps the one that it began with.

    A reload builds another on the same `state`, and swaps. Without a `state` it has its own.
    """

    def __init__(self, config: Config, state: State | None = None, *, empty: bool = False) -> None:
        self.config = config
        self.state = state or State()
        self._storage = storage = self.state.storage(config)
        self.redis, self.cache, self.responses = storage.redis, storage.cache, storage.responses
        # This can fail, so it comes before anything in the state changes.
        self.transport = create_transport(config)
        self.access = Access(config.keys, self.redis, self.state.meters)
        self.cache.configure(config.cache)
        self._files = FileLoader(config.limits)
        self.models: dict[str, Model] = {}
        if not empty:
            self.models.update((name, self._make_model(name)) for name in config.models)
            self.catalog = Catalog(self.models, config.aliases)

    @staticmethod
    async def build(config: Config, state: State | None = None) -> "Runtime":
        """The runtime of a config, with the models that its `discover` servers hold.

        It builds one model at a time, as `start` and `close` go too, so that streams keep flowing.
        """
        state = state or State()
        await state.discovery.follow(config)
        runtime = Runtime(state.discovery.complete(config), state, empty=True)
        for name in runtime.config.models:
            runtime.models[name] = runtime._make_model(name)
            await asyncio.sleep(0)
        runtime.catalog = Catalog(runtime.models, runtime.config.aliases)
        return runtime

    async def start(self) -> None:
        """Begin probing and loading, which go on in the background."""
        for model in self.models.values():
            model.start()
            await asyncio.sleep(0)
        await self._storage.start(self.config)
        is_adaptive = any(model.balance == "adaptive" for model in self.config.models.values())
        self.state.fleet.connect(self.redis, adaptive=is_adaptive)

    async def close(self, *, reloading: bool = False) -> None:
        """Stop probing and loading; unless `reloading`, close the state too. Requests go on."""
        for model in self.models.values():
            await model.close()
        await self.transport.close()
        if not reloading:
            await self.state.retain(None)

    @property
    def probed(self) -> bool:
        return all(model.probed.is_set() for model in self.models.values())

    async def until_probed(self) -> None:
        for model in self.models.values():
            await model.probed.wait()

    async def until_loaded(self) -> None:
        for model in self.models.values():
            await model.loaded.wait()

    def status(self) -> Json:
        return {
            "redis": self.redis.status(),
            "cache": self.cache.status(),
            "discover": self.state.discovery.status(),
            "models": {name: model.status() for name, model in self.models.items()},
        }

    def _make_model(self, name: str) -> Model:
        return Model(self.state.model(name), self.config, self.transport, self._files, self.cache)
