"""A tiny tokenizer folder, written on the spot."""

import json
from pathlib import Path

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
BOS, TURN_START, TURN_END = "<s>", "<|im_start|>", "<|im_end|>"
SPECIAL_IDS = {BOS: 256, TURN_START: 257, TURN_END: 258}


def write_tokenizer(
    folder, *, template=CHATML, adds_bos=False, with_vocabulary=True, vocabulary=None
):
    """One token for each byte, whose id is the byte's value, and then `SPECIAL_IDS`."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = {"bos_token": BOS, "eos_token": TURN_END, "add_bos_token": adds_bos}
    if template is not None:
        config["chat_template"] = template
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    if with_vocabulary:
        vocabulary = vocabulary or tokenizer_json(adds_bos=adds_bos)
        (folder / "tokenizer.json").write_text(json.dumps(vocabulary))
    return folder


def tokenizer_json(*, adds_bos=False, special=tuple(SPECIAL_IDS), ordinary=()):
    """`special` and `ordinary` are the added tokens, numbered from 256."""
    byte_level = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": False,
        "use_regex": True,
    }
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": [
            {"id": number, "content": text, "special": text in special, **flags}
            for number, text in enumerate([*special, *ordinary], start=256)
        ],
        "normalizer": None,
        "pre_tokenizer": byte_level,
        "post_processor": _bos_processor() if adds_bos else None,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": _byte_vocabulary(), "merges": []},
    }


def sentencepiece_json():
    """Llama 2's kind: it adds a BOS, and strips the space that begins a decoded text.

    A few words are tokens, and all else falls back to bytes.
    """
    words = ["▁", *("▁" + word for word in ("The", "quick", "brown", "fox", "the", "end"))]
    tokens = [*(f"<0x{byte:02X}>" for byte in range(256)), *SPECIAL_IDS, *words]
    decoders = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    return tokenizer_json(adds_bos=True) | {
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first"},
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []}
        | {"byte_fallback": True, "ignore_merges": True},
    }


def _byte_vocabulary():
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    stand_ins = iter(range(256, 512))
    return {chr(byte if byte in printable else next(stand_ins)): byte for byte in range(256)}


def _bos_processor():
    bos = {"SpecialToken": {"id": BOS, "type_id": 0}}
    first = {"Sequence": {"id": "A", "type_id": 0}}
    second = {"Sequence": {"id": "B", "type_id": 1}}
    return {
        "type": "TemplateProcessing",
        "single": [bos, first],
        "pair": [bos, first, second],
        "special_tokens": {BOS: {"id": BOS, "ids": [SPECIAL_IDS[BOS]], "tokens": [BOS]}},
    }
