"""Turns the fuzzer's bytes into inputs that get far into a parser."""

from collections.abc import Sequence
from itertools import pairwise


def spell(data: bytes, fragments: Sequence[bytes]) -> bytes:
    """ASCII stands for itself, and any other byte for a fragment."""
    return b"".join(
        bytes([byte]) if byte < 128 else fragments[byte % 128 % len(fragments)] for byte in data
    )


def cuttings(whole, places: bytes) -> list[list]:
    """The input whole, cut at these places, and cut everywhere."""
    edges = sorted({0, len(whole), *(place % (len(whole) + 1) for place in places)})
    return [
        [whole],
        [whole[start:end] for start, end in pairwise(edges)],
        [whole[at : at + 1] for at in range(len(whole))],
    ]


def damage(whole: bytes, edits: bytes, fragments: Sequence[bytes]) -> bytes:
    """Each three bytes give a place, how much to remove there, and what to put in."""
    for place, removed, added in zip(edits[::3], edits[1::3], edits[2::3], strict=False):
        place %= len(whole) + 1
        whole = whole[:place] + spell(bytes([added]), fragments) + whole[place + removed % 4 :]
    return whole


HTTP_FRAGMENTS = [
    *(b"", b"\r\n", b"\r\n\r\n", b"0\r\n\r\n", b"2\r\nab\r\n", b";a=b", b"\xe9", b", chunked"),
    *(b"Content-Length: 2\r\n", b"Transfer-Encoding: chunked\r\n", b"Connection: close\r\n"),
    *(b"Connection: upgrade\r\nUpgrade: h2c\r\n", b"Expect: 100-continue\r\n", b"gzip, "),
]
