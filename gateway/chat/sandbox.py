"""Jinja's immutable sandbox, set up as transformers does, with a budget of time and size."""

import functools
import json
import math
import re
import threading
from collections.abc import Callable
from datetime import datetime
from time import monotonic
from types import BuiltinMethodType, MethodType
from typing import Any, NoReturn

from jinja2 import Template, TemplateAssertionError, nodes, pass_context
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from gateway.core.concurrency import checkpoint
from gateway.core.large_json import join_in_steps
from gateway.core.memory import HEAVY
from gateway.core.parameters import Json

# Text passes through nested macros and lists on its way out, and is counted in each.
_WORKING_ROOM = 4
_ITEM_SIZE = 8
_MAX_INTEGER_BITS = 2**16
_LOOK_INTERVAL = 0.001
_USUAL_INDENT = 16
_CONTAINERS = (list, tuple, dict)


class OutOfTime(Exception):
    """The render has passed its deadline."""


class OutOfRoom(Exception):
    """The render has made, or is about to make, too much text."""


class Budget(threading.local):
    """The allowance of the render that this thread is running."""

    def __init__(self, max_size: int) -> None:
        self.max_size = max_size
        self.start(math.inf)

    def start(self, deadline: float) -> None:
        self.deadline = deadline
        self._next_look = 0.0
        self._held = 0
        self._longest = 0

    def tick(self, _context: object = None, _value: object = None) -> bool:
        if (now := monotonic()) > self._next_look:
            if now > self.deadline:
                raise OutOfTime
            checkpoint()
            self.deadline += monotonic() - now  # The loop's turn is not the template's time.
            self._next_look = min(now + _LOOK_INTERVAL, self.deadline)
        return True

    def reserve(self, size: int) -> None:
        """Account for text that is about to be made, or that may be held until the end."""
        if size > 0:
            self._held += size
            if size > self.max_size or self._held > _WORKING_ROOM * self.max_size:
                raise OutOfRoom

    def bound(self, _context: object, value: Any) -> Any:
        """Check a value that takes the place of another, and so may grow with every turn."""
        if isinstance(value, str | bytes):
            if len(value) > self.max_size:
                raise OutOfRoom
        elif isinstance(value, _CONTAINERS) and len(value) >= 2 * self._longest:
            # Weighing only at each doubling keeps a list that grows by one item linear.
            self._longest = len(value)
            self.weigh(value)
        return value

    def hold(self, _context: object, value: Any) -> Any:
        """Check a value that is put into a buffer or a container."""
        self.reserve(_ITEM_SIZE + len(value) if type(value) is str else self.weigh(value))
        return value

    def weigh(self, value: object) -> int:
        """About how long `value` would be if printed."""
        size = 0
        pending = [value]
        while pending:
            item = pending.pop()
            size += _ITEM_SIZE
            if isinstance(item, str | bytes):
                size += len(item)
            elif isinstance(item, _CONTAINERS):
                self.tick()
                pending += item
                if isinstance(item, dict):
                    pending += item.values()
            if size + _ITEM_SIZE * len(pending) > self.max_size:
                raise OutOfRoom
        return size

    def multiply(self, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            _require_small_integer(left.bit_length() + right.bit_length())
        else:
            repeated, times = (right, left) if isinstance(left, int) else (left, right)
            if isinstance(times, int) and isinstance(repeated, str | bytes):
                self.reserve(len(repeated) * times)
            elif isinstance(times, int) and isinstance(repeated, list | tuple):
                self.reserve(self.weigh(repeated) * times)
        return left * right

    def power(self, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            _require_small_integer((left.bit_length() - 1) * right)
        return left**right

    def modulo(self, left: Any, right: Any) -> Any:
        if isinstance(left, str):
            values = right if isinstance(right, tuple) else (right,)
            self.reserve(percent_growth(left, *values))
        return left % right


def _require_small_integer(bits: int) -> None:
    if bits > _MAX_INTEGER_BITS:
        raise OutOfRoom


# Each of these takes an operation's own arguments and gives the most characters it could add.


def _padding(_text: object, width: int = 0, *_: object, **options: Any) -> int:
    return int(options.get("length", width))


def _tabs(text: Any, tabsize: int = 8) -> int:
    return int(text.count("\t" if isinstance(text, str) else b"\t") * tabsize)


def _replacement(text: Any, old: Any, new: Any, count: int | None = None) -> int:
    if not isinstance(text, bytes):
        text, old, new = str(text), str(old), str(new)
    if len(new) <= len(old):
        return 0
    found: int = text.count(old)
    return (found if count is None or count < 0 else min(found, count)) * (len(new) - len(old))


def _translation(text: str, table: Any) -> int:
    values = table.values() if isinstance(table, dict) else table
    return len(text) * max((len(str(value)) for value in values), default=0)


def _separators(items: list[object], d: object = "", attribute: object = None) -> int:
    return len(items) * len(str(d))


def _indentation(text: object, width: int | str = 4, *_: object, **__: object) -> int:
    return (len(str(text).splitlines()) + 1) * (len(width) if isinstance(width, str) else width)


def _wrapping(
    text: str,
    width: int = 79,
    _break: bool = True,
    wrapstring: str | None = None,
    *_: object,
    **__: object,
) -> int:
    return (2 * len(text) // max(width, 1) + text.count("\n")) * len(wrapstring or "\n")


def _json_layout(
    value: object,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> int:
    width = len(indent) if isinstance(indent, str) else indent or 0
    width += sum(map(len, separators or ()))
    return width * len(str(value)) if width > _USUAL_INDENT else 0


def _batch_filling(_items: object, linecount: int, fill_with: object = None) -> int:
    return 0 if fill_with is None else linecount * (_ITEM_SIZE + len(str(fill_with)))


def _slicing(_items: object, slices: int, fill_with: object = None) -> int:
    return slices * (_ITEM_SIZE**2 + len(str(fill_with)))


def _rounding(_number: object, precision: int = 0, method: str = "common") -> int:
    _require_small_integer(abs(precision))
    return 0


def _formatting(specs: list[str], values: list[object]) -> int:
    widths = [int(number) for spec in specs for number in re.findall(r"\d+", spec)]
    if any("*" in spec or "{" in spec for spec in specs):
        # The width is itself one of the values.
        widths += [
            abs(int(text)) for text in map(str, values) if text.removeprefix("-").isdecimal()
        ]
    longest = max((len(str(value)) for value in values), default=0)
    return sum(widths) + max(len(specs) - len(values), 0) * longest


def percent_growth(pattern: object, /, *values: object, **named: object) -> int:
    """The most characters that formatting with `%` could add."""
    specs = re.findall(r"%(?:\([^)]*\))?([-#+ *.\d]*)[a-zA-Z]", str(pattern))
    return _formatting(specs, [*values, *named.values()])


def brace_growth(pattern: str, /, *values: object, **named: object) -> int:
    """The most characters that `str.format` could add."""
    specs = re.findall(r"\{[^{}:]*(:[^}]*)?\}", pattern)
    return _formatting(specs, [*values, *named.values()])


FILTER_GROWTH: dict[str, Callable[..., int]] = {
    "batch": _batch_filling,
    "center": _padding,
    "format": percent_growth,
    "indent": _indentation,
    "join": _separators,
    "replace": _replacement,
    "round": _rounding,
    "slice": _slicing,
    "tojson": _json_layout,
    "wordwrap": _wrapping,
}
METHOD_GROWTH: dict[str, Callable[..., int]] = {
    **dict.fromkeys(("center", "ljust", "rjust", "zfill", "to_bytes"), _padding),
    "expandtabs": _tabs,
    "join": lambda separator, items: len(separator) * len(items),
    "replace": _replacement,
    "translate": _translation,
}


_DICT_ATTRIBUTES = frozenset(dir(dict))
# What Jinja's sandbox would hand out unchanged, after checks that cost most of a render.
_HARMLESS: dict[type, frozenset[str]] = {
    dict: frozenset({"get", "items", "keys", "values"}),
    str: frozenset(name for name in dir(str) if not name.startswith(("_", "format"))),
    LoopContext: frozenset({"first", "last", "index", "index0", "length", "previtem", "nextitem"}),
}
# Names of filters that no template can spell.
_TICK, _BOUND, _HOLD = "budget tick", "budget bound", "budget hold"
_CANNOT_GROW = (nodes.Const, nodes.Name, nodes.Getattr, nodes.Getitem, nodes.Compare, nodes.Test)
_BUFFERING = (nodes.Macro, nodes.CallBlock, nodes.AssignBlock, nodes.FilterBlock, nodes.Block)


class Refusal(Exception):
    """The template called `raise_exception`."""


class Sandbox(ImmutableSandboxedEnvironment):
    """Compiles and runs templates, which come from model publishers and are not trusted."""

    intercepted_binops = frozenset({"*", "**", "%"})

    def __init__(self, max_size: int, clock: Callable[[], datetime]) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        self._budget = budget = Budget(max_size)
        self.binop_table.update({"*": budget.multiply, "**": budget.power, "%": budget.modulo})
        self.filters["tojson"] = _to_json
        for name, growth in FILTER_GROWTH.items():
            self.filters[name] = self._limited_filter(name, growth)
        for name, check in {_TICK: budget.tick, _BOUND: budget.bound, _HOLD: budget.hold}.items():
            # A filter that takes the context is never run at compile time.
            self.filters[name] = pass_context(functools.partial(check))
        del self.globals["lipsum"]
        self.globals.update(
            raise_exception=_raise_exception,
            strftime_now=lambda pattern: clock().strftime(pattern),
            namespace=_namespace,
            dict=_Dict(),
        )

    def load(self, tree: nodes.Template) -> Template:
        """Compile a tree from `parse`, which is changed in place."""
        _Checkpoints().visit(tree, buffered=False)
        tree.set_environment(self)
        return self.from_string(tree)

    def run(self, template: Template, variables: Json, deadline: float) -> str:
        """Raises `Refusal`, `OutOfTime`, `OutOfRoom`, or whatever the template trips over."""
        budget = self._budget
        budget.start(deadline)
        room = budget.max_size
        pieces = []
        # `Template.render` spends longer on copying variables than a short template runs.
        context = Context(self, self.globals | variables, None, template.blocks)
        for piece in template.root_render_func(context):
            if piece:
                room -= len(piece)
                if room < 0:
                    raise OutOfRoom
                pieces.append(piece)
        return "".join(pieces) if budget.max_size - room < HEAVY else join_in_steps(pieces)

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if attribute in _HARMLESS.get(kind, ()):
            return getattr(obj, attribute)
        if kind is Namespace and attribute[0] != "_":
            value = getattr(obj, attribute, self)
            if value is None or type(value) in (str, bool, int, list, dict):
                return value
        return super().getattr(obj, attribute)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._budget.tick()
        kind = type(function)
        if kind is not BuiltinMethodType and kind is not MethodType:
            return super().call(context, function, *args, **kwargs)
        kwargs.pop("_loop_vars", None)
        kwargs.pop("_block_vars", None)
        growth = METHOD_GROWTH.get(function.__name__)
        if growth is not None:
            if function.__name__ == "join":
                args = tuple(map(list, args))
            self._budget.reserve(growth(function.__self__, *args, **kwargs))
        if kind is BuiltinMethodType:
            return function(*args, **kwargs)
        return super().call(context, function, *args, **kwargs)

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        sandboxed = super().wrap_str_format(value)
        if sandboxed is None:
            return None

        def limited(*args: Any, **kwargs: Any) -> str:
            values = args[0].values() if value.__name__ == "format_map" else args
            self._budget.reserve(brace_growth(value.__self__, *values, **kwargs))
            return sandboxed(*args, **kwargs)

        return limited

    def _limited_filter(self, name: str, growth: Callable[..., int]) -> Callable[..., Any]:
        original: Callable[..., Any] = self.filters[name]
        # Some filters are given the environment or a context before their value.
        start = int(hasattr(original, "jinja_pass_arg"))

        @functools.wraps(original)
        def limited(*args: Any, **kwargs: Any) -> Any:
            if name == "join":
                args = (*args[:start], list(args[start]), *args[start + 1 :])
            self._budget.reserve(growth(*args[start:], **kwargs))
            return self._budget.bound(None, original(*args, **kwargs))

        return limited


class _Checkpoints(NodeTransformer):
    """Rewrites a parsed template so that it consults its budget wherever it could run away.

    Time can only pass without end in loops and calls, and memory can only pile up in variables,
    containers and the buffers of macros and blocks. Other expressions are left at full speed.
    """

    def generic_visit(self, node: nodes.Node, *_: Any, **state: Any) -> nodes.Node:
        if isinstance(node, _BUFFERING) or (isinstance(node, nodes.For) and node.recursive):
            state = {"buffered": True}
        super().generic_visit(node, **state)
        match node:
            case nodes.For():
                tick = _through(_TICK, nodes.Const(None, lineno=node.lineno))
                node.body.insert(0, nodes.ExprStmt(tick, lineno=node.lineno))
                if node.test is not None:
                    node.test = nodes.And(tick, node.test, lineno=node.lineno)
            case nodes.Assign():
                node.node = _bounded(node.node)
            case nodes.With():
                node.values = [_bounded(value) for value in node.values]
            case nodes.Call(node=nodes.Name(name=name)):
                check = _held if name in ("dict", "namespace") else _bounded
                node.args = [check(argument) for argument in node.args]
                for keyword in node.kwargs:
                    keyword.value = check(keyword.value)
            case nodes.List() | nodes.Tuple(ctx="load"):
                node.items = [_held(item) for item in node.items]
            case nodes.Pair():
                node.value = _held(node.value)
            case nodes.Output() if state["buffered"]:
                node.nodes = [_through(_HOLD, piece) for piece in node.nodes]
            case nodes.NSRef() if node.attr.startswith("_"):
                raise TemplateAssertionError(
                    "a name in a namespace may not start with an underscore", node.lineno
                )
        return node


def _through(check: str, value: nodes.Expr) -> nodes.Expr:
    return nodes.Filter(value, check, [], [], None, None, lineno=value.lineno)


def _bounded(value: Any) -> Any:
    return value if isinstance(value, _CANNOT_GROW) else _through(_BOUND, value)


def _held(value: nodes.Expr) -> nodes.Expr:
    return value if isinstance(value, nodes.Const) else _through(_HOLD, value)


class _GenerationTag(Extension):
    """`{% generation %}` marks the text to train on, and prints it as it is."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


class _Dict:
    """Makes dictionaries without putting the type itself within a template's reach."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Json:
        return dict(*args, **kwargs)

    def fromkeys(self, keys: Any, value: object = None) -> Json:
        return dict.fromkeys(keys, value)


def _namespace(*args: Any, **kwargs: Any) -> Namespace:
    values = dict(*args, **kwargs)
    if any(str(name).startswith("_") for name in values):
        raise SecurityError("a name in a namespace may not start with an underscore")
    return Namespace(values)


def _raise_exception(message: object) -> NoReturn:
    raise Refusal(message)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja's own, it keeps the order of keys and escapes nothing for HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
