"""From the bytes of a YAML file to plain data, remembering the line of every key."""

import codecs
import re
import warnings
from dataclasses import dataclass, field

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.reader import ReaderError

from gateway.config.faults import ConfigError, Fault, KeyPath

_STANDARD_TAG = "tag:yaml.org,2002:"
_MAX_DEPTH = 64
# Aliases can make a small file stand for a vast one.
_MAX_VALUES = 100_000
_MAX_CHARACTERS = 32 * 2**20
_TOO_DEEP = f"nested more than {_MAX_DEPTH} deep, or an alias refers to itself"
# YAML reads these as letters. Text copied from a web page has them in place of spaces.
_ODD_SPACE = re.compile(r"[ -]*(?:[\w./-]+:? *)?([\xa0\u2000-\u200b\u202f\u3000\ufeff])")
_SURROGATE = re.compile(r"[\ud800-\udfff]")
# Switches to YAML 1.1, and text to YAML 1.2.
AMBIGUOUS_WORDS = ("yes", "no", "on", "off")


class Unquoted(str):
    """A scalar as written. The setting that it is for decides whether `1.10` is a number."""


@dataclass(slots=True)
class Document:
    """A YAML file's data, with the line of each key and the faults found in reading it."""

    data: object = None
    lines: dict[KeyPath, int] = field(default_factory=dict)
    faults: list[Fault] = field(default_factory=list)
    # Harmless within a text, so reported only along with other faults, which they may explain.
    suspects: list[Fault] = field(default_factory=list)

    def line_of(self, path: KeyPath) -> int | None:
        """The line of this key or, if the file lacks it, of the nearest one around it."""
        while path and path not in self.lines:
            path = path[:-1]
        return self.lines.get(path)


def decode(content: bytes) -> str:
    """Read UTF-8 or UTF-16, with or without a byte-order mark."""
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16")
    if content[:2].count(0) == 1:
        return content.decode("utf-16-be" if content[0] == 0 else "utf-16-le")
    return content.decode("utf-8-sig")


