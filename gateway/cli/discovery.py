"""`gateway serve --backend`: a config that serves whatever some servers hold."""

import asyncio
from typing import Any

import click

from gateway.backends.probing import held_models
from gateway.config.loading import ConfigError, parse_config
from gateway.config.schema import Config
from gateway.core.errors import GatewayError, ReplicaBusy, ReplicaTimeout, ReplicaUnreachable
from gateway.core.http import Endpoint, Transport
from gateway.loader import Loader
from gateway.transport import create_transport

_TIMEOUT = 5.0
_PAUSE = 0.5


class _BackendsConfig(Config):
    """A config without a file, whose discovered models get the settings of the command line."""

    model_settings: dict[str, Any]

    @property
    def discovered_settings(self) -> dict[str, Any]:
        return self.model_settings


def config_for_backends(
    urls: tuple[str, ...], tokenizer: str | None, balance: str | None, loader: Loader
) -> Config:
    """Returns once every server has answered."""
    bases = list(dict.fromkeys(_base_url(url) for url in urls))
    settings = {"tokenizer": _literal(tokenizer)} if tokenizer else {}
    settings |= {"balance": balance} if balance else {}
    try:
        sample = parse_config(
            {"models": {"any": {"backends": list(map(_literal, bases)), **settings}}}
        )
    except ConfigError as error:
        raise click.ClickException(error.faults[0].message) from None
    for _, message in loader.faults(sample):
        raise click.BadParameter(message, param_hint="--tokenizer")
    asyncio.run(_ask_all(bases))
    model = sample.models["any"]
    checked = {name: getattr(model, name) for name in settings}
    return _BackendsConfig(discover=model.backends, model_settings=checked)


def _literal(text: str) -> str:
    return text.replace("$", "$$")


def _base_url(url: str) -> str:
    try:
        return parse_config({"models": {"any": {"backends": [url]}}}).models["any"].backends[0].url
    except ConfigError as error:
        raise click.BadParameter(error.faults[0].message, param_hint="--backend") from None


async def _ask_all(urls: list[str]) -> list[list[str]]:
    transport = create_transport(Config())
    try:
        return await asyncio.gather(*(_ask(transport, url) for url in urls))
    finally:
        await transport.close()


async def _ask(transport: Transport, url: str) -> list[str]:
    """It waits for a server that is not up: one started alongside takes minutes to load."""
    endpoint, last_excuse = Endpoint(url), None
    while True:
        try:
            return await held_models(transport, endpoint, _TIMEOUT)
        except (ReplicaUnreachable, ReplicaTimeout, ReplicaBusy) as error:
            if error.message != last_excuse:
                click.echo(f"Waiting for {endpoint.url}: {error.message}", err=True)
            last_excuse = error.message
        except GatewayError as error:
            raise click.ClickException(f"{endpoint.url}: {error.message}") from None
        await asyncio.sleep(_PAUSE)
