"""What becomes of an image, a recording or a file that the model cannot take.

A note takes its place, because a refusal would recur on every later turn and so end the session.
Only a plain question about one is refused: its sender can act on that, and an answer would mislead.
"""

import base64
import binascii
from urllib.parse import unquote_to_bytes

from gateway.core.parameters import Json

_TEXT_PARTS = frozenset({"text", "input_text", "output_text", "refusal", "thinking"})
_NOUNS = {"image_url": "image", "input_audio": "audio", "audio_url": "audio", "video_url": "video"}


def note(kind: str) -> Json:
    """The text part that tells the model what it does not see."""
    kind = _NOUNS.get(kind, kind).removeprefix("input_").replace("_", " ")[:40]
    return {"type": "text", "text": f"[{kind.capitalize()} left out: this model cannot read it.]"}


def plain_question(fields: Json) -> Json | None:
    """The last message, if it is the user's and no agent has sent it."""
    last: Json = fields["messages"][-1]
    return last if last["role"] == "user" and not fields.get("tools") else None


def with_notes(fields: Json) -> tuple[Json, tuple[str, ...]] | None:
    """A chat request with only text, and the kinds of part that it lost. None if it must stay."""
    question = plain_question(fields)
    dropped: dict[str, None] = {}
    messages, changed = [], False
    for message in fields["messages"]:
        content = message.get("content")
        if not isinstance(content, list) or all(part["type"] in _TEXT_PARTS for part in content):
            messages.append(message)
            continue
        parts = []
        for part in content:
            readable = part if part["type"] in _TEXT_PARTS else text_file(part.get("file"))
            if readable is None:
                if message is question:
                    return None
                dropped[f"messages.{part['type']}"] = None
            parts.append(readable or note(part["type"]))
        messages.append(message | {"content": parts})
        changed = True
    return (fields | {"messages": messages}, tuple(dropped)) if changed else None


def text_file(file: object) -> Json | None:
    """OpenAI's `{filename, file_data}` as a text part, if the data is UTF-8 text."""
    if not isinstance(file, dict) or not isinstance(data := file.get("file_data"), str):
        return None
    header, _, payload = data.partition(",") if data.startswith("data:") else (";base64", "", data)
    try:
        is_base64 = header.endswith(";base64")
        content = base64.b64decode(payload) if is_base64 else unquote_to_bytes(payload)
        text = content.decode("utf-8-sig")
    except (binascii.Error, ValueError):
        return None
    if "\0" in text or text.startswith("%PDF") or "application/pdf" in header:
        return None
    name = file.get("filename")
    return {"type": "text", "text": f"File: {name}\n{text}" if name else text}
