"""What one render may spend, and what the operations that expand their input would cost."""

import math
import re
import threading
from collections.abc import Callable
from time import monotonic
from typing import Any

from gateway.core.concurrency import checkpoint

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
