"""`gateway check`: what the gateway finds for each model, and the traps among it."""

import asyncio
import logging
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

import click

from gateway.access.keys import revocations
from gateway.backends.triton.token_ids import why_steps_are_needed
from gateway.cli.live import check_live
from gateway.cli.report import Finding, api_names, special_markers, template_source
from gateway.config.schema import Config
from gateway.core.capabilities import Capabilities
from gateway.models.files import ModelFilesError
from gateway.models.model import Model
from gateway.runtime import Runtime
from gateway.shared.redis import RedisLink, RedisUnavailable

_COLOURS = {"ok": "green", "skipped": "blue", "warning": "yellow", "fault": "red"}


def check(config: Config, path: Path, offline: bool, live: bool) -> bool:
    """Print the findings. True if none is a fault."""
    logging.disable()  # The findings say it all.
    sections: dict[str, list[Finding]] = {str(path): [("ok", "The config is valid.")]}
    sections[str(path)] += _keys(config)
    sections |= asyncio.run(_find(config, offline, live))
    for title, findings in sections.items():
        click.echo(title)
        for level, text in findings:
            click.echo(f"  {click.style(level.ljust(7), fg=_COLOURS[level])}  {text}")
    levels = [level for findings in sections.values() for level, _ in findings]
    click.echo(f"\nFaults: {levels.count('fault')}. Warnings: {levels.count('warning')}.")
    return "fault" not in levels


def _keys(config: Config) -> Iterator[Finding]:
    yield from (("fault", revocation) for revocation in revocations(config.keys))
    for key in config.keys:
        if key.expires and key.expires < datetime.now(UTC):
            yield "warning", f"The key {key.name!r} expired on {key.expires:%Y-%m-%d}."


async def _find(config: Config, offline: bool, live: bool) -> dict[str, list[Finding]]:
    runtime = Runtime(config) if offline else await Runtime.build(config)
    try:
        works = {f"Model {name}": _model(model, offline) for name, model in runtime.models.items()}
        if runtime.redis.configured and not offline:
            works["Redis"] = _redis(runtime.redis)
        found = dict(zip(works, await asyncio.gather(*works.values()), strict=True))
        if live:
            found |= await check_live(runtime)
        servers = [_discovered(**server) for server in runtime.state.discovery.status()]
        return ({"Discovery": servers} if servers else {}) | found
    finally:
        await runtime.close()


def _discovered(url: str, models: list[str], error: str | None) -> Finding:
    if error:
        return "fault", f"{url}: {error}"
    return "ok", f"{url} holds {', '.join(models) or 'no model'}."


async def _redis(link: RedisLink) -> list[Finding]:
    try:
        await link.check()
    except RedisUnavailable as error:
        return [("fault", str(error))]
    return [("ok", "It allows every command that the gateway uses.")]


async def _model(model: Model, offline: bool) -> list[Finding]:
    findings: list[Finding] = []
    if offline:
        findings.append(("ok", f"Backends: {len(model.config.backends)}, not contacted."))
    else:
        await model.pool.start()
        findings += _replicas(model)
    try:
        await model.load(offline=offline)
    except ModelFilesError as error:
        unchecked = offline and not model.files_are_local
        return [*findings, ("warning" if unchecked else "fault", str(error))]
    findings += _files(model)
    for capabilities in model.capabilities():
        findings += (trap for trap in _traps(model, capabilities) if trap not in findings)
    return findings


def _replicas(model: Model) -> Iterator[Finding]:
    for replica in model.pool.replicas:
        capabilities = replica.capabilities
        if capabilities is None:
            error = replica.status()["last_error"]
            yield "fault" if replica.config.weight else "warning", f"{replica.name}: {error}"
            continue
        facts = [
            f"{capabilities.engine} ({api_names(capabilities)})",
            f"model {capabilities.model!r}",
        ]
        if capabilities.context_length:
            facts.append(f"context {capabilities.context_length}")
        if capabilities.adapters:
            facts.append(f"adapters {', '.join(sorted(capabilities.adapters))}")
        yield "ok", f"{replica.name}: {'; '.join(facts)}."
    if not any(replica.weight for replica in model.config.backends):
        yield "warning", "It has no replica with a weight, so requests wait and then get 503."


def _files(model: Model) -> Iterator[Finding]:
    if model.prompter:
        syntax = model.prompter.syntax
        yield "ok", f"Chat template from {template_source(model)}."
        yield "ok", f"Tool format: {syntax.tool_format or 'none'}."
        yield "ok", f"Reasoning format: {syntax.reasoning_format or 'none'}."
        if syntax.unreadable:
            yield "warning", syntax.unreadable
    elif model.config.api in ("completions", "triton") and not model.capabilities():
        yield "warning", "No chat template in the config: chat needs one from the replicas."


def _traps(model: Model, capabilities: Capabilities) -> Iterator[Finding]:
    chat, completion = (
        model.backend(capabilities, "chat"),
        model.backend(capabilities, "completion"),
    )
    if chat is None or completion is None:
        return
    renders = chat.kind == "completion"
    if renders and model.prompter is None:
        yield "warning", "No chat template, so chat gets 400. Set `tokenizer` or `chat_template`."
    engine = capabilities.traits
    if not engine.raw and completion.kind == "completion":
        trap = f"The completions route of {capabilities.engine} is not raw: it applies the template"
        if renders:
            yield "fault", f"{trap} a second time. Use `api: chat`."
        else:
            yield "warning", f"{trap} to prompts."
    if (
        engine.protocol == "triton"
        and model.tokenizer is None
        and not _reports_counts(capabilities)
    ):
        yield "warning", "Triton reports no token counts here, so usage needs a `tokenizer`."
    may_take_ids = capabilities.steps and capabilities.steps.core and model.config.triton.token_ids
    if may_take_ids and (reason := why_steps_are_needed(capabilities, model.files)):
        trap = f"The model {capabilities.model!r} gets text, not token ids: {reason}."
        yield "warning", f"{trap} Answers may not stream. `triton.token_ids: false` accepts that."
    decodes_here = engine.protocol == "triton" and "token_ids" in chat.handles
    if (
        renders
        and engine.to_keep_tokens
        and not decodes_here
        and (markers := special_markers(model))
    ):
        trap = f"Tools and reasoning need {', '.join(markers)}, which the server may strip."
        yield "warning", f"{trap} {engine.to_keep_tokens}"


def _reports_counts(capabilities: Capabilities) -> bool:
    return any(name.startswith("return_num_") for name in capabilities.inputs)
