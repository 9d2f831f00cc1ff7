"""A scripted model whose answer follows from its prompt, so that any replica can continue it.

The prompt names a story, and the model writes it, one character to a token. If the prompt ends
with a part of the story, it writes the rest.
"""

import json
import random
import re
from dataclasses import astuple, dataclass

from tests.support.replicas import HANG, Pause

_LETTERS = "abcdefghijklmnopqrstuvwxyz  .,"
_NAME = re.compile(r"story (\d+) (\d+) (\d+) (\d+) (\d+):(?:<\|im_end\|>\n.*?assistant\n)?", re.S)
_BURST = 6  # Tokens between two pauses.
TOOL = {
    "name": "note",
    "description": "Takes a note.",
    "parameters": {"type": "object", "properties": {"text": {"type": "string"}}},
}
TOOLS = [{"type": "function", "function": TOOL}]


@dataclass(frozen=True)
class Story:
    number: int = 0
    length: int = 40
    call: int = 0  # 1 if the words are the argument of a tool call.
    pause: int = 0  # Milliseconds.
    snag: int = 10**9  # The position at which a replica that `snags` hangs.

    @property
    def prompt(self):
        return "story {} {} {} {} {}:".format(*astuple(self))

    def words(self, teller="smol", top_k=None):
        """They differ between models and with `top_k`, so that a mix-up shows."""
        letters = random.Random(f"{self.number} {teller} {top_k}").choices(_LETTERS, k=self.length)
        return f"A{''.join(letters[2:])}Z"

    def text(self, teller="smol", top_k=None):
        words = self.words(teller, top_k)
        if not self.call:
            return words
        call = json.dumps({"name": TOOL["name"], "arguments": {"text": words}})
        return f"<tool_call>\n{call}\n</tool_call>"


def _conversation(request):
    contents = [message["content"] for message in request.json["messages"]]
    return contents[-1] if request.prefill is None else contents[-2] + request.prefill


def storyteller(teller="smol", snags=False):
    """The script for `replica.always`."""

    def steps(request):
        body = request.json
        prompt = body.get("text_input") or body.get("prompt") or _conversation(request)
        name = _NAME.search(prompt)
        story, told = Story(*map(int, name.groups())), prompt[name.end() :]
        text = story.text(teller, getattr(request, "options", body).get("top_k"))
        if not text.startswith(told):
            yield f"[The prompt strays from the story: {told!r}]"
        for position in range(len(told), len(text)):
            if snags and position == story.snag:
                yield HANG
            if story.pause and position % _BURST == 0:
                yield Pause(story.pause / 1000)
            yield text[position]

    return steps
