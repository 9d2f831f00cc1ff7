"""Probes a Triton server: which model it holds, that model's tensors, and its steps.

The gateway goes round the text steps only if it knows what they do: they must be NVIDIA's own,
and treat a sample text as the gateway's tokenizer does. Asking them generates nothing.
"""

from dataclasses import replace
from typing import Any

from gateway.backends.probing.asking import Asker, Wanted
from gateway.backends.triton import model_path
from gateway.backends.triton.dialects import DIALECTS, is_on, recognise, takes_token_ids
from gateway.core.capabilities import Capabilities, Tensor, TensorRTSteps, in_order
from gateway.core.errors import ReplicaError, ReplicaTimeout, WrongModel
from gateway.core.parameters import Json

# Tokenizers differ in spaces, digits, rare characters and what follows a special token.
_ENDING = " the end"
_SAMPLE = (
    '<s>[INST] Hi  there,\n\t{"n": 12345} naïve 猫😀 [/INST]</s><|im_start|>user\n'
    "<|start_header_id|><start_of_turn>model<|user|> And that is" + _ENDING
)
_BLS_PARAMETERS = frozenset(
    {
        *("accumulate_tokens", "tensorrt_llm_model_name"),
        *("tensorrt_llm_draft_model_name", "multimodal_encoders_name"),
    }
)
# With one of these filled in, the text steps do more than tokenise.
_EXTRA_WORK = (
    *("tensorrt_llm_draft_model_name", "multimodal_encoders_name"),
    *("multimodal_model_path", "visual_model_path", "encoder_model_path"),
)
_PREPROCESSING_OUTPUTS = frozenset(
    {
        *("INPUT_ID", "REQUEST_INPUT_LEN", "DECODER_INPUT_ID", "REQUEST_DECODER_INPUT_LEN"),
        *("REQUEST_OUTPUT_LEN", "BAD_WORDS_IDS", "STOP_WORDS_IDS", "EMBEDDING_BIAS"),
        *("OUT_END_ID", "OUT_PAD_ID", "OUT_PROMPT_TABLE_EXTRA_IDS"),
    }
)


def step_names(config: Json) -> list[str]:
    """The models that a model with this configuration calls."""
    return [step["model_name"] for step in _steps(config)]


async def find_steps(
    asker: Asker, known: Capabilities, models: dict[str, Capabilities]
) -> TensorRTSteps:
    """What is behind the model `known`. `models` describes each of its steps, by name."""
    steps = _steps(known.config or {})
    is_ensemble = "ensemble_scheduling" in (known.config or {})
    before = _find(steps, "QUERY", "preprocessing")
    after = _find(steps, "TOKENS_BATCH", "postprocessing")
    cores = [step for step in steps if takes_token_ids(models[step["model_name"]].inputs)]
    configs = {name: model.config for name, model in models.items()}
    found = TensorRTSteps(configs, passes_id=is_ensemble)
    if len(cores) == 1:
        found = replace(found, core=models[cores[0]["model_name"]], core_version=_version(cores[0]))
    if before is None or after is None:
        return found
    # BLS is Python code that cannot be seen from here. Who changes it, usually renames it.
    own_settings = (known.config or {}).get("parameters") or {}
    is_stock = (
        len(steps) == 3
        and (is_ensemble or ("bls" in known.model and own_settings.keys() <= _BLS_PARAMETERS))
        and before.get("output_map", {}).keys() <= _PREPROCESSING_OUTPUTS
        and not any(known.parameters.get(name) for name in _EXTRA_WORK)
    )
    try:
        return await _try_sample(asker, replace(found, stock=is_stock), before, after)
    except ReplicaTimeout:
        return replace(found, incomplete=True)


def _steps(config: Json) -> list[Json]:
    """A BLS model lists no steps, but its code always calls the same three."""
    settings = config.get("parameters") or {}
    if "ensemble_scheduling" in config or "tensorrt_llm_model_name" not in settings:
        return list(config.get("ensemble_scheduling", {}).get("step", ()))
    core = settings["tensorrt_llm_model_name"].get("string_value", "")
    core = "tensorrt_llm" if not core or core.startswith("${") else core
    return [{"model_name": name} for name in ("preprocessing", core, "postprocessing")]


def _find(steps: list[Json], tensor: str, usual_name: str) -> Json | None:
    """The step that takes this tensor. Where the wiring is not shown, its name has to tell."""
    for step in steps:
        if tensor in step["input_map"] if "input_map" in step else step["model_name"] == usual_name:
            return step
    return None


def _version(step: Json) -> str:
    version = int(step.get("model_version", -1))
    return str(version) if version >= 0 else ""


