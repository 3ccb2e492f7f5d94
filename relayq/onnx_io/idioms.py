"""Find softmax, layer norm and common activations among primitives: runtimes fuse only ONNX's own."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from relayq.graph import Node
from relayq.passes.attention import is_exponentials


class Idiom(NamedTuple):
    """An ONNX op of one tensor, times a factor."""

    op: str
    x: Node
    attrs: dict[str, Any]
    factor: float = 1


def _scalar(node: Node) -> float | None:
    return float(node.value.item()) if node.is_const and node.size == 1 else None


def _undo(node: Node | None, op: str, constant: float) -> Node | None:
    """The other operand, if the node is this op with about this constant."""
    if node is None or node.op != op or (value := _scalar(node.inputs[1])) is None:
        return None
    return node.inputs[0] if math.isclose(value, constant, rel_tol=1e-5) else None


def _row_total(node: Node | None, kind: str = "sum") -> Node | None:
    is_total = (
        node and node.op == "reduce" and (node.attrs["kind"], node.attrs["axes"]) == (kind, (node.rank - 1,))
    )
    return node.inputs[0] if node and is_total else None


def _row_mean(node: Node, width: int) -> Node | None:
    return _row_total(_undo(node, "mul", 1 / width) or _undo(node, "div", width))


def _quotient(node: Node) -> tuple[Node, Node] | None:
    """Its two parts, if the node is `x / y` or `x * (1 / y)`."""
    if node.op == "mul" and node.inputs[1].op == "div" and _scalar(node.inputs[1].inputs[0]) == 1:
        return node.inputs[0], node.inputs[1].inputs[1]
    return (node.inputs[0], node.inputs[1]) if node.op == "div" else None


def _softmax(node: Node) -> Idiom | None:
    e, total = _quotient(node) or (None, None)
    if e is None or e.op != "exp" or not is_exponentials(e) or _row_total(total) is not e:
        return None
    x, largest = e.inputs[0].inputs
    return Idiom("Softmax", x, {"axis": -1}) if _row_total(largest, "max") is x else None


def _layer_norm(node: Node) -> Idiom | None:
    """Without its scale and shift."""
    centred, root = _quotient(node) or (None, None)
    if (
        centred is None
        or root is None
        or (centred.op, root.op) != ("sub", "sqrt")
        or root.inputs[0].op != "add"
    ):
        return None
    (x, mean), (variance, epsilon), width = centred.inputs, root.inputs[0].inputs, node.shape[-1]
    squares = _row_mean(variance, width)
    if (
        _row_mean(mean, width) is not x
        or not squares
        or (squares.op, squares.inputs) != ("mul", (centred, centred))
    ):
        return None
    return None if _scalar(epsilon) is None else Idiom("LayerNormalization", x, {"epsilon": _scalar(epsilon)})


def _hard_sigmoid(node: Node) -> Idiom | None:
    scaled = _undo(_undo(_undo(node, "min", 1), "max", 0), "add", 0.5)
    if scaled is None or scaled.op != "mul" or (slope := _scalar(scaled.inputs[1])) is None:
        return None
    return Idiom("HardSigmoid", scaled.inputs[0], {"alpha": slope})


def _hard_swish(node: Node) -> Idiom | None:
    gate = _hard_sigmoid(node.inputs[1]) if node.op == "mul" else None
    is_swish = gate and gate.x is node.inputs[0] and math.isclose(gate.attrs["alpha"], 1 / 6, rel_tol=1e-5)
    return Idiom("HardSwish", node.inputs[0], {}) if is_swish else None


def _gelu(node: Node) -> Idiom | None:
    """`x * (erf(x / sqrt(2)) + 1) / 2`, with the half inside the second factor or left for later."""
    if node.op != "mul":
        return None
    x, gate = node.inputs
    halved = _undo(_undo(gate, "add", 0.5), "mul", 0.5) or _undo(_undo(gate, "mul", 0.5), "add", 1)
    for step, factor in ((_undo(gate, "add", 1), 2), (halved, 1)):
        if step and step.op == "erf" and _undo(step.inputs[0], "mul", math.sqrt(0.5)) is x:
            return Idiom("Gelu", x, {}, factor)
    return None


_IDIOMS: tuple[Callable[[Node], Idiom | None], ...] = (
    _softmax,
    _layer_norm,
    _hard_sigmoid,
    _hard_swish,
    _gelu,
)


def idiom_ending_in(node: Node) -> Idiom | None:
    return next(filter(None, (match(node) for match in _IDIOMS)), None)
