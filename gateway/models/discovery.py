"""`discover`: the models that some servers hold, as they come and go."""

import asyncio
import logging
from collections import defaultdict

from gateway.backends.probing import held_models
from gateway.config.models import HealthConfig, ModelConfig, ReplicaConfig
from gateway.config.schema import Config
from gateway.core.errors import GatewayError
from gateway.core.http import Endpoint, Transport
from gateway.core.parameters import Json
from gateway.core.redaction import redact, without_query
from gateway.routing.discovery import Host, host_to_resolve, system_resolver
from gateway.transport import create_transport

logger = logging.getLogger(__name__)

# Servers are asked as often, and as patiently, as replicas are by default.
PROBING = HealthConfig()


class Discovery:
    """What each server in `discover` last listed. Asking loads no model.

    A server that does not answer keeps its list, so its models wait for it as configured ones do.
    """

    def __init__(self) -> None:
        self._servers: dict[str, _Server] = {}

    async def follow(self, config: Config) -> None:
        """Follow this config's servers from now on, and ask those that are new."""
        known, self._servers = self._servers, {}
        for server in config.discover:
            old = known.get(server.url)
            self._servers[server.url] = old if old and old.config == server else _Server(server)
        if new := [server for url, server in self._servers.items() if server is not known.get(url)]:
            transport = create_transport(config)
            try:
                await asyncio.gather(*(server.ask(transport) for server in new))
            finally:
                await transport.close()

    async def refresh(self, transport: Transport) -> bool:
        """Ask every server again. True if any holds other models now."""
        return any(await asyncio.gather(*(s.ask(transport) for s in self._servers.values())))

    def complete(self, config: Config) -> Config:
        """The config with a model for each name that was found. Configured names win."""
        holders: defaultdict[str, list[ReplicaConfig]] = defaultdict(list)
        for server in self._servers.values():
            for name in server.models:
                if name not in config.models and name not in config.aliases:
                    holders[name].append(server.config)
        if not holders:
            return config
        found = {
            name: ModelConfig(backends=servers, model=name, **config.discovered_settings)
            for name, servers in holders.items()
        }
        return config.model_copy(update={"models": config.models | found})

    def status(self) -> list[Json]:
        return [
            {"url": without_query(url), "models": server.models, "error": server.error}
            for url, server in self._servers.items()
        ]


class _Server:
    def __init__(self, config: ReplicaConfig) -> None:
        self.config = config
        self.models: list[str] = []
        self.error: str | None = None
        host = host_to_resolve(config)
        self._host = Host(host, system_resolver) if host else None
        self._endpoints: dict[str | None, Endpoint] = {}  # The transport's connections go by these.
        self._lists: dict[str | None, list[str]] = {}

    async def ask(self, transport: Transport) -> bool:
        """Ask each address of its name. True if their models have changed."""
        if self._host:
            await self._host.look_up(PROBING.timeout)
        addresses = [*(self._host.addresses if self._host else ())] or [None]
        self._endpoints = {
            address: self._endpoints.get(address)
            or Endpoint(self.config.url, address, self.config.request_headers())
            for address in addresses
        }
        errors = await asyncio.gather(*(self._list(transport, each) for each in addresses))
        error = next(filter(None, errors), None)
        if error and not self.error:
            logger.warning(
                "Cannot ask %s for its models: %s", without_query(self.config.url), error
            )
        self.error = error
        if not error:
            self._lists = {address: self._lists[address] for address in addresses}
        models = sorted({name for names in self._lists.values() for name in names})
        if models == self.models:
            return False
        logger.info("%s holds %s.", without_query(self.config.url), ", ".join(models) or "no model")
        self.models = models
        return True

    async def _list(self, transport: Transport, address: str | None) -> str | None:
        """Note what one address holds, or return why it did not tell."""
        endpoint = self._endpoints[address]
        try:
            names = await held_models(transport, endpoint, PROBING.timeout)
        except GatewayError as error:
            redact(error, endpoint)
            return error.message
        self._lists[address] = [
            n for n in names if type(n) is str and n.strip() and n.isprintable()
        ]
        return None
