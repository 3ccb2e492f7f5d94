"""The precautions that a kernel takes. It goes without one only where intervals prove that it may."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass, replace

from relayq.graph.codec import storable
from relayq.graph.layer import Layer, Operand
from relayq.graph.node import Graph, Node
from relayq.graph.sizes import bounds, sizes_in
from relayq.kernels.gates import arms_of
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

    @staticmethod
    def for_all(cares: Iterable["Care"]) -> "Care":
        return Care(*map(any, zip(*map(astuple, cares), strict=True)))


NO_CARE = Care()


def assign_care(graph: Graph) -> Graph:
    """Give each kernel the care that it needs."""
    known: dict[Node, Interval] = {}
    screens = {node: dict(_screened(node)) for node in graph.nodes if node.op == "kernel"}
    screened = {source: finite for each in screens.values() for source, finite in each.items()}
    if any(map(arms_of, graph.nodes)):  # The kernel that would refuse may not run.
        screened = {}

    def of_tensor(node: Node) -> Interval:
        if node not in known:
            known[node] = Interval.of_values(node.value) if node.is_const else Interval.of_type(node.dtype)
        return known[node]

    def assign(old: Node, node: Node) -> Node:
        if node.op != "kernel":
            return node
        kernel = node.attrs["kernel"]
        layer: Layer = kernel.layer
        if kernel.loop:  # A recurrence's state is measured and rounded at each step.
            return node.with_attrs(
                kernel=replace(kernel, care=Care(keeps_nan=True, clamps=True, refuses=True))
            )

        def read(operand: Operand) -> Interval:
            source = old.inputs[operand.source]
            is_in_table = (
                source.is_const
                and operand in layer.operands
                and not any(sizes_in(operand.view.without_repeats()))
            )
            found = (
                Interval.of_values(operand.view.without_repeats().read(source.value))
                if is_in_table
                else of_tensor(source)
            )
            if source in screened and source not in screens[old]:  # Otherwise the whole call fails anyway.
                found = replace(found, nan=False, infinite=found.infinite and not screened[source])
            return found

        steps = intervals.of_program(layer, read)
        known[old] = intervals.union([steps[-1], read(layer.border.fill)]) if layer.border else steps[-1]
        indices = read(layer.indices) if layer.indices else None
        return node.with_attrs(kernel=replace(kernel, care=_care_for(layer, steps, indices)))

    return graph.rewrite(assign)


def _screened(node: Node) -> Iterator[tuple[Node, bool]]:
    """The tensors of which a kernel refuses any NaN, each with whether it refuses any infinity too.

    It does if its scale is measured from the values that it rounds: infinity over infinity is NaN.
    """
    layer: Layer = node.attrs["kernel"].layer
    if layer.core or not layer.program or layer.program[-1].op != "narrow":
        return
    ops = {step.op for step in layer.program}
    if ops <= {"load", "add", "sub", "mul", "fma", "div", "max", "min", "narrow"}:
        divisors = [layer.program[step.args[1]] for step in layer.program if step.op == "div"]
        is_measured = any(step.op == "load" for step in divisors)
        for operand in layer.operands:
            source = node.inputs[operand.source]
            if not source.is_const and math.prod(operand.view.without_repeats().shape) == source.size:
                yield source, is_measured


def _care_for(layer: Layer, steps: Sequence[Interval], indices: Interval | None) -> Care:
    by_step = list(zip(layer.program, steps, strict=True))
    rounded = [steps[step.args[0]] for step in layer.program if step.op == "narrow"]
    divisors = [steps[step.args[1]] for step in layer.program if step.op == "idiv"]
    takes_extremes = bool(layer.core and layer.core.kind in _EXTREMES)
    extremes = [
        each for step, each in by_step if step.op in _EXTREMES or (step.op == "core" and takes_extremes)
    ]
    extent = bounds(layer.indexed_extent)[0]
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
    # For each step that follows from an approximation, how much has been added to that, in the step's units.
    shifts: dict[int, float] = {}

    def loaded_size(args: Sequence[int], otherwise: float) -> float:
        return max((steps[i].size for i in args if layer.program[i].op == "load"), default=otherwise)

    for number, step in enumerate(layer.program):
        inherited = [shifts[i] for i in step.args if i in shifts and step.op != "load"]
        if not inherited:
            shifts.update({number: 0} if step.op in _APPROXIMATED else {})
            continue
        decides = step.op in ("round", "cast") or (step.op == "select" and step.args[0] in shifts)
        if decides or (step.op in ("div", "sqrt", "log", "exp") and shifts.get(step.args[-1])):
            return True
        factors = {"mul": step.args, "fma": step.args[:2]}.get(step.op, ())
        addends = {"add": step.args, "sub": step.args, "fma": step.args[2:]}.get(step.op, ())
        scaled = max(inherited) and max(inherited) * loaded_size(factors, 1)
        shifts[number] = 0 if step.op == "row_sum" else scaled + loaded_size(addends, 0)
    return shifts.get(len(layer.program) - 1, 0) > LARGEST_SHIFT
