"""Fill-in-the-middle: the prompt that asks a code model for the text between two others.

The layout is found from the model's added tokens, so it needs no setting.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from gateway.models.tokenizer import Tokenizer

_ZERO_WIDTH_SPACE = "\u200b"
# Models spell the same names in many ways, such as <fim_prefix>, <|fim_prefix|> and <fim-prefix>,
# so a layout has only the letters of each token. Where families use the same letters in another
# order, the row begins with a token that the model must have in exactly that spelling.
_LAYOUTS = (
    ("[SUFFIX]", "{suffix}{AFTER}{prefix}{BEFORE}"),  # Codestral
    ("<[fim-suffix]>", "{fimsuffix}{AFTER}{fimprefix}{BEFORE}{fimmiddle}"),  # Seed-Coder
    ("▁<PRE>", "{pre} {BEFORE}{suf}{AFTER}{mid}"),  # Code Llama
    ("", "{fimprefix}{BEFORE}{fimsuffix}{AFTER}{fimmiddle}"),  # Qwen, StarCoder, Granite, Gemma
    ("", "{fimbegin}{BEFORE}{fimhole}{AFTER}{fimend}"),  # DeepSeek
    ("", "{codeprefix}{BEFORE}{codesuffix}{AFTER}{codemiddle}"),  # GLM
    ("", "{prefix}{BEFORE}{suffix}{AFTER}{middle}"),
    ("", "{pre}{BEFORE}{suf}{AFTER}{mid}"),
)
# After one of these, the model has finished the middle and begins another file.
_ENDS = ("eot", "endoftext", "fimpad", "filesep", "fileseparator", "filename", "reponame")


@dataclass(frozen=True, slots=True)
class Infill:
    """One model's way to ask for a middle."""

    layout: str  # With `{BEFORE}`, `{AFTER}`, and a field for each of `markers`.
    markers: dict[str, str]
    end_tokens: tuple[str, ...]
    end_token_ids: tuple[int, ...]

    def prompt(self, before: str, after: str) -> str:
        """A marker that is typed in the code is broken, so that it stays text."""
        for marker in self.markers.values():
            marker = marker.lstrip(" ▁")
            broken = marker[0] + _ZERO_WIDTH_SPACE + marker[1:]
            before, after = before.replace(marker, broken), after.replace(marker, broken)
        return self.layout.format(BEFORE=before, AFTER=after, **self.markers)


def find_infill(added: Mapping[str, int | None], tokenizer: Tokenizer | None) -> Infill | None:
    """The layout for a model with these added tokens and ids. None if it has no such tokens."""
    by_name = {re.sub("[^a-z0-9]", "", token.lower()): token for token in added}
    for needed, layout in _LAYOUTS:
        names = re.findall(r"{([a-z]+)}", layout)
        if (needed and needed not in added) or not all(name in by_name for name in names):
            continue
        markers = {name: _spelling(by_name[name], tokenizer) for name in names}
        # SentencePiece puts a space of its own before a text.
        markers[names[0]] = markers[names[0]].lstrip(" ")
        ends = [by_name[name] for name in (*names, *_ENDS) if name in by_name]
        ids = tuple(number for token in ends if (number := added[token]) is not None)
        return Infill(layout, markers, tuple(re.sub("^▁", " ", token) for token in ends), ids)
    return None


def _spelling(token: str, tokenizer: Tokenizer | None) -> str:
    """The text that gives a token. Its `▁` is a space, unless the tokenizer wants it spelt out."""
    if not token.startswith("▁"):
        return token
    spaced = " " + token[1:]
    is_found = tokenizer is None or tokenizer.token_id(token) in tokenizer.encode("a" + spaced)
    return spaced if is_found else token
