"""The models of the test Triton, with the tensors of the deployments that they stand for."""

import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path

SOURCES = Path(__file__).parent / "servers/triton_models"


def tensors(datatype, *names, dims=(1,)):
    return dict.fromkeys(names, (datatype, list(dims)))


@dataclass(frozen=True)
class Model:
    inputs: dict
    optional: dict
    outputs: dict
    source: str = "language_model.py"
    max_batch_size: int = 0
    decoupled: bool = False
    parameters: dict = field(default_factory=dict)
    wraps: str | None = None  # Makes it a Triton ensemble with that model as its one step.
    # Makes it an ensemble of these models. For each, the ensemble's names of its tensors.
    steps: dict = field(default_factory=dict)


_ASK_COUNTS = tensors("BOOL", "return_num_input_tokens", "return_num_output_tokens")

_OLD_VLLM = Model(
    inputs=tensors("STRING", "text_input"),
    optional=tensors("STRING", "sampling_parameters")
    | tensors("BOOL", "stream", "exclude_input_in_output", "return_finish_reason")
    | _ASK_COUNTS,
    outputs=tensors("STRING", "text_output", "finish_reason", dims=[-1])
    | tensors("UINT32", "num_input_tokens")
    | tensors("UINT32", "num_output_tokens", dims=[-1]),
    decoupled=True,
)
# From release 25.11 on.
_VLLM = replace(_OLD_VLLM, optional=_OLD_VLLM.optional | tensors("STRING", "embedding_request"))
_TRTLLM = Model(
    inputs=tensors("STRING", "text_input") | tensors("INT32", "max_tokens"),
    optional=tensors("STRING", "stop_words", "bad_words", dims=[-1])
    | tensors("FP32", "temperature", "top_p", "length_penalty")
    | tensors("FP32", "repetition_penalty", "presence_penalty", "frequency_penalty")
    | tensors("INT32", "top_k", "min_tokens", "end_id", "pad_id", "beam_width")
    | tensors("UINT64", "seed")
    | tensors("BOOL", "stream", "exclude_input_in_output")
    | _ASK_COUNTS,
    outputs=tensors("STRING", "text_output", dims=[-1])
    | tensors("INT32", "num_input_tokens", "num_output_tokens"),
    max_batch_size=8,
    decoupled=True,
)
# Until 2025 an ensemble had other names for two inputs, and gave no token counts.
_OLD_TRTLLM = replace(
    _TRTLLM,
    optional={
        {"seed": "random_seed", "min_tokens": "min_length"}.get(name, name): tensor
        for name, tensor in _TRTLLM.optional.items()
        if name not in _ASK_COUNTS
    },
    outputs=tensors("STRING", "text_output", dims=[-1]),
)
_LLMAPI = Model(
    inputs=tensors("STRING", "text_input", dims=[-1]),
    optional=tensors("BOOL", "streaming", "stop", "return_finish_reason", "return_stop_reason")
    | tensors("BOOL", "sampling_param_exclude_input_from_output")
    | tensors("INT32", "sampling_param_max_tokens", "sampling_param_top_k")
    | tensors("FP32", "sampling_param_temperature", "sampling_param_top_p")
    | tensors("FP32", "sampling_param_presence_penalty", "sampling_param_frequency_penalty")
    | tensors("UINT64", "sampling_param_seed")
    | tensors("STRING", "sampling_param_stop", dims=[-1]),
    outputs=tensors("STRING", "text_output", "finish_reason", "stop_reason", dims=[-1]),
    decoupled=True,
)
_MINILM_TEXT = Model(
    inputs=tensors("STRING", "text"),
    optional={},
    outputs=tensors("FP32", "embedding", dims=[384]),
    source="minilm.py",
    max_batch_size=4,
)