async def _try_sample(
    asker: Asker, found: TensorRTSteps, before: Json, after: Json
) -> TensorRTSteps:
    query = [
        _tensor("QUERY", [1, 1], [_SAMPLE], "BYTES"),
        _tensor("REQUEST_OUTPUT_LEN", [1, 1], [1]),
    ]
    tokenized = await _infer(asker, before, query)
    if not (ids := tokenized.get("INPUT_ID")):
        return found
    whole = await _decode(asker, after, [ids])
    alone = await _decode(asker, after, [[token_id] for token_id in ids[-len(_ENDING) :]])
    return replace(
        found,
        sample=_SAMPLE,
        sample_ids=tuple(ids),
        sample_decoded=whole,
        keeps_spaces=None if alone is None else alone.endswith(_ENDING),
        end_id=next(iter(tokenized.get("OUT_END_ID", ())), None),
    )


async def _decode(asker: Asker, step: Json, beams: list[list[int]]) -> str | None:
    """The texts of some lists of ids, each decoded alone, and then joined."""
    length = len(beams[0])
    inputs = [
        _tensor("TOKENS_BATCH", [1, len(beams), length], [n for ids in beams for n in ids]),
        _tensor("SEQUENCE_LENGTH", [1, len(beams)], [length] * len(beams)),
    ]
    texts = (await _infer(asker, step, inputs)).get("OUTPUT")
    return None if texts is None else "".join(texts)


async def _infer(asker: Asker, step: Json, inputs: list[Json]) -> dict[str, list[Any]]:
    """A step's outputs by name; none if it refuses."""
    path = model_path(step["model_name"], _version(step))
    answer = await asker.optional(f"{path}/infer", {"inputs": inputs}) or {}
    return {output["name"]: output.get("data", []) for output in answer.get("outputs", ())}


def _tensor(name: str, shape: list[int], data: list[Any], datatype: str = "INT32") -> Json:
    return {"name": name, "shape": shape, "datatype": datatype, "data": data}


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
    capabilities = _describe(name, metadata, await asker.optional(f"{model_path(name)}/config"))
    dialect = engine if engine in DIALECTS else recognise(capabilities.inputs, capabilities.outputs)
    if api == "triton" and dialect is None:
        raise ReplicaError(f"The model {name} has no `text_input`: is it for `api: kserve`?")
    if api == "kserve" or dialect is None:
        return capabilities
    capabilities = replace(capabilities, apis=frozenset({"triton"}), engine=dialect)
    return await _with_steps(asker, capabilities) if capabilities.traits.has_steps else capabilities


async def check(asker: Asker, capabilities: Capabilities) -> bool:
    """The periodic probe. Raises if the model is not ready; False if it must be identified anew.

    Triton can load another version or configuration under a name that stays ready throughout.
    """
    await _require_ready(asker, capabilities.model)
    if capabilities.metadata is None:
        return True
    if capabilities.steps and capabilities.steps.core:
        # A BLS model stays ready without the models that it calls.
        await _require_ready(asker, capabilities.steps.core.model)
    path = model_path(capabilities.model)
    metadata = await asker.require(path)
    if metadata is None:
        raise WrongModel(f"The server no longer holds the model {capabilities.model}.")
    config = await asker.optional(f"{path}/config") or capabilities.config
    if (metadata, config) != (capabilities.metadata, capabilities.config):
        return False
    return capabilities.steps is None or await _are_unchanged(asker, capabilities.steps)


async def _are_unchanged(asker: Asker, steps: TensorRTSteps) -> bool:
    for name, config in steps.configs.items():
        if config != (await asker.optional(f"{model_path(name)}/config") or config):
            return False
    return not steps.incomplete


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
    states = [entry.get("state") for entry in index if entry["name"] == wanted.stand_in]
    if states and "READY" not in states:
        raise WrongModel(
            f"The model {wanted.stand_in} is not loaded. Set `model` to serve {name} with another."
        )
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


async def _with_steps(asker: Asker, capabilities: Capabilities) -> Capabilities:
    """Adds what the models behind an ensemble or a BLS model say of themselves."""
    steps: dict[str, Capabilities] = {}
    parameters: dict[str, str] = {}
    for name in step_names(capabilities.config or {}):
        config = await asker.optional(f"{model_path(name)}/config")
        steps[name] = _describe(name, await asker.optional(model_path(name)) or {}, config)
        parameters |= steps[name].parameters
    if not steps:
        return capabilities
    capabilities = replace(capabilities, parameters=parameters | dict(capabilities.parameters))
    adds_bos = None if is_on(capabilities.parameters, "add_special_tokens", default=True) else False
    return replace(
        capabilities, adds_bos=adds_bos, steps=await find_steps(asker, capabilities, steps)
    )


def _tensors(listed: list[Json] | None) -> dict[str, Tensor]:
    return {
        entry["name"]: Tensor(entry.get("datatype", ""), tuple(entry.get("shape", ())))
        for entry in listed or ()
    }


def _parameters(config: Json) -> dict[str, str]:
    """NVIDIA's configurations are templates, in which `${name}` is a blank left unfilled."""
    given = {n: v.get("string_value", "") for n, v in (config.get("parameters") or {}).items()}
    return {name: "" if text.startswith("${") else text for name, text in given.items()}
