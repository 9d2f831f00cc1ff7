"""Fuzzes the parser of tool calls and reasoning, in every built-in format.

A failure prints the arguments of `check`. Keep them in tests/chat/syntax/test_sloppy_output.py.
"""

import sys

import atheris

with atheris.instrument_imports(include=["gateway.chat.syntax"]):
    from gateway.config.tool_formats import FORMATS
    from tests.chat.syntax.invariants import check, fragments

NAMES = list(FORMATS)


def read_one(data: bytes) -> None:
    """Four bytes choose the format, the request and two cuts. The others spell the text."""
    if len(data) < 4:
        return
    name, flags, cuts = NAMES[data[0] % len(NAMES)], data[1], list(data[2:4])
    pieces = fragments(name)
    text = "".join(
        chr(byte) if byte < 128 else pieces[byte % 128 % len(pieces)] for byte in data[4:]
    )
    options = {
        "tool_choice": ("auto", "auto", "named", "none")[flags & 3],
        "in_reasoning": bool(flags & 4),
        "reason": "length" if flags & 8 else "stop",
    }
    try:
        check(name, text, cuts, **options)
    except Exception as error:
        error.add_note(f"check({name!r}, {text!r}, {cuts}, **{options})")
        raise


if __name__ == "__main__":
    atheris.Setup(sys.argv, read_one)
    atheris.Fuzz()
