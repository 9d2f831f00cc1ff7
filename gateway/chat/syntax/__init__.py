"""How a model writes tool calls and reasoning, and how to read them back.

At load, `detect` questions the chat template and picks from the tables in `reasoning` and
`config.known_formats`; `grammar` compiles the choice into `markers`. For each request, `plan`
decides what to render (with `prompting`) and what to ask of guided decoding (`guided`).

For each answer, `parser` reads the text from top to bottom, as if all of it were there: its readers
(`calls`, `tagged`, `literals`) are generators that pause in the `scanner` until the text decides
their next step. That is why the cuts in a stream never matter. They write events to `output`.
"""

from gateway.chat.syntax.detect import detect_syntax
from gateway.chat.syntax.plan import Plan, Syntax

__all__ = ["Plan", "Syntax", "detect_syntax"]
