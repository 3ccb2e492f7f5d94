"""Calls of relayq's ops in Relay, and walking Relay expressions without recursion."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tvm
from tvm import relay

from relayq.graph.sizes import is_open

PREFIX = "relayq."


def own_call(op: str, operands: Sequence[Any], **attributes: Any) -> Any:
    """Relay fixes the number of an op's arguments, so the operands travel as one tuple."""
    return call(op, [relay.Tuple(list(operands))], **attributes)


def call(op: str, arguments: Sequence[Any], **attributes: Any) -> Any:
    attrs = tvm.ir.make_node("DictAttrs", **attributes)
    return relay.Call(tvm.ir.Op.get(PREFIX + op), list(arguments), attrs)


def op_name(expression: Any) -> str:
    op = expression.op if isinstance(expression, relay.Call) else None
    return str(op.name) if isinstance(op, tvm.ir.Op) else ""


def own_op(expression: Any) -> str:
    """For a call of `relayq.conv`, "conv"; "" for anything that is not a call of relayq's."""
    name = op_name(expression)
    return name.removeprefix(PREFIX) if name.startswith(PREFIX) else ""


def attributes(attrs: Any) -> dict[str, str]:
    return {str(name): str(value) for name, value in attrs.items()}


def identity(expression: Any) -> int:
    """A key for an expression that something else keeps alive. Hashing the object costs a call into TVM."""
    return expression.handle.value


def post_order(
    roots: Sequence[Any], operands: Callable[[Any], Sequence[Any]]
) -> Iterator[tuple[Any, list[int]]]:
    """Each expression once, after its operands, with their identities."""
    seen: set[int] = set()
    stack: list[tuple[Any, list[int] | None]] = [(root, None) for root in reversed(roots)]
    while stack:
        expression, sources = stack.pop()
        if sources is not None:
            yield expression, sources
        elif identity(expression) not in seen:
            seen.add(identity(expression))
            children = list(operands(expression))
            stack.append((expression, [identity(child) for child in children]))
            stack.extend((child, None) for child in reversed(children))


def relay_shape(shape: Sequence[int]) -> list[Any]:
    return [relay.Any() if is_open(n) else n for n in shape]
