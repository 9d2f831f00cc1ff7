"""Looks inside a TensorRT-LLM ensemble or BLS model, to learn whether its core can be used alone.

The gateway goes round the text steps only if it knows what they do: they must be NVIDIA's own,
and treat a sample text as the gateway's tokenizer does. Asking them generates nothing.
"""

from dataclasses import replace
from typing import Any

from gateway.backends.probing.asking import Asker
from gateway.backends.triton import model_path
from gateway.backends.triton.dialects import takes_token_ids
from gateway.core.capabilities import Capabilities, TensorRTSteps
from gateway.core.errors import ReplicaTimeout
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
    found = TensorRTSteps(passes_id=is_ensemble)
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
