"""The kernel of a `scan`: one loop over the steps, around the kernels that the target gives a single step.

On a CPU they are inlined in the loop. On a GPU the loop stays on the host and launches them. Either way
their code exists once, however many steps there are.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from relayq.graph import build as b
from relayq.graph.codec import storable
from relayq.graph.layer import Core, Layer, Operand, Step
from relayq.graph.node import Graph, Node, TensorType
from relayq.graph.recurrent import Operands, step
from relayq.graph.view import View
from relayq.kernels.builder import Builder, Memory
from relayq.kernels.kernel import GENERATORS, Generator, Kernel, Knobs, Space
from relayq.kernels.tir import Expr


@storable
@dataclass(frozen=True)
class Slot:
    """At step `t`, a tensor starts at `offset + t * stride` of a memory: an input, the result, or scratch."""

    memory: int
    offset: int = 0
    stride: int = 0


@storable
@dataclass(frozen=True)
class Stage:
    """A kernel, with a slot for each of its inputs and then one for its result."""

    kernel: Kernel
    slots: tuple[Slot, ...]


@storable
@dataclass(frozen=True)
class Loop(Core):
    """`start` copies the initial states into the result. Each step reads one row, and writes the next."""

    start: tuple[Stage, ...] = ()
    stages: tuple[Stage, ...] = ()
    scratch: tuple[TensorType, ...] = ()


def plan_scan(node: Node, plan: Callable[[Graph], Graph], name: str) -> Node:
    """A `scan` as a layer for the generator `name`. Work that no step changes is done before it."""
    given = Operands(*node.inputs)
    stand_ins = Operands(*(x if x.is_const else b.placeholder("", x.shape, x.dtype) for x in given))
    body = step(node.attrs["cell"], stand_ins)
    (gates, active, *states), row = body.inputs, given.initial.size
    # Cutting the states out of one more row makes the planner copy them.
    rows = b.placeholder("", (row + 1,))
    copy = plan(Graph((rows,), (b.slice_axis(rows, 0, 0, row),))).outputs[0]

    outer = dict(zip(stand_ins, given, strict=True))
    body = plan(body).rewrite(lambda old, new: outer.get(old, new))
    varying = set(body.inputs)
    for each in body.nodes:
        if varying.intersection(each.inputs):
            varying.add(each)
    kernels = [each for each in body.nodes if each in varying and each.inputs]
    fixed = dict.fromkeys(source for each in kernels for source in each.inputs if source not in varying)
    scratch = [each for each in kernels if each not in body.outputs]
    inputs = [given.gates, given.active, given.initial, *fixed]

    result = len(inputs)
    slots = {
        gates: Slot(0, 0, gates.size),
        active: Slot(1, 0, active.size),
        **{each: Slot(i) for i, each in enumerate(fixed, 3)},
        **{each: Slot(result, i * each.size, row) for i, each in enumerate(states)},
        **{each: Slot(result, row + i * each.size, row) for i, each in enumerate(body.outputs)},
        **{each: Slot(i) for i, each in enumerate(scratch, result + 1)},
    }
    loop = Loop(
        "scan",
        tuple(Operand(i, View.dense(each.shape)) for i, each in enumerate(inputs)),
        start=(Stage(copy.attrs["kernel"], (Slot(2), Slot(result))),),
        stages=tuple(
            Stage(each.attrs["kernel"], tuple(slots[x] for x in (*each.inputs, each))) for each in kernels
        ),
        scratch=tuple(each.tensor for each in scratch),
    )
    products = (*given.gates.shape, given.initial.shape[-1])
    types = tuple(each.tensor for each in inputs)
    layer = Layer(types, node.tensor, products, View.dense(node.shape), (Step("core"),), core=loop)
    return Node("layer", tuple(inputs), node.type, {"layer": layer, "generator": name, "info": node.info})


@dataclass(frozen=True)
class Shifted(Memory):
    start: Expr = 0

    def _at(self, address: Expr, lanes: int, stride: int) -> list[Expr]:
        return super()._at(self.start + address, lanes, stride)


def _loop(layer: Layer) -> Loop:
    assert isinstance(layer.core, Loop)
    return layer.core


def _of_products(layer: Layer, settings: Callable[[Kernel], Any]) -> dict[str, Any]:
    """The knobs of the stages that multiply by the weights, each named after its stage."""
    stages = enumerate(stage.kernel for stage in _loop(layer).stages)
    return {
        f"stage{i}_{name}": value
        for i, kernel in stages
        if kernel.layer.core
        for name, value in settings(kernel).items()
    }


class Scan(Generator):
    def decline(self, layer: Layer, machine: Any) -> str:
        return "" if isinstance(layer.core, Loop) else "it is not a recurrent layer"

    def space(self, layer: Layer, machine: Any) -> Space:
        return _of_products(layer, Kernel.space)

    def defaults(self, layer: Layer, machine: Any) -> Knobs:
        return _of_products(layer, Kernel.defaults)

    def emit(
        self, k: Builder, layer: Layer, machine: Any, knobs: Knobs, inputs: Sequence[Memory], output: Memory
    ) -> None:
        loop = _loop(layer)
        memories = [
            *inputs,
            output,
            *(k.allocate(x.size, x.dtype, "scratch", "global") for x in loop.scratch),
        ]

        def run(stage: Stage, prefix: str, t: Expr) -> None:
            places = []
            for slot in stage.slots:
                whole = memories[slot.memory]
                places.append(Shifted(whole.buffer, whole.dtype, whole.rank, t * slot.stride + slot.offset))
            chosen = {
                name: knobs.get(prefix + name, value) for name, value in stage.kernel.defaults().items()
            }
            with k.scope():
                GENERATORS[stage.kernel.name].emit(
                    k, stage.kernel.layer, machine, chosen, places[:-1], places[-1]
                )

        for stage in loop.start:
            run(stage, "start_", 0)
        for t in k.serial(layer.result.shape[0] - 1, "step"):
            for i, stage in enumerate(loop.stages):
                run(stage, f"stage{i}_", t)
