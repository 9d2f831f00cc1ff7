"""The bodies of audio requests: JSON, and forms whose bytes are kept as they came."""

import re
from dataclasses import dataclass

import orjson
from python_multipart.multipart import parse_options_header

from gateway.core.concurrency import checkpoint
from gateway.core.errors import InvalidRequest
from gateway.core.http import Body, Pieces
from gateway.core.large_json import dump
from gateway.core.parameters import Json

_MAX_PARTS = 1000
_LONGEST_HEAD = 8192
_LONGEST_FIELD = 4096  # The gateway reads no more of one. The replica gets all of it.
_SEARCH_STEP = 2**18
_QUOTED = re.compile(rb'"(?:[^"\\]|\\.)*"')
_NAME_OPTION = re.compile(rb";\s*name[\s*\d]*=", re.IGNORECASE)


class JsonBody:
    """An `application/json` body."""

    content_type = "application/json"

    def __init__(self, fields: Json) -> None:
        self.fields = fields

    def written(self, model: str, fields: Json) -> Body:
        return dump(fields | {"model": model})


@dataclass(slots=True)
class _Part:
    name: str
    is_file: bool
    head: bytes  # From the end of the boundary to the start of the value.
    value: memoryview


class Form:
    """A `multipart/form-data` body. Raises `InvalidRequest` if it is not a whole one."""

    def __init__(self, content_type: bytes, body: bytes) -> None:
        boundary = parse_options_header(content_type)[1].get(b"boundary")
        if not boundary or not content_type.isascii():
            raise _malformed("its Content-Type names no boundary")
        self.content_type = content_type.decode()
        self._boundary = b"--" + boundary
        self._parts = _split(body, self._boundary)
        if sum(part.name == "model" for part in self._parts) > 1:
            # The replica might read another than the one that the key was checked for.
            raise InvalidRequest("'model' is given more than once.", param="model")
        self.fields: Json = {
            part.name: part.is_file or str(part.value[:_LONGEST_FIELD], "utf-8", "replace")
            for part in self._parts
        }

    def written(self, model: str, fields: Json) -> Body:
        kept = {name for name, value in self.fields.items() if fields.get(name) is value}
        parts = [part for part in self._parts if part.name in kept]
        added = {name: value for name, value in fields.items() if name not in kept}
        if "model" not in fields:
            added["model"] = model
        for name, value in added.items():
            head = f'\r\nContent-Disposition: form-data; name="{name}"\r\n\r\n'.encode()
            for item in value if isinstance(value, list) else [value]:
                text = item.encode() if isinstance(item, str) else orjson.dumps(item)
                parts.append(_Part(name, False, head, memoryview(text)))
        pieces: list[bytes | memoryview] = []
        for part in parts:
            content = model.encode() if part.name == "model" else part.value
            pieces += (self._boundary, part.head, content, b"\r\n")
        return Pieces([*pieces, self._boundary, b"--\r\n"])


def is_form(content_type: bytes) -> bool:
    """Whether a `Content-Type` is that of a multipart form."""
    return content_type.lstrip().lower().startswith(b"multipart/form-data")


def _split(body: bytes, boundary: bytes) -> list[_Part]:
    delimiter = b"\n" + boundary
    if body.startswith(boundary):
        start = len(boundary)
    elif (start := _find(body, delimiter, 0) + len(delimiter)) < len(delimiter):
        raise _malformed("it lacks the boundary that its Content-Type names")
    parts: list[_Part] = []
    while not body.startswith(b"--", start):
        end = _find(body, delimiter, start) - 1
        if end < 0:
            raise _malformed("its closing boundary is missing")
        head_end = body.find(b"\r\n\r\n", start, min(start + _LONGEST_HEAD, end + 2))
        if head_end < 0 or body[end] != ord("\r"):
            raise _malformed("a part lacks its headers, or its lines do not end in CRLF")
        if len(parts) == _MAX_PARTS:
            raise _malformed(f"it has more than {_MAX_PARTS} parts")
        head = body[start:head_end] + b"\r\n\r\n"
        parts.append(_Part(*_disposition(head), head, memoryview(body)[head_end + 4 : end]))
        start = end + 1 + len(delimiter)
    return parts


def _find(body: bytes, delimiter: bytes, start: int) -> int:
    for step in range(start, len(body), _SEARCH_STEP):
        checkpoint()
        if (found := body.find(delimiter, step, step + _SEARCH_STEP + len(delimiter))) >= 0:
            return found
    return -1


def _disposition(head: bytes) -> tuple[str, bool]:
    """A part's name, and whether it is a file."""
    headers = (line.partition(b":") for line in head.splitlines())
    values = [value for name, _, value in headers if name.strip().lower() == b"content-disposition"]
    options = parse_options_header(values[0].strip())[1] if len(values) == 1 else {}
    if b"name" not in options:
        raise _malformed("each part needs one Content-Disposition, with a name")
    if len(_NAME_OPTION.findall(_QUOTED.sub(b"", values[0]))) > 1:
        # The replica might take the other one, such as `model`, which nobody has checked.
        raise _malformed("a part has more than one name")
    return options[b"name"].decode(errors="replace"), b"filename" in options


def _malformed(reason: str) -> InvalidRequest:
    return InvalidRequest(f"The request's body is not a valid multipart form: {reason}.")
