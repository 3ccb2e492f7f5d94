"""The kernel of a `scan`: one loop over the steps, around the kernels that the target gives a single step.

On a CPU they are inlined in the loop. On a GPU the loop stays on the host and launches them. Either way
their code exists once, however many steps there are.
"""

from collections.abc import Callable

from relayq.graph import build as b
from relayq.graph.layer import Layer
from relayq.graph.node import Graph, Node
from relayq.graph.recurrent import Operands, step
from relayq.kernels.kernel import Kernel
from relayq.kernels.loop import Loop, Slot, Stage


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
        turns=node.shape[0] - 1,
        start=(Stage(copy.attrs["kernel"], (Slot(2), Slot(result))),),
        stages=tuple(
            Stage(each.attrs["kernel"], tuple(slots[x] for x in (*each.inputs, each))) for each in kernels
        ),
        scratch=tuple(each.tensor for each in scratch),
    )
    layer = Layer.without_program([each.tensor for each in inputs], node.tensor)
    kernel = Kernel(name, layer, copy.attrs["kernel"].machine, loop=loop)
    return Node("kernel", tuple(inputs), node.type, {"kernel": kernel, "info": node.info})
