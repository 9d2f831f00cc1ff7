"""The `gateway` command."""

import sys
from pathlib import Path
from typing import IO, get_args

import click

from gateway.access.keys import revocations, secrets_of
from gateway.cli import checking, explaining, serving
from gateway.cli.serving import config_for_backends
from gateway.config.loading import ConfigError
from gateway.config.models import Balance
from gateway.config.schema import Config
from gateway.loader import Loader
from gateway.pipeline.explaining import APIS

_DEFAULT_FILE = Path("config.yaml")

_config_option = click.option(
    "--config",
    "path",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help=f"The config file.  [default: ./{_DEFAULT_FILE}]",
)


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="inference-gateway")
def main() -> None:
    """One OpenAI base URL in front of vLLM, Triton, llama.cpp and the like."""


@main.command()
@_config_option
@click.option(
    "--backend",
    "backends",
    multiple=True,
    metavar="URL",
    help="Serve what this server holds, without a config file. May be repeated.",
)
@click.option("--tokenizer", metavar="ID", help="With --backend: a Hugging Face id or a folder.")
@click.option(
    "--balance",
    type=click.Choice(get_args(Balance)),
    help="With --backend: how a replica is chosen.  [default: round_robin]",
)
@click.option("--host", metavar="H", help="Overrides server.host.")
@click.option("--port", type=click.IntRange(0, 65535), metavar="N", help="Overrides server.port.")
@click.option("--workers", type=click.IntRange(1), metavar="N", help="Overrides server.workers.")
def serve(
    path: Path | None,
    backends: tuple[str, ...],
    tokenizer: str | None,
    balance: str | None,
    host: str | None,
    port: int | None,
    workers: int | None,
) -> None:
    """Run the gateway."""
    if backends and path:
        raise click.UsageError("Give --config or --backend, not both.")
    for setting, value in (("tokenizer", tokenizer), ("balance", balance)):
        if value and not backends:
            raise click.UsageError(f"--{setting} goes with --backend. In a file, set `{setting}`.")
    loader = Loader()
    if backends:
        config = config_for_backends(backends, tokenizer, balance, loader)
    else:
        path = path or _DEFAULT_FILE
        config = _load(path, loader)
    if config.keys and not any(secret for key in config.keys for secret in secrets_of(key)):
        raise click.ClickException(" ".join(["No key has a secret.", *revocations(config.keys)]))
    server = config.server
    listener = serving.listen(host or server.host, server.port if port is None else port)
    serving.serve(config, path, loader, listener, workers or server.workers)


@main.command()
@_config_option
@click.option("--offline", is_flag=True, help="Contact no replica, no Redis and no model hub.")
@click.option("--live", is_flag=True, help="Generate a few tokens on each replica, and judge them.")
def check(path: Path | None, offline: bool, live: bool) -> None:
    """Check the config, its replicas and Redis. Exits with 1 on a fault."""
    if live and offline:
        raise click.UsageError("Give --live or --offline, not both.")
    path, loader = path or _DEFAULT_FILE, Loader()
    sys.exit(0 if checking.check(_load(path, loader), path, offline, live) else 1)


@main.command()
@_config_option
@click.option("--api", type=click.Choice(APIS), help="The request's API, if its fields don't tell.")
@click.option("--key", metavar="NAME", help="The name of the key to work out the cache key for.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, as POST /admin/explain does.")
@click.argument("request", type=click.File("rb"), metavar="REQUEST.json")
def explain(
    path: Path | None, api: str | None, key: str | None, as_json: bool, request: IO[bytes]
) -> None:
    """Show the prompt and the upstream request for REQUEST.json, without sending it."""
    config = _load(path or _DEFAULT_FILE, Loader())
    explaining.print_explanation(config, request.read(), api, key, as_json)


def _load(path: Path, loader: Loader) -> Config:
    try:
        return loader.load(path)
    except ConfigError as error:
        click.echo(error, err=True)
        if path == _DEFAULT_FILE and not path.exists():
            click.echo("Give --config FILE, or start with: gateway serve --backend URL", err=True)
        sys.exit(1)
