"""Rewrites a parsed template so that it consults its budget wherever it could run away.

Time can only pass without end in loops and calls, and memory can only pile up in variables,
containers and the buffers of macros and blocks. Other expressions are left to run at full speed.
"""

from typing import Any

from jinja2 import TemplateAssertionError, nodes
from jinja2.visitor import NodeTransformer

# Names of filters that no template can spell.
TICK, BOUND, HOLD = "budget tick", "budget bound", "budget hold"

_CANNOT_GROW = (nodes.Const, nodes.Name, nodes.Getattr, nodes.Getitem, nodes.Compare, nodes.Test)
_BUFFERING = (nodes.Macro, nodes.CallBlock, nodes.AssignBlock, nodes.FilterBlock, nodes.Block)


def add_checkpoints(tree: nodes.Template) -> nodes.Template:
    _Checkpoints().visit(tree, buffered=False)
    return tree


class _Checkpoints(NodeTransformer):
    def generic_visit(self, node: nodes.Node, *_: Any, **state: Any) -> nodes.Node:
        if isinstance(node, _BUFFERING) or (isinstance(node, nodes.For) and node.recursive):
            state = {"buffered": True}
        super().generic_visit(node, **state)
        match node:
            case nodes.For():
                tick = _through(TICK, nodes.Const(None, lineno=node.lineno))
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
                node.nodes = [_through(HOLD, piece) for piece in node.nodes]
            case nodes.NSRef() if node.attr.startswith("_"):
                raise TemplateAssertionError(
                    "a name in a namespace may not start with an underscore", node.lineno
                )
        return node


def _through(check: str, value: nodes.Expr) -> nodes.Expr:
    return nodes.Filter(value, check, [], [], None, None, lineno=value.lineno)


def _bounded(value: Any) -> Any:
    return value if isinstance(value, _CANNOT_GROW) else _through(BOUND, value)


def _held(value: nodes.Expr) -> nodes.Expr:
    return value if isinstance(value, nodes.Const) else _through(HOLD, value)
