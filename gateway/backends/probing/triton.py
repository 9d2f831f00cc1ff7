"""Probes a Triton server."""

from gateway.backends.probing.asking import Asker
from gateway.backends.triton import model_path
from gateway.backends.triton.dialects import DIALECTS, recognise
from gateway.core.capabilities import Capabilities, Tensor
from gateway.core.errors import ReplicaError
from gateway.core.parameters import Json


async def list_models(asker: Asker) -> list[str] | None:
    """The ready models that are not steps of another. None if the server has no such list."""
    index = await asker.optional("/v2/repository/index", {})
    if not isinstance(index, list):
        return None
    names = dict.fromkeys(entry["name"] for entry in index if entry.get("state") == "READY")
    for name in list(names):
        for step in _steps(await asker.optional(f"{model_path(name)}/config") or {}):
            names.pop(step, None)
    return list(names)


async def identify(
    asker: Asker, api: str, engine: str, name: str, name_is_set: bool
) -> Capabilities | None:
    """None if the server shows no sign of being a Triton."""
    metadata = await asker.require(model_path(name))
    if metadata is None:
        held = await list_models(asker)
        if held is None:
            return Capabilities(frozenset({"triton"}), engine, name) if engine in DIALECTS else None
        only = held[0] if len(held) == 1 else "ensemble" if "ensemble" in held else None
        if name_is_set or only is None:
            raise ReplicaError(
                f"The server holds {', '.join(held) or 'no ready model'}, but not {name}. "
                "Set `model`."
            )
        name, metadata = only, await asker.require(model_path(only))
    await check_ready(asker, name)
    inputs, outputs = _tensors(metadata.get("inputs")), _tensors(metadata.get("outputs"))
    dialect = engine if engine in DIALECTS else recognise(inputs, outputs)
    if api == "triton" and dialect is None:
        raise ReplicaError(f"The model {name} has no `text_input`: is it for `api: kserve`?")
    if api == "kserve":
        dialect = None
    config = await asker.optional(f"{model_path(name)}/config")
    # Without a configuration, streaming is the way that works for every model of vLLM's.
    policy = {"decoupled": True} if config is None else config.get("model_transaction_policy")
    return Capabilities(
        frozenset({"triton" if dialect else "kserve"}),
        dialect or "triton",
        name,
        inputs=inputs,
        outputs=outputs,
        decoupled=bool((policy or {}).get("decoupled")),
        max_batch_size=int((config or {}).get("max_batch_size", 0)),
        parameters=await _parameters(asker, config or {}),
    )


async def check_ready(asker: Asker, name: str) -> None:
    response = await asker.send(f"{model_path(name)}/ready")
    if response.status not in (200, 404):
        raise ReplicaError(f"The model {name} is not ready ({response.status}).")


def _tensors(listed: list[Json] | None) -> dict[str, Tensor]:
    return {
        entry["name"]: Tensor(entry.get("datatype", ""), tuple(entry.get("shape", ())))
        for entry in listed or ()
    }


def _steps(config: Json) -> list[str]:
    return [step["model_name"] for step in config.get("ensemble_scheduling", {}).get("step", ())]


async def _parameters(asker: Asker, config: Json) -> dict[str, str]:
    """The model's settings and, for an ensemble, those of its steps."""
    steps = [await asker.optional(f"{model_path(step)}/config") or {} for step in _steps(config)]
    return {
        name: value.get("string_value", "")
        for model in (*steps, config)
        for name, value in (model.get("parameters") or {}).items()
    }
