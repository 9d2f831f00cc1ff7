"""What a template can and cannot print, learned by rendering small conversations through it."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from gateway.chat.messages import REASONING_KEYS, as_parts
from gateway.core.parameters import Json

CallIds = Literal["any", "nine_characters", "named"]
# Takes messages and whether to add the generation prompt. Gives "" if the template fails.
Render = Callable[[list[Json], bool], str]

_NAME = "sample_function"
_SHORT_ID, _LONG_ID = "a1b2c3d4e", "call_a1b2c3d4e5f6g7h8"
SAMPLE_TOOL: Json = {
    "type": "function",
    "function": {
        "name": _NAME,
        "description": "A sample.",
        "parameters": {
            "type": "object",
            "properties": {"key": {"type": "string", "description": "A key."}},
            "required": ["key"],
        },
    },
}
_BRACKETED = re.compile(r"\]<\]\w+\[>\[|<[^<>\s]+>|\[\w+\]")
_ROLES = {
    "s": "system",
    "d": "developer",
    "u": "user",
    "a": "assistant",
    "c": "assistant",
    "e": "assistant",
    "r": "assistant",
    "t": "tool",
    "x": "narrator",
}


def sample_text(index: int) -> str:
    """The text of a sample conversation's message, by its position."""
    return f"Sample{index}text"


def shared_length(one: str, other: str) -> int:
    """The length of the start that two texts have in common."""
    differences = (i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))


@dataclass(frozen=True, slots=True)
class Sampler:
    """Renders conversations that are written as one letter a message.

    The letters are the initials of the roles. `c` is an assistant's call, `e` one with text and
    reasoning, `r` an assistant's reasoned answer and `x` a role that no template knows.
    """

    render: Render
    parts: bool = False
    text_arguments: bool = False
    call_id: str = _SHORT_ID

    def prompt(self, letters: str, generation_prompt: bool = True) -> str:
        messages = [self._message(letter, index) for index, letter in enumerate(letters)]
        return self.render(messages, generation_prompt)

    def prints(self, *conversations: str) -> bool:
        """Whether each is accepted with none of its text left out."""
        return all(
            sample_text(index) in prompt
            for letters, prompt in zip(conversations, map(self.prompt, conversations), strict=True)
            for index, letter in enumerate(letters)
            if letter != "c"
        )

    def _message(self, letter: str, index: int) -> Json:
        text = "" if letter == "c" else sample_text(index)
        message: Json = {"role": _ROLES[letter], "content": as_parts(text) if self.parts else text}
        if letter in "ce":
            value = sample_text(index)
            arguments = f'{{"key": "{value}"}}' if self.text_arguments else {"key": value}
            function = {"name": _NAME, "arguments": arguments}
            message["tool_calls"] = [{"id": self.call_id, "type": "function", "function": function}]
        elif letter == "t":
            message["tool_call_id"] = self.call_id
        if letter in "re":
            message |= dict.fromkeys(REASONING_KEYS, "Hm.")
        return message


@dataclass(frozen=True, slots=True)
class TemplateTraits:
    """What a template prints. The defaults describe one that takes anything, unrepaired."""

    first_system: bool = True
    lone_system: bool = True  # With no other message.
    system_in_tool_loop: bool = True  # Where the last message is not the user's.
    several_systems: bool = True
    late_system: bool = True
    first_developer: bool = True
    second_developer: bool = True
    late_developer: bool = True
    repeated_user: bool = True
    repeated_assistant: bool = True
    user_after_tool: bool = True
    text_and_reasoning_in_call: bool = True
    # The roles that it prints, if it passes over all others in silence.
    only_roles: frozenset[str] | None = None
    needs_parts: bool = False
    text_arguments: bool = False
    call_ids: CallIds = "any"


def fitting_sampler(render: Render) -> Sampler:
    """One that writes content and arguments in the form that the template takes."""
    parts = not Sampler(render).prints("u") and Sampler(render, parts=True).prints("u")
    with_text = Sampler(render, parts, text_arguments=True)
    with_objects = Sampler(render, parts)
    return with_text if with_text.prompt("uct") and not with_objects.prompt("uct") else with_objects


def learn_traits(sampler: Sampler, source: str) -> TemplateTraits:
    """Render one small conversation for each trait, and see whether all of it is printed."""
    prints = sampler.prints
    if not prints("u", "uau"):
        return TemplateTraits()
    quoted = frozenset(re.findall(r"""(?<=["'])\w+(?=["'])""", source))
    drops_strangers = sampler.prompt("uaxu") and not prints("uaxu")
    return TemplateTraits(
        first_system=prints("su"),
        lone_system=prints("s"),
        system_in_tool_loop=prints("sua") or not prints("ua"),
        several_systems=prints("ssu"),
        late_system=prints("us", "usau", "uasu"),
        first_developer=prints("du"),
        second_developer=prints("sdu"),
        late_developer=prints("ud", "uadu", "duadu"),
        repeated_user=prints("uu"),
        repeated_assistant=prints("uaau"),
        user_after_tool=prints("uctu") or not prints("uct"),
        text_and_reasoning_in_call=bool(sampler.prompt("uet")) or not sampler.prompt("uct"),
        only_roles=quoted | {"user", "assistant", "system"} if drops_strangers else None,
        needs_parts=sampler.parts,
        text_arguments=sampler.text_arguments,
        call_ids=_call_ids(sampler),
    )


def _call_ids(sampler: Sampler) -> CallIds:
    short = sampler.prompt("uct")
    long = Sampler(sampler.render, sampler.parts, sampler.text_arguments, _LONG_ID).prompt("uct")
    if short and not long:
        return "nine_characters"
    call = long.partition(sample_text(0))[2].partition(sample_text(2))[0]
    prints_call = sample_text(1) in call and _LONG_ID in call
    return "named" if prints_call and _NAME not in call else "any"


def image_placeholder(render: Render) -> str | None:
    """A token that the template prints once for each image, and not otherwise."""
    text = as_parts(sample_text(0))
    without, one, two = (
        render([{"role": "user", "content": [{"type": "image"}] * count + text}], True)
        for count in range(3)
    )
    start = shared_length(one, two)
    added = two[start : start + len(two) - len(one)].strip()
    # Text with spaces is the list printed as Python prints it, or a note that images are not read.
    if not added or " " in added or sample_text(0) not in one:
        return None
    for token in (*_BRACKETED.findall(one), added):
        if (without.count(token), one.count(token), two.count(token)) == (0, 1, 2):
            return token
    return None
