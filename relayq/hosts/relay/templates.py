"""Kernels as AutoTVM templates. A task is named "relayq.<kernel name>", and its one argument is the kernel.

That argument holds the layer's shapes and types and the machine, so no foreign record can match it.
"""

import functools
from collections.abc import Sequence
from typing import Any

import tvm
from tvm import autotvm, te
from tvm.autotvm.task.space import InstantiationError
from tvm.autotvm.tuner import xgboost_cost_model

from relayq.errors import RelayqError
from relayq.graph import Node
from relayq.hosts import lowering
from relayq.kernels import Kernel
from relayq.kernels.knobs import PREFIX, emit_with, is_tunable, ordered_space

_STOCK_OPS = {"matmul": ("nn.matmul", "nn.batch_matmul")}


def workload(kernel: Kernel) -> tuple[str, str]:
    """The key of the kernel's records in a tuning log."""
    return _register(PREFIX + kernel.name), kernel.description


def knobs_of(config: Any) -> dict[str, Any]:
    return {name: value for name, _, value in config.to_json_dict()["entity"]}


def template(description: str) -> tuple[Any, list[Any]]:
    kernel = lowering.read_kernel(description)
    config = autotvm.get_config()
    for name, values in ordered_space(kernel).items():
        config.define_knob(name, list(values))
    config.add_flop(2 * kernel.macs)
    if xgboost_cost_model._extract_task is not None:
        # This worker only reads features off loops, for XGBTuner. A kernel's loops vary in number, which
        # crashes the model, and take long to write. Given one fixed loop, it learns from the knobs alone.
        fixed = te.compute((2,), lambda i: i)
        return te.create_schedule(fixed.op), [fixed]
    try:
        tensors = kernel.tensors({name: config[name].val for name in kernel.space()})
    except RelayqError as error:
        raise InstantiationError(str(error)) from None
    return te.create_schedule(tensors[-1].op), tensors


@functools.cache
def _register(name: str) -> str:
    autotvm.template(name, template)
    return name


def tuned_knobs(kernel: Kernel, target: Any) -> dict[str, Any] | None:
    """Those of the kernel's best record in the current dispatch context."""
    config = autotvm.DispatchContext.current.query(target, workload(kernel))
    return None if config.is_fallback else knobs_of(config)


def emit_tuned(kernel: Kernel, inputs: Sequence[Any], target: Any, threaded: bool = True) -> Any:
    look_up = functools.partial(tuned_knobs, target=target)
    return emit_with(kernel, look_up, lambda knobs: kernel.emit(inputs, knobs, threaded))


def report_task(node: Node) -> None:
    """Tell a running `extract_from_program` of a kernel. Its `ops=` may name the stock op of the layer."""
    extraction, kernel = autotvm.task.TaskExtractEnv.current, node.attrs["kernel"]
    kernel = next(iter(kernel.alternatives), kernel)
    if not (extraction and extraction.tracing and is_tunable(kernel)):
        return
    stock = _STOCK_OPS.get(node.info.op, (f"nn.{node.info.op}",)) if node.info else ()
    wanted = extraction.wanted_relay_ops
    if wanted is None or any(isinstance(op, tvm.ir.Op) and op.name in stock for op in wanted):
        name, description = workload(kernel)
        extraction.add_task(name, (description,))
