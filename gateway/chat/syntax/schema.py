"""What a tool's JSON Schema says about a value that the model wrote without quotes."""

import json

from gateway.chat.syntax.literals import as_json, escape
from gateway.core.parameters import Json

STRING = frozenset({"string"})
CONTAINERS = frozenset({"object", "array"})
ANY_TYPE = STRING | CONTAINERS | {"number", "boolean", "null"}

# With the names that hand-written schemas use by mistake.
_TYPE_NAMES = {name: name for name in ANY_TYPE} | {
    "integer": "number",
    "int": "number",
    "float": "number",
    "str": "string",
    "bool": "boolean",
    "dict": "object",
    "list": "array",
}
_BY_FIRST_CHARACTER = {
    '"': "string",
    "{": "object",
    "[": "array",
    "t": "boolean",
    "f": "boolean",
    "n": "null",
}


class Schema:
    """A schema and all that it refers to. Clients send anything, so malformed parts are ignored."""

    __slots__ = ("_branches", "_root")

    def __init__(self, root: object, nodes: list[object] | None = None) -> None:
        self._root = root
        self._branches: list[Json] = []
        pending = [root] if nodes is None else nodes
        seen = set()
        while pending:
            node = pending.pop()
            if isinstance(node, dict) and id(node) not in seen:
                seen.add(id(node))
                self._branches.append(node)
                pending.append(self._follow(node.get("$ref")))
                for keyword in ("anyOf", "oneOf", "allOf"):
                    pending += _listed(node.get(keyword))

    def _follow(self, reference: object) -> object:
        if not isinstance(reference, str) or not reference.startswith("#"):
            return None
        node = self._root
        for step in reference.split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            node = node.get(key) if isinstance(node, dict) else None
        return node

    @property
    def types(self) -> frozenset[str]:
        types = set()
        for branch in self._branches:
            named = [name for name in _listed(branch.get("type")) if isinstance(name, str)]
            values = [branch["const"]] if "const" in branch else _listed(branch.get("enum"))
            if named:
                types |= {_TYPE_NAMES[name] for name in named if name in _TYPE_NAMES}
            else:
                types |= {_type_of(json.dumps(value)) for value in values}
            if branch.get("nullable") is True:
                types.add("null")
        return frozenset(types) or ANY_TYPE

    def declares(self, key: str) -> bool:
        return any(key in _mapping(branch.get("properties")) for branch in self._branches)

    def is_satisfied_by(self, keys: set[str]) -> bool:
        """Whether no required property is missing from `keys`."""
        required = (key for branch in self._branches for key in _listed(branch.get("required")))
        return all(key in keys for key in required if isinstance(key, str))

    def member(self, key: str) -> "Schema":
        nodes = [
            _mapping(branch.get("properties")).get(key, branch.get("additionalProperties"))
            for branch in self._branches
        ]
        return Schema(self._root, nodes)

    def item(self, index: int) -> "Schema":
        nodes = []
        for branch in self._branches:
            items = branch.get("items")
            # Older drafts give a tuple's schemas as `items`.
            by_position = items if isinstance(items, list) else _listed(branch.get("prefixItems"))
            nodes.append(by_position[index] if index < len(by_position) else items)
        return Schema(self._root, nodes)


def typed(text: str, types: frozenset[str]) -> str:
    """The JSON for a bare value: a literal if it reads as one that fits, else a string."""
    literal = as_json(text)
    if "string" in types:
        if literal and _type_of(literal) in types - STRING:
            return literal
    elif literal:
        quoted = as_json(json.loads(literal)) if _type_of(literal) == "string" else None
        return quoted if quoted and _type_of(quoted) in types else literal
    elif not text.strip():
        for name, empty in (("array", "[]"), ("object", "{}"), ("null", "null")):
            if name in types:
                return empty
    return f'"{escape(text)}"'


def _type_of(literal: str) -> str:
    return _BY_FIRST_CHARACTER.get(literal[0], "number")


def _listed(value: object) -> list[object]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _mapping(value: object) -> Json:
    return value if isinstance(value, dict) else {}
