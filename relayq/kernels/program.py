"""All the kernels of a graph with open sizes, as one function.

A host's executor would work out shapes and allocate memory around every kernel, and keep some memory for each
size that it has seen. A program checks the sizes, takes one arena for the whole call, and runs its steps. The
code of each distinct kernel exists once.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial, reduce

import numpy as np
from tvm import te

from relayq.graph.codec import storable
from relayq.graph.conditions import CONDITIONS, Condition
from relayq.graph.node import Graph, Node, TensorType
from relayq.graph.sizes import LARGEST, Atom, atoms_in, of_atom
from relayq.kernels import size_checks, tir
from relayq.kernels.arena import ALIGNMENT, assign_slots, pack_constants, size_in_bytes
from relayq.kernels.builder import Builder, Memory, index
from relayq.kernels.extern import extern, unknown_shape
from relayq.kernels.kernel import Kernel
from relayq.kernels.knobs import LookUp, emit_with
from relayq.kernels.loop import Slot, Stage
from relayq.kernels.size_values import Values, in_int64
from relayq.kernels.tir import Expr, Stmt, T
from relayq.runtime.manifest import STEP_HOOK

_HELPERS = f"""
define ptr @relayq_moved(ptr %start, i64 %bytes) {{
  %moved = getelementptr i8, ptr %start, i64 %bytes
  ret ptr %moved
}}

@{STEP_HOOK} = weak global ptr null

