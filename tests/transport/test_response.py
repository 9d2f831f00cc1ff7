"""However the bytes of a response are cut, they mean the same."""

from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.transport.native import ResponseReader
from tests.support.wire import chunk

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)
cuts = st.lists(st.integers(0, 300), max_size=8) | st.just(range(400))


@st.composite
def responses(draw):
    """The bytes, and the headers and the body that they hold."""
    pieces = draw(st.lists(st.binary(min_size=1, max_size=20), max_size=4))
    body = b"".join(pieces)
    values = st.sampled_from([b"", b"a", b"a b", b"\xe9"])
    headers = draw(st.dictionaries(st.sampled_from([b"x-a", b"x-bb", b"date"]), values))
    framing = draw(st.sampled_from(["counted", "chunked", "closed"]))
    rest = body
    if framing == "counted":
        headers[b"content-length"] = b"%d" % len(body)
    elif framing == "chunked":
        headers[b"transfer-encoding"] = b"chunked"
        trailer = draw(st.sampled_from([b"", b"X-Late: 1\r\n"]))
        rest = b"".join(map(chunk, pieces)) + b"0\r\n" + trailer + b"\r\n"
    interim = draw(st.sampled_from([b"", b"HTTP/1.1 103 Hints\r\nLink: x\r\n\r\n"]))
    lines = b"".join(b"%b: %b \r\n" % (name.title(), value) for name, value in headers.items())
    return b"%bHTTP/1.1 200 OK\r\n%b\r\n%b" % (interim, lines, rest), headers, body


def read(reader, data, cuts=()):
    heads, body = [], b""
    for start, end in pairwise(sorted({0, len(data), *(min(cut, len(data)) for cut in cuts)})):
        head, piece = reader.feed(data[start:end])
        heads += [head] if head else []
        body += piece
        if reader.complete or reader.error:
            break
    return heads, body, reader.complete, str(reader.error or "")


@seeded
@given(st.lists(responses(), min_size=1, max_size=3), cuts)
def test_any_cut_gives_what_was_sent(conversation, cuts):
    reader = ResponseReader(2**16)
    for data, headers, body in conversation:
        result = read(reader, data, cuts)
        assert result == ([(200, headers)], body, not reader.ends_at_close, "")
        if not reader.reusable:
            break
        reader.expect_response()


@seeded
@given(responses(), cuts, st.integers(0, 200), st.binary(max_size=2), st.integers(40, 200))
def test_any_cut_of_a_damaged_response_gives_one_result(response, cuts, place, damage, limit):
    data = response[0]
    place %= len(data)
    data = data[:place] + damage + data[place + 1 :]
    assert read(ResponseReader(limit), data, cuts) == read(ResponseReader(limit), data)
