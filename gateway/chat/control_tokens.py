"""Finds the tokens with which a template marks turns, and keeps clients from typing them."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

import orjson

from gateway.chat.traits import Sampler, sample_text, shared_length
from gateway.core.concurrency import checkpoint
from gateway.core.errors import InvalidRequest
from gateway.core.large_json import join_in_steps
from gateway.core.parameters import Json

# Spellings that are nothing but control tokens: <|user|>, <｜User｜>, <turn|>, [INST], ]~b].
_CONTROL_TOKEN = re.compile(
    r"<[|｜][^\s<>|｜]+[|｜]?>|<\w+\|>|<</?[A-Z]+>>|\[/?[A-Z][A-Z_]{2,}\]"
    r"|[\[\]][a-z]?~!?[a-z]?[\[\]]|\]<\]\w+\[>\["
)
# These are also everyday markup, such as <think> and <tools>.
_TAG = re.compile(r"</?[A-Za-z][\w:]*>")
_STEP = 2**18  # Characters that are escaped at a time.
_ZERO_WIDTH_SPACE = "\u200b"
# Their text is the operator's or the model's own.
_TRUSTED_ROLES = ("system", "developer", "assistant")


class Vocabulary(Protocol):
    """What a template needs of the model's tokenizer."""

    added_tokens: dict[str, bool]  # With whether each is special.

    def token_id(self, token: str) -> int | None: ...

    def encode(self, text: str) -> list[int]: ...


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
    # Calls may follow the text. Unless a new turn begins for them, what closes the text is inside.
    before_call = sampler.prompt("ue", False).split(answer)[1:-1][:1]
    between = set(find("".join(before_call)))
    if between.isdisjoint(set(find(opening)) - set(closing)):
        inside |= between
    closing = [marker for marker in closing if marker not in inside]
    # Of several, the one that also closes the user's turn closes the turn and not just the text.
    shared_with_user = [marker for marker in find(opening) if marker in closing]
    return next(iter(shared_with_user or closing), None)


class MarkerGuard:
    """Breaks up, or refuses, the markers in text that comes from users and tools."""

    def __init__(self, markers: frozenset[str], reject: bool, tokenizer: Vocabulary | None) -> None:
        self._reject = reject
        self._markers = sorted(markers, key=lambda marker: (-len(marker), marker))
        self._initials = tuple({marker[0] for marker in markers})
        self._in_json = [orjson.dumps(marker)[1:-1] for marker in markers]
        self._reach = max(map(len, markers), default=1) - 1
        self._wedge = _ZERO_WIDTH_SPACE
        if tokenizer and any(
            tokenizer.token_id(marker) in tokenizer.encode(self._broken(marker))
            for marker in markers
        ):
            # This tokenizer removes invisible characters before it looks for its tokens.
            self._wedge = "\\"

    def apply(self, messages: list[Json]) -> None:
        """`messages` are normalised copies, and are changed in place."""
        # Templates may trim neighbouring texts and print them with nothing in between.
        before = ""
        for index, message in enumerate(messages):
            role = message["role"]
            if role in _TRUSTED_ROLES:
                before = ""
                continue
            if role != "user":
                message["role"] = self._escaped(role, index)
            content = message["content"]
            if isinstance(content, str):
                message["content"], before = self._following(before, content, index)
            else:
                for part in content:
                    if "text" in part:
                        part["text"], before = self._following(before, part["text"], index)
            if len(message) > 2:
                for key in message.keys() - {"role", "content"}:
                    message[key] = self._nested(message[key], index)

    def definitions(self, value: Any, field: str) -> Any:
        """A safe copy of `tools` or `documents`, or the value itself if it holds no marker."""
        # An agent sends pages of them, and searching them as one text is far quicker than a walk.
        encoded = orjson.dumps(value)
        if any(marker in encoded for marker in self._in_json):
            return self._nested(value, field)
        return value

    def _following(self, before: str, text: str, index: int) -> tuple[str, str]:
        """Returns the safe text, and the end that the next text must not complete a marker of."""
        text = self._escaped(text, index)
        if before:
            seam = before + text.lstrip()[: self._reach]
            for marker in self._markers:
                if marker in seam:
                    self._refuse_if_asked(marker, index)
                    text = self._wedge + text
                    break
        return text, (before + text.strip()[-self._reach :])[-self._reach :]

    def _escaped(self, text: str, place: int | str) -> str:
        for initial in self._initials:
            if initial in text:
                break
        else:
            return text
        if len(text) > _STEP:
            # That leaves for the whole text only the markers that lay across a cut.
            parts = (text[start : start + _STEP] for start in range(0, len(text), _STEP))
            text = join_in_steps([self._escaped(part, place) for part in parts])
        for marker in self._markers:
            checkpoint()
            # Once is not enough for a marker that overlaps itself.
            while marker in text:
                self._refuse_if_asked(marker, place)
                text = text.replace(marker, self._broken(marker))
        return text

    def _nested(self, value: Any, place: int | str) -> Any:
        if isinstance(value, str):
            return self._escaped(value, place)
        if isinstance(value, list):
            return [self._nested(item, place) for item in value]
        if isinstance(value, dict):
            return {self._nested(k, place): self._nested(v, place) for k, v in value.items()}
        return value

    def _broken(self, marker: str) -> str:
        return marker[0] + self._wedge + marker[1:]

    def _refuse_if_asked(self, marker: str, place: int | str) -> None:
        """`place` is a message's index, or a field's name."""
        if self._reject:
            param = f"messages[{place}]" if isinstance(place, int) else place
            raise InvalidRequest(
                f"{param} contains {marker}, which this model uses as a control token "
                "(control_tokens: reject).",
                param=param,
            )
