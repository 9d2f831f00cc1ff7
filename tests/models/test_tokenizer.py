import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.core.errors import InvalidRequest, TooLarge
from gateway.models.tokenizer import Encoded, Tokenizer
from tests.support.tokenizer import BOS, SPECIAL_IDS, TURN_END, sentencepiece_json, tokenizer_json


def load(source):
    return Tokenizer(json.dumps(source).encode())


TOKENIZER = load(tokenizer_json(adds_bos=True, ordinary=["<think>"]))
SENTENCEPIECE = load(sentencepiece_json())
BOS_ID, END_ID = SPECIAL_IDS[BOS], SPECIAL_IDS[TURN_END]


@settings(deadline=None)
@given(st.text())
def test_any_text_comes_back(text):
    ids = TOKENIZER.encode(text)
    assert TOKENIZER.decode(ids) == text
    assert TOKENIZER.count(text) == len(ids)


def test_special_tokens_are_added_and_skipped_only_when_asked():
    assert TOKENIZER.encode("a" + TURN_END) == [97, END_ID]
    assert TOKENIZER.encode("a", add_special_tokens=True) == [BOS_ID, 97]
    assert TOKENIZER.count("a", add_special_tokens=True) == 2
    assert TOKENIZER.decode([97, END_ID]) == "a" + TURN_END
    assert TOKENIZER.decode([97, END_ID], skip_special_tokens=True) == "a"


def test_the_vocabulary_can_be_looked_up():
    assert TOKENIZER.added_tokens == {**dict.fromkeys(SPECIAL_IDS, True), "<think>": False}
    assert [TOKENIZER.token_id(BOS), TOKENIZER.token_id("unheard of")] == [BOS_ID, None]
    assert TOKENIZER.token_strings([32, 97, END_ID] * 9000) == ["Ġ", "a", TURN_END] * 9000


def test_the_files_truncation_and_padding_falsify_no_count():
    source = tokenizer_json()
    source["truncation"] = {
        "direction": "Right",
        "max_length": 4,
        "strategy": "LongestFirst",
        "stride": 0,
    }
    source["padding"] = {
        "strategy": {"Fixed": 4},
        "direction": "Right",
        "pad_to_multiple_of": None,
        "pad_id": 0,
        "pad_type_id": 0,
        "pad_token": BOS,
    }
    tokenizer = load(source)
    assert [tokenizer.count("a"), tokenizer.count("a" * 9)] == [1, 9]


def test_an_encoder_gets_pairs_with_their_types_cut_to_length():
    assert TOKENIZER.encode_inputs([("a", "bc")], None) == [
        Encoded([BOS_ID, 97, 98, 99], [0, 0, 1, 1])
    ]
    assert TOKENIZER.encode_inputs(["abcd"], 3) == [Encoded([BOS_ID, 97, 98], [0, 0, 0])]
    assert TOKENIZER.count("abcd") == 4


@pytest.mark.parametrize("unknown", [-1, 9999, 2**40])
@pytest.mark.parametrize("read", [TOKENIZER.decode, TOKENIZER.token_strings])
def test_an_unknown_id_is_named_not_skipped(read, unknown):
    with pytest.raises(InvalidRequest, match=f"Token id {unknown} "):
        read([97] * 20_000 + [unknown])


def test_a_lone_surrogate_is_the_clients_fault():
    with pytest.raises(InvalidRequest, match="lone surrogate"):
        TOKENIZER.encode("a\ud800")


def streamed(tokenizer, ids, continues=False):
    detokenizer = tokenizer.detokenizer(skip_special_tokens=True, continues=continues)
    return [*map(detokenizer.feed, ids), detokenizer.finish()]


@settings(deadline=None)
@given(st.sampled_from([TOKENIZER, SENTENCEPIECE]), st.text("The fox猫😀é\n\ufffd"))
def test_ids_decoded_as_they_arrive_give_the_whole_text(tokenizer, text):
    ids = tokenizer.encode(text)
    assert "".join(streamed(tokenizer, ids)) == tokenizer.decode(ids)


def test_only_a_text_that_continues_keeps_its_first_space():
    ids = SENTENCEPIECE.encode("The fox")
    assert streamed(SENTENCEPIECE, ids) == ["The", " fox", ""]
    assert streamed(SENTENCEPIECE, ids, continues=True) == [" The", " fox", ""]


@pytest.mark.parametrize("tokenizer", [TOKENIZER, SENTENCEPIECE])
def test_an_invalid_byte_spoils_no_text_around_it(tokenizer):
    ids = [*"猫".encode(), 0xFF, *tokenizer.encode(" fox"), *tokenizer.encode(" the"), 0xE7]
    assert "".join(streamed(tokenizer, ids)) == "猫\ufffd fox the\ufffd"


def test_a_tokenizer_knows_whether_lone_tokens_keep_their_spaces():
    assert (TOKENIZER.keeps_spaces(), SENTENCEPIECE.keeps_spaces()) == (True, False)


def test_a_long_text_is_counted_in_pieces_and_an_outsized_one_is_not_encoded():
    text = "word " * 500_000 + "x" * 1_500_000
    assert TOKENIZER.count(text, add_special_tokens=True) == len(text) + 1
    with pytest.raises(TooLarge, match="8 MB"):
        TOKENIZER.encode(text * 3)
    [truncated] = TOKENIZER.encode_inputs([text * 3], max_length=6)
    assert truncated.ids == [BOS_ID, *b"word "]
