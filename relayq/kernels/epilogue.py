"""Run a layer's program in TIR. Every kernel of every target ends with this."""

from collections import Counter
from collections.abc import Callable

import numpy as np

from relayq.graph.layer import Layer, Operand
from relayq.kernels.arithmetic import REDUCERS, Arithmetic, Combine
from relayq.kernels.builder import constant, convert, reinterpret
from relayq.kernels.tir import Expr, T
from relayq.runtime.poison import NAN_BITS

_READ_TWICE = ("select", "tanh", "erf", "exp2_gate", "erf_gate", "log", "narrow")


class Epilogue:
    def __init__(self, layer: Layer, arithmetic: Arithmetic) -> None:
        self.layer, self.arithmetic, self.program = layer, arithmetic, layer.program
        self.last = len(self.program) - 1
        self.care = arithmetic.k.care
        self.coarse = bool(self.program) and self.program[-1].op == "narrow" and not self.care.precise
        self.core = next((i for i, step in enumerate(self.program) if step.op == "core"), -1)
        reads = Counter(i for step in self.program if step.op != "load" for i in step.args)
        # Other steps are written into the expression of their one reader, which is quicker to compile.
        self.shared = {i for i, count in reads.items() if count > 1}
        self.shared.update(step.args[0] for step in self.program if step.op in _READ_TWICE)
        # The passes have already contracted each multiply that may be with its add.
        addends = {i for step in self.program if step.op in ("add", "sub") for i in step.args}
        self.unfused = {i for i in addends if self.program[i].op == "mul"}
        self.reductions = [i for i, step in enumerate(self.program) if step.op.startswith("row_")]

    def needs(self, target: int, known: set[int]) -> set[int]:
        """The steps that computing `target` visits, given the values of those in `known`."""
        needed = {target}
        for i in reversed(range(target + 1)):
            if i in needed and i not in known and self.program[i].op != "load":
                needed.update(self.program[i].args)
        return needed

    def uniform(self) -> set[int]:
        """The steps whose value is the same all along the last axis."""
        same: set[int] = set(self.reductions)
        for i, step in enumerate(self.program):
            if step.op == "load":
                if self.layer.operands[step.args[0]].view.strides[-1] == 0:
                    same.add(i)
            elif step.op != "core" and same.issuperset(step.args):
                same.add(i)
        return same

    def combiner(self, reduction: int) -> Combine:
        """How a row's reduction joins two values. A NaN that reaches the result anyway needs no care here."""
        step = self.program[reduction]
        also_read_directly = step.args[0] in self.needs(self.last, set(self.reductions))
        is_compared = any(each.op == "select" for each in self.program)
        kind = step.op.removeprefix("row_")
        return REDUCERS[kind] if also_read_directly and not is_compared else self.arithmetic.combiner(kind)

    def evaluate(
        self, target: int, values: dict[int, Expr], load: Callable[[Operand], Expr], width: int = 1
    ) -> Expr:
        """The value of step `target`. `values` has the core's and the reductions', and gains the rest.

        Only the first `width` lanes of each value are real.
        """
        for i in sorted(self.needs(target, set(values)) - set(values)):
            step = self.program[i]
            if step.op == "load":
                value = load(self.layer.operands[step.args[0]])
            else:
                value = self._apply(i, [values[j] for j in step.args], width)
            values[i] = self.arithmetic.k.let(value) if i in self.shared or i == target else value
        return (
            self._unless_refused(values[target])
            if target == self.last and self.care.poisons
            else values[target]
        )

    def _apply(self, number: int, args: list[Expr], width: int) -> Expr:
        step = self.program[number]
        if step.op == "narrow":
            self.arithmetic.refuse_nan([(args[0], width)])
        value = self.arithmetic.apply(step.op, args, step.dtype, self.coarse)
        return self.arithmetic.unfused(value) if number in self.unfused else value

    def _unless_refused(self, value: Expr) -> Expr:
        flag, dtype = self.arithmetic.k.refused, self.layer.result.dtype
        assert flag
        if dtype.startswith("float"):
            poison = convert(reinterpret(self.arithmetic.k.let(flag.load(0) * NAN_BITS), "float32"), dtype)
        else:
            poison = convert(flag.load(0), dtype) << constant(8 * np.dtype(dtype).itemsize - 1, dtype)
        return T.Select(flag.load(0) != 0, poison, value)
