"""A host name with several addresses is several replicas."""

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable, Sequence
from ipaddress import ip_address
from urllib.parse import urlsplit

from gateway.config.models import ReplicaConfig

logger = logging.getLogger(__name__)

Resolver = Callable[[str], Awaitable[Sequence[str]]]


async def system_resolver(host: str) -> list[str]:
    """A host name's addresses, from the system's resolver."""
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return [str(address[0]) for *_, address in found]


def host_to_resolve(config: ReplicaConfig) -> str | None:
    """The backend's host name, if each of its addresses is to be a replica."""
    url = urlsplit(config.url)
    host = url.hostname or ""
    if _is_address(host):
        return None
    # The addresses of an https name are usually doors to one load balancer.
    by_default = url.scheme == "http" and host.rstrip(".").rpartition(".")[2] != "localhost"
    return host if (by_default if config.resolve is None else config.resolve) else None


def _is_address(host: str) -> bool:
    try:
        ip_address(host)
    except ValueError:
        return False
    return True


class Host:
    """A name and the addresses that it last had."""

    def __init__(self, name: str, resolver: Resolver) -> None:
        self.name = name
        self.addresses: list[str] = []
        self._failing = False
        self._resolver = resolver

    @property
    def looked_up(self) -> bool:
        return bool(self.addresses) or self._failing

    async def look_up(self, timeout: float) -> None:
        try:
            async with asyncio.timeout(timeout):
                found = set(await self._resolver(self.name))
            if not found:
                raise OSError("it has no address")
        except Exception as error:
            if not self._failing:
                logger.warning("Cannot resolve %s: %s", self.name, str(error) or "no answer")
            self._failing = True
            return
        # A server with an address in each family is one replica, and most listen on IPv4 alone.
        addresses = sorted([address for address in found if ":" not in address] or found)
        if addresses != self.addresses or self._failing:
            logger.info("%s resolves to %s.", self.name, ", ".join(addresses))
        self.addresses = addresses
        self._failing = False
