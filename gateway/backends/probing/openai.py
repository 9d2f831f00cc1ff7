"""Probes a server that speaks OpenAI's APIs.

No request here generates text or loads a model. Some servers load whichever model a POST names, so
a POST names one only where the engine is known to do no such thing.
"""

import re
from dataclasses import dataclass, replace
from urllib.parse import quote, urlsplit

from gateway.backends.failures import openai_failure
from gateway.backends.probing.asking import Asker, Wanted, shows_route
from gateway.core.capabilities import Capabilities, ServedTemplate
from gateway.core.engines import ENGINES, UNKNOWN_ENGINE, Engine
from gateway.core.errors import NoChatTemplate, Outcome, ReplicaError, WrongModel
from gateway.core.parameters import Json

_ROUTES = {"chat": "/chat/completions", "completions": "/completions"}
_VERSIONED_PATH = re.compile(r"/v\d\w*(/|$)")


@dataclass(frozen=True, slots=True)
class Listing:
    """A server's list of models."""

    root: str  # The path under which it has OpenAI's routes.
    entries: list[Json]

    @property
    def models(self) -> list[Json]:
        """The entries that are neither LoRA adapters nor steps."""
        steps = self.steps
        return [each for each in self.entries if not each.get("parent") and each["id"] not in steps]

    @property
    def steps(self) -> frozenset[str]:
        """The names that stand for the steps of an ensemble."""
        steps = ENGINES[_engine_by_owner(self) or UNKNOWN_ENGINE].listed_steps
        return steps if steps <= {entry["id"] for entry in self.entries} else frozenset()


async def find_listing(asker: Asker) -> Listing | None:
    """Look for a model list under each root that the URL may mean."""
    for root in _roots(asker):
        if listing := await _read_listing(asker, root):
            return listing
    return None


async def describe_unlisted(asker: Asker) -> Listing | None:
    """A list of one model, for a server that has no list but names its model on its own page."""
    for engine in ENGINES.values():
        if engine.info and engine.info.model and (info := await _read_info(asker, engine)):
            name = next(info[key] for key in engine.info.model if info.get(key))
            return Listing("/v1", [{"id": name}])
    return None


async def identify(asker: Asker, listing: Listing | None, wanted: Wanted) -> Capabilities:
    """Everything that can be learned about the server and the wanted model."""
    engine = await _recognise(asker, listing) if wanted.engine == "auto" else wanted.engine
    if ENGINES[engine].protocol != "openai":
        raise ReplicaError(f"`engine: {engine}` does not go with `api: {wanted.api}`.")
    found = Capabilities(routes_of(wanted.api), engine, wanted.name)
    await _check_health(asker, found)
    if listing:
        found = _with_listing(replace(found, root=listing.root), listing, wanted)
    else:
        found = replace(found, root=await _find_root(asker, required=wanted.api == "auto"))
    found = await _with_info(asker, found)
    found = await _with_model_page(asker, found)
    found = await _with_props(asker, found)
    return replace(found, apis=await _find_routes(asker, found)) if wanted.api == "auto" else found


async def check(asker: Asker, known: Capabilities, wanted: Wanted) -> Capabilities | None:
    """The periodic probe. None if the server has changed so much that it must be identified."""
    await _check_health(asker, known)
    info = known.traits.info
    if info and info.model:
        listing = await describe_unlisted(asker)
    else:
        listing = await _read_listing(asker, known.root)
    if listing is None:
        if known.match and asker.refusal:
            raise asker.refusal
        return None if known.match else known
    if wanted.engine == "auto" and known.traits.unknown and _engine_by_owner(listing):
        return None
    found = _with_listing(known, listing, wanted)
    if (found.listed_as, found.owner) != (known.listed_as, known.owner):
        return None
    if known.asleep and await _is_awake(asker, known, listing):
        return None
    return replace(found, asleep=known.asleep or found.asleep)


def routes_of(api: str) -> frozenset[str]:
    """The routes that a value of the `api` setting stands for."""
    return frozenset(_ROUTES if api == "openai" else {api})


def unrecognised() -> ReplicaError:
    """The error for a server in which no probe finds an API."""
    return ReplicaError(
        "The server lists no models, in OpenAI's API or in Triton's. "
        "Check the URL, and `api`, `engine` and `model`."
    )


# Where the API is.