# language_model.py takes its dialect from the first word of the name.
LANGUAGE_MODELS = {
    "vllm": _VLLM,
    "trtllm": _TRTLLM,
    "trtllm_bls": replace(_TRTLLM, parameters={"accumulate_tokens": "true"}),
    "trtllm_unary": replace(_TRTLLM, decoupled=False),
    "ensemble": replace(_OLD_TRTLLM, wraps="trtllm_old"),
    "ensemble_unary": replace(_TRTLLM, decoupled=False, wraps="trtllm_unary"),
    "llmapi": _LLMAPI,
    "llmapi_unary": replace(_LLMAPI, decoupled=False),
}
MODELS = LANGUAGE_MODELS | {
    "vllm_old": _OLD_VLLM,
    "trtllm_old": _OLD_TRTLLM,
    "minilm_tokens": Model(
        inputs=tensors("INT64", "input_ids", "attention_mask", dims=[-1]),
        optional={},
        outputs=tensors("FP32", "last_hidden_state", dims=[-1, 384]),
        source="minilm.py",
        max_batch_size=4,
    ),
    "minilm_text": _MINILM_TEXT,
    "reranker": Model(
        inputs=tensors("INT32", "input_ids", "attention_mask", "token_type_ids", dims=[-1]),
        optional={},
        outputs=tensors("FP32", "logits"),
        source="reranker.py",
        max_batch_size=4,
    ),
    "minilm_half": replace(_MINILM_TEXT, outputs=tensors("FP16", "embedding", dims=[384])),
    "classifier": Model(
        inputs=tensors("STRING", "text"),
        optional={},
        outputs=tensors("FP32", "logits", dims=[2]),
        source="classifier.py",
        max_batch_size=4,
    ),
}
_STEP = Model({}, {}, {}, source="tensorrt.py", max_batch_size=8)
TENSORRT_MODELS = {
    "preprocessing": replace(
        _STEP,
        inputs=tensors("STRING", "QUERY") | tensors("INT32", "REQUEST_OUTPUT_LEN"),
        outputs=tensors("INT32", "INPUT_ID", dims=[-1])
        | tensors("INT32", "REQUEST_INPUT_LEN", "REQUEST_OUTPUT_LEN"),
    ),
    "tensorrt_llm": replace(
        _STEP,
        inputs=tensors("INT32", "input_ids", dims=[-1])
        | tensors("INT32", "input_lengths", "request_output_len"),
        optional=tensors("INT32", "stop_words_list", "bad_words_list", dims=[2, -1])
        | tensors("INT32", "end_id")
        | tensors("BOOL", "streaming", "exclude_input_in_output"),
        outputs=tensors("INT32", "output_ids", dims=[-1, -1])
        | tensors("INT32", "sequence_length", dims=[-1]),
        decoupled=True,
    ),
    "postprocessing": replace(
        _STEP,
        inputs=tensors("INT32", "TOKENS_BATCH", dims=[-1, -1])
        | tensors("INT32", "SEQUENCE_LENGTH", dims=[-1]),
        outputs=tensors("STRING", "OUTPUT", dims=[-1]),
    ),
    "stock": replace(
        _STEP,
        inputs=_TRTLLM.inputs,
        optional=tensors("BOOL", "stream", "exclude_input_in_output"),
        outputs=tensors("STRING", "text_output", dims=[-1]),
        steps={
            "preprocessing": (
                {"QUERY": "text_input", "REQUEST_OUTPUT_LEN": "max_tokens"},
                {"INPUT_ID": "ids", "REQUEST_INPUT_LEN": "length", "REQUEST_OUTPUT_LEN": "limit"},
            ),
            "tensorrt_llm": (
                {"input_ids": "ids", "input_lengths": "length", "request_output_len": "limit"}
                | {"streaming": "stream", "exclude_input_in_output": "exclude_input_in_output"},
                {"output_ids": "beams", "sequence_length": "lengths"},
            ),
            "postprocessing": (
                {"TOKENS_BATCH": "beams", "SEQUENCE_LENGTH": "lengths"},
                {"OUTPUT": "text_output"},
            ),
        },
    ),
}


def write_repository(folder, names):
    for name in names:
        model = (MODELS | TENSORRT_MODELS)[name]
        steps = _only_step(model) if model.wraps else model.steps
        (folder / name / "1").mkdir(parents=True)
        if not steps:
            shutil.copy(SOURCES / model.source, folder / name / "1/model.py")
        lines = [*_interface(model), *(_ensemble(steps) if steps else _python(model))]
        (folder / name / "config.pbtxt").write_text("\n".join(lines))


def _interface(model):
    yield f"max_batch_size: {model.max_batch_size}"
    for kind, group, flag in (
        ("input", model.inputs, ""),
        ("input", model.optional, "optional: true"),
        ("output", model.outputs, ""),
    ):
        for name, (datatype, dims) in group.items():
            yield f'{kind} {{ name: "{name}" data_type: TYPE_{datatype} dims: {dims} {flag} }}'


def _python(model):
    yield 'backend: "python"'
    yield "instance_group { kind: KIND_CPU }"
    yield f"model_transaction_policy {{ decoupled: {model.decoupled} }}"
    for name, value in model.parameters.items():
        yield f'parameters {{ key: "{name}" value {{ string_value: "{value}" }} }}'


def _only_step(model):
    inputs = model.inputs | model.optional
    return {model.wraps: [{name: name for name in names} for names in (inputs, model.outputs)]}


def _ensemble(steps):
    yield 'platform: "ensemble" ensemble_scheduling {'
    for step, (inputs, outputs) in steps.items():
        yield f'step {{ model_name: "{step}" model_version: -1'
        for kind, names in (("input", inputs), ("output", outputs)):
            for own, shared in names.items():
                yield f'{kind}_map {{ key: "{own}" value: "{shared}" }}'
        yield "}"
    yield "}"
