"""Fill-in-the-middle prompts, found from a model's added tokens."""

import pytest

from gateway.models.infill import find_infill


def infill(tokens):
    return find_infill({token: number for number, token in enumerate(tokens.split())}, None)


@pytest.mark.parametrize(
    ("tokens", "prompt"),
    [
        (
            "<|fim_middle|> <|fim_prefix|> <|fim_suffix|>",
            "<|fim_prefix|>A<|fim_suffix|>B<|fim_middle|>",
        ),
        ("<fim-prefix> <fim-middle> <fim-suffix>", "<fim-prefix>A<fim-suffix>B<fim-middle>"),
        (
            "<｜fim▁hole｜> <｜fim▁begin｜> <｜fim▁end｜>",
            "<｜fim▁begin｜>A<｜fim▁hole｜>B<｜fim▁end｜>",
        ),
        ("▁<PRE> ▁<MID> ▁<SUF> ▁<EOT>", "<PRE> A <SUF>B <MID>"),
        ("[PREFIX] [MIDDLE] [SUFFIX]", "[SUFFIX]B[PREFIX]A"),
        (
            "<[fim-prefix]> <[fim-middle]> <[fim-suffix]>",
            "<[fim-suffix]>B<[fim-prefix]>A<[fim-middle]>",
        ),
    ],
)
def test_each_family_has_its_order(tokens, prompt):
    assert infill(tokens).prompt("A", "B") == prompt


def test_a_model_with_only_some_of_the_tokens_has_no_layout():
    assert infill("<fim_prefix> <fim_suffix> <|im_end|>") is None


def test_the_middle_ends_at_a_marker_or_at_the_next_file():
    found = infill("<|im_start|> <fim_prefix> <fim_suffix> <fim_middle> <file_sep>")
    assert (found.end_tokens[-1], found.end_token_ids) == ("<file_sep>", (1, 2, 3, 4))


def test_markers_and_braces_in_the_code_stay_text():
    prompt = infill("<fim_prefix> <fim_suffix> <fim_middle>").prompt("{x} <fim_middle>", "{AFTER}")
    assert prompt == "<fim_prefix>{x} <\u200bfim_middle><fim_suffix>{AFTER}<fim_middle>"
