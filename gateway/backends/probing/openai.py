"""Probes a server of the OpenAI family."""

import re
from dataclasses import replace

from gateway.backends.failures import openai_failure
from gateway.backends.probing.asking import ABSENT, Asker
from gateway.core.capabilities import Capabilities, ServedTemplate
from gateway.core.engines import ENGINES
from gateway.core.errors import NoChatTemplate, ReplicaError
from gateway.core.parameters import Json

_ROUTES = {"chat": "/v1/chat/completions", "completions": "/v1/completions"}


async def list_models(asker: Asker) -> list[Json] | None:
    """None if the server has no model list."""
    listing = await asker.require("/v1/models")
    if not isinstance(listing, dict) or "data" not in listing:
        return None
    return [entry for entry in listing["data"] or () if isinstance(entry.get("id"), str)]


def recognise(listing: list[Json]) -> str:
    owners = {entry.get("owned_by") for entry in listing}
    return next((n for n, e in ENGINES.items() if e.owner and e.owner in owners), "generic")


async def identify(
    asker: Asker, listing: list[Json], api: str, engine: str, name: str, name_is_set: bool
) -> Capabilities:
    engine = recognise(listing) if engine == "auto" else engine
    if ENGINES[engine].protocol != "openai":
        raise ReplicaError(f"`engine: {engine}` does not go with `api: {api}`.")
    await check_health(asker, engine)
    found = with_listing(Capabilities(frozenset(), engine, name), listing, name, name_is_set)
    found = await _ask_about_itself(asker, found)
    return replace(
        found, apis=await _find_routes(asker, found) if api == "auto" else routes_of(api)
    )


def routes_of(api: str) -> frozenset[str]:
    return frozenset(_ROUTES if api == "openai" else {api})


async def check_health(asker: Asker, engine: str) -> None:
    if path := ENGINES[engine].health:
        await asker.require(path)


def with_listing(
    known: Capabilities, listing: list[Json], name: str, name_is_set: bool
) -> Capabilities:
    """Add what `/v1/models` tells about the model."""
    entry = _find_entry(listing, name, name_is_set)
    if entry is None:
        if listing and ENGINES[known.engine].checks_model:
            held = ", ".join(entry["id"] for entry in listing)
            raise ReplicaError(f"The server holds {held}, but not {name}. Set `model`.")
        return known
    by_id = {other["id"]: other for other in listing}
    base = by_id.get(entry.get("parent"), entry)
    context = base.get("max_model_len") or (base.get("meta") or {}).get("n_ctx")
    return replace(
        known,
        model=name if name_is_set else entry["id"],
        adapters=frozenset(other["id"] for other in listing if _is_adapter_of(other, entry, by_id)),
        context_length=context if isinstance(context, int) else known.context_length,
    )


def _find_entry(listing: list[Json], name: str, name_is_set: bool) -> Json | None:
    for entry in listing:
        if entry["id"] in (name, f"{name}:latest"):
            return entry
    bases = [entry for entry in listing if not entry.get("parent")]
    if len({entry.get("root") or entry["id"] for entry in bases}) != 1:
        return None
    return None if name_is_set and ENGINES[recognise(listing)].checks_model else bases[0]


def _is_adapter_of(other: Json, entry: Json, by_id: dict[str, Json]) -> bool:
    """vLLM lists a model under each of its names, and gives adapters the first as parent."""
    parent = by_id.get(other.get("parent") or "")
    if parent is None or entry.get("parent"):
        return False
    return parent is entry or (bool(entry.get("root")) and parent.get("root") == entry["root"])


async def _find_routes(asker: Asker, found: Capabilities) -> frozenset[str]:
    """A request without a prompt tells a route from none, and generates nothing."""
    apis = set()
    for api, path in _ROUTES.items():
        response = await asker.send(path, {"model": found.model})
        failure = openai_failure(response.status, bytes(response.body))
        if response.status not in ABSENT and not isinstance(failure, NoChatTemplate):
            apis.add(api)
    if found.traits.token_routes == "vllm" and not found.traits.unknown and len(apis) > 1:
        messages = [{"role": "user", "content": "Hi"}]
        response = await asker.send("/tokenize", {"model": found.model, "messages": messages})
        if isinstance(openai_failure(response.status, bytes(response.body)), NoChatTemplate):
            apis.remove("chat")
    return frozenset(apis)


async def _ask_about_itself(asker: Asker, found: Capabilities) -> Capabilities:
    engine = found.traits
    if engine.version_page:
        version = str((await asker.optional(engine.version_page) or {}).get("version"))
        found = replace(found, version=tuple(map(int, re.findall(r"\d+", version)[:2])))
    if engine.template_page:
        props = await asker.optional(engine.template_page) or {}
        if source := props.get("chat_template"):
            served = ServedTemplate(source, props.get("bos_token"), props.get("eos_token"))
            found = replace(found, template=served)
    if engine.token_routes == "llama.cpp":
        # Whatever comes of tokenising nothing is what the server adds.
        added = await asker.optional("/tokenize", {"content": "", "add_special": True})
        if added and "tokens" in added:
            found = replace(found, adds_bos=bool(added["tokens"]))
    return found