def read_document(content: bytes) -> Document:
    """Parse YAML. Raises `ConfigError` if that fails; lesser faults are in the document."""
    try:
        text = re.sub(r"\r\n?", "\n", decode(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise _fatal("not UTF-8 or UTF-16 text; save the file as UTF-8", line) from None
    builder = _Builder()
    builder.document.suspects = _odd_spaces(text)
    try:
        # Editors leave tabs on blank lines, where YAML refuses them.
        root = _compose(re.sub(r"(?m)^ *\t[ \t]*$", "", text))
    except ConfigError as error:
        raise ConfigError(builder.document.suspects + error.faults) from None
    if root is not None:
        builder.document.data = builder.build(root, (), 0)
    return builder.document


def _odd_spaces(text: str) -> list[Fault]:
    return [
        Fault((), f"U+{ord(found[1]):04X} is not a space to YAML; type a plain one", number)
        for number, line in enumerate(text.split("\n"), start=1)
        if not line.isascii() and (found := _ODD_SPACE.match(line[:200]))
    ]


def _fatal(message: str, line: int | None = None) -> ConfigError:
    return ConfigError([Fault((), message, line)])


def _compose(text: str) -> Node | None:
    try:
        # The parser's warnings, like its errors, quote the file.
        with warnings.catch_warnings(action="ignore"):
            root: Node | None = YAML(typ="safe", pure=True).compose(text)
    except MarkedYAMLError as error:
        raise _syntax_error(error, text.split("\n")) from None
    except ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise _fatal("a control character, which YAML does not allow", line) from None
    except RecursionError:
        raise _fatal(_TOO_DEEP) from None
    except (AssertionError, ValueError, OverflowError):
        raise _fatal("invalid YAML: a `%YAML` version or a `\\U` escape is out of range") from None
    return root


def _syntax_error(error: MarkedYAMLError, lines: list[str]) -> ConfigError:
    index = min(error.problem_mark.line, len(lines) - 1)
    line, column = lines[index], error.problem_mark.column
    if line[column : column + 1] == "\t":
        return _fatal("a tab, where YAML allows only spaces; replace it with spaces", index + 1)
    if "another document" in (error.problem or ""):
        return _fatal("a second YAML document starts here; remove the `---`", index + 1)
    if line.startswith("```"):
        return _fatal("a Markdown code fence; remove this line", index + 1)
    # Of what the parser quotes, keep YAML's own punctuation: the rest may be part of a secret.
    problem = re.sub(
        r"""('(?:[][{},:?@`%-]|<[a-z ]+>)')|['"].*""",
        lambda quoted: quoted[1] or "…",
        error.problem or "",
    )
    message = f"invalid YAML at column {column + 1}: {problem}"
    if error.context_mark is not None and error.context_mark.line != index:
        message += f", in what starts on line {error.context_mark.line + 1}"
    if line[max(column - 1, 0) : column + 1] == "${":
        message += '; inside [ ] or { }, put a variable in quotes: "${NAME}"'
    elif "mapping values" in problem:
        message += "; check the indentation, and quote a value that holds `: `"
    elif "alias" in problem or "cannot start" in problem:
        message += "; quote a value that starts with *, @, % or `"
    elif "<block" in problem:
        message += "; check the indentation"
    return _fatal(message, index + 1)


def _line(node: Node) -> int:
    return int(node.start_mark.line) + 1


def _kind(node: Node) -> str:
    return str(node.tag).removeprefix(_STANDARD_TAG)


class _Builder:
    """Expands aliases and merge keys, within bounds."""

    def __init__(self) -> None:
        self.document = Document()
        self._values = 0
        self._characters = 0

    def build(self, node: Node, path: KeyPath, depth: int) -> object:
        self._count(node, depth)
        if not str(node.tag).startswith(_STANDARD_TAG):
            message = "YAML tags are not supported; quote a value that starts with !"
            self.document.faults.append(Fault(path, message, _line(node)))
        if isinstance(node, MappingNode):
            mapping = {}
            for name, (key, value) in self._entries(node, path, depth).items():
                if path or not name.startswith("x-"):
                    self.document.lines[*path, name] = _line(key)
                    mapping[name] = self.build(value, (*path, name), depth + 1)
            return mapping
        if isinstance(node, SequenceNode):
            items = []
            for index, item in enumerate(node.value):
                self.document.lines[*path, index] = _line(item)
                items.append(self.build(item, (*path, index), depth + 1))
            return items
        if _kind(node) == "null":
            return None
        text = self._text(node, path)
        is_plain = isinstance(node, ScalarNode) and not node.style
        may_be_typed = _kind(node) != "str" or "$" in text or text.lower() in AMBIGUOUS_WORDS
        return Unquoted(text) if is_plain and may_be_typed else text

    def _text(self, node: Node, path: KeyPath) -> str:
        """JSON writes an emoji as two `\\u` escapes, which the parser leaves apart."""
        text: str = node.value
        if _SURROGATE.search(text):
            try:
                return text.encode("utf-16", "surrogatepass").decode("utf-16")
            except UnicodeDecodeError:
                message = "a `\\u` escape stands for half of a character"
                self.document.faults.append(Fault(path, message, _line(node)))
                return _SURROGATE.sub("?", text)
        return text

    def _entries(self, node: Node, path: KeyPath, depth: int) -> dict[str, tuple[Node, Node]]:
        own: dict[str, tuple[Node, Node]] = {}
        merged: dict[str, tuple[Node, Node]] = {}
        for key, value in node.value:
            self._count(key, depth)
            if not isinstance(key, ScalarNode):
                message = "expected a name before the colon; quote a value that starts with {"
                self.document.faults.append(Fault(path, message, _line(key)))
            elif _kind(key) == "merge":
                for source in value.value if isinstance(value, SequenceNode) else [value]:
                    merged = self._merged(source, path, depth + 1) | merged
            elif (name := self._text(key, path)) in own:
                message = f"duplicate key; it is first given on line {_line(own[name][0])}"
                self.document.faults.append(Fault((*path, name), message, _line(key)))
            else:
                own[name] = key, value
        return merged | own

    def _merged(self, source: Node, path: KeyPath, depth: int) -> dict[str, tuple[Node, Node]]:
        self._count(source, depth)
        if isinstance(source, MappingNode):
            return self._entries(source, path, depth)
        message = "expected `<<` to name a mapping, as in `<<: *shared`"
        self.document.faults.append(Fault(path, message, _line(source)))
        return {}

    def _count(self, node: Node, depth: int) -> None:
        if depth > _MAX_DEPTH:
            raise _fatal(_TOO_DEEP, _line(node))
        self._values += 1
        self._characters += len(node.value)
        if self._values > _MAX_VALUES or self._characters > _MAX_CHARACTERS:
            raise _fatal(
                f"with its aliases expanded, the file has over {_MAX_VALUES:,} keys and values "
                f"or {_MAX_CHARACTERS // 2**20} MB of text",
                _line(node),
            )
