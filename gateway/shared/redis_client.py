"""All that touches redis-py, which is slow to import and so is loaded only when it is needed."""

import asyncio
from typing import Any

from redis import exceptions
from redis.asyncio import ConnectionPool, Redis, RedisCluster, Sentinel
from redis.asyncio.cluster import ClusterNode
from redis.asyncio.connection import SSLConnection, parse_url
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from gateway.config.cache import RedisConfig, SentinelConfig

# How long one sentinel or cluster node may take before the next is asked.
_NODE_TIMEOUT = 1.0
# Replies that speak of the server, not of one command. A read-only server was master until lately.
_FATAL = (
    exceptions.ConnectionError,
    exceptions.TimeoutError,
    exceptions.ClusterError,
    exceptions.ReadOnlyError,
)


class RedisClient:
    """One server, a master found through sentinels, or a cluster. The caller sets deadlines.

    It starts from the nodes that `sibling` has learned of, as the one in the URL may be gone.
    """

    def __init__(self, config: RedisConfig, sibling: "RedisClient | None" = None) -> None:
        options: dict[str, Any] = {
            "protocol": 2,
            **parse_url(config.url.get_secret_value()),
            "decode_responses": False,
            "socket_timeout": None,
            "retry": Retry(NoBackoff(), 0),
        }
        if config.ca_file:
            options["ssl_ca_certs"] = str(config.ca_file)
        self._sentinel: Sentinel | None = None
        self._redis: Any
        if config.cluster or config.sentinel:
            options["ssl"] = options.pop("connection_class", None) is SSLConnection
        if config.cluster:
            options["socket_timeout"] = _NODE_TIMEOUT
            self._named_node = (options["host"], options.setdefault("port", 6379))
            known = sibling._redis.nodes_manager.startup_nodes.values() if sibling else ()
            nodes = [ClusterNode(node.host, node.port) for node in known]
            self._redis = RedisCluster(startup_nodes=nodes, **options)
        elif config.sentinel:
            self._sentinel = _sentinel(config.sentinel, options)
            self._redis = self._sentinel.master_for(config.sentinel.master)
        else:
            self._redis = Redis.from_pool(ConnectionPool(**options))

    async def ping(self) -> None:
        """Connect if need be, and raise unless every master answers."""
        if isinstance(self._redis, RedisCluster):
            # redis-py forgets the URL's name for the addresses it learns, which may all change.
            await self._redis.initialize(additional_startup_nodes_info=[self._named_node])
            await self._redis.ping(target_nodes=RedisCluster.PRIMARIES)
        else:
            await self._redis.ping()

    async def run(self, commands: list[tuple[Any, ...]]) -> list[Any]:
        """Send commands in one round trip. A refused one has an exception in place of its reply."""
        pipeline = self._redis.pipeline(transaction=False)
        for command in commands:
            pipeline.execute_command(*command)
        replies: list[Any] = await pipeline.execute(raise_on_error=False)
        for reply in replies:
            if isinstance(reply, _FATAL):
                raise reply
            # Redis 6.2 wraps the errors of a script's commands in one of its own.
            if isinstance(reply, exceptions.ResponseError) and "-READONLY " in str(reply):
                raise reply
            if isinstance(reply, exceptions.MovedError) and isinstance(self._redis, Redis):
                reply.args = ("the server is a node of a cluster; set redis.cluster",)
        return replies

    async def delete_matching(self, pattern: str, step_timeout: float) -> None:
        """Delete every matching key that exists throughout the call, in small steps."""
        async with asyncio.timeout(step_timeout):
            await self.ping()
        if not isinstance(self._redis, RedisCluster):
            await self._delete_on_node(pattern, step_timeout)
            return
        for node in self._redis.get_primaries():
            await self._delete_on_node(pattern, step_timeout, target_nodes=node)

    async def disconnect(self) -> None:
        """Close the connections. The next command connects to whichever servers are masters."""
        await self._redis.aclose()
        if self._sentinel:
            await self._sentinel.aclose()

    async def _delete_on_node(self, pattern: str, step_timeout: float, **node: Any) -> None:
        cursor = 0
        while True:
            async with asyncio.timeout(step_timeout):
                cursor, keys = await self._redis.scan(cursor, pattern, 1000, **node)
                if keys:
                    await self._redis.unlink(*keys)
            if isinstance(cursor, dict):  # A cluster gives one for each node asked.
                (cursor,) = cursor.values()
            if not cursor:
                return


def _sentinel(config: SentinelConfig, options: dict[str, Any]) -> Sentinel:
    addresses = [(options.pop("host"), options.pop("port", 26379))]
    for peer in config.peers:
        host, _, port = peer.rpartition(":")
        addresses.append((host.strip("[]"), int(port)))
    own = {name: value for name, value in options.items() if name.startswith("ssl")} | {
        "protocol": 2,
        "password": config.password.get_secret_value() if config.password else None,
        "socket_timeout": _NODE_TIMEOUT,
        "socket_connect_timeout": _NODE_TIMEOUT,
    }
    return Sentinel(addresses, sentinel_kwargs=own, **options)
