"""Settings of the cache and of Redis."""

import re
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, SecretStr, model_validator

from gateway.config.values import Duration, RelativePath, Section, Size

# YAML 1.1 tools rewrite `off` as `false`.
CacheMode = Annotated[
    Literal["deterministic", "always", "off"],
    BeforeValidator(lambda mode: "off" if mode is False else mode),
]


def _is_redis_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        if parts.scheme == "unix":
            return bool(parts.path)
        return bool(
            parts.scheme in ("redis", "rediss")
            and parts.hostname
            and parts.port != 0
            and re.fullmatch(r"(/\d*)?/?", parts.path)
            and not parts.fragment
        )
    except ValueError:  # Its message may quote a part of the password.
        return False


def _redis_url(secret: SecretStr) -> SecretStr:
    url = secret.get_secret_value().strip()
    if url and "://" not in url:
        url = f"redis://{url}"
    if url and not _is_redis_url(url):
        raise ValueError(
            "expected a URL such as redis://redis:6379/0 or rediss://user:password@host, "
            "with any / ? # or @ in the password percent-encoded"
        )
    return SecretStr(url)


def _address(text: str) -> str:
    if not re.fullmatch(r"[^\s/@]+:\d{1,5}", text):
        raise ValueError("expected a host and a port, such as sentinel-2:26379")
    return text


def _prefix(text: str) -> str:
    if not re.fullmatch(r"[\w:./-]*", text):
        raise ValueError("expected letters, digits and any of _ : . / -")
    return text


class SentinelConfig(Section):
    """How to find Redis's master through sentinels."""

    master: str
    """The name under which the sentinels know the master."""
    peers: list[Annotated[str, AfterValidator(_address)]] = []
    """More sentinels, each as `host:port`, besides the one in `url`."""
    password: SecretStr | None = None
    """The sentinels' own password. The one in `url` is the master's."""


class RedisConfig(Section):
    """The Redis that workers and instances share."""

    url: Annotated[
        SecretStr, BeforeValidator(lambda url: url or ""), AfterValidator(_redis_url)
    ] = SecretStr("")
    """Where Redis is. If empty, the cache and rate limits live in the process."""
    timeout: Duration = 0.08
    """How long a request waits for Redis before it goes on without."""
    prefix: Annotated[str, AfterValidator(_prefix)] = "gateway:"
    """Starts every key. Deployments that share a Redis, but not their models, each need one."""
    ca_file: RelativePath | None = None
    """Certificates to trust for a `rediss` URL, besides the system's."""
    cluster: bool = False
    """Say that `url` names a node of a Redis Cluster."""
    sentinel: SentinelConfig | None = None
    """Say that `url` names a sentinel, and which master to ask it for."""

    @model_validator(mode="after")
    def _fits_the_url(self) -> Self:
        scheme = urlsplit(self.url.get_secret_value()).scheme
        if self.cluster and self.sentinel:
            raise ValueError("expected either cluster or sentinel, not both")
        if scheme == "unix" and (self.cluster or self.sentinel):
            raise ValueError("expected a redis or rediss URL with cluster or sentinel")
        if self.ca_file and scheme not in ("", "rediss"):
            raise ValueError("expected a rediss URL with ca_file; any other is not encrypted")
        return self


class CacheConfig(Section):
    """The cache of answers, for all models."""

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
    """What one model's cache does differently."""

    mode: CacheMode | None = None
    """Overrides `cache.mode`."""
    ttl: Duration | None = None
    """Overrides `cache.ttl`."""