define i32 @relayq_announce(i32 %step) {{
  %hook = load ptr, ptr @{STEP_HOOK}
  %is_set = icmp ne ptr %hook, null
  br i1 %is_set, label %call, label %done
call:
  call void %hook(i32 %step)
  br label %done
done:
  ret i32 0
}}
"""


Call = Callable[[Kernel, Sequence[Memory], Values, LookUp, Memory | None], Stmt]
"""Gives the code that runs a kernel on these operands. The last argument is where it notes a refusal."""


def in_place(
    kernel: Kernel, operands: Sequence[Memory], values: Values, look_up: LookUp, refused: Memory | None
) -> Stmt:
    return emit_with(kernel, look_up, lambda knobs: kernel.statement(operands, values, knobs, True, refused))


@storable
@dataclass(frozen=True)
class Program:
    """The last of its `inputs` holds the constants.

    A step's slots name one of the inputs, one of the `results`, or after those the arena. In the arena the
    offset is the number of a slot, and elsewhere it counts bytes.
    """

    inputs: tuple[TensorType, ...]
    results: tuple[TensorType, ...]
    steps: tuple[Stage, ...]
    conditions: tuple[Condition, ...]

    @staticmethod
    def of(planned: Graph) -> tuple[Program, np.ndarray, list[Node]]:
        """The program, the array of its constants, and the outputs that are its results."""
        kernels = [node for node in planned.nodes if node.op == "kernel"]
        results = [node for node in dict.fromkeys(planned.outputs) if node.op == "kernel"]
        constants, starts = pack_constants(
            list(dict.fromkeys(x for node in kernels for x in node.inputs if x.is_const))
        )
        count = len(planned.inputs)
        slots = {
            **{node: Slot(i) for i, node in enumerate(planned.inputs)},
            **{node: Slot(count, start) for node, start in starts.items()},
            **{node: Slot(i) for i, node in enumerate(results, count + 1)},
            **{node: Slot(count + 1 + len(results), n) for node, n in assign_slots(kernels, results).items()},
        }
        steps = tuple(
            Stage(node.attrs["kernel"], tuple(slots[x] for x in (*node.inputs, node))) for node in kernels
        )
        conditions = (
            *planned.attrs.get(CONDITIONS, ()),
            *size_checks.kernel_conditions(x.kernel for x in steps),
        )
        inputs = (
            *(node.tensor for node in planned.inputs),
            TensorType(constants.shape, constants.dtype.name),
        )
        program = Program(inputs, tuple(x.tensor for x in results), steps, tuple(dict.fromkeys(conditions)))
        return program, constants, results

    @property
    def name(self) -> str:
        return f"{self.steps[0].kernel.name.partition('.')[0]}.program"

    def emit(self, inputs: Sequence[te.Tensor], look_up: LookUp, call: Call = in_place) -> list[te.Tensor]:
        """Any `inputs` beyond its own are not read."""

        def write(k: Builder, memories: Sequence[Memory]) -> None:
            k.enclose(partial(tir.with_llvm, source=_HELPERS))
            values = self.check(k, [list(x.shape) for x in inputs[: len(self.inputs)]])
            *starts, size = self._slot_starts(k, values)
            arena = k.borrow(size, "uint8", "arena", self.steps[0].kernel.machine.is_gpu)
            own = [*memories[: len(self.inputs)], *memories[len(inputs) :], arena]
            self._write_steps(k, own, starts, values, look_up, call)

        raises = any(step.kernel.raises for step in self.steps)
        return extern(self.name, inputs, [(unknown_shape(x), x.dtype) for x in self.results], raises, write)

    def check(self, k: Builder, shapes: Sequence[Sequence[Expr]]) -> Values:
        """Write the code that refuses inputs of shapes that do not fit.

        A host must run that code by itself too, before it allocates the results.
        """
        values = dict(size_checks.symbol_values(self.inputs, shapes))
        for atom in self._atoms:  # TVM's simplifier would take minutes over their sums and products.
            values[atom] = k.let(tir.hidden(in_int64(of_atom(atom), values)), "atom")
        given = zip((x.shape for x in self.inputs), shapes, strict=True)
        layers = (step.kernel.layer for step in self.steps)
        covered = (shape for layer in layers for shape in (layer.result.shape, layer.shape))
        size_checks.check_sizes(k, values, given, self.conditions, covered)
        return values

    @cached_property
    def _atoms(self) -> list[Atom]:
        return atoms_in(self)

    @property
    def _arena(self) -> int:
        return len(self.inputs) + len(self.results)

    def _slot_starts(self, k: Builder, values: Values) -> list[Expr]:
        """The byte at which each slot of the arena starts, and then its end."""
        needs: dict[int, dict[int, None]] = defaultdict(dict)
        for step in self.steps:
            if step.slots[-1].memory == self._arena:
                needs[step.slots[-1].offset][size_in_bytes(step.kernel.layer.result)] = None
        starts = [T.const(0, "int64")]
        for _, sizes in sorted(needs.items()):
            largest = reduce(tir.hidden, (in_int64(size, values) for size in sizes))
            starts.append(k.let(tir.hidden(starts[-1] + (largest // ALIGNMENT + 1) * ALIGNMENT), "start"))
        return starts if needs else [T.const(ALIGNMENT, "int64")]

    def _write_steps(
        self,
        k: Builder,
        memories: Sequence[Memory],
        starts: Sequence[Expr],
        values: Values,
        look_up: LookUp,
        call: Call,
    ) -> None:
        """A loop over the steps, in which each kernel runs at those that are its own."""
        callers: dict[tuple[Kernel, tuple[int, ...]], dict[int, Stage]] = defaultdict(dict)
        for number, step in enumerate(self.steps):
            callers[step.kernel, tuple(slot.memory for slot in step.slots)][number] = step

        def offset(slot: Slot) -> Expr:
            return starts[slot.offset] if slot.memory == self._arena else T.const(slot.offset, "int64")

        for running in map(index, k.serial(len(self.steps), "step")):
            k.call(T.call_extern("int32", "relayq_announce", running))
            for (kernel, bases), steps in callers.items():
                with k.when(reduce(T.Or, (T.EQ(running, index(number)) for number in steps))):
                    operands = []
                    for position, tensor in enumerate((*kernel.inputs, kernel.layer.result)):
                        by_step = {number: offset(step.slots[position]) for number, step in steps.items()}
                        operands.append(
                            _part(k, memories[bases[position]], _at_step(running, by_step), tensor)
                        )
                    k.emit(call(kernel, operands, values, look_up, k.refused))
        k.call(T.call_extern("int32", "relayq_announce", index(-1)))


def _at_step(running: Expr, by_step: dict[int, Expr]) -> Expr:
    (_, chosen), *others = by_step.items()
    for number, value in others:
        chosen = T.Select(T.EQ(running, index(number)), value, chosen)
    return chosen


def _part(k: Builder, whole: Memory, offset: Expr, tensor: TensorType) -> Memory:
    return memory_at(k, T.call_extern("handle", "relayq_moved", whole.buffer.data, offset), tensor.dtype)


def memory_at(k: Builder, pointer: Expr, dtype: str) -> Memory:
    """Its extent is an int64, which has TVM widen each term of an index. LLVM then sees how they advance."""
    buffer = tir.buffer([T.const(LARGEST, "int64")], dtype, "tensor", "global")
    k.enclose(partial(tir.placed, buffer, pointer))
    return Memory(buffer, dtype)
