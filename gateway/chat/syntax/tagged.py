"""Reads arguments that each have their own tags, typed by the tool's schema, as one JSON object."""

import html
import json
import re
from dataclasses import dataclass

from gateway.chat.syntax.grammar import ENTITIES, TagGrammar
from gateway.chat.syntax.literals import Literals, as_json, escape
from gateway.chat.syntax.output import CallSink
from gateway.chat.syntax.scanner import SPACE, Found, Markers, Reading, Scanner, Write, exact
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


_MAX_DEPTH = 64
_MAX_CLOSERS = 4  # The closing tags in a row that are looked past.
_ENTITY = re.compile("|".join(ENTITIES))
_CONSTANTS = ("true", "false", "null", "True", "False", "None")
_LITERAL_START = Markers(
    container=[SPACE + exact(bracket) for bracket in "{["],
    scalar=[SPACE + exact(start) for start in (*_CONSTANTS, *"-0123456789")],
)


@dataclass(slots=True)
class _Quoted:
    """The markup that a value's own text has opened, as a text about calls does."""

    in_call: bool = False
    arguments: int = 0

    def note(self, kind: str) -> None:
        if kind in ("call_start", "call_end"):
            self.in_call = kind == "call_start"
        else:
            self.arguments = max(self.arguments + (1 if kind == "argument" else -1), 0)