def _roots(asker: Asker) -> tuple[str, ...]:
    """The config removes a final `/v1` or `/v2`. Any other version in a URL marks its root."""
    is_root = _VERSIONED_PATH.search(urlsplit(asker.url).path)
    return ("", "/v1", "/v2") if is_root else ("/v1", "", "/v2")


async def _read_listing(asker: Asker, root: str) -> Listing | None:
    # A key may be allowed to generate, but not to list.
    page = await asker.require(f"{root}/models", unless_refused=True)
    if not isinstance(page, dict) or "data" not in page:
        return None
    return Listing(root, [each for each in page["data"] or () if isinstance(each.get("id"), str)])


async def _find_root(asker: Asker, required: bool) -> str:
    """For a server without a model list: the first root that has one of OpenAI's routes."""
    for root in _roots(asker):
        for path in (*_ROUTES.values(), "/embeddings"):
            if shows_route(await asker.send(root + path, {})):
                return root
    if asker.refusal:
        raise asker.refusal
    if required:
        raise unrecognised()
    return _roots(asker)[0]


async def _find_routes(asker: Asker, found: Capabilities) -> frozenset[str]:
    """An empty request tells a route from none."""
    if found.traits.apis is not None:
        return found.traits.apis
    if found.asleep:
        return frozenset(_ROUTES)
    apis, asker.refusal = set(), None
    for api, path in _ROUTES.items():
        try:
            response = await asker.send(found.root + path, {})
        except ReplicaError as error:
            if error.outcome is not Outcome.FAILED or not found.match:
                raise
            apis.add(api)  # mlx-lm's handler fails on it, and drops the connection.
            continue
        failure = openai_failure(response.status, bytes(response.body))
        if shows_route(response) and not isinstance(failure, NoChatTemplate):
            apis.add(api)
    refusal = None if apis else asker.refusal
    if refusal and not shows_route(await asker.send(f"{found.root}/embeddings", {})):
        raise refusal
    if (test := found.traits.template_test) and len(apis) > 1:
        messages = [{"role": "user", "content": "Hi"}]
        response = await asker.send(test, {"model": found.model, "messages": messages})
        if isinstance(openai_failure(response.status, bytes(response.body)), NoChatTemplate):
            apis.remove("chat")
    return frozenset(apis)


# Which engine it is, and whether it is well.


async def _recognise(asker: Asker, listing: Listing | None) -> str:
    """A page of the engine's own outranks `owned_by`, which on some servers the model decides."""
    by_owner = _engine_by_owner(listing) if listing else None
    ids = [entry["id"] for entry in listing.entries] if listing else []
    for name, engine in ENGINES.items():
        info = engine.info
        if info is None or not info.keys or (by_owner and not info.ids):
            continue
        if all(re.search(info.ids, each) for each in ids) and await _read_info(asker, engine):
            return name
    return by_owner or UNKNOWN_ENGINE


def _engine_by_owner(listing: Listing) -> str | None:
    owners = {entry.get("owned_by") for entry in listing.entries}
    return next((n for n, e in ENGINES.items() if e.owner and e.owner in owners), None)


async def _read_info(asker: Asker, engine: Engine) -> Json | None:
    if engine.info is None:
        return None
    page = await asker.optional(engine.info.path)
    return page if isinstance(page, dict) and page.keys() >= set(engine.info.keys) else None


async def _check_health(asker: Asker, capabilities: Capabilities) -> None:
    if path := capabilities.traits.health:
        await asker.require_health(path)


# Which model it holds.


def _with_listing(capabilities: Capabilities, listing: Listing, wanted: Wanted) -> Capabilities:
    """Add what the model list tells. Raises `WrongModel` if the wanted model is not there."""
    engine, by_id = capabilities.traits, {entry["id"]: entry for entry in listing.entries}
    entry = next((e for e in listing.entries if wanted.name in _names(e, engine)), None)
    is_named = entry is not None
    if entry is None:
        is_strict = engine.checks_model or any(map(_load_state, listing.entries))
        if not (wanted.name_is_set and is_strict):
            entry = by_id.get(wanted.stand_in) or _only_model(listing)
        if entry is None and is_strict:
            held = ", ".join(by_id) or "no model"
            raise WrongModel(f"The server holds {held}, but not {wanted.name}. Set `model`.")
    if entry is None:
        return replace(capabilities, model=wanted.name, match="none", listed_as="", owner=None)
    base = by_id.get(entry.get("parent") or "", entry)
    context = base.get("max_model_len") or (base.get("meta") or {}).get("n_ctx")
    name = wanted.name if wanted.name_is_set else entry["id"]
    return replace(
        capabilities,
        model=_adapter_name(entry, engine) if entry.get("parent") else name,
        listed_as=entry["id"],
        match="name" if is_named else "only_model",
        owner=entry.get("owned_by"),
        asleep=_load_state(entry) not in (None, "loaded"),
        adapters=frozenset(n for n, other in by_id.items() if _is_adapter_of(other, entry, by_id)),
        context_length=context if isinstance(context, int) else capabilities.context_length,
    )


