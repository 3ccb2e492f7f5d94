"""The precautions that a kernel takes. It goes without one only where intervals prove that it may."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from relayq.graph.codec import storable
from relayq.graph.layer import Layer, Operand
from relayq.graph.node import Graph, Node
from relayq.passes import intervals
from relayq.passes.intervals import Interval

# Half of what int32 holds, which leaves room for the rounding that intervals ignore.
CONVERTIBLE = 2.0**30
# The coarse polynomials err by 2e-4 of their result. Of this many steps, that is a fifth of one.
LARGEST_SHIFT = 1024
_APPROXIMATED = ("exp", "sigmoid", "tanh", "erf", "exp2_gate", "erf_gate")
_EXTREMES = ("max", "min", "row_max", "row_min")


@storable
@dataclass(frozen=True)
class Care:
    keeps_nan: bool = False
    """A maximum or minimum may meet a NaN, which the plain instruction would drop."""
    clamps: bool = False
    """A value that is rounded to 8 bits may be too large to pass through int32."""
    precise: bool = False
    """The result is 8-bit, yet would show the error of the coarse polynomials."""
    refuses: bool = False
    """It checks for a NaN to be rounded, an index out of range and a division of integers by zero."""
    poisons: bool = False
    """On a GPU: its result is an output, which shows whether an earlier kernel refused."""


NO_CARE = Care()


def assign_care(graph: Graph) -> Graph:
    """Give each kernel the care that it needs."""
    known: dict[Node, Interval] = {}

    def of_tensor(node: Node) -> Interval:
        if node not in known:
            known[node] = Interval.of_values(node.value) if node.is_const else Interval.of_type(node.dtype)
        return known[node]

    def assign(old: Node, node: Node) -> Node:
        if node.op != "kernel":
            return node
        kernel = node.attrs["kernel"]
        layer: Layer = kernel.layer

        def read(operand: Operand) -> Interval:
            source = old.inputs[operand.source]
            is_in_table = source.is_const and operand in layer.operands
            return _of_constant(source, operand) if is_in_table else of_tensor(source)

        steps = intervals.of_program(layer, read)
        known[old] = intervals.union([steps[-1], read(layer.frame.fill)]) if layer.frame else steps[-1]
        indices = read(layer.indices) if layer.indices else None
        return node.with_attrs(kernel=replace(kernel, care=_care_for(layer, steps, indices)))

    return graph.rewrite(assign)


def _of_constant(constant: Node, operand: Operand) -> Interval:
    view = operand.view
    distinct = tuple(n if stride else 1 for n, stride in zip(view.shape, view.strides, strict=True))
    return Interval.of_values(replace(view, shape=distinct).read(constant.value))


def _care_for(layer: Layer, steps: Sequence[Interval], indices: Interval | None) -> Care:
    if layer.core and layer.core.op == "scan":  # Its state is measured and rounded at each step.
        return Care(keeps_nan=True, clamps=True, refuses=True)
    by_step = list(zip(layer.program, steps, strict=True))
    rounded = [steps[step.args[0]] for step in layer.program if step.op == "narrow"]
    divisors = [steps[step.args[1]] for step in layer.program if step.op == "idiv"]
    takes_extremes = bool(layer.core and layer.core.kind in _EXTREMES)
    extremes = [
        each for step, each in by_step if step.op in _EXTREMES or (step.op == "core" and takes_extremes)
    ]
    extent = layer.indexed_extent
    return Care(
        keeps_nan=any(each.nan for each in extremes),
        clamps=any(each.high > CONVERTIBLE for each in rounded),
        precise=layer.program[-1].op == "narrow" and _shows_approximation(layer, steps),
        refuses=(
            any(each.nan for each in rounded)
            or any(each.holds(0) for each in divisors)
            or (indices is not None and not indices.within(-extent, extent - 1))
        ),
    )


def _shows_approximation(layer: Layer, steps: Sequence[Interval]) -> bool:
    """A small relative error stays small unless most of the value is cancelled, or it decides something."""
    approximate: set[int] = set()
    shifted: set[int] = set()
    for number, step in enumerate(layer.program):
        args = set() if step.op == "load" else set(step.args)
        if step.op in ("round", "cast") and args & approximate:
            return True
        if step.op == "select" and step.args[0] in approximate:
            return True
        if step.op in ("div", "sqrt", "log", "exp") and step.args[-1] in shifted:
            return True
        if step.op in _APPROXIMATED or args & approximate:
            approximate.add(number)
        is_sum = step.op in ("add", "sub", "fma")
        if (is_sum and args & approximate) or (args & shifted and step.op != "row_sum"):
            shifted.add(number)
        if is_sum and args & approximate:
            addends = step.args[-1:] if step.op == "fma" else step.args
            loaded = [steps[i] for i in addends if layer.program[i].op == "load"]
            if any(each.size > LARGEST_SHIFT for each in loaded):
                return True
    return False
