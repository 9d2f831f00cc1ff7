"""Answers kept, and shared while they are generated.

`model` decides between replaying, following and generating. `keys` names an answer, `entry` is its
stored form, and a `store` keeps it, in the process or in `redis`. A generation under way is a
`shared` one, with a subscriber for each client.
"""

from pathlib import Path

from gateway.cache.keys import Keys, model_tag
from gateway.cache.model import USE_CACHE, CacheControl, InputKey, ModelCache
from gateway.cache.redis import RedisStore
from gateway.cache.shared import SharedGeneration
from gateway.cache.store import MemoryStore
from gateway.config.cache import CacheConfig
from gateway.config.models import ModelConfig
from gateway.core.parameters import Json
from gateway.shared.redis import RedisLink

__all__ = ["USE_CACHE", "Cache", "CacheControl", "InputKey", "ModelCache"]


class Cache:
    """The store and the generations under way, of all models. It outlives reloads.

    `run_folder` is shared by one server's workers.
    """

    def __init__(
        self, config: CacheConfig, redis: RedisLink | None, run_folder: Path | None
    ) -> None:
        self._store = RedisStore(redis) if redis and redis.configured else MemoryStore(run_folder)
        self._under_way: dict[str, SharedGeneration] = {}
        self.configure(config)

    def configure(self, config: CacheConfig) -> None:
        """Apply to the models that are built from now on."""
        self._config = config
        if isinstance(self._store, MemoryStore):
            self._store.resize(config.max_memory)

    def for_model(
        self, name: str, config: ModelConfig, files_digest: str, prints_date: bool
    ) -> ModelCache:
        """`files_digest` stands for the template and tokenizer, wherever their files lie."""
        mode = config.cache.mode or self._config.mode
        keys = Keys(name, config, files_digest, prints_date, mode, self._config.share_between_keys)
        ttl = config.cache.ttl or self._config.ttl
        return ModelCache(keys, self._store, self._under_way, ttl, self._config.max_entry)

    async def clear(self, model: str | None) -> None:
        """Forget one model's answers, or all, also those under way. Raises `Unavailable`."""
        await self._store.clear("" if model is None else model_tag(model))

    async def close(self) -> None:
        """Call it before closing the link to Redis, which still has to send the last writes."""
        self._store.close()

    def status(self) -> Json:
        return self._store.status() | {"in_flight": len(self._under_way)}
