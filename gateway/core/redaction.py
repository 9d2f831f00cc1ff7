"""Keeps the credentials that a replica is sent out of the errors in which it quotes them."""

import re
from collections.abc import Iterator
from urllib.parse import unquote

from gateway.core.errors import GatewayError
from gateway.core.http import Endpoint

_SHORTEST_SECRET = 4
# A shorter value may be an everyday word, and is hidden only where it stands alone.
_UNMISTAKABLE = 8
_WORD_AT_START = re.compile(r"""[^\s"',\x80-\U0010ffff]*""")


def redact(error: GatewayError, endpoint: Endpoint) -> None:
    """Only whole values are hidden: hiding parts would tell a client how near its guess was."""
    for secret in _secrets(endpoint):
        # Quoting may have put a backslash before any punctuation.
        pattern = "".join(c if c.isalnum() else r"\\{0,4}" + re.escape(c) for c in secret)
        if len(secret) < _UNMISTAKABLE:
            pattern = rf"(?<!\w){pattern}(?!\w)"
        error.message = re.sub(pattern, "***", error.message)
        error.param = error.param and re.sub(pattern, "***", error.param)
        error.code = error.code and re.sub(pattern, "***", error.code)
    error.args = (error.message,)


def without_query(url: str) -> str:
    """A URL as it may be shown. Its query may hold a secret."""
    return url.partition("?")[0]


def shorten(text: str, length: int) -> str:
    """Cuts between words, since `redact` would not know half a secret."""
    if len(text) <= length:
        return text
    broken_word = _WORD_AT_START.match(text[length::-1])
    assert broken_word
    return text[: min(length, length + 1 - broken_word.end())] + "..."


def _secrets(endpoint: Endpoint) -> Iterator[str]:
    """Longest first, in case one holds another."""
    values = {value for _, value in endpoint.headers}
    # What follows a scheme such as `Bearer`, and each value among cookies.
    values |= {value.partition(" ")[2] for value in values}
    values |= {part.partition("=")[2] for value in values for part in value.split(";")}
    in_query = {part.partition("=")[2] for part in endpoint.query.split("&")}
    values |= in_query | set(map(unquote, in_query))
    longest_first = sorted(map(str.strip, values), key=len, reverse=True)
    return (value for value in longest_first if len(value) >= _SHORTEST_SECRET)
