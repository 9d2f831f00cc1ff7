"""All that outlives a reload."""

from dataclasses import dataclass
from pathlib import Path

from gateway.access import Meter
from gateway.cache import Cache
from gateway.config.cache import RedisConfig
from gateway.config.schema import Config
from gateway.core.memory import MemoryBudget
from gateway.fronts.responses.store import LocalRecords, Records, RedisRecords
from gateway.models.discovery import Discovery
from gateway.models.model import ModelState
from gateway.observe.metrics import Metrics
from gateway.routing.state import Fleet
from gateway.shared.redis import RedisLink


@dataclass(slots=True)
class Storage:
    """The link to one Redis, and the stores behind it. Without Redis they are in this process."""

    config: RedisConfig
    redis: RedisLink
    cache: Cache
    responses: Records
    started: bool = False

    async def start(self, config: Config) -> None:
        await self.responses.start(config)
        if not self.started:
            self.started = True
            await self.redis.start()

    async def close(self) -> None:
        await self.cache.close()  # First, since the link still has to send its last writes.
        await self.redis.close()
        await self.responses.close()


class State:
    """One worker's lasting state: replicas' health and load, queues, keys' counts, and stores.

    Each config's `Runtime` takes what it needs from here, and never looks at another runtime.
    `run_folder` is shared by one server's workers.
    """

    def __init__(self, run_folder: Path | None = None, metrics: Metrics | None = None) -> None:
        self.run_folder = run_folder
        self.metrics = metrics or Metrics()
        self.meters: dict[str, Meter] = {}  # What each key has used, by its name.
        self.discovery = Discovery()
        self.fleet = Fleet()
        self.memory = MemoryBudget()
        self._models: dict[str, ModelState] = {}
        self._storages: list[Storage] = []  # Two while a reload moves to another Redis.

    def model(self, name: str) -> ModelState:
        if name not in self._models:
            self._models[name] = ModelState(name, self.fleet)
        return self._models[name]

    def storage(self, config: Config) -> Storage:
        for storage in self._storages:
            if storage.config == config.redis:
                return storage
        redis = RedisLink(config.redis)
        responses = (
            RedisRecords(config.redis) if redis.configured else LocalRecords(self.run_folder)
        )
        cache = Cache(config.cache, redis, self.run_folder)
        storage = Storage(config.redis, redis, cache, responses)
        self._storages.append(storage)
        return storage

    async def retain(self, config: Config | None) -> None:
        """Let go of what this config has no use for; of everything, without one."""
        names = config.models if config else {}
        self._models = {name: state for name, state in self._models.items() if name in names}
        if config is None:
            await self.fleet.peers.close()
        for storage in list(self._storages):
            if config is None or storage.config != config.redis:
                self._storages.remove(storage)
                await storage.close()
