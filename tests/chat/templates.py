"""Small templates and conversations for the tests of this folder."""

from types import SimpleNamespace

from gateway.chat.prompting import Prompter
from gateway.chat.template import ChatTemplate

TURN = "<|{{ m.role }}|>{{ m.content }}<|end|>"
OPENING = "{% if add_generation_prompt %}<|assistant|>{% endif %}"
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
# Prints text parts and images.
PARTS_TURN = (
    "<|{{ m.role }}|>{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ p.text if p.type == 'text' else '<|image|>' }}{% endfor %}"
    "{% endif %}<|end|>"
)


def looping(turn=TURN):
    return "{% for m in messages %}" + turn + "{% endfor %}" + OPENING


def refusing(condition, message="Not so!"):
    return "{% if " + condition + " %}{{ raise_exception('" + message + "') }}{% endif %}"


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def user(content, **more):
    return say("user", content, **more)


def system(content):
    return say("system", content)


def assistant(content, **more):
    return say("assistant", content, **more)


def text(content):
    return {"type": "text", "text": content}


def calling(*ids, arguments="{}"):
    function = {"name": "f", "arguments": arguments}
    calls = [{"id": call_id, "type": "function", "function": function} for call_id in ids]
    return assistant(None, tool_calls=calls)


def result(call_id, content="done"):
    return say("tool", content, tool_call_id=call_id)


def render(template, *messages, **fields):
    """`template` is a `ChatTemplate`, or its source."""
    chat = template if isinstance(template, ChatTemplate) else ChatTemplate(template)
    return chat.render({"messages": list(messages) or [user("hi")], **fields}).text


def prompter(source, tool_format="auto", **options):
    """All that the gateway does to a request, for a model that has only this template."""
    template = ChatTemplate(source, **options)
    files = SimpleNamespace(bos_token=None, adds_bos=None, end_tokens=(), end_token_ids=())
    return Prompter(files, template, tool_format)
