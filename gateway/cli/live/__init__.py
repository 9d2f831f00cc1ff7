"""`gateway check --live`: a few tiny requests to each replica, and a verdict on each answer.

`subject` sends requests through the pipeline to one replica, and `checks` judges the answers.
"""

import asyncio
from collections import defaultdict

from gateway.cli.live.checks import CHECKS, examine
from gateway.cli.live.subject import isolated
from gateway.cli.report import Finding
from gateway.models.model import Model
from gateway.routing.pool import Replica
from gateway.runtime import Runtime

_REPLICAS_AT_ONCE = 16


async def check_live(runtime: Runtime) -> dict[str, list[Finding]]:
    """A table for each replica that its probe has reached, by its title."""
    places = asyncio.Semaphore(_REPLICAS_AT_ONCE)
    # One model at a time on each server, which may have to swap them.
    servers: defaultdict[object, asyncio.Lock] = defaultdict(asyncio.Lock)
    width = max(map(len, CHECKS))

    async def table(model: Model, replica: Replica) -> list[Finding]:
        server = servers[replica.endpoint.url, replica.endpoint.address]
        async with server, places, isolated(runtime, model, replica) as subject:
            rows = await examine(subject)
        return [(level, f"{name.ljust(width)}  {text}") for name, (level, text) in rows.items()]

    tables = {
        f"Live: {model.name} on {replica.name}": table(model, replica)
        for model in runtime.models.values()
        for replica in model.pool.replicas
        if replica.capabilities and model.files
    }
    return dict(zip(tables, await asyncio.gather(*tables.values()), strict=True))
