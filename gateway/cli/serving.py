"""`gateway serve`: puts the application on the server, and says where it is ready."""

import ipaddress
import logging
import socket
from functools import partial
from pathlib import Path

import click

from gateway.app import App
from gateway.cli.report import model_table
from gateway.config.schema import Config
from gateway.loader import Loader
from gateway.observe.logs import configure_logging
from gateway.server import supervisor
from gateway.server.supervisor import Supervision, Supervisor
from gateway.server.worker import run_worker
from gateway.service import Service

logger = logging.getLogger(__name__)


def listen(host: str, port: int) -> socket.socket:
    """A listening socket, or an error for the command line."""
    try:
        return supervisor.listen(host, port)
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
