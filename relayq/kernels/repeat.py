"""The kernel of a `repeat`: a loop around the kernels of its body, which `graph/loops.py` describes."""

from collections.abc import Callable

from relayq.graph import build as b
from relayq.graph import routines
from relayq.graph.layer import Layer
from relayq.graph.loops import Parts, varying
from relayq.graph.node import Node
from relayq.kernels.kernel import Kernel
from relayq.kernels.loop import Loop, Slot, Stage


def plan_repeat(node: Node, kernel_of: Callable[[Node], Kernel], name: str) -> Node:
    """Its operands are kernels already. `kernel_of` gives that of a routine."""
    carries, stores, values = Parts.of(node)
    body = varying(carries, values)
    read = (x for each in body for x in each.inputs)
    inputs = list(dict.fromkeys(x for x in (*stores, *carries, *values, *read) if x not in body))
    slots = {x: Slot(i) for i, x in enumerate([*inputs, node, *body])}

    def copy(source: Node, destination: Node, stride: int = 0) -> Stage:
        kernel = kernel_of(routines.held("store", b.placeholder("", source.shape, source.dtype), ()))
        return Stage(kernel, (slots[source], Slot(slots[destination].memory, 0, stride)))

    stages = [copy(store, carry) for store, carry in zip(stores, carries, strict=False)]
    stages += [Stage(each.attrs["kernel"], tuple(slots[x] for x in (*each.inputs, each))) for each in body]
    for number, (value, store) in enumerate(zip(values, stores, strict=True)):
        stages.append(copy(value, store, stride=0 if number < len(carries) else value.size))
    loop = Loop(1, tuple(stages), scratch=tuple(each.tensor for each in body), has_condition=True)
    layer = Layer.without_program([each.tensor for each in inputs], node.tensor)
    kernel = Kernel(name, layer, stages[0].kernel.machine, loop=loop)
    return Node("kernel", tuple(inputs), node.type, {"kernel": kernel})
