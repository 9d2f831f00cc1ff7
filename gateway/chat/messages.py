"""OpenAI's messages in the shape that chat templates are written for.

Afterwards `content` is a string, or a list of text and image parts if it has an image.
"""

import json
from itertools import chain, groupby

from gateway.core.concurrency import is_heavy
from gateway.core.errors import InvalidRequest, UnreadableAttachment, Unsupported
from gateway.core.large_json import TooDeep, join_in_steps, load_nested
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
            copy["tool_calls"] = [_call(call) for call in copy["tool_calls"]]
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


def _join(separator: str, texts: list[str]) -> str:
    if not is_heavy():
        return separator.join(texts)
    return join_in_steps([piece for text in texts for piece in (separator, text)][1:])


def joined(contents: list[str | list[Json]], separator: str = "\n\n") -> str | list[Json]:
    """Several contents as one, which is a string if all of them are."""
    if len(contents) == 1:
        return contents[0]
    texts = [content for content in contents if isinstance(content, str)]
    if len(texts) == len(contents):
        return _join(separator, [text for text in texts if text])
    # Templates trim each part, so the separator survives only inside one.
    parts: list[Json] = []
    every_part = chain.from_iterable(map(as_parts, contents))
    for is_text, group in groupby(every_part, key=lambda part: bool(part.get("text"))):
        run = list(group)
        parts += as_parts(_join(separator, [part["text"] for part in run])) if is_text else run
    return parts


def arguments_object(function: Json) -> Json:
    """A call's arguments, or `{}` if they are malformed.

    A model wrote them, so refusing them would end the conversation for good.
    """
    value = function.get("arguments")
    if isinstance(value, str):
        try:
            has_surrogates = "\\ud" in value or "\\uD" in value
            value = load_nested(value, json.loads)
            if has_surrogates:
                value = json.loads(whole_characters(json.dumps(value, ensure_ascii=False)))
        except (ValueError, RecursionError, TooDeep):
            return {}
    return value if isinstance(value, dict) else {}


def whole_characters(text: str) -> str:
    """With U+FFFD for each half of a surrogate pair that stands alone."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def as_parts(content: str | list[Json]) -> list[Json]:
    """Content as a list of parts."""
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
            raise UnreadableAttachment(
                f"A part of type {kind[:40]!r} cannot go through a chat template, which takes "
                "text and images. It needs a replica with a chat route.",
                param=f"{place}[{index}]",
            )
    if len(images) > images_before:
        return converted
    return _join("\n", [part["text"] for part in converted])


def _image_url(part: Json, param: str) -> str:
    image = part.get("image_url")
    url = image.get("url") if isinstance(image, dict) else image
    if not isinstance(url, str) or not url:
        raise InvalidRequest(f"{param} must be an object with a url.", param=param)
    return url


def _call(call: Json) -> Json:
    function = call["function"]
    return call | {"function": function | {"arguments": arguments_object(function)}}
