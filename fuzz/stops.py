"""Fuzzes the matcher of stop strings against a search that goes letter by letter."""

import sys

import atheris

from fuzz.inputs import cuttings

with atheris.instrument_imports(include=["gateway.chat.stops"]):
    from tests.chat.test_stops import letter_by_letter, run

# Few letters, so that stops overlap. Most mean something in a regular expression.
LETTERS = "ab^]\\-[&\n猫😀"
SEPARATOR = "/"


def read_one(data: bytes) -> None:
    """One byte has the switches, and two are cuts. The others spell the stops, then the text."""
    if len(data) < 4:
        return
    alphabet = LETTERS + SEPARATOR
    *given, text = "".join(alphabet[byte % len(alphabet)] for byte in data[3:]).split(SEPARATOR)
    if not (given := [stop for stop in given if stop]):
        return
    include, batched, split = bool(data[0] & 1), bool(data[0] & 2), data[0] >> 2 & 3
    stops, end_tokens = given[split:], given[:split]
    expected = letter_by_letter(text, stops, end_tokens, include)
    for chunks in cuttings(text, data[1:3]):
        got = run(chunks, stops, end_tokens, include, batched=batched)
        assert got == expected, (chunks, stops, end_tokens, include)


if __name__ == "__main__":
    atheris.Setup(sys.argv, read_one)
    atheris.Fuzz()
