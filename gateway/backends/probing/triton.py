"""Probes a Triton server: which model it holds, that model's tensors, and its steps."""

from dataclasses import replace

from gateway.backends.probing.asking import Asker, Wanted
from gateway.backends.probing.tensorrt import find_steps, step_names
from gateway.backends.triton import model_path
from gateway.backends.triton.dialects import DIALECTS, is_on, recognise
from gateway.core.capabilities import Capabilities, Tensor, in_order
from gateway.core.errors import ReplicaError, WrongModel
from gateway.core.parameters import Json


async def list_models(asker: Asker) -> list[str] | None:
    """The ready models that are not steps of another. None if the server has no such list."""
    index = await _index(asker)
    return None if index is None else await _ready_models(asker, index)


async def identify(asker: Asker, wanted: Wanted) -> Capabilities | None:
    """What the server says of the model. None if it shows no sign of being a Triton."""
    api, engine, name = wanted.api, wanted.engine, wanted.name
    metadata = await asker.require(model_path(name))
    if metadata is None:
        index = await _index(asker)
        if index is None:
            return Capabilities(frozenset({"triton"}), engine, name) if engine in DIALECTS else None
        name = await _only_model(asker, index, wanted)
        metadata = await asker.require(model_path(name))
    await _require_ready(asker, name)
    known = _describe(name, metadata, await asker.optional(f"{model_path(name)}/config"))
    dialect = engine if engine in DIALECTS else recognise(known.inputs, known.outputs)
    if api == "triton" and dialect is None:
        raise ReplicaError(f"The model {name} has no `text_input`: is it for `api: kserve`?")
    if api == "kserve" or dialect is None:
        return known
    known = replace(known, apis=frozenset({"triton"}), engine=dialect)
    return await _with_steps(asker, known) if known.traits.has_steps else known


async def check(asker: Asker, known: Capabilities) -> bool:
    """The periodic probe. Raises if the model is not ready; False if it must be identified anew.

    Triton can load another version or configuration under a name that stays ready throughout.
    """
    await _require_ready(asker, known.model)
    if known.metadata is None:
        return True
    if known.steps and known.steps.core:
        # A BLS model stays ready without the models that it calls.
        await _require_ready(asker, known.steps.core.model)
    path = model_path(known.model)
    metadata = await asker.require(path)
    if metadata is None:
        raise WrongModel(f"The server no longer holds the model {known.model}.")
    config = await asker.optional(f"{path}/config") or known.config
    is_same = (metadata, config) == (known.metadata, known.config)
    return is_same and not (known.steps and known.steps.incomplete)


async def _index(asker: Asker) -> list[Json] | None:
    index = await asker.optional("/v2/repository/index", {})
    return index if isinstance(index, list) else None


async def _ready_models(asker: Asker, index: list[Json]) -> list[str]:
    names = dict.fromkeys(entry["name"] for entry in index if entry.get("state") == "READY")
    for name in list(names):
        for step in step_names(await asker.optional(f"{model_path(name)}/config") or {}):
            names.pop(step, None)
    return list(names)


async def _only_model(asker: Asker, index: list[Json], wanted: Wanted) -> str:
    """The model to use for a name that the server does not know. It knows an unloaded one."""
    name = wanted.name
    if any(entry["name"] == name for entry in index):
        raise WrongModel(f"The model {name} is not loaded.")
    held = await _ready_models(asker, index)
    if wanted.stand_in in held:
        return wanted.stand_in
    only = held[0] if len(held) == 1 else "ensemble" if "ensemble" in held else None
    if wanted.name_is_set or only is None:
        raise WrongModel(
            f"The server holds {', '.join(held) or 'no ready model'}, but not {name}. Set `model`."
        )
    return only


async def _require_ready(asker: Asker, name: str) -> None:
    response = await asker.send(f"{model_path(name)}/ready")
    # Triton answers 400 for a model that it lacks. A 404 comes from a proxy that hides the route.
    if response.status not in (200, 404):
        kind = WrongModel if response.status == 400 else ReplicaError
        raise kind(f"The model {name} is not ready ({response.status}).")


def _describe(name: str, metadata: Json, config: Json | None) -> Capabilities:
    # Without a configuration, streaming is the way that works for every model of vLLM's.
    policy = {"decoupled": True} if config is None else config.get("model_transaction_policy")
    return Capabilities(
        frozenset({"kserve"}),
        "triton",
        name,
        inputs=_tensors(metadata.get("inputs")),
        outputs=_tensors(metadata.get("outputs")),
        decoupled=bool((policy or {}).get("decoupled")),
        max_batch_size=int((config or {}).get("max_batch_size", 0)),
        parameters=_parameters(config or {}),
        versions=tuple(in_order(map(str, metadata.get("versions") or ["1"]))),
        metadata=metadata,
        config=config,
    )


async def _with_steps(asker: Asker, known: Capabilities) -> Capabilities:
    """Adds what the models behind an ensemble or a BLS model say of themselves."""
    steps: dict[str, Capabilities] = {}
    parameters: dict[str, str] = {}
    for name in step_names(known.config or {}):
        config = await asker.optional(f"{model_path(name)}/config")
        steps[name] = _describe(name, await asker.optional(model_path(name)) or {}, config)
        parameters |= steps[name].parameters
    if not steps:
        return known
    known = replace(known, parameters=parameters | dict(known.parameters))
    adds_bos = None if is_on(known.parameters, "add_special_tokens", default=True) else False
    return replace(known, adds_bos=adds_bos, steps=await find_steps(asker, known, steps))


def _tensors(listed: list[Json] | None) -> dict[str, Tensor]:
    return {
        entry["name"]: Tensor(entry.get("datatype", ""), tuple(entry.get("shape", ())))
        for entry in listed or ()
    }


def _parameters(config: Json) -> dict[str, str]:
    """NVIDIA's configurations are templates, in which `${name}` is a blank left unfilled."""
    given = {n: v.get("string_value", "") for n, v in (config.get("parameters") or {}).items()}
    return {name: "" if text.startswith("${") else text for name, text in given.items()}