class TaggedCall:
    """One call, from just after its name."""

    __slots__ = (
        "_grammar",
        "_keys",
        "_literals",
        "_name",
        "_open_key",
        "_scanner",
        "_schema",
        "_sink",
    )

    def __init__(
        self,
        scanner: Scanner,
        literals: Literals,
        grammar: TagGrammar,
        schema: Schema,
        sink: CallSink,
    ) -> None:
        self._scanner = scanner
        self._literals = literals
        self._grammar = grammar
        self._schema = schema
        self._sink = sink
        self._keys: set[str] = set()
        self._name = ""
        self._open_key = ""  # That of the value which is being read.

    def read(self, name: str, is_offered: bool) -> Reading[bool]:
        """Returns whether there was a call. `is_offered`: the request has a tool of this name."""
        self._name = name
        following = yield from self._scanner.peek(self._grammar.next)
        if following is None:
            return False
        if following.kind not in ("argument", "call_end") and not (
            is_offered and self._is_whole(following)
        ):
            return False
        self._sink.start(name)
        self._sink.write("{")
        following = yield from self._members(self._schema, self._keys, depth=0)
        if following and self._is_whole(following):
            self._sink.write("}")
            self._sink.complete()
        return True

    def _is_whole(self, following: Found) -> bool:
        if following.kind == "call_end":
            return True
        # The closing tag is missing. Either the model forgot it, or more arguments were to come.
        if following.kind == "end_of_text" and self._scanner.cut_short:
            return False
        return self._schema.is_satisfied_by(self._keys)

    def _members(self, schema: Schema, keys: set[str] | None, depth: int) -> Reading[Found | None]:
        """Read an object's members, or without `keys` a list's. Returns what follows them."""
        scanner, write = self._scanner, self._sink.write
        count = 0
        while (found := (yield from scanner.peek(self._grammar.next))) and found.kind == "argument":
            scanner.skip(len(found.text))
            write(", " if count else "")
            self._open_key = found.field("key")
            if keys is None:
                member = schema.item(count)
            else:
                key = _key(found, schema)
                keys.add(key)
                write(f'"{escape(key)}": ')
                member = schema.member(key)
            types = _stated_types(found) or member.types
            if found.closes_itself:
                write(typed("", types))
            elif not (yield from self._value(member, types, depth)):
                return None
            count += 1
        return found

    def _value(self, schema: Schema, types: frozenset[str], depth: int) -> Reading[bool]:
        scanner, grammar = self._scanner, self._grammar
        if grammar.nested and depth < _MAX_DEPTH:
            first = yield from scanner.peek(grammar.next)
            if first and first.kind == "argument":
                is_list = "array" in types and (
                    "object" not in types or first.field("key") == "item"
                )
                return (yield from self._nested(schema, is_list, depth + 1))
        if grammar.encoding == "json":
            return (yield from self._literal())
        if grammar.padding and (yield from scanner.sees([grammar.padding])):
            scanner.skip(len(grammar.padding))
        start = None if types == STRING else (yield from scanner.peek(_LITERAL_START))
        if "string" in types:
            return (yield from self._of_any_type(types) if start else self._string())
        if start and start.kind == "container" and types & CONTAINERS and grammar.encoding != "xml":
            return (yield from self._literal())
        return (yield from self._of_any_type(types))

    def _nested(self, schema: Schema, is_list: bool, depth: int) -> Reading[bool]:
        self._sink.write("[" if is_list else "{")
        following = yield from self._members(schema, None if is_list else set(), depth)
        if following is None or following.kind != "value_end":
            return False
        self._scanner.skip(len(following.text))
        self._sink.write("]" if is_list else "}")
        return True

    def _string(self) -> Reading[bool]:
        write = self._sink.write
        write('"')
        whole = yield from self._bare_text(lambda text: write(escape(text)))
        if whole:
            write('"')
        return whole

    def _literal(self) -> Reading[bool]:
        yield from self._scanner.spaces()
        if not (yield from self._literals.read(self._sink.write)):
            return False
        yield from self._scanner.take(self._grammar.value_end)
        return True

    def _of_any_type(self, types: frozenset[str]) -> Reading[bool]:
        """Only all of the text tells which type it has."""
        pieces: list[str] = []
        whole = yield from self._bare_text(pieces.append)
        text = "".join(pieces)
        self._sink.write(typed(text, types) if whole else f'"{escape(text)}')
        return whole

    def _bare_text(self, write: Write) -> Reading[bool]:
        scanner = self._scanner
        quote = _Quoted()
        while found := (yield from scanner.until(self._grammar.within_value, write)):
            if found.kind == "entity":
                write(html.unescape(scanner.skip(len(found.text))))
            elif found.kind == "call_end" and not self._names_this_call(found):
                write(scanner.skip(1))  # The same tag may yet be the end of the value.
            elif found.kind != "call_start" and (yield from self._ends_value(found, quote)):
                if found.kind == "value_end":
                    scanner.skip(len(found.text))
                return True
            else:
                quote.note(found.kind)
                write(scanner.skip(len(found.text)))
        return False

    def _names_this_call(self, tag: Found) -> bool:
        return "name" not in tag.fields or tag.field("name") == self._name

    def _is_new_argument(self, head: Found, quote: _Quoted) -> bool:
        key = _key(head, self._schema)
        return not quote.in_call and self._schema.declares(key) and key not in self._keys

    def _ends_value(self, found: Found, quote: _Quoted) -> Reading[bool]:
        """Nothing is escaped in a value, so a tag counts only where the call can go on from it."""
        if found.kind == "argument":
            return self._is_new_argument(found, quote)
        is_keyed = "key" in found.fields
        if is_keyed and found.field("key") != self._open_key:
            return False
        beyond = len(found.text)
        following = yield from self._scanner.peek(self._grammar.next, beyond)
        if found.kind == "value_end" and (is_keyed or not quote.arguments):
            return following is not None
        if following and following.kind == "argument":
            return self._is_new_argument(following, quote)
        # The tag may close a quoted call. It closes this one only if no prose follows the markup.
        for _ in range(_MAX_CLOSERS):
            if following and following.kind == "call_end":
                beyond += len(following.text)
                following = yield from self._scanner.peek(self._grammar.next, beyond)
        if following is None:
            return False
        return following.kind != "end_of_text" or not self._scanner.cut_short


def _key(head: Found, schema: Schema) -> str:
    """An argument's key. A tag cannot hold every character, so it may have entities."""
    key = head.field("key")
    if "&" not in key or schema.declares(key):
        return key
    return _ENTITY.sub(lambda entity: html.unescape(entity[0]), key)


def _stated_types(head: Found) -> frozenset[str] | None:
    """Some formats say of each value whether it is a string."""
    stated = head.fields.get("type") or head.fields.get("is_string")
    if stated is None:
        return None
    return STRING if stated in ("string", "true") else ANY_TYPE - STRING
