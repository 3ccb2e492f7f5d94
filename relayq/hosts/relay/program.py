"""A region with open sizes as one call, with the shape function by which Relay's VM allocates its results."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tvm import relay
from tvm.relay.op import op as registry

from relayq.graph import Graph, Node, TensorType
from relayq.graph import build as b
from relayq.graph.sizes import is_open
from relayq.hosts import lowering
from relayq.hosts.relay import expressions, templates
from relayq.hosts.relay.lower import constant
from relayq.hosts.relay.registry import register_op, registering, relay_type, stamped
from relayq.kernels.builder import Builder, Memory
from relayq.kernels.extern import extern
from relayq.kernels.program import Program
from relayq.kernels.size_values import in_int64
from relayq.runtime.manifest import Manifest


def program_call(planned: Graph, manifest: Manifest, values: Mapping[Node, Any]) -> dict[Node, Any]:
    """The expression for each output that a kernel gives."""
    program, constants, results = Program.of(planned)
    with registering:
        op = _program_op(
            replace(program, inputs=_as_vectors(program.inputs), results=_as_vectors(program.results))
        )
    inputs = (values[x] if x.shape else relay.reshape(values[x], (1,)) for x in planned.inputs)
    call = expressions.call(op, [*inputs, constant(b.const(constants))], manifest=manifest.text())

    def picked(position: int, node: Node) -> Any:
        # Legalization takes only calls, and `stop_fusion` compiles to nothing.
        value = (
            call if len(results) == 1 else relay.annotation.stop_fusion(relay.TupleGetItem(call, position))
        )
        return value if node.shape else relay.reshape(value, ())

    return {node: picked(position, node) for position, node in enumerate(results)}


def _as_vectors(tensors: Sequence[TensorType]) -> tuple[TensorType, ...]:
    """The VM and a shape function do not agree on what a scalar's shape is."""
    return tuple(replace(x, shape=x.shape or (1,)) for x in tensors)


@functools.cache
def _program_op(program: Program) -> str:
    def result_type(*_: Any) -> Any:
        types = list(map(relay_type, program.results))
        return types[0] if len(types) == 1 else relay.TupleType(types)

    def compute(attrs: Any, inputs: Sequence[Any], target: Any) -> list[Any]:
        results = program.emit(inputs, functools.partial(templates.tuned_knobs, target=target))
        return stamped(results[0], str(attrs["manifest"]))

    def result_shapes(attrs: Any, shapes: Sequence[Any], ranks: Any) -> list[Any]:
        def write(k: Builder, memories: Sequence[Memory]) -> None:
            pairs = zip(memories, program.inputs, strict=False)
            given = [
                [k.let(memory.load(axis)) if is_open(n) else n for axis, n in enumerate(x.shape)]
                for memory, x in pairs
            ]
            values = program.check(k, given)
            for memory, result in zip(memories[len(shapes) :], program.results, strict=True):
                for axis, extent in enumerate(result.shape):
                    k.store(memory, axis, in_int64(extent, values))

        vectors = [((len(x.shape),), "int64") for x in program.results]
        return extern("shapes", shapes, vectors, False, write)

    op = lowering.kernel_symbol(program).removeprefix("relayq_")
    register_op(op, len(program.inputs), result_type, compute)
    registry.register_shape_func(expressions.PREFIX + op, False, result_shapes)
    return op
