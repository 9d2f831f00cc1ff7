"""Makes models loadable by llama.cpp, without torch.

Usage: convert_to_gguf.py SMOL BOS_COPY GRANITE

Each folder gets a `model.gguf`. SmolLM2's tokenizer adds no BOS, which would hide a doubled one, so
BOS_COPY is the same model with a tokenizer that does. Its template starts with that token already.
"""

import json
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np


class Family(NamedTuple):
    """What llama.cpp must be told about one `model_type`."""

    architecture: gguf.MODEL_ARCH
    pre_tokenizer: str
    precision: str  # Of the matrices. Eight bits make the larger model quick enough for tests.


FAMILIES = {
    "llama": Family(gguf.MODEL_ARCH.LLAMA, "smollm", "F16"),
    # With attention in every layer and no experts, as in the 350M model, this is plain Granite.
    "granitemoehybrid": Family(gguf.MODEL_ARCH.GRANITE, "dbrx", "Q8_0"),
}


def read_json(path):
    return json.loads(path.read_text())


def read_tensors(path):
    """Yields the BF16 tensors of a safetensors file as FP32, since NumPy has no BF16."""
    content = path.read_bytes()
    header_end = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:header_end])
    header.pop("__metadata__", None)
    for name, tensor in header.items():
        if tensor["dtype"] != "BF16":
            raise ValueError(f"{name} is {tensor['dtype']}, not BF16")
        start, end = tensor["data_offsets"]
        upper_halves = np.frombuffer(content, "<u2", (end - start) // 2, header_end + start)
        yield name, (upper_halves.astype("<u4") << 16).view("<f4").reshape(tensor["shape"])


def pair_rotary_rows(weights, heads):
    """transformers rotates the two halves of a head together, llama.cpp neighbouring rows."""
    return weights.reshape(heads, 2, -1, weights.shape[1]).swapaxes(1, 2).reshape(weights.shape)


def add_architecture(writer, family, config):
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{family.precision}"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    if family.architecture == gguf.MODEL_ARCH.GRANITE:
        writer.add_attention_scale(config["attention_multiplier"])
        writer.add_embedding_scale(config["embedding_multiplier"])
        writer.add_residual_scale(config["residual_multiplier"])
        writer.add_logit_scale(config["logits_scaling"])


def token_type(added):
    """A marker such as `<tool_call>` is one token, but unlike a control token it is printed."""
    if added is None:
        return gguf.TokenType.NORMAL
    return gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED


def add_tokenizer(writer, family, config, folder):
    tokenizer = read_json(folder / "tokenizer.json")
    settings = read_json(folder / "tokenizer_config.json")
    ids = tokenizer["model"]["vocab"]
    tokens = sorted(ids, key=ids.get)
    added = {token["content"]: token for token in tokenizer["added_tokens"]}
    merges = tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(family.pre_tokenizer)
    writer.add_token_list(tokens)
    writer.add_token_types([token_type(added.get(token)) for token in tokens])
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(settings.get("add_bos_token", False))
    writer.add_chat_template(
        settings.get("chat_template") or (folder / "chat_template.jinja").read_text()
    )


def llama_tensors(config, path):
    """Yields the tensors with Llama's names, and with the rows in llama.cpp's order."""
    for name, weights in read_tensors(path):
        layer, is_shared_mlp, part = name.partition("shared_mlp.")
        if part == "input_linear.weight":  # Two matrices in one.
            middle = len(weights) // 2
            yield f"{layer}mlp.gate_proj.weight", weights[:middle]
            yield f"{layer}mlp.up_proj.weight", weights[middle:]
        elif is_shared_mlp:
            yield f"{layer}mlp.down_proj.weight", weights
        elif "q_proj" in name:
            yield name, pair_rotary_rows(weights, config["num_attention_heads"])
        elif "k_proj" in name:
            yield name, pair_rotary_rows(weights, config["num_key_value_heads"])
        else:
            yield name, weights


def add_weights(writer, family, config, path):
    names = gguf.get_tensor_name_map(family.architecture, config["num_hidden_layers"])
    for name, weights in llama_tensors(config, path):
        kind = gguf.GGMLQuantizationType[family.precision if weights.ndim == 2 else "F32"]
        stored_name = names.get_name(name, try_suffixes=(".weight",))
        writer.add_tensor(stored_name, gguf.quantize(weights, kind), raw_dtype=kind)


def convert(folder, weights):
    config = read_json(folder / "config.json")
    family = FAMILIES[config["model_type"]]
    writer = gguf.GGUFWriter(folder / "model.gguf", gguf.MODEL_ARCH_NAMES[family.architecture])
    add_architecture(writer, family, config)
    add_tokenizer(writer, family, config, folder)
    add_weights(writer, family, config, weights)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def copy_with_bos(source, target):
    target.mkdir(exist_ok=True)
    for path in source.glob("*.json"):
        shutil.copy(path, target)
    settings = read_json(source / "tokenizer_config.json") | {"add_bos_token": True}
    (target / "tokenizer_config.json").write_text(json.dumps(settings))
    tokenizer = read_json(source / "tokenizer.json")
    bos = settings["bos_token"]
    first = {"SpecialToken": {"id": bos, "type_id": 0}}
    a, b = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    tokenizer["post_processor"] = {
        "type": "TemplateProcessing",
        "single": [first, a],
        "pair": [first, a, b],
        "special_tokens": {
            bos: {"id": bos, "ids": [tokenizer["model"]["vocab"][bos]], "tokens": [bos]}
        },
    }
    (target / "tokenizer.json").write_text(json.dumps(tokenizer))


if __name__ == "__main__":
    plain, with_bos, granite = map(Path, sys.argv[1:])
    copy_with_bos(plain, with_bos)
    for folder in (plain, with_bos):
        convert(folder, plain / "model.safetensors")
    convert(granite, granite / "model.safetensors")
