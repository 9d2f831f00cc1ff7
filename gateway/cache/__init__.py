"""Answers kept, and shared while they are generated.

`model` decides between replaying, following and generating. `keys` names an answer, `entry` is its
stored form, and `memory` and `redis` are the two kinds of `store`. A generation under way is a
`flight`, and each of its clients a `listener`.
"""

from pathlib import Path

from gateway.cache.control import CacheControl
from gateway.cache.flight import SharedGeneration
from gateway.cache.keys import Keys, model_tag
from gateway.cache.memory import MemoryStore
from gateway.cache.model import InputKey, ModelCache
from gateway.cache.redis import RedisStore
from gateway.config.cache import CacheConfig
from gateway.config.models import ModelConfig
from gateway.core.parameters import Json
from gateway.shared.redis import RedisLink

__all__ = ["Cache", "CacheControl", "InputKey", "ModelCache"]


class Cache:
    def __init__(
        self,
        config: CacheConfig,
        redis: RedisLink | None,
        run_folder: Path | None,
        previous: "Cache | None" = None,
    ) -> None:
        """`run_folder` is shared by one server's workers. `previous` hands over all it holds."""
        self._config = config
        self._redis = redis if redis and redis.configured else None
        self._handed_over = False
        self._store: MemoryStore | RedisStore
        self._flights: dict[str, SharedGeneration]
        if previous and previous._redis is self._redis:
            self._store, self._flights = previous._store, previous._flights
            previous._handed_over = True
        else:
            self._store = RedisStore(self._redis) if self._redis else MemoryStore(run_folder)
            self._flights = {}
        if isinstance(self._store, MemoryStore):
            self._store.resize(config.max_memory)

    def for_model(
        self, name: str, config: ModelConfig, files_digest: str, prints_date: bool
    ) -> ModelCache:
        """`files_digest` stands for the template and tokenizer, wherever their files lie."""
        mode = config.cache.mode or self._config.mode
        keys = Keys(name, config, files_digest, prints_date, mode, self._config.share_between_keys)
        ttl = config.cache.ttl or self._config.ttl
        return ModelCache(keys, self._store, self._flights, ttl, self._config.max_entry)

    async def clear(self, model: str | None) -> None:
        """Forget one model's answers, or all, also those under way. Raises `Unavailable`."""
        await self._store.clear("" if model is None else model_tag(model))

    async def close(self) -> None:
        """Call it before closing the link to Redis, which still has to send the last writes."""
        if not self._handed_over:
            self._store.close()

    def status(self) -> Json:
        return self._store.status() | {"in_flight": len(self._flights)}
