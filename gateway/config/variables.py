"""Environment variables in values: `${NAME}`, `${NAME:-default}`, and `$$` for a dollar."""

import re
from collections.abc import Mapping

from gateway.config.faults import did_you_mean

_REFERENCE = re.compile(
    r"\$\$|\$\{(?:(?P<name>[A-Za-z_]\w*)(?::-(?P<default>(?:(?!\$\{)[^}])*))?\})?", re.ASCII
)
_WITHOUT_BRACES = re.compile(r"\$[A-Z_][A-Z0-9_]+")


def substitute(text: str, environment: Mapping[str, str]) -> tuple[str, list[str]]:
    """The text with its variables replaced, and a message for each that could not be."""
    if _WITHOUT_BRACES.fullmatch(text):
        # Taken as it stands, `key: $TEAM_KEY` would be a secret that anyone can guess.
        return text, ["a variable needs braces, as in ${NAME}; write $$ for a dollar sign"]
    problems = []

    def replace(reference: re.Match[str]) -> str:
        name, default = reference["name"], reference["default"]
        if reference[0] == "$$":
            return "$"
        if name is None:
            problems.append("expected ${NAME} or ${NAME:-default}; write $$ for a dollar sign")
        elif default is not None:
            return environment.get(name) or default
        elif name in environment:
            return environment[name]
        else:
            advice = did_you_mean(name, environment, cutoff=0.8)
            advice = advice or f"; set it, or give a default as in ${{{name}:-default}}"
            problems.append(f"the environment variable {name} is not set{advice}")
        return reference[0]

    return _REFERENCE.sub(replace, text), problems
