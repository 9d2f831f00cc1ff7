"""How a model writes tool calls and reasoning, and how to read them back.

At load, `probe` has the chat template write known turns. From those, `derive` proposes formats,
beside the tables in `reasoning` and `config.tool_formats`. `detect` takes the first that reads
other turns back, and `grammar` compiles it into markers.

For each request, `plan` decides what to render (with `prompting`), `turn` how the answer begins,
and `guided` what to ask of guided decoding.

For each answer, `parser` reads the text from top to bottom, as if all of it were there: its readers
(`calls`, `tagged`, `literals`) are generators that pause in the `scanner` until the text decides
their next step. That is why the cuts in a stream never matter. They write events to `output`.
"""

from gateway.chat.syntax.detect import detect_syntax
from gateway.chat.syntax.plan import Plan, Syntax

__all__ = ["Plan", "Syntax", "detect_syntax"]
