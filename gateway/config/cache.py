"""Settings of the cache and of Redis."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, SecretStr

from gateway.config.values import Duration, Section, Size

# YAML 1.1 tools rewrite `off` as `false`.
CacheMode = Annotated[
    Literal["deterministic", "always", "off"],
    BeforeValidator(lambda mode: "off" if mode is False else mode),
]


class RedisConfig(Section):
    url: SecretStr = SecretStr("")
    """Where Redis is. If empty, the cache and rate limits live in the process."""


class CacheConfig(Section):
    mode: CacheMode = "deterministic"
    """`deterministic` caches temperature 0, a seed that is honoured, and pooling tasks."""
    ttl: Duration = 3600
    """How long an entry lives."""
    max_entry: Size = 2**20
    """Larger answers are not stored."""
    max_memory: Size = 64 * 2**20
    """The size of each worker's own store, used when there is no Redis."""
    share_between_keys: bool = False
    """Let one key's request be answered from another key's entry."""


class ModelCacheConfig(Section):
    mode: CacheMode | None = None
    """Overrides `cache.mode`."""
    ttl: Duration | None = None
    """Overrides `cache.ttl`."""
