import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.config.schema import Limits
from gateway.core.errors import InvalidRequest
from gateway.fronts.validation import parse_object

texts = st.lists(st.sampled_from(["\ud83e", "\udd89", "\\", "ud83e", '"', "é", "a"])).map("".join)


@given(texts)
def test_half_a_character_in_a_history_is_replaced_and_all_else_stays(text):
    body = json.dumps({"messages": [{"content": text}, {}]}).encode()
    expected = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    assert parse_object(body, Limits())["messages"][0]["content"] == expected


def test_elsewhere_it_is_refused():
    with pytest.raises(InvalidRequest, match="surrogate"):
        parse_object(rb'{"input": ["a", "\ud83e"]}', Limits())
