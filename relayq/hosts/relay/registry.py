"""What it takes to be an op of Relay: types, a strategy and a schedule."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import tvm
from tvm import relay, te, topi
from tvm.relay.op import op as registry

from relayq.graph import TensorType
from relayq.graph.node import Shape
from relayq.hosts.relay.expressions import PREFIX, relay_shape
from relayq.kernels import tir
from relayq.runtime.manifest import SECTION, as_stored

Compute = Callable[[Any, Sequence[Any], Any], list[Any]]

registering = threading.Lock()


def register_op(op: str, arity: int, relation: Callable[[Any, Any], Any], compute: Compute) -> None:
    def strategy(attrs: Any, inputs: Any, result: Any, target: Any) -> Any:
        choices = registry.OpStrategy()
        choices.add_implementation(
            lambda *call: compute(call[0], list(call[1]), target), _schedule, PREFIX + op
        )
        return choices

    name = PREFIX + op
    registry.register(name, "An op of relayq, the quantization plugin.")
    entry = registry.get(name)
    entry.set_num_inputs(arity)
    entry.set_attrs_type_key("DictAttrs")
    entry.add_type_rel(name, relation)
    registry.register_pattern(name, registry.OpPattern.OPAQUE)
    # No stock pass folds or merges a stateful op: 8-bit weights must not turn back into floats.
    registry.register_stateful(name, True)
    dispatcher = tvm.target.get_native_generic_func(name)
    dispatcher.set_default(strategy)
    registry.register_strategy(name, dispatcher)


def relay_type(tensor: TensorType) -> Any:
    """A new object each time: type inference is quadratic in the number of calls that share one."""
    return relay.TensorType(_shape(tensor.shape), tensor.dtype)


@functools.lru_cache(maxsize=4096)
def _shape(shape: Shape) -> Any:
    return relay.TensorType(relay_shape(shape)).shape


def _schedule(attrs: Any, outputs: Any, target: Any) -> Any:
    """Kernels are complete as they are. Only the copies and constants around them have loops to schedule."""
    schedule = te.create_schedule([output.op for output in outputs])
    backend = topi.cuda if target.kind.name == "cuda" else topi.x86
    with target:
        for stage in list(schedule.stages):
            if isinstance(stage.op, te.ComputeOp):
                backend.injective.schedule_injective_from_existing(schedule, stage.op.output(0))
    return schedule


def stamped(result: Any, manifest: str) -> list[Any]:
    """All the results of its operation, which now has the compiled library hold a manifest.

    Relay lets nothing but a kernel put anything there.
    """
    op = result.op
    body = tir.in_section(op.body, SECTION, as_stored(manifest))
    buffers = op.input_placeholders, op.output_placeholders
    changed = te._ffi_api.ExternOp(op.name, op.tag, op.attrs, op.inputs, *buffers, body)
    return [changed.output(i) for i in range(op.num_outputs)]
