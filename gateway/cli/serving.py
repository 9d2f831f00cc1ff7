"""`gateway serve`: puts the application on the server, with a config file or for `--backend`."""

import asyncio
import ipaddress
import logging
import socket
from functools import partial
from pathlib import Path
from typing import Any

import click

from gateway.app import App
from gateway.backends.probing import held_models
from gateway.cli.report import model_table
from gateway.config.loading import ConfigError, parse_config
from gateway.config.schema import Config
from gateway.core.errors import GatewayError, ReplicaBusy, ReplicaTimeout, ReplicaUnreachable
from gateway.core.http import Endpoint, Transport
from gateway.loader import Loader
from gateway.observe.logs import configure_logging
from gateway.server.workers import Supervision, Supervisor, open_listener, run_worker
from gateway.service import Service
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


logger = logging.getLogger(__name__)


def listen(host: str, port: int) -> socket.socket:
    """A listening socket, or an error for the command line."""
    try:
        return open_listener(host, port)
    except (OSError, TypeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise click.ClickException(f"Cannot listen on {host}:{port}: {cause}.") from None


def serve(
    config: Config, path: Path | None, loader: Loader, listener: socket.socket, workers: int
) -> None:
    """Serve on `listener`, in this process or in several, until a signal stops it."""
    configure_logging(config.log)
    host, port = listener.getsockname()[:2]
    address = ipaddress.ip_address(host)
    if not address.is_loopback and not config.keys:
        logger.warning(
            "Listening on %s without keys: anybody who can reach it may use the models.", host
        )
    if address.is_unspecified:
        host = "127.0.0.1"
    base_url = f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"
    if workers == 1:
        _work(path, loader, listener, base_url, workers, config, None)
    else:
        work = partial(_work, path, None, listener, base_url, workers)
        Supervisor(config, listener, work).run(workers)


def _work(
    path: Path | None,
    loader: Loader | None,
    listener: socket.socket,
    base_url: str,
    workers: int,
    config: Config,
    supervision: Supervision | None,
) -> None:
    def on_reload(config: Config) -> None:
        configure_logging(config.log)
        if supervision:
            supervision.report(config)

    configure_logging(config.log)
    run_folder = supervision.run_folder if supervision else None
    service = Service(
        config, path, loader, run_folder=run_folder, workers=workers, on_reload=on_reload
    )
    announces = supervision is None or supervision.is_first
    announce = partial(_announce, service, base_url) if announces else None
    supervisor_pid = supervision.supervisor_pid if supervision else None
    run_worker(App(service), service, listener, announce, supervisor_pid)


async def _announce(service: Service, base_url: str) -> None:
    runtime = service.runtime
    await runtime.until_probed()
    if service.status()["config"]["path"]:
        logger.info("Ready at %s, with the models: %s.", base_url, ", ".join(runtime.models))
        return
    await runtime.until_loaded()
    for model in runtime.models.values():
        if not model.error:
            await model.until_usable()
    click.echo(f"{model_table(runtime)}\n\nBase URL: {base_url}")
