"""Makes SmolLM2 loadable by llama.cpp, without torch. Usage: convert_to_gguf.py MODEL BOS_COPY

Each folder gets a `model.gguf`. SmolLM2's tokenizer adds no BOS, which would hide a doubled one, so
BOS_COPY is the same model with a tokenizer that does. Its template starts with that token already.
"""

import json
import shutil
import sys
from pathlib import Path

import gguf
import numpy as np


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


def add_architecture(writer, config):
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])


def add_tokenizer(writer, config, folder):
    tokenizer = read_json(folder / "tokenizer.json")
    settings = read_json(folder / "tokenizer_config.json")
    ids = tokenizer["model"]["vocab"]
    tokens = sorted(ids, key=ids.get)
    special = {token["content"] for token in tokenizer["added_tokens"] if token["special"]}
    merges = tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens]
    )
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(settings.get("add_bos_token", False))
    writer.add_chat_template(settings["chat_template"])


def add_weights(writer, config, path):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weights in read_tensors(path):
        if "q_proj" in name:
            weights = pair_rotary_rows(weights, config["num_attention_heads"])
        elif "k_proj" in name:
            weights = pair_rotary_rows(weights, config["num_key_value_heads"])
        stored = weights.astype(np.float16) if weights.ndim == 2 else weights
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), stored)


def convert(folder, weights):
    config = read_json(folder / "config.json")
    writer = gguf.GGUFWriter(folder / "model.gguf", "llama")
    add_architecture(writer, config)
    add_tokenizer(writer, config, folder)
    add_weights(writer, config, weights)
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
    plain, with_bos = map(Path, sys.argv[1:])
    copy_with_bos(plain, with_bos)
    for folder in (plain, with_bos):
        convert(folder, plain / "model.safetensors")
