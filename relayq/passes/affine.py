"""Shorten the arithmetic of one layer by folding its scales, shifts and clamps together.

`quantize(relu(acc * s + bias + dequantize(residual)))` becomes two fused multiply-adds and a `narrow`.

Merging factors, or a multiply with its add, changes a result by a few units in the last place. It is done
unless the value decides something. Moving a shift past a factor or another shift errs by 2^-24 of that
shift, which may be far more than the result. It is done only where that is far below a step of rounding: on
the integer sums of a layer, and for codes and small shifts on the way to an 8-bit result. It is never done to
a value that is `fragile`.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from relayq.graph import build as b
from relayq.graph.node import Graph, Node
from relayq.passes.sensitivity import deciding, fragile

ZERO, ONE, INFINITY = (np.array(value, "float64") for value in (0, 1, np.inf))
# Constants of more elements are not folded, unless they are a single row.
MAX_FOLDED = 4096
# Moving a shift of this many steps errs by 2^-12 of one.
SMALL_SHIFT = 4096


@dataclass(frozen=True)
class Affine:
    """`clip(sum(term * factor) + shift, low, high)`, with constant arrays for all but the terms."""

    terms: tuple[tuple[Node, np.ndarray], ...]
    shift: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @staticmethod
    def of(node: Node) -> Affine:
        return Affine(((node, ONE),), ZERO, -INFINITY, INFINITY)

    @property
    def clamped(self) -> bool:
        return bool(np.isfinite(self.low).any() or np.isfinite(self.high).any())

    @property
    def is_of_codes(self) -> bool:
        return all(
            term.op == "cast" and term.inputs[0].dtype in (*b.INT8_TYPES, "int32") for term, _ in self.terms
        )

    @property
    def has_sums(self) -> bool:
        return any(term.op == "cast" and term.inputs[0].dtype == "int32" for term, _ in self.terms)

    @property
    def summable(self) -> bool:
        """Only terms of known size may be reordered: a mask of -1e38 would swallow its neighbours."""
        return self.is_of_codes and not self.clamped and bool(np.abs(self.shift).max() < 2**24)

    @property
    def arrays(self) -> list[np.ndarray]:
        return [*(factor for _, factor in self.terms), self.shift, self.low, self.high]

    def apply(self, op: str, c: np.ndarray) -> Affine | None:
        """None if it would overflow, or turn a row and a column of constants into a table."""
        if op == "add":
            result = Affine(self.terms, self.shift + c, self._bound(self.low + c), self._bound(self.high + c))
        elif op == "mul" and (not self.clamped or (c > 0).all()):
            terms = tuple((term, factor * c) for term, factor in self.terms)
            low, high = (self._bound(x * c) if self.clamped else x for x in (self.low, self.high))
            result = Affine(terms, self.shift * c if self.shift.any() else ZERO, low, high)
        elif op in ("max", "min"):
            pick = np.maximum if op == "max" else np.minimum
            result = replace(self, low=self._bound(pick(self.low, c)), high=self._bound(pick(self.high, c)))
        else:
            return None
        largest = max(x.size for x in (*self.arrays, c))
        in_range = all(np.abs(x).max() < 1e30 for x in (*result.arrays[:-2], c))
        return result if in_range and all(x.size <= largest for x in result.arrays) else None

    @staticmethod
    def _bound(limit: np.ndarray) -> np.ndarray:
        return np.asarray(limit.flat[0]) if np.isinf(limit).all() else limit

    def saturated(self, dtype: str) -> Affine:
        """Without the clamps that narrowing to `dtype` performs anyway."""
        limits = np.iinfo(dtype)
        low = -INFINITY if (self.low < limits.min + 0.5).all() else self.low
        return replace(self, low=low, high=INFINITY if (self.high > limits.max - 0.5).all() else self.high)

    def node(self) -> Node:
        total = b.const(self.shift, "float32") if self.shift.any() else None
        for term, factor in self.terms:
            product = term if (factor == 1).all() else b.mul(term, factor)
            total = b.add(product, total) if total else product
        assert total
        for pick, limit in ((b.maximum, self.low), (b.minimum, self.high)):
            if np.isfinite(limit).any():
                total = pick(total, limit)
        return total


def shorten(expression: Graph, decides: bool = False, is_fragile: bool = False) -> Graph:
    """Spell out quantize and dequantize, fold the constants, and contract each multiply with its add.

    The flags say how later layers use the result. `sensitivity` explains them.
    """

    def exact_values(graph: Graph) -> set[Node]:
        return deciding(graph, graph.outputs if decides else ())

    spelled = expression.rewrite(lambda _, node: _spell_out(node))
    exact = exact_values(spelled)
    gated = spelled.rewrite(lambda old, node: node if old in exact else _as_gate(node) or node)
    scaled = _scale_factors(gated, exact_values(gated))
    folded = _fold(scaled, exact_values(scaled), fragile(scaled, scaled.outputs if is_fragile else ()))
    exact = exact_values(folded)

    def contract(old: Node, node: Node) -> Node:
        if node.op == "add" and old not in exact:
            for product, other in ((0, 1), (1, 0)):
                if node.inputs[product].op == "mul" and folded.uses[old.inputs[product]] == 1:
                    return b.elementwise("fma", *node.inputs[product].inputs, node.inputs[other])
        return node

    return folded.rewrite(contract)


def _spell_out(node: Node) -> Node:
    if node.op not in ("quantize", "dequantize"):
        return node
    x, scale, zero = node.inputs
    if node.op == "dequantize":
        values = b.cast(x, "float32")
        return b.mul(b.add(values, -zero.value) if zero.is_const else b.sub(values, zero), scale)
    if node.attrs.get("imported"):
        steps = b.add(b.elementwise("round", b.div(x, scale)), zero)
    else:
        steps = b.add(
            b.mul(x, 1 / scale.value.astype("float64") if scale.is_const else b.div(1.0, scale)), zero
        )
    return b.narrow(b.minimum(b.maximum(steps, node.attrs["low"]), node.attrs["high"]), node.dtype)


def _as_gate(node: Node) -> Node | None:
    """`x * sigmoid(c x)` and `x * (1 + erf(c x))`, as a multiple of one op on a multiple of `x`."""
    for first, second in (node.inputs, node.inputs[::-1]) if node.op == "mul" else ():
        step, height, offset = _linear(second, "mul", "add")
        if step.op not in ("sigmoid", "erf") or (offset != (height if step.op == "erf" else 0)).any():
            continue
        (x, factor, _), (argument, slope, _) = _linear(first, "mul"), _linear(step.inputs[0], "mul")
        if x is argument and (np.abs(slope) > 1e-20).all():
            op, stretch, size = ("erf_gate", 1, 2) if step.op == "erf" else ("exp2_gate", -np.log2(np.e), 1)
            gate = b.elementwise(op, b.mul(x, slope * stretch))
            return b.mul(gate, size * height * factor / (slope * stretch))
    return None


def _scale_factors(expression: Graph, exact: set[Node]) -> Graph:
    """`(x * y) * c` is `(x * c) * y`, which saves a multiply if `x` has constants for `c` to fold into."""

    def rule(old: Node, node: Node) -> Node:
        if node.op != "mul" or not _is_foldable(node.inputs[1]) or old in exact:
            return node
        product, constant = node.inputs
        if product.op != "mul" or product.inputs[1].is_const or expression.uses[old.inputs[0]] > 1:
            return node
        for x, y in (product.inputs, product.inputs[::-1]):
            if x.op in ("add", "mul", "max", "min") and x.inputs[1].is_const and x not in shared:
                return b.mul(b.mul(x, constant), y)
        return node

    def visit(old: Node, node: Node) -> Node:
        result = rule(old, node)
        if expression.uses[old] > 1:
            shared.add(result)
        return result

    shared: set[Node] = set()
    return expression.rewrite(visit)


def _linear(node: Node, *ops: str) -> tuple[Node, np.ndarray, np.ndarray]:
    """`node` as `x * factor + shift`, looking through these ops with constants."""
    factor, shift = ONE, ZERO
    while node.op in ops and _is_foldable(node.inputs[1]):
        value = node.inputs[1].value.astype("float64")
        factor, shift = (factor * value, shift) if node.op == "mul" else (factor, shift + factor * value)
        node = node.inputs[0]
    return node, factor, shift


def _is_foldable(node: Node) -> bool:
    """Folding makes a copy, and each layer would store its own of a large one, such as an attention mask."""
    return node.is_const and node.size <= max((MAX_FOLDED, *node.shape[-1:]))


def _fold(expression: Graph, exact: set[Node], delicate: set[Node]) -> Graph:
    ends_in_codes = expression.outputs[0].op == "narrow"

    def may_extend(before: Affine, after: Affine, node: Node) -> bool:
        if node.op in ("max", "min"):
            return True
        if node in exact or (node in delicate and (before.shift.any() or before.clamped)):
            return False
        if not before.shift.any() or (after.is_of_codes and (ends_in_codes or after.has_sums)):
            return True
        return ends_in_codes and max(np.abs(before.shift).max(), np.abs(after.shift).max()) < SMALL_SHIFT

    forms: dict[Node, Affine] = {}
    for node in expression.nodes:
        inputs = [forms[source] for source in node.inputs]
        form = None
        if len(inputs) == 2 and _is_foldable(node.inputs[1]):
            constant = node.inputs[1].value.astype("float64")
            with np.errstate(all="ignore"):
                form = inputs[0].apply(node.op, constant)
                if not (form and may_extend(inputs[0], form, node)):
                    form = Affine.of(inputs[0].node()).apply(node.op, constant)
        elif node.op == "add" and node not in delicate and inputs[0].summable and inputs[1].summable:
            left, right = inputs
            form = replace(left, terms=left.terms + right.terms, shift=left.shift + right.shift)
        elif node.op == "narrow":
            inputs = [inputs[0].saturated(node.dtype)]
        if form is None:
            form = Affine.of(replace(node, inputs=tuple(each.node() for each in inputs)) if inputs else node)
        forms[node] = form if expression.uses[node] == 1 else Affine.of(form.node())
    return expression.with_outputs(forms[node].node() for node in expression.outputs)
