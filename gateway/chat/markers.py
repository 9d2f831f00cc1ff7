"""Finds the tokens with which a template marks turns."""

import re
from collections.abc import Iterable, Mapping

from gateway.chat.traits import Sampler, sample_text, shared_length

# Spellings that are nothing but control tokens: <|user|>, <｜User｜>, <turn|>, [INST], ]~b].
_CONTROL_TOKEN = re.compile(
    r"<[|｜][^\s<>|｜]+[|｜]?>|<\w+\|>|<</?[A-Z]+>>|\[/?[A-Z][A-Z_]{2,}\]"
    r"|[\[\]][a-z]?~!?[a-z]?[\[\]]|\]<\]\w+\[>\["
)
# These are also everyday markup, such as <think> and <tools>.
_TAG = re.compile(r"</?[A-Za-z][\w:]*>")


def find_markers(
    texts: Iterable[str], frames: Iterable[str], tokens: Mapping[str, bool], complete: bool
) -> frozenset[str]:
    """Pick the markers out of all that a template prints.

    `frames` is what it prints between turns. `tokens` tells of each known token whether it is
    special, and is `complete` if it comes from the vocabulary.
    """
    between = "\n".join(frames)
    printed = "\n".join([*texts, between])
    candidates = {token for token in tokens if token in printed}
    if not complete:
        candidates.update(_CONTROL_TOKEN.findall(printed), _TAG.findall(between))

    def is_marker(token: str) -> bool:
        if tokens.get(token):
            return True
        if _TAG.fullmatch(token):
            return token in between and "think" not in token
        # Vocabularies also add words and runs of white space.
        return bool(_CONTROL_TOKEN.fullmatch(token)) or (token in between and token[0] in "<[")

    return frozenset(token for token in candidates if len(token.strip()) > 1 and is_marker(token))


def turn_frames(sampler: Sampler) -> list[str]:
    """What surrounds the messages of a plain conversation, without any preamble."""
    first, *rest = re.split("|".join(map(sample_text, range(3))), sampler.prompt("uau"))
    return [*first.split()[:1], *rest]


def end_of_turn(sampler: Sampler, markers: frozenset[str]) -> str | None:
    """The marker that ends the assistant's turn, if there is one that never occurs inside it."""
    if not markers:
        return None
    find = re.compile("|".join(map(re.escape, sorted(markers, key=len, reverse=True)))).findall
    question, answer = sample_text(0), sample_text(1)
    history = sampler.prompt("uau")
    in_history = find(history.partition(answer)[2].partition(sample_text(2))[0])
    at_end = find(sampler.prompt("ua", False).partition(answer)[2])
    closing = [marker for marker in in_history if marker in at_end] if at_end else in_history[:1]

    opening = sampler.prompt("u").partition(question)[2]
    inside = set()
    for letters in ("ua", "ur", "uc"):
        turn, found, _ = sampler.prompt(letters, False).partition(question)[2].partition(answer)
        if found:
            shared = shared_length(opening, turn)
            inside.update(find(turn)[len(find(turn[:shared])) :])
    closing = [marker for marker in closing if marker not in inside]
    # Of several, the one that also closes the user's turn closes the turn and not just the text.
    shared_with_user = [marker for marker in find(opening) if marker in closing]
    return next(iter(shared_with_user or closing), None)
