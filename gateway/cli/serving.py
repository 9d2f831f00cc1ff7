"""`gateway serve`: the listening socket, and one worker or several."""

import ipaddress
import logging
import socket
from pathlib import Path

import click

from gateway.cli.supervisor import Supervisor
from gateway.cli.worker import run_worker
from gateway.config.schema import Config
from gateway.loader import Loader
from gateway.observe.logs import configure_logging

logger = logging.getLogger(__name__)


def listen(host: str, port: int) -> socket.socket:
    host = host.strip("[]")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        both = host == "::" and socket.has_dualstack_ipv6()
        return socket.create_server((host, port), family=family, backlog=4096, dualstack_ipv6=both)
    except (OSError, TypeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise click.ClickException(f"Cannot listen on {host}:{port}: {cause}.") from None


def serve(
    config: Config, path: Path | None, loader: Loader, listener: socket.socket, workers: int
) -> None:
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
        run_worker(config, path, loader, listener, base_url)
    else:
        Supervisor(config, path, listener, base_url).run(workers)
