"""`gateway explain`."""

import asyncio

import click
import orjson

from gateway.access import Caller
from gateway.backends.probing.openai import routes_of
from gateway.config.cache import RedisConfig
from gateway.config.document import decode
from gateway.config.schema import Config
from gateway.core.capabilities import Capabilities
from gateway.core.engines import ENGINES, UNKNOWN_ENGINE
from gateway.core.errors import GatewayError
from gateway.core.parameters import Json
from gateway.core.requests import TextRequest
from gateway.fronts.validation import parse_object
from gateway.models.model import Model
from gateway.pipeline.explaining import decode_any, explain
from gateway.runtime import Runtime

# What these speak is known only by asking.
_ASKED_APIS = ("auto", "triton", "kserve")


def print_explanation(
    config: Config, content: bytes, api: str | None, key_name: str | None, as_json: bool
) -> None:
    """Print what each kind of replica would be sent for a request, without sending it."""
    key = next((key for key in config.keys if key.name == key_name), None)
    if key_name and key is None:
        raise click.BadParameter(f"the config has no key named {key_name!r}", param_hint="--key")
    try:
        body = parse_object(decode(content).encode(), config.limits)
        request = decode_any(body, api, config.limits)
        explanation = asyncio.run(_explain(config, Caller(key), request))
    except UnicodeError:
        raise click.ClickException("The request is not UTF-8 text.") from None
    except GatewayError as error:
        raise click.ClickException(f"{error.message} (status {error.status})") from None
    click.echo(_json(explanation) if as_json else _text(explanation))


async def _explain(config: Config, caller: Caller, request: TextRequest) -> Json:
    # Only the model in question is probed and loaded, unless the name may be an adapter's.
    named = config.models.get(request.model)
    models = {request.model: named} if named else config.models
    needed = {"models": models, "discover": [] if named else config.discover}
    runtime = await Runtime.build(config.model_copy(update=needed | {"redis": RedisConfig()}))
    await runtime.start()
    try:
        await runtime.until_probed()
        model = (await runtime.catalog.find(request.model, caller)).model
        unreached = _go_by_the_config(model)
        return await explain(runtime, caller, request) | {"unreached": unreached}
    finally:
        await runtime.close()


def _go_by_the_config(model: Model) -> dict[str, str]:
    """Stand in for the replicas that cannot be asked, where the config says what they speak."""
    unreached = {}
    for replica in model.pool.replicas:
        if replica.capabilities or not replica.config.weight:
            continue
        unreached[replica.name] = replica.status()["last_error"]
        own, shared = replica.config, model.config
        api, engine = own.api or shared.api, own.engine or shared.engine
        if api not in _ASKED_APIS and (engine == "auto" or ENGINES[engine].protocol == "openai"):
            name = own.model or shared.model or model.name
            engine = UNKNOWN_ENGINE if engine == "auto" else engine
            replica.health.capabilities = Capabilities(routes_of(api), engine, name)
    return unreached


def _text(explanation: Json) -> str:
    sections = []
    if explanation["prompt"] is not None:
        sections.append(f"Prompt, between the rules:\n-----\n{explanation['prompt']}\n-----")
    alike: dict[str, list[str]] = {}
    for request in explanation["requests"]:
        line = f"{request['method']} {request['url']} ({request['engine']})"
        alike.setdefault(_json(request["body"]), []).append(line)
    sections += ["\n".join([*lines, body]) for body, lines in alike.items()]
    shown = {request["replica"] for request in explanation["requests"]}
    for name, error in explanation["unreached"].items():
        outcome = "goes by the config alone" if name in shown else "is unknown"
        sections.append(f"{name} cannot be asked what it is, so its request {outcome}: {error}")
    sections.append(
        f"Dropped: {', '.join(explanation['dropped']) or 'nothing'}\n"
        f"Cache key: {explanation['cache_key'] or 'none; this answer is not cached'}"
    )
    return "\n\n".join(sections)


def _json(value: object) -> str:
    return orjson.dumps(value, option=orjson.OPT_INDENT_2).decode()