def _names(entry: Json, engine: Engine) -> tuple[str, ...]:
    """All the names that a server takes for an entry."""
    names = (entry["id"], entry["id"].removesuffix(":latest"), *(entry.get("aliases") or ()))
    return (*names, _adapter_name(entry, engine)) if entry.get("parent") else names


def _adapter_name(entry: Json, engine: Engine) -> str:
    return engine.adapter_name.format(base=entry["parent"], adapter=entry["id"])


def _only_model(listing: Listing) -> Json | None:
    """vLLM lists one model under each of its names, with the same `root`."""
    models = listing.models
    if listing.steps:  # A BLS model beside the ensemble runs the same steps.
        models = [entry for entry in models if entry["id"] == "ensemble"] or models
    return models[0] if len({entry.get("root") or entry["id"] for entry in models}) == 1 else None


def _is_adapter_of(other: Json, entry: Json, by_id: dict[str, Json]) -> bool:
    """vLLM gives its adapters the first of the model's names as their parent."""
    parent = by_id.get(other.get("parent") or "")
    if parent is None or entry.get("parent"):
        return False
    return parent is entry or (bool(entry.get("root")) and parent.get("root") == entry["root"])


def _load_state(entry: Json) -> str | None:
    """Only a server that loads its models on demand gives one."""
    status = entry.get("status")
    return status.get("value") if isinstance(status, dict) else None


async def _is_awake(asker: Asker, capabilities: Capabilities, listing: Listing) -> bool:
    entry = next((each for each in listing.entries if each["id"] == capabilities.listed_as), {})
    if state := _load_state(entry):
        return state == "loaded"
    return not (await _with_props(asker, replace(capabilities, asleep=False))).asleep


# What the engine's own pages add.


async def _with_info(asker: Asker, found: Capabilities) -> Capabilities:
    fields, page = found.traits.info, await _read_info(asker, found.traits)
    if fields is None or page is None:
        return found
    [model_type] = (page.get("model_type") or {"": {}}).values()
    labels = model_type.get("id2label") or {}
    return replace(
        found,
        version=tuple(map(int, re.findall(r"\d+", str(page.get("version")))[:2])),
        context_length=page.get(fields.context_length) or found.context_length,
        max_batch_size=int(page.get(fields.batch_size) or 0),
        labels=tuple(labels[number] for number in sorted(labels, key=int)),
    )


async def _with_model_page(asker: Asker, found: Capabilities) -> Capabilities:
    if found.traits.model_page is None:
        return found
    page = await asker.optional(found.traits.model_page, {"model": found.model}) or {}
    context = re.search(r"^num_ctx\s+(\d+)", page.get("parameters") or "", re.MULTILINE)
    return replace(
        found,
        thinks="thinking" in (page.get("capabilities") or ()),
        context_length=int(context[1]) if context else found.context_length,
    )


async def _with_props(asker: Asker, found: Capabilities) -> Capabilities:
    """Add the template, and whether a BOS is added. A model that is not in memory is left so."""
    path = found.traits.template_page
    if path is None or found.asleep:
        return found
    props, query = await asker.optional(path) or {}, ""
    if props.get("role") == "router":
        query = "?autoload=false"
        props = await asker.optional(f"{path}{query}&model={quote(found.model, safe='')}")
        if props is None:
            return replace(found, asleep=True)
    if source := props.get("chat_template"):
        served = ServedTemplate(source, props.get("bos_token"), props.get("eos_token"))
        hides_tools = (props.get("chat_template_caps") or {}).get("supports_tools") is False
        found = replace(found, template=served, hides_tools=hides_tools)
    if props.get("is_sleeping"):
        return replace(found, asleep=True)
    # Whatever comes of tokenising nothing is what the server adds.
    nothing = {"content": "", "add_special": True} | ({"model": found.model} if query else {})
    added = await asker.optional(f"/tokenize{query}", nothing)
    return replace(found, adds_bos=bool(added["tokens"])) if added and "tokens" in added else found
