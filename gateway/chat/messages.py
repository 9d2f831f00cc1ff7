"""OpenAI's messages in the shape that chat templates are written for.

Afterwards `content` is a string, or a list of text and image parts if it has an image.
"""

import json
from typing import Any

from gateway.core.errors import InvalidRequest, Unsupported
from gateway.core.parameters import Json

# The kinds of part that are text, and the key that holds it.
_TEXT_KEYS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "thinking": "thinking",
}
REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")


def normalise(messages: list[Json], images: list[str]) -> list[Json]:
    """Return copies that the caller may change, and add the URLs of their images to `images`."""
    copies = []
    for index, message in enumerate(messages):
        content = message.get("content")
        if type(content) is str and len(message) == 2:
            copies.append(message.copy())
            continue
        copy = {key: value for key, value in message.items() if value is not None}
        if isinstance(content, list):
            content = _content(content, images, f"messages[{index}].content")
        refusal = copy.get("refusal")
        copy["content"] = content or (refusal if isinstance(refusal, str) else "")
        if copy.get("tool_calls"):
            copy["tool_calls"] = [_call(call, index) for call in copy["tool_calls"]]
        elif copy.get("function_call"):
            param = f"messages[{index}].function_call"
            raise Unsupported(f"Chat templates read tool_calls, not {param}.", param=param)
        else:
            copy.pop("tool_calls", None)
        if copy["role"] == "assistant":
            given = [copy[key] for key in REASONING_KEYS if key in copy]
            if given:
                copy.update(dict.fromkeys(REASONING_KEYS, next(filter(None, given), "")))
        copies.append(copy)
    return copies


def as_parts(content: str | list[Json]) -> list[Json]:
    if isinstance(content, list):
        return content
    return [{"type": "text", "text": content}] if content else []


def _content(parts: list[Json], images: list[str], place: str) -> str | list[Json]:
    images_before = len(images)
    converted = []
    for index, part in enumerate(parts):
        kind = part["type"]
        if kind == "image_url":
            images.append(_image_url(part, f"{place}[{index}].image_url"))
            converted.append({"type": "image"})
        elif kind in _TEXT_KEYS:
            text = part.get(_TEXT_KEYS[kind])
            if not isinstance(text, str | None):
                param = f"{place}[{index}].{_TEXT_KEYS[kind]}"
                raise InvalidRequest(f"{param} must be a string.", param=param)
            converted += as_parts(text or "")
        else:
            raise Unsupported(
                f"A part of type {kind[:40]!r} cannot go through a chat template, which takes "
                "text and images. It needs a replica with a chat route.",
                param=f"{place}[{index}]",
            )
    if len(images) > images_before:
        return converted
    return "\n".join([part["text"] for part in converted])


def _image_url(part: Json, param: str) -> str:
    image = part.get("image_url")
    url = image.get("url") if isinstance(image, dict) else image
    if not isinstance(url, str) or not url:
        raise InvalidRequest(f"{param} must be an object with a url.", param=param)
    return url


def _call(call: Json, index: int) -> Json:
    function = call["function"]
    arguments = function.get("arguments")
    if isinstance(arguments, str):
        arguments = _parse_arguments(arguments, index)
    arguments = arguments if isinstance(arguments, dict) else {}
    return call | {"function": function | {"arguments": arguments}}


def _parse_arguments(text: str, index: int) -> Any:
    try:
        value = json.loads(text)
        if "\\ud" in text or "\\uD" in text:
            json.dumps(value, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        param = f"messages[{index}].tool_calls"
        raise InvalidRequest(
            f"The arguments in {param} are not valid Unicode: they have a lone surrogate.",
            param=param,
        ) from None
    except (ValueError, RecursionError):
        # A model wrote them, and refusing would end the conversation for good.
        return None
    return value
