"""Bring the layers of a host's branches and functions into the graph, where that is safe and worth it."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from relayq.graph import Node, routines
from relayq.graph import build as b
from relayq.graph.node import post_order
from relayq.hosts.lifting import MOVABLE_TYPES, Value, flatten, map_value


def inlined_call(result: Value, operands: Value) -> Value | None:
    """`result` is that of a function's body. None leaves the call to TVM."""
    body = _body(result, operands)
    is_plain = all(node.attrs["call"].plain for node in body if node.op == "opaque")
    return _nested(result, body) if is_plain and any(node.info for node in body) else None


def inlined_branch(arms: tuple[Value, Value], operands: Value, as_float: Callable[[], Node]) -> Value | None:
    """`as_float` gives the condition.

    TVM's own ops would run whichever arm is taken, so an arm may have none.
    """
    body = _body(arms, operands)
    first, second = (list(flatten(arm)) for arm in arms)
    are_alike = all(
        x.type and x.type == y.type and x.dtype in MOVABLE_TYPES for x, y in zip(first, second, strict=True)
    )
    if not (are_alike and any(node.info for node in body)) or any(node.op == "opaque" for node in body):
        return None
    (positive, otherwise), condition = _nested(arms, body), b.reshape(as_float(), (1,))
    others = flatten(otherwise)
    return map_value(lambda x: routines.branch(condition, x, next(others)), positive)


def are_fixed(operands: Value) -> bool:
    """What a body needs of open sizes would be asked of every call, so such a body is left to TVM."""
    return all(node.type and not node.is_open for node in flatten(operands))


def _body(results: Value, operands: Value) -> list[Node]:
    """A rule may reach past an operand, as when two transposes cancel."""
    given = set(post_order(flatten(operands)))
    return [node for node in post_order(flatten(results), stop=given.__contains__) if node not in given]


def _nested(results: Value, body: Iterable[Node]) -> Value:
    copies: dict[Node, Node] = {}
    for node in body:
        copy = node.with_inputs(copies.get(source, source) for source in node.inputs)
        copies[node] = copy.with_attrs(info=replace(node.info, nested=True)) if node.info else copy
    return map_value(lambda node: copies.get(node, node), results)
