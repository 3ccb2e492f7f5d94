"""One planned graph for several generations of CPU.

Each instruction set has its own kernels and its own layouts, so the graph holds every plan side by side. A
kernel returns at once on a generation that it is not for. The plans' last kernels share one result.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from relayq.graph.layer import Layer
from relayq.graph.node import Graph, Node, post_order
from relayq.graph.verify import Form, gives
from relayq.kernels.care import Care
from relayq.kernels.cpu.isa import Cpu, machine_for
from relayq.kernels.kernel import Kernel
from relayq.kernels.loop import Loop, Slot, Stage
from relayq.kernels.planner import plan


@gives(Form.PLANNED)
def plan_for_each(graph: Graph, targets: Sequence[Any]) -> Graph:
    """Generations are numbered from 1, in the order of `targets`. Equal constants are stored once."""
    by_machine: dict[Cpu, list[int]] = {}
    for number, target in enumerate(targets, 1):
        by_machine.setdefault(machine_for(target), []).append(number)
    plans = {tuple(numbers): plan(graph, targets[numbers[0] - 1]) for numbers in by_machine.values()}
    if len(plans) == 1:
        return next(iter(plans.values()))
    merged: dict[Node, Node] = {node: node for node in graph.inputs}
    constants: dict[Any, Node] = {}

    def tagged(node: Node, generations: tuple[int, ...]) -> Node:
        for each in post_order([node], stop=merged.__contains__):
            if each.is_const and each not in merged:
                content = each.type, hashlib.sha256(each.value.tobytes()).digest()
                merged[each] = constants.setdefault(content, each)
            elif each not in merged:
                kernel = replace(each.attrs["kernel"], generations=generations)
                merged[each] = each.with_inputs(merged[x] for x in each.inputs).with_attrs(kernel=kernel)
        return merged[node]

    first = next(iter(plans.values()))
    joined: dict[int, Node] = {}
    for position in sorted(range(len(first.outputs)), key=lambda i: first.nodes.index(first.outputs[i])):
        results = {generations: each.outputs[position] for generations, each in plans.items()}
        joined[position] = _one_of([tagged(node, generations) for generations, node in results.items()])
        merged.update(dict.fromkeys(results.values(), joined[position]))
    return first.with_outputs(joined[position] for position in sorted(joined))


def _one_of(alternatives: Sequence[Node]) -> Node:
    """One kernel, which runs whichever of these is for the CPU's generation."""
    if len(set(alternatives)) == 1:
        return alternatives[0]
    inputs = list(dict.fromkeys(source for node in alternatives for source in node.inputs))
    stages = tuple(
        Stage(node.attrs["kernel"], tuple(map(Slot, (*map(inputs.index, node.inputs), len(inputs)))))
        for node in alternatives
    )
    care = Care.for_all(stage.kernel.care for stage in stages)
    model = alternatives[0]
    layer = Layer.without_program([x.tensor for x in inputs], model.tensor)
    kernel = Kernel("cpu.one_of", layer, stages[0].kernel.machine, care, Loop(1, stages))
    return replace(model, inputs=tuple(inputs)).with_attrs(kernel=kernel)
